//! A streaming parser of `/proc/self/smaps`: what the kernel really gave each mapping.

use core::ffi::CStr;

use super::Extent;
use super::file::Files;
use crate::base::text::Line;

/// One mapping, with its sizes in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub extent: Extent,
    /// Resident on small pages or THP. The kernel leaves hugetlb out of this figure.
    pub rss: usize,
    pub thp: usize,
    pub hugetlb: usize,
}

/// Takes the file in pieces of any size, and skips what it does not understand.
pub(crate) struct Parser<F> {
    visit: F,
    line: Line,
    mapping: Option<Mapping>,
}

impl<F: FnMut(Mapping)> Parser<F> {
    pub fn new(visit: F) -> Self {
        Self { visit, line: Line::new(), mapping: None }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if byte == b'\n' {
                self.end_line();
            } else {
                self.line.push(byte);
            }
        }
    }

    pub fn finish(mut self) {
        self.end_line();
        self.mapping.map(&mut self.visit);
    }

    fn end_line(&mut self) {
        let line = core::mem::replace(&mut self.line, Line::new());
        let mut words = line
            .as_bytes()
            .split(u8::is_ascii_whitespace)
            .filter(|word| !word.is_empty())
            .map(|word| core::str::from_utf8(word).unwrap_or_default());
        let Some(key) = words.next() else { return };
        if let Some(extent) = parse_extent(key) {
            self.mapping.replace(Mapping { extent, rss: 0, thp: 0, hugetlb: 0 }).map(&mut self.visit);
            return;
        }
        let field = match (key, &mut self.mapping) {
            ("Rss:", Some(mapping)) => &mut mapping.rss,
            ("AnonHugePages:", Some(mapping)) => &mut mapping.thp,
            ("Private_Hugetlb:" | "Shared_Hugetlb:", Some(mapping)) => &mut mapping.hugetlb,
            _ => return,
        };
        let kib = words.next().and_then(|word| word.parse::<usize>().ok()).unwrap_or(0);
        *field = field.saturating_add(kib.saturating_mul(1024));
    }
}

fn parse_extent(word: &str) -> Option<Extent> {
    let (start, end) = word.split_once('-')?;
    let (start, end) = (usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?);
    (start < end).then(|| Extent::new(start, end - start))
}

/// Visits each mapping of this process. Gives `None` if `/proc` cannot be read.
pub(crate) fn for_each(files: &Files, visit: impl FnMut(Mapping)) -> Option<()> {
    parse_file(files, c"/proc/self/smaps", visit)
}

/// Like `for_each`, and far quicker, with the addresses alone.
#[cfg(feature = "profile")]
pub(crate) fn for_each_extent(files: &Files, mut visit: impl FnMut(Extent)) -> Option<()> {
    parse_file(files, c"/proc/self/maps", |mapping| visit(mapping.extent))
}

#[inline(never)]
fn parse_file(files: &Files, path: &CStr, visit: impl FnMut(Mapping)) -> Option<()> {
    let file = files.open(path).ok()?;
    let (mut parser, mut buffer) = (Parser::new(visit), [0; 1024]);
    while let len @ 1.. = file.read(&mut buffer).ok()? {
        parser.feed(buffer.get(..len)?);
    }
    parser.finish();
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_of_any_size_give_the_same_mappings() {
        let text = format!(
            "200000-600000 rw-p 00000000 00:00 0 /{}\nRss:  4096 kB\nAnonHugePages: 2048 kB\nVmFlags: rd\n\
             40000000-80000000 rw-p\nRss: 0 kB\nShared_Hugetlb: 2048 kB\nPrivate_Hugetlb: 4096 kB",
            "long name ".repeat(100)
        );
        let expected = [
            Mapping { extent: Extent::new(2 << 20, 4 << 20), rss: 4 << 20, thp: 2 << 20, hugetlb: 0 },
            Mapping { extent: Extent::new(1 << 30, 1 << 30), rss: 0, thp: 0, hugetlb: 6 << 20 },
        ];
        for piece in [1, 7, 4096] {
            let mut found = Vec::new();
            let mut parser = Parser::new(|mapping| found.push(mapping));
            text.as_bytes().chunks(piece).for_each(|bytes| parser.feed(bytes));
            parser.finish();
            assert_eq!(found, expected);
        }
    }
}
