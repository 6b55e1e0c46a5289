//! From an array's header and bytes to rows that can be read in any order.

use std::io::Read;

use ndarray::{IxDyn, indices};

use super::part::Part;
use crate::data::files::column::{Column, Origin};
use crate::data::files::element::Encoding;
use crate::data::files::limits;
use crate::data::files::storage::{Spool, Storage};
use crate::error::{Result, ensure, error};

/// What is held in memory while an array is transposed.
const BLOCK_BYTES: usize = 8 << 20;

pub(super) struct Header {
    pub encoding: Encoding,
    pub shape: Vec<usize>,
    pub column_major: bool,
}

/// All that follows a header.
pub(super) enum Body<'a> {
    InPlace { start: u64, len: u64 },
    Deflated { reader: &'a mut dyn Read, compressed: u64 },
}

impl Header {
    /// The size of the array, if it is a dataset within the limits.
    pub fn bytes(&self, part: &Part<'_>) -> Result<u64> {
        let shape = &self.shape;
        let axes = limits::AXES;
        let elements = limits::EXAMPLE_ELEMENTS;
        ensure!(
            shape.len() <= axes,
            Format,
            "{part} has {} axes; the limit is {axes}",
            shape.len()
        );
        let Some((&rows, row)) = shape.split_first() else {
            return Err(error!(Shape, "{part} is one number, but needs an axis of examples"));
        };
        ensure!(rows > 0, Format, "{part} has no examples: its shape is {shape:?}");
        ensure!(!row.contains(&0), Format, "{part} has empty examples: its shape is {shape:?}");
        let row_len = row.iter().fold(1usize, |len, &extent| len.saturating_mul(extent));
        ensure!(
            row_len <= elements,
            Format,
            "{part} has the shape {shape:?}; the limit is {elements} numbers in one example"
        );
        (rows as u64)
            .checked_mul((row_len * self.encoding.size()) as u64)
            .ok_or_else(|| error!(Format, "{part} is damaged: no file holds the shape {shape:?}"))
    }

    pub fn column(self, body: Body<'_>, part: &Part<'_>, limit: usize) -> Result<Column> {
        let bytes = self.bytes(part)?;
        let len = self.shape[0];
        let used = len.min(limit);
        let shape = &self.shape;
        let truncated = |held: String| {
            error!(Format, "{part} is truncated: its shape {shape:?} needs {bytes} bytes, {held}")
                .help("copy or download it again")
        };
        let mut storage = match body {
            Body::InPlace { len, .. } if len < bytes => {
                return Err(truncated(format!("and it has {len}")));
            }
            Body::InPlace { len, .. } if len > bytes => return Err(self.overlong(part)),
            Body::InPlace { start, .. } => Storage::open(part.path, start)?,
            Body::Deflated { compressed, .. } if bytes / limits::INFLATION > compressed => {
                return Err(truncated(format!("which {compressed} compressed bytes cannot hold")));
            }
            Body::Deflated { reader, .. } => {
                let rows = if self.column_major { len } else { used };
                let storage = inflate(reader, bytes / len as u64 * rows as u64, part)?;
                // Reaching the end is also what compares the checksum.
                if rows == len && reader.read(&mut [0]).map_err(|e| part.unreadable(e))? > 0 {
                    return Err(self.overlong(part));
                }
                storage
            }
        };
        if self.column_major && shape.len() > 1 {
            storage = self.transpose(&storage, used, part)?;
        }
        let origin = Origin::new(part.path);
        let encoding = self.encoding;
        let shape = shape[1..].to_vec();
        let part = part.name.clone();
        Ok(Column { storage, encoding, shape, len, origin, part })
    }

    fn overlong(&self, part: &Part<'_>) -> crate::Error {
        error!(Format, "{part} is damaged: it goes on after its array of shape {:?}", self.shape)
            .help("if several arrays were written to one file, join them and save that")
    }

    /// The first `rows` rows of a column-major array, in row-major order.
    fn transpose(&self, columns: &Storage, rows: usize, part: &Part<'_>) -> Result<Storage> {
        let size = self.encoding.size();
        let row_shape = &self.shape[1..];
        let row_bytes = size * row_shape.iter().product::<usize>();
        let mut spool = Spool::new(part.path)?;
        let block_rows = BLOCK_BYTES.div_ceil(row_bytes);
        for first in (0..rows).step_by(block_rows) {
            let count = block_rows.min(rows - first);
            let mut block = vec![0; count * row_bytes];
            let mut run = vec![0; count * size];
            for (position, index) in indices(IxDyn(row_shape)).into_iter().enumerate() {
                let axes = (0..row_shape.len()).rev();
                let column = axes.fold(0, |column, axis| column * row_shape[axis] + index[axis]);
                let element = column as u64 * self.shape[0] as u64 + first as u64;
                columns.read(element * size as u64, &mut run)?;
                for (row, value) in block.chunks_exact_mut(row_bytes).zip(run.chunks_exact(size)) {
                    row[position * size..][..size].copy_from_slice(value);
                }
            }
            spool.write(&block)?;
        }
        spool.finish()
    }
}

fn inflate(reader: &mut dyn Read, mut left: u64, part: &Part<'_>) -> Result<Storage> {
    let mut spool = Spool::new(part.path)?;
    let mut buffer = vec![0; 1 << 16];
    while left > 0 {
        let piece = &mut buffer[..left.min(1 << 16) as usize];
        part.read(reader, piece)?;
        spool.write(piece)?;
        left -= piece.len() as u64;
    }
    spool.finish()
}
