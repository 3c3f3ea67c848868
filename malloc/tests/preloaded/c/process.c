/* Allocations at the awkward moments of a process: its start and end, threads, the loader and fork. */
#include "cases.h"

#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/wait.h>

void allocate_under_lock(void), trim_in_hooks(void);

static char *earliest;
static atomic_int is_over;

static void churn(void) { free(filled(100)), free(filled(MIB)); }

/* This runs before every constructor, even the C library's. The first allocation is the one inside `atexit`. */
static void before_all(void) {
    for (int index = 0; index < 100; index++) atexit(churn);
    earliest = filled(5000);
}
__attribute__((section(".preinit_array"), used)) static void (*const preinit)(void) = before_all;
__attribute__((destructor)) static void after_all(void) { free(earliest), churn(); }

static void start_and_end(void) { CHECK(earliest[4999] == 1 && counters().limit == 64 * MIB); }

static void run_threads(size_t count, void *(*body)(void *), void (*meanwhile)(void)) {
    pthread_t all[8];
    for (size_t index = 0; index < count; index++) CHECK(pthread_create(&all[index], NULL, body, (void *)index) == 0);
    if (meanwhile) meanwhile();
    is_over = 1;
    for (size_t index = 0; index < count; index++) pthread_join(all[index], NULL);
}

static void *swap_objects(void *seed) {
    static size_t *_Atomic slots[500];
    unsigned state = (uintptr_t)seed;
    for (int step = 0; step < 50000; step++) {
        size_t words = 1 + rand_r(&state) % (step % 50 ? 100 : 30000), *object = malloc(words * 8);
        object[0] = object[words - 1] = words;
        if ((object = atomic_exchange(&slots[rand_r(&state) % COUNT(slots)], object))) {
            words = object[0];
            if (step % 3 == 0) object = realloc(object, words * 20);
            CHECK(object[words - 1] == words && malloc_usable_size(object) >= words * 8);
            free(object);
        }
    }
    return NULL;
}

static void threads_share(void) { run_threads(6, swap_objects, NULL); }

static pthread_key_t key;
static sem_t exiting;
static void (*touch)(void);

static void on_thread_exit(void *object) { free(object), churn(); }

/* The C library frees for such a thread after its exit hooks. Some never allocate themselves. */
static void *short_life(void *number) {
    if ((uintptr_t)number % 2) pthread_setspecific(key, filled(100));
    sem_post(&exiting);
    return NULL;
}

static void threads_come_and_go(void) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    /* Too large for the cache of stacks, so that each exit frees the last one's records. */
    pthread_attr_setstacksize(&attributes, 64 * MIB);
    pthread_key_create(&key, on_thread_exit);
    sem_init(&exiting, 0, 0);
    for (uintptr_t number = 0; number < 1000; number++) {
        pthread_t thread;
        CHECK(pthread_create(&thread, &attributes, short_life, (void *)number) == 0);
        sem_wait(&exiting);
        if (number % 20 == 0) while (threads() > 2) usleep(100);
    }
    CHECK(counters().metadata < MIB * 2 / 3);
}

static void *use_tls(void *unused) {
    pthread_attr_t attributes;
    /* This allocates with the thread's lock held. */
    for (int round = 0; round < 300; round++) pthread_getattr_np(pthread_self(), &attributes), pthread_attr_destroy(&attributes);
    return touch(), unused;
}

static void *keep_allocating(void *unused) {
    while (!is_over) allocate_under_lock(), free(strdup("text")), usleep(50);
    return unused;
}

static void load_libraries(void) {
    for (int round = 0; round < 20; round++) {
        void *library = dlopen("libwith_tls.so", RTLD_NOW);
        CHECK(library && (touch = dlsym(library, "touch")) && !dlopen("libmissing.so", RTLD_NOW) && dlerror());
        pthread_t all[8];
        for (size_t index = 0; index < COUNT(all); index++) pthread_create(&all[index], NULL, use_tls, NULL);
        for (size_t index = 0; index < COUNT(all); index++) pthread_join(all[index], NULL);
        dlclose(library);
    }
}

static void loader(void) { run_threads(2, keep_allocating, load_libraries); }

static void fork_often(void) {
    for (int round = 0, status; round < 30; round++) {
        char *inherited = filled(100000);
        if (fork() == 0) alarm(120), free(inherited), run_threads(1, short_life, churn), exit(0);
        CHECK(wait(&status) > 0 && status == 0);
        free(inherited);
    }
}

static void forks(void) { sem_init(&exiting, 0, 0), run_threads(3, keep_allocating, fork_often); }

/* One thread allocates with a stream's lock held, and another waits for that with the list of streams locked. */
static void *use_streams(void *number) {
    while (!is_over) {
        if (number) {
            fflush(NULL);
        } else {
            flockfile(stdout), usleep(200), free(filled(MIB + rand() % MIB)), funlockfile(stdout);
        }
        usleep(50);
    }
    return NULL;
}

static void forks_beside_streams(void) { sem_init(&exiting, 0, 0), run_threads(2, use_streams, fork_often); }

static void loader_error_survives(void) {
    CHECK(!dlopen("libmissing.so", RTLD_NOW));
    free(realloc(calloc(1, 1), 5000)), pthread_atfork(NULL, NULL, NULL);
    char *message = dlerror();
    CHECK(message && strstr(message, "libmissing.so"));
}

static void hooks_trim(void) { trim_in_hooks(), sem_init(&exiting, 0, 0), fork_often(); }

/* As when Python loads an extension. */
static void late_cxx_library(void) {
    void (*run)(void) = dlsym(dlopen("liboperators.so", RTLD_NOW | RTLD_LOCAL), "failures");
    CHECK(run);
    run();
}

MAIN(CASE(start_and_end) CASE(threads_share) CASE(threads_come_and_go) CASE(loader) CASE(forks) CASE(hooks_trim)
     CASE(forks_beside_streams) CASE(loader_error_survives) CASE(late_cxx_library))
