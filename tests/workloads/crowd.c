/* crowd THREADS: so many threads that sleep, but for the last, which spins. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

__attribute__((noipa)) static void *spin(void *unused) {
    for (;;) __asm__ volatile("");
    return unused;
}

__attribute__((noipa)) static void *rest(void *unused) {
    for (;;) pause();
    return unused;
}

int main(int count, char **arguments) {
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 128 << 10);
    for (int left = count > 1 ? atoi(arguments[1]) : 0; left > 0; left--) {
        pthread_t thread;
        if (pthread_create(&thread, &small, left == 1 ? spin : rest, 0)) return 1;
    }
    puts("ready");
    fflush(stdout);
    rest(0);
}
