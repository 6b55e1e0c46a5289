//! CSV, TSV and their kin.

use std::borrow::Cow;

use super::dialect::{self, Dialect, Top};
use super::records::Records;
use super::table::{Purpose, Table, is_index_name};
use super::text::checked;
use super::values::number;
use super::{Cell, Fault, Values};
use crate::data::files::spelling::quoted;
use crate::data::files::stream::Stream;
use crate::error::Result;

/// How many skipped rows are given by their lines.
const SHOWN_LINES: usize = 10;

struct Delimited {
    records: Records,
    dialect: Dialect,
    names: Vec<String>,
    holds_texts: bool,
    /// Whether the current record is the first row of data, which has not yet been visited.
    is_ahead: bool,
    /// The lines of the first few empty rows between examples, and how many there are in all.
    skipped_lines: Vec<u64>,
    skipped: usize,
    point: Mark,
    comma: Mark,
}

/// What the cells so far say about a point or a comma inside a number.
#[derive(Default)]
struct Mark {
    /// It has been seen where it cannot separate thousands, as in `0,5`.
    is_decimal: bool,
    /// The first line and cell where it might, as in `1,234`.
    doubtful: Option<(u64, String)>,
}

impl Mark {
    fn observe(&mut self, mark: char, cell: &str, line: u64) {
        if self.is_decimal {
            return;
        }
        let digits = cell.trim().trim_start_matches(['-', '+']);
        let Some((whole, part)) = digits.split_once(mark) else { return };
        let is_group = part.len() == 3 && part.bytes().all(|byte| byte.is_ascii_digit());
        if is_group && (1..=3).contains(&whole.len()) && !whole.starts_with('0') {
            self.doubtful.get_or_insert_with(|| (line, cell.to_owned()));
        } else {
            *self = Self { is_decimal: true, doubtful: None };
        }
    }
}

pub(super) fn open(
    stream: Stream,
    dialect: Dialect,
    purpose: &Purpose<'_>,
) -> Result<Box<dyn Table>> {
    let path = stream.path.display().to_string();
    let mut records = Records::open(stream, dialect.delimiter)?;
    let mut title = Vec::new();
    while records.advance()? && records.line < dialect.first_line {
        if records.width() > 0 && !dialect::declares_delimiter(&records) {
            title.extend(&records.written);
        }
    }
    if !title.is_empty() {
        let title = quoted(String::from_utf8_lossy(&title).trim());
        let line = records.line;
        tracing::warn!("{path}: took {title} for a title; the table begins on line {line}");
    }
    if dialect.top == Top::Positions {
        tracing::warn!("{path}: took `0,1,2...` for the columns' names, as pandas writes them");
    }

    let is_ahead = dialect.top == Top::Data;
    let names = records.lossy().take(records.width()).enumerate();
    let names = names.map(|(at, cell)| match is_ahead {
        true => at.to_string(),
        false => dialect::name(&cell).to_owned(),
    });
    Ok(Box::new(Delimited {
        names: names.collect(),
        records,
        dialect,
        holds_texts: purpose.texts,
        is_ahead,
        skipped_lines: Vec::new(),
        skipped: 0,
        point: Mark::default(),
        comma: Mark::default(),
    }))
}

impl Delimited {
    fn is_blank(&self) -> bool {
        let records = &self.records;
        let is_alone = self.names.len() == 1;
        // An empty cell alone on its line is written `""`, and spaces are a text too.
        let has_cell = || match self.holds_texts {
            true => records.has_quotes() || is_alone && !records.cells[0].is_empty(),
            false => is_alone && records.has_quotes(),
        };
        records.width() == 0 && records.bad_quote.is_none() && !has_cell()
    }
}

impl Table for Delimited {
    fn names(&self) -> &[String] {
        &self.names
    }

    fn has_header(&self) -> bool {
        self.dialect.top == Top::Names
    }

    fn is_index(&self, column: usize) -> bool {
        self.names[..=column].iter().all(String::is_empty) || is_index_name(&self.names[column])
    }

    fn advance(&mut self) -> Result<bool> {
        if std::mem::take(&mut self.is_ahead) {
            return Ok(true);
        }
        let mut skipped = self.skipped;
        while self.records.advance()? {
            let is_blank = self.is_blank();
            // pandas counts a row of delimiters. An empty line may be a lone column's empty cell.
            let delimiters =
                (is_blank && self.records.cells.len() > 1).then_some(self.records.line);
            let empty_line = self.records.empty_line.filter(|_| self.names.len() == 1);
            for line in empty_line.into_iter().chain(delimiters) {
                skipped += 1;
                if skipped <= SHOWN_LINES {
                    self.skipped_lines.push(line);
                }
            }
            if !is_blank {
                self.skipped = skipped;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn line(&self) -> Option<u64> {
        Some(self.records.line)
    }

    fn check_row(&self) -> Result<(), Fault> {
        if let Some(problem) = self.records.bad_quote {
            let help = "put a cell that has quotes in quotes, and double each quote inside it";
            return Err(Fault::new(problem).help(help));
        }
        let (expected, got) = (self.names.len(), self.records.cells.len());
        if got == expected || got > expected && self.records.width() <= expected {
            return Ok(());
        }
        let first = self.dialect.first_line;
        let fault = Fault::new(format!("expected {expected} cells, as on line {first}, got {got}"));
        Err(match self.records.written.last() {
            _ if got > expected => fault.help("a cell that holds the delimiter must be in quotes"),
            Some(b'\n' | b'\r') => fault,
            _ => fault.help("the file ends here, so it may be truncated"),
        })
    }

    fn cell(&mut self, column: usize) -> Result<Cell, Fault> {
        Ok(Cell::Text(checked(&self.records.cells[column], &self.records.stream)?.to_owned()))
    }

    fn text(&mut self, column: usize) -> Result<Option<Cow<'_, str>>, Fault> {
        Ok(Some(checked(&self.records.cells[column], &self.records.stream)?.into()))
    }

    fn numbers(&mut self, column: usize, values: &mut Values) -> Result<(), Fault> {
        let cell = checked(&self.records.cells[column], &self.records.stream)?;
        if let Some(value) = number(cell) {
            if self.dialect.delimiter != b',' {
                self.point.observe('.', cell, self.records.line);
            }
            values.push(value);
        } else if let Some(value) = number(&cell.replacen(',', ".", 1)) {
            self.comma.observe(',', cell, self.records.line);
            values.push(value);
        } else {
            values.append(&Cell::Text(cell.to_owned()))?;
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let stream = &self.records.stream;
        let commas_are_usual = self.dialect.delimiter == b';' && !self.point.is_decimal;
        let comma = self.comma.doubtful.as_ref().filter(|_| !commas_are_usual);
        let point = self.point.doubtful.as_ref().filter(|_| self.comma.is_decimal);
        if let Some((line, cell)) = comma.or(point) {
            let cell = quoted(cell);
            let problem =
                format!("{cell} is ambiguous: it may have a decimal mark or a thousands separator");
            let help = "save the numbers with decimal points and no thousands separators";
            return Err(stream.error(*line, &problem).help(help));
        }
        if self.skipped > 0 {
            let lines = self.skipped_lines.iter().take(self.skipped);
            let mut lines = lines.map(|line| format!("line {line}")).collect::<Vec<_>>().join(", ");
            if self.skipped > SHOWN_LINES {
                lines += &format!(" and {} more", self.skipped - SHOWN_LINES);
            }
            tracing::warn!(
                "{}: skipped the empty rows on {lines}, so later examples' numbers are less than \
                 their rows'; `--id COLUMN` ties each result to its row",
                stream.path.display()
            );
        }
        Ok(())
    }
}
