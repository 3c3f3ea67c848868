//! A bump allocator for records, with no lock. The owners of records recycle them, and all are freed
//! together.
#![allow(unsafe_code, reason = "places values in raw memory")]

use core::alloc::Layout;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicUsize};

use super::{Gauge, Link, Record, Table, Zeroable, written};
use crate::sys::{Extent, Kernel};

/// The bytes of the first mapping. It is small, since `mlockall` counts address space.
const FIRST_METADATA_STEP: usize = 384 << 10;
/// The bytes of each later mapping.
const METADATA_STEP: usize = 1 << 20;

const CACHE_LINE: usize = 64;

/// How far a request may go for memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// Only to what the heap has. That makes no system call, so the caller may hold a lock.
    Lists,
    Kernel,
}

/// The first bytes of each mapping.
struct Mapping {
    older: AtomicPtr<Mapping>,
    unused: AtomicUsize,
    end: usize,
    mapped_end: usize,
}

impl Mapping {
    /// It shares out `len` bytes, and maps `more` behind them.
    fn new(kernel: &dyn Kernel, len: usize, more: usize) -> Option<Record<Self>> {
        let addr = kernel.map_metadata(len + more).ok()?;
        let mapping =
            Self { mapped_end: addr + len + more, ..Self::unlisted(addr + size_of::<Self>(), addr + len) };
        // SAFETY: the memory was just mapped, is page-aligned, and is not reused.
        unsafe {
            (addr as *mut Self).write(mapping);
            Some(Record::new(&*(addr as *const Self)))
        }
    }

    fn unlisted(start: usize, end: usize) -> Self {
        Self { older: ptr::null_mut::<Self>().into(), unused: start.into(), end, mapped_end: end }
    }

    fn take(&self, layout: Layout) -> Option<usize> {
        let start = |unused: usize| unused.next_multiple_of(layout.align());
        let end = |unused| Some(start(unused) + layout.size()).filter(|&end| end <= self.end);
        written(&self.unused).fetch_update(Relaxed, Relaxed, end).ok().map(start)
    }
}

pub(crate) struct MetadataAllocator {
    kernel: Record<dyn Kernel>,
    /// The mapping that small records come from.
    current: Link<Mapping>,
    /// The end of the first mapping, from which the large tables come that every heap needs. That saves a short process ten
    /// system calls.
    first_tables: Mapping,
    /// All mappings form a list, newest first.
    newest: AtomicPtr<Mapping>,
    /// The bytes of all records but sparse tables, whether they were touched or not.
    pub taken: Gauge,
}

impl MetadataAllocator {
    /// The allocator is its own first record. Sparse tables of `table_bytes` in all are sure to follow.
    pub fn new(kernel: Record<dyn Kernel>, table_bytes: usize) -> Option<Record<Self>> {
        let first = Mapping::new(&*kernel, FIRST_METADATA_STEP, table_bytes)?;
        let newest = Record::as_ptr(first).into();
        let first_tables = Mapping::unlisted(first.end, first.mapped_end);
        let this = Self { kernel, current: Link::new(), first_tables, newest, taken: Gauge::default() };
        this.current.set(Some(first));
        let place = first.take(Layout::new::<Self>())? as *mut Self;
        // SAFETY: the memory is ours and aligned, and is not reused.
        unsafe {
            place.write(this);
            Some(Record::new(&*place))
        }
    }

    fn map(&self, len: usize) -> Option<Record<Mapping>> {
        let mapping = Mapping::new(&*self.kernel, len, 0)?;
        let link = |newest| {
            mapping.older.store(newest, Relaxed);
            Some(Record::as_ptr(mapping))
        };
        let _ = self.newest.fetch_update(Release, Relaxed, link);
        Some(mapping)
    }

    /// The address of zeroed memory that is the caller's for good. At most page-aligned.
    fn take(&self, layout: Layout, reach: Reach) -> Option<usize> {
        let addr = self.find_room(layout, reach)?;
        self.taken.add(layout.size() as isize);
        Some(addr)
    }

    fn find_room(&self, layout: Layout, reach: Reach) -> Option<usize> {
        // Only sparse tables are this large, and the first of them are those that were announced.
        let is_large = layout.size() > FIRST_METADATA_STEP / 4;
        let listed = if is_large { self.first_tables.take(layout) } else { None };
        let listed = listed.or_else(|| self.current.get()?.take(layout));
        if listed.is_some() || reach == Reach::Lists {
            return listed;
        }
        if layout.size() > FIRST_METADATA_STEP / 2 {
            return self.map(layout.size() + layout.align().max(size_of::<Mapping>()))?.take(layout);
        }
        // Threads that race here each map a step. What they leave unused is only address space.
        let mapping = self.map(METADATA_STEP)?;
        let addr = mapping.take(layout);
        self.current.set(Some(mapping));
        addr
    }

    /// Maps more if little is left, for a caller whose request with `Reach::Lists` has failed.
    pub fn replenish(&self) {
        let is_low = |mapping: &Mapping| mapping.end - mapping.unused.load(Relaxed) < FIRST_METADATA_STEP / 8;
        if self.current.get().is_none_or(is_low)
            && let Some(mapping) = self.map(METADATA_STEP)
        {
            self.current.set(Some(mapping));
        }
    }

    /// The caller holds no lock that others need.
    ///
    /// The value may pass over the stack. So its large parts should be tables, and a caller that makes a record in the
    /// middle of an allocation should not be inlined.
    #[inline(always)]
    pub fn place<T>(&self, make: impl FnOnce() -> T) -> Option<Record<T>> {
        let place = self.room_for::<T>()?;
        // SAFETY: the memory is ours, aligned and large enough, and is not reused.
        unsafe {
            place.write(make());
            Some(Record::new(&*place))
        }
    }

    /// Memory for a value that the caller builds in place. The caller holds no lock that others need.
    pub fn room_for<T>(&self) -> Option<*mut T> {
        self.take(Layout::new::<T>().align_to(CACHE_LINE).ok()?, Reach::Kernel).map(|addr| addr as *mut T)
    }

    /// An array that is filled in place, for a record to own. The caller holds no lock that others need.
    pub fn table<T, const N: usize>(&self, make: impl Fn() -> T) -> Option<Table<T, N>> {
        self.try_table(|_| Some(make()))
    }

    /// Like `table`, for elements that need records of their own. `make` is handed each index.
    #[inline(never)]
    pub fn try_table<T, const N: usize>(&self, make: impl FnMut(usize) -> Option<T>) -> Option<Table<T, N>> {
        let mut values = self.fill(N, (0..N).map_while(make), Reach::Kernel)?;
        // SAFETY: the values were just placed, and nothing else refers to them.
        Some(unsafe { Table::new(values.as_mut().first_chunk_mut()?) })
    }

    /// Places `len` values, or as many as `values` gives. They share no cache line with others.
    pub fn place_slice<T>(
        &self,
        len: usize,
        values: impl Iterator<Item = T>,
        reach: Reach,
    ) -> Option<Record<[T]>> {
        let values = self.fill(len, values, reach)?;
        // SAFETY: the values were just placed, and the memory is not reused.
        Some(unsafe { Record::new(values.as_ref()) })
    }

    fn fill<T>(&self, len: usize, values: impl Iterator<Item = T>, reach: Reach) -> Option<NonNull<[T]>> {
        let layout = Layout::array::<T>(len).ok()?.align_to(CACHE_LINE).ok()?;
        let start = self.take(layout, reach)? as *mut T;
        let mut written = 0;
        for value in values.take(len) {
            // SAFETY: the memory is ours, aligned, and has room for `len` values.
            unsafe { start.add(written).write(value) };
            written += 1;
        }
        NonNull::new(ptr::slice_from_raw_parts_mut(start, written))
    }

    /// A zeroed value on pages of its own, none of which is touched.
    pub fn zeroed_pages<T: Zeroable>(&self, reach: Reach) -> Option<Record<T>> {
        let layout = Layout::new::<T>().align_to(self.kernel.page_size()).ok()?.pad_to_align();
        // SAFETY: the memory is zeroed, which is a valid `T`, and is not reused.
        Some(unsafe { Record::new(&*(self.take(layout, reach)? as *const T)) })
    }

    /// Like `zeroed_pages`, for a table of which little is ever used.
    pub fn sparse_table<T: Zeroable>(&self) -> Option<Record<T>> {
        let len = size_of::<T>().next_multiple_of(self.kernel.page_size());
        let table = self.zeroed_pages(Reach::Kernel)?;
        self.taken.add(-(len as isize));
        Some(table)
    }

    /// Unmaps every record, the allocator among them.
    ///
    /// # Safety
    ///
    /// Nothing uses the allocator, or any `Record` or `Table` that it has made, again.
    pub unsafe fn destroy(this: *const Self) {
        // SAFETY: nothing uses the allocator or its records again, and each header is read before its mapping goes.
        unsafe {
            let kernel = (*this).kernel;
            let mut next = (*this).newest.load(Relaxed);
            while !next.is_null() {
                let extent = Extent::new(next.addr(), (*next).mapped_end - next.addr());
                next = (*next).older.load(Relaxed);
                kernel.get_rid_of(extent);
            }
        }
    }
}
