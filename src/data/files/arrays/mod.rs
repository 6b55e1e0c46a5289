//! Files of arrays whose first axis counts the examples.

mod body;
mod idx;
mod npy;
mod npz;
mod part;
mod reader;

use std::io::Read;

use self::body::{Body, Header};
use super::column::Column;
use super::element::{Encoding, Kind};
use super::stream::{Codec, Stream};
use crate::array::ArrayFile;
use crate::error::{Result, error};

use self::part::Part;
pub(super) use self::reader::Arrays;
use self::reader::consumed;
pub(super) use npz::open as npz;

pub(super) fn npy(stream: Stream) -> Box<dyn Arrays> {
    Box::new(Single { stream, header: npy::header })
}

pub(super) fn idx(stream: Stream) -> Box<dyn Arrays> {
    Box::new(Single { stream, header: idx::header })
}

/// A header, and then one array.
struct Single {
    stream: Stream,
    header: fn(&mut dyn Read, &Part<'_>) -> Result<Header>,
}

impl Arrays for Single {
    fn names(&self) -> Vec<String> {
        Vec::new()
    }

    fn column(&mut self, _: usize, limit: usize) -> Result<Column> {
        let Stream { ref path, len, codec, .. } = self.stream;
        let part = Part { path, name: None };
        let mut reader = self.stream.bytes()?.take(u64::MAX);
        let header = (self.header)(&mut reader, &part)?;
        let start = consumed(&reader);
        let body = match codec {
            Some(Codec::Gzip) => Body::Deflated { reader: &mut reader, compressed: len },
            // There is next to no bound on what zstd can expand its input to.
            Some(Codec::Zstd) => Body::Deflated { reader: &mut reader, compressed: u64::MAX },
            None => Body::InPlace { start, len: len.saturating_sub(start) },
        };
        header.column(body, &part, limit)
    }
}

impl Arrays for ArrayFile<'_> {
    fn names(&self) -> Vec<String> {
        ArrayFile::names(self)
    }

    fn column(&mut self, index: usize, limit: usize) -> Result<Column> {
        let name = &ArrayFile::names(self)[index];
        let part = Part::named(self.path(), name);
        let (dtype, shape, start) = self.locate(name);
        let Some(kind) = Kind::named(&dtype.to_string()) else {
            let error = error!(Format, "{part} has the unsupported type {dtype}");
            return Err(error.help("convert it with `.float()` before saving"));
        };
        let encoding = Encoding { kind, big_endian: false };
        let header = Header { encoding, shape: shape.to_vec(), column_major: false };
        // Opening the file showed that it holds all that its header says.
        let len = header.bytes(&part)?;
        header.column(Body::InPlace { start, len }, &part, limit)
    }
}
