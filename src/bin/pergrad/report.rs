//! `pergrad report`.

use std::io::Write;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use pergrad::data::Source;
use pergrad::extract::OutputKind;
use pergrad::report::Report;

use crate::columns;
use crate::failure::{Result, WrongUsage};

#[derive(clap::Args)]
pub struct Arguments {
    /// A table from `pergrad score`, or a file from `pergrad extract`
    #[arg(value_name = "OUT")]
    result: PathBuf,

    /// The page to write
    #[arg(short, long, value_name = "REPORT.html")]
    output: PathBuf,

    /// The data that was scored or extracted from, to show the top examples themselves
    #[arg(long, value_name = "DATA")]
    data: Option<PathBuf>,

    /// The data's targets, if they have a file of their own
    #[arg(long, value_name = "FILE", requires = "data")]
    labels: Option<PathBuf>,

    /// The queries that were scored, to show them too
    #[arg(long, value_name = "DATA")]
    query: Option<PathBuf>,

    /// The queries' targets, if they have a file of their own
    #[arg(long, value_name = "FILE", requires = "query")]
    query_labels: Option<PathBuf>,

    /// The tensor or column of targets [default: the recorded one]
    #[arg(long, value_name = "NAME", requires = "data")]
    target: Option<String>,

    #[command(flatten)]
    columns: columns::Flags,

    /// With --same-rows: the result is that of the data's first N examples
    #[arg(long, value_name = "N", requires = "data")]
    limit: Option<NonZeroUsize>,

    /// A text file's encoding [default: the recorded one]
    #[arg(long, value_name = "LABEL", requires = "data")]
    encoding: Option<String>,

    /// The data is not the files that the result came from, but has the same examples in their order
    #[arg(long, requires = "data")]
    same_rows: bool,

    /// How many examples to show [default: 24, or 10 at each end for a query]
    #[arg(long, value_name = "K")]
    top: Option<usize>,

    /// The queries to show, such as 3,40-49 [default: the first 24]
    #[arg(long, value_name = "I,J-K", value_delimiter = ',', value_parser = indices)]
    show: Vec<RangeInclusive<usize>>,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result {
    let Arguments { result, output, data, labels, query, query_labels, show, .. } = arguments;
    let mut report = Report::new(result).same_rows(arguments.same_rows);
    if let Some(path) = data {
        let mut source = arguments.source(path, labels.as_deref());
        if let Some(limit) = arguments.limit {
            source = source.limit(limit.get());
        }
        report = report.data(source);
    }
    if let Some(path) = query {
        report = report.query(arguments.source(path, query_labels.as_deref()));
    }
    if let Some(top) = arguments.top {
        report = report.top(top);
    }
    if !show.is_empty() {
        report = report.show(show.iter().cloned().flatten());
    }
    report.validate().map_err(WrongUsage)?;
    OutputKind::Report.validate(output).map_err(WrongUsage)?;
    report.save(output)?;
    Ok(writeln!(out, "wrote {}", output.display())?)
}

impl Arguments {
    fn source(&self, path: &Path, labels: Option<&Path>) -> Source {
        let mut source = self.columns.apply(Source::new(path));
        if let Some(labels) = labels {
            source = source.labels(labels);
        }
        if let Some(target) = &self.target {
            source = source.target(target);
        }
        if let Some(label) = &self.encoding {
            source = source.encoding(label);
        }
        source
    }
}

fn indices(text: &str) -> std::result::Result<RangeInclusive<usize>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected a query's index, or a range such as 40-49"),
    }
}
