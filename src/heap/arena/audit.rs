//! For tests: checks that an arena's lists, bitmaps and counts agree.

use super::{FreeBytes, LockedArena};
use crate::heap::blocks::{BLOCK, BLOCKS_PER_MBLOCK};
use crate::heap::chunk::{BlockSet, Chunk};
use crate::mblock::{Placement, State};
use crate::sys::Backing;

impl LockedArena<'_> {
    /// Returns what the arena has told the heap's gauges. Nothing may be withdrawn.
    pub fn audit(&self) -> FreeBytes {
        let (mut free, mut partial_spans) = ([FreeBytes::default(); Backing::COUNT], 0);
        for placement in Placement::ALL {
            for chunk in self.state.chunks[placement as usize].iter() {
                assert!(self.owns(chunk) && chunk.placement() == placement);
                let counted = &mut free[usize::from(chunk.backing.get())];
                counted.all += self.audit_chunk(chunk);
                counted.released += chunk.released.count() * BLOCK;
                partial_spans += chunk.each_span().filter(|(_, span)| span.free_count() > 0).count();
            }
        }
        assert_eq!(free, self.state.free);
        for (class, lists) in self.state.partial.iter().enumerate() {
            for (list, span) in
                lists.iter().zip(1..).flat_map(|(list, number)| list.iter().map(move |span| (number, span)))
            {
                assert_eq!(
                    (span.class().index(), span.class().shape().list_for(span.free_count())),
                    (class, list)
                );
                partial_spans -= 1;
            }
        }
        assert_eq!(partial_spans, 0, "a span with free objects is on no list");
        let sum = |figure: fn(&FreeBytes) -> usize| free.iter().map(figure).sum::<usize>();
        FreeBytes {
            all: sum(|free| free.all).wrapping_add_signed(-self.state.unreported),
            released: sum(|free| free.released).wrapping_add_signed(-self.state.unreported_released),
        }
    }

    /// Returns the chunk's free bytes.
    fn audit_chunk(&self, chunk: &Chunk) -> usize {
        let mblock = chunk.mblock.get() as usize;
        let context = self.shared.mblocks.page_heap_of(mblock).unwrap().context;
        assert_eq!((context.node, context.state(mblock)), (self.arena.node.id, State::InUse));
        let longest = chunk.free_blocks.runs().map(|run| run.len()).max().unwrap_or(0);
        assert!(longest == chunk.longest.get().into() && longest < BLOCKS_PER_MBLOCK);
        let copy = || BlockSet::from_fn(|word| chunk.free_blocks.0[word].get());
        let covered = copy();
        let unused = copy();
        let mut bytes = chunk.free_blocks.count() * BLOCK;
        for (_, span) in chunk.each_span() {
            span.audit();
            let within = span.blocks().within_mblock();
            assert!(covered.next(true, within.start) >= within.end, "a span overlaps something");
            assert!(
                [0, within.len() - 1]
                    .iter()
                    .all(|block| core::ptr::eq(chunk.span_at(span.blocks().addr() + block * BLOCK), span))
            );
            if chunk.has_idle.get() {
                span.free_blocks()
                    .for_each(|block| unused.insert(within.start + block..within.start + block + 1));
            }
            covered.insert(within);
            bytes += span.free_count() * span.class().size();
        }
        if chunk.placement().holds_spans() {
            assert_eq!(covered.count(), BLOCKS_PER_MBLOCK, "blocks were lost");
        } else {
            assert_eq!(chunk.each_span().count(), 0);
        }
        assert!(
            chunk.idle.runs().all(|run| chunk.has_idle.get() && unused.contains(run)),
            "a live page is idle"
        );
        assert!(chunk.released.runs().all(|run| chunk.idle.contains(run)));
        bytes
    }
}
