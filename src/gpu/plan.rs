//! How a range of a file is cut into routes and chunks. It is arithmetic alone.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Read,
    Write,
}

/// Returns the part of `range` that consists of whole units. If there is none, the result is an empty
/// range at `range.end`.
pub(super) fn aligned_middle(range: &Range<u64>, unit: u64) -> Range<u64> {
    let middle = range.start.next_multiple_of(unit)..range.end - range.end % unit;
    if middle.is_empty() { range.end..range.end } else { middle }
}

/// One staged read or write, and its copy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Chunk {
    /// The bytes that go to or come from the GPU.
    pub wanted: Range<u64>,
    /// The bytes that the disk moves. A read takes whole blocks, so as to stay out of the page cache.
    pub on_disk: Range<u64>,
    pub is_cached: bool,
}

impl Chunk {
    pub fn len(&self) -> usize {
        (self.wanted.end - self.wanted.start) as usize
    }

    pub fn disk_len(&self) -> usize {
        (self.on_disk.end - self.on_disk.start) as usize
    }

    /// Where the wanted bytes start in the staging buffer.
    pub fn skip(&self) -> usize {
        (self.wanted.start - self.on_disk.start) as usize
    }

    /// Returns how many wanted bytes arrived, given that the disk moved `moved` bytes.
    pub fn wanted_of(&self, moved: usize) -> usize {
        moved.saturating_sub(self.skip()).min(self.len())
    }
}

/// Cuts a range into chunks.
#[derive(Clone, Debug)]
pub(super) struct Chunks {
    pub rest: Range<u64>,
    pub direction: Direction,
    /// The longest chunk, which is a multiple of `block`.
    pub size: u64,
    /// The block size for direct I/O. With `None`, everything goes through the page cache.
    pub block: Option<u64>,
}

impl Iterator for Chunks {
    type Item = Chunk;

    fn next(&mut self) -> Option<Chunk> {
        let (start, block) =
            (Some(self.rest.start).filter(|&start| start < self.rest.end)?, self.block.unwrap_or(1));
        let (floor, mut is_cached) = (start - start % block, self.block.is_none());
        let mut end = self.rest.end.min(floor + self.size);
        let on_disk = if self.direction == Direction::Read {
            floor..end.next_multiple_of(block)
        } else {
            // Parts of blocks always go through the page cache, so writes that share a block are safe.
            is_cached |= floor < start || end - start < block;
            end =
                if floor < start || end - start < block { end.min(floor + block) } else { end - end % block };
            start..end
        };
        self.rest.start = end;
        Some(Chunk { wanted: start..end, on_disk, is_cached })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_tile_their_range_and_only_whole_blocks_avoid_the_cache() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..5000 {
            let (start, block) = (random.u64(..100), random.bool().then_some(8));
            let (rest, direction) =
                (start..start + random.u64(..200), [Direction::Read, Direction::Write][random.usize(..2)]);
            let (mut at, mut cached) = (start, 0);
            for chunk in (Chunks { rest: rest.clone(), direction, size: 32, block }) {
                assert!(chunk.wanted.start == at && chunk.len() > 0 && chunk.disk_len() <= 32, "{chunk:?}");
                assert_eq!(chunk.wanted_of(chunk.disk_len()), chunk.len());
                assert!(direction == Direction::Read || chunk.on_disk == chunk.wanted);
                assert!(chunk.is_cached || (chunk.on_disk.start | chunk.on_disk.end) % 8 == 0, "{chunk:?}");
                (at, cached) = (chunk.wanted.end, cached + u64::from(chunk.is_cached) * chunk.len() as u64);
            }
            let ragged = rest.end - start - aligned_middle(&rest, 8).count() as u64;
            let expected =
                block.map_or(at - start, |_| if direction == Direction::Write { ragged } else { 0 });
            assert_eq!((at, cached), (rest.end, expected));
        }
    }
}
