//! The page's sections, and what it says it leaves out.

use std::path::Path;

use super::entry::{Entry, Shown};
use super::layouts::Layout;
use super::legend;
use super::table::{Row, Table};
use crate::attribution::listed::Listed;
use crate::extract::{NonFinite, Settings};
use crate::html::axis::Axis;
use crate::html::charts;
use crate::html::frame::{document, file_name, footer, header, section};
use crate::html::sorted::Sorted;
use crate::html::text::{count, examples, excerpt, number};

/// What the record beside a table says of it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Provenance {
    Recorded,
    /// It has changed, but kept its scores.
    Edited,
    /// The record is that of other scores.
    Replaced,
    Unknown,
}

pub(super) struct Page<'a> {
    pub path: &'a Path,
    pub provenance: Provenance,
    /// These three are empty unless the record goes with the table.
    pub settings: &'a Settings,
    pub non_finite: &'a NonFinite,
    pub listed: &'a Listed,
    pub table: &'a Table,
    pub examples: &'a Shown<'a>,
    pub queries: &'a Shown<'a>,
    /// How many of the queries that were asked for are not shown.
    pub absent: usize,
}

/// A query, its helpful examples and its harmful ones.
type Answer<'a> = (Entry<'a>, [Vec<Entry<'a>>; 2]);

impl Page<'_> {
    pub fn html(&self) -> String {
        let has_queries = self.table.query_count > 0;
        let (title, subtitle) = legend::titles(self.settings, has_queries);
        let mut sections = vec![header(title, self.facts())];
        sections.extend(if has_queries { self.answers() } else { self.ranking(subtitle) });
        sections.push(footer(self.settings, self.path));
        let title = format!("{}: {}", self.name(), title.to_lowercase());
        document(&title, &sections.join("\n"))
    }

    fn name(&self) -> String {
        file_name(&self.path.to_string_lossy())
    }

    fn facts(&self) -> Vec<String> {
        let mut facts = Vec::new();
        if let Some(model) = self.settings.get("model") {
            facts.push(format!("model <b>{}</b>", file_name(model)));
        }
        for (name, key, size) in [("data", "data", "examples"), ("queries", "query", "queries")] {
            let Some(path) = self.settings.get(key) else { continue };
            let size = self.settings.json(size).map(|size| format!(" ({})", count(size)));
            facts.push(format!("{name} <b>{}</b>{}", file_name(path), size.unwrap_or_default()));
        }
        for key in ["method", "damping", "loss", "shard"] {
            if let Some(value) = self.settings.get(key) {
                facts.push(format!("{key} <b>{}</b>", excerpt(value, 40)));
            }
        }
        if facts.is_empty() {
            facts.push(format!("scores <b>{}</b>", self.name()));
        }
        facts
    }

    fn entry<'a>(&'a self, query: Option<usize>, row: &'a Row) -> Entry<'a> {
        let mut entry = self.examples.entry(row.index, row.id.as_deref());
        entry.score = Some(row.score);
        entry.shares = self.listed.row(query, row.index).and_then(|row| row.shares.as_ref());
        entry
    }

    fn answers(&self) -> Vec<String> {
        let mut answers: Vec<Answer<'_>> = Vec::new();
        for (&index, query) in &self.table.queries {
            let entry = |row| self.entry(Some(index), row);
            let ends = query.ends.each_ref().map(|top| top.rows.iter().map(entry).collect());
            answers.push((self.queries.entry(index, query.id.as_deref()), ends));
        }
        let entries: Vec<_> = answers.iter().flat_map(|(_, ends)| ends.iter().flatten()).collect();
        let layout = Layout::of(entries[0]);

        let mut meaning = vec![legend::SIGN.to_owned()];
        meaning.extend(legend::method(self.settings));
        meaning.extend(self.listed.roughness.map(legend::roughness));
        if entries.iter().any(|entry| entry.is_wrong().is_some()) {
            let words =
                if layout == Layout::Tiles { legend::VERDICTS } else { legend::PREDICTIONS };
            meaning.push(words.to_owned());
        }
        let shares = entries.iter().find_map(|entry| entry.shares.filter(|_| entry.is_text()));
        match shares.map(|shares| shares.rest) {
            Some(Some(_)) => meaning.push(legend::SHARES_OF_POSITIONS.to_owned()),
            Some(None) => meaning.push(legend::SHARES_OF_LOSSES.to_owned()),
            None => {}
        }
        let has_losses =
            answers.iter().any(|(query, _)| query.is_text() && query.has_token_losses());
        if has_losses {
            meaning.push(legend::token_losses("A query’s"));
        }

        let mut extent = vec![self.extent_of_answers()];
        if shares.is_some() || has_losses {
            extent.push(legend::TOKENS.to_owned());
        }
        extent.extend(self.missing_details(&answers, &entries));
        extent.extend(self.caveats());
        let mut sections = vec![
            section("prose", "How to read this", "", &paragraphs(&meaning)),
            section("prose", "What is shown", "", &paragraphs(&extent)),
        ];
        sections.extend(answers.iter().map(|(query, ends)| layout.query(query, ends)));
        sections
    }

    fn extent_of_answers(&self) -> String {
        let Table { queries, query_count, .. } = self.table;
        let ends = queries.values().flat_map(|query| &query.ends);
        let shown = ends.clone().map(|top| top.rows.len()).max().unwrap_or(0);
        let listed = ends.map(|top| top.count).max().unwrap_or(0);
        let mut words = match (queries.len(), *query_count) {
            (1, 1) => "The table’s one query".to_owned(),
            (some, all) if some == all => format!("All {} of the table’s queries", count(all)),
            (some, all) => format!("{} of the table’s {} queries", count(some), count(all)),
        };
        words += &format!(", with up to {} at each end", examples(shown));
        if listed > shown {
            words += &format!(", of the {} that it lists", count(listed));
        }
        words += ". Queries and examples are numbered from 0.";
        if self.absent > 0 {
            let absent = count(self.absent);
            words += &format!(" Of those asked for, {absent} had no rows, or no room on one page.");
        } else if queries.len() < *query_count {
            words += " <code>--show 3,40-49</code> chooses other queries.";
        }
        let scored: usize = self.settings.json("queries").unwrap_or(0);
        let is_whole =
            self.provenance == Provenance::Recorded && self.settings.get("shard").is_none();
        if is_whole && scored > *query_count {
            let others = count(scored - query_count);
            words += &format!(
                " Another {others} had no score, as their gradient is zero or not finite."
            );
        }
        words
    }

    /// Says why some examples have no predictions or no shares.
    fn missing_details(&self, answers: &[Answer<'_>], entries: &[&Entry<'_>]) -> Option<String> {
        if self.settings.0.is_empty() {
            return None;
        }
        let split = entries.iter().filter(|entry| entry.shares.is_some()).count();
        if entries[0].is_text() && split == 0 {
            return Some(legend::NO_SHARES.to_owned());
        }
        let is_recorded = |(query, ends): &Answer<'_>| {
            ends.iter()
                .flatten()
                .all(|entry| self.listed.row(Some(query.index), entry.index).is_some())
        };
        let lack = if entries[0].is_text() && split < entries.len() {
            format!(
                "{} of these {} scores are split into tokens’ shares",
                count(split),
                count(entries.len())
            )
        } else if !answers.iter().all(is_recorded) {
            "Only the first rows of the first queries have predictions".to_owned()
        } else {
            return None;
        };
        Some(format!(
            "{lack}, to keep scoring fast. <code>pergrad score --explain N</code> does that for the \
             first N queries, and up to 10 examples at each end."
        ))
    }

    fn ranking(&self, title: &str) -> Vec<String> {
        let top = &self.table.ranking;
        let entries: Vec<_> = top.rows.iter().map(|row| self.entry(None, row)).collect();
        let mut meaning = vec![legend::ranking(self.settings).to_owned()];
        meaning
            .extend(self.meaning_of_suspects(&entries).or_else(|| legend::method(self.settings)));
        if entries.iter().any(|entry| entry.is_text() && entry.has_token_losses()) {
            meaning.push(format!("{} {}", legend::token_losses("A text’s"), legend::TOKENS));
        }
        let mut extent = match entries.len() < top.count {
            true => format!(
                "The highest {} of {} are shown.",
                count(entries.len()),
                examples(top.count)
            ),
            false => format!("All of the table’s {} are shown.", examples(top.count)),
        };
        extent += " Examples are numbered from 0.";
        let recorded = entries.iter().filter(|entry| entry.loss().is_some()).count();
        if (1..entries.len()).contains(&recorded) {
            extent += &format!(
                " Only the first {} have the model’s outputs; <code>pergrad score --explain N</code> \
                 records them for N.",
                count(recorded)
            );
        }
        meaning.push(extent);
        meaning.extend(self.caveats());

        let overview = format!(
            r#"<div class="beside"><div>{}</div>{}</div>"#,
            paragraphs(&meaning),
            self.distribution()
        );

        let verdicts: Vec<_> = entries.iter().filter_map(Entry::is_wrong).collect();
        let wrong = verdicts.iter().filter(|&&is_wrong| is_wrong).count();
        let disagreement = match verdicts.len() {
            0 => String::new(),
            all => format!(
                r#"For {} of {}, the model predicts <span class="wrong">another class</span> than the label. Percentages are its probabilities."#,
                count(wrong),
                count(all)
            ),
        };
        vec![
            section("wide prose", "How to read this", "", &overview),
            section("wide", title, &disagreement, &Layout::of(&entries[0]).ranking(&entries)),
        ]
    }

    /// `None` for any other ranking.
    fn meaning_of_suspects(&self, entries: &[Entry<'_>]) -> Option<String> {
        if self.settings.get("scores") != Some("suspects") {
            return None;
        }
        let mut sentences = if entries.iter().any(Entry::has_token_losses) {
            vec![legend::SUSPECT_TEXTS]
        } else if entries.iter().any(|entry| entry.is_wrong().is_some()) {
            vec![legend::SUSPECT_LABELS, legend::NEIGHBOURS]
        } else {
            vec![legend::SUSPECTS, legend::NEIGHBOURS]
        };
        if self.table.scores.contains(&-1.0) {
            sentences.push(legend::NOTHING_COUNTED);
        }
        Some(sentences.join(" "))
    }

    fn distribution(&self) -> String {
        let scores = Sorted::new(self.table.scores.clone());
        let axis = Axis::of(&scores);
        let marked = self.table.ranking.rows.last().map_or(f64::INFINITY, |row| row.score);
        format!(
            r#"<figure>{}<p class="note"><span class="key"></span>marks the examples below. The median is {}.{}</p></figure>"#,
            charts::histogram(&scores, (axis, "score"), marked),
            number(scores.quantile(0.5)),
            charts::off_scale(&scores, axis)
        )
    }

    /// What either kind of page may lack, and why.
    fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::new();
        let name = self.name();
        let unknown = "so the model, the method and the predictions are unknown, and the data could \
                       be checked only by its length and its ids.";
        match self.provenance {
            Provenance::Recorded => {}
            Provenance::Edited => caveats.push(format!(
                "{name} was changed after scoring, so some of its rows may have been taken out."
            )),
            Provenance::Replaced => {
                caveats.push(format!(
                    "The record beside {name} is not that of these scores, {unknown}"
                ));
            }
            Provenance::Unknown => {
                caveats.push(format!("{name} has no record beside it, {unknown}"))
            }
        }
        if let Some(shard) = self.settings.get("shard") {
            let shard = excerpt(shard, 40);
            caveats.push(format!(
                "This is the shard {shard} alone: <code>pergrad merge</code> gives the whole."
            ));
        }
        if self.non_finite.count > 0 {
            caveats.push(format!(
                "{} had no score, as the loss or the gradient is not finite: {}.",
                examples(self.non_finite.count),
                self.non_finite
            ));
        }
        let lacks_queries = self.table.query_count > 0 && self.queries.samples.is_empty();
        let flags = match (self.examples.samples.is_empty(), lacks_queries) {
            (true, true) => "--data TRAIN --query DATA",
            (true, false) => "--data TRAIN",
            (false, true) => "--query DATA",
            (false, false) => return caveats,
        };
        caveats.push(format!("<code>pergrad report {flags}</code> shows the examples themselves."));
        caveats
    }
}

fn paragraphs(each: &[String]) -> String {
    each.iter().map(|html| format!("<p>{html}</p>")).collect()
}
