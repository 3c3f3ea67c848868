//! The parts that the charts share: a page, two axes and a grid.

use std::fmt::{self, Write};

pub const MEGABLOCK_COLOUR: &str = "#c2410c";
pub const PEER_COLOUR: &str = "#334155";
/// The plot's left and right edges.
pub const X: (f64, f64) = (70.0, 610.0);
/// The plot's bottom and top edges.
pub const Y: (f64, f64) = (340.0, 40.0);

/// A range of whole steps.
pub struct Axis {
    pub title: &'static str,
    pub step: f64,
    pub first: u32,
    pub last: u32,
}

impl Axis {
    /// It covers the values, with some room beyond them.
    pub fn covering(title: &'static str, values: impl Iterator<Item = f64> + Clone, step: f64) -> Self {
        let first = (values.clone().fold(f64::MAX, f64::min) / step - 0.2).floor().max(0.0) as u32;
        let last = (values.fold(0.0, f64::max) / step + 0.5).ceil() as u32;
        Self { title, step, first, last }
    }

    /// Where a value lies between these edges.
    pub fn place(&self, value: f64, edges: (f64, f64)) -> f64 {
        edges.0
            + (edges.1 - edges.0) * (value / self.step - f64::from(self.first))
                / f64::from(self.last - self.first)
    }

    /// Each tick's place and label. A label has as many decimals as the step.
    fn ticks(&self, edges: (f64, f64)) -> impl Iterator<Item = (f64, String)> {
        let decimals = self.step.to_string().split_once('.').map_or(0, |(_, fraction)| fraction.len());
        let values = (self.first..=self.last).map(|tick| f64::from(tick) * self.step);
        values.map(move |value| (self.place(value, edges), format!("{value:.decimals$}")))
    }
}

/// Starts a chart, with an empty plot. The caller draws on it and closes the `svg` element.
pub fn start(width: u32, title: &str, x: &Axis, y: &Axis) -> Result<String, fmt::Error> {
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="400" font-family="sans-serif" font-size="13">"#
    );
    writeln!(svg, r#"<rect width="{width}" height="400" fill="white"/>"#)?;
    writeln!(svg, r#"<text x="70" y="22">{title}</text>"#)?;
    writeln!(svg, r#"<text x="340" y="385" text-anchor="middle">{}</text>"#, x.title)?;
    writeln!(
        svg,
        r#"<text transform="translate(20 190) rotate(-90)" text-anchor="middle">{}</text>"#,
        y.title
    )?;
    for (at, label) in x.ticks(X) {
        writeln!(
            svg,
            r##"<path d="M{at:.0} {} V{}" stroke="#ddd"/><text x="{at:.0}" y="360" text-anchor="middle">{label}</text>"##,
            Y.0, Y.1
        )?;
    }
    for (at, label) in y.ticks(Y) {
        writeln!(
            svg,
            r##"<path d="M{} {at:.0} H{}" stroke="#ddd"/><text x="62" y="{:.0}" text-anchor="end">{label}</text>"##,
            X.0,
            X.1,
            at + 4.0
        )?;
    }
    Ok(svg)
}
