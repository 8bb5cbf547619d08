// leaks CASE NUMBER: allocations and calls with known answers. NUMBER is seconds, or for `calls` how many.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <new>
#include <string>
#include <sys/mman.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

#define APART __attribute__((noipa))

void *volatile sink;
void *(*lateAllocate)(size_t);

// Each of the four keeps 64 KB.
APART void leakMalloc() { for (int i = 0; i < 64; i++) sink = malloc(1024); }
APART void leakNew() { sink = new char[64 << 10]; }
APART void leakMapping() {
    char *start = (char *)mmap(0, 128 << 10, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(start + (32 << 10), 64 << 10);
}
APART void leakLate() { sink = lateAllocate(64 << 10); }

// It makes 1 MB, and keeps nothing. Nor is a reservation memory.
APART void churn() {
    void *aligned;
    if (posix_memalign(&aligned, 64, 256 << 10) == 0) free(sink = aligned);
    free(sink = realloc(sink = malloc(128 << 10), 384 << 10));
    delete[] (char *)(sink = new char[256 << 10]);
    munmap(mmap(0, 1 << 30, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1 << 30);
}

namespace shop {
APART void counted(int number) { sink = (void *)(long)number; }
}
APART void often(int calls) { for (int i = 0; i < calls; i++) shop::counted(i); }
APART void rarely(int calls) { for (int i = 0; i < calls; i++) shop::counted(-i); }

// By its bare name it is found only in this program's own search path.
static void load() {
#ifdef STATIC
    lateAllocate = malloc;
#else
    void *library = dlopen("liblate.so", RTLD_LAZY);
    if (!library) abort();
    lateAllocate = (void *(*)(size_t))dlsym(library, "lateAllocate");
#endif
}

APART void inChild() { for (int i = 0; i < 64; i++) leakNew(); }
APART void forkAndThrow() {
    void *kept = sink = malloc(1 << 20);
    if (pid_t child = fork()) {
        int status;
        if (waitpid(child, &status, 0) < 0 || status != 0) abort();
    } else {
        free(kept);
        inChild();
        exit(0);
    }
    try {
        sink = operator new(~(size_t)0 >> 2);
        abort();
    } catch (std::bad_alloc &) {
    }
}

// Tells where its calls of malloc lead.
static void tellAllocator() {
#ifndef STATIC
    Dl_info info;
    void *(*volatile function)(size_t) = malloc;
    dladdr((void *)function, &info);
    puts(strstr(info.dli_fname, "libstackweave_") ? "hooked" : "direct");
#endif
}

int main(int, char **argv) {
    std::string name = argv[1];
    setvbuf(stdout, 0, _IOLBF, 0);
    if (name == "calls") {
        std::thread other(often, 3 * atoi(argv[2]) / 4);
        rarely(atoi(argv[2]) / 4);
        other.join();
        return 0;
    }
    load();
    puts("ready");
    long rounds = 0;
    void *blocks[256] = {};
    auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(atof(argv[2]));
    for (; std::chrono::steady_clock::now() < end; rounds++) {
        if (name == "hot") {
            often(1000);
        } else if (name == "loop") {
            for (int i = 0; i < 1024; i++) {
                free(blocks[i & 255]);
                memset(sink = blocks[i & 255] = malloc(16 + (i * 389 & 1023)), i, 16 + (i * 389 & 1023));
            }
        } else {
            if (name == "leak") leakMalloc(), leakNew(), leakMapping(), leakLate();
            if (name == "fork") forkAndThrow();
            if (name == "tell") tellAllocator();
            churn();
            usleep(name == "tell" ? 20000 : 3000);
        }
    }
    printf("rounds %ld\n", rounds);
}
