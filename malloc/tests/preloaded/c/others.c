/* Programs that know about another allocator, or that find glibc's by a search of their own. With OWN_MALLOC, the
 * program has an allocator built in. */
#include "cases.h"

#include <dlfcn.h>

#define WEAK __attribute__((weak))
WEAK void *mallocx(size_t, int), *rallocx(void *, size_t, int), dallocx(void *, int), sdallocx(void *, size_t, int);
WEAK size_t xallocx(void *, size_t, size_t, int), sallocx(void *, int), nallocx(size_t, int);
enum { ZERO = 0x40, SOME_ARENA_AND_CACHE = 5 << 20 | 3 << 8 };

#ifdef OWN_MALLOC
/* It never reuses memory, and has each object's size and a mark in front of it. */
static _Alignas(16) char room[2000 * MIB];
static size_t used, live;

void *memalign(size_t align, size_t size) {
    if (size > sizeof room - used - 2 * MIB) return NULL;
    size_t *object = (size_t *)(((uintptr_t)room + used + 16 + align - 1) / align * align);
    used = ((char *)object - room + size + 15) / 16 * 16, live++;
    return object[-1] = size, object[-2] = 0xA110C, object;
}
size_t malloc_usable_size(void *object) { return CHECK(((size_t *)object)[-2] == 0xA110C), ((size_t *)object)[-1]; }
void free(void *object) { if (object) malloc_usable_size(object), ((size_t *)object)[-2] = 0, live--; }
void *malloc(size_t size) { return memalign(16, size); }
void *aligned_alloc(size_t align, size_t size) { return memalign(align, size); }
void *calloc(size_t count, size_t size) { return malloc(count * size); }
void *realloc(void *object, size_t size) {
    size_t had = object ? malloc_usable_size(object) : 0;
    void *moved = malloc(size);
    if (moved) memcpy(moved, object, had < size ? had : size), free(object);
    return moved;
}
#endif

static int is_all(char *bytes, size_t from, size_t to, char value) {
    while (from < to && bytes[from] == value) from++;
    return from >= to;
}

static void jemallocs_calls(void) {
    for (size_t size = 1; size < 3 * MIB; size += 1 + size) {
        for (int shift = 0; shift <= 16; shift += 4) {
            int flags = shift | SOME_ARENA_AND_CACHE;
            char *dirty = mallocx(size, flags);
            CHECK((uintptr_t)dirty % (1 << shift) == 0 && nallocx(size, flags) >= size);
            CHECK(sallocx(dirty, 0) == malloc_usable_size(dirty) && sallocx(dirty, 0) >= nallocx(size, flags));
            free(memset(dirty, 1, sallocx(dirty, 0)));

            char *object = mallocx(size, flags | ZERO);
            size_t had = xallocx(object, size, 100, flags);
            CHECK(had >= size && had == sallocx(object, 0) && is_all(object, 0, had, 0));
            sdallocx(filled(3 * had), 3 * had, 0);
            object = rallocx(memset(object, 2, had), 3 * had, flags | ZERO);
            CHECK((uintptr_t)object % (1 << shift) == 0);
            CHECK(is_all(object, 0, had, 2) && is_all(object, had, sallocx(object, 0), 0));
            CHECK(!rallocx(object, SIZE_MAX / 2, flags) && (object = rallocx(object, size, flags)) && is_all(object, 0, size, 2));
            dallocx(realloc(object, size + 1), flags);
        }
    }
    CHECK(!mallocx(SIZE_MAX, 0) && !mallocx(SIZE_MAX - 100, 12 | ZERO) && !mallocx(1, 62));
}

/* Redis decides by this whether a `realloc` is worth it. */
static void nallocx_is_exact(void) {
    for (size_t size = 1; size < 40 * MIB; size += 1 + size / 7) {
        void *object = malloc(size);
        CHECK(nallocx(size, 0) == malloc_usable_size(object));
        free(object);
    }
    CHECK(nallocx(SIZE_MAX, 0) == 0 && nallocx(SIZE_MAX / 2, 0) == 0);
}

int whose(void) { return 'h'; }

static void *function_of(const char *library, int mode, const char *name) {
    void *handle = dlopen(library, mode);
    if (!handle) fprintf(stderr, "%s\n", dlerror());
    CHECK(handle && dlsym(handle, name));
    return dlsym(handle, name);
}

static void load_deeply(int mode) {
    char *(*trade)(char *) = function_of("libdeep.so", mode | RTLD_DEEPBIND, "trade");
    char *reply = trade(strdup("from the host"));
    CHECK(!strcmp(reply, "p"));
    free(reply);
}

static void deep_binding(void) { load_deeply(RTLD_NOW); }
static void lazy_deep_binding(void) { load_deeply(RTLD_LAZY); }

/* A library's constructor may load one before ours has run. */
static void before_all(int count, char **arguments) { if (count == 2 && !strcmp(arguments[1], "early_deep_binding")) deep_binding(); }
__attribute__((section(".preinit_array"), used)) static void (*const preinit)(int, char **) = before_all;
static void early_deep_binding(void) { deep_binding(); }

/* As Python's `ctypes.CDLL("libc.so.6")` does. */
static void glibcs_handle(void) {
    void (*its_free)(void *) = function_of("libc.so.6", RTLD_NOW, "free");
    void *(*its_malloc)(size_t) = function_of("libc.so.6", RTLD_NOW, "malloc");
    int (*its_trim)(size_t) = function_of("libc.so.6", RTLD_NOW, "malloc_trim");
    its_free(filled(64 * MIB)), free(its_malloc(100));
    CHECK(its_trim(0) == 1 && resident() < 16 * MIB);
}

/* The C++ library is bound before the plug-in comes that is linked with ours. */
static void plug_ins(void) {
    const char *all[] = {"liboperators.so", "liblinked_operators.so"};
    for (size_t index = 0; index < COUNT(all); index++) {
        ((void (*)(void))function_of(all[index], RTLD_NOW, "mixes_with_the_library"))();
    }
    ((void (*)(void))function_of(all[1], RTLD_NOW, "failures"))();
}

static void plug_in_with_its_own_cxx_library(void) {
    ((void (*)(void))function_of("libself_contained.so", RTLD_NOW, "failures"))();
}

static void plug_in_that_hides_its_cxx_library(void) {
    ((void (*)(void))function_of("libsecretive.so", RTLD_NOW, "catches_by_the_base"))();
}

#ifdef OWN_MALLOC
static void new_uses_the_programs_malloc(void) {
    void (*mix)(void) = function_of("liboperators.so", RTLD_NOW, "mixes_with_the_library");
    size_t used_before = used, live_before = live;
    mix();
    CHECK(used > used_before + MIB && live == live_before && counters().in_use == 0);
}
#define WITH_OWN_MALLOC CASE(new_uses_the_programs_malloc)
#else
#define WITH_OWN_MALLOC
#endif

MAIN(CASE(jemallocs_calls) CASE(nallocx_is_exact) CASE(deep_binding) CASE(lazy_deep_binding) CASE(early_deep_binding)
     CASE(glibcs_handle) CASE(plug_ins) CASE(plug_in_with_its_own_cxx_library) CASE(plug_in_that_hides_its_cxx_library)
     WITH_OWN_MALLOC)
