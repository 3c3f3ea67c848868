/* A plug-in for RTLD_DEEPBIND, which trades objects with its host and with the C library. */
#define _GNU_SOURCE
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

/* The host has one too. */
int whose(void) { return 'p'; }

char *trade(char *text) {
    void *aligned;
    if (posix_memalign(&aligned, 64, 100) || malloc_usable_size(text) <= strlen(text)) abort();
    free(strdup(text)), free(realloc(text, 100000)), free(reallocarray(aligned, 10, 100));
    free(aligned_alloc(64, 64)), free(memalign(64, 64)), free(valloc(1)), free(pvalloc(1));
    char *reply = calloc(2, 1);
    return *reply = whose(), reply;
}
