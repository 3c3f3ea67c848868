/* A library that replaces the C library's calls, as faketime and tracers do. Each of its hooks allocates. */
#define _GNU_SOURCE
#include <stddef.h>

void *dlsym(void *, const char *), *malloc(size_t), free(void *);

#define HOOK(name)                                                                      \
    long name(long a, long b, long c, long d, long e, long f) {                         \
        free(malloc(100)), free(malloc(3 << 20));                                       \
        long (*next)(long, long, long, long, long, long) = dlsym((void *)-1, #name);    \
        return next(a, b, c, d, e, f);                                                  \
    }

HOOK(getpid) HOOK(gettid) HOOK(clock_gettime) HOOK(sched_getcpu) HOOK(sched_getaffinity) HOOK(getpriority)
HOOK(mmap) HOOK(munmap) HOOK(mremap) HOOK(madvise) HOOK(mprotect) HOOK(mincore) HOOK(prctl) HOOK(syscall)
HOOK(sysinfo) HOOK(getrlimit) HOOK(getauxval) HOOK(open) HOOK(openat) HOOK(read) HOOK(close) HOOK(fcntl)
HOOK(pthread_key_create) HOOK(pthread_setspecific) HOOK(pthread_create) HOOK(pthread_sigmask) HOOK(dl_iterate_phdr)
