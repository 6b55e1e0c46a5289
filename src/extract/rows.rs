//! A matrix of `f32` on disk, with a row for each example.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::array::{Array, DType};
use crate::error::{Error, Result, error};

pub(crate) struct Rows {
    file: File,
    path: PathBuf,
    /// The position in the file of the first row.
    start: u64,
    pub count: usize,
    pub width: usize,
}

impl Rows {
    pub fn new((file, path): (File, PathBuf), start: u64, count: usize, width: usize) -> Self {
        Self { file, path, start, count, width }
    }

    /// All the rows, `size` at a time, with their positions.
    pub fn blocks(&self, size: usize) -> impl Iterator<Item = Result<(Range<usize>, Array)>> {
        (0..self.count).step_by(size).map(move |start| {
            let rows = start..self.count.min(start + size);
            Ok((rows.clone(), self.read(rows)?))
        })
    }

    /// Gives `visit` each row in turn, with its position.
    pub fn for_each(&self, mut visit: impl FnMut(usize, &[f32])) -> Result<()> {
        const ELEMENTS_AT_ONCE: usize = 1 << 16;
        for block in self.blocks(ELEMENTS_AT_ONCE.div_ceil(self.width.max(1))) {
            let (rows, values) = block?;
            for (row, values) in rows.zip(values.as_slice::<f32>()?.chunks(self.width)) {
                visit(row, values);
            }
        }
        Ok(())
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Array> {
        let mut array = Array::zeros(DType::F32, &[rows.len(), self.width])?;
        self.at(rows.start, |mut file| file.read_exact(array.bytes_mut()))?;
        Ok(array)
    }

    /// Writes the rows of `values` at these positions, and returns their [checksum](Self::checksum).
    pub(super) fn write(&mut self, positions: &[usize], values: &Array) -> Result<u64> {
        self.width = values.len() / positions.len();
        let row_bytes = self.width * size_of::<f32>();
        let mut rest = values.bytes();
        for run in positions.chunk_by(|&row, &next| row + 1 == next) {
            let bytes = rest.split_off(..run.len() * row_bytes).expect("there is a row for each");
            self.at(run[0], |mut file| file.write_all(bytes))?;
        }
        let rows = positions.iter().zip(values.bytes().chunks(row_bytes));
        Ok(rows.fold(0, |sum, (&row, bytes)| sum ^ xxh3_64_with_seed(bytes, row as u64)))
    }

    /// Those of separate sets of rows combine by exclusive or.
    pub(super) fn checksum(&self, positions: &[usize]) -> Result<u64> {
        let mut sum = 0;
        for &row in positions {
            sum ^= xxh3_64_with_seed(self.read(row..row + 1)?.bytes(), row as u64);
        }
        Ok(sum)
    }

    /// Waits until all that was written would survive a power cut.
    pub(super) fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|cause| self.failed(&cause))
    }

    /// Frees the disk early. The job's end would too, so a failure does not matter.
    pub fn remove(self) {
        let _ = std::fs::remove_file(self.path);
    }

    fn at(&self, row: usize, access: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let mut file = &self.file;
        let position = self.start + (row * self.width * size_of::<f32>()) as u64;
        file.seek(SeekFrom::Start(position)).map_err(|cause| self.failed(&cause))?;
        access(file).map_err(|cause| self.failed(&cause))
    }

    fn failed(&self, cause: &io::Error) -> Error {
        let path = self.path.display();
        let bytes = self.width * size_of::<f32>();
        error!(Io, "cannot use {path}, which takes {bytes} bytes for each example: {cause}")
    }
}
