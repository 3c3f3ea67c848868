//! Prints the results as Markdown tables.

use megablock_peers::workloads::Measure;

use crate::Row;
use crate::contenders::{Contender, OTHER, Sample};

const MIB: f64 = (1 << 20) as f64;

fn line(label: &str, contenders: &[&Contender], cell: impl Fn(usize) -> String) {
    let cells = contenders
        .iter()
        .enumerate()
        .map(|(index, one)| format!(" {:>1$} |", cell(index), one.name.len().max(6)));
    println!("| {label:<26} |{}", cells.collect::<String>());
}

/// A contender's figures over the baseline's, as a geometric mean.
pub fn mean_ratio(rows: &[&Row], index: usize, baseline: usize, figure: fn(&Sample) -> f64) -> f64 {
    let logs = rows.iter().map(|row| (figure(&row.best[index]) / figure(&row.best[baseline])).ln());
    (logs.sum::<f64>() / rows.len() as f64).exp()
}

fn table(
    title: &str,
    contenders: &[&Contender],
    rows: &[&Row],
    figure: fn(&Sample) -> f64,
    baselines: &[&str],
) {
    if rows.is_empty() {
        return;
    }
    println!();
    line(title, contenders, |index| contenders[index].name.into());
    line("---", contenders, |_| "--:".into());
    for row in rows {
        let figure = |index: usize| figure(&row.best[index]);
        let threads = row.threads.map_or(String::new(), |count| format!(" on {count}"));
        line(&format!("{}{threads}", row.workload.name), contenders, |index| {
            format!("{:.*}", usize::from(figure(index) < 100.0), figure(index))
        });
    }
    for baseline in baselines.iter().filter_map(|name| position(contenders, name)) {
        let label = format!("**mean / {}**", contenders[baseline].name);
        line(&label, contenders, |index| format!("{:.3}", mean_ratio(rows, index, baseline, figure)));
    }
}

pub fn measuring(rows: &[Row], measure: Measure) -> Vec<&Row> {
    rows.iter().filter(|row| row.workload.measure == measure).collect()
}

pub fn position(contenders: &[&Contender], name: &str) -> Option<usize> {
    contenders.iter().position(|contender| contender.name == name)
}

/// The workload in which the first contender is furthest behind the best of the peers.
fn print_worst(contenders: &[&Contender], rows: &[&Row]) {
    let gap = |row: &&Row| {
        let peers = contenders.iter().zip(&row.best).filter(|(one, _)| !one.name.starts_with("megablock"));
        let (peer, best) = peers.min_by_key(|(_, sample)| sample.nanos)?;
        Some((row.best[0].nanos as f64 / best.nanos as f64, row.workload.name, peer.name))
    };
    if let Some((ratio, workload, peer)) = rows.iter().filter_map(gap).max_by(|a, b| a.0.total_cmp(&b.0)) {
        println!(
            "\n{} at its worst takes {ratio:.2} times its best peer: {peer}, on {workload}",
            contenders[0].name
        );
    }
}

/// The service in which megablock's final memory is highest against the bound that jemalloc's sets.
fn print_bound(contenders: &[&Contender], rows: &[&Row]) {
    let [Some(ours), Some(jemalloc)] = ["megablock", "jemalloc"].map(|name| position(contenders, name))
    else {
        return;
    };
    let last = |row: &Row, index: usize| row.best[index].last as f64 / MIB;
    let bound = |row: &Row| 1.25 * last(row, jemalloc) + 16.0;
    let ratio = |row: &Row| last(row, ours) / bound(row);
    if let Some(row) = rows.iter().max_by(|a, b| ratio(a).total_cmp(&ratio(b))) {
        println!(
            "\nmegablock at its worst holds {:.2} times the bound of 1.25 x jemalloc + 16 MiB: {:.0} MiB against {:.0}, on {}",
            ratio(row),
            last(row, ours),
            bound(row),
            row.workload.name
        );
    }
}

fn print_services(contenders: &[&Contender], rows: &[&Row]) {
    if rows.is_empty() {
        return;
    }
    table("Services, final MiB", contenders, rows, |sample| sample.last as f64 / MIB, &["jemalloc"]);
    let live = |row: &&Row| format!("{} {:.0}", row.workload.name, row.best[0].checksum as f64 / MIB);
    println!("\nLive MiB at the end: {}", rows.iter().map(live).collect::<Vec<_>>().join(", "));
    print_bound(contenders, rows);
    table("Services, mean MiB", contenders, rows, |sample| sample.mean as f64 / MIB, &["jemalloc"]);
    table("Services, peak MiB", contenders, rows, |sample| sample.peak as f64 / MIB, &["jemalloc"]);
}

/// A profiler's cost is measured against the same allocator without it.
fn baselines(contenders: &[&Contender]) -> &'static [&'static str] {
    if contenders.iter().any(|one| one.has_profiler()) {
        &[OTHER, "megablock", "jemalloc"]
    } else {
        &["mimalloc", OTHER]
    }
}

pub fn print_instructions(contenders: &[&Contender], rows: &[Row]) {
    for (title, measure) in
        [("Instructions, millions", Measure::Time), ("Crates, M instructions", Measure::Crate)]
    {
        table(
            title,
            contenders,
            &measuring(rows, measure),
            |sample| sample.nanos as f64 / 1e6,
            baselines(contenders),
        );
    }
}

pub fn print(contenders: &[&Contender], rows: &[Row]) {
    let [timed, footprints, latencies, services, faults] =
        [Measure::Time, Measure::Footprint, Measure::Latency, Measure::Service, Measure::Faults]
            .map(|measure| measuring(rows, measure));
    let baselines = baselines(contenders);
    table("Time, ms", contenders, &timed, |sample| sample.nanos as f64 / 1e6, baselines);
    print_worst(contenders, &timed);
    table("Peak memory, MiB", contenders, &timed, |sample| sample.peak as f64 / MIB, baselines);
    for (title, measure) in [("Crates", Measure::Crate), ("Aged", Measure::Aged)] {
        let rows = measuring(rows, measure);
        table(&format!("{title}, ms"), contenders, &rows, |sample| sample.nanos as f64 / 1e6, baselines);
        print_worst(contenders, &rows);
        let baselines = [baselines, &["jemalloc"]].concat();
        table(
            &format!("{title}, peak MiB"),
            contenders,
            &rows,
            |sample| sample.peak as f64 / MIB,
            &baselines,
        );
    }
    table(
        "Final memory, MiB",
        contenders,
        &[timed, footprints].concat(),
        |sample| sample.last as f64 / MIB,
        &[],
    );
    table("p99.9, ns", contenders, &latencies, |sample| sample.checksum as f64, &[]);
    print_services(contenders, &services);
    table(
        "Idle, µs of CPU a second",
        contenders,
        &measuring(rows, Measure::Idle),
        |sample| sample.checksum as f64,
        &[],
    );
    let scaling = measuring(rows, Measure::Scaling);
    table("Scaling, ms", contenders, &scaling, |sample| sample.nanos as f64 / 1e6, baselines);
    table("Scaling, peak MiB", contenders, &scaling, |sample| sample.peak as f64 / MIB, baselines);
    table("Minor faults in a round", contenders, &faults, |sample| sample.checksum as f64, &[]);
}
