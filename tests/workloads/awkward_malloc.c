/* awkward_malloc CASE: habits that hooks on the allocator must not trip over. With PLUGIN, the library that it loads. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef PLUGIN
extern void (*volatile consume)(void *);
static void end(void *block) { void (*volatile function)(void *) = free; function(block); }
__attribute__((constructor)) static void announce(void) { consume = end; }
void churn(void) { void *volatile block = malloc(100); end(block); }
#else
void (*volatile consume)(void *);
static void *library;

static void *look_up(void *unused) { for (;;) dlsym(library, "churn"); return unused; }
static int child_fails(void) {
    int status;
    if (fork() == 0) alarm(20), dlsym(library, "churn"), _exit(0);
    return wait(&status) < 0 || status != 0;
}
__attribute__((noipa)) void produce(void **blocks) { for (int i = 0; i < 100; i++) blocks[i] = malloc(1 << 20); }

/* It reaches no cancellation point, so it ends the process with 0. */
static void *cancelled(void *path) {
    void *blocks[100];
    int status;
    produce(blocks);
    pthread_cancel(pthread_self());
    for (int i = 0; i < 20; i++) {
        if (fork() == 0) _exit(7);
        if (syscall(SYS_wait4, -1, &status, 0, 0) < 0 || WEXITSTATUS(status) != 7) _exit(1);
        dlclose(dlopen(path, RTLD_LAZY));
    }
    exit(0);
}

int main(int count, char **words) {
    (void)count;
    library = dlopen(words[2], RTLD_LAZY | (strcmp(words[1], "deepbind") ? 0 : RTLD_DEEPBIND));
    if (!library) return 1;
    if (!strcmp(words[1], "deepbind")) {
        ((void (*)(void))dlsym(library, "churn"))();
    } else if (!strcmp(words[1], "announced")) {
        void *blocks[100];
        produce(blocks);
        for (int i = 0; i < 100; i++) consume(blocks[i]);
    } else if (!strcmp(words[1], "forks")) {
        pthread_t thread;
        pthread_create(&thread, 0, look_up, 0);
        for (int i = 0; i < 60; i++) if (child_fails()) _exit(1);
        _exit(0);
    } else if (!strcmp(words[1], "cancelled")) {
        pthread_t threads[2];
        pthread_create(&threads[0], 0, look_up, 0);
        pthread_create(&threads[1], 0, cancelled, words[2]);
        pthread_join(threads[1], 0);
        _exit(1);
    } else {
        struct sock_filter steps[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 1),
            BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
        };
        struct sock_fprog filter = {4, steps};
        return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) || child_fails();
    }
}
#endif
