//! Streams: pushing waits for nothing, and nothing goes away under a stream.

use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::thread;

use megablock::gpu::{ErrorKind, Request, StagedCause, Stream, Vendor};

use crate::rig::{LEN, Rig, direct, staged};
use crate::support::limits::refuse;
use crate::support::stand_in::{self, count, fail, fail_times, for_each_vendor, pause};
use crate::support::{MIB, eventually, is_readable};

#[test]
fn a_write_waits_for_the_work_before_it_on_the_users_stream_and_a_drop_waits_for_the_write() {
    for_each_vendor(|_| {
        let rig = Rig::new();
        for (byte, options) in [(1, staged()), (2, direct())] {
            let (file, device, mut users) =
                (rig.file(options), rig.gpu.alloc(LEN).unwrap(), rig.gpu.stream().unwrap());
            // SAFETY: the stream outlives this.
            let mut ours = unsafe { Stream::from_raw(&rig.gpu, users.as_raw()) };
            let (mut host, before) = (rig.pinned.pool().get(LEN).unwrap(), rig.on_disk());
            host.fill(byte);
            pause(true);
            users.upload(&rig.pinned, host, &device);
            ours.push(Request::write(&file, &device, 0));
            drop((file, device));
            assert!(ours.poll().is_none() && ours.pending() == 1 && rig.on_disk() == before);
            pause(false);
            drop(ours);
            assert!(rig.on_disk() == [byte; LEN] && users.poll().is_some());
        }
    });
}

#[test]
fn a_forgotten_stream_keeps_its_buffers_out_of_the_pool() {
    stand_in::with(Vendor::Nvidia).run(|| {
        let rig = Rig::new();
        let mut stream = rig.gpu.stream().unwrap();
        pause(true);
        stream.download(
            &rig.pinned,
            &rig.gpu.alloc(16 * MIB).unwrap(),
            rig.pinned.pool().get(16 * MIB).unwrap(),
        );
        std::mem::forget(stream);
        assert!(rig.pinned.pool().get(1).is_err());
        drop(rig);
        assert_eq!(count("cuMemFree_v2") + count("cuMemHostUnregister"), 0);
    });
}

#[test]
fn the_direct_route_is_tried_before_a_stream_relies_on_it() {
    stand_in::with(Vendor::Nvidia).run(|| {
        let rig = Rig::new();
        let (device, mut stream) = (rig.gpu.alloc(MIB).unwrap(), rig.gpu.stream().unwrap());
        let [refused, refused_on_push, refused_late, emptied] = &[(); 4].map(|()| rig.file(direct()));
        let mut run = |make: fn(&_, &_, _) -> _, file| {
            stream.push(make(file, &device, 0));
            stream.wait().unwrap().result
        };
        fail("cuFileRead", 0, libc::ENODEV);
        assert!(
            matches!(run(Request::read, refused).unwrap().cause, Some(StagedCause::Refused { .. }))
                && count("cuFileReadAsync") == 0
        );
        fail("cuFileReadAsync", 0, 5038);
        assert_eq!(run(Request::read, refused_on_push).unwrap().staged, MIB);
        assert_eq!(run(Request::read, refused_late).unwrap().direct, MIB);
        fail("a transfer on a stream", 0, libc::ENODEV);
        assert_eq!(run(Request::read, refused_late).unwrap_err().kind(), ErrorKind::NoDirectRoute);
        assert_eq!(run(Request::read, refused_late).unwrap().staged, MIB);
        emptied.file().set_size(0).unwrap();
        assert_eq!([(); 2].map(|()| run(Request::write, emptied).unwrap().direct), [0, MIB]);
        drop(stream);
        assert_eq!((count("cuMemFree_v2"), count("cuFileStreamDeregister")), (0, 1));
    });
}

#[test]
fn hipfile_has_direct_streams_from_0_5() {
    for (minor, staged, calls) in [("4", MIB, 0), ("5", 0, 1)] {
        stand_in::with(Vendor::Amd).env("STAND_IN_HIPFILE", minor).run(|| {
            let rig = Rig::new();
            let (mut stream, device) = (rig.gpu.stream().unwrap(), rig.gpu.alloc(MIB).unwrap());
            stream.push(Request::read(&rig.file(direct()), &device, 0));
            assert_eq!(stream.wait().unwrap().result.unwrap().staged, staged);
            drop(stream);
            assert_eq!(
                ["cuFileReadAsync", "hipFileStreamRegister", "cuFileStreamDeregister"].map(count),
                [calls; 3]
            );
            assert!(rig.download(&device) == rig.contents[..MIB]);
        });
    }
}

#[test]
fn a_short_read_on_a_stream_shows_no_earlier_bytes() {
    for_each_vendor(|_| {
        let rig = Rig::new();
        let (file, device, mut stream) =
            (rig.file(staged()), rig.gpu.alloc(MIB).unwrap(), rig.gpu.stream().unwrap());
        [0, LEN as u64 - 10]
            .into_iter()
            .for_each(|offset| stream.push(Request::read(&file, &device, offset)));
        assert_eq!([(); 2].map(|()| stream.wait().unwrap().result.unwrap().bytes), [MIB, 10]);
        assert!(rig.download(&device)[10..].iter().all(|&byte| byte == 0));
    });
}

#[test]
fn a_stream_stages_although_every_ring_fails() {
    for_each_vendor(|_| {
        refuse(libc::SYS_io_uring_enter, libc::EBADF);
        let rig = Rig::new();
        let (file, device) = (rig.file(staged()), rig.gpu.alloc(LEN).unwrap());
        let mut stream = rig.gpu.stream().unwrap();
        stream.push(Request::read(&file, &device, 0));
        assert_eq!(stream.wait().unwrap().result.unwrap().staged, LEN);
        assert!(rig.download(&device) == rig.contents);
    });
}

#[test]
fn an_amd_gpu_whose_streams_cannot_wait_for_a_signal_still_stages() {
    for function in ["hipExtMallocWithFlags", "hipStreamWaitValue64"] {
        stand_in::with(Vendor::Amd).run(|| {
            fail_times(function, 0, u32::MAX, 801);
            crate::scenarios::a_stream_keeps_its_order_and_owns_its_memory();
            assert!(count(function) > 0 && count("live") == 0);
        });
    }
}

/// Makes reads hang in this thread and those it starts, until the result is closed. That is readable once
/// a read hangs.
fn stall_reads() -> OwnedFd {
    let step = |code: u32, jt: u8, k: u32| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let calls = [libc::SYS_io_uring_enter, libc::SYS_pread64, libc::SYS_preadv, libc::SYS_preadv2];
    let mut filter = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    filter.extend(
        (1..=4).rev().zip(calls).map(|(skip, call)| step(libc::BPF_JMP | libc::BPF_JEQ, skip, call as u32)),
    );
    filter.extend(
        [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_USER_NOTIF].map(|end| step(libc::BPF_RET, 0, end)),
    );
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program is live during the call, which gives a new descriptor.
    unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize);
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        let listener =
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program);
        assert!(listener >= 0, "{}", std::io::Error::last_os_error());
        OwnedFd::from_raw_fd(listener as i32)
    }
}

#[test]
fn a_stream_that_waits_for_its_disk_holds_up_no_other_on_amd() {
    stand_in::with(Vendor::Amd).run(|| {
        let rig = Rig::new();
        let (file, device) = (rig.file(staged()), rig.gpu.alloc(4096).unwrap());
        let start = || {
            let mut stream = rig.gpu.stream().unwrap();
            stream.push(Request::read(&file, &device, 0));
            stream
        };
        let (stall, stalled) =
            thread::scope(|scope| scope.spawn(|| (stall_reads(), start())).join().unwrap());
        // A failure must not wait for these two.
        let (mut stalled, mut other) = (ManuallyDrop::new(stalled), ManuallyDrop::new(None));
        let mut hung = libc::pollfd { fd: stall.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the entry is live.
        eventually("a read hangs", || unsafe { libc::poll(&raw mut hung, 1, 0) } == 1);
        let other = other.insert(start());
        eventually("the other stream is done", || other.poll().is_some_and(|done| done.result.is_ok()));
        assert!(stalled.poll().is_none());
        drop(stall);
        assert!(matches!(stalled.wait().unwrap().result.unwrap_err().kind(), ErrorKind::Storage(_)));
    });
}

#[test]
fn a_streams_descriptor_is_readable_only_when_there_may_be_a_completion() {
    for_each_vendor(|_| {
        let rig = Rig::new();
        let (device, mut stream) = (rig.gpu.alloc(10).unwrap(), rig.gpu.stream().unwrap());
        let mut host = rig.pinned.pool().get(100).unwrap();
        host.copy_from_slice(&rig.contents[..100]);
        let frozen = host.freeze();
        pause(true);
        // One is pushed before the descriptor exists, and one after.
        stream.upload(&rig.pinned, frozen.slice(3..8).unwrap(), &device);
        assert!(is_readable(&stream, 0) && stream.poll().is_none());
        stream.upload(&rig.pinned, frozen.slice(8..13).unwrap(), &device.slice(5..).unwrap());
        assert!(!is_readable(&stream, 20));
        pause(false);
        let mut returned = Vec::new();
        while stream.pending() > 0 {
            assert!(is_readable(&stream, 60_000));
            returned.extend(std::iter::from_fn(|| stream.poll()).flat_map(|done| done.buffers.into_frozen()));
        }
        assert!(returned == [&frozen[3..8], &frozen[8..13]] && rig.download(&device) == frozen[3..13]);
    });
}
