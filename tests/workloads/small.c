// The source of tests/fixtures/small.elf, which has symbols, unwind tables, DWARF with an inlined function, and a PLT:
// cc -O2 -g -fdebug-prefix-map=$PWD=. -shared -fPIC -nostdlib -Wl,-z,noseparate-code,-z,norelro small.c -o small.elf
int elsewhere(int x);
static int square(int x) { return x * x; }
int cube(int x) { return elsewhere(square(x) * x) + 1; }
