/* A library whose constructor runs before the allocator's. Its fork hooks allocate, and take a lock that other
 * threads hold while they allocate. */
#include "cases.h"

#include <pthread.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *kept;
static int trims;

/* A trim before a fork keeps the child from inheriting free memory. */
void trim_in_hooks(void) { trims = 1; }

static void before(void) {
    pthread_mutex_lock(&lock), free(filled(100000));
    if (trims) malloc_trim(0);
}

static void after(void) { free(filled(100000)), pthread_mutex_unlock(&lock); }

void allocate_under_lock(void) { before(), after(); }

__attribute__((constructor)) static void on_load(void) {
    pthread_atfork(before, after, after);
    kept = filled(100);
}

__attribute__((destructor)) static void on_unload(void) { free(realloc(kept, MIB)); }
