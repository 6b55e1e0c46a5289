//! Finding the delimiter and the header of delimited text, from its first rows.

use std::cmp::Reverse;

use super::records::Records;
use super::table::Purpose;
use super::values::number;
use crate::array::Scalar;
use crate::data::files::extensions::split_name;
use crate::data::files::spelling::alike;
use crate::data::files::stream::Stream;
use crate::error::Result;

/// A comma comes late because it may be a decimal mark.
const DELIMITERS: [u8; 4] = *b"\t;,|";
const SAMPLE_ROWS: usize = 40;
const SAMPLE_BYTES: usize = 4 << 20;
/// No example is by chance `0,1,2...` for so many columns.
const SURE_POSITIONS: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Dialect {
    pub delimiter: u8,
    /// The lines before this one are a title.
    pub first_line: u64,
    pub top: Top,
}

/// What the first row of a table is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Top {
    Names,
    /// `0,1,2`, which is what pandas calls columns with no names.
    Positions,
    Data,
}

/// What matters of a row that is not blank, as one delimiter splits it.
struct Row {
    /// The file's dialect, if this row begins the table.
    dialect: Dialect,
    width: usize,
    has_known_name: bool,
    is_numeric: bool,
    has_floats: bool,
}

impl Dialect {
    /// `first` is the file's first line that is not blank.
    pub fn detect(stream: &Stream, first: &str, purpose: &Purpose<'_>) -> Result<Self> {
        let candidates = match first.trim_matches('"').as_bytes() {
            b"sep=" => b"\t",
            [b's', b'e', b'p', b'=', own, ..] if own.is_ascii() => std::slice::from_ref(own),
            _ => &DELIMITERS[..],
        };
        let usual =
            if ["tsv", "tab"].contains(&&*split_name(&stream.path).1) { b'\t' } else { b',' };
        let samples = candidates.iter().map(|&delimiter| sample(stream, delimiter, purpose));
        let mut samples = samples.collect::<Result<Vec<_>>>()?;
        if let Some(header) = known_header(&samples, usual) {
            return Ok(Self { top: Top::Names, ..header.dialect });
        }

        // `numpy.savetxt` separates with spaces.
        if candidates.len() > 1 && !purpose.texts {
            let spaced = sample(stream, b' ', purpose)?;
            // Otherwise they are in words, such as the names of classes.
            if spaced.iter().any(|row| row.is_numeric) {
                samples.push(spaced);
            }
        }
        let split = samples.iter().position(|rows| usual_width(rows) > 1);
        let chosen = split.or(candidates.iter().position(|&own| own == usual)).unwrap_or(0);
        let rows = &samples[chosen];
        let width = usual_width(&samples[chosen]);
        let Some(top) = rows.iter().find(|row| row.width >= width || row.is_numeric) else {
            return Ok(Self { delimiter: candidates[chosen], first_line: 0, top: Top::Names });
        };
        let stands_out = rows.iter().any(|row| row.has_floats);
        if top.dialect.top == Top::Positions && top.width < SURE_POSITIONS && !stands_out {
            let problem =
                "`0,1,2...` is ambiguous: it may be an example, or pandas' names for columns";
            let help = "if it is a header, put words in it; if it is an example, add a header";
            return Err(stream.error(top.dialect.first_line, problem).help(help));
        }
        Ok(top.dialect)
    }
}

/// The first rows, as one delimiter splits them.
fn sample(stream: &Stream, delimiter: u8, purpose: &Purpose<'_>) -> Result<Vec<Row>> {
    let mut records = Records::open(stream.clone(), delimiter)?;
    let mut rows = Vec::new();
    let mut bytes = 0;
    let mut has_row = records.advance()?;
    while has_row && rows.len() < SAMPLE_ROWS && bytes < SAMPLE_BYTES {
        let is_title = records.bad_quote.is_some() || bytes == 0 && declares_delimiter(&records);
        if records.width() > 0 && !is_title {
            rows.push(Row::new(&records, delimiter, purpose));
        }
        bytes += records.written.len();
        // A fault may only mean that this is not the delimiter. If it is, it will be met again.
        has_row = records.advance().unwrap_or(false);
    }
    Ok(rows)
}

/// Whether a row is Excel's `sep=;`.
pub(super) fn declares_delimiter(records: &Records) -> bool {
    records.cells[0].starts_with(b"sep=")
}

/// The row with a known name. A title may have one too, but not the table's width.
fn known_header(samples: &[Vec<Row>], usual: u8) -> Option<&Row> {
    let is_one_column = samples.iter().all(|rows| usual_width(rows) <= 1);
    let mut headers = Vec::new();
    for rows in samples {
        // No header comes after a row of numbers.
        for (at, row) in rows.iter().take_while(|row| !row.is_numeric || row.width == 1).enumerate()
        {
            // Nor is it in the middle of a table, where a cell happens to say `text`.
            let is_inside = at > 1
                && rows[..at].iter().all(|above| above.width == row.width)
                && rows[at - 1].dialect.first_line + 1 == row.dialect.first_line;
            let fits = match row.width {
                1 => is_one_column,
                width => width == usual_width(&rows[at + 1..]),
            };
            if row.has_known_name && !is_inside {
                headers.push((row, fits));
            }
        }
    }
    let best = headers.into_iter().min_by_key(|&(row, fits)| {
        // A header as wide as the rows below it, then the first, the widest, and the usual delimiter.
        (!fits, row.dialect.first_line, Reverse(row.width), row.dialect.delimiter != usual)
    });
    best.map(|(row, _)| row)
}

impl Row {
    fn new(records: &Records, delimiter: u8, purpose: &Purpose<'_>) -> Self {
        let (mut numbers, mut words) = (Vec::new(), Vec::new());
        for cell in records.lossy().filter(|cell| !cell.trim().is_empty()) {
            match number(&cell.replacen(',', ".", 1)) {
                Some(value) => numbers.push(value),
                None => words.push(cell),
            }
        }
        let width = records.width();
        let has_floats = numbers.iter().any(|value| matches!(value, Scalar::Float(_)));
        let numbers: Vec<_> = numbers.into_iter().map(Scalar::to_f64).collect();
        let are_positions =
            !has_floats && numbers.iter().zip(0..).all(|(&x, at)| x == f64::from(at));
        let top = match numbers.len() {
            0 => Top::Names,
            _ if are_positions && records.cells[0].is_empty() => Top::Names,
            len @ 3.. if are_positions && len < width => Top::Names,
            3.. if are_positions => Top::Positions,
            _ => Top::Data,
        };
        let is_known = |cell: &str| purpose.names.iter().any(|known| alike(name(cell), known));
        // Numbers that name columns are in order, as years or wavelengths are.
        let may_be_names = numbers.is_sorted_by(f64::lt) || numbers.is_sorted_by(f64::gt);
        let has_known_name = may_be_names && words.iter().any(|cell| is_known(cell));
        let dialect = Dialect { delimiter, first_line: records.line, top };
        Self { dialect, width, has_known_name, is_numeric: words.is_empty(), has_floats }
    }
}

/// The commonest width, and the greater of a tie.
fn usual_width(rows: &[Row]) -> usize {
    let count = |width| rows.iter().filter(|row| row.width == width).count();
    rows.iter().map(|row| row.width).max_by_key(|&width| (count(width), width)).unwrap_or(0)
}

/// A header's cell without what surrounds the name. `numpy.savetxt` puts `#` before the first.
pub(super) fn name(cell: &str) -> &str {
    let cell = cell.trim();
    cell.strip_prefix("# ").unwrap_or(cell).trim_matches('"').trim()
}
