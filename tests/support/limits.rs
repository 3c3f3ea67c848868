//! Ways for a process to restrict itself. None needs privilege or outlives the process.

#[cfg(target_env = "gnu")]
type Resource = libc::__rlimit_resource_t;
#[cfg(not(target_env = "gnu"))]
type Resource = libc::c_int;

pub fn set_limit(resource: Resource, value: usize) {
    let limit = libc::rlimit { rlim_cur: value as u64, rlim_max: value as u64 };
    // SAFETY: the input is live.
    assert_eq!(unsafe { libc::setrlimit(resource, &raw const limit) }, 0);
}

pub fn disable_thp() {
    // SAFETY: the request takes no pointer.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize) }, 0);
}

/// Makes a system call fail with `errno` in this thread and those it starts, as a container may.
pub fn refuse(call: libc::c_long, errno: i32) {
    filter(call, libc::SECCOMP_RET_ERRNO | errno as u32, libc::SECCOMP_RET_ALLOW);
}

/// This system call kills the process.
pub fn forbid(call: libc::c_long) {
    filter(call, libc::SECCOMP_RET_KILL_PROCESS, libc::SECCOMP_RET_ALLOW);
}

/// This system call raises SIGSYS in the calling thread.
pub fn trap(call: libc::c_long) {
    filter(call, libc::SECCOMP_RET_TRAP, libc::SECCOMP_RET_ALLOW);
}

/// Any other system call kills the process.
pub fn allow_only(call: libc::c_long) {
    filter(call, libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_KILL_PROCESS);
}

/// Like `allow_only`, for several calls.
pub fn allow_these(calls: &[libc::c_long]) {
    let allow = |&call| [step(UNLESS_EQUAL_SKIP, 1, call as u32), step(RETURN, 0, libc::SECCOMP_RET_ALLOW)];
    let steps = [step(LOAD, 0, 0)].into_iter().chain(calls.iter().flat_map(allow));
    install(&mut steps.chain([step(RETURN, 0, libc::SECCOMP_RET_KILL_PROCESS)]).collect::<Vec<_>>());
}

/// Makes `MADV_DONTNEED` succeed and do nothing in this thread and those it starts, as an emulator may.
pub fn ignore_dontneed() {
    ignore(libc::SYS_madvise, 2, libc::MADV_DONTNEED);
}

/// Makes the process's CPU time read as zero, so that the heap never finds other threads busy.
///
/// Where they are, it leaves collapses to the helper. On a loaded or emulated CPU even the harness or the helper can
/// seem busy. Call this after the heap has started, since a filter that is there before changes what it measures.
pub fn let_other_threads_seem_idle() {
    ignore(libc::SYS_clock_gettime, 0, libc::CLOCK_PROCESS_CPUTIME_ID);
}

/// Makes a call succeed and do nothing if the argument with this index has this value.
fn ignore(call: libc::c_long, argument: u32, value: i32) {
    const ARGUMENTS: u32 = 16;
    install(&mut [
        step(LOAD, 0, 0),
        step(UNLESS_EQUAL_SKIP, 3, call as u32),
        step(LOAD, 0, ARGUMENTS + 8 * argument),
        step(UNLESS_EQUAL_SKIP, 1, value as u32),
        step(RETURN, 0, libc::SECCOMP_RET_ERRNO),
        step(RETURN, 0, libc::SECCOMP_RET_ALLOW),
    ]);
}

const LOAD: u32 = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
const UNLESS_EQUAL_SKIP: u32 = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
const RETURN: u32 = libc::BPF_RET | libc::BPF_K;

fn step(code: u32, jf: u8, k: u32) -> libc::sock_filter {
    libc::sock_filter { code: code as u16, jt: 0, jf, k }
}

fn filter(call: libc::c_long, for_call: u32, for_others: u32) {
    let is_call = step(UNLESS_EQUAL_SKIP, 1, call as u32);
    install(&mut [step(LOAD, 0, 0), is_call, step(RETURN, 0, for_call), step(RETURN, 0, for_others)]);
}

fn install(filter: &mut [libc::sock_filter]) {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program is live during the call, which copies it.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
        assert_eq!(
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &raw const program),
            0
        );
    }
}

pub fn run_on_cpu(cpu: usize) {
    let set = [1u64 << cpu];
    // SAFETY: the set is live and has the stated size.
    assert_eq!(unsafe { libc::sched_setaffinity(0, size_of_val(&set), set.as_ptr().cast()) }, 0);
}

/// Sets the calling thread's scheduling policy.
pub fn set_policy(policy: i32, sched_priority: i32) {
    // SAFETY: the input is live.
    let result = unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &raw const sched_priority) };
    assert_eq!(result, 0);
}

/// Takes objects of one size until the allocator refuses, frees them, and returns their total.
pub fn fill_and_free(size: usize) -> usize {
    let mut objects = Vec::<Vec<u8>>::new();
    loop {
        let mut object = Vec::new();
        if objects.try_reserve(1).is_err() || object.try_reserve_exact(size).is_err() {
            return objects.len() * size;
        }
        objects.push(std::hint::black_box(object));
    }
}

/// Leaves the heap with free memory that has pages, in a size that it has learnt is hardly touched.
pub fn leave_stale_pages(size: usize) {
    let mut buffers: Vec<Vec<u8>> = (0..(64 << 20) / size).map(|_| Vec::with_capacity(size)).collect();
    let count = buffers.len();
    buffers[count / 8..][..count / 2].iter_mut().for_each(|buffer| buffer.resize(size, 1));
    std::hint::black_box(buffers);
}

/// Becomes like an ordinary user with this locked-memory limit. Root would ignore the limit.
pub fn limit_locked_memory(bytes: usize) {
    const CAP_IPC_LOCK: u32 = 14;
    set_limit(libc::RLIMIT_MEMLOCK, bytes);
    drop_capability(CAP_IPC_LOCK);
}

/// Takes one of the first 32 capabilities from this thread.
pub fn drop_capability(capability: u32) {
    const VERSION_3: u32 = 0x2008_0522;
    let (mut header, mut sets) = ([VERSION_3, 0], [0u32; 6]);
    // SAFETY: the header and the sets are live, and have the sizes of this version.
    unsafe {
        assert_eq!(libc::syscall(libc::SYS_capget, &raw mut header, &raw mut sets), 0);
        sets[..3].iter_mut().for_each(|set| *set &= !(1 << capability));
        assert_eq!(libc::syscall(libc::SYS_capset, &raw mut header, &raw const sets), 0);
        // So that a program that root starts does not get it back. Other users have no need.
        libc::prctl(libc::PR_CAPBSET_DROP, capability as usize, 0usize, 0usize, 0usize);
    }
}

/// Like `limit_locked_memory`. Root also becomes a user that nothing else runs as, since io_uring counts all
/// of a user's processes together.
pub fn become_a_user_with_locked_memory(bytes: usize) {
    limit_locked_memory(bytes);
    // SAFETY: none of these calls takes a pointer.
    unsafe {
        assert!(libc::getuid() != 0 || libc::setuid(60_000) == 0);
        libc::prctl(libc::PR_SET_DUMPABLE, 1usize, 0usize, 0usize, 0usize);
    }
}
