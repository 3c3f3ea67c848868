/* What a program counts on from the process around its heap: its descriptors, its end, and fork. */
#include "cases.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>

static atomic_int is_over;

static pthread_t started(void *(*body)(void *)) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, NULL) == 0);
    return thread;
}

/* This makes the heap grow, sample zeroed buffers, read its limit and collapse, all of which read files. */
static void *use_the_heap(void *unused) {
    static char *buffers[96];
    for (int round = 0; round < 3; round++) {
        for (size_t index = 0; index < COUNT(buffers); index++) buffers[index] = calloc(1, MIB + 4096 * index);
        for (size_t index = 0; index < COUNT(buffers); index++) memset(buffers[index], 1, MIB);
        for (size_t index = 0; index < COUNT(buffers); index++) buffers[index] = realloc(buffers[index], 2 * MIB);
        for (size_t index = 0; index < COUNT(buffers); index++) free(buffers[index]);
    }
    while (counters().resident > 16 * MIB) free(filled(100000)), usleep(10000);
    return is_over = 1, unused;
}

static void ordinary_work(void) { pthread_join(started(use_the_heap), NULL), use_the_heap(NULL); }

static int witness;
static atomic_int private_opens;

/* The filter sends each `openat` here, on the thread that has called it. The call fails. */
static void on_open(int signal, siginfo_t *info, void *context) {
    CHECK(syscall(SYS_fcntl, witness, F_GETFD) == -1);
    private_opens++;
#ifdef __x86_64__
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RAX] = -EACCES;
#else
    ((ucontext_t *)context)->uc_mcontext.regs[0] = -EACCES;
#endif
}

static void *watched_work(void *unused) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(steps), steps}) == 0);
    return use_the_heap(unused);
}

/* With several threads, whichever opens a file for the heap, the helper included, lacks the program's descriptors. */
static void no_file_opens_among_the_programs(void) {
    witness = dup(2);
    sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = on_open, .sa_flags = SA_SIGINFO}, NULL);
    pthread_join(started(watched_work), NULL);
    CHECK(private_opens > 0);
}

/* As a shell redirects, and as a daemon counts on the lowest free descriptor. */
static void descriptors_stay_the_programs(void) {
    int null = fcntl(open("/dev/null", O_RDWR), F_DUPFD, 100), lowest;
    close(lowest = dup(null));
    pthread_t thread = started(use_the_heap);
    while (!is_over) {
        CHECK(dup(null) == lowest && close(lowest) == 0);
        CHECK(dup2(null, lowest) == lowest && write(lowest, "x", 1) == 1 && close(lowest) == 0);
    }
    pthread_join(thread, NULL);
}

static sem_t turn;
static pthread_t main_thread;

/* The helper would watch these for as long as they stay. */
static void *reserve_buffers(void *unused) {
    for (int index = 0; index < 64; index++) memset(malloc(MIB), 1, 4096);
    free(filled(64 * MIB));
    CHECK(threads() > 1 || !getenv("MEGABLOCK_BACKGROUND"));
    return unused;
}

static void *outlive_main(void *unused) { return pthread_join(main_thread, NULL), reserve_buffers(unused); }
static void *outlive_main_idly(void *unused) { return pthread_join(main_thread, NULL), unused; }
static void *exit_without_hooks(void *unused) { return outlive_main(unused), syscall(SYS_exit, 0), unused; }

static void takes_signals(void) {
    sigset_t blocked;
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &blocked) == 0 && !sigismember(&blocked, SIGTERM));
}

static void end_after(void *(*last)(void *)) {
    main_thread = pthread_self();
    fputs("buffered", stdout);
    if (last) started(last);
    pthread_exit(NULL);
}

static void ends_with_main(void) { atexit(takes_signals), reserve_buffers(NULL), end_after(NULL); }
static void ends_with_a_worker(void) { atexit(takes_signals), end_after(outlive_main); }
static void ends_with_an_idle_thread(void) { atexit(takes_signals), reserve_buffers(NULL), end_after(outlive_main_idly); }
static void ends_without_hooks(void) { end_after(exit_without_hooks); }

static volatile sig_atomic_t forks, is_child;

static void arm(void) { setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 300}, NULL); }

static void fork_in_handler(int signal) {
    int status, saved = errno;
    pid_t child = fork();
    if (child == 0) {
        is_child = 1;
        return;
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    forks++, errno = saved;
    arm();
}

/* Each child returns into the interrupted call, and then takes every lock. `hold` bytes keep a helper at work. */
static void fork_from_handlers(size_t hold) {
    static char *rows[256];
    timer_t watchdog;
    CHECK(syscall(SYS_timer_create, CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGKILL}, &watchdog) == 0);
    CHECK(syscall(SYS_timer_settime, (int)(intptr_t)watchdog, 0, &(struct itimerspec){.it_value.tv_sec = 120}, NULL) == 0);
    for (size_t total = 0; total < hold; total += MIB) memset(malloc(MIB), 1, 4096);
    signal(SIGALRM, fork_in_handler), arm();
    for (unsigned step = 0; forks < 300 && !is_child; step++) {
        unsigned row = step * 2654435761u >> 24;
        free(rows[row]), rows[row] = malloc(step % 3 ? 40 + 100 * row : hold / 64 + 100 * row);
        if (step % 5000 == 0) free(filled(hold / 2)), megablock_flush_thread_cache();
    }
    signal(SIGALRM, is_child ? SIG_DFL : SIG_IGN), alarm(60);
    for (size_t row = 0; row < COUNT(rows); row++) free(rows[row]);
    malloc_trim(0);
    if (fork() == 0) _exit(0);
    CHECK(wait(NULL) > 0);
}

static void forks_from_a_handler(void) { fork_from_handlers(0); }
static void forks_from_a_handler_beside_the_helper(void) { fork_from_handlers(64 * MIB); }

static pthread_mutex_t late_lock = PTHREAD_MUTEX_INITIALIZER;
static sem_t is_forking;

static void take_late_lock(void) { sem_post(&is_forking), pthread_mutex_lock(&late_lock); }
static void drop_late_lock(void) { pthread_mutex_unlock(&late_lock); }

/* This hook runs after the heap's, as glibc's own locking does. */
static void register_first(int count, char **arguments) {
    if (count == 2 && !strcmp(arguments[1], "fork_waits_for_a_thread_that_allocates")) {
        int (*glibcs)(void *, void *, void *, void *) = dlvsym(RTLD_DEFAULT, "__register_atfork",
#ifdef __x86_64__
                                                               "GLIBC_2.3.2"
#else
                                                               "GLIBC_2.17"
#endif
        );
        CHECK(glibcs && glibcs(take_late_lock, drop_late_lock, drop_late_lock, NULL) == 0);
    }
}
__attribute__((section(".preinit_array"), used)) static void (*const preinit)(int, char **) = register_first;

static char *made_during_fork[3];

static void *allocate_under_late_lock(void *unused) {
    char *growing = filled(3000);
    pthread_mutex_lock(&late_lock), sem_post(&turn), sem_wait(&is_forking);
    made_during_fork[0] = calloc(5000, 1), made_during_fork[1] = memalign(4 * MIB, 100);
    for (size_t size = 4000; size < 3 * MIB; size += size / 4) growing = realloc(growing, size);
    made_during_fork[2] = growing;
    free(filled(200000));
    return pthread_mutex_unlock(&late_lock), unused;
}

static void check_and_free_those(void) {
    CHECK(made_during_fork[0][4999] == 0 && (uintptr_t)made_during_fork[1] % (4 * MIB) == 0 && made_during_fork[2][2999] == 1);
    CHECK((made_during_fork[2] = realloc(made_during_fork[2], 100000))[2999] == 1);
    for (size_t index = 0; index < COUNT(made_during_fork); index++) free(made_during_fork[index]);
    malloc_trim(0);
}

static void fork_waits_for_a_thread_that_allocates(void) {
    int status;
    sem_init(&turn, 0, 0), sem_init(&is_forking, 0, 0);
    pthread_t thread = started(allocate_under_late_lock);
    sem_wait(&turn);
    if (fork() == 0) alarm(60), check_and_free_those(), _exit(0);
    pthread_join(thread, NULL), check_and_free_those();
    CHECK(wait(&status) > 0 && status == 0);
}

/* From glibc 2.41, `fork` takes a lock under which `popen` allocates once eight streams are open. */
static void *open_pipes(void *unused) {
    for (int index = 0; index < 40; index++) CHECK(popen("exit", "r"));
    for (int round = 0; round < 100; round++) megablock_flush_thread_cache(), CHECK(pclose(popen("exit", "r")) == 0);
    return is_over = 1, unused;
}

static void forks_beside_popen(void) {
    pthread_t thread = started(open_pipes);
    while (!is_over) {
        pid_t child = fork();
        if (child == 0) _exit(0);
        CHECK(waitpid(child, NULL, 0) == child);
    }
    pthread_join(thread, NULL);
}

#ifdef __x86_64__
static char *watched;
static atomic_int has_heard;

static long patched(char *start, size_t len, long number, int advice) {
    has_heard |= start <= watched && watched < start + len && advice == MADV_DONTNEED;
    return syscall(number, start, len, advice);
}

static long patched_madvise(char *start, size_t len, int advice) { return patched(start, len, SYS_madvise, advice); }
static long patched_munmap(char *start, size_t len) { return patched(start, len, SYS_munmap, MADV_DONTNEED); }

static void patch(const char *name, void *replacement) {
    char *code = dlsym(RTLD_NEXT, name), *page = (char *)((uintptr_t)code & -4096);
    CHECK(mprotect(page, 8192, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
    /* mov rax, replacement; jmp rax */
    memcpy(code, "\x48\xb8", 2), memcpy(code + 2, &replacement, 8), memcpy(code + 10, "\xff\xe0", 2);
}

/* UCX and Open MPI learn in this way that memory which they have registered has lost its pages. */
static void patches_of_libc_hear_of_releases(void) {
    patch("madvise", patched_madvise), patch("munmap", patched_munmap);
    char *buffer = filled(12 * MIB);
    has_heard = 0, watched = buffer + 6 * MIB;
    free(buffer), malloc_trim(0);
    CHECK(has_heard);
}
#define FOR_THIS_CPU CASE(patches_of_libc_hear_of_releases)
#else
#define FOR_THIS_CPU
#endif

MAIN(CASE(ordinary_work) CASE(no_file_opens_among_the_programs) CASE(descriptors_stay_the_programs) CASE(ends_with_main)
     CASE(ends_with_a_worker) CASE(ends_with_an_idle_thread) CASE(ends_without_hooks) CASE(forks_from_a_handler)
     CASE(forks_from_a_handler_beside_the_helper) CASE(fork_waits_for_a_thread_that_allocates) CASE(forks_beside_popen)
     FOR_THIS_CPU)
