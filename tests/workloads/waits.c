/* Known time off the CPU. Usage: waits CASE SECONDS.
   blocked: 60/30/10 in three waits, beside a thread that never wakes.
   switches: two threads that take turns, with a few microseconds of work between. */
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static int there[2], back[2];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

__attribute__((noipa)) static void sleep60(void) { usleep(60000); }
__attribute__((noipa)) static void poll30(void) { poll(0, 0, 30); }
__attribute__((noipa)) static void sleep10(void) { usleep(10000); }
__attribute__((noipa)) static void *wait_forever(void *none) { for (;;) pause(); return none; }

__attribute__((noipa)) static void pass(int from, int to) {
    char byte;
    if (read(from, &byte, 1) != 1) exit(1);
    for (volatile int i = 0; i < 3000; i++) continue;
    if (write(to, &byte, 1) != 1) exit(1);
}

static void *echo(void *none) { for (;;) pass(there[0], back[1]); return none; }

int main(int count, char **arguments) {
    int switches = count == 3 && strcmp(arguments[1], "switches") == 0;
    long rounds = 0;
    pthread_t other;
    if (count != 3 || pipe(there) || pipe(back) || write(back[1], "", 1) != 1) return 1;
    pthread_create(&other, 0, switches ? echo : wait_forever, 0);
    puts("ready");
    fflush(stdout);
    for (double end = now() + atof(arguments[2]); now() < end; rounds++) {
        if (switches) pass(back[0], there[1]);
        else sleep60(), poll30(), sleep10();
    }
    printf("rounds %ld\n", rounds);
}
