//! The table of `megablock inspect`.

use std::fmt::{self, Display, Formatter};

use megablock::__cli::{Size, parse_pages};

use super::report::{OnNode, Report, Row};
use super::smaps::Kind;

fn label(row: &Row) -> String {
    let kind = match row.kind {
        Kind::Heap => "megablock heap",
        Kind::Pool => "megablock pool",
        Kind::Metadata => "megablock metadata",
        Kind::Anonymous => "anonymous",
        Kind::File => "file or shared",
    };
    let pages = match row.page_bytes {
        Some(size) => format!("{} hugetlb", Size(size)),
        None => parse_pages(row.pages).map_or(row.pages.into(), |backing| backing.to_string()),
    };
    format!("{kind:<19} {pages}")
}

fn size_and_change(bytes: usize, change: Option<isize>) -> impl Iterator<Item = String> {
    let signed = |change: isize| match change {
        0 => "0".into(),
        _ => format!("{}{}", if change > 0 { '+' } else { '-' }, Size(change.unsigned_abs())),
    };
    [Size(bytes).to_string()].into_iter().chain(change.map(signed))
}

fn by_node(nodes: Option<&[OnNode]>, is_apportioned: bool) -> impl Iterator<Item = String> {
    nodes.into_iter().flatten().map(move |on_node| match on_node.bytes {
        0 => "-".into(),
        bytes => format!("{}{}", if is_apportioned { "~" } else { "" }, Size(bytes)),
    })
}

fn line(f: &mut Formatter<'_>, label: &str, mut cells: impl Iterator<Item = String>) -> fmt::Result {
    write!(f, "  {label:<35}")?;
    cells.try_for_each(|cell| write!(f, " {cell:>11}"))?;
    writeln!(f)
}

impl Report {
    fn table(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let titles = ["size".into()].into_iter().chain(self.change_bytes.map(|_| "change".into()));
        let nodes = self.nodes.iter().flatten().map(|on_node| format!("node {}", on_node.node));
        line(f, &format!("{:<19} pages", "memory"), titles.chain(nodes))?;
        for row in &self.memory {
            let nodes = by_node(row.nodes.as_deref(), row.apportioned_bytes > 0);
            line(f, &label(row), size_and_change(row.bytes, row.change_bytes).chain(nodes))?;
        }
        let nodes = by_node(self.nodes.as_deref(), false);
        line(f, "resident", size_and_change(self.resident_bytes, self.change_bytes).chain(nodes))?;
        line(f, "swap", size_and_change(self.swap_bytes, self.swap_change_bytes))
    }

    fn notes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let apportioned = self.memory.iter().map(|row| row.apportioned_bytes).sum();
        if apportioned > 0 {
            let size = Size(apportioned);
            writeln!(
                f,
                "~ Estimated for {size}: the kernel gives each mapping's nodes, but not by kind of page."
            )?;
        }
        match self.unknown_node_bytes {
            _ if self.nodes.is_none() => writeln!(f, "Nodes are not shown: this kernel has no NUMA support."),
            0 => Ok(()),
            bytes => writeln!(f, "{} is on no known node.", Size(bytes)),
        }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        // A process chooses its own name, which may have control characters.
        write!(f, "Process {} ({})", self.pid, self.command.replace(char::is_control, "?"))?;
        if let Some(seconds) = self.seconds {
            write!(f, " after {seconds:.1} s")?;
        }
        if self.kernel_thread {
            return writeln!(f, ": a kernel thread, which has no memory of its own");
        }
        writeln!(f, ": {:.0}% on hugepages", 100.0 * self.hugepage_share.unwrap_or(0.0))?;
        self.table(f)?;
        self.notes(f)
    }
}

#[cfg(test)]
mod tests {
    use super::super::numa_maps::NumaMaps;
    use super::super::process::Sample;
    use super::super::smaps;
    use super::super::tally::Tally;
    use super::*;

    fn report(numa_maps: Option<&str>) -> Report {
        let text = "1000-2000 rw-p 0 00:00 0 [anon:megablock pool]\nRss: 4096 kB\nAnonymous: 4096 kB\n\
            AnonHugePages: 2048 kB\nSwap: 12 kB\n\
            2000-3000 rw-p 0 00:10 7 /anon_hugepage (deleted)\nKernelPageSize: 32768 kB\nPrivate_Hugetlb: 32768 kB\n";
        let numa_maps = numa_maps.map(|text| NumaMaps::read(text.as_bytes()).unwrap());
        let tally = Tally::new(&smaps::read(text.as_bytes()).unwrap(), numa_maps.as_ref());
        Report::new(&Sample { pid: 7, command: "a\nb".into(), is_kernel_thread: false, tally }, None)
    }

    #[test]
    fn estimates_are_marked() {
        let numa_maps =
            "1000 default N0=768 N2=256 kernelpagesize_kB=4\n2000 default N2=1 kernelpagesize_kB=32768";
        let text = report(Some(numa_maps)).to_string();
        let lines: Vec<_> =
            text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        let expected = [
            "Process 7 (a?b): 94% on hugepages",
            "memory pages size node 0 node 2",
            "megablock pool THP 2 MiB ~1.5 MiB ~512 KiB",
            "megablock pool small pages 2 MiB ~1.5 MiB ~512 KiB",
            "anonymous 32 MiB hugetlb 32 MiB - 32 MiB",
            "resident 36 MiB 3 MiB 33 MiB",
            "swap 12 KiB",
            "~ Estimated for 4 MiB: the kernel gives each mapping's nodes, but not by kind of page.",
        ];
        assert_eq!(lines, expected);
    }

    #[test]
    fn a_kernel_without_numa_gives_sizes_alone() {
        let report = report(None);
        assert!(report.nodes.is_none() && report.unknown_node_bytes == 36 << 20);
        let text = report.to_string();
        assert!(text.contains("no NUMA support") && !text.contains(['~', '-']), "{text}");
    }
}
