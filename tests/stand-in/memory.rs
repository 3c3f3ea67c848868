//! GPU memory, pinned host memory, and the copies between them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::IntoRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard};

use crate::control::{count, note_peak, require};
use crate::runtime::{current, is_hip};
use crate::streams::{enqueue, free_signal};
use crate::{get, put};

/// GPU addresses start here, where the host cannot map anything.
const FIRST_ADDRESS: u64 = 1 << 62;
const CAPACITY: usize = 8 << 30;
const POISON: u8 = 0xDD;
/// HIP packs smaller allocations into blocks of this size.
const BLOCK: u64 = 2 << 20;
const SYNC_MEMOPS: i32 = 6;
const CONTEXT_SYNC_MEMOPS: u32 = 0x80;

struct Allocation {
    gpu: i32,
    bytes: Vec<u8>,
    syncs_memops: bool,
}

pub struct Memory {
    next: u64,
    /// The key is an allocation's start address.
    allocations: BTreeMap<u64, Allocation>,
    pins: Vec<Range<usize>>,
    context_flags: u32,
}

pub fn memory() -> MutexGuard<'static, Memory> {
    static MEMORY: Mutex<Memory> = Mutex::new(Memory {
        next: FIRST_ADDRESS,
        allocations: BTreeMap::new(),
        pins: Vec::new(),
        context_flags: 1,
    });
    MEMORY.lock().unwrap()
}

impl Memory {
    pub fn on_gpu(&mut self, gpu: i32, address: u64, len: usize) -> &mut [u8] {
        let found = self.allocations.range_mut(..=address).next_back().filter(|(_, found)| found.gpu == gpu);
        let bytes = found
            .and_then(|(start, found)| found.bytes.get_mut((address - start) as usize..)?.get_mut(..len));
        require(bytes.is_some(), "a range is not live memory of the current GPU");
        bytes.unwrap()
    }

    fn holding(&mut self, address: u64) -> (u64, &mut Allocation) {
        self.on_gpu(current(), address, 1);
        self.allocations.range_mut(..=address).next_back().map(|(&start, found)| (start, found)).unwrap()
    }

    /// Makes a file that stands for a dma-buf from `origin`, and holds the range as another device would
    /// read it now. Without `SYNC_MEMOPS`, no copy has landed yet.
    fn export(&mut self, origin: u64, address: u64, len: usize) -> i32 {
        let has_landed =
            self.context_flags & CONTEXT_SYNC_MEMOPS != 0 || self.holding(address).1.syncs_memops;
        let path = std::env::temp_dir().join(format!("stand-in-{}", std::process::id()));
        let file = std::fs::File::create_new(&path).unwrap();
        std::fs::remove_file(path).unwrap();
        let bytes = self.on_gpu(current(), address, len);
        file.write_all_at(&if has_landed { bytes.to_vec() } else { vec![POISON; len] }, address - origin)
            .unwrap();
        file.into_raw_fd()
    }

    /// HIP exports all of the block or the large allocation that the range lies in.
    fn export_backing(&mut self, address: u64, len: usize) -> (i32, u64) {
        let origin = self.holding(address).0 / BLOCK * BLOCK;
        (self.export(origin, address, len), address - origin)
    }

    fn on_host(&self, start: usize, len: usize) -> &'static mut [u8] {
        require(
            self.pins.iter().any(|pin| pin.start <= start && start + len <= pin.end),
            "a buffer is not pinned",
        );
        // SAFETY: the range is pinned, so it is mapped, and the caller has lent it to a copy.
        unsafe { std::slice::from_raw_parts_mut(start as *mut u8, len) }
    }
}

/// Enqueues a copy. The copy pauses midway, to catch a caller that reuses the buffer too early.
fn copy(stream: usize, host: usize, address: u64, len: usize, is_upload: bool) -> i32 {
    let gpu = current();
    memory().on_host(host, len);
    enqueue(stream, move || {
        let before = {
            let bytes = memory().on_host(host, len);
            if !is_upload {
                bytes.fill(POISON);
            }
            bytes.to_vec()
        };
        std::thread::sleep(std::time::Duration::from_micros(200));
        let mut memory = memory();
        let (host, device) = (memory.on_host(host, len), memory.on_gpu(gpu, address, len));
        require(*host == *before, "a buffer was reused before its copy was done");
        if is_upload { device.copy_from_slice(host) } else { host.copy_from_slice(device) }
    })
}

export! {
    cuMemAlloc_v2 | hipMalloc (address: *mut u64, len: usize) -> i32 {
        require(len > 0, "an allocation is empty");
        if len > CAPACITY {
            return 2;
        }
        let mut memory = memory();
        let room = (len as u64 + 1).next_multiple_of(4096);
        let is_packed = is_hip() && memory.next % BLOCK + room <= BLOCK;
        let start = if is_packed { memory.next } else { memory.next.next_multiple_of(BLOCK) };
        memory.next = start + if room < BLOCK { room } else { room.next_multiple_of(BLOCK) };
        memory.allocations.insert(start, Allocation { gpu: current(), bytes: vec![0; len], syncs_memops: false });
        count("live", 1);
        put(address, start)
    }
    cuMemFree_v2 | hipFree (address: u64) -> i32 {
        let is_memory = memory().allocations.remove(&address).is_some_and(|freed| freed.gpu == current());
        require(is_memory || free_signal(address as usize), "a bad free");
        require(count(&format!("registered {address}"), 0) == 0, "freed memory is still registered");
        count("live", -1).min(0) as i32
    }
    cuMemHostRegister_v2 | hipHostRegister (start: usize, len: usize, flags: u32) -> i32 {
        require(current() >= 0 && flags == 1, "a pin is not portable");
        let pins = &mut memory().pins;
        if pins.iter().any(|pin| pin.start < start + len && start < pin.end) {
            return 712;
        }
        pins.push(start..start + len);
        note_peak("most pinned", pins.iter().map(|pin| pin.len() as i64).sum());
        count("live", 1).min(0) as i32
    }
    cuMemHostUnregister | hipHostUnregister (start: usize) -> i32 {
        require(memory().pins.extract_if(.., |pin| pin.start == start).count() == 1, "a bad unpin");
        count("live", -1).min(0) as i32
    }
    cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync (to: u64, from: usize, len: usize, stream: usize) -> i32 {
        copy(stream, from, to, len, true)
    }
    cuMemcpyDtoHAsync_v2 | hipMemcpyDtoHAsync (to: usize, from: u64, len: usize, stream: usize) -> i32 {
        copy(stream, to, from, len, false)
    }
    cuMemcpyDtoDAsync_v2 | hipMemcpyDtoDAsync (to: u64, from: u64, len: usize, stream: usize) -> i32 {
        let gpu = current();
        let before = memory().on_gpu(gpu, from, len).to_vec();
        enqueue(stream, move || {
            let mut memory = memory();
            require(*memory.on_gpu(gpu, from, len) == *before, "GPU memory was reused before its copy was done");
            memory.on_gpu(gpu, to, len).copy_from_slice(&before);
        })
    }
    cuPointerSetAttribute | hipPointerSetAttribute (value: *const u32, attribute: i32, address: u64) -> i32 {
        require(attribute == SYNC_MEMOPS, "an unknown attribute");
        memory().holding(address).1.syncs_memops = get(value) == 1;
        0
    }
    cuCtxGetFlags (flags: *mut u32) -> i32 { put(flags, memory().context_flags) }
    cuCtxSetFlags (flags: u32) -> i32 {
        require(flags & 1 == 1, "the context's other flags were lost");
        memory().context_flags = flags;
        0
    }
    cuMemGetHandleForAddressRange (fd: *mut i32, address: u64, len: usize, _kind: i32, _flags: u64) -> i32 {
        put(fd, memory().export(address, address, len))
    }
    hipMemGetHandleForAddressRange (fd: *mut i32, address: u64, len: usize, _kind: i32, _flags: u64) -> i32 {
        put(fd, memory().export_backing(address, len).0)
    }
    hsa_amd_portable_export_dmabuf (address: u64, len: usize, fd: *mut i32, offset: *mut u64) -> i32 {
        let exported = memory().export_backing(address, len);
        put(fd, exported.0) + put(offset, exported.1)
    }
}
