//! Reads `/proc/PID/numa_maps`: how much of each mapping lies on which node.

use std::collections::BTreeMap;
use std::io::{self, BufRead};
use std::ops::Range;

/// Bytes, by node.
pub type ByNode = BTreeMap<u32, usize>;

/// The mappings, by their first address.
pub struct NumaMaps(BTreeMap<u64, ByNode>);

impl NumaMaps {
    pub fn read(file: impl BufRead) -> io::Result<Self> {
        let lines = file.split(b'\n').map(|line| Ok(parse_line(&String::from_utf8_lossy(&line?))));
        lines.filter_map(Result::transpose).collect::<io::Result<_>>().map(Self)
    }

    /// Sums the mappings that start in a range. There are several if one was split after `smaps` was read.
    pub fn within(&self, range: Range<u64>) -> ByNode {
        let mut sum = ByNode::new();
        for (&node, bytes) in self.0.range(range).flat_map(|(_, nodes)| nodes) {
            *sum.entry(node).or_default() += bytes;
        }
        sum
    }
}

/// Gives `None` for a mapping that has no pages.
fn parse_line(line: &str) -> Option<(u64, ByNode)> {
    let (start, rest) = line.split_once(' ')?;
    // In a file's name the kernel escapes spaces and `=`, so no part of a name passes for a field.
    let fields = rest.split(' ').filter_map(|word| word.split_once('='));
    let page_kib: usize = fields.clone().find(|&(key, _)| key == "kernelpagesize_kB")?.1.parse().ok()?;
    let nodes = fields.filter_map(|(key, pages)| {
        Some((key.strip_prefix('N')?.parse().ok()?, pages.parse::<usize>().ok()? * page_kib * 1024))
    });
    Some((u64::from_str_radix(start, 16).ok()?, nodes.collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_counted_in_each_mappings_own_size() {
        let text = b"1000 prefer (many)=static:0-1 file=/\xff\\040N7\\0759 mapped=3 N0=1 N12=2 kernelpagesize_kB=4\n\
            5000 default\n\
            200000 bind:0 file=/anon_hugepage\\040(deleted) huge anon=1 N0=1 kernelpagesize_kB=2048\n";
        let maps = NumaMaps::read(&text[..]).unwrap();
        assert_eq!(maps.within(0x1000..0x5000), [(0, 4096), (12, 8192)].into());
        assert_eq!(maps.within(0x5000..0x20_0000), [].into());
        assert_eq!(maps.within(0x1000..0x40_0000), [(0, 4096 + (2 << 20)), (12, 8192)].into());
    }
}
