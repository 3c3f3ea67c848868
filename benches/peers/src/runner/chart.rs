//! Draws each allocator's mean time against its mean peak memory.

use std::error::Error;
use std::fmt::Write;

use megablock_peers::workloads::Measure;

use crate::Row;
use crate::contenders::Contender;
use crate::tables::{mean_ratio, measuring, position};

const X: (f64, f64) = (70.0, 610.0);
const Y: (f64, f64) = (340.0, 40.0);

/// Whole steps that cover the values, and where on the page a value lies.
fn axis(
    values: impl Iterator<Item = f64> + Clone,
    step: f64,
    page: (f64, f64),
) -> (Vec<f64>, impl Fn(f64) -> f64) {
    let first = (values.clone().fold(f64::MAX, f64::min) / step - 0.2).floor().max(0.0) as u32;
    let last = (values.fold(0.0, f64::max) / step + 0.5).ceil() as u32;
    let place = move |value: f64| {
        page.0 + (page.1 - page.0) * (value / step - f64::from(first)) / f64::from(last - first)
    };
    ((first..=last).map(|tick| f64::from(tick) * step).collect(), place)
}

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
    let (x_ticks, x) = axis(points.iter().map(|point| point.0), 0.1, X);
    let (y_ticks, y) = axis(points.iter().map(|point| point.1), 0.25, Y);
    let mut svg = String::from(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="640" height="400" font-family="sans-serif" font-size="13">"#,
    );
    writeln!(svg, r#"<rect width="640" height="400" fill="white"/>"#)?;
    writeln!(
        svg,
        r#"<text x="70" y="22">Geometric means of {} workloads, with mimalloc as 1. Lower left is better.</text>"#,
        rows.len()
    )?;
    writeln!(svg, r#"<text x="340" y="385" text-anchor="middle">peak memory</text>"#)?;
    writeln!(svg, r#"<text transform="translate(20 190) rotate(-90)" text-anchor="middle">time</text>"#)?;
    for (tick, at) in x_ticks.iter().map(|&tick| (tick, x(tick))) {
        writeln!(
            svg,
            r##"<path d="M{at:.0} {} V{}" stroke="#ddd"/><text x="{at:.0}" y="360" text-anchor="middle">{tick:.1}</text>"##,
            Y.0, Y.1
        )?;
    }
    for (tick, at) in y_ticks.iter().map(|&tick| (tick, y(tick))) {
        writeln!(
            svg,
            r##"<path d="M{} {at:.0} H{}" stroke="#ddd"/><text x="62" y="{:.0}" text-anchor="end">{tick:.2}</text>"##,
            X.0,
            X.1,
            at + 4.0
        )?;
    }
    let places: Vec<_> = points.iter().map(|point| (x(point.0), y(point.1))).collect();
    for (contender, &(x, y)) in contenders.iter().zip(&places) {
        let is_covered =
            |other: &(f64, f64)| other.0 > x && other.0 < x + 100.0 && (other.1 - y).abs() < 14.0;
        let (anchor, shift) = if places.iter().any(is_covered) { ("end", -9.0) } else { ("start", 9.0) };
        let (name, colour) =
            (contender.name, if contender.name.starts_with("megablock") { "#c2410c" } else { "#334155" });
        writeln!(
            svg,
            r#"<g fill="{colour}"><circle cx="{x:.0}" cy="{y:.0}" r="5"/><text x="{:.0}" y="{:.0}" text-anchor="{anchor}">{name}</text></g>"#,
            x + shift,
            y + 4.0
        )?;
    }
    Ok(svg + "</svg>\n")
}
