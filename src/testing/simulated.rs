//! A kernel with pools, limits, nodes, a clock and failures that a test controls.
//!
//! Its memory is real, and inaccessible unless mapped. It lies on small pages, and `Machine` models
//! the THPs above them. It panics when the allocator breaks a rule, such as releasing a live byte, or making
//! a system call under a lock that allocations or frees use.
#![allow(unsafe_code, reason = "manages real memory")]

use core::ffi::c_void;
use core::ops::Range;
use std::sync::{Mutex, MutexGuard};

use super::machine::{MOST_ADDRESSES, Machine, NO_MEMORY};
use super::script::Script;
use super::shape::{self, Shape};
use crate::meta::{MBLOCK, Record};
use crate::sync::observer::{Event, observe};
use crate::sys::{Access, Backing, Errno, Extent, FallbackCause, Kernel, memory};

const GIB: usize = 1 << 30;
const WINDOW: usize = 16 * GIB;
/// Records come first, then mappings whose hint was of no use, then the windows.
const UNHINTED: Range<usize> = WINDOW..4 * WINDOW;
const LEN: usize = 32 * WINDOW;

pub(crate) struct Simulated {
    base: usize,
    nodes: Vec<u32>,
    machine: Mutex<Machine>,
}

/// A reference to a record of a test's heap. Like the kernel, it may not be used once the test has destroyed that heap.
pub(crate) fn lasting<T>(record: Record<T>) -> &'static T {
    // SAFETY: this is test code, whose callers keep no reference beyond their heap.
    unsafe { Record::borrow(record) }
}

fn protect(extent: Extent, protection: i32) {
    // SAFETY: callers pass parts of the simulated address space.
    assert_eq!(unsafe { libc::mprotect(extent.addr as *mut c_void, extent.len, protection) }, 0);
}

#[cfg(loom)]
loom::thread_local!(static NODE: core::cell::Cell<Option<u32>> = core::cell::Cell::new(None));

impl Simulated {
    /// Moves the calling thread of a model.
    #[cfg(loom)]
    pub fn run_on_node(node: u32) {
        NODE.with(|own| own.set(Some(node)));
    }

    /// Runs `test` on a new kernel. Nothing that is built on it may be used afterwards.
    pub fn run<R>(nodes: &[u32], test: impl FnOnce(&'static Self) -> R) -> R {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping at no fixed address.
        let start = unsafe { libc::mmap(core::ptr::null_mut(), LEN + WINDOW, libc::PROT_NONE, flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED, "the simulated kernel needs 528 GiB of address space");
        // SAFETY: the advice keeps contents. Tests touch their memory sparsely.
        unsafe { libc::madvise(start, LEN + WINDOW, libc::MADV_NOHUGEPAGE) };
        let machine = Machine::new(nodes[0]);
        let base = (start as usize).next_multiple_of(WINDOW);
        let kernel = Self { base, nodes: nodes.to_vec(), machine: Mutex::new(machine) };
        // SAFETY: this is test code, whose callers keep no reference beyond the call.
        let result = test(unsafe { &*core::ptr::from_ref(&kernel) });
        // SAFETY: the mapping is this function's own, and the test keeps no reference into it.
        unsafe { libc::munmap(start, LEN + WINDOW) };
        result
    }

    /// Runs `test` on a kernel whose shape the script chooses.
    pub(super) fn run_scripted(script: &mut Script<'_>, test: impl FnOnce(&'static Self, &mut Script<'_>)) {
        Self::run(script.pick(&[&[0][..], &[0], &[1, 4], &[0, 2, 700]]), |kernel| {
            kernel.machine().uses_hints = script.below(4) > 0;
            kernel.machine().pools = [script.below(4) * GIB, script.below(64) * 8 * MBLOCK];
            kernel.machine().cpus = script.pick(&[1, 4, 144]);
            kernel.machine().offers.pressure = script.pick(&[None, Some(1), Some(2)]);
            let memory_limit = script.pick(&[usize::MAX, usize::MAX, usize::MAX, 200 * MBLOCK]);
            kernel.machine().start_under_limit(memory_limit);
            kernel.machine().max_mappings = script.pick(&[65_530, 65_530, 200]);
            kernel.machine().set_shape(match script.below(14) {
                0 => Shape::NARROW,
                1 | 2 => Shape::PAGES_16K,
                3 => Shape::PAGES_64K,
                // No kernel has this shape, but in it a short script splits many THPs into large pages.
                4 | 5 => Shape { page_size: script.pick(&[16 << 10, 64 << 10]), ..Shape::USUAL },
                _ => Shape::USUAL,
            });
            test(kernel, script);
        });
    }

    /// Changes one thing about the machine, as the script says.
    pub(super) fn disturb(&self, script: &mut Script<'_>) {
        let machine = &mut *self.machine();
        match script.below(16) {
            0 => machine.failures = script.below(1 << 16) as u64,
            1 => machine.failures = 1 << script.below(8),
            2 => machine.thp = script.pick(&[Ok(()), Ok(()), Err(FallbackCause::ThpDisabled)]),
            3 => machine.hugetlb_limit = script.pick(&[usize::MAX, 0, 16 * MBLOCK, GIB]),
            4 => machine.address_limit = script.pick(&[MOST_ADDRESSES, MOST_ADDRESSES, 64 * MBLOCK, GIB]),
            5 => machine.cgroup_limit = script.pick(&[usize::MAX, usize::MAX, 16 * MBLOCK, 200 * MBLOCK]),
            6 => machine.refuses_discard = script.below(4) == 0,
            7 => {
                (machine.fault_us, machine.is_fragmented) =
                    script.pick(&[(0, false), (5000, false), (5000, true)])
            }
            8 => machine.is_background_thread = script.below(3) == 0,
            9 => machine.allows_queries = script.below(3) > 0,
            10 => machine.offers.pressure = Some(script.below(256) as u64).filter(|seed| seed % 4 > 0),
            11 => machine.take_all_offers(),
            12 => machine.end_children(),
            _ => machine.current_node = script.pick(&self.nodes),
        }
    }

    pub fn machine(&self) -> MutexGuard<'_, Machine> {
        self.machine.lock().unwrap()
    }

    /// Every system call starts here, so none can be made under a lock that others need. The kernel may take offered
    /// pages meanwhile.
    fn call(&self) -> MutexGuard<'_, Machine> {
        observe(Event::SystemCall);
        let mut machine = self.machine();
        machine.take_some_offers();
        machine
    }

    fn place(
        &self,
        machine: &mut Machine,
        hint: usize,
        len: usize,
        align: usize,
        backing: Backing,
    ) -> Result<usize, Errno> {
        machine.may_fail()?;
        if machine.mapped.len() * MBLOCK + len > machine.address_limit {
            return Err(NO_MEMORY);
        }
        let mut addr = hint;
        let inside = (self.base + UNHINTED.start..self.base + LEN - len).contains(&hint);
        if !inside || !hint.is_multiple_of(align) || machine.last_mapped_in(Extent::new(hint, len)).is_some()
        {
            addr = self.find_room(machine, len, align).ok_or(NO_MEMORY)?;
        }
        if addr + len > self.base + LEN {
            return Err(NO_MEMORY);
        }
        machine.mapped.extend((addr..addr + len).step_by(MBLOCK).map(|addr| (addr, backing)));
        protect(Extent::new(addr, len), libc::PROT_READ | libc::PROT_WRITE);
        Ok(addr)
    }

    /// Where a mapping goes if its hint is of no use: downwards as in Linux, or upwards as under valgrind.
    fn find_room(&self, machine: &Machine, len: usize, align: usize) -> Option<usize> {
        let (start, end) = (self.base + UNHINTED.start, self.base + UNHINTED.end);
        let below = |end: usize| Some(end.checked_sub(len)? / align * align).filter(|&addr| addr >= start);
        let mut addr = if machine.is_narrow() { below(end)? } else { start.next_multiple_of(align) };
        while let Some(taken) = machine.last_mapped_in(Extent::new(addr, len)) {
            addr = if machine.is_narrow() { below(taken)? } else { (taken + MBLOCK).next_multiple_of(align) };
        }
        Some(addr)
    }

    fn remove(machine: &mut Machine, extent: Extent) {
        machine.check_unused(extent);
        machine.forget(extent);
        // SAFETY: the allocator has given the range up.
        unsafe { memory::discard(extent) }.unwrap();
        protect(extent, libc::PROT_NONE);
    }
}

// SAFETY: ranges are handed out once, and are discarded when they come back. Only offered pages change otherwise.
unsafe impl Kernel for Simulated {
    fn map(
        &self,
        hint: usize,
        len: usize,
        align: usize,
        backing: Backing,
        access: Access,
    ) -> Result<usize, Errno> {
        let machine = &mut *self.call();
        if let Some(size) = backing.hugetlb_size() {
            assert!(len.is_multiple_of(size) && align >= size);
            if machine.mapped(backing) + len > machine.pools[backing as usize] {
                return Err(NO_MEMORY);
            }
        }
        let addr = self.place(machine, hint, len, align, backing)?;
        if access == Access::Later {
            protect(Extent::new(addr, len), libc::PROT_NONE);
        }
        Ok(addr)
    }

    fn allow_access(&self, extent: Extent) -> Result<(), Errno> {
        self.call().may_fail().map(|()| protect(extent, libc::PROT_READ | libc::PROT_WRITE))
    }

    unsafe fn reset_attributes(&self, _: Extent, _: Backing) {
        drop(self.call());
    }

    fn locks_new_mappings(&self) -> bool {
        self.call().refuses_discard
    }

    fn could_map(&self, len: usize) -> bool {
        let machine = self.call();
        machine.mapped.len() * MBLOCK + len <= machine.address_limit
    }

    unsafe fn time_fault(&self, _: usize) -> u64 {
        let machine = &mut *self.call();
        machine.compaction_stalls += u64::from(machine.is_fragmented);
        machine.fault_us
    }

    fn compaction_stalls(&self) -> Option<u64> {
        Some(self.call().compaction_stalls)
    }

    fn total_swap(&self) -> usize {
        0
    }

    fn is_overcommit_strict(&self) -> bool {
        false
    }

    fn address_limit(&self) -> Option<usize> {
        Some(self.call().address_limit).filter(|&limit| limit < MOST_ADDRESSES)
    }

    fn window(&self, index: usize, count: usize) -> usize {
        let machine = self.machine();
        if machine.uses_hints && !machine.is_narrow() {
            self.base + UNHINTED.end + index * ((LEN - UNHINTED.end) / count / GIB * GIB)
        } else {
            0
        }
    }

    fn map_metadata(&self, len: usize) -> Result<usize, Errno> {
        let machine = &mut *self.call();
        machine.may_fail()?;
        let extent = Extent::new(self.base + machine.metadata_len, len.next_multiple_of(machine.page_size));
        machine.metadata_len += extent.len;
        machine.metadata_mappings += 1;
        protect(extent, libc::PROT_READ | libc::PROT_WRITE);
        Ok(extent.addr)
    }

    unsafe fn unmap(&self, extent: Extent) -> Result<(), Errno> {
        let machine = &mut *self.call();
        if extent.addr < self.base + UNHINTED.start {
            machine.metadata_mappings -= 1;
        } else {
            machine.check_whole_pages(extent);
        }
        Self::remove(machine, extent);
        Ok(())
    }

    unsafe fn discard(&self, extent: Extent) -> Result<(), Errno> {
        let machine = &mut *self.call();
        machine.may_fail()?;
        if machine.refuses_discard {
            return Err(Errno(libc::EINVAL));
        }
        assert!(
            (extent.addr | extent.len).is_multiple_of(machine.page_size),
            "{extent:x?} is not whole pages"
        );
        if extent.addr >= self.base + UNHINTED.start {
            machine.note_discard(extent);
        }
        // SAFETY: the caller owns the range and has no use for its contents.
        unsafe { memory::discard(extent) }
    }

    unsafe fn offer(&self, extent: Extent) {
        // loom switches threads only at its own operations, and a real thread may stall just before the call.
        #[cfg(loom)]
        loom::thread::yield_now();
        let machine = &mut *self.call();
        machine.check_whole_pages(extent);
        machine.check_unused(extent);
        assert_eq!(
            machine.backing_at(extent.addr).unwrap().hugetlb_size(),
            None,
            "hugetlb cannot be offered"
        );
        machine.offer_calls += 1;
        if machine.refuses_discard {
            return;
        }
        // The kernel ignores the advice for a page that another process shares.
        for part in machine.unshared(extent) {
            // SAFETY: the caller has no use for the contents, and unmapping ends the offer.
            unsafe { machine.offers.add(part) };
        }
    }

    unsafe fn map_afresh(&self, extent: Extent) -> Result<(), Errno> {
        let machine = &mut *self.call();
        machine.check_whole_pages(extent);
        machine.check_unused(extent);
        assert_eq!(machine.backing_at(extent.addr).unwrap().hugetlb_size(), None, "hugetlb would be lost");
        assert_eq!(shape::resident(extent, machine.page_size), 0, "{extent:x?} was not discarded first");
        machine.may_fail()?;
        machine.forget_contents(extent);
        protect(extent, libc::PROT_READ | libc::PROT_WRITE);
        Ok(())
    }

    unsafe fn remap(&self, old: Extent, len: usize, hint: usize, align: usize) -> Result<usize, Errno> {
        let machine = &mut *self.call();
        machine.check_whole_pages(old);
        let backing =
            machine.backing_at(old.addr).filter(|backing| backing.hugetlb_size().is_none()).unwrap();
        let advice = machine.uniform_advice(old).ok_or(Errno(libc::EFAULT))?;
        let addr = self.place(machine, hint, len, align, backing)?;
        machine.advise(Extent::new(addr, len), advice);
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
        // Older kernels refuse to move several mappings at once, and by then have unmapped the target.
        for offset in (0..old.len).step_by(MBLOCK) {
            let [from, to] = [old.addr, addr].map(|start| (start + offset) as *mut c_void);
            // SAFETY: both ranges are the caller's, and they are apart.
            unsafe {
                if libc::mremap(from, MBLOCK, MBLOCK, flags, to) == libc::MAP_FAILED {
                    core::ptr::copy_nonoverlapping(from, to, MBLOCK);
                }
            }
        }
        machine.offers.follow_move(old, addr);
        Self::remove(machine, old);
        Ok(addr)
    }

    fn populate(&self, extent: Extent) -> Result<(), Errno> {
        let machine = &mut *self.call();
        let backing = machine.backing_at(extent.addr).unwrap();
        if backing.hugetlb_size().is_some() && machine.mapped(backing) > machine.hugetlb_limit {
            return Err(Errno(libc::EFAULT));
        }
        machine.may_fail()
    }

    fn advise_thp(&self, extent: Extent, wanted: bool) -> Result<(), Errno> {
        let machine = &mut *self.call();
        machine.check_whole_pages(extent);
        machine.may_fail().map(|()| machine.advise(extent, wanted))
    }

    unsafe fn keep_mergeable(&self, extent: Extent) {
        self.call().check_unused(extent);
    }

    fn collapse(&self, extent: Extent) -> Result<(), Errno> {
        let machine = &mut *self.call();
        machine.check_whole_pages(extent);
        machine.may_fail().map(|()| machine.collapse(extent))
    }

    fn split(&self, addr: usize) {
        self.call().split(addr);
    }

    fn resident(&self, extent: Extent) -> Option<usize> {
        let machine = &mut *self.call();
        machine.measurements += 1;
        machine.may_fail().ok().map(|()| machine.resident(extent))
    }

    fn written(&self, extent: Extent) -> usize {
        let machine = &mut *self.call();
        machine.measurements += 1;
        machine.unshared(extent).into_iter().map(|part| machine.resident(part)).sum()
    }

    fn note_fork(&self) {
        // This call is made under every lock of the heap, as the fork itself is.
        self.machine().is_fork_noted = true;
    }

    fn shares_pages(&self) -> bool {
        self.call().has_noted_child
    }

    fn allows_queries(&self) -> bool {
        self.machine().allows_queries
    }

    fn cpus(&self) -> usize {
        self.machine().cpus
    }

    fn set_policy(&self, _: Extent, node: u32) -> Result<(), Errno> {
        drop(self.call());
        assert!(self.nodes.contains(&node));
        Ok(())
    }

    fn thp_available(&self) -> Result<(), FallbackCause> {
        self.call().thp
    }

    fn hugetlb_available(&self, _: usize) -> Option<usize> {
        drop(self.call());
        None
    }

    fn thp_size(&self) -> usize {
        self.machine().thp_size
    }

    fn page_size(&self) -> usize {
        self.machine().page_size
    }

    fn memory_limit(&self) -> usize {
        self.machine().memory_limit
    }

    fn read_memory_limit(&self) {
        let machine = &mut *self.call();
        if machine.allows_queries {
            machine.memory_limit = machine.cgroup_limit;
        }
    }

    fn max_mappings(&self) -> usize {
        self.machine().max_mappings
    }

    fn total_memory(&self) -> usize {
        8 * GIB
    }

    fn node(&self, position: usize) -> Option<u32> {
        self.nodes.get(position).copied()
    }

    fn is_background_thread(&self) -> bool {
        self.call().is_background_thread
    }

    fn current_cpu(&self) -> usize {
        self.machine().current_cpu
    }

    fn current_node(&self) -> u32 {
        #[cfg(loom)]
        if let Some(node) = NODE.with(core::cell::Cell::get) {
            return node;
        }
        self.machine().current_node
    }

    fn now_ms(&self) -> u64 {
        self.machine().now_ms
    }

    /// Outside loom, one real thread plays all of a test's threads, so there is nothing to order.
    fn fence_all_threads(&self) -> bool {
        crate::sync::light_fence();
        let machine = &mut *self.call();
        machine.fences += 1;
        machine.may_fail().is_ok()
    }
}
