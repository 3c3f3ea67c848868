//! Prints statistics for people.

use core::fmt::{self, Display, Formatter, Write};

use super::{Fallback, Hugepages, SizeClass, Stats, Usage};
use crate::base::text::Line;

/// A number of bytes that prints in a fitting unit, without allocating.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub usize);

impl Display for Size {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.checked_ilog2().unwrap_or(0) as usize / 10;
        let tenths = (self.0 as u128 * 10 + (1 << (10 * power) >> 1)) >> (10 * power);
        let mut text = Line::new();
        match tenths % 10 {
            0 => write!(text, "{} {}", tenths / 10, UNITS[power]),
            tenth => write!(text, "{}.{tenth} {}", tenths / 10, UNITS[power]),
        }?;
        f.pad(str::from_utf8(text.as_bytes()).unwrap_or_default())
    }
}

fn row(f: &mut Formatter<'_>, node: impl Display, backing: impl Display, usage: Usage) -> fmt::Result {
    let [in_use, cached, returned] = [usage.in_use, usage.cached, usage.returned].map(Size);
    writeln!(f, "  {node:<5} {backing:<13} {in_use:>11} {cached:>11} {returned:>11}")
}

/// The classes that take the most memory first, and unless the format is `{:#}`, only a few.
fn size_classes(f: &mut Formatter<'_>, classes: &[SizeClass]) -> fmt::Result {
    const SHOWN: usize = 8;
    let bytes = |class: &SizeClass| class.in_use + class.free;
    // There are about a hundred, and the standard sort would add 6 KiB to every program.
    let classes = classes.iter().fold(Vec::new(), |mut sorted, class| {
        sorted.insert(sorted.partition_point(|other| bytes(other) >= bytes(class)), *class);
        sorted
    });
    let (shown, others) =
        classes.split_at(if f.alternate() { classes.len() } else { classes.len().min(SHOWN) });
    let mut row = |name: &dyn Display, classes: &[SizeClass]| {
        let sum = |figure: fn(&SizeClass) -> usize| classes.iter().map(figure).sum::<usize>();
        let [in_use, free] = [sum(|class| class.in_use), sum(|class| class.free)].map(Size);
        writeln!(f, "  {name:<19} {in_use:>11} {free:>11} {:>11}", sum(|class| class.objects))
    };
    // Two neighbouring classes could round to one figure.
    let name =
        |size: usize| if size.is_multiple_of(1024) { Size(size).to_string() } else { format!("{size} B") };
    shown.iter().try_for_each(|&class| row(&name(class.size), &[class]))?;
    if others.is_empty() { Ok(()) } else { row(&format!("{} other sizes", others.len()), others) }
}

fn hugepages(f: &mut Formatter<'_>, kinds: &[Hugepages]) -> fmt::Result {
    f.write_str("  hugepages in use from")?;
    (0..10).try_for_each(|tenths| write!(f, " {:>4}%", 10 * tenths))?;
    for kind in kinds {
        write!(f, "\n  {:<21}", format!("{}{}", kind.backing, if kind.is_split { ", split" } else { "" }))?;
        kind.by_fullness.iter().try_for_each(|count| write!(f, " {count:>5}"))?;
    }
    writeln!(f)
}

impl Display for Stats {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.uses_system && !crate::HAS_HEAP {
            return f.write_str(
                "megablock: the heap is not in use, since it needs 64-bit Linux; the system allocator has every call",
            );
        } else if self.uses_system {
            return f.write_str(
                "megablock: the system allocator has every call; unset MEGABLOCK_SYSTEM to use the heap",
            );
        }
        let Some(preferred) = self.preferred else {
            return f
                .write_str("megablock: the heap is unused; install `Megablock` with #[global_allocator]");
        };
        writeln!(
            f,
            "megablock: the heap {} {preferred}",
            if self.is_required { "requires" } else { "prefers" }
        )?;
        writeln!(f, "  node  asked for          in use      cached    returned")?;
        self.parts.iter().try_for_each(|part| row(f, part.node, part.backing, part.usage))?;
        if self.parts.len() != 1 {
            row(f, "total", "", self.total)?;
        }
        if !self.size_classes.is_empty() {
            writeln!(f, "  objects of up to         in use        free       count")?;
            size_classes(f, &self.size_classes)?;
        }
        if !self.hugepages.is_empty() {
            hugepages(f, &self.hugepages)?;
        }
        for &Fallback { from, to, cause, count, bytes } in &self.fallbacks {
            let times = if count == 1 { "time" } else { "times" };
            writeln!(f, "  fell back from {from} to {to} {count} {times}, for {}: {cause}", Size(bytes))?;
        }
        let kind = if self.is_limit_hard { "hard" } else { "soft" };
        self.limit.map_or(Ok(()), |limit| writeln!(f, "  the {kind} limit is {}", Size(limit)))?;
        let Some(kernel) = self.kernel else {
            return f.write_str("  the kernel's figures are unknown: /proc/self/smaps cannot be read");
        };
        let [total, thp, hugetlb, small] =
            [kernel.total(), kernel.thp, kernel.hugetlb, kernel.small].map(Size);
        // Printing a float would add 20 KiB to every program.
        let permille = (1000.0 * kernel.hugepage_share() + 0.5) as u32;
        write!(f, "  the kernel has {total} resident, {}.{}% on hugepages ", permille / 10, permille % 10)?;
        write!(f, "(THP {thp}, hugetlb {hugetlb}, small pages {small})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_print_in_a_fitting_unit() {
        let printed = [0, 1023, 1536, 64 << 20, usize::MAX].map(|bytes| Size(bytes).to_string());
        assert_eq!(printed, ["0 B", "1023 B", "1.5 KiB", "64 MiB", "16 EiB"]);
    }
}
