//! `.npz`: a zip archive of `.npy` files.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::part::Part;
use super::reader::{Arrays, consumed};
use super::{Body, npy};
use crate::data::files::column::Column;
use crate::data::files::{foreign, storage};
use crate::error::{Error, Result, error};

struct Npz<'a> {
    path: &'a Path,
    archive: ZipArchive<BufReader<File>>,
    /// Each array's name, and its position in the archive.
    members: Vec<(String, usize)>,
}

pub(in crate::data::files) fn open(path: &Path) -> Result<Box<dyn Arrays + '_>> {
    let file = BufReader::new(storage::open(path)?);
    let archive = ZipArchive::new(file).map_err(|cause| damaged(path, cause))?;
    let files: Vec<_> = archive.file_names_raw().map(String::from_utf8_lossy).collect();
    let arrays = files.iter().enumerate().filter(|(_, file)| !file.starts_with("__MACOSX/"));
    let members: Vec<_> =
        arrays.filter_map(|(at, file)| Some((file.strip_suffix(".npy")?.to_owned(), at))).collect();
    if members.is_empty() {
        return Err(foreign::archive(path, &files));
    }
    Ok(Box::new(Npz { path, archive, members }))
}

impl Arrays for Npz<'_> {
    fn names(&self) -> Vec<String> {
        self.members.iter().map(|(name, _)| name.clone()).collect()
    }

    fn column(&mut self, index: usize, limit: usize) -> Result<Column> {
        let (name, position) = &self.members[index];
        let part = Part::named(self.path, name);
        let on_disk = self.path.metadata().map_err(|cause| part.unreadable(cause))?.len();
        let member = self.archive.by_index(*position).map_err(|cause| damaged(self.path, cause))?;
        let is_stored = member.compression() == CompressionMethod::Stored;
        let start = member.data_start();
        let compressed = member.compressed_size().min(on_disk);

        let mut reader = member.take(u64::MAX);
        let header = npy::header(&mut reader, &part)?;
        let Some(start) = start.filter(|_| is_stored) else {
            return header.column(Body::Deflated { reader: &mut reader, compressed }, &part, limit);
        };
        let skipped = consumed(&reader);
        let len = compressed.min(on_disk.saturating_sub(start)).saturating_sub(skipped);
        let column = header.column(Body::InPlace { start: start + skipped, len }, &part, limit)?;
        if column.len <= limit {
            // Reaching the end compares the checksum.
            io::copy(&mut reader, &mut io::sink()).map_err(|cause| part.unreadable(cause))?;
        }
        Ok(column)
    }
}

fn damaged(path: &Path, cause: ZipError) -> Error {
    match cause {
        ZipError::Io(cause) => storage::unreadable(path, cause),
        ZipError::InvalidArchive(_) => storage::damaged(path, cause),
        _ => error!(Format, "{} cannot be read: {cause}", path.display())
            .help("save it with `numpy.savez` or `numpy.savez_compressed`"),
    }
}
