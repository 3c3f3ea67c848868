//! Flow-controlled reads into the stand-in's GPU memory.

use std::time::Duration;

use megablock::dma::DmaBuf;
use megablock::gpu::{DeviceBuf, Gpu, PinnedPool, Vendor};
use megablock::rdma::{Access, Endpoint, EndpointBuilder, ErrorKind, Grant, Reader};

#[cfg(not(megablock_pretend))]
use super::missing_hooks::MissingHooks;
use super::{LONG, Rig, silence};
use crate::support::files::{pool, random_bytes};
use crate::support::runtimes::{is_pending, one_thread};
use crate::support::stand_in::{self, count, fail, pause};
use crate::support::{KIB, MIB, is_readable};

const LEN: usize = 700 * KIB + 123;

struct GpuRig {
    rig: Rig,
    gpu: Gpu,
    pinned: PinnedPool,
    bytes: Vec<u8>,
    grant: Grant,
}

impl GpuRig {
    fn with(settings: EndpointBuilder) -> Self {
        let (rig, gpu, bytes) = (Rig::with(settings), Gpu::open(0).unwrap(), random_bytes(1, LEN));
        let mut source = rig.filled(LEN, 0);
        source.copy_from_slice(&bytes);
        let grant = rig.endpoint.domain("rxe0").unwrap().grant(source, Access::Read).unwrap();
        Self { pinned: gpu.pin(&rig.pool).unwrap(), rig, gpu, bytes, grant }
    }

    fn download(&self, buf: &DeviceBuf) -> DmaBuf {
        let mut host = self.rig.filled(buf.len(), 0);
        self.pinned.download(buf, &mut host).unwrap();
        host
    }

    fn staging_bytes(&self) -> usize {
        self.rig.pool.stats().in_use - LEN.next_multiple_of(4096)
    }
}

/// Soft-RoCE has no dma-bufs. In their place this registers plain memory that starts with the export's bytes.
mod dma_bufs {
    use std::ffi::c_void;
    use std::os::unix::fs::FileExt;
    use std::sync::Mutex;

    /// The address and the length of each registration's memory.
    pub static REGISTERED: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

    pub unsafe extern "C" fn register(
        pd: *mut c_void,
        offset: u64,
        len: usize,
        iova: u64,
        fd: i32,
        access: u32,
    ) -> *mut c_void {
        let memory = Box::leak(Box::new(crate::support::files::pool(len).get(len).unwrap()));
        std::fs::File::open(format!("/proc/self/fd/{fd}")).unwrap().read_exact_at(memory, offset).unwrap();
        REGISTERED.lock().unwrap().push((memory.as_ptr().expose_provenance(), len));
        // SAFETY: the type is that of verbs.h, and the memory is never freed.
        unsafe {
            let verbs = libloading::Library::new("libibverbs.so.1").unwrap();
            let register = verbs.get::<extern "C" fn(*mut c_void, *mut u8, usize, u64, u32) -> *mut c_void>(
                "ibv_reg_mr_iova2",
            );
            register.unwrap()(pd, memory.as_mut_ptr(), len, iova, access)
        }
    }

    pub fn bytes_of(index: usize) -> Vec<u8> {
        let (address, len) = REGISTERED.lock().unwrap()[index];
        // SAFETY: the memory is never freed, and no read is in flight.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), len) }.to_vec()
    }
}

guest_tests! {
    fn a_card_without_dma_bufs_stages_reads_in_order_and_says_so() {
        stand_in::with(Vendor::Nvidia).run(|| {
            let this = GpuRig::with(Endpoint::builder());
            let (GpuRig { rig, gpu, pinned, bytes, grant }, mut reader) = (&this, Reader::builder().build().unwrap());
            let ((near, _far), from) = (rig.pair(), grant.descriptor());
            let (peer, whole, elsewhere) = (reader.add(near), gpu.alloc(LEN + 5).unwrap(), Gpu::open(1).unwrap().alloc(9).unwrap());
            let target = whole.slice(5..).unwrap();
            pause(true);
            reader.push_gpu(peer, pinned, &target, from, 1);
            reader.push(peer, rig.filled(10, 0), from, 2);
            reader.push_gpu(peer, pinned, &elsewhere, from.slice(77..).unwrap(), 3);
            reader.push_gpu(peer, pinned, &whole.slice(..0).unwrap(), from, 4);
            // The network is done with all of it, but no read may finish before its copies.
            while reader.bytes_read(peer) < LEN as u64 + 19 {
                assert!(is_readable(&reader, 60_000) && reader.poll().is_none());
            }
            pause(false);
            for (tag, len, staged) in [(1, LEN, LEN), (2, 10, 0), (3, 9, 9), (4, 0, 0)] {
                let done = loop {
                    match reader.poll() {
                        Some(done) => break done,
                        None => assert!(is_readable(&reader, 60_000)),
                    }
                };
                assert_eq!((done.tag, done.result.unwrap(), done.staged, done.staged_cause.is_some()), (tag, len, staged, staged > 0));
                assert!(tag != 1 || done.staged_cause.unwrap().to_string().contains("a card such as mlx5"));
            }
            assert!(this.download(&target) == bytes && this.download(&elsewhere) == bytes[77..86]);

            reader.push_gpu(peer, pinned, &whole, from, 0);
            reader.push_gpu(peer, &gpu.pin(&pool(2 * MIB)).unwrap(), &target, from, 0);
            (0..2).for_each(|_| assert_eq!(reader.wait().unwrap().result.unwrap_err().kind(), ErrorKind::InvalidInput));
            fail("cuMemcpyHtoDAsync_v2", 1, 1);
            reader.push_gpu(peer, pinned, &target, from, 0);
            assert!(reader.wait().unwrap().result.unwrap_err().to_string().contains("libcuda"));

            // In a full pool it waits in line behind an earlier request, and then makes do with one block.
            let mut rest = Vec::from_iter([MIB, 4096].into_iter().flat_map(|len| std::iter::from_fn(move || rig.pool.get(len).ok())));
            let (small, mut earlier) = (target.slice(..20_000).unwrap(), rig.pool.get_async(1));
            assert!(one_thread().block_on(is_pending(&mut earlier)));
            reader.push_gpu(peer, pinned, &small, from.slice(1..).unwrap(), 0);
            assert!(reader.poll().is_none() && rig.pool.stats().waiting == 2);
            drop((rest.pop(), rest.pop()));
            assert_eq!(reader.wait().unwrap().result.unwrap(), 20_000);
            assert_eq!(count("cuMemGetHandleForAddressRange"), 1, "a refusal is remembered");

            // If none comes, it says so.
            rest.push(rig.filled(1, 0));
            let hasty = Rig { pool: rig.pool.clone(), endpoint: Endpoint::builder().timeout(Duration::from_secs(2)).keepalive(None).build(&rig.pool).unwrap() };
            let (near, _far) = hasty.pair();
            let peer = reader.add(near);
            reader.push_gpu(peer, pinned, &small, from, 0);
            let error = reader.wait().unwrap().result.unwrap_err();
            assert!(error.kind() == ErrorKind::Limit && error.to_string().contains("to stage a read"), "{error}");
            drop((rest, earlier));
            assert!(this.download(&small) == bytes[1..20_001] && this.staging_bytes() == 0);
            drop((reader, whole, target, small, elsewhere));
            drop(this);
            assert_eq!(count("live"), 0);
        });
    }

    fn a_peer_that_stalls_while_alone_holds_up_no_later_read_into_a_gpu() {
        stand_in::with(Vendor::Amd).run(|| {
            let this = GpuRig::with(Endpoint::builder().timeout(10 * LONG).ack_timeout(LONG));
            let (GpuRig { rig, gpu, pinned, bytes, grant }, mut reader) = (&this, Reader::builder().build().unwrap());
            let ([(stalled, far), (sound, _far)], target) = ([(); 2].map(|()| rig.pair()), gpu.alloc(LEN).unwrap());
            silence(&far);
            let stalled = reader.add(stalled);
            (0..20).for_each(|_| reader.push_gpu(stalled, pinned, &gpu.alloc(LEN).unwrap(), grant.descriptor(), 0));
            assert!(reader.poll().is_none() && this.staging_bytes() <= MIB);
            let sound = reader.add(sound);
            reader.push_gpu(sound, pinned, &target, grant.descriptor(), 0);
            let done = reader.wait_timeout(LONG).unwrap();
            assert!((done.peer, done.result.unwrap()) == (sound, LEN) && this.download(&target) == bytes);
            assert!(reader.remove(stalled).unwrap().failure().is_some());
            assert_eq!(std::iter::from_fn(|| reader.wait()).filter(|done| done.result.is_err()).count(), 20);
            assert_eq!(this.staging_bytes(), 0);

            #[cfg(feature = "tokio")]
            one_thread().block_on(async {
                let connection = megablock::rdma::AsyncConnection::new(reader.remove(sound).unwrap()).unwrap();
                let target = gpu.alloc(LEN - 3).unwrap();
                let read = connection.read_gpu(pinned, &target, grant.descriptor().slice(3..).unwrap());
                assert!(crate::support::runtimes::soon(read).await.staged == LEN - 3 && this.download(&target) == bytes[3..]);
            });
        });
    }

    fn a_card_with_dma_bufs_writes_whole_pages_in_place_through_one_registration() {
        for &vendor in Vendor::ALL {
            stand_in::with(vendor).run(|| {
                // SAFETY: the function registers live memory at the address that it is asked for.
                let this = GpuRig::with(unsafe { Endpoint::builder().__pretend_dma_bufs(dma_bufs::register) });
                let (GpuRig { rig, gpu, pinned, bytes, grant }, mut reader) = (&this, Reader::builder().build().unwrap());
                let ((near, _far), from) = (rig.pair(), grant.descriptor());
                // On AMD the first allocation pushes the second into the middle of its dma-buf.
                let (peer, _first, target) = (reader.add(near), gpu.alloc(1).unwrap(), gpu.alloc(LEN).unwrap());
                pinned.upload(&rig.filled(LEN, 9), &target).unwrap();
                let pages = LEN / 4096 * 4096;
                for (range, staged) in [(1..5000, 0), (5000..LEN, LEN - pages)] {
                    reader.push_gpu(peer, pinned, &target.slice(range.clone()).unwrap(), from.slice(range.start as u64..).unwrap(), 0);
                    let done = reader.wait().unwrap();
                    assert_eq!((done.result.unwrap(), done.staged), (range.len(), staged));
                    assert_eq!(done.staged_cause.is_some_and(|cause| cause.to_string().contains("whole pages")), staged > 0);
                }
                assert!(dma_bufs::bytes_of(0) == [&[9], &bytes[1..pages]].concat() && this.download(&target)[pages..] == bytes[pages..]);
                assert_eq!(dma_bufs::REGISTERED.lock().unwrap().len(), 1);

                let foreign = reader.connection(peer).unwrap().domain().register_gpu(&target.slice(..pages).unwrap()).unwrap();
                reader.push_foreign(peer, &foreign.slice(2..).unwrap(), from, 0);
                assert_eq!(reader.wait().unwrap().result.unwrap(), pages - 2);
                assert!(dma_bufs::bytes_of(1) == [&[9, 9], &bytes[..pages - 2]].concat());
                let frees = count("cuMemFree_v2");
                drop((foreign, target));
                assert_eq!(count("cuMemFree_v2"), frees + 1, "the reader keeps no GPU memory");
            });
        }
    }
}
