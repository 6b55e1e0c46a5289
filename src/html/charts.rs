//! The charts, as inline SVG whose size does not grow with the number of examples.

use std::collections::BTreeMap;

use super::axis::Axis;
use super::sorted::Sorted;
use super::text::{examples, number, short};

const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 250.0;
/// The plotted area's edges.
const LEFT: f64 = 62.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 16.0;
const BOTTOM: f64 = HEIGHT - 42.0;

fn x(position: f64) -> f64 {
    LEFT + position * (RIGHT - LEFT)
}

fn y(position: f64) -> f64 {
    BOTTOM - position * (BOTTOM - TOP)
}

/// An axis and what it measures.
pub(crate) type Scale<'a> = (Axis, &'a str);

/// The axes and the grid around `marks`.
fn frame(across: Scale<'_>, up: Scale<'_>, marks: &str) -> String {
    let mut svg = format!(
        r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{} by {}">"#,
        up.1, across.1
    );
    for (position, label) in up.0.ticks() {
        let y = y(position);
        svg += &format!(r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/>"#);
        svg +=
            &format!(r#"<text class="end" x="{}" y="{:.1}">{label}</text>"#, LEFT - 7.0, y + 4.0);
    }
    for (position, label) in across.0.ticks() {
        let x = x(position);
        svg += &format!(r#"<path class="axis" d="M{x:.1} {BOTTOM}v4"/>"#);
        svg += &format!(r#"<text x="{x:.1}" y="{}">{label}</text>"#, BOTTOM + 18.0);
    }
    let title = |(axis, name): Scale<'_>| match axis.is_log {
        true => format!("{name} (log scale)"),
        false => name.to_owned(),
    };
    svg += &format!(r#"<path class="axis" d="M{LEFT} {BOTTOM}H{RIGHT}"/>"#);
    svg += &format!(r#"<text x="{}" y="{}">{}</text>"#, x(0.5), HEIGHT - 5.0, title(across));
    svg += &format!(r#"<text transform="rotate(-90)" x="-{}" y="11">{}</text>"#, y(0.5), title(up));
    svg + marks + "</svg>"
}

/// A labelled vertical line.
fn rule(position: f64, label: &str) -> String {
    let x = x(position);
    let side = if position > 0.85 {
        "end"
    } else if position < 0.1 {
        "start"
    } else {
        "middle"
    };
    let line = format!(r#"<path class="rule" d="M{x:.1} {}V{BOTTOM}"/>"#, TOP - 2.0);
    line + &format!(r#"<text class="strong {side}" x="{x:.1}" y="{}">{label}</text>"#, TOP - 5.0)
}

/// The bars from `marked` up stand out.
pub(crate) fn histogram(values: &Sorted, across: Scale<'_>, marked: f64) -> String {
    let axis = across.0;
    let bins = (2 * values.values().len().isqrt()).clamp(12, 60);
    let mut counts = vec![[0usize; 2]; bins];
    for &value in values.values() {
        let bin = ((axis.position(value) * bins as f64) as usize).min(bins - 1);
        counts[bin][usize::from(value >= marked)] += 1;
    }
    let tallest = counts.iter().map(|[rest, top]| rest + top).max().unwrap_or(0);
    let up = Axis::linear(0.0, tallest.max(4) as f64);

    let width = (RIGHT - LEFT) / bins as f64 - 1.0;
    let mut marks = String::new();
    for (bin, &[rest, top]) in counts.iter().enumerate().filter(|(_, count)| **count != [0, 0]) {
        let [from, to] = [bin, bin + 1].map(|edge| edge as f64 / bins as f64);
        let [low, high] = [from, to].map(|edge| number(axis.value(edge)));
        marks += &format!("<g><title>{low} to {high}: {}</title>", examples(rest + top));
        for (class, count) in [("bar", rest + top), ("bar top", top)] {
            // One outlier among millions must still be seen.
            let height = (up.position(count as f64) * (BOTTOM - TOP)).max(2.0);
            if count > 0 {
                let (x, y) = (x(from) + 0.5, BOTTOM - height);
                let size = format!(r#"width="{width:.1}" height="{height:.1}""#);
                marks += &format!(r#"<rect class="{class}" x="{x:.1}" y="{y:.1}" {size}/>"#);
            }
        }
        marks += "</g>";
    }
    marks += &rule(axis.position(values.quantile(0.5)), "median");
    frame(across, (up, "examples"), &marks)
}

/// Says what a logarithmic axis has no room for.
pub(crate) fn off_scale(values: &Sorted, axis: Axis) -> String {
    let start = axis.value(0.0);
    match values.count_below(start) {
        below @ 1.. if axis.is_log => {
            let are_zero = values.values()[below - 1] == 0.0;
            let size = if are_zero { "at 0".to_owned() } else { format!("below {}", short(start)) };
            format!(" The first bar includes {} {size}.", examples(below))
        }
        _ => String::new(),
    }
}

/// Points that fall together are drawn once, and darker. Each `marked` one has a description.
pub(crate) fn scatter(
    points: impl Iterator<Item = (f64, f64)>,
    marked: impl Iterator<Item = ((f64, f64), String)>,
    across: Scale<'_>,
    up: Scale<'_>,
) -> String {
    const SHADES: usize = 5;
    const CELL: f64 = 2.0;

    let place = |(a, b): (f64, f64)| [x(across.0.position(a)), y(up.0.position(b))];
    let mut cells = BTreeMap::new();
    for point in points {
        *cells.entry(place(point).map(|at| (at / CELL).round() as u16)).or_insert(0usize) += 1;
    }
    let fullest = cells.values().copied().max().unwrap_or(0).max(8) as f64;
    let mut paths = [const { String::new() }; SHADES];
    for ([column, row], count) in &cells {
        let shade = ((*count as f64).log(fullest) * (SHADES - 1) as f64).round() as usize;
        paths[shade] += &format!("M{} {}h0", f64::from(*column) * CELL, f64::from(*row) * CELL);
    }

    let size = if cells.len() < 300 { 5.0 } else { 3.0 };
    let mut marks = String::new();
    for (shade, path) in paths.iter().enumerate().filter(|(_, path)| !path.is_empty()) {
        let opacity = 0.4 + 0.6 * shade as f64 / (SHADES - 1) as f64;
        marks += &format!(
            r#"<path class="dots" stroke-width="{size}" opacity="{opacity:.2}" d="{path}"/>"#
        );
    }
    for (point, description) in marked {
        let [x, y] = place(point);
        let title = format!("<title>{description}</title>");
        marks += &format!(r#"<circle class="top" cx="{x:.1}" cy="{y:.1}" r="3">{title}</circle>"#);
    }
    frame(across, up, &marks)
}

/// A line through the points, which are marked too if they are few.
pub(crate) fn curve(points: &[(f64, f64)], across: Scale<'_>, up: Scale<'_>) -> String {
    let place =
        |&(a, b): &(f64, f64)| format!("{:.1} {:.1}", x(across.0.position(a)), y(up.0.position(b)));
    let places: Vec<_> = points.iter().map(place).collect();
    let mut marks = format!(r#"<path class="line" d="M{}"/>"#, places.join(" "));
    if places.len() <= 30 {
        marks += &format!(r#"<path class="dots" stroke-width="6" d="M{}h0"/>"#, places.join("h0M"));
    }
    frame(across, up, &marks)
}

/// The share of norms above each bound, with a mark at the one that was `used`.
pub(crate) fn clipping(norms: &Sorted, axis: Axis, used: Option<f64>) -> String {
    const STEPS: usize = 400;

    let points = (0..=STEPS).map(|step| {
        let position = step as f64 / STEPS as f64;
        format!("{:.1} {:.1}", x(position), y(norms.share_above(axis.value(position))))
    });
    let line = points.collect::<Vec<_>>().join(" ");
    let mut marks = format!(r#"<path class="area" d="M{line}V{BOTTOM}H{LEFT}Z"/>"#);
    marks += &format!(r#"<path class="line" d="M{line}"/>"#);
    if let Some(bound) = used.filter(|bound| (axis.value(0.0)..=axis.value(1.0)).contains(bound)) {
        marks += &rule(axis.position(bound), "bound used");
    }
    frame((axis, "clipping bound"), (Axis::linear(0.0, 100.0), "examples clipped (%)"), &marks)
}
