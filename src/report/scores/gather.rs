//! Brings together a table, its record and its data.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use image::DynamicImage;

use super::entry::{Names, Shown};
use super::page::{Page, Provenance};
use super::table::{Selection, Table};
use crate::attribution::Record;
use crate::attribution::listed::{Listed, SHOWN_AT_EACH_END, SHOWN_QUERIES, SHOWN_SUSPECTS};
use crate::data::{Samples, Schema, Source};
use crate::error::{Result, ensure, error};
use crate::extract::{NonFinite, Settings};
use crate::report::labels::{Classes, class_names};
use crate::report::picture::pictures;
use crate::report::provenance::{Origin, Role};

/// The most examples on a page, whatever was asked for.
const MAX_ENTRIES: usize = 1000;
/// There are hundreds of pictures on a page, and each is shown small.
const PICTURE_SIDE: u32 = 128;

#[derive(Clone, Copy)]
pub(in crate::report) struct Options<'a> {
    pub table: &'a Path,
    pub data: Option<&'a Source>,
    pub queries: Option<&'a Source>,
    pub same_rows: bool,
    pub top: Option<usize>,
    pub show: Option<&'a BTreeSet<usize>>,
}

pub(in crate::report) fn html(options: Options<'_>) -> Result<String> {
    let record = Record::beside(options.table)?;
    let table = read_table(options, record.as_ref())?;
    let provenance = match &record {
        None => Provenance::Unknown,
        Some(record) if record.describes(options.table)? => Provenance::Recorded,
        Some(_) if table.matches_record == Some(true) => Provenance::Edited,
        Some(_) => Provenance::Replaced,
    };
    let (settings, non_finite, listed) = match record {
        Some(record) if provenance != Provenance::Replaced => {
            (record.settings(), record.non_finite(), record.listed)
        }
        _ => (Settings::default(), NonFinite::default(), Listed::default()),
    };

    let reader = Reader { options, settings: &settings, listed: &listed };
    let ids = table.rows().map(|row| (row.index, row.id.as_deref())).collect();
    let examples = reader.read(options.data, Role::DATA, table.example_end, ids)?;
    // Queries are read as the training data is, but may lack its id and what it ignores.
    let training = options.data.cloned().unwrap_or_else(|| Source::new(""));
    let source = options.queries.map(|own| own.clone().like(&training, Schema::default()));
    let ids = table.queries.iter().map(|(&index, query)| (index, query.id.as_deref())).collect();
    let queries = reader.read(source.as_ref(), Role::QUERIES, table.query_end, ids)?;

    let chosen = options.show.into_iter().flatten();
    let page = Page {
        path: options.table,
        provenance,
        settings: &settings,
        non_finite: &non_finite,
        listed: &listed,
        table: &table,
        examples: &examples,
        queries: &queries,
        absent: chosen.filter(|query| !table.queries.contains_key(query)).count(),
    };
    Ok(page.html())
}

fn read_table(options: Options<'_>, record: Option<&Record>) -> Result<Table> {
    let Options { top, show, .. } = options;
    let nothing = Listed::default();
    let listed = record.map_or(&nothing, |record| &record.listed);
    let selection = Selection {
        queries: show,
        most_queries: show.map_or(SHOWN_QUERIES.max(listed.lists.len()), BTreeSet::len),
        at_each_end: top.unwrap_or(SHOWN_AT_EACH_END).min(MAX_ENTRIES / 2),
        ranked: top.unwrap_or(SHOWN_SUSPECTS),
    };
    let source = Source::new(options.table);
    let mut table = Table::read(&source, &selection, listed)?;

    let name = options.table.display();
    if table.query_count == 0 && (options.queries.is_some() || show.is_some()) {
        return Err(error!(
            InvalidArgument,
            "{name} has no queries: it ranks the training examples"
        )
        .help("leave out --query and --show"));
    }
    ensure!(
        table.query_count == 0 || !table.queries.is_empty(),
        InvalidArgument,
        "{name} has none of the queries in --show: its own are below {}",
        table.query_end
    );
    let mut entries = 0;
    table.queries.retain(|_, query| {
        entries += query.ends.iter().map(|top| top.rows.len()).sum::<usize>();
        entries <= MAX_ENTRIES
    });
    Ok(table)
}

struct Reader<'a> {
    options: Options<'a>,
    settings: &'a Settings,
    listed: &'a Listed,
}

impl<'a> Reader<'a> {
    /// The examples that `ids` has, each with its id in the table. They all come before `end`.
    fn read(
        &self,
        source: Option<&Source>,
        role: Role,
        end: usize,
        ids: BTreeMap<usize, Option<&str>>,
    ) -> Result<Shown<'a>> {
        let Self { options, settings, listed } = *self;
        let readings = if role == Role::DATA { &listed.examples } else { &listed.queries };
        let mut shown = Shown {
            readings,
            names: self.names(source),
            samples: BTreeMap::new(),
            pictures: BTreeMap::new(),
        };
        let Some(source) = source else { return Ok(shown) };
        let mut all_readings = listed.examples.values().chain(listed.queries.values());
        let has_texts = all_readings.any(|reading| !reading.tokens.is_empty());
        let result = options.table;
        let origin = Origin { result, settings, role, end, is_partial: true, has_texts };
        let indices = Vec::from_iter(ids.keys().copied());
        let Samples { chosen, has_class_names, .. } =
            origin.samples(source, options.same_rows, &indices)?;
        if has_class_names {
            shown.names.labels = Classes::new(Vec::new());
        }
        let samples: Vec<_> = chosen.into_iter().flatten().collect();
        let images = pictures(&Vec::from_iter(&samples)).unwrap_or_default();
        shown.pictures = indices.iter().copied().zip(images.into_iter().map(shrunk)).collect();
        shown.samples = indices.into_iter().zip(samples).collect();
        // A record's fingerprints say more than ids can.
        if settings.0.is_empty() && !options.same_rows {
            self.expect_same_ids(source, &shown, &ids)?;
        }
        Ok(shown)
    }

    fn names(&self, source: Option<&Source>) -> Names {
        let recorded = Some(self.listed.classes.clone()).filter(|names| !names.is_empty());
        let given = source.and_then(|source| source.classes.clone());
        let outputs = given.or(recorded).unwrap_or_else(|| class_names(self.settings));
        Names { labels: Classes::new(outputs.clone()), outputs }
    }

    fn expect_same_ids(
        &self,
        source: &Source,
        shown: &Shown<'_>,
        ids: &BTreeMap<usize, Option<&str>>,
    ) -> Result<()> {
        for (index, sample) in &shown.samples {
            let (Some(own), Some(listed)) = (sample.id.as_deref(), ids[index]) else { continue };
            // A spreadsheet drops the zeros of `007`.
            let number = |id: &str| id.trim().parse::<f64>().ok();
            if own.trim() == listed.trim() || number(own).is_some_and(|x| number(listed) == Some(x))
            {
                continue;
            }
            let (name, table) = (source.path.display(), self.options.table.display());
            return Err(error!(InvalidArgument, "{name} is not the data that {table} came from")
                .detail(format_args!(
                    "example {index} is `{own:.60}` here, and `{listed:.60}` there"
                ))
                .help(
                    "pass the data that was scored; or add --same-rows if only the ids changed",
                ));
        }
        Ok(())
    }
}

fn shrunk(image: DynamicImage) -> DynamicImage {
    if image.width().max(image.height()) <= PICTURE_SIDE {
        return image;
    }
    image.thumbnail(PICTURE_SIDE, PICTURE_SIDE)
}
