//! Draws each allocator's mean time against its mean peak memory.

use std::error::Error;
use std::fmt::Write;

use megablock_peers::svg::{self, Axis, MEGABLOCK_COLOUR, PEER_COLOUR, X, Y};
use megablock_peers::workloads::Measure;

use crate::Row;
use crate::contenders::Contender;
use crate::tables::{mean_ratio, measuring, position};

pub fn draw(contenders: &[&Contender], rows: &[Row]) -> Result<String, Box<dyn Error>> {
    let rows = measuring(rows, Measure::Time);
    let baseline = position(contenders, "mimalloc")
        .filter(|_| !rows.is_empty())
        .ok_or("the chart needs mimalloc and a timed workload")?;
    let point = |index| {
        (
            mean_ratio(&rows, index, baseline, |sample| sample.peak as f64),
            mean_ratio(&rows, index, baseline, |sample| sample.nanos as f64),
        )
    };
    let points: Vec<_> = (0..contenders.len()).map(point).collect();
    let x = Axis::covering("peak memory", points.iter().map(|point| point.0), 0.1);
    let y = Axis::covering("time", points.iter().map(|point| point.1), 0.25);
    let title =
        format!("Geometric means of {} workloads, with mimalloc as 1. Lower left is better.", rows.len());
    let mut svg = svg::start(640, &title, &x, &y)?;
    let places: Vec<_> = points.iter().map(|point| (x.place(point.0, X), y.place(point.1, Y))).collect();
    for (contender, &(x, y)) in contenders.iter().zip(&places) {
        let is_covered =
            |other: &(f64, f64)| other.0 > x && other.0 < x + 100.0 && (other.1 - y).abs() < 14.0;
        let (anchor, shift) = if places.iter().any(is_covered) { ("end", -9.0) } else { ("start", 9.0) };
        let (name, colour) = (
            contender.name,
            if contender.name.starts_with("megablock") { MEGABLOCK_COLOUR } else { PEER_COLOUR },
        );
        writeln!(
            svg,
            r#"<g fill="{colour}"><circle cx="{x:.0}" cy="{y:.0}" r="5"/><text x="{:.0}" y="{:.0}" text-anchor="{anchor}">{name}</text></g>"#,
            x + shift,
            y + 4.0
        )?;
    }
    Ok(svg + "</svg>\n")
}
