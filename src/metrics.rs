//! Exports the figures of the heap and of pools through the [`metrics`] crate, with Prometheus's names.
//!
//! Call these before each scrape, or on a timer. They work with any recorder.
//!
//! ```
//! # #[global_allocator]
//! # static ALLOC: megablock::Megablock = megablock::Megablock::new();
//! let prometheus = metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
//!
//! megablock::metrics::record_heap();
//! assert!(prometheus.render().contains("megablock_heap_in_use_bytes"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use metrics::{Label, Unit, counter, describe_counter, describe_gauge, gauge};

use crate::stats::Counters;
use crate::sys::Backing;

/// Records metrics that have the same labels. Each is described every time, since the recorder may be new.
struct Series(Vec<Label>);

fn unit_of(name: &str) -> Unit {
    if name.contains("_bytes") { Unit::Bytes } else { Unit::Count }
}

impl Series {
    fn with(&self, key: &'static str, value: &'static str) -> Self {
        Self([&self.0[..], &[Label::new(key, value)]].concat())
    }

    fn gauge(&self, name: &'static str, value: usize, help: &'static str) {
        describe_gauge!(name, unit_of(name), help);
        gauge!(name, self.0.clone()).set(value as f64);
    }

    fn counter(&self, name: &'static str, value: usize, help: &'static str) {
        describe_counter!(name, unit_of(name), help);
        counter!(name, self.0.clone()).absolute(value as u64);
    }
}

/// Records [`counters`](crate::counters()) under names that start with `megablock_heap_`.
pub fn record_heap() {
    record_counters(&crate::counters(), &Series(Vec::new()));
}

/// Records the counters of a [`Heap`](crate::Heap) or an [`MBlockAllocator`](crate::mblock::MBlockAllocator)
/// under the same names, with `name` as the label `heap`.
pub fn record_explicit_heap(name: &str, counters: &Counters) {
    record_counters(counters, &Series(vec![Label::new("heap", name.to_owned())]));
}

fn record_counters(heap: &Counters, all: &Series) {
    all.gauge("megablock_heap_in_use_bytes", heap.in_use, "Memory that the program holds");
    all.gauge("megablock_heap_resident_bytes", heap.resident, "Memory in use or cached");
    all.gauge("megablock_heap_untouched_bytes", heap.untouched, "The part of that which lately had no pages");
    all.gauge("megablock_heap_peak_resident_bytes", heap.peak_resident, "The most that has been resident");
    all.gauge("megablock_heap_cached_bytes", heap.cached, "Free memory that has not gone back to the kernel");
    all.gauge("megablock_heap_metadata_bytes", heap.metadata, "The allocator's own records");
    all.gauge("megablock_heap_limit_bytes", heap.limit.unwrap_or(0), "The limit, or 0 for none");
    for backing in Backing::ALL {
        let help = "Resident memory, by the kind of page";
        all.with("backing", backing.name()).gauge("megablock_heap_backing_bytes", heap.on(backing), help);
    }
    all.counter("megablock_heap_released_bytes_total", heap.released, "Memory given back to the kernel");
    all.counter("megablock_heap_splits_total", heap.splits, "Transparent hugepages that were split");
    all.counter("megablock_heap_collapses_total", heap.collapses, "Hugepages made of small pages");
    all.counter("megablock_heap_fallbacks_total", heap.fallbacks, "Times that a backing could not be had");
}

/// Records a pool's [`stats`](crate::dma::DmaPool::stats) under names that start with `megablock_pool_`,
/// with `name` as the label `pool`.
#[cfg(feature = "dma")]
pub fn record_pool(name: &str, pool: &crate::dma::DmaPool) {
    let (pool, all) = (pool.stats(), Series(vec![Label::new("pool", name.to_owned())]));
    all.gauge("megablock_pool_in_use_bytes", pool.in_use, "Buffers that are lent out");
    all.gauge("megablock_pool_high_water_bytes", pool.high_water, "The most that has been lent out");
    all.gauge("megablock_pool_capacity_bytes", pool.capacity, "What the pool has now");
    all.gauge("megablock_pool_max_capacity_bytes", pool.max_capacity, "What the pool may grow to");
    all.gauge("megablock_pool_waiting_requests", pool.waiting, "Requests that wait for room");
    all.gauge("megablock_pool_locked", pool.is_locked.into(), "1 if mlock keeps the pool resident");
    all.gauge(
        "megablock_pool_growth_failed",
        pool.growth_failure.is_some().into(),
        "1 if the last growth failed",
    );
    for backing in Backing::ALL {
        let bytes =
            pool.regions.iter().filter(|region| region.backing == backing).map(|region| region.size).sum();
        all.with("backing", backing.name()).gauge(
            "megablock_pool_backing_bytes",
            bytes,
            "Capacity, by the kind of page",
        );
    }
}
