//! The rows of delimited text, as the `csv` crate splits them.
//!
//! It makes some sense of any quoting, which would change texts and hide a truncated file. So each
//! row that has a quote is compared with what was written.

use std::borrow::Cow;
use std::io::{self, Read};
use std::iter::repeat_n;

use csv::ByteRecord;

use super::text::{Lines, too_long};
use crate::data::files::limits;
use crate::data::files::storage::unreadable;
use crate::data::files::stream::Stream;
use crate::error::Result;

const NEVER_CLOSES: &str = "a quote opens here and never closes: the file may be truncated";
const GOES_ON: &str = "a cell that begins with a quote goes on after its closing quote";

pub(super) struct Records {
    pub stream: Stream,
    delimiter: u8,
    reader: csv::Reader<Tap>,
    lines: Lines,
    /// The current row, its first line, and any empty line just above it.
    pub cells: ByteRecord,
    pub line: u64,
    pub empty_line: Option<u64>,
    /// The row as it was written, with any line end.
    pub written: Vec<u8>,
    pub bad_quote: Option<&'static str>,
}

/// Keeps what `csv` has read and not yet given as a row.
struct Tap {
    text: Box<dyn Read>,
    unread: Vec<u8>,
}

impl Read for Tap {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.len() > limits::ROW_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let len = self.text.read(buffer)?;
        self.unread.extend(&buffer[..len]);
        Ok(len)
    }
}

impl Records {
    pub fn open(stream: Stream, delimiter: u8) -> Result<Self> {
        let tap = Tap { text: stream.text()?, unread: Vec::new() };
        let mut builder = csv::ReaderBuilder::new();
        let reader =
            builder.delimiter(delimiter).has_headers(false).flexible(true).from_reader(tap);
        Ok(Self {
            stream,
            delimiter,
            reader,
            lines: Lines::default(),
            cells: ByteRecord::new(),
            line: 0,
            empty_line: None,
            written: Vec::new(),
            bad_quote: None,
        })
    }

    /// Moves to the next row. Returns whether there is one.
    pub fn advance(&mut self) -> Result<bool> {
        let start = self.reader.position().byte();
        let next_line = self.lines.current();
        let read = self.reader.read_byte_record(&mut self.cells).map_err(csv::Error::into_kind);
        let has_row = read.map_err(|cause| match cause {
            csv::ErrorKind::Io(cause) if cause.kind() != io::ErrorKind::FileTooLarge => {
                unreadable(&self.stream.path, cause)
            }
            _ => too_long(&self.stream, next_line),
        })?;

        let len = (self.reader.position().byte() - start) as usize;
        let unread = &mut self.reader.get_mut().unread;
        let skipped = unread[..len].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        self.lines.pass(&unread[..skipped]);
        self.line = self.lines.current();
        self.empty_line = (self.line > next_line).then_some(next_line);
        // A row may be long, so it is what follows it that is copied.
        self.written.clear();
        self.written.extend(&unread[len..]);
        std::mem::swap(&mut self.written, unread);
        self.written.truncate(len);
        self.written.drain(..skipped);
        self.lines.pass(&self.written);
        if self.cells.len() > limits::COLUMNS {
            let problem = format!("the row has more cells than the limit of {}", limits::COLUMNS);
            return Err(self.stream.error(self.line, &problem));
        }

        self.bad_quote = if self.has_quotes() { self.find_bad_quote() } else { None };
        // Much tab-separated text is written with no quoting at all.
        if self.bad_quote.is_some() && self.delimiter == b'\t' {
            let mut lines = self.written.split(|byte| b"\r\n".contains(byte));
            let first = lines.next().unwrap_or_default();
            if self.bad_quote == Some(GOES_ON) && lines.all(<[u8]>::is_empty) {
                self.cells = first.split(|&byte| byte == b'\t').collect();
                self.bad_quote = None;
            }
        }
        Ok(has_row)
    }

    fn find_bad_quote(&self) -> Option<&'static str> {
        let mut written = self.written.iter();
        for cell in &self.cells {
            if !written.as_slice().starts_with(b"\"") {
                written.nth(cell.len());
                continue;
            }
            written.next();
            let doubled =
                cell.iter().flat_map(|byte| repeat_n(byte, 1 + usize::from(*byte == b'"')));
            for expected in doubled.chain(b"\"") {
                match written.next() {
                    None => return Some(NEVER_CLOSES),
                    Some(byte) if byte != expected => return Some(GOES_ON),
                    Some(_) => {}
                }
            }
            written.next();
        }
        None
    }

    pub fn has_quotes(&self) -> bool {
        self.written.contains(&b'"')
    }

    /// The cells, for telling what kind of row this is. They need not be UTF-8.
    pub fn lossy(&self) -> impl DoubleEndedIterator<Item = Cow<'_, str>> {
        self.cells.iter().map(String::from_utf8_lossy)
    }

    /// The number of cells up to the last that has more than spaces.
    pub fn width(&self) -> usize {
        self.cells.len() - self.lossy().rev().take_while(|cell| cell.trim().is_empty()).count()
    }
}
