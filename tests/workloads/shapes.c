// Few and fixed stacks, with each kind of frame in them, for the tapes. It runs until it is killed.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>

#define APART __attribute__((noinline, noclone))

static volatile long sink;

APART static void in_handler(void) {
    for (int i = 0; i < 200000; i++) sink += i;
}

static void handler(int number) { in_handler(); }

APART static void interrupted(void) {
    for (int i = 0; i < 20000; i++) sink += i;
}

// It keeps its argument across a call, so it starts by pushing a register.
APART static long framed(long x) { return labs(x) + x; }

APART static void caller(void) {
    for (int i = 0; i < 1000; i++) sink += framed(i);
}

// With an argument it takes no signals.
int main(int count, char **arguments) {
    struct itimerval often = {{0, 2000}, {0, 2000}};
    sigset_t alarms;
    sigemptyset(&alarms);
    sigaddset(&alarms, SIGALRM);
    signal(SIGALRM, handler);
    if (count < 2) setitimer(ITIMER_REAL, &often, 0);
    puts("ready");
    fflush(stdout);
    for (;;) {
        interrupted();
        sigprocmask(SIG_BLOCK, &alarms, 0);
        caller();
        sigprocmask(SIG_UNBLOCK, &alarms, 0);
    }
}
