//! A file of gradients or a table of scores as one HTML page, which needs no network and runs no script.
//!
//! ```no_run
//! use pergrad::{data::Source, report::Report};
//!
//! Report::new("gradients.safetensors").data(Source::new("train.npz")).save("gradients.html")?;
//! Report::new("influences.csv")
//!     .data(Source::new("train.npz"))
//!     .query(Source::new("test.npz"))
//!     .save("influences.html")?;
//! # Ok::<(), pergrad::Error>(())
//! ```

mod bodies;
mod gallery;
mod labels;
mod measures;
mod page;
mod picture;
mod provenance;
mod scores;
mod statistics;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use self::labels::{Classes, class_names};
use self::measures::Measures;
use self::page::Page;
use self::provenance::{Origin, Role};
use self::statistics::Statistics;
use crate::attribution::record_path;
use crate::data::Source;
use crate::error::{Result, ensure};
use crate::extract::{Gradients, OutputKind, Pending};

const DEFAULT_TOP: usize = 24;
const MAX_TOP: usize = 1000;

/// For gradients: the distribution of norms, norm against loss, the share of examples that each bound
/// would clip, each layer's share, and the examples with the largest gradients.
///
/// For scores: each query beside its most helpful and most harmful examples, or else the top examples,
/// with their labels, the model's predictions, and for texts each token's share or loss.
#[derive(Clone, Debug)]
#[must_use]
pub struct Report {
    result: PathBuf,
    data: Option<Source>,
    query: Option<Source>,
    same_rows: bool,
    top: Option<usize>,
    show: Option<BTreeSet<usize>>,
}

impl Report {
    /// A report on a file from [`Job::extract`](crate::extract::Job::extract), with any outputs, or on
    /// a table from [`Job::score`](crate::extract::Job::score).
    pub fn new(result: impl Into<PathBuf>) -> Self {
        let result = result.into();
        Self { result, data: None, query: None, same_rows: false, top: None, show: None }
    }

    /// Shows the top examples themselves, from the data that the result came from.
    pub fn data(self, data: Source) -> Self {
        Self { data: Some(data), ..self }
    }

    /// Shows the queries themselves, from the data that was scored as such.
    pub fn query(self, queries: Source) -> Self {
        Self { query: Some(queries), ..self }
    }

    /// Whether the data may be other files than those that the result came from, which hold the same
    /// examples in the same order. By default it may not.
    pub fn same_rows(self, same_rows: bool) -> Self {
        Self { same_rows, ..self }
    }

    /// How many examples to show, from 1 to 1000. The default is 24, or 10 at each end for a query.
    pub fn top(self, examples: usize) -> Self {
        Self { top: Some(examples), ..self }
    }

    /// Chooses up to 1000 queries by their indices. The default is the first 24.
    pub fn show(self, queries: impl IntoIterator<Item = usize>) -> Self {
        Self { show: Some(queries.into_iter().take(MAX_TOP + 1).collect()), ..self }
    }

    /// Refuses settings that no file could make right. Making the page does this first.
    pub fn validate(&self) -> Result<()> {
        let top = self.top.unwrap_or(DEFAULT_TOP);
        ensure!(
            (1..=MAX_TOP).contains(&top),
            InvalidArgument,
            "--top must be from 1 to {MAX_TOP}, got {top}"
        );
        ensure!(
            self.show.as_ref().is_none_or(|queries| (1..=MAX_TOP).contains(&queries.len())),
            InvalidArgument,
            "--show must name 1 to {MAX_TOP} queries"
        );
        self.data.iter().chain(&self.query).try_for_each(Source::check)
    }

    /// The whole page.
    pub fn html(&self) -> Result<String> {
        self.validate()?;
        Gradients::expect_finished(&self.result)?;
        if let Some(file) = Gradients::open_if_one(&self.result)? {
            return self.of_gradients(&file);
        }
        let options = scores::Options {
            table: &self.result,
            data: self.data.as_ref(),
            queries: self.query.as_ref(),
            same_rows: self.same_rows,
            top: self.top,
            show: self.show.as_ref(),
        };
        scores::html(options)
    }

    fn of_gradients(&self, file: &Gradients<'_>) -> Result<String> {
        ensure!(
            self.query.is_none() && self.show.is_none(),
            InvalidArgument,
            "{} holds gradients: --query and --show are for a table from `pergrad score`",
            self.result.display()
        );
        let measures = Measures::read(file)?;
        let statistics = Statistics::new(&measures);
        let rows = statistics.largest(self.top.unwrap_or(DEFAULT_TOP));
        let examples: Vec<_> = rows.iter().map(|row| measures.first_example + row).collect();
        let given = self.data.as_ref().and_then(|data| data.classes.clone());
        let mut names = given.unwrap_or_else(|| class_names(&file.settings));
        let mut samples = None;
        if let Some(data) = &self.data {
            let origin = Origin {
                result: &self.result,
                settings: &file.settings,
                role: Role::DATA,
                end: measures.first_example + file.rows,
                is_partial: file.settings.get("first_example").is_some(),
                has_texts: measures.tokens.is_some(),
            };
            let read = origin.samples(data, self.same_rows, &examples)?;
            if read.has_class_names {
                names.clear();
            }
            samples = Some(Vec::from_iter(read.chosen.into_iter().flatten()));
        }
        let page = Page {
            file,
            measures: &measures,
            statistics: &statistics,
            top: &rows,
            samples: samples.as_deref(),
            classes: &Classes::new(names),
        };
        page.html()
    }

    /// Writes the page. The file gets its name only once it is whole.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut pending = Pending::claim(path.as_ref(), OutputKind::Report)?;
        Gradients::expect_finished(&self.result)?;
        pending.watch(&[&self.result])?;
        pending.spare([record_path(&self.result)])?;
        for data in self.data.iter().chain(&self.query) {
            pending.watch_data(data)?;
        }
        let html = self.html().map_err(|error| pending.explain(error))?;
        let mut file = pending.create(html.len() as u64)?;
        file.write_all(html.as_bytes()).map_err(|cause| pending.failed(&cause))?;
        pending.publish(&file)
    }
}
