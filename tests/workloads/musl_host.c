/* For musl. `musl_host AGENT` loads the agent as a JVM would, but with no JVM to give it. With no argument it leaks. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static int has_no_environment(void) { return -2; }

__attribute__((noipa)) static void *keep(void) { return malloc(1 << 20); }

static void *leak(void *last) {
    for (int round = 0; round < 100; round++) last = keep();
    return last;
}

int main(int count, char **arguments) {
    if (count < 2) {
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
