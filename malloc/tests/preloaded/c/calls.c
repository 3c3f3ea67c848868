/* Each function's contract. The cases before `only_ours` hold on glibc too. */
#include "cases.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

void free_sized(void *, size_t) __attribute__((weak));
void free_aligned_sized(void *, size_t, size_t) __attribute__((weak));
void *__libc_malloc(size_t);
void __libc_free(void *);

#define FAILS(call, error) (errno = 0, CHECK((call) == NULL && errno == (error)))
#define IS_ALIGNED(object, align) ((object) != NULL && (uintptr_t)(object) % (align) == 0)

static size_t next_size(size_t size) { return size + 1 + size / 9; }

static void edges(void) {
    char *empty[] = {malloc(0), malloc(0), calloc(0, 5), realloc(NULL, 0), memalign(64, 0), valloc(0), pvalloc(0)};
    for (size_t index = 0; index < COUNT(empty); index++)
        CHECK(IS_ALIGNED(empty[index], 16) && empty[index] != empty[(index + 1) % COUNT(empty)]);
    for (size_t index = 0; index < COUNT(empty); index++) CHECK(realloc(empty[index], 0) == NULL);
    free(NULL);
    CHECK(malloc_usable_size(NULL) == 0);

    size_t huge[] = {SIZE_MAX, SIZE_MAX - 15, SIZE_MAX - 4095, SIZE_MAX / 2 + 1, SIZE_MAX / 2, (size_t)1 << 56};
    for (size_t index = 0; index < COUNT(huge); index++) {
        void *result = &result;
        FAILS(malloc(huge[index]), ENOMEM);
        FAILS(calloc(1, huge[index]), ENOMEM);
        FAILS(calloc(huge[index], 256), ENOMEM);
        FAILS(aligned_alloc(8192, huge[index]), ENOMEM);
        FAILS(valloc(huge[index]), ENOMEM);
        FAILS(pvalloc(huge[index]), ENOMEM);
        CHECK(posix_memalign(&result, 64, huge[index]) == ENOMEM && result == &result);
        for (size_t size = 10; size < 100 * MIB; size *= 40) {
            char *object = filled(size);
            FAILS(realloc(object, huge[index]), ENOMEM);
            FAILS(reallocarray(object, 256, huge[index]), ENOMEM);
            CHECK(object[0] == 1 && object[size - 1] == 1);
            free(object);
        }
    }
}

static void alignments(void) {
    size_t bad[] = {0, 1, 4, 24, 100, SIZE_MAX}, page = getpagesize();
    for (size_t index = 0; index < COUNT(bad); index++) {
        void *result = &result;
        CHECK(posix_memalign(&result, bad[index], 8) == EINVAL && result == &result);
    }
    FAILS(memalign(SIZE_MAX, 1), EINVAL);
    FAILS(memalign((size_t)1 << 62, 1), ENOMEM);
    for (size_t size = 0; size < 3 * MIB; size = 5 * size + 1) {
        void *rounded[] = {memalign(0, size), memalign(48, size), valloc(size), pvalloc(size)};
        CHECK(IS_ALIGNED(rounded[0], 16) && IS_ALIGNED(rounded[1], 64) && IS_ALIGNED(rounded[2], page));
        CHECK(IS_ALIGNED(rounded[3], page) && malloc_usable_size(rounded[3]) >= (size + page - 1) / page * page);
        for (size_t index = 0; index < COUNT(rounded); index++) free(rounded[index]);
        for (size_t align = 8; align <= 8 * MIB; align *= 2) {
            void *objects[] = {aligned_alloc(align, size), memalign(align, size), NULL};
            CHECK(posix_memalign(&objects[2], align, size) == 0);
            for (size_t index = 0; index < COUNT(objects); index++) {
                CHECK(IS_ALIGNED(objects[index], align < 16 ? 16 : align) && malloc_usable_size(objects[index]) >= size);
                char *moved = realloc(memset(objects[index], 7, size), size + 20000 * index + 1);
                CHECK(size == 0 || (moved[0] == 7 && moved[size - 1] == 7));
                free(moved);
            }
        }
    }
}

static void contents(void) {
    for (size_t size = 1; size < 20 * MIB; size = next_size(size)) {
        char *object = malloc(size);
        CHECK(IS_ALIGNED(object, 16) && malloc_usable_size(object) >= size);
        free(memset(object, 0xFF, malloc_usable_size(object)));
        object = calloc(size, 1);
        CHECK(IS_ALIGNED(object, 16) && object[0] == 0 && !memcmp(object, object + 1, size - 1));
        free(object);
    }
    /* All usable bytes survive, on the way up and on the way down. */
    unsigned char *object = NULL;
    size_t size = 1, written = 0;
    for (int is_growing = 1; size > 0; size = is_growing ? next_size(size) : size * 2 / 3) {
        object = realloc(object, size);
        CHECK(IS_ALIGNED(object, 16));
        for (size_t at = 0; at < written && at < size; at += 1 + at / 64) CHECK(object[at] == at % 251);
        size_t kept = written < size ? written : size;
        for (written = kept; written < malloc_usable_size(object); written++) object[written] = written % 251;
        is_growing &= size < 40 * MIB;
    }
    free(object);
}

static void errno_is_kept(void) {
    static void *objects[50000];
    for (size_t index = 0; index < COUNT(objects); index++) objects[index] = malloc(index % 500 ? index % 2000 : 3 * MIB);
    errno = EDOM;
    for (size_t index = 0; index < COUNT(objects); index++) free(objects[index]);
    CHECK(errno == EDOM);
}

static void out_of_memory(void) {
    size_t most = (figure("/proc/self/status", "VmSize:") << 10) + 96 * MIB;
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){most, most}) == 0);
    for (size_t size = 1000; size < 8 * MIB; size *= 11) {
        void **list = NULL, **next;
        size_t total = 0;
        for (errno = 0; (next = malloc(size)); list = next, total += size) *next = list;
        CHECK(errno == ENOMEM && total > 32 * MIB);
        for (; list; list = next) next = *list, free(list);
    }
}

static void only_ours(void) {
    FAILS(aligned_alloc(48, 96), EINVAL);
    FAILS(aligned_alloc(0, 96), EINVAL);
    /* Objects have no header, and the sized and internal calls reach the same heap. */
    size_t before = counters().in_use, neighbours = 0;
    static char *objects[100000];
    for (size_t index = 0; index < COUNT(objects); index++) objects[index] = index % 2 ? malloc(64) : __libc_malloc(64);
    for (size_t index = 1; index < COUNT(objects); index++) neighbours += objects[index] == objects[index - 1] + 64;
    CHECK(neighbours > COUNT(objects) * 9 / 10 && malloc_usable_size(objects[0]) == 64);
    for (size_t index = 0; index < COUNT(objects); index++) index % 3 ? free_sized(objects[index], 64) : __libc_free(objects[index]);
    free_aligned_sized(aligned_alloc(MIB, 4 * MIB), MIB, 4 * MIB);
    free_sized(realloc(malloc(1000), 600), 600);
    free_sized(NULL, 0);
    CHECK(counters().in_use < before + MIB);

    /* Two buffers that grow by turns in small steps are in each other's way, and still seldom move. */
    char *buffers[2] = {0};
    size_t moves = 0;
    for (size_t step = 0; step < 4000; step++) {
        char *old = buffers[step % 2];
        moves += (buffers[step % 2] = realloc(old, 2048 * step + 1)) != old;
    }
    CHECK(moves < 150);
}

#if !__GLIBC_PREREQ(2, 33)
struct mallinfo2 { size_t arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost; };
struct mallinfo2 mallinfo2(void) __attribute__((weak));
#endif

static void reports(void) {
    struct mallinfo2 before = mallinfo2();
    char *object = filled(64 * MIB), *text;
    struct mallinfo2 after = mallinfo2();
    CHECK(after.uordblks - before.uordblks >= 64 * MIB && after.uordblks - before.uordblks < 65 * MIB);
    CHECK(after.arena == after.uordblks + after.fordblks && counters().in_use == after.uordblks);
    CHECK(counters().thp + counters().small_pages == after.arena && counters().peak_resident >= after.arena);

    size_t len, longer[20], shorter[2] = {0, 7};
    memset(longer, 1, sizeof longer);
    CHECK(megablock_get_counters((void *)longer, sizeof longer) == sizeof(struct megablock_counters) && longer[19] == 0);
    CHECK(megablock_get_counters((void *)shorter, sizeof *shorter) == sizeof *shorter && shorter[0] > 0 && shorter[1] == 7);
    FILE *stream = open_memstream(&text, &len);
    CHECK(malloc_info(0, stream) == 0 && malloc_info(1, stream) == EINVAL && fclose(stream) == 0 && strstr(text, "</malloc>"));

    free(object);
    CHECK(malloc_trim(0) == 1 && resident() < 8 * MIB);
    free(filled(64 * MIB));
    CHECK(megablock_trim() >= 56 * MIB && resident() < 8 * MIB);
    CHECK(megablock_dump_profile("/dev/null") != 0 && mallopt(M_ARENA_MAX, 2) == 1);
    megablock_set_limit(40 * MIB);
    CHECK(counters().limit == 40 * MIB);
}

static void limit(void) {
    free(filled(200 * MIB));
    CHECK(counters().limit == 64 * MIB && resident() < 64 * MIB);
}

static void dense_heap(void) {
    for (size_t size = 48; size < MIB; size *= 20)
        for (size_t total = 0; total < 64 * MIB; total += size) filled(size);
    /* Where memory is fragmented, the helper has to collapse some. The alarm ends a wait in vain. */
    while (figure("/proc/self/smaps_rollup", "AnonHugePages:") << 10 < resident() / 100 * 95) usleep(100000);
}

void *keep_rows(void) {
    for (size_t row = 0; row < 20000; row++) filled(1000);
    return NULL;
}

/* Its caller shows in a profile only if the walk may go beyond the stack's last page. */
__attribute__((noinline)) void below_a_long_frame(void) {
    volatile char room[200000];
    room[0] = 0, keep_rows(), room[1] = 0;
}

void *on_another_thread(void *unused) { return below_a_long_frame(), unused; }

static void profiled(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, on_another_thread, NULL) == 0 && pthread_join(thread, NULL) == 0);
    contents();
    alignments();
    keep_rows();
    CHECK(megablock_dump_profile("early.pb.gz") == 0 && megablock_dump_profile("/no/such/file") == ENOENT);
}

static void closes_stderr(void) { free(filled(100)), fclose(stderr); }

/* Each of these must abort. */
static void free_stack(void) { long local; free(malloc(8)), free(&local); }
static void free_static(void) { static long value; free(&value); }
static void free_mapped(void) { free(mmap(NULL, MIB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)); }
static void free_wild(void) { free(malloc(8)), free((void *)-4096); }
static void free_odd(void) { free(malloc(64)), free(filled(64) + 1); }
static void free_inside_large(void) { free(filled(MIB) + 4096); }
static void realloc_foreign(void) { long local; CHECK(realloc(&local, 100)); }
static void size_of_foreign(void) { long local; CHECK(malloc_usable_size(&local)); }

MAIN(CASE(edges) CASE(alignments) CASE(contents) CASE(errno_is_kept) CASE(out_of_memory) CASE(only_ours) CASE(reports)
     CASE(limit) CASE(dense_heap) CASE(profiled) CASE(closes_stderr) CASE(free_stack) CASE(free_static) CASE(free_mapped)
     CASE(free_wild) CASE(free_odd) CASE(free_inside_large) CASE(realloc_foreign)
     CASE(size_of_foreign))
