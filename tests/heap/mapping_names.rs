//! The names of the crate's mappings. Many kernels keep none, so most tests answer the calls themselves.

use std::ffi::CStr;
use std::hint::black_box;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::thread;

use crate::support::child::{Isolated, is_isolated, isolated};
use crate::support::{KIB, MIB, addr, objects};

/// A request to name a range.
struct Call {
    range: Range<usize>,
    name: [u8; 32],
}

impl Call {
    fn name(&self) -> &str {
        CStr::from_bytes_until_nul(&self.name).unwrap().to_str().unwrap()
    }
}

/// Makes `PR_SET_VMA` wait for an answer on the returned file, in this thread and the processes that it starts.
fn intercept() -> OwnedFd {
    const FIRST_ARGUMENT: u32 = 16;
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, offset);
    let unless_equal_skip = |value, steps| step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, steps, value);
    let mut filter = [
        load(0),
        unless_equal_skip(libc::SYS_prctl as u32, 3),
        load(FIRST_ARGUMENT),
        unless_equal_skip(libc::PR_SET_VMA as u32, 1),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_USER_NOTIF),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the program is live during the call, which returns a new file.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
        let listener = libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program);
        assert!(listener >= 0, "{}", std::io::Error::last_os_error());
        OwnedFd::from_raw_fd(listener as i32)
    }
}

/// Answers a call with `errno`, if one comes soon. Returns it unless it is from the thread `ignored`.
fn answer(listener: &OwnedFd, errno: i32, ignored: i32) -> Option<Call> {
    let mut entry = libc::pollfd { fd: listener.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    let mut name = [0u8; 32];
    // SAFETY: the structs are plain integers, and each pointer into this process is to a live value of its type.
    unsafe {
        let mut request: libc::seccomp_notif = std::mem::zeroed();
        libc::poll(&raw mut entry, 1, 10);
        if entry.revents != libc::POLLIN
            || libc::ioctl(entry.fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut request) != 0
        {
            return None;
        }
        let ([_, _, start, len, text, _], caller) =
            (request.data.args.map(|word| word as usize), request.pid as i32);
        let here = libc::iovec { iov_base: name.as_mut_ptr().cast(), iov_len: name.len() };
        libc::process_vm_readv(
            caller,
            &raw const here,
            1,
            &libc::iovec { iov_base: text as *mut _, ..here },
            1,
            0,
        );
        let mut response = libc::seccomp_notif_resp { id: request.id, val: 0, error: -errno, flags: 0 };
        libc::ioctl(entry.fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut response);
        (caller != ignored).then_some(Call { range: start..start + len, name })
    }
}

/// Runs `use_memory` in a process whose every naming gets `errno`, or succeeds if that is zero. Passes the
/// calls to `check`, with the address of each object and the name that it should have.
fn observe(case: Isolated, errno: i32, check: impl FnOnce(&[Call], Vec<(usize, &str)>)) {
    if is_isolated() {
        return case.run(|| use_memory(|addr, name| eprintln!("{addr} {name}")));
    }
    // This thread must not allocate while it answers, since the waiting thread may hold a lock of the heap's.
    let (mut calls, started, mut printed) = (Vec::with_capacity(10_000), OnceLock::new(), String::new());
    thread::scope(|scope| {
        let parent = scope.spawn(|| {
            // SAFETY: the call has no preconditions.
            started.get_or_init(|| (intercept(), unsafe { libc::gettid() }));
            case.run_and_check(|| unreachable!(), |stderr| printed = stderr.into());
        });
        while !parent.is_finished() {
            match started.get() {
                Some((listener, own_thread)) => calls.extend(answer(listener, errno, *own_thread)),
                None => thread::yield_now(),
            }
        }
    });
    let lines = printed.lines().map(|line| line.split_once(' ').unwrap());
    check(&calls, lines.map(|(addr, name)| (addr.parse().unwrap(), name)).collect());
}

/// Grows the heap several times and makes a pool. Visits objects with the name that their mapping should have.
fn use_memory(mut visit: impl FnMut(usize, &str)) {
    assert!(std::fs::File::open("/no/such/file").is_err());
    let held = [200, 100 * KIB, 40 * MIB].map(|size| objects(size, 40 * MIB));
    assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::ENOENT));
    held.iter().for_each(|objects| visit(addr(&**objects.last().unwrap()), "megablock heap"));
    #[cfg(feature = "dma")]
    {
        let pool = megablock::dma::DmaPool::builder().capacity(2 * MIB).pages(megablock::Backing::Thp);
        let pool = pool.lock(false).build().unwrap();
        visit(addr(&*pool.get(4 * KIB).unwrap()), "megablock pool");
    }
}

#[test]
fn the_heap_the_pools_and_the_metadata_each_ask_for_their_name() {
    observe(isolated(), 0, |calls, objects| {
        assert!(objects.len() >= 3 && calls.iter().any(|call| call.name() == "megablock metadata"));
        for (addr, name) in objects {
            assert_eq!(calls.iter().rfind(|call| call.range.contains(&addr)).map(Call::name), Some(name));
        }
    });
}

#[test]
fn naming_stops_at_a_refusal_but_not_at_a_shortage() {
    for errno in [libc::EINVAL, libc::EPERM] {
        observe(isolated(), errno, |calls, _| assert_eq!(calls.len(), 1));
    }
    observe(isolated(), libc::EAGAIN, |calls, _| assert!(calls.len() > 3));
}

#[test]
fn with_the_helper_off_nothing_is_named() {
    observe(isolated().env("MEGABLOCK_BACKGROUND", "0"), 0, |calls, _| assert_eq!(calls.len(), 0));
}

/// The mappings of this process, each with its name if it has one.
fn names() -> Vec<(Range<usize>, Option<String>)> {
    let parse = |line: &str| {
        let mut bounds = line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16).unwrap());
        let name = line.split_once("[anon:").map(|(_, name)| name.trim_end_matches(']').into());
        (bounds.next().unwrap()..bounds.next().unwrap(), name)
    };
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().map(parse).collect()
}

#[test]
fn a_kernel_that_keeps_names_shows_them_even_after_a_mapping_has_moved() {
    isolated().run(|| {
        // SAFETY: the name is a C string, and the range is empty.
        let keeps_names = unsafe { libc::prctl(libc::PR_SET_VMA, 0usize, 0usize, 0usize, c"".as_ptr()) } == 0;
        let check = |addr, name: &str| {
            let found = names().into_iter().find(|(range, _)| range.contains(&addr)).unwrap().1;
            assert_eq!(found.as_deref(), keeps_names.then_some(name));
        };
        use_memory(check);
        assert_eq!(
            names().iter().any(|(_, name)| name.as_deref() == Some("megablock metadata")),
            keeps_names
        );

        let mut buffers = [vec![1u8; 32 * MIB], vec![2; 32 * MIB]];
        for buffer in black_box(&mut buffers) {
            buffer.resize(96 * MIB, 3);
            check(addr(&buffer[95 * MIB]), "megablock heap");
        }
    });
}

#[test]
fn each_growth_of_the_heap_merges_with_the_last() {
    // On small pages all of the heap has the same advice, so only a name could keep neighbours apart.
    isolated().env("MEGABLOCK_PAGES", "small").run(|| {
        let held = objects(MIB, 256 * MIB);
        let mut mappings = names();
        mappings.retain(|(range, _)| held.iter().any(|object| range.contains(&addr(&**object))));
        assert!(mappings.windows(2).all(|pair| pair[0].0.end < pair[1].0.start), "{mappings:x?}");
    });
}
