//! Reads `/proc/PID/smaps`: how much of each mapping lies on which kind of page.

use std::cmp::Reverse;
use std::io::{self, BufRead};
use std::ops::Range;

use procfs_core::FromBufRead;
use procfs_core::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps};
use serde::Serialize;

/// What memory is for. The first three are known by the names that the crate gives its mappings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Heap,
    Pool,
    Metadata,
    Anonymous,
    /// The page cache, which includes shared memory.
    File,
}

/// Larger pages sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pages {
    Hugetlb(Reverse<usize>),
    Thp,
    Small,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Category {
    pub kind: Kind,
    pub pages: Pages,
}

pub struct Mapping {
    pub range: Range<u64>,
    /// The resident bytes of each category that has any.
    pub parts: Vec<(Category, usize)>,
    pub swap: usize,
}

impl From<MemoryMap> for Mapping {
    fn from(map: MemoryMap) -> Self {
        let field = |name: &str| map.extension.map.get(name).map_or(0, |&bytes| bytes as usize);
        let private = match &map.pathname {
            MMapPath::Other(name) if name == "anon:megablock heap" => Kind::Heap,
            MMapPath::Other(name) if name == "anon:megablock pool" => Kind::Pool,
            MMapPath::Other(name) if name == "anon:megablock metadata" => Kind::Metadata,
            _ => Kind::Anonymous,
        };
        // The kernel leaves hugetlb out of `Rss` and `Anonymous`.
        let hugetlb_kind = if map.perms.contains(MMPermissions::SHARED) { Kind::File } else { private };
        let hugetlb = field("Private_Hugetlb") + field("Shared_Hugetlb");
        let (anonymous, anonymous_thp) = (field("Anonymous"), field("AnonHugePages"));
        let file_thp = field("ShmemPmdMapped") + field("FilePmdMapped");
        let parts = [
            (hugetlb_kind, Pages::Hugetlb(Reverse(field("KernelPageSize"))), hugetlb),
            (private, Pages::Thp, anonymous_thp),
            (private, Pages::Small, anonymous.saturating_sub(anonymous_thp)),
            (Kind::File, Pages::Thp, file_thp),
            (Kind::File, Pages::Small, field("Rss").saturating_sub(anonymous + file_thp)),
        ];
        let resident = |(kind, pages, bytes)| (bytes > 0).then_some((Category { kind, pages }, bytes));
        Self {
            range: map.address.0..map.address.1,
            parts: parts.into_iter().filter_map(resident).collect(),
            swap: field("Swap"),
        }
    }
}

pub fn read(mut file: impl BufRead) -> io::Result<Vec<Mapping>> {
    let (mut mappings, mut entry) = (Vec::new(), Vec::new());
    loop {
        let line_start = entry.len();
        let is_at_end = file.read_until(b'\n', &mut entry)? == 0;
        // The parser gets one entry at a time, since its result takes kilobytes for each.
        if is_at_end || entry[line_start..].starts_with(b"VmFlags:") {
            // It accepts only UTF-8, and panics on some files whose paths start like a System V segment's.
            let text = String::from_utf8_lossy(&entry).replace("/SYSV", "/");
            let maps = MemoryMaps::from_buf_read(text.as_bytes()).map_err(io::Error::other)?;
            mappings.extend(maps.into_iter().map(Mapping::from));
            entry.clear();
        }
        if is_at_end {
            return Ok(mappings);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(header: &[u8], fields: &str) -> Vec<(Kind, Pages, usize)> {
        let fields = fields.replace(", ", " kB\n");
        let text = [b"1000-2000 ", header, b"\n", fields.as_bytes(), b" kB\nVmFlags: rd\n"].concat();
        let [mapping] = &read(&text[..]).unwrap()[..] else { panic!("expected one mapping") };
        mapping.parts.iter().map(|(category, bytes)| (category.kind, category.pages, bytes >> 10)).collect()
    }

    #[test]
    fn a_mapping_is_split_by_kind_and_page() {
        assert_eq!(
            parts(
                b"rw-p 0 00:00 0  [anon:megablock heap]",
                "Rss: 2060, Anonymous: 2060, AnonHugePages: 2048"
            ),
            [(Kind::Heap, Pages::Thp, 2048), (Kind::Heap, Pages::Small, 12)]
        );
        assert_eq!(
            parts(b"rw-p 0 08:01 7  /lib", "Rss: 2060, Anonymous: 4, FilePmdMapped: 2048"),
            [
                (Kind::Anonymous, Pages::Small, 4),
                (Kind::File, Pages::Thp, 2048),
                (Kind::File, Pages::Small, 8)
            ]
        );
        assert_eq!(
            parts(b"rw-s 0 00:10 7  /SYSV0000002a (deleted)", "KernelPageSize: 64, Shared_Hugetlb: 128"),
            [(Kind::File, Pages::Hugetlb(Reverse(64 << 10)), 128)]
        );
    }

    #[test]
    fn a_files_name_makes_no_difference() {
        for name in [&b"/SYSV"[..], b"/SYSVinit scripts", b"/\xff\\012Rss: 8 kB", b"/ [anon:megablock heap]"]
        {
            let header = [b"rw-p 0 08:01 7  ", name].concat();
            assert_eq!(parts(&header, "Rss: 4, Anonymous: 4"), [(Kind::Anonymous, Pages::Small, 4)]);
        }
    }
}
