//! Streams in tokio tasks. While the stand-in is paused, any call that waited for the GPU would hang.

use std::time::Duration;

use megablock::gpu::{AsyncStream, Request, Stream};
use tokio::time::timeout;

use crate::rig::{LEN, Rig, direct, staged};
use crate::support::eventually;
use crate::support::runtimes::{one_thread, soon};
use crate::support::stand_in::{self, count, fail, fail_times, pause};

const MOMENT: Duration = Duration::from_millis(10);

/// Like `for_each_vendor`, for drops that end on another thread.
fn for_each_vendor(body: impl Fn(Rig)) {
    stand_in::for_each_vendor(|_| {
        let threads = crate::support::kernel::threads_named("megablock-");
        body(Rig::new());
        eventually("all is given back", || {
            count("live") == 0 && crate::support::kernel::threads_named("megablock-") == threads
        });
    });
}

#[test]
fn a_timeout_around_a_future_that_owns_a_stream_does_not_wait_for_the_gpu() {
    for_each_vendor(|rig| {
        let (file, runtime) = (rig.file(staged()), one_thread());
        let (device, mut stream) = (rig.gpu.alloc(LEN).unwrap(), rig.gpu.async_stream().unwrap());
        pause(true);
        stream.push(Request::read(&file, &device, 0));
        stream.download(&rig.pinned, &device, rig.pinned.pool().get(LEN).unwrap());
        assert!(
            runtime.block_on(async { timeout(MOMENT, async move { stream.wait().await }).await.is_err() })
        );
        drop(runtime);
        assert!(rig.pinned.pool().stats().in_use >= LEN);
        pause(false);
        eventually("the buffer is back", || rig.pinned.pool().stats().in_use == 0);
        assert!(rig.download(&device) == rig.contents);
    });
}

#[test]
fn waits_that_are_given_up_lose_nothing_and_synchronize_covers_the_users_own_work() {
    for_each_vendor(|rig| {
        let (file, device, mut users) =
            (rig.file(direct()), rig.gpu.alloc(LEN).unwrap(), rig.gpu.stream().unwrap());
        // SAFETY: the user's stream outlives this.
        let mut stream = AsyncStream::new(unsafe { Stream::from_raw(&rig.gpu, users.as_raw()) }).unwrap();
        one_thread().block_on(async {
            stream.push(Request::read(&file, &device, 0).tag(1));
            assert_eq!(soon(stream.wait()).await.unwrap().unwrap().tag, 1);
            pause(true);
            (2..5)
                .for_each(|tag| stream.push(Request::read(&file, &rig.gpu.alloc(9000).unwrap(), 0).tag(tag)));
            users.download(&rig.pinned, &device, rig.pinned.pool().get(LEN).unwrap());
            assert!(
                timeout(MOMENT, stream.wait()).await.is_err()
                    && timeout(MOMENT, stream.synchronize()).await.is_err()
            );
            pause(false);
            let done = soon(stream.synchronize()).await.unwrap();
            assert!(
                done.into_iter()
                    .map(|done| (done.tag, done.result.unwrap().bytes))
                    .eq((2..5).map(|tag| (tag, 9000)))
            );
            assert!(users.poll().unwrap().buffers.into_one().unwrap() == rig.contents);
            assert!(stream.wait().await.unwrap().is_none());
        });
    });
}

#[test]
fn a_failed_gpu_ends_the_wait_and_a_late_drop_leaves_the_users_stream_alone() {
    stand_in::with(megablock::gpu::Vendor::Nvidia).run(|| {
        let rig = Rig::new();
        let (device, users) = (rig.gpu.alloc(100).unwrap(), rig.gpu.stream().unwrap());
        // SAFETY: the user's stream lives until this has been dropped.
        let mut stream = AsyncStream::new(unsafe { Stream::from_raw(&rig.gpu, users.as_raw()) }).unwrap();
        fail("cuMemcpyHtoDAsync_v2", 0, 1);
        stream.upload(&rig.pinned, rig.pinned.pool().get(100).unwrap(), &device);
        assert!(one_thread().block_on(soon(stream.wait())).unwrap().unwrap().result.is_err());

        fail_times("cuEventSynchronize", 0, u32::MAX, 700);
        stream.upload(&rig.pinned, rig.pinned.pool().get(100).unwrap(), &device);
        assert!(one_thread().block_on(soon(stream.wait())).unwrap().unwrap().result.is_err());
        stream.upload(&rig.pinned, rig.pinned.pool().get(100).unwrap(), &device);
        let waits = count("cuStreamSynchronize");
        drop(stream);
        eventually("the stream has gone", || crate::support::kernel::threads_named("megablock-") == 0);
        assert_eq!((count("cuStreamSynchronize"), rig.pinned.pool().stats().in_use), (waits, 4096));
    });
}
