//! The doctor's report, for people.

use std::fmt::{self, Display, Formatter};

use megablock::__cli::{Size, parse_pages};

use super::Report;
use super::facts::Facts;
use super::trials::Trial;
use crate::output::item;

fn or<T: ToString>(value: Option<T>, otherwise: &str) -> String {
    value.map_or(otherwise.into(), |value| value.to_string())
}

impl Display for Facts {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Linux {}\n\nTransparent hugepages (THP)",
            or(self.kernel.as_ref(), "of unknown version")
        )?;
        item(f, "mode", or(self.thp.mode.as_ref(), "unknown"))?;
        item(f, "defrag", or(self.thp.defrag.as_ref(), "unknown"))?;
        item(f, "size", or(self.thp.page_bytes.map(Size), "unknown"))?;
        let share = self.thp.unfragmented_share.map(|share| format!("{:.0}% of free memory", 100.0 * share));
        item(f, "unfragmented", or(share, "unknown"))?;
        item(f, "compaction stalls", or(self.thp.compaction_stalls, "unknown"))?;
        writeln!(f, "\nhugetlb pools{}", if self.hugetlb.is_empty() { ": none found" } else { "" })?;
        for pool in &self.hugetlb {
            let label = format!("node {}, {}", pool.node, Size(pool.page_bytes));
            item(f, label, format!("{} of {} pages free", pool.free_pages, pool.pages))?;
        }
        writeln!(f, "\nLimits")?;
        item(f, "locked memory", or(self.locked_memory_limit.map(Size), "none"))?;
        item(f, "address space", or(self.address_space_limit.map(Size), "none"))?;
        item(f, "vm.overcommit_memory", or(self.overcommit_memory, "unknown"))?;
        for limit in &self.cgroup_limits {
            item(f, "cgroup", format!("{} in {}", Size(limit.bytes), limit.file.display()))?;
        }
        if self.cgroup_limits.is_empty() { item(f, "cgroup", "none found") } else { Ok(()) }
    }
}

impl Display for Trial {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(got) = self.got.as_deref().and_then(parse_pages) else {
            return f.write_str(self.reason.as_deref().unwrap_or("unknown"));
        };
        write!(f, "{got}{}", if self.cause.is_some() { " by fallback" } else { "" })?;
        self.hugepage_share.map_or(Ok(()), |share| write!(f, ", {:.0}% on hugepages", 100.0 * share))
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\nWhat a program gets, found by trying", self.facts)?;
        for trial in &self.heap {
            let label = if trial.asked == "thp" {
                "the default heap".into()
            } else {
                format!("MEGABLOCK_PAGES={}", trial.asked)
            };
            item(f, label, trial)?;
        }
        item(f, "a DMA pool", &self.dma_pool)?;
        write!(f, "\n{}\n{}\n{}", self.gpu, self.rdma, self.pmem)?;
        writeln!(f, "\nShortfalls{}", if self.shortfalls.is_empty() { ": none" } else { "" })?;
        for shortfall in &self.shortfalls {
            writeln!(f, "  - {}", shortfall.problem)?;
            shortfall.fix.iter().try_for_each(|fix| writeln!(f, "      {fix}"))?;
        }
        self.warnings.iter().try_for_each(|warning| writeln!(f, "\nWarning: {warning}"))
    }
}
