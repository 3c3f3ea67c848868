//! Whole MBlocks for a program that shares them out itself. The scavenger and the limit work as for objects.
#![allow(unsafe_code, reason = "callers vouch for the runs that they give back")]

use super::Heap;
use crate::mblock::{Home, Node, Order, Placement, Reach, Run, RunShape};

impl Heap {
    /// Takes a run of this length and alignment. With no `node` it is the calling thread's, or as a last resort
    /// any other.
    pub fn take_mblocks(&self, node: Option<&Node>, shape: RunShape) -> Option<Run> {
        let home = &Home::default();
        let bytes = shape.len.bytes();
        let order = Order {
            backing: self.shared.backing,
            placement: Placement::Dense,
            shape,
            home,
            unless_grown_since: None,
        };
        let first = node.unwrap_or_else(|| &self.arenas.current_node().node);
        let mut run = first.allocate(order, Reach::Lists);
        if run.is_none() && !self.shared.is_beyond_the_machine(bytes) {
            run = first.allocate(order, Reach::Kernel);
            if run.is_none() && self.scavenger.make_room_for(bytes) {
                let others =
                    self.mblocks.nodes().iter().filter(|other| node.is_none() && other.id != first.id);
                run = [first].into_iter().chain(others).find_map(|node| node.allocate(order, Reach::Kernel));
            }
            if run.is_some() {
                self.shared.note_growth();
            }
        }
        self.scavenger.poll();
        run
    }

    /// # Safety
    ///
    /// The caller holds the run, which is all or part of one from `take_mblocks`. Nothing uses it again.
    pub unsafe fn give_mblocks(&self, run: Run) {
        // SAFETY: the caller gives up the run, which came from `take_mblocks` and so holds no chunk.
        unsafe { self.shared.free_mblocks(run) };
        self.scavenger.poll();
    }
}
