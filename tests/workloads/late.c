/* A library that is loaded late, and allocates. */
#include <stdlib.h>

void *lateAllocate(size_t size) { return calloc(1, size); }
void lateFree(void *block) { free(block); }
