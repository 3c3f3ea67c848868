//! Draws each allocator's resident memory over time, with its throughput and latency in the legend.

use std::fmt::{self, Write};

use megablock_peers::svg::{self, Axis, X, Y};

use crate::figures::{Point, Summary};
use crate::phases::{EVICTED_PERCENT, EVICTION, LOAD, QUIET};

const LIVE_STROKE: &str = r##"stroke="#777" stroke-width="1.5" stroke-dasharray="5 4""##;
const SECONDS_PER_TICK: u32 = 4;

fn mark_phases(svg: &mut String, x: &Axis) -> fmt::Result {
    let evict = format!("evict {EVICTED_PERCENT}%");
    for (name, phase, shade) in [("load", LOAD, 0.0), (&evict, EVICTION, 0.07), ("quiet", QUIET, 0.0)] {
        let [left, right] = [phase.start, phase.end].map(|time| x.place(time.as_secs_f64(), X));
        let (width, height, middle) = (right - left, Y.0 - Y.1, left.midpoint(right));
        writeln!(
            svg,
            r#"<rect x="{left:.0}" y="{}" width="{width:.0}" height="{height}" opacity="{shade}"/>"#,
            Y.1
        )?;
        writeln!(
            svg,
            r#"<text x="{middle:.0}" y="{}" text-anchor="middle" font-size="11">{name}</text>"#,
            Y.1 + 14.0
        )?;
    }
    Ok(())
}

fn legend_entry(svg: &mut String, index: usize, stroke: &str, name: &str, notes: &[String]) -> fmt::Result {
    let (left, top) = (X.1 + 20.0, Y.1 + 10.0 + 80.0 * index as f64);
    writeln!(svg, r#"<g transform="translate({left} {top})"><path d="M0 -4 h24" {stroke}/>"#)?;
    writeln!(svg, r#"<text x="32" font-weight="bold">{name}</text>"#)?;
    for (line, note) in (1..).zip(notes) {
        writeln!(svg, r#"<text x="32" y="{}" font-size="12">{note}</text>"#, 17 * line)?;
    }
    writeln!(svg, "</g>")
}

pub fn draw(summaries: &[Summary]) -> Result<String, fmt::Error> {
    let last = (QUIET.end.as_secs() as u32).div_ceil(SECONDS_PER_TICK);
    let x = Axis { title: "seconds", step: SECONDS_PER_TICK.into(), first: 0, last };
    let resident = summaries.iter().flat_map(|summary| &summary.curve).map(|point| point.resident_mib);
    let y = Axis::covering("resident memory, MiB", resident.chain([0.0]), 200.0);
    let mut svg = svg::start(830, "A key-value cache on tokio. Lower is better.", &x, &y)?;
    mark_phases(&mut svg, &x)?;
    let line = |curve: &[Point], mib: fn(&Point) -> f64, stroke: &str| {
        let place = |point: &Point| format!("{:.1},{:.1}", x.place(point.seconds, X), y.place(mib(point), Y));
        let points = curve.iter().map(place).collect::<Vec<_>>().join(" ");
        format!(r#"<polyline points="{points}" fill="none" {stroke}/>"#)
    };
    // The live bytes are about the same on every allocator.
    writeln!(svg, "{}", line(&summaries[0].curve, |point| point.live_mib, LIVE_STROKE))?;
    let at_the_end = |mib: f64| format!("{mib:.0} MiB at the end");
    legend_entry(
        &mut svg,
        summaries.len(),
        LIVE_STROKE,
        "live bytes",
        &[at_the_end(summaries[0].medians.live_mib)],
    )?;
    // The first allocator is drawn last, so that no other curve covers it.
    for (index, Summary { allocator, medians, curve }) in summaries.iter().enumerate().rev() {
        let stroke = format!(r#"stroke="{}" stroke-width="2""#, allocator.colour);
        writeln!(svg, "{}", line(curve, |point| point.resident_mib, &stroke))?;
        let notes = [
            at_the_end(medians.final_mib),
            format!("{:.1}k requests/s", medians.requests_per_second / 1e3),
            format!("p99 {:.2} ms under load", medians.load_p99_micros / 1e3),
        ];
        legend_entry(&mut svg, index, &stroke, allocator.name, &notes)?;
    }
    Ok(svg + "</svg>\n")
}
