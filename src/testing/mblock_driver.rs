//! Runs operations on the MBlock layer against a list of what it has given out.
#![allow(unsafe_code, reason = "uses the memory that it is given")]

use super::script::Script;
use super::{Simulated, lasting};
use crate::mblock::{Home, MBlockLayer, Order, Placement, Reach, Releaser, Run, RunShape, State};
use crate::meta::{MBLOCK, MBlocks};
use crate::sync::Wait;
use crate::sys::Backing;

/// A run, and the number that its MBlocks are stamped with.
type Held = (Run, usize);

struct Model {
    kernel: &'static Simulated,
    mblocks: &'static MBlockLayer,
    held: Vec<Held>,
    stamps: usize,
}

/// The first word of some of a run's MBlocks: all, if it is short.
fn words(run: Run) -> impl Iterator<Item = (usize, *mut usize)> {
    let offsets = (0..run.len).filter(|offset| *offset < 24 || offset.is_multiple_of(61));
    offsets.map(move |offset| (run.start + offset, ((run.start + offset) * MBLOCK) as *mut usize))
}

impl Model {
    fn hold(&mut self, run: Run) {
        assert!(
            self.held.iter().all(|(other, _)| other.end() <= run.start || run.end() <= other.start),
            "overlap"
        );
        self.stamps += 1;
        // SAFETY: the run is ours.
        words(run).for_each(|(_, word)| unsafe { word.write(self.stamps) });
        self.held.push((run, self.stamps));
    }

    fn check_new(&self, run: Run) {
        for (mblock, word) in words(run) {
            let page_heap = self.mblocks.page_heap_of(mblock).unwrap();
            assert_eq!(Some(page_heap.context.backing), self.kernel.machine().backing_at(mblock * MBLOCK));
            // SAFETY: the run is ours.
            assert!(!self.mblocks.was_zeroed(mblock) || unsafe { word.read() } == 0);
        }
    }

    fn check_stamp((run, stamp): Held) {
        // SAFETY: the run is ours.
        assert!(words(run).all(|(_, word)| unsafe { word.read() } == stamp), "contents changed");
    }

    fn let_go(&mut self, script: &mut Script<'_>) -> Option<Held> {
        let held = (!self.held.is_empty()).then(|| self.held.swap_remove(script.below(self.held.len())));
        held.inspect(|held| Self::check_stamp(*held))
    }

    fn allocate(&mut self, script: &mut Script<'_>, backing: Backing) {
        let node = &self.mblocks.nodes()[script.below(self.mblocks.nodes().len())];
        let (len, align) = (length(script), script.pick(&[1, 1, 1, 1, 1, 2, 2, 4, 64, 1024]));
        let placement = script.pick(&Placement::ALL);
        let (len, align) = if placement == Placement::Spans { (1, 1) } else { (len, align) };
        let order = Order {
            backing,
            placement,
            shape: RunShape::new(len, align),
            home: &Home::new(script.pick(&[0, 0, 0, 0, 1, 40])),
            unless_grown_since: None,
        };
        if let Some(run) = node.allocate(order, reach(script)) {
            assert!(run.len == len && run.start.is_multiple_of(align));
            let page_heap = self.mblocks.page_heap_of(run.start).unwrap();
            assert!(
                page_heap.context.node == node.id && page_heap.context.backing as usize >= backing as usize
            );
            self.check_new(run);
            self.hold(run);
        }
    }

    fn resize(&mut self, script: &mut Script<'_>, (run, stamp): Held) {
        let more = length(script);
        // SAFETY: the run is ours, and what is given up is not used again.
        let resized = unsafe {
            match script.below(3) {
                0 => {
                    let kept = Run::new(run.start, 1 + script.below(run.len));
                    if kept != run {
                        self.mblocks.free(Run::between(kept.end(), run.end()));
                    }
                    Some(kept)
                }
                1 => self.mblocks.extend(run.end() - 1, MBlocks(more), reach(script)).map(|added| {
                    assert_eq!(added, Run::new(run.end(), more));
                    self.check_new(added);
                    Run::new(run.start, run.len + more)
                }),
                _ => {
                    let placement = script.pick(&[Placement::Dense, Placement::Sparse]);
                    self.mblocks
                        .page_heap_of(run.start)
                        .and_then(|heap| heap.remap(run, RunShape::new(run.len + more, 1), placement))
                }
            }
        };
        let resized = resized.unwrap_or(run);
        Self::check_stamp((Run::new(resized.start, resized.len.min(run.len)), stamp));
        self.hold(resized);
    }

    /// Splits or collapses a hugepage of a held run, or releases a free MBlock beside it.
    fn reshape(&self, script: &mut Script<'_>) {
        let Some((run, _)) = self.held.get(script.below(self.held.len())) else { return };
        let Some(heap) = self.mblocks.page_heap_of(run.start) else { return };
        let hugepage = Run::new(script.pick(&[run.start, run.end() - 1]), 1).widened(heap.context.granule);
        match script.below(3) {
            0 => _ = heap.make_small(hugepage, Wait::Never),
            1 => _ = heap.collapse(hugepage, Wait::Never),
            _ => {
                let dirty = hugepage.indices().find(|&mblock| heap.context.state(mblock) == State::Dirty);
                dirty
                    .filter(|_| heap.may_discard(hugepage))
                    .map(|mblock| heap.release_mblock(mblock, Releaser::PATIENT));
            }
        }
    }

    /// Frees a run by mapping it afresh, if it is sparse, and otherwise in the usual way.
    fn release_if_sparse(&mut self, script: &mut Script<'_>) {
        let Some((run, _)) = self.let_go(script) else { return };
        // SAFETY: the run was ours, and is freed only once.
        unsafe {
            if !self.mblocks.page_heap_of(run.start).is_some_and(|heap| heap.release_if_sparse(run)) {
                self.mblocks.free(run);
            }
        }
    }

    fn fork(&self) {
        let mut from = 0;
        while let Some((heap, hugepage)) = self.mblocks.next_hugepage(from) {
            heap.note_fork(hugepage);
            from = hugepage.end();
        }
        self.kernel.machine().fork();
    }

    /// Every MBlock that the kernel has mapped is held, listed or retained.
    fn check_counts(&self) {
        for backing in Backing::ALL {
            let page_heaps =
                || self.mblocks.page_heaps().filter(|page_heap| page_heap.context.backing == backing);
            let on_backing =
                |run: &Run| self.kernel.machine().backing_at(run.start * MBLOCK) == Some(backing);
            let held = || self.held.iter().map(|(run, _)| *run).filter(on_backing);
            let bytes = |has_owner: bool| -> usize {
                held()
                    .filter(|run| self.mblocks.page_heap_of(run.start).is_some() == has_owner)
                    .map(|run| run.len * MBLOCK)
                    .sum()
            };
            assert_eq!(page_heaps().map(|page_heap| page_heap.usage().in_use).sum::<usize>(), bytes(true));
            let counted = page_heaps().map(|page_heap| page_heap.audit()).sum::<usize>() + bytes(false);
            assert_eq!(counted, self.kernel.machine().mapped(backing));
        }
    }
}

fn length(script: &mut Script<'_>) -> usize {
    let limit = script.pick(&[1, 2, 3, 3, 8, 8, 40, 200, 1300]);
    1 + script.below(limit)
}

fn reach(script: &mut Script<'_>) -> Reach {
    script.pick(&[Reach::Kernel, Reach::Kernel, Reach::Kernel, Reach::Lists])
}

pub fn drive_mblocks(bytes: &[u8]) {
    Simulated::run_scripted(&mut Script(bytes), |kernel, script| {
        let mblocks = lasting(MBlockLayer::new(kernel).unwrap());
        let mut model = Model { kernel, mblocks, held: Vec::new(), stamps: 0 };
        let usual = script.pick(&Backing::ALL);
        let reserved = mblocks.reserve(script.pick(&[0, 0, 0, 5, 40]) * MBLOCK, usual);
        let page_heaps = || mblocks.page_heaps();
        let release_all = || page_heaps().for_each(|heap| _ = heap.release(usize::MAX, Releaser::PATIENT));
        while !script.is_over() {
            match script.below(26) {
                0..=5 => model.allocate(script, usual),
                6 => script
                    .pick(&Backing::ALL)
                    .and_below()
                    .take(1)
                    .for_each(|backing| model.allocate(script, backing)),
                7..=12 => {
                    // SAFETY: the run was ours.
                    model.let_go(script).into_iter().for_each(|(run, _)| _ = unsafe { mblocks.free(run) })
                }
                13..=15 => model.let_go(script).into_iter().for_each(|held| model.resize(script, held)),
                16 => {
                    let bytes = script.pick(&[2 * MBLOCK, 20 * MBLOCK, usize::MAX]);
                    for heap in page_heaps() {
                        heap.release_unused(bytes, Releaser::PATIENT);
                        heap.start_period(Wait::Forever);
                    }
                }
                17 if script.below(2) == 0 => {
                    page_heaps().for_each(|heap| heap.unmap_retained(Wait::Forever))
                }
                17 => release_all(),
                18 => kernel.disturb(script),
                19..=20 => model.reshape(script),
                21..=22 => {
                    for heap in page_heaps() {
                        heap.offer_surplus(Wait::Forever);
                        assert_eq!(heap.hints.unoffered(), MBlocks::ZERO);
                    }
                }
                23 => model.release_if_sparse(script),
                24 if script.below(4) == 0 => model.fork(),
                _ => model.check_counts(),
            }
            kernel.machine().take_some_offers();
            page_heaps().for_each(|heap| _ = heap.audit());
        }
        model.check_counts();
        while let Some((run, _)) = model.let_go(script) {
            // SAFETY: the run was ours.
            unsafe { mblocks.free(run) };
        }
        release_all();
        page_heaps().for_each(|heap| heap.unmap_retained(Wait::Forever));
        assert_eq!(
            Backing::ALL.map(|backing| kernel.machine().mapped(backing)).iter().sum::<usize>(),
            reserved
        );
    });
}
