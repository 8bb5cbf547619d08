// moved CASE: it spins in code that its file no longer holds, or that its parent has generated.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { PAGE = 4096, KILL = 9 };
static volatile long sink;

__attribute__((noinline, aligned(PAGE))) static void in_moved_page(void) {
    for (;;) sink++;
}

// It starts the next page, so that no other function lies in the one that is moved.
__attribute__((noinline, aligned(PAGE))) static void move_and_spin(void) {
    static char copy[PAGE];
    void *page = (void *)in_moved_page;
    memcpy(copy, page, PAGE);
    if (mmap(page, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != page) abort();
    memcpy(page, copy, PAGE);
    mprotect(page, PAGE, PROT_READ | PROT_EXEC);
    puts("ready");
    fflush(stdout);
    in_moved_page();
}

static void generate_and_fork(void) {
    // push rbp; mov rbp, rsp; jmp to itself
    static const unsigned char CODE[] = {0x55, 0x48, 0x89, 0xe5, 0xeb, 0xfe};
    char path[64], *code = mmap(NULL, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, CODE, sizeof CODE);
    sprintf(path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "w");
    fprintf(map, "%lx %zx made_by_parent\n", (long)code, sizeof CODE);
    fclose(map);
    if (fork() == 0) {
        prctl(PR_SET_PDEATHSIG, KILL);
        ((void (*)(void))code)();
    }
    puts("ready");
    fflush(stdout);
    pause();
}

int main(int count, char **arguments) {
    alarm(count > 2 ? atoi(arguments[2]) : 600);
    if (strcmp(arguments[1], "fork") == 0) generate_and_fork();
    else move_and_spin();
}
