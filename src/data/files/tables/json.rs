//! JSON objects, one after another or in an array. Only a few are in memory at a time.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};

use memchr::memmem::find;

use super::cell::{FLOAT_KEY, respell};
use super::table::Table;
use super::text::{Lines, checked, too_long};
use super::{Cell, Fault, Values, values};
use crate::data::files::limits;
use crate::data::files::spelling::quoted;
use crate::data::files::storage::unreadable;
use crate::data::files::stream::Stream;
use crate::error::{Error, Result};

const TRUNCATED: &str = "the file ends before a bracket closes, so it may be truncated";

type Members = Vec<(String, Cell)>;

struct Json {
    objects: Objects,
    /// The keys of the first object.
    names: Vec<String>,
    columns: HashMap<String, usize>,
    /// The current object, and the position of each column in it.
    members: Members,
    positions: Vec<Option<usize>>,
}

pub(super) fn open(stream: Stream) -> Result<Box<dyn Table>> {
    let first = Objects::open(stream.clone())?.next()?.unwrap_or_default();
    if first.len() > limits::COLUMNS {
        return Err(
            stream.error(1, &format!("it has more keys than the limit of {}", limits::COLUMNS))
        );
    }
    let names: Vec<_> = first.into_iter().map(|(key, _)| key).collect();
    let columns = names.iter().cloned().zip(0..).collect();
    let objects = Objects::open(stream)?;
    Ok(Box::new(Json { objects, names, columns, members: Vec::new(), positions: Vec::new() }))
}

impl Json {
    fn member(&self, column: usize) -> Option<&Cell> {
        self.positions[column].map(|at| &self.members[at].1)
    }
}

impl Table for Json {
    fn names(&self) -> &[String] {
        &self.names
    }

    fn expect_column(&mut self, name: &str) -> Option<usize> {
        self.columns.insert(name.to_owned(), self.names.len());
        self.names.push(name.to_owned());
        self.positions.push(self.members.iter().position(|(key, _)| key == name));
        Some(self.names.len() - 1)
    }

    fn advance(&mut self) -> Result<bool> {
        let Some(members) = self.objects.next()? else { return Ok(false) };
        self.positions = vec![None; self.names.len()];
        for (at, (key, _)) in members.iter().enumerate() {
            let Some(&column) = self.columns.get(key) else { continue };
            if self.positions[column].replace(at).is_some() {
                return Err(self.objects.error(&format!("the key {} is there twice", quoted(key))));
            }
        }
        self.members = members;
        Ok(true)
    }

    fn line(&self) -> Option<u64> {
        Some(self.objects.lines.current())
    }

    fn new_name(&self) -> Option<&str> {
        self.members.iter().map(|(key, _)| &**key).find(|&key| !self.columns.contains_key(key))
    }

    fn cell(&mut self, column: usize) -> Result<Cell, Fault> {
        Ok(self.member(column).cloned().unwrap_or(Cell::Null))
    }

    fn numbers(&mut self, column: usize, values: &mut Values) -> Result<(), Fault> {
        values.append(self.member(column).ok_or_else(|| Fault::missing("no such key"))?)
    }

    fn text(&mut self, column: usize) -> Result<Option<Cow<'_, str>>, Fault> {
        let cell = match self.member(column) {
            Some(Cell::Text(text)) => return Ok(Some(Cow::Borrowed(text))),
            other => other.cloned().unwrap_or(Cell::Null),
        };
        if !matches!(cell, Cell::Float(_) | Cell::Bool(_)) {
            return values::text(cell);
        }
        // With its words in quotes, the object has them as they were written: `1.50`, not `1.5`.
        let object = respell(self.objects.current(), |word| Some(format!("\"{word}\"")));
        let object = serde_json::from_slice::<Cell>(&object).unwrap_or(Cell::Null);
        values::text(object.field(&self.names[column]).cloned().unwrap_or(cell))
    }
}

/// A window that slides over the text, as `serde_json` cannot be asked for an array's next item.
struct Objects {
    stream: Stream,
    reader: BufReader<Box<dyn Read>>,
    window: Vec<u8>,
    /// Where the current object is in the window, and its line.
    start: usize,
    len: usize,
    lines: Lines,
    in_array: bool,
}

impl Objects {
    fn open(stream: Stream) -> Result<Self> {
        let reader = BufReader::new(stream.text()?);
        Ok(Self {
            stream,
            reader,
            window: Vec::new(),
            start: 0,
            len: 0,
            lines: Lines::default(),
            in_array: false,
        })
    }

    fn current(&self) -> &[u8] {
        &self.window[self.start..][..self.len]
    }

    fn next(&mut self) -> Result<Option<Members>> {
        loop {
            self.lines.pass(&self.window[self.start..][..self.len]);
            self.start += self.len;
            // All but an object is passed over a byte at a time.
            self.len = 1;
            match (self.window.get(self.start), self.in_array) {
                (Some(b'{'), _) => return self.parse().map(Some),
                (Some(b'['), false) | (Some(b']'), true) => self.in_array = !self.in_array,
                (Some(b' ' | b'\t' | b'\n' | b'\r'), _) | (Some(b','), true) => {}
                (Some(_), _) => {
                    let rest = String::from_utf8_lossy(&self.window[self.start..]);
                    let got = quoted(rest.lines().next().unwrap_or_default());
                    return Err(self.error(&format!("expected an object, got {got}")).help(
                        "save an object for each example, as `to_json(orient=\"records\")` does",
                    ));
                }
                (None, _) => {
                    self.len = 0;
                    match self.grow()? {
                        true => {}
                        false if self.in_array => return Err(self.error(TRUNCATED)),
                        false => return Ok(None),
                    }
                }
            }
        }
    }

    /// Parses the object at `start`, and grows the window until it holds all of it.
    fn parse(&mut self) -> Result<Members> {
        let (parsed, len) = loop {
            let rest = &self.window[self.start..];
            let mut parser = serde_json::Deserializer::from_slice(rest).into_iter();
            match parser.next().expect("there is a brace to parse") {
                Ok(object) => break (Ok(object), parser.byte_offset()),
                Err(cause) if cause.is_eof() => {}
                Err(cause) => {
                    let lines = rest.split_inclusive(|&byte| byte == b'\n').take(cause.line());
                    break (Err(cause), lines.map(<[u8]>::len).sum());
                }
            }
            if !self.grow()? {
                return Err(self.error(TRUNCATED));
            }
        };
        self.len = len;
        let place = || format!("{}, line {}", self.stream.path.display(), self.lines.current());
        checked(self.current(), &self.stream).map_err(|fault| fault.at(&place()))?;
        match parsed {
            Ok(Cell::Struct(members)) => Ok(members),
            Ok(_) => Ok(Vec::new()),
            Err(cause) if cause.to_string().starts_with("recursion") => {
                Err(Fault::too_deep().at(&place()))
            }
            Err(cause) => Err(self.error(&format!("the object is not valid JSON: {cause} of it"))),
        }
    }

    /// Drops what is behind `start`, and at least doubles the rest. Returns whether there was more.
    fn grow(&mut self) -> Result<bool> {
        self.window.drain(..std::mem::take(&mut self.start));
        let held = self.window.len();
        if held > limits::ROW_BYTES {
            return Err(too_long(&self.stream, self.lines.current()));
        }
        let failed = |cause| unreadable(&self.stream.path, cause);
        let mut reader = (&mut self.reader).take((limits::ROW_BYTES + 1 - held) as u64);
        (&mut reader)
            .take(held.max(1 << 16) as u64)
            .read_to_end(&mut self.window)
            .map_err(failed)?;
        // The window ends at a brace, and so never in the middle of a word.
        reader.read_until(b'}', &mut self.window).map_err(failed)?;
        let has_grown = self.window.len() > held;

        // Python writes these bare, which is not JSON.
        if ["NaN", "Infinity"].iter().any(|word| find(&self.window, word.as_bytes()).is_some()) {
            self.window = respell(&self.window, |word| match word {
                "NaN" | "Infinity" | "-Infinity" => Some(format!("{{\"{FLOAT_KEY}\":\"{word}\"}}")),
                _ => None,
            });
        }
        Ok(has_grown)
    }

    fn error(&self, problem: &str) -> Error {
        self.stream.error(self.lines.current(), problem)
    }
}
