//! Enough of Thrift's compact protocol to find the sizes in Parquet's metadata, and keep none of it.

use std::io::{self, ErrorKind, Read};

/// Parquet's own structures are less than half as deep.
const MAX_DEPTH: usize = 24;

/// Is told the path of field ids to each integer, and with `None`, to each struct as it ends.
type Visit<'a> = dyn FnMut(&[i64], Option<i64>) + 'a;

pub(super) struct Thrift<R> {
    reader: R,
    path: Vec<i64>,
}

impl<R: Read> Thrift<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, path: Vec::new() }
    }

    /// Reads one struct.
    pub fn walk(&mut self, visit: &mut Visit<'_>) -> io::Result<()> {
        self.value(12, 0, visit)
    }

    fn value(&mut self, kind: u8, depth: usize, visit: &mut Visit<'_>) -> io::Result<()> {
        match kind {
            _ if depth > MAX_DEPTH => Err(invalid()),
            // A boolean in a list, or a byte; a double; a UUID; a string.
            1..=3 => self.skip(1),
            7 => self.skip(8),
            13 => self.skip(16),
            8 => self.unsigned().and_then(|len| self.skip(len)),
            4..=6 => self.signed().map(|integer| visit(&self.path, Some(integer))),
            // A list or a set.
            9 | 10 => {
                let head = self.byte()?;
                let len = if head >> 4 == 15 { self.unsigned()? } else { u64::from(head >> 4) };
                (0..len).try_for_each(|_| self.value(head & 15, depth + 1, visit))
            }
            12 => self.fields(depth, visit),
            _ => Err(invalid()),
        }
    }

    fn fields(&mut self, depth: usize, visit: &mut Visit<'_>) -> io::Result<()> {
        let mut id = 0i64;
        loop {
            let head = self.byte()?;
            let (step, kind) = (i64::from(head >> 4), head & 15);
            if kind == 0 {
                visit(&self.path, None);
                return Ok(());
            }
            id = if step == 0 { self.signed()? } else { id.wrapping_add(step) };
            // A boolean field's value is its kind.
            if kind > 2 {
                self.path.push(id);
                self.value(kind, depth + 1, visit)?;
                self.path.pop();
            }
        }
    }

    fn byte(&mut self) -> io::Result<u8> {
        let mut byte = [0];
        self.reader.read_exact(&mut byte).map(|()| byte[0])
    }

    fn skip(&mut self, len: u64) -> io::Result<()> {
        let skipped = io::copy(&mut (&mut self.reader).take(len), &mut io::sink())?;
        if skipped == len { Ok(()) } else { Err(invalid()) }
    }

    fn unsigned(&mut self) -> io::Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(invalid())
    }

    fn signed(&mut self) -> io::Result<i64> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }
}

fn invalid() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "its metadata is not valid")
}
