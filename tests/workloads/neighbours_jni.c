/* The native half of Neighbours.java. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <jni.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

enum { GUARD = 65536 };

static volatile long stray, sink;

static stack_t guarded_stack(int bytes) {
    char *memory = mmap(0, GUARD + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(memory, GUARD, PROT_NONE);
    return (stack_t){.ss_sp = memory + GUARD, .ss_size = bytes};
}

/* As crash reporters and Rust's runtime do. */
JNIEXPORT void Java_Neighbours_alternateStack(JNIEnv *env, jclass class, jint bytes) {
    stack_t stack = guarded_stack(bytes);
    sigaltstack(&stack, 0);
}

static void count(int signal) { stray++; }

/* Without SA_RESTART, so that the signal ends a blocked read. */
JNIEXPORT void Java_Neighbours_handleUrgent(JNIEnv *env, jclass class) {
    sigaction(SIGURG, &(struct sigaction){.sa_handler = count}, 0);
}

/* Either both signals that a profiler can use, or as Go does SIGURG alone, on the alternate stack. */
JNIEXPORT void Java_Neighbours_handleSignals(JNIEnv *env, jclass class, jboolean on_alternate_stack) {
    struct sigaction action = {.sa_handler = count, .sa_flags = on_alternate_stack ? SA_ONSTACK : 0};
    sigaction(SIGURG, &action, 0);
    if (!on_alternate_stack) sigaction(SIGWINCH, &action, 0);
}

/* Puts back the handler that it has found, but not its flags. */
JNIEXPORT void Java_Neighbours_borrowSignal(JNIEnv *env, jclass class) { signal(SIGWINCH, signal(SIGWINCH, count)); }

JNIEXPORT void Java_Neighbours_blockSignals(JNIEnv *env, jclass class) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGURG);
    sigaddset(&signals, SIGWINCH);
    pthread_sigmask(SIG_BLOCK, &signals, 0);
}

JNIEXPORT jlong Java_Neighbours_straySignals(JNIEnv *env, jclass class) { return stray; }

static int ends[2];
static volatile int has_read;

static void *block(void *unused) {
    char byte;
    long interrupted = read(ends[0], &byte, 1) < 0 && errno == EINTR;
    has_read = 1;
    return (void *)interrupted;
}

JNIEXPORT jboolean Java_Neighbours_urgentInterruptsRead(JNIEnv *env, jclass class) {
    pthread_t reader;
    void *interrupted;
    if (pipe(ends) || pthread_create(&reader, 0, block, 0)) return 0;
    for (int tries = 0; tries < 200 && !has_read; tries++) {
        usleep(5000);
        pthread_kill(reader, SIGURG);
    }
    close(ends[1]);
    pthread_join(reader, &interrupted);
    return interrupted != 0;
}

/* Three short waits that no flag restarts, after some work. It returns how many a signal has ended. */
JNIEXPORT jint Java_Neighbours_interruptedWaits(JNIEnv *env, jclass class) {
    static struct pollfd quiet[400];
    static int epoll;
    struct epoll_event event;
    if (!epoll) {
        epoll = epoll_create1(0);
        for (int i = 0; i < 400; i++) quiet[i] = (struct pollfd){epoll, POLLIN};
    }
    for (int i = 0; i < 20000; i++) sink += i;
    int interrupted = poll(quiet, 400, 0) < 0 && errno == EINTR;
    interrupted += nanosleep(&(struct timespec){0, 1000}, 0) < 0 && errno == EINTR;
    if (sink % 64 == 0) interrupted += epoll_wait(epoll, &event, 1, 1) < 0 && errno == EINTR;
    sink++;
    return interrupted;
}

static void on_small_stack(void) {
    for (int i = 0; i < 1000000; i++) sink += i;
}

/* As libraries of coroutines do. */
JNIEXPORT void Java_Neighbours_runOnSmallStack(JNIEnv *env, jclass class, jint bytes) {
    static stack_t stack;
    ucontext_t caller, coroutine;
    if (!stack.ss_sp) stack = guarded_stack(bytes);
    getcontext(&coroutine);
    coroutine.uc_stack = stack;
    coroutine.uc_link = &caller;
    makecontext(&coroutine, on_small_stack, 0);
    swapcontext(&caller, &coroutine);
}

/* Spins while a misaligned access would fault, as one does for a moment of HotSpot's start. Only x86 has the flag. */
JNIEXPORT void Java_Neighbours_spinCheckingAlignment(JNIEnv *env, jclass class) {
#ifdef __x86_64__
    unsigned long flags = __builtin_ia32_readeflags_u64(), alignment_check = 1 << 18;
    __builtin_ia32_writeeflags_u64(flags | alignment_check);
#endif
    for (int i = 0; i < 1000000; i++) sink += i;
#ifdef __x86_64__
    if (!(__builtin_ia32_readeflags_u64() & alignment_check)) abort();
    __builtin_ia32_writeeflags_u64(flags);
#endif
}

/* Spins while the first cancellation point would end the thread. */
JNIEXPORT void Java_Neighbours_spinWhileCancelled(JNIEnv *env, jclass class) {
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, 0);
    pthread_cancel(pthread_self());
    pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, 0);
    for (int i = 0; i < 1000000; i++) sink += i;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, 0);
}

static void *spin_until_cancelled(void *unused) {
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, 0);
    for (;;) sink++;
    return unused;
}

JNIEXPORT void Java_Neighbours_cancelSpinner(JNIEnv *env, jclass class) {
    pthread_t spinner;
    if (pthread_create(&spinner, 0, spin_until_cancelled, 0)) abort();
    usleep(3000 + rand() % 2000);
    pthread_cancel(spinner);
    pthread_join(spinner, 0);
}

static sigjmp_buf timeout;
static int may_nest, restores_mask = 1;
static void *volatile abandoned_at;

/* A profiler's signal is blocked only in its own handler. */
static void time_out(int signal, siginfo_t *info, void *context) {
    ucontext_t *interrupted = context;
    if (sigismember(&interrupted->uc_sigmask, SIGWINCH)) {
        if (!may_nest) _exit(3);
#ifdef __x86_64__
        abandoned_at = (void *)interrupted->uc_mcontext.gregs[REG_RIP];
#else
        abandoned_at = (void *)interrupted->uc_mcontext.pc;
#endif
    }
    siglongjmp(timeout, 1);
}

/* Spins until a signal's handler jumps out of the loop. */
JNIEXPORT void Java_Neighbours_spinUntilTimeout(JNIEnv *env, jclass class, jboolean allows_nesting) {
    static int timer = -1;
    may_nest = allows_nesting;
    if (timer < 0) {
        struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGALRM};
        event._sigev_un._tid = syscall(SYS_gettid);
        sigaction(SIGALRM, &(struct sigaction){.sa_sigaction = time_out, .sa_flags = SA_SIGINFO | SA_NODEFER}, 0);
        if (syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer)) abort();
    }
    if (sigsetjmp(timeout, restores_mask)) return;
    syscall(SYS_timer_settime, timer, 0, &(struct itimerspec){.it_value.tv_nsec = 300000}, 0);
    for (;;) sink++;
}

/* Spends half a second in the kernel, below a buffer that keeps what was on the stack before. */
static __attribute__((noinline)) void read_zeros(void) {
    static char zeros[1 << 20];
    volatile char unused[16384];
    struct timespec start, now;
    int file = open("/dev/zero", O_RDONLY);
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
    do {
        unused[0] = read(file, zeros, sizeof zeros);
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    } while ((now.tv_sec - start.tv_sec) * 1000000000 + now.tv_nsec - start.tv_nsec < 500000000);
    sink += unused[0];
    close(file);
}

/* Waits for a jump out of a system call of the profiler's handler, if one comes. */
JNIEXPORT void Java_Neighbours_readAfterJump(JNIEnv *env, jclass class) {
    Dl_info place;
    for (int jumps = 0; jumps < 10000; jumps++) {
        if (dladdr(abandoned_at, &place) && strstr(place.dli_fname, "libc.so")) break;
        Java_Neighbours_spinUntilTimeout(env, class, JNI_TRUE);
    }
    read_zeros();
    sink++;
}

static void *set_group(void *unused) {
    if (setegid(getegid())) abort();
    return 0;
}

/* Keeps the mask of the profiler's handler, as `longjmp` does. Then another thread needs this one to take a signal. */
JNIEXPORT void Java_Neighbours_setGroupAfterJump(JNIEnv *env, jclass class) {
    pthread_t setter;
    restores_mask = 0;
    while (!abandoned_at) Java_Neighbours_spinUntilTimeout(env, class, JNI_TRUE);
    if (pthread_create(&setter, 0, set_group, 0)) abort();
    if (pthread_timedjoin_np(setter, 0, &(struct timespec){.tv_sec = time(0) + 30})) _exit(4);
}

JNIEXPORT void Java_Neighbours_exec(JNIEnv *env, jclass class, jstring program, jstring argument) {
    const char *path = (*env)->GetStringUTFChars(env, program, 0);
    execl(path, path, (*env)->GetStringUTFChars(env, argument, 0), (char *)0);
}
