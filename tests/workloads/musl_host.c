/* For musl. `musl_host AGENT` loads the agent as a JVM would, but with no JVM to give it. With no argument it leaks. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static int has_no_environment(void) { return -2; }

__attribute__((noipa)) static void *keep(void) { return malloc(10 << 20); }
__attribute__((noipa)) static void *keep_cleared(void) { return calloc(1, 10 << 20); }

/* Its frame is larger than what is copied of a stack whose end is unknown. */
static void *leak(void *last) {
    void *volatile kept[10000];
    for (int round = 0; round < 10; round++) kept[round] = keep(), last = keep_cleared();
    return kept[0] ? last : 0;
}

int main(int count, char **arguments) {
    if (count < 2) {
        /* Without -fPIE the program lends `free` a stub of its own. */
        void (*volatile release)(void *) = free;
        release(0);
        if (dlerror()) return 2;
        pthread_t thread;
        return pthread_create(&thread, 0, leak, 0) || pthread_join(thread, 0);
    }
    void *agent = dlopen(arguments[1], RTLD_NOW);
    if (!agent) return puts(dlerror()), 1;
    /* A `JavaVM`, whose seventh function is `GetEnv`. */
    void *functions[8] = {[6] = has_no_environment}, *vm = functions;
    int (*on_load)(void *, const char *, void *) = dlsym(agent, "Agent_OnLoad");
    printf("status %d\n", on_load(&vm, "", 0));
}
