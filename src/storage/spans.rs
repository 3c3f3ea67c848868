//! Merges the ranges of a scatter read into spans of whole blocks. It is arithmetic alone.

use std::ops::Range;

/// Whole blocks of a file that are read together.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub blocks: Range<u64>,
    /// The indices of the ranges that lie in it.
    pub members: Vec<usize>,
}

impl Span {
    pub fn len(&self) -> usize {
        (self.blocks.end - self.blocks.start) as usize
    }

    /// Where a member lies in the span, as far as the `read` bytes reach. The file may have been cut since it
    /// was measured.
    pub fn locate(&self, member: &Range<u64>, read: usize) -> Range<usize> {
        let position = |offset: u64| ((offset - self.blocks.start) as usize).min(read);
        position(member.start)..position(member.end)
    }
}

/// Puts each range that is not empty into one span, in the order of the file. Ranges whose blocks touch or overlap
/// share a span, unless that would grow past `limit`. No span has a block that none of its ranges touches.
pub(crate) fn merge(ranges: &[Range<u64>], block: u64, limit: u64) -> Vec<Span> {
    let mut order = Vec::from_iter((0..ranges.len()).filter(|&index| !ranges[index].is_empty()));
    // The longest of those that start in one block comes first, so that the others fit into its span.
    order.sort_unstable_by_key(|&index| (ranges[index].start / block, std::cmp::Reverse(ranges[index].end)));
    let mut spans = Vec::<Span>::new();
    for index in order {
        let blocks = ranges[index].start / block * block..ranges[index].end.next_multiple_of(block);
        let can_take = |span: &&mut Span| {
            blocks.start <= span.blocks.end && blocks.end <= span.blocks.end.max(span.blocks.start + limit)
        };
        match spans.last_mut().filter(can_take) {
            Some(span) => {
                span.blocks.end = span.blocks.end.max(blocks.end);
                span.members.push(index);
            }
            None => spans.push(Span { blocks, members: vec![index] }),
        }
    }
    spans
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_range_lies_in_one_span_and_no_block_is_read_in_vain() {
        let mut random = fastrand::Rng::with_seed(16);
        for _ in 0..3000 {
            let starts = Vec::from_iter((0..random.usize(..12)).map(|_| random.u64(..300)));
            let ranges = Vec::from_iter(starts.into_iter().map(|start| start..start + random.u64(..60)));
            let (limit, mut seen) = (8 * random.u64(1..20), vec![0; ranges.len()]);
            for span in merge(&ranges, 8, limit) {
                let members = || span.members.iter().map(|&index| &ranges[index]);
                assert!(
                    members().all(|range| span.blocks.start <= range.start && range.end <= span.blocks.end)
                );
                assert!(span.blocks.clone().step_by(8).all(|block| {
                    block % 8 == 0 && members().any(|range| range.start < block + 8 && block < range.end)
                }));
                let is_one_range = members().any(|range| range.end - range.start + 16 > span.len() as u64);
                assert!(span.len() as u64 <= limit || is_one_range, "{ranges:?}");
                span.members.iter().for_each(|&index| seen[index] += 1);
            }
            assert!(seen.into_iter().eq(ranges.iter().map(|range| i32::from(!range.is_empty()))));
        }
    }

    #[test]
    fn neighbours_and_repeats_are_read_once() {
        let ranges = [30..100, 5..30, 5..30, 100..100, 104..110, 130..131];
        let blocks = |limit| Vec::from_iter(merge(&ranges, 8, limit).into_iter().map(|span| span.blocks));
        assert_eq!(blocks(1000), [0..112, 128..136]);
        assert_eq!(blocks(32), [0..32, 24..104, 104..112, 128..136]);
    }
}
