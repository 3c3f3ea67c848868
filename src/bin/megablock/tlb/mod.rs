//! `megablock tlb`: the same pointer chase over heap objects on each backing.

mod chase;
mod text;

use std::time::Duration;

use chase::{Chase, Timing};
use megablock::__cli::Size;
use megablock::Backing;
use serde::{Deserialize, Serialize};

use crate::output::{Failure, progress};
use crate::probe;
use crate::values::{pages_argument, size_argument};

const SMALLEST: usize = 1 << 20;
const DEFAULT_LARGEST: usize = 1 << 30;
const ROUND: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Options {
    /// The largest working set [default: 1G, or a quarter of the free memory if that is less]
    #[arg(long, value_name = "SIZE", value_parser = working_set_argument)]
    max: Option<usize>,
    /// The backings to compare with small pages, separated by commas
    #[arg(long, value_delimiter = ',', default_value = "thp,2m,1g", value_parser = pages_argument)]
    pages: Vec<Backing>,
}

fn working_set_argument(text: &str) -> Result<usize, &'static str> {
    Some(size_argument(text)?).filter(|&bytes| bytes >= SMALLEST).ok_or("the least is 1M")
}

#[derive(Serialize)]
pub struct Report {
    results: Vec<Measured>,
    unavailable: Vec<Unavailable>,
}

#[derive(Serialize, Deserialize)]
pub struct Measured {
    pages: String,
    working_set_bytes: usize,
    #[serde(flatten)]
    timing: Timing,
    /// The share of the memory that the kernel reports as on hugepages.
    hugepage_share: Option<f64>,
    /// The speed-up over small pages, on the same working set.
    speed_up: Option<f64>,
}

/// A backing that cannot hold this working set, or any larger.
#[derive(Serialize, Deserialize)]
pub struct Unavailable {
    pages: String,
    working_set_bytes: usize,
    reason: String,
}

/// Runs in the probe's process. It ends after the first working set that needed a fallback.
pub fn chase_on_this_heap(sizes: &[usize]) -> impl Iterator<Item = Result<Measured, Unavailable>> {
    let (mut chase, mut has_failed) = (Chase::new(), false);
    sizes.iter().map_while(move |&working_set_bytes| {
        if has_failed {
            return None;
        }
        chase.grow(working_set_bytes, || Box::leak(Box::default()));
        let stats = megablock::stats();
        let pages = stats.preferred?.name().into();
        if let Some(fallback) = stats.fallbacks.first() {
            has_failed = true;
            return Some(Err(Unavailable { pages, working_set_bytes, reason: fallback.cause.to_string() }));
        }
        let hugepage_share = stats.kernel.map(|kernel| kernel.hugepage_share());
        Some(Ok(Measured {
            pages,
            working_set_bytes,
            timing: chase.time(ROUND),
            hugepage_share,
            speed_up: None,
        }))
    })
}

fn largest_working_set(asked: Option<usize>) -> Result<usize, Failure> {
    let free = crate::doctor::free_memory().unwrap_or(usize::MAX);
    match asked {
        // The nodes have an index beside them, and the machine needs some memory too.
        Some(bytes) if bytes > free / 4 * 3 => {
            Err(format!("cannot build a working set of {}: {} is free; lower --max", Size(bytes), Size(free))
                .into())
        }
        Some(bytes) => Ok(bytes),
        None => Ok(DEFAULT_LARGEST.min(1 << (free / 4).max(SMALLEST).ilog2())),
    }
}

pub fn measure(options: &Options) -> Result<Report, Failure> {
    let largest = largest_working_set(options.max)?;
    let smaller =
        std::iter::successors(Some(SMALLEST), |size| size.checked_mul(4)).take_while(|&size| size < largest);
    let sizes: Vec<_> = smaller.chain([largest]).map(|size| size.to_string()).collect();
    let hugepages = [Backing::Thp, Backing::Huge2M, Backing::Huge1G]
        .into_iter()
        .filter(|pages| options.pages.contains(pages));
    let backings: Vec<_> = [Backing::Small].into_iter().chain(hugepages).collect();

    let bar = progress((backings.len() * sizes.len()) as u64);
    let mut report = Report { results: Vec::new(), unavailable: Vec::new() };
    for (position, &pages) in backings.iter().enumerate() {
        bar.set_position((position * sizes.len()) as u64);
        bar.set_message(pages.to_string());
        probe::ask(
            pages,
            &[&["chase".into()], &sizes[..]].concat(),
            |answer: Result<Measured, Unavailable>| {
                bar.inc(1);
                match answer {
                    Ok(measured) => report.add(measured),
                    Err(unavailable) => report.unavailable.push(unavailable),
                }
            },
        )?;
    }
    Ok(report)
}

impl Report {
    /// Small pages are added first. Results stay in order of working set.
    fn add(&mut self, measured: Measured) {
        let same_set = |other: &&Measured| other.working_set_bytes == measured.working_set_bytes;
        let small = self
            .results
            .iter()
            .chain([&measured])
            .find(same_set)
            .filter(|first| first.pages == Backing::Small.name());
        let speed_up = small.map(|small| small.timing.ns_per_access / measured.timing.ns_per_access);
        let position =
            self.results.partition_point(|other| other.working_set_bytes <= measured.working_set_bytes);
        self.results.insert(position, Measured { speed_up, ..measured });
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use perf_event::events::Software;

    use super::chase::count;

    /// Where `perf_event_open` is forbidden this checks the refusal. The guest always allows it.
    #[test]
    fn a_software_event_is_counted() {
        match count(Software::PAGE_FAULTS) {
            Ok(mut counter) => {
                std::hint::black_box(vec![1u8; 64 << 20]);
                let reading = counter.read_count_and_time().unwrap();
                assert!(reading.count >= 30 && reading.time_running == reading.time_enabled, "{reading:?}");
            }
            Err(error) => {
                assert!(
                    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::Unsupported),
                    "{error}"
                );
                assert!(std::env::var_os("IN_TEST_GUEST").is_none(), "{error}");
            }
        }
    }
}
