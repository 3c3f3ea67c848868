/* What libmegablock_malloc offers beside malloc. Every function may be called from any thread.
 *
 * A program that may also run without the library defines MEGABLOCK_WEAK before it includes this file, is built
 * with -fPIE or -fPIC, and checks that a function is not NULL before it calls it. */
#ifndef MEGABLOCK_H
#define MEGABLOCK_H

#include <stddef.h>

#ifdef MEGABLOCK_WEAK
#define MEGABLOCK_API __attribute__((weak))
#else
#define MEGABLOCK_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Estimates of the heap's totals. Sizes are in bytes. Later versions add fields only at the end. */
struct megablock_counters {
    size_t in_use;        /* held by the program, with each object rounded up to the size that it takes */
    size_t resident;      /* in_use and cached together, with capacity that was never touched */
    size_t untouched;     /* the part of resident that had no pages when the heap last measured it */
    size_t peak_resident; /* the most that resident has been */
    size_t cached;        /* free, and not given back to the kernel */
    size_t released;      /* given back to the kernel since the start */
    size_t huge_1g;       /* resident on 1 GiB hugetlb pages */
    size_t huge_2m;       /* resident on 2 MiB hugetlb pages */
    size_t thp;           /* resident where the heap has asked for transparent hugepages */
    size_t small_pages;   /* resident on small pages */
    size_t metadata;      /* the allocator's own records; no part of resident */
    size_t splits;        /* how many transparent hugepages the heap has split */
    size_t collapses;     /* how many it has made of small pages */
    size_t fallbacks;     /* how often it has passed over a backing that could not be had */
    size_t limit;         /* the soft limit that is in force, or 0 */
};

/* Fills *counters within microseconds, with no lock and no system call. `size` is sizeof *counters.
 * Returns how many of those bytes this library knows; any others are set to zero. */
MEGABLOCK_API size_t megablock_get_counters(struct megablock_counters *counters, size_t size);

/* Gives every free hugepage back to the kernel, and returns how many bytes that was.
 * malloc_trim also gives back the free pages of hugepages that are partly in use. */
MEGABLOCK_API size_t megablock_trim(void);

/* Gives the free objects that the calling thread has cached back to the heap. */
MEGABLOCK_API void megablock_flush_thread_cache(void);

/* Changes the soft limit on resident memory. 0 is no limit. */
MEGABLOCK_API void megablock_set_limit(size_t bytes);

/* Writes the heap profile so far to a file, as gzipped pprof. Returns 0 or an error number: ENODATA if
 * MEGABLOCK_PROFILE has started none, and ENOSYS if the library was built without the feature `profile`. */
MEGABLOCK_API int megablock_dump_profile(const char *path);

#ifdef __cplusplus
}
#endif

#endif
