//! A bump allocator for records. The owners of records recycle them, and all are freed together.
#![allow(unsafe_code, reason = "places values in raw memory")]

use core::alloc::Layout;

use super::Zeroable;
use crate::sync::{HeldLocks, Mutex};
use crate::sys::{Extent, Kernel};

/// Address space is taken this much at a time. Only the pages that records touch become resident.
const STEP: usize = 1 << 20;

/// Mappings form a list, newest first. The first bytes of each hold the extent of the one before.
const HEADER: usize = size_of::<Extent>();

struct Mappings {
    newest: Extent,
    unused: Extent,
}

impl Mappings {
    /// Maps `len` bytes, and returns the part after the header.
    fn add(&mut self, kernel: &dyn Kernel, len: usize) -> Option<Extent> {
        let addr = kernel.map_metadata(len).ok()?;
        // SAFETY: the memory was just mapped, and is page-aligned.
        unsafe { (addr as *mut Extent).write(self.newest) };
        self.newest = Extent::new(addr, len);
        Some(Extent::new(addr + HEADER, len - HEADER))
    }
}

pub(crate) struct MetadataAllocator {
    kernel: &'static dyn Kernel,
    mappings: Mutex<Mappings>,
}

impl MetadataAllocator {
    /// The allocator is its own first record.
    pub fn new(kernel: &'static dyn Kernel) -> Option<&'static Self> {
        let mut mappings = Mappings { newest: Extent::new(0, 0), unused: Extent::new(0, 0) };
        let Extent { addr, len } = mappings.add(kernel, STEP)?;
        mappings.unused = Extent::new(addr + size_of::<Self>(), len - size_of::<Self>());
        const { assert!(HEADER.is_multiple_of(align_of::<Self>())) };
        // SAFETY: the memory is ours and aligned, and is not reused.
        unsafe {
            (addr as *mut Self).write(Self { kernel, mappings: Mutex::new(mappings) });
            Some(&*(addr as *const Self))
        }
    }

    /// The address of zeroed memory that is the caller's for good. At most page-aligned.
    fn take(&self, layout: Layout) -> Option<usize> {
        let mappings = &mut *self.mappings.lock();
        if layout.size() > STEP / 2 {
            let own = mappings.add(self.kernel, layout.size() + layout.align().max(HEADER))?;
            return Some(own.addr.next_multiple_of(layout.align()));
        }
        if mappings.unused.addr.next_multiple_of(layout.align()) + layout.size() > mappings.unused.end() {
            mappings.unused = mappings.add(self.kernel, STEP)?;
        }
        let addr = mappings.unused.addr.next_multiple_of(layout.align());
        mappings.unused = Extent::new(addr + layout.size(), mappings.unused.end() - addr - layout.size());
        Some(addr)
    }

    pub fn place<T>(&self, make: impl FnOnce() -> T) -> Option<&'static T> {
        self.place_slice(1, core::iter::once_with(make))?.first()
    }

    /// Places `len` values, or as many as `values` gives.
    pub fn place_slice<T>(&self, len: usize, values: impl Iterator<Item = T>) -> Option<&'static [T]> {
        let start = self.take(Layout::array::<T>(len).ok()?)? as *mut T;
        let mut written = 0;
        for value in values.take(len) {
            // SAFETY: the memory is ours, aligned, and has room for `len` values.
            unsafe { start.add(written).write(value) };
            written += 1;
        }
        // SAFETY: that many values were written, and the memory is not reused.
        Some(unsafe { core::slice::from_raw_parts(start, written) })
    }

    /// A zeroed value on pages of its own, none of which is touched.
    pub fn zeroed_pages<T: Zeroable>(&self) -> Option<&'static T> {
        let layout = Layout::new::<T>().align_to(self.kernel.page_size()).ok()?.pad_to_align();
        // SAFETY: the memory is zeroed, which is a valid `T`, and is not reused.
        Some(unsafe { &*(self.take(layout)? as *const T) })
    }

    pub fn hold_locks(&'static self, held: &mut HeldLocks) {
        held.hold(&self.mappings);
    }

    /// Unmaps every record, the allocator among them.
    ///
    /// # Safety
    ///
    /// Nothing uses the allocator or any of its records again.
    #[cfg(any(test, fuzzing))]
    pub unsafe fn destroy(this: *const Self) {
        // SAFETY: the caller's promise. Each header is read before its mapping goes.
        unsafe {
            let (kernel, mut next) = ((*this).kernel, (*this).mappings.lock().newest);
            while next.len > 0 {
                let older = (next.addr as *const Extent).read();
                let _ = kernel.unmap(core::mem::replace(&mut next, older));
            }
        }
    }
}
