// Stacks that are hard to copy. Usage: stacks CASE KILOBYTES. It works so deep in a stack until it is killed.
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#define NOT_INLINED __attribute__((noinline))

static volatile unsigned long sink;
static int depth;
static int hides_a_page;

NOT_INLINED void grind(void) {
    if (hides_a_page) mprotect((void *)((uintptr_t)__builtin_dwarf_cfa() / 4096 * 4096 + 3 * 4096), 4096, PROT_NONE);
    puts("ready");
    fflush(stdout);
    while (sink != 1) sink += 2;
}

NOT_INLINED void descend(int kilobytes) {
    volatile char frame[1000] = {0};
    if (kilobytes > 0) descend(kilobytes - 1); else grind();
    sink += frame[0];
}

// Most of its frame is never touched, so the kernel has no pages for it.
NOT_INLINED void sparse(void) {
    volatile char frame[100 << 10];
    frame[0] = 0;
    descend(depth);
    sink += frame[0];
}

static void *in_thread(void *unused) { descend(depth); return 0; }
static void in_handler(int number) { descend(depth); }

NOT_INLINED void *return_address(void) { return __builtin_return_address(0); }

// It leaves return addresses in itself wherever a walk from half-changed registers could look for one.
NOT_INLINED void litter(void *volatile *room, int words) {
    void *decoy = return_address();
    for (int i = 0; i < words; i++) room[i] = decoy;
}

NOT_INLINED void litter_below(void) {
    void *volatile room[1000];
    litter(room, 1000);
}

static void on_storm(int number) { sink++; }

NOT_INLINED void storm(void) {
    void *volatile room[100];
    const long pid = getpid();
    litter(room, 100);
    litter_below();
    signal(SIGUSR1, on_storm);
    puts("ready");
    fflush(stdout);
    while (sink != -1) syscall(SYS_tgkill, pid, pid, SIGUSR1);
}

// musl has no `makecontext`.
#ifdef __GLIBC__
static void in_fibre(void) { descend(depth); }

// A coroutine on its maker's own stack. The frame pointer that it starts with is a true one, of another frame.
__attribute__((noinline, optimize("no-omit-frame-pointer"))) void lend_stack(void) {
    char room[100 << 10];
    ucontext_t fibre, maker;
    getcontext(&fibre);
    fibre.uc_stack = (stack_t){.ss_sp = room, .ss_size = sizeof room};
    makecontext(&fibre, in_fibre, 0);
    swapcontext(&maker, &fibre);
}
#endif

#ifdef __x86_64__
// It finds its frame by a scratch register, which its leaf leaves alone.
void by_scratch_register(void);
__asm__(".pushsection .text\n"
        ".type by_scratch_register, @function\n"
        "by_scratch_register: .cfi_startproc; mov %rsp, %rax; .cfi_def_cfa_register %rax\n"
        "sub $200, %rsp; and $-128, %rsp; call own_leaf; ud2; .cfi_endproc\n"
        ".size by_scratch_register, . - by_scratch_register\n"
        ".type own_leaf, @function\n"
        "own_leaf: .cfi_startproc; jmp own_leaf; .cfi_endproc\n"
        ".size own_leaf, . - own_leaf\n"
        ".popsection");
#endif

int main(int argc, char **argv) {
    const size_t size = 4 << 20;
    depth = atoi(argv[2]);
    hides_a_page = !strcmp(argv[1], "hidden");
    if (!strcmp(argv[1], "thread")) {
        pthread_t thread;
        pthread_create(&thread, 0, in_thread, 0);
        pthread_join(thread, 0);
#ifdef __GLIBC__
    } else if (!strcmp(argv[1], "fibre")) {
        static ucontext_t fibre;
        getcontext(&fibre);
        fibre.uc_stack = (stack_t){.ss_sp = malloc(size), .ss_size = size};
        makecontext(&fibre, in_fibre, 0);
        setcontext(&fibre);
    } else if (!strcmp(argv[1], "lent")) {
        lend_stack();
#endif
    } else if (!strcmp(argv[1], "handler")) {
        sigaltstack(&(stack_t){.ss_sp = malloc(size), .ss_size = size}, 0);
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = in_handler, .sa_flags = SA_ONSTACK}, 0);
        raise(SIGUSR1);
    } else if (!strcmp(argv[1], "signal")) {
        signal(SIGUSR1, in_handler);
        raise(SIGUSR1);
#ifdef __x86_64__
    } else if (!strcmp(argv[1], "scratch")) {
        puts("ready");
        fflush(stdout);
        by_scratch_register();
#endif
    } else if (!strcmp(argv[1], "storm")) {
        storm();
    } else if (!strcmp(argv[1], "sparse")) {
        sparse();
    } else {
        descend(depth);
    }
}
