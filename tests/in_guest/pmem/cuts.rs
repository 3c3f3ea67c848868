//! Targets that lose their pages under a running server, and what the program around it sees of SIGBUS.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::channel;

use megablock::pmem::{Client, Error, ErrorKind, Method, Server, Target};

use super::{connect, devdax, fsdax, known, ordinary_file, read, serve};
use crate::guest::shell;
use crate::rdma::{ADDRESS, LONG};
use crate::support::child::{is_isolated, isolated};
use crate::support::limits::set_limit;
use crate::support::{KIB, MIB};

const LEN: usize = 512 * KIB;

/// Cuts the file again and again while its server stores, commits and reads.
fn cut_under_load(path: &str) {
    type Work = fn(&mut Client, &mut [u8]) -> Result<(), Error>;
    let works: [Work; 3] = [
        |client, bytes| client.write(0, bytes),
        |client, bytes| client.read(0, bytes),
        |client, _| client.commit(LEN as u64 - 8, 1),
    ];
    for round in 0..30 {
        let file = File::create(path).unwrap();
        file.set_len(LEN as u64).unwrap();
        let server = serve(Server::builder(), path);
        let mut client = connect(&server, Method::Rpc);
        let (progress, has_progressed) = channel();
        let error = std::thread::scope(|scope| {
            scope.spawn(move || {
                (0..2).for_each(|_| has_progressed.recv_timeout(LONG).unwrap());
                // The pause only varies the step of the request that the cut meets.
                std::thread::sleep(std::time::Duration::from_micros(round as u64 * 300));
                file.set_len(0).unwrap();
            });
            let mut bytes = vec![1; LEN];
            loop {
                match works[round % works.len()](&mut client, &mut bytes) {
                    Ok(()) => _ = progress.send(()),
                    Err(error) => break error,
                }
            }
        });
        assert!(
            error.kind() == ErrorKind::Storage && error.to_string().contains("cut"),
            "round {round}: {error}"
        );
        let later = connect(&server, Method::Rpc).read(0, &mut [0]).unwrap_err();
        assert_eq!(later.kind(), ErrorKind::Storage, "round {round}: {later}");
    }
}

fn bus_handler() -> usize {
    // SAFETY: a `sigaction` may be all zeroes, and the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        assert_eq!(libc::sigaction(libc::SIGBUS, std::ptr::null(), &raw mut action), 0);
        action.sa_sigaction
    }
}

fn set_bus_handler(handler: usize, flags: i32) {
    // SAFETY: a `sigaction` may be all zeroes, and each caller's handler has the type that its flags state.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler, flags);
        assert_eq!(libc::sigaction(libc::SIGBUS, &raw const action, std::ptr::null_mut()), 0);
    }
}

/// Loads from a mapping of an empty file, which is no target. Returns the address, if it survives.
fn fault_elsewhere() -> usize {
    let empty = tempfile::tempfile().unwrap();
    // SAFETY: the kernel picks the addresses, and the load lies in them.
    unsafe {
        let page =
            libc::mmap(std::ptr::null_mut(), 1, libc::PROT_READ, libc::MAP_SHARED, empty.as_raw_fd(), 0);
        page.cast::<u8>().read_volatile();
        page.addr()
    }
}

fn raise_bus() {
    // SAFETY: it takes no pointer.
    assert_eq!(unsafe { libc::raise(libc::SIGBUS) }, 0);
}

/// The address that `mend` was last given.
static MENDED: AtomicUsize = AtomicUsize::new(0);

/// A program's own handler, which puts zeroes where a page has gone.
extern "C" fn mend(_: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the kernel passes the information, and the page is the one of `fault_elsewhere`.
    let page = unsafe { libc::mmap((*info).si_addr(), 1, libc::PROT_READ, flags, -1, 0) };
    MENDED.store(page.addr(), SeqCst);
}

guest_tests! {
    fn a_dax_file_that_is_cut_under_load_fails_the_request_and_not_the_server() {
        let file = fsdax();
        isolated().run(|| cut_under_load(file.0));
    }

    fn a_dax_target_leaves_every_other_bus_error_to_the_program() {
        let file = fsdax();
        let handler = mend as *const () as usize;
        isolated().run(|| {
            set_bus_handler(handler, libc::SA_SIGINFO);
            let target = Target::open(file.0).unwrap();
            assert_eq!(fault_elsewhere(), MENDED.load(SeqCst));
            drop(target);
            assert_eq!(bus_handler(), handler);
        });
        let fault: fn() = || _ = fault_elsewhere();
        let fault_twice: fn() = || _ = [fault_elsewhere(), fault_elsewhere()];
        let once = libc::SA_SIGINFO | libc::SA_RESETHAND;
        for (case, (handler, flags, cause, is_fatal)) in [
            (libc::SIG_DFL, 0, fault, true),
            (libc::SIG_DFL, 0, raise_bus, true),
            (libc::SIG_IGN, 0, fault, true),
            (libc::SIG_IGN, 0, raise_bus, false),
            (handler, once, fault, false),
            (handler, once, fault_twice, true),
        ].into_iter().enumerate() {
            let outcome = isolated().outcome(|| {
                set_bus_handler(handler, flags);
                let _target = Target::open(file.0).unwrap();
                cause();
            });
            if let Some(outcome) = outcome {
                let ending = (outcome.status.success(), outcome.status.signal());
                assert_eq!(ending, (!is_fatal, is_fatal.then_some(libc::SIGBUS)), "case {case}: {}", outcome.stderr);
            }
        }
    }

    fn a_devdax_that_goes_away_fails_the_request_even_if_the_program_blocks_signals() {
        let path = devdax();
        let driver = |action: &str| shell(&format!("echo dax0.0 > /sys/bus/dax/drivers/device_dax/{action}"));
        let outcome = isolated().outcome(|| {
            nix::sys::signal::SigSet::all().thread_block().unwrap();
            let server = serve(Server::builder(), path);
            let mut client = connect(&server, Method::Rpc);
            client.write(0, b"before").unwrap();
            driver("unbind");
            assert_eq!(client.write(0, b"record").unwrap_err().kind(), ErrorKind::Storage);
            assert_eq!(connect(&server, Method::Rpc).read(0, &mut [0]).unwrap_err().kind(), ErrorKind::Storage);
        }).unwrap();
        driver("bind");
        assert!(outcome.status.success(), "{}\n{}", outcome.status, outcome.stderr);
    }

    fn an_ordinary_file_that_is_cut_under_load_needs_no_signal_handler() {
        let file = ordinary_file();
        isolated().run(|| {
            let handler = bus_handler();
            let target = Target::open(file.0).unwrap();
            assert_eq!(bus_handler(), handler);
            drop(target);
            cut_under_load(file.0);
        });
    }

    fn files_that_take_no_plain_write_are_still_served() {
        let file = ordinary_file();
        if !is_isolated() {
            shell("mkdir -p /run/huge; mount -t hugetlbfs none /run/huge; truncate -s 4M /run/huge/target; fallocate -l 64M /run/disk/target");
        }
        let outcomes = [("/run/huge/target", usize::MAX), (file.0, MIB)].map(|(path, file_size_limit)| {
            isolated().outcome(|| {
                let target = || Target::options().allow_volatile(true).open(path).unwrap();
                if file_size_limit != usize::MAX {
                    set_limit(libc::RLIMIT_FSIZE, file_size_limit);
                }
                let server = Server::builder().start(target(), (ADDRESS, 0)).unwrap();
                let mut client = connect(&server, Method::Rpc);
                client.write(3 * MIB as u64, &known(1, KIB)).unwrap();
                assert_eq!(read(&mut client, 3 * MIB as u64, KIB), known(1, KIB));
            })
        });
        shell("umount /run/huge");
        for outcome in outcomes.map(Option::unwrap) {
            assert!(outcome.status.success(), "{}\n{}", outcome.status, outcome.stderr);
        }
    }
}
