/* When a program has the helper thread, and what it can do while it has not. */
#include "cases.h"

#include <dirent.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

/* This leaves the heap with work: whole free hugepages, and many that are nearly empty. */
static void load_and_evict(void) {
    static char *rows[12000];
    for (size_t index = 0; index < COUNT(rows); index++) rows[index] = filled(8192);
    for (size_t index = 0; index < COUNT(rows); index++)
        if (index % 64) free(rows[index]);
    free(filled(32 * MIB));
}

static void in_a_child(void (*body)(void)) {
    int status;
    if (fork() == 0) alarm(120), body(), _exit(0);
    CHECK(wait(&status) > 0 && status == 0);
}

/* The kernel refuses this to a process with several threads, as it does a new user namespace. */
static int is_alone(void) { return unshare(CLONE_THREAD) == 0; }

static void stays_alone(void) { CHECK(is_alone()), load_and_evict(), CHECK(is_alone()); }

static void one_thread_gets_no_second(void) { stays_alone(), in_a_child(stays_alone); }

/* With a second thread, glibc aborts: only the caller has kept the right to change its groups. */
static void drops_privileges(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    load_and_evict();
    CHECK(threads() == 1 && prctl(PR_SET_KEEPCAPS, 1) == 0);
    /* Only root can go further. */
    if (setresuid(65534, 65534, 65534) != 0) return;
    CHECK(syscall(SYS_capget, &header, sets) == 0);
    for (size_t index = 0; index < COUNT(sets); index++) sets[index].effective = sets[index].permitted;
    CHECK(syscall(SYS_capset, &header, sets) == 0);
    if (sets[0].effective & 1 << CAP_SETGID) CHECK(setresgid(65534, 65534, 65534) == 0 && setgroups(0, NULL) == 0);
}

#define ALLOW(call) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

static double seconds(void) {
    struct timespec now;
    return clock_gettime(CLOCK_MONOTONIC, &now), now.tv_sec + now.tv_nsec / 1e9;
}

/* That is long enough for ticks, and for anything that is read once a second. */
static void work_in_a_sandbox(size_t count, size_t buffer, int may_ask_for_residency) {
    static char *rows[3000];
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), ALLOW(mmap), ALLOW(munmap), ALLOW(mremap), ALLOW(mprotect), ALLOW(madvise),
        ALLOW(futex), ALLOW(getpid), ALLOW(clock_gettime), ALLOW(exit_group),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mincore, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, may_ask_for_residency ? SECCOMP_RET_ALLOW : SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(steps), steps}) == 0);
    for (double start = seconds(); seconds() - start < 2.5;) {
        for (size_t index = 0; index < count; index++) rows[index] = filled(24 << index % 13);
        for (size_t index = 0; index < count; index++)
            if (index % 700) free(rows[index]);
        free(realloc(filled(buffer), 2 * buffer)), free(calloc(1, buffer));
    }
    _exit(0);
}

static void small_heap_in_a_sandbox(void) { work_in_a_sandbox(150, MIB, 0); }
/* From 16 MiB in use, the heap also calls `mincore`. */
static void large_heap_in_a_sandbox(void) { work_in_a_sandbox(3000, 24 * MIB, 1); }

static sem_t may_exit;

/* It never allocates, so the heap sees neither its start nor its end. */
static void *wait_quietly(void *unused) { return sem_wait(&may_exit), unused; }
static void *allocate(void *unused) { return free(filled(100)), unused; }

static pthread_t started(void *(*body)(void *)) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, NULL) == 0);
    return thread;
}

/* The id of the only thread with the helper's name, or zero. */
static int helper(void) {
    int found = 0;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) {
        char path[300], name[32];
        snprintf(path, sizeof path, "/proc/self/task/%s/stat", task->d_name);
        FILE *file = task->d_name[0] == '.' ? NULL : fopen(path, "r");
        if (!file) continue;
        /* A thread that the helper makes to read a file has its name too, and a later id. */
        if (!found && fscanf(file, "%*d %31s", name) == 1 && !strcmp(name, "(megablock)")) found = atoi(task->d_name);
        fclose(file);
    }
    return closedir(tasks), found;
}

static int awaited_helper(void) {
    int id;
    while (!(id = helper())) usleep(1000);
    return id;
}

/* These waits make no call of the heap's. The alarm ends one that is in vain. */
static void await_one_thread(void) { while (!is_alone()) usleep(10000); }

static void idle_program_shrinks(void) {
    long pages;
    int statm = fileno(fopen("/proc/self/statm", "r"));
    char text[100] = {0};
    load_and_evict();
    do usleep(20000), CHECK(pread(statm, text, sizeof text - 1, 0) > 0 && sscanf(text, "%*d %ld", &pages) == 1);
    while (pages * getpagesize() > 32 * MIB);
}

static void helper_comes_and_goes_with_threads(void) {
    for (int round = 0; round < 2; round++) {
        pthread_t thread = started(wait_quietly);
        int id = awaited_helper();
        /* Neither a trim nor a lack of work ends it, and a child does not inherit it. */
        megablock_trim(), in_a_child(stays_alone);
        if (round == 0) idle_program_shrinks();
        CHECK(helper() == id);
        sem_post(&may_exit), pthread_join(thread, NULL);
        await_one_thread();
    }
    stays_alone();
}

static void spawning_and_joining_keeps_one_helper(void) {
    int changes = 0, last = 0, pauses = 0;
    for (double start = seconds(), before = start; before - start < 2;) {
        pthread_join(started(allocate), NULL);
        int id = awaited_helper();
        changes += id != last, last = id;
        /* On a busy machine the loop may stand still for long enough to lose the helper. */
        pauses += seconds() - before > 0.1, before = seconds();
    }
    CHECK(changes <= 1 + pauses);
    await_one_thread();
}

static void trim_ends_the_helper(void) {
    for (int round = 0; round < 30; round++) {
        pthread_join(started(round % 3 ? allocate : (sem_post(&may_exit), wait_quietly)), NULL);
        /* The trim meets a helper that has only just been made, and one that is asleep. */
        if (round % 2) usleep(2000);
        megablock_trim();
        CHECK(!helper());
    }
}

static void has_a_helper_for_good(void) {
    CHECK(!is_alone());
    int id = awaited_helper();
    megablock_trim(), idle_program_shrinks();
    CHECK(helper() == id);
}

static void always_has_a_helper(void) { has_a_helper_for_good(), in_a_child(has_a_helper_for_good); }

static void never_has_a_helper(void) {
    started(wait_quietly), load_and_evict();
    CHECK(threads() == 2);
}

MAIN(CASE(one_thread_gets_no_second) CASE(drops_privileges) CASE(small_heap_in_a_sandbox) CASE(large_heap_in_a_sandbox)
     CASE(helper_comes_and_goes_with_threads) CASE(spawning_and_joining_keeps_one_helper) CASE(trim_ends_the_helper)
     CASE(always_has_a_helper) CASE(never_has_a_helper))
