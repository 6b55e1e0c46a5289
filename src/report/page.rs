//! The page for a file of gradients: its sections and their words.

use std::collections::HashMap;

use super::gallery::{self, Entry};
use super::labels::{Classes, name};
use super::measures::Measures;
use super::statistics::Statistics;
use crate::data::{Body, Content, Sample};
use crate::error::Result;
use crate::extract::Gradients;
use crate::html::axis::Axis;
use crate::html::frame::{document, file_name, footer, header, section};
use crate::html::text::{
    breakable, count, escape, examples, excerpt, number, percent, short, significant,
};
use crate::html::{charts, frame};

const LAYER_BARS: usize = 10;
const LISTED_NON_FINITE: usize = 100;

pub(super) struct Page<'a> {
    pub file: &'a Gradients<'a>,
    pub measures: &'a Measures,
    pub statistics: &'a Statistics,
    /// The rows that are shown, and with the data, their examples.
    pub top: &'a [usize],
    pub samples: Option<&'a [Sample]>,
    pub classes: &'a Classes,
}

impl Page<'_> {
    pub fn html(&self) -> Result<String> {
        let mut sections = vec![self.header(), self.non_finite()?];
        if !self.top.is_empty() {
            sections.extend([self.figures(), self.distribution(), self.against_loss()]);
            sections.extend([self.gallery()?, self.clipping(), self.layers()]);
        }
        sections.push(footer(&self.file.settings, self.file.arrays.path()));
        let name = file_name(&self.file.arrays.path().to_string_lossy());
        Ok(document(&format!("{name}: per-example gradients"), &sections.join("\n")))
    }

    /// What the examples are ranked by.
    fn size_name(&self) -> &'static str {
        match (&self.measures.norms, self.measures.are_estimates) {
            (None, _) => "loss",
            (Some(_), true) => "estimated norm",
            (Some(_), false) => "gradient norm",
        }
    }

    fn header(&self) -> String {
        let setting = |key| self.file.settings.get(key);
        let facts = [
            setting("model").map(|model| format!("model <b>{}</b>", file_name(model))),
            setting("data").map(|data| format!("data <b>{}</b>", file_name(data))),
            setting("loss").map(|loss| format!("loss <b>{}</b>", excerpt(loss, 40))),
            setting("shard").map(|shard| format!("shard <b>{}</b>", excerpt(shard, 40))),
        ];
        header("Per-example gradients", facts.into_iter().flatten())
    }

    fn figures(&self) -> String {
        let sizes = &self.statistics.sizes;
        let name = self.size_name();
        let [median, largest] = [0.5, 1.0].map(|at| sizes.quantile(at));
        let rows = self.file.rows;
        let mut figures = vec![
            (count(rows), if rows == 1 { "example" } else { "examples" }.to_owned()),
            (number(median), format!("median {name}")),
            (number(largest), format!("largest {name}")),
        ];
        let few = (sizes.values().len() / 100).max(1);
        if let Some(share) = self.measures.norms.as_ref().and(self.statistics.concentration(few)) {
            let few = if few == 1 { "one" } else { "1%" };
            figures.push((percent(share), format!("of squared norm in the top {few}")));
        }
        frame::figures(&figures)
    }

    fn non_finite(&self) -> Result<String> {
        let rows = (0..self.file.rows).filter(|&row| !self.measures.is_finite[row]);
        let total = rows.clone().count();
        if total == 0 {
            return Ok(String::new());
        }
        let mut listed = Vec::new();
        for row in rows.take(LISTED_NON_FINITE) {
            let id = self.file.id(row)?.map(|id| format!(" ({})", name(&id)));
            listed.push(format!(
                "#{}{}",
                self.measures.first_example + row,
                id.unwrap_or_default()
            ));
        }
        if total > listed.len() {
            listed.push(format!("and {} more", count(total - listed.len())));
        }
        let title = format!("{} with a loss or a gradient that is not finite", examples(total));
        let note =
            "They are left out of every chart and figure. Look for NaN or infinite features.";
        Ok(section("wide warning", &title, note, &format!("<p>{}</p>", listed.join(", "))))
    }

    fn distribution(&self) -> String {
        let sizes = &self.statistics.sizes;
        let name = self.size_name();
        let axis = Axis::of(sizes);
        let [low, high] = [0.05, 0.95].map(|at| number(sizes.quantile(at)));
        let mut note = match sizes.values().len() {
            ..20 => String::new(),
            _ => format!("Nine in ten lie between {low} and {high}."),
        };
        if self.measures.are_estimates {
            note +=
                " These are the norms of projections; <code>--what norms</code> gives exact ones.";
        }
        note += &charts::off_scale(sizes, axis);
        let marked = self.top.last().map_or(f64::INFINITY, |&row| self.measures.sizes()[row]);
        let title = if self.measures.norms.is_some() {
            "Distribution of norms"
        } else {
            "Distribution of losses"
        };
        section("", title, &note, &charts::histogram(sizes, (axis, name), marked))
    }

    fn against_loss(&self) -> String {
        const TITLE: &str = "Norm against loss";
        let Measures { losses, norms, first_example, .. } = self.measures;
        let statistics = self.statistics;
        let Some(norms) = norms else { return missing(TITLE, "norms") };
        let point = |&row: &usize| (losses[row], norms[row]);
        let marked = self.top.iter().rev().map(|row| {
            let example = first_example + row;
            let (loss, norm) = point(row);
            ((loss, norm), format!("#{example}: norm {}, loss {}", number(norm), number(loss)))
        });
        let across = (Axis::of(&statistics.losses), "loss");
        let up = (Axis::of(&statistics.sizes), self.size_name());
        let chart = charts::scatter(statistics.ranked.iter().map(point), marked, across, up);

        let correlation = statistics.rank_correlation(self.measures);
        let correlation =
            correlation.map(|value| format!("Their rank correlation is {value:.3}. "));
        let note = correlation.unwrap_or_default().replace('-', "−")
            + r#"<span class="key"></span>marks the examples below."#;
        section("", TITLE, &note, &chart)
    }

    fn gallery(&self) -> Result<String> {
        let Measures { losses, norms, tokens, first_example, .. } = self.measures;
        let mut entries = Vec::new();
        for (rank, &row) in self.top.iter().enumerate() {
            let sample = self.samples.and_then(|samples| samples.get(rank));
            entries.push(Entry {
                example: first_example + row,
                id: sample.and_then(|sample| sample.id.clone()).or(self.file.id(row)?),
                norm: norms.as_ref().map(|norms| norms[row]),
                loss: losses[row],
                tokens: tokens.as_ref().map(|tokens| tokens[row]),
                sample,
            });
        }
        // A classifier counts one for each text, which says nothing.
        if entries.iter().all(|entry| entry.tokens == Some(1.0)) {
            entries.iter_mut().for_each(|entry| entry.tokens = None);
        }
        let (title, mut note) = match norms {
            Some(_) => ("Largest gradients", "These pull hardest on the model.".to_owned()),
            None => ("Largest losses", "The model fits these worst.".to_owned()),
        };
        let first = self.samples.and_then(<[_]>::first).map(|sample| &sample.content);
        note += match first {
            Some(Content::Text(Body::Chat(_) | Body::Completion { .. })) => {
                r#" The loss counts what is <span class="counted">shaded</span>, up to any cut in length."#
            }
            Some(Content::Text(_)) => " Such texts are often long, unusual or mislabelled.",
            _ => " After training, such examples are often mislabelled, damaged or rare.",
        };
        note += " Examples are numbered from 0.";
        if self.samples.is_none() {
            note += " <code>pergrad report --data DATA</code> shows the examples themselves.";
        }
        Ok(section("wide", title, &note, &gallery::gallery(&entries, self.classes)))
    }

    fn clipping(&self) -> String {
        const TITLE: &str = "Share clipped at each bound";
        if self.measures.norms.is_none() {
            return missing(TITLE, "norms");
        }
        let norms = &self.statistics.sizes;
        let used = self.file.settings.get("clip").and_then(|bound| bound.parse().ok());
        let note = match used {
            Some(bound) => format!(
                "The bound that was used, {}, clips {} of the examples.",
                short(bound),
                percent(norms.share_above(bound))
            ),
            None => "An example is clipped if its norm is above the bound.".to_owned(),
        };
        let mut bounds =
            [0.1, 0.25, 0.5, 0.75, 0.9, 0.99].map(|at| significant(norms.quantile(at), 2)).to_vec();
        bounds.dedup();
        let row = |name: &str, cell: &dyn Fn(f64) -> String| {
            let cells: String =
                bounds.iter().map(|&bound| format!("<td>{}</td>", cell(bound))).collect();
            format!("<tr><th>{name}</th>{cells}</tr>")
        };
        let rows =
            row("bound", &short) + &row("clipped", &|bound| percent(norms.share_above(bound)));
        let chart = charts::clipping(norms, Axis::of(norms), used);
        section(
            "",
            TITLE,
            &note,
            &format!(r#"{chart}<div class="scroll"><table class="bounds">{rows}</table></div>"#),
        )
    }

    fn layers(&self) -> String {
        const TITLE: &str = "Each layer’s share";
        let shares = &self.measures.shares;
        if shares.is_empty() {
            return missing(TITLE, "param-norms");
        }
        let mut layers = by_layer(shares);
        let mut note = "Of the squared norm, summed over the examples.".to_owned();
        let mut rest = None;
        if layers.len() > LAYER_BARS + 1 {
            layers.sort_by(|a, b| b.1.total_cmp(&a.1));
            note += " The largest come first.";
            let others = layers.split_off(LAYER_BARS);
            let name = format!("<i>{} other layers</i>", count(others.len()));
            rest = Some((name, others.iter().map(|(_, share)| share).sum()));
        }
        let layers = layers.iter().map(|(name, share)| (breakable(&escape(name)), *share));
        let parameters = shares.iter().map(|(name, share)| (escape(name), *share));
        let layers = bars(layers.chain(rest).collect());
        let parameters = bars(parameters.collect());
        let open = if shares.len() < LAYER_BARS { " open" } else { "" };
        let details =
            format!("<details{open}><summary>Each parameter</summary>{parameters}</details>");
        section("", TITLE, &note, &(layers + &details))
    }
}

fn missing(title: &str, output: &str) -> String {
    let note = format!("<code>pergrad extract --what {output}</code> adds what this needs.");
    section("absent", title, &note, "")
}

/// Joins `conv.weight` and `conv.bias` as `conv`.
fn by_layer(shares: &[(String, f64)]) -> Vec<(&str, f64)> {
    let mut layers = Vec::new();
    let mut positions = HashMap::new();
    for (name, share) in shares {
        let is_part = |part: &str| part.starts_with("weight") || part.starts_with("bias");
        let layer = name.rsplit_once(['.', '/']).filter(|(_, part)| is_part(part));
        let layer = layer.map_or(name.as_str(), |(layer, _)| layer);
        let position = *positions.entry(layer).or_insert_with(|| {
            layers.push((layer, 0.0));
            layers.len() - 1
        });
        layers[position].1 += share;
    }
    layers
}

/// Each name is HTML.
fn bars(shares: Vec<(String, f64)>) -> String {
    let longest = shares.iter().map(|(_, share)| *share).fold(f64::MIN_POSITIVE, f64::max);
    let bar = |(name, share): (String, f64)| {
        let width = 100.0 * share / longest;
        let share = percent(share);
        format!(
            r#"<tr><th><span>{name}</span></th><td><div style="width:{width:.1}%"></div></td><td>{share}</td></tr>"#
        )
    };
    format!(r#"<table class="bars">{}</table>"#, shares.into_iter().map(bar).collect::<String>())
}
