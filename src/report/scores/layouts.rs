//! A query with its examples, and a ranking, as tiles of images, lists of texts or tables of rows.

use super::entry::Entry;
use crate::data::alike;
use crate::html::text::{count, number};
use crate::report::gallery::{PARTS, fact, value};
use crate::report::labels::name;

/// So many texts at each end are seen at once, and the others are folded away.
const UNFOLDED_TEXTS: usize = 5;

/// The class and the title of each end, and what stands in it if it is empty.
const ENDS: [(&str, &str, &str); 2] = [
    ("helpful", "Most helpful", "No example with a positive score is listed."),
    ("harmful", "Most harmful", "No example with a negative score is listed."),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    Tiles,
    Texts,
    Table,
}

impl Layout {
    pub fn of(example: &Entry<'_>) -> Self {
        match example.picture {
            Some(_) => Self::Tiles,
            None if example.is_text() => Self::Texts,
            None => Self::Table,
        }
    }

    pub fn query(self, query: &Entry<'_>, ends: &[Vec<Entry<'_>>; 2]) -> String {
        let scores = ends.iter().flatten().filter_map(|entry| entry.score);
        let bars = Bars(scores.map(f64::abs).fold(f64::MIN_POSITIVE, f64::max));
        let title = format!("<h2>Query {} {}</h2>", query.index, query.id());
        if self == Self::Table && query.picture.is_none() && !query.is_text() {
            let table = query_table(Some(query), ends, bars);
            return format!(r#"<section class="wide">{title}{table}</section>"#);
        }
        let (class, lists) = match self {
            Self::Tiles => ("pictured", both_ends(ends, |entries| tiles(entries, bars))),
            Self::Texts => ("written", both_ends(ends, |entries| texts(entries, bars))),
            Self::Table => ("", query_table(None, ends, bars)),
        };
        let own = format!("{title}{}{}{}", query.image(), facts(query), query.body());
        format!(r#"<section class="wide {class}"><div class="query">{own}</div>{lists}</section>"#)
    }

    pub fn ranking(self, entries: &[Entry<'_>]) -> String {
        match self {
            Self::Tiles => {
                let items: String = entries.iter().map(ranked_tile).collect();
                format!(r#"<ol class="tiles large ranked">{items}</ol>"#)
            }
            Self::Texts => {
                let items: String = entries.iter().map(ranked_text).collect();
                format!(r#"<ol class="texts ranked">{items}</ol>"#)
            }
            Self::Table => {
                let columns = Columns::of(entries.iter());
                let row = |entry| columns.row("", entry, &plain_score(entry));
                columns.table(&entries.iter().map(row).collect::<String>())
            }
        }
    }
}

/// With the size of a query's largest score.
#[derive(Clone, Copy)]
struct Bars(f64);

impl Bars {
    fn of(self, entry: &Entry<'_>) -> String {
        let width = 100.0 * entry.score.unwrap_or(0.0).abs() / self.0;
        format!(r#"<span class="gauge"><i style="width:{width:.0}%"></i></span>"#)
    }
}

fn both_ends(ends: &[Vec<Entry<'_>>; 2], list: impl Fn(&[Entry<'_>]) -> String) -> String {
    let mut html = String::new();
    for (entries, (class, title, absence)) in ends.iter().zip(ENDS) {
        let list = if entries.is_empty() { format!("<i>{absence}</i>") } else { list(entries) };
        html += &format!(r#"<div class="{class}"><h3>{title}</h3>{list}</div>"#);
    }
    html
}

fn facts(entry: &Entry<'_>) -> String {
    format!(r#"<p class="facts">{}</p>"#, each_fact(entry))
}

fn each_fact(entry: &Entry<'_>) -> String {
    entry.facts().into_iter().map(|(name, html)| format!("<span>{name} {html}</span> ")).collect()
}

fn plain_score(entry: &Entry<'_>) -> String {
    format!("<b>{}</b>", entry.score.map(number).unwrap_or_default())
}

fn tiles(entries: &[Entry<'_>], bars: Bars) -> String {
    let mut html = String::new();
    for entry in entries {
        let score = entry.signed_score();
        html += &format!(r#"<li>{}{}<p class="score">{score}</p>"#, entry.image(), bars.of(entry));
        if let Some(label) = entry.label() {
            // A bare number would read as the score's last digit.
            let title = if entry.has_class_names() { "" } else { "<small>label</small> " };
            html += &format!("<p>{title}<b>{label}</b></p>");
        }
        if let Some(verdict) = entry.verdict() {
            html += &format!(r#"<p class="verdict">{verdict}</p>"#);
        }
        html += &format!(r#"<p class="verdict">#{}</p>{}</li>"#, entry.index, entry.id());
    }
    format!(r#"<ol class="tiles">{html}</ol>"#)
}

fn texts(entries: &[Entry<'_>], bars: Bars) -> String {
    let list = |entries: &[Entry<'_>]| {
        let mut html = String::new();
        for entry in entries {
            html += &format!(
                r#"<li><p class="facts"><span class="score">{}</span> {} <span>#{} {}</span></p>{}{}</li>"#,
                entry.signed_score(),
                bars.of(entry),
                entry.index,
                entry.id(),
                facts(entry),
                entry.body()
            );
        }
        format!(r#"<ol class="texts">{html}</ol>"#)
    };
    if entries.len() <= UNFOLDED_TEXTS + 1 {
        return list(entries);
    }
    let (first, others) = entries.split_at(UNFOLDED_TEXTS);
    let more = count(others.len());
    format!("{}<details><summary>{more} more</summary>{}</details>", list(first), list(others))
}

fn ranked_tile(entry: &Entry<'_>) -> String {
    let facts: String = entry.facts().iter().map(|(name, html)| fact(name, html)).collect();
    format!(
        r#"<li>{}<p class="index">#{}</p><dl>{}{facts}</dl>{}</li>"#,
        entry.image(),
        entry.index,
        fact("score", &plain_score(entry)),
        entry.id()
    )
}

fn ranked_text(entry: &Entry<'_>) -> String {
    format!(
        r#"<li><p class="facts"><span><span class="index">#{}</span> {}</span> <span>score {}</span> {}</p>{}</li>"#,
        entry.index,
        entry.id(),
        plain_score(entry),
        each_fact(entry),
        entry.body()
    )
}

/// A query's own row comes first, so that its features stand above those of its examples.
fn query_table(query: Option<&Entry<'_>>, ends: &[Vec<Entry<'_>>; 2], bars: Bars) -> String {
    let columns = Columns::of(ends.iter().flatten().chain(query));
    let query = query.filter(|query| !query.parts().is_empty() || !query.facts().is_empty());
    let mut rows = query.map(|query| columns.row("asked", query, "")).unwrap_or_default();
    for (entries, (class, title, absence)) in ends.iter().zip(ENDS) {
        let absence = if entries.is_empty() { absence } else { "" };
        let width = columns.titles.len();
        rows += &format!(
            r#"<tr class="{class}"><th colspan="{width}"><h3>{title} <i>{absence}</i></h3></th></tr>"#
        );
        for entry in entries {
            let score = format!(
                r#"<span class="score">{}</span> {}"#,
                entry.signed_score(),
                bars.of(entry)
            );
            rows += &columns.row(class, entry, &score);
        }
    }
    columns.table(&rows)
}

/// Those that any of a table's rows has a cell for.
struct Columns<'a> {
    /// As HTML.
    titles: Vec<String>,
    has_ids: bool,
    facts: Vec<&'static str>,
    features: Vec<&'a str>,
    hidden_features: usize,
}

impl<'a> Columns<'a> {
    fn of<'e: 'a>(entries: impl Iterator<Item = &'a Entry<'e>> + Clone) -> Self {
        let has_ids = entries.clone().any(|entry| entry.id.is_some());
        let known: Vec<_> = entries.clone().flat_map(Entry::facts).map(|(name, _)| name).collect();
        let mut facts = vec!["label", "predicted", "loss"];
        facts.retain(|name| known.contains(name));
        let parts = entries.map(Entry::parts).find(|parts| !parts.is_empty()).unwrap_or_default();
        let features: Vec<_> = parts.iter().take(PARTS).map(|(name, _)| name.as_str()).collect();
        let hidden_features = parts.len() - features.len();

        let mut titles = vec!["example".to_owned(), "score".to_owned()];
        titles.extend(has_ids.then(|| "id".to_owned()));
        titles.extend(facts.iter().map(|&name| name.to_owned()));
        titles.extend(features.iter().map(|own| name(own)));
        Self { titles, has_ids, facts, features, hidden_features }
    }

    fn row(&self, class: &str, entry: &Entry<'_>, score: &str) -> String {
        let index = entry.score.map_or("the query".to_owned(), |_| format!("#{}", entry.index));
        let mut cells = vec![index, score.to_owned()];
        cells.extend(self.has_ids.then(|| entry.id()));
        let facts = entry.facts();
        for wanted in &self.facts {
            let own = facts.iter().find(|(name, _)| name == wanted);
            cells.push(own.map(|(_, html)| html.clone()).unwrap_or_default());
        }
        let parts = entry.parts();
        for (position, &wanted) in self.features.iter().enumerate() {
            // Queries are matched by name, and arrays by position.
            let named = parts.iter().find(|(name, _)| alike(name, wanted));
            cells
                .push(named.or(parts.get(position)).map(|(_, own)| value(own)).unwrap_or_default());
        }
        let cells: String = cells.iter().map(|cell| format!("<td>{cell}</td>")).collect();
        format!(r#"<tr class="{class}">{cells}</tr>"#)
    }

    fn table(&self, rows: &str) -> String {
        let titles: String = self.titles.iter().map(|title| format!("<th>{title}</th>")).collect();
        let mut html = format!(
            r#"<div class="scroll"><table class="examples"><thead><tr>{titles}</tr></thead>{rows}</table></div>"#
        );
        if self.hidden_features > 0 {
            html += &format!(
                "<small>{} more columns are left out.</small>",
                count(self.hidden_features)
            );
        }
        html
    }
}
