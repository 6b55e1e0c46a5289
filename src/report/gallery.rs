//! The top examples, as images, texts or numbers.

use super::picture::Layout;
use super::text::{datum, escape, excerpt, number};
use crate::data::{Content, Sample, Value};

/// How much of one example is shown.
const TEXT_LETTERS: usize = 600;
const PROMPT_LETTERS: usize = 300;
const NAME_LETTERS: usize = 60;
const PARTS: usize = 32;
const NUMBERS: usize = 32;
const LABEL_NUMBERS: usize = 4;

pub(super) struct Entry<'a> {
    pub example: usize,
    pub norm: Option<f64>,
    pub loss: f64,
    pub sample: Option<&'a Sample>,
}

pub(super) fn gallery(entries: &[Entry<'_>]) -> String {
    let images = entries.iter().map(|entry| image_numbers(entry.sample?));
    let images = images.collect::<Option<Vec<_>>>();
    images.and_then(|images| tiles(entries, &images)).unwrap_or_else(|| table(entries))
}

/// The shape and the values of the part of an example that may be an image.
fn image_numbers(sample: &Sample) -> Option<(Vec<usize>, Vec<f64>)> {
    let Content::Parts(parts) = &sample.content else { return None };
    let arrays = parts.iter().filter_map(|(name, value)| match value {
        Value::Numbers { shape, values } => Some((name.to_lowercase(), shape, values)),
        Value::Word(_) => None,
    });
    let arrays: Vec<_> = arrays.collect();
    // The first of the largest.
    let (name, shape, values) = arrays.iter().rev().max_by_key(|(.., values)| values.len())?;
    if values.len() > 1 {
        let are_ids = shape.len() == 1 && values.iter().any(|&x| x > 255.0 && x.fract() == 0.0);
        let is_text = ["ids", "token", "attention"].iter().any(|word| name.contains(word));
        return (!are_ids && !is_text).then(|| (shape.to_vec(), values.to_vec()));
    }
    // A table's columns are pixels only if their names are numbered, as in `pixel12` or `3x14`.
    let stem = |name: &str| name.replace(|letter: char| letter.is_ascii_digit(), "");
    let are_numbered = arrays.iter().all(|(other, ..)| stem(other) == stem(name));
    are_numbered.then(|| (vec![arrays.len()], arrays.iter().map(|(.., one)| one[0]).collect()))
}

fn tiles(entries: &[Entry<'_>], images: &[(Vec<usize>, Vec<f64>)]) -> Option<String> {
    let (shape, first) = images.first()?;
    let layout = Layout::of(shape, first).filter(|_| images.iter().all(|(own, _)| own == shape))?;
    // One scale lets the images be compared. Medians keep one wild image from blacking out the rest.
    let median_of = |extreme: fn(f64, f64) -> f64| {
        let finite =
            |values: &[f64]| values.iter().copied().filter(|x| x.is_finite()).reduce(extreme);
        let mut extremes: Vec<_> = images.iter().filter_map(|(_, values)| finite(values)).collect();
        extremes.sort_by(f64::total_cmp);
        let median = extremes.get(extremes.len() / 2).copied().unwrap_or(0.0);
        (median, extremes)
    };
    let ((low, lows), (high, highs)) = (median_of(f64::min), median_of(f64::max));
    let reach = if high > low { high - low } else { f64::INFINITY };
    let black = lows.into_iter().find(|&own| own >= low - reach).unwrap_or(low);
    let white = highs.into_iter().rfind(|&own| own <= high + reach).unwrap_or(high);

    let class = if layout.width <= 64 { "tiles small" } else { "tiles large" };
    let mut html = format!(r#"<ol class="{class}">"#);
    for (entry, (_, values)) in entries.iter().zip(images) {
        let (example, address) = (entry.example, layout.png(values, (black, white)));
        html += &format!(r#"<li><img alt="example {example}" src="{address}">"#);
        // A target as large as an image is not a label.
        let is_small =
            |label: &&Value| !matches!(label, Value::Numbers { shape, .. } if shape.len() > 1);
        let label = entry.sample.and_then(|sample| sample.label.as_ref()).filter(is_small);
        let label = label.map(|label| fact("label", &format!("<b>{}</b>", self::label(label))));
        html += &format!(r#"<p class="index">#{example}</p><dl>{}"#, label.unwrap_or_default());
        html.extend(entry.norm.map(|norm| fact("norm", &number(norm))));
        html += &(fact("loss", &number(entry.loss)) + "</dl></li>");
    }
    Some(html + "</ol>")
}

fn fact(name: &str, html: &str) -> String {
    format!("<dt>{name}</dt><dd>{html}</dd>")
}

fn table(entries: &[Entry<'_>]) -> String {
    let class =
        if entries.iter().any(|entry| entry.sample.is_some()) { "rows" } else { "rows bare" };
    let mut html = format!(r#"<ol class="{class}">"#);
    for entry in entries {
        html += &format!(r#"<li><p class="facts"><span class="index">#{}</span>"#, entry.example);
        let label = entry.sample.and_then(|sample| sample.label.as_ref()).map(label);
        let facts = [
            ("norm", entry.norm.map(number)),
            ("loss", Some(number(entry.loss))),
            ("label", label),
        ];
        for (name, value) in facts {
            html.extend(value.map(|value| format!(" <span>{name} <b>{value}</b></span>")));
        }
        html += "</p>";
        html.extend(entry.sample.map(|sample| content(&sample.content)));
        html += "</li>";
    }
    html + "</ol>"
}

fn content(content: &Content) -> String {
    match content {
        Content::Text { prompt, text } => {
            // The end of a prompt is what its completion follows.
            let prompt = prompt.as_deref().map(|prompt| {
                let start =
                    prompt.char_indices().nth_back(PROMPT_LETTERS - 1).map_or(0, |(at, _)| at);
                let mark = if start > 0 { "…" } else { "" };
                format!(r#"<span class="prompt">{mark}{}</span>"#, escape(&prompt[start..]))
            });
            let text = match text.trim() {
                "" => format!("<i>({})</i>", if text.is_empty() { "empty" } else { "only spaces" }),
                _ => excerpt(text, TEXT_LETTERS),
            };
            format!(
                r#"<p class="text" dir="auto">{}<span>{text}</span></p>"#,
                prompt.unwrap_or_default()
            )
        }
        Content::Parts(parts) => {
            let mut html = String::from(r#"<p class="parts">"#);
            for (name, part) in parts.iter().take(PARTS) {
                let (name, part) = (excerpt(name, NAME_LETTERS), value(part, NUMBERS));
                html += &format!("<span><small>{name}</small> {part}</span> ");
            }
            if parts.len() > PARTS {
                html += &format!("<small>and {} more</small>", parts.len() - PARTS);
            }
            html + "</p>"
        }
    }
}

/// A one-hot row is shown as its class.
fn label(label: &Value) -> String {
    if let Value::Numbers { values, .. } = label
        && values.len() > LABEL_NUMBERS
        && values.iter().filter(|&&value| value != 0.0).eq(&[1.0])
        && let Some(class) = values.iter().position(|&value| value == 1.0)
    {
        return format!("{class} (one-hot)");
    }
    value(label, LABEL_NUMBERS)
}

fn value(value: &Value, most: usize) -> String {
    match value {
        Value::Word(word) => format!("<bdi>{}</bdi>", excerpt(word, NAME_LETTERS)),
        Value::Numbers { values, .. } => {
            let shown: Vec<_> = values.iter().take(most).map(|&value| datum(value)).collect();
            shown.join(", ") + if values.len() > most { ", …" } else { "" }
        }
    }
}
