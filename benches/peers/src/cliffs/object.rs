//! One object from the C allocator: how it is allocated, written, checked and freed.

use std::hint::black_box;
use std::ptr;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::pattern::{Call, PAGE, Writing};

/// Dropping an object checks and frees it.
pub struct Object {
    /// An allocation of `size` bytes, which this object owns.
    start: *mut u8,
    size: u32,
    /// What has been written so far.
    written: Writing,
    /// The value of each written byte. It is never zero, so that a discarded page shows.
    tag: u8,
    /// Whether the object came from `calloc`, and has not been written.
    is_zeroed: bool,
}

// SAFETY: the object owns its allocation, and any thread may use or free one.
unsafe impl Send for Object {}

/// Hides the pointer from the optimiser, which could otherwise remove the call and the writes.
fn allocated(start: *mut libc::c_void, size: usize) -> *mut u8 {
    let start = black_box(start);
    assert!(!start.is_null(), "cannot allocate {size} bytes");
    start.cast()
}

fn allocate(call: Call, size: usize) -> *mut u8 {
    let start = match call {
        // SAFETY: `calloc` accepts any size.
        Call::Calloc => unsafe { libc::calloc(1, size) },
        Call::Aligned(alignment) => {
            let mut start = ptr::null_mut();
            // SAFETY: `start` is a valid place for the result. A failure leaves it null.
            unsafe { libc::posix_memalign(&mut start, alignment, size) };
            assert!(
                black_box(start).addr() & (alignment - 1) == 0,
                "{start:p} is not aligned to {alignment}"
            );
            start
        }
        // SAFETY: `malloc` accepts any size.
        _ => unsafe { libc::malloc(size) },
    };
    allocated(start, size)
}

/// The offsets of the first, a middle and the last written byte.
fn probes(writing: Writing, size: usize) -> Option<[usize; 3]> {
    let last = writing.end(size).checked_sub(1)?;
    Some([0, (last / 2) & !(writing.stride() - 1), last])
}

impl Object {
    /// An object that grows by `realloc` is written as it grows.
    pub fn new(call: Call, size: usize, writing: Writing, tag: u8) -> Self {
        let first_size = call.first_size(size);
        let mut object = Self {
            start: allocate(call, first_size),
            size: first_size as u32,
            written: Writing::Nothing,
            tag: tag | 1,
            is_zeroed: call == Call::Calloc,
        };
        object.write(writing);
        while object.size() < size {
            object.grow(call.next_size(object.size(), size));
        }
        object
    }

    fn size(&self) -> usize {
        self.size as usize
    }

    fn grow(&mut self, size: usize) {
        let old_end = self.written.end(self.size());
        // SAFETY: `start` is a live allocation, and the result replaces it.
        self.start = allocated(unsafe { libc::realloc(self.start.cast(), size) }, size);
        self.size = size as u32;
        self.fill_from(old_end);
    }

    /// Writes an object that has not been written yet.
    pub fn write(&mut self, writing: Writing) {
        if self.is_zeroed && writing != Writing::Nothing {
            self.check_zeroes(writing);
            self.is_zeroed = false;
        }
        self.written = writing;
        self.fill_from(0);
    }

    fn fill_from(&mut self, from: usize) {
        let end = self.written.end(self.size());
        let stride = self.written.stride();
        if stride == 1 {
            // SAFETY: `from` is zero or the end for a smaller size, and `end` is at most the size.
            unsafe { self.start.add(from).write_bytes(self.tag, end - from) };
            black_box(self.start);
            return;
        }
        let mut offset = (from + stride - 1) & !(stride - 1);
        while offset < end {
            // SAFETY: `end` is at most the size.
            unsafe { self.start.add(offset).write_volatile(self.tag) };
            offset += stride;
        }
    }

    /// Checks only bytes that are about to be written, so that it touches no other page.
    fn check_zeroes(&mut self, writing: Writing) {
        for offset in probes(writing, self.size()).into_iter().flatten() {
            // SAFETY: a probe is inside the object.
            let byte = unsafe { self.start.add(offset) };
            let found = if self.size() < PAGE {
                // SAFETY: `calloc` has initialised the byte.
                unsafe { byte.read_volatile() }
            } else {
                // A new page takes one fault for an exchange, but two for a read and then a write.
                // SAFETY: `calloc` has initialised the byte, and no other thread can reach it.
                unsafe { AtomicU8::from_ptr(byte) }.swap(black_box(0), Ordering::Relaxed)
            };
            assert!(found == 0, "calloc gave {found} at offset {offset} of {} bytes", self.size);
        }
    }

    pub fn check(&self) {
        for offset in probes(self.written, self.size()).into_iter().flatten() {
            // SAFETY: a probe is inside the object, and has been written.
            let found = unsafe { self.start.add(offset).read_volatile() };
            assert!(found == self.tag, "offset {offset} of {} bytes has changed to {found}", self.size);
        }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        self.check();
        // SAFETY: `start` is a live allocation, and nothing uses it again.
        unsafe { libc::free(black_box(self.start).cast()) };
    }
}
