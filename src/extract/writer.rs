//! Filling a file of gradients.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use crc32fast::Hasher;

use super::layout::Layout;
use super::non_finite::NonFinite;
use super::pending::Pending;
use crate::array::{Array, hash_range};
use crate::error::Result;

/// A file of gradients that is filled in any order. Its header comes last, so that until then it is
/// no safetensors file at all.
pub(super) struct Writer<'a> {
    pending: &'a Pending,
    file: File,
    layout: Layout,
    /// One for each tensor.
    prefixes: Vec<Prefix>,
}

/// The checksum of as much of a tensor as was written in order. The rest is read back at the end.
#[derive(Clone, Default)]
struct Prefix {
    hasher: Hasher,
    bytes: u64,
}

impl Prefix {
    fn note(&mut self, start: u64, written: &[u8]) {
        if start < self.bytes {
            *self = Self::default();
        }
        if start == self.bytes {
            self.hasher.update(written);
            self.bytes += written.len() as u64;
        }
    }
}

impl<'a> Writer<'a> {
    /// `file` is the unfinished result of this job or an earlier one.
    pub fn new(pending: &'a Pending, file: File, layout: Layout) -> Result<Self> {
        let len = file.metadata().map_err(|cause| pending.failed(&cause))?.len();
        if len != layout.len() {
            return Err(pending.damaged_result("its length is wrong"));
        }
        let prefixes = vec![Prefix::default(); layout.tensors.len()];
        Ok(Self { pending, file, layout, prefixes })
    }

    /// The position of a tensor among the contents.
    pub fn find(&self, name: &str) -> Option<usize> {
        self.layout.tensors.iter().position(|(own, _)| own == name)
    }

    pub fn shape(&self, tensor: usize) -> &[usize] {
        &self.layout.tensors[tensor].1.shape
    }

    /// Writes `bytes` into a tensor, from its byte at `start` on.
    pub fn write_bytes(&mut self, tensor: usize, start: usize, bytes: &[u8]) -> Result<()> {
        self.prefixes[tensor].note(start as u64, bytes);
        self.at(tensor, start, |file| file.write_all(bytes))
    }

    /// Writes `values` into a tensor, from the element at `start` on.
    pub fn write(&mut self, tensor: usize, start: usize, values: &[f32]) -> Result<()> {
        self.write_bytes(tensor, start * size_of::<f32>(), bytemuck::cast_slice(values))
    }

    /// Writes the whole of a tensor, with no room for more than a little of it at a time.
    pub fn write_each(
        &mut self,
        tensor: usize,
        mut values: impl Iterator<Item = f32>,
    ) -> Result<()> {
        const PIECE: usize = 1 << 18;
        let mut start = 0;
        loop {
            let piece: Vec<_> = values.by_ref().take(PIECE).collect();
            if piece.is_empty() {
                return Ok(());
            }
            self.write(tensor, start, &piece)?;
            start += piece.len();
        }
    }

    pub fn read(&mut self, tensor: usize, start: usize, values: &mut [f32]) -> Result<()> {
        let bytes = bytemuck::cast_slice_mut(values);
        self.at(tensor, start * size_of::<f32>(), |file| file.read_exact(bytes))
    }

    /// Writes each row of `values` to the row of the tensor that `rows` gives for it.
    pub fn write_rows(&mut self, tensor: usize, rows: &[usize], values: &Array) -> Result<()> {
        let width = values.len() / rows.len();
        let mut rest = values.as_slice::<f32>()?;
        for run in rows.chunk_by(|&row, &next| row + 1 == next) {
            let values = rest.split_off(..run.len() * width).expect("there is a row for each");
            self.write(tensor, run[0] * width, values)?;
        }
        Ok(())
    }

    /// What [`write_rows`](Self::write_rows) wrote.
    pub fn read_rows(&mut self, tensor: usize, rows: &[usize]) -> Result<Vec<f32>> {
        let width: usize = self.shape(tensor)[1..].iter().product();
        let mut values = vec![0.0; rows.len() * width];
        let mut rest = &mut values[..];
        for run in rows.chunk_by(|&row, &next| row + 1 == next) {
            let values = rest.split_off_mut(..run.len() * width).expect("there is a row for each");
            self.read(tensor, run[0] * width, values)?;
        }
        Ok(values)
    }

    /// Waits until all that was written would survive a power cut.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|cause| self.pending.failed(&cause))
    }

    pub fn finish(mut self, non_finite: &NonFinite) -> Result<()> {
        let failed = |cause| self.pending.failed(&cause);
        let mut checksums = Vec::new();
        for (mut prefix, bounds) in self.prefixes.into_iter().zip(self.layout.offsets.windows(2)) {
            let rest = bounds[0] + prefix.bytes..bounds[1];
            hash_range(&self.file, rest, &mut prefix.hasher).map_err(failed)?;
            checksums.push(prefix.hasher.finalize());
        }

        // It is padded to fill the room that was left for it.
        let len = self.layout.offsets[0];
        let mut header = self.layout.header(non_finite, &checksums)?;
        header.resize(len as usize, b' ');
        header[..8].copy_from_slice(&(len - 8).to_le_bytes());
        self.file.rewind().map_err(failed)?;
        self.file.write_all(&header).map_err(failed)?;
        self.pending.publish(&self.file)
    }

    fn at(
        &mut self,
        tensor: usize,
        byte: usize,
        access: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<()> {
        let failed = |cause| self.pending.failed(&cause);
        let position = self.layout.offsets[tensor] + byte as u64;
        self.file.seek(SeekFrom::Start(position)).map_err(failed)?;
        access(&mut self.file).map_err(failed)
    }
}
