//! The figures as Prometheus and as JSON see them.

use megablock::dma::{DmaPool, PoolStats};
use megablock::{Backing, Counters, FallbackCause, Stats};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::{from_value, json, to_value};

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new().limit(5 << 30);

#[test]
fn metrics_have_the_figures_and_follow_prometheus_conventions() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let pools =
        [2, 4].map(|count| DmaPool::builder().capacity(count << 20).pages(Backing::Small).build().unwrap());
    let held = (vec![1u8; 64 << 20], pools[1].get(8192).unwrap());
    let tables = megablock::Heap::builder().limit(64 << 20).build().unwrap();
    let record = || {
        megablock::metrics::record_heap();
        megablock::metrics::record_explicit_heap("tables", &tables.counters());
        megablock::metrics::record_pool("disk", &pools[0]);
        megablock::metrics::record_pool("net", &pools[1]);
    };
    drop(std::hint::black_box(vec![1u8; 32 << 20]));
    megablock::trim();
    // Recording twice must not add a total up twice.
    metrics::with_local_recorder(&recorder, || [(); 2].map(|()| record()));
    let text = recorder.handle().render();
    let mib = |series: &str| {
        let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.expect(series).parse::<f64>().unwrap() / f64::from(1 << 20)
    };
    assert!((64.0..66.0).contains(&mib("megablock_heap_in_use_bytes")), "{text}");
    assert!((28.0..44.0).contains(&mib("megablock_heap_released_bytes_total")), "{text}");
    assert_eq!(mib("megablock_heap_limit_bytes"), 5120.0);
    assert_eq!(mib("megablock_heap_limit_bytes{heap=\"tables\"}"), 64.0);
    assert_eq!(mib("megablock_heap_in_use_bytes{heap=\"tables\"}"), 0.0);
    let on = |backing| mib(&format!("megablock_heap_backing_bytes{{backing=\"{backing}\"}}"));
    assert_eq!(
        ["1g", "2m", "thp", "small"].map(on).iter().sum::<f64>(),
        mib("megablock_heap_resident_bytes")
    );
    assert_eq!(mib("megablock_pool_in_use_bytes{pool=\"net\"}") * 1024.0, 8.0);
    assert_eq!(mib("megablock_pool_backing_bytes{pool=\"disk\",backing=\"small\"}"), 2.0);
    let manual = include_str!("../docs/observing.md");
    for (name, kind) in text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')) {
        assert_eq!(name.ends_with("_total"), kind == "counter", "{name}");
        assert!(text.contains(&format!("# HELP {name} ")) && manual.contains(&format!("`{name}`")), "{name}");
    }
    drop(held);
}

#[test]
fn figures_survive_json_under_plain_names() {
    let pool = DmaPool::builder().capacity(1 << 20).pages(Backing::Small).build().unwrap().stats();
    let (stats, counters) = (megablock::stats(), megablock::counters());
    let json = to_value(&stats).unwrap();
    assert!(
        json["preferred"] == "thp"
            && json["size_classes"][0]["size"].is_u64()
            && json["total"]["in_use"].is_u64()
    );
    assert_eq!(from_value::<Stats>(json).unwrap(), stats);
    assert_eq!(from_value::<Counters>(to_value(counters).unwrap()).unwrap(), counters);
    assert_eq!(from_value::<PoolStats>(to_value(&pool).unwrap()).unwrap(), pool);
    let names = to_value((Backing::Huge1G, Backing::Huge2M, FallbackCause::PoolEmpty)).unwrap();
    assert_eq!(names, json!(["1g", "2m", "pool_empty"]));
}
