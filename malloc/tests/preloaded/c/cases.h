/* A test program runs the case that its argument names, and exits 0 if that holds. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <malloc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MEGABLOCK_WEAK
#include <megablock.h>

#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), _exit(1)))
#define CASE(name) {#name, name},
#define MAIN(cases)                                                        \
    int main(int count, char **arguments) {                                \
        struct { const char *name; void (*run)(void); } all[] = {cases};   \
        alarm(120);                                                        \
        for (size_t index = 0; count == 2 && index < COUNT(all); index++)  \
            if (!strcmp(all[index].name, arguments[1]))                    \
                return all[index].run(), 0;                                \
        return 2;                                                          \
    }

static inline struct megablock_counters counters(void) {
    struct megablock_counters result;
    CHECK(megablock_get_counters(&result, sizeof result) == sizeof result);
    return result;
}

/* The number after `key` in a file of /proc. */
static inline size_t figure(const char *path, const char *key) {
    char text[4096] = {0};
    FILE *file = fopen(path, "r");
    CHECK(fread(text, 1, sizeof text - 1, file) > 0 && strstr(text, key));
    fclose(file);
    return strtoul(strstr(text, key) + strlen(key), NULL, 10);
}

static inline size_t threads(void) { return figure("/proc/self/status", "Threads:"); }
static inline size_t resident(void) { return figure("/proc/self/smaps_rollup", "Anonymous:") << 10; }
static inline char *filled(size_t size) { return (char *)memset(malloc(size), 1, size); }
