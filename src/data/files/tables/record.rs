//! Splitting delimited text into cells.
//!
//! The `csv` crate makes some sense of any quoting, which changes texts and hides a truncated file,
//! and it does not say whether an empty cell was quoted.

use std::borrow::Cow;

use super::lines::Lines;
use crate::data::files::limits;
use crate::error::Result;

/// One row, which spans several lines if a quoted cell does.
pub(super) struct Record {
    delimiter: u8,
    pub line: u64,
    pub text: String,
    cells: Vec<Cell>,
}

struct Cell {
    start: usize,
    end: usize,
    quoted: bool,
}

impl Record {
    pub fn new(delimiter: u8) -> Self {
        Self { delimiter, line: 0, text: String::new(), cells: Vec::new() }
    }

    /// Becomes the next row. Returns whether there is one.
    pub fn read(&mut self, lines: &mut Lines<'_>) -> Result<bool> {
        self.text.clear();
        self.cells.clear();
        if !lines.append(&mut self.text)? {
            return Ok(false);
        }
        self.line = lines.number;
        let mut start = 0;
        while self.cells.len() < limits::COLUMNS {
            let opens = self.text.as_bytes().get(start) == Some(&b'"');
            let closed = if opens { self.quoted_end(start, lines)? } else { None };
            let bytes = self.text.as_bytes();
            let end = closed.unwrap_or_else(|| {
                let len = bytes[start..].iter().position(|&byte| self.ends_cell(byte));
                len.map_or(bytes.len(), |len| start + len)
            });
            self.cells.push(Cell { start, end, quoted: closed.is_some() });
            if bytes.get(end) != Some(&self.delimiter) {
                return Ok(true);
            }
            start = end + 1;
        }
        let problem = format!("the row has more cells than the limit of {}", limits::COLUMNS);
        Err(lines.error(self.line, &problem))
    }

    fn ends_cell(&self, byte: u8) -> bool {
        byte == self.delimiter || byte == b'\n' || byte == b'\r'
    }

    /// Where the cell whose quote opens at `start` ends, or `None` if that quote is part of its text.
    fn quoted_end(&mut self, start: usize, lines: &mut Lines<'_>) -> Result<Option<usize>> {
        const HELP: &str = "put a cell that has quotes in quotes, and double each quote inside it";
        let (opened, mut at) = (lines.number, start + 1);
        loop {
            let Some(skipped) = self.text[at..].find('"') else {
                at = self.text.len();
                if lines.append(&mut self.text)? {
                    continue;
                }
                let problem = "a quote opens here and never closes: the file may be truncated";
                return Err(lines.error(opened, problem).help(HELP));
            };
            at += skipped + 1;
            match self.text.as_bytes().get(at) {
                Some(b'"') => at += 1,
                Some(&byte) if !self.ends_cell(byte) => {
                    // Much tab-separated text is written with no quoting at all.
                    if self.delimiter == b'\t' && lines.number == opened {
                        return Ok(None);
                    }
                    let problem = "a cell that begins with a quote goes on after its closing quote";
                    return Err(lines.error(opened, problem).help(HELP));
                }
                _ => return Ok(Some(at)),
            }
        }
    }

    pub fn len(&self) -> usize {
        self.cells.len()
    }

    pub fn cell(&self, index: usize) -> Cow<'_, str> {
        let Cell { start, end, quoted } = self.cells[index];
        if !quoted {
            return self.text[start..end].into();
        }
        let text = &self.text[start + 1..end - 1];
        if text.contains('"') { text.replace("\"\"", "\"").into() } else { text.into() }
    }

    pub fn cells(&self) -> impl Iterator<Item = Cow<'_, str>> {
        (0..self.len()).map(|index| self.cell(index))
    }

    /// The number of cells up to the last that has more than spaces.
    pub fn width(&self) -> usize {
        (0..self.len()).rfind(|&index| !self.cell(index).trim().is_empty()).map_or(0, |at| at + 1)
    }

    pub fn has_quotes(&self) -> bool {
        self.cells.iter().any(|cell| cell.quoted)
    }
}
