/* Frees that would let the heap hand memory out twice. Each case must abort. SIZE is the size of its objects. */
#include "cases.h"

#include <pthread.h>

static size_t size;
static char *first, *second;

/* The objects have live neighbours, so their span stays. */
__attribute__((constructor)) static void allocate(void) {
    size = strtoul(getenv("SIZE"), NULL, 10);
    for (size_t total = 0; total < 12000; total += size) filled(size);
    first = filled(size), second = filled(size);
    for (size_t total = 0; total < 12000; total += size) filled(size);
}

static void in_a_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, argument) == 0 && pthread_join(thread, NULL) == 0);
}

static void twice(void) { free(first), free(first); }
static void twice_with_one_between(void) { free(first), free(second), free(first); }
static void twice_with_a_count_lowered(void) { free(first), --*(long *)first, free(first); }
static void twice_and_overwritten(void) { free(first), memset(first, 0, size), free(second), free(first); }
static void twice_with_a_trim(void) { free(first), malloc_trim(0), free(first); }
static void inside(void) { free(first + 16); }
static void inside_at_the_end(void) { free(first + size - 8); }
static void realloc_after_free(void) { free(first), first = realloc(first, size); }
static void realloc_inside(void) { first = realloc(first + 16, size); }

static void twice_with_the_page_released(void) {
    static char *all[4000];
    size_t count = size < MIB / 8 ? COUNT(all) : 8;
    for (size_t index = 0; index < count; index++) all[index] = filled(size);
    for (size_t index = 0; index < count; index++) if (index % 500 != 0) free(all[index]);
    malloc_trim(0);
    /* The thread's cache is open again. */
    free(first), free(second);
    free(all[count / 2 + 250 % (count / 2)]);
}

static void *free_it(void *object) { return free(object), NULL; }
static void twice_after_a_thread_has_exited(void) { free(second), in_a_thread(free_it, first), free(first); }
static void twice_from_another_threads_cache(void) { free(second), free(first), in_a_thread(free_it, first); }

static char *handed[3000];

/* At this rate, buffers go back to the other thread whole. */
static void *free_handed(void *unused) {
    for (size_t index = 0; index < COUNT(handed); index++) free(handed[index]);
    return free(handed[COUNT(handed) - 1]), unused;
}

static void twice_among_many_handed_over(void) {
    for (size_t index = 0; index < COUNT(handed); index++) handed[index] = malloc(size < MIB ? size : MIB);
    in_a_thread(free_handed, NULL);
}

/* This one is no misuse: a live object has the bytes that it had while it was free. */
static void looks_free(void) {
    char copy[16];
    free(second), free(first), memcpy(copy, first, sizeof copy);
    CHECK(malloc(size) == first && memcmp(first, copy, sizeof copy) != 0);
    memcpy(first, copy, sizeof copy);
    CHECK(realloc(first, size) == first);
    free(first);
}

MAIN(CASE(twice) CASE(twice_with_one_between) CASE(twice_with_a_count_lowered) CASE(twice_and_overwritten)
     CASE(twice_with_a_trim) CASE(inside) CASE(inside_at_the_end) CASE(realloc_after_free) CASE(realloc_inside)
     CASE(twice_with_the_page_released) CASE(twice_after_a_thread_has_exited) CASE(twice_from_another_threads_cache)
     CASE(twice_among_many_handed_over) CASE(looks_free))
