//! Parquet. Only the columns that are asked for are read.

mod chunk;
mod guard;
mod thrift;

use std::borrow::Cow;
use std::fs::File;
use std::path::Path;

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::SchemaDescriptor;
use serde_json::Value;

use self::chunk::Chunk;
use self::guard::{check_footer, guarded};
use super::{Fault, Table, Values, is_index_name};
use crate::data::files::storage;
use crate::error::{Result, ensure, error};

struct Parquet {
    file: SerializedFileReader<File>,
    /// The same file, for checking what the reader would trust.
    raw: File,
    names: Vec<String>,
    /// The columns that pandas says are its index.
    index: Vec<String>,
    /// The rows of each row group.
    sizes: Vec<u64>,
    /// The current row group, and the row in it.
    position: Option<(usize, u64)>,
    /// The columns of this row group that have been asked for.
    chunks: Vec<Option<Box<Chunk>>>,
}

pub(in crate::data::files) fn open(path: &Path) -> Result<Box<dyn Table>> {
    let (name, file, raw) = (path.display(), storage::open(path)?, storage::open(path)?);
    let file = guarded(|| check_footer(&raw).and_then(|()| SerializedFileReader::new(file)));
    let file = file.map_err(|cause| {
        error!(Format, "{name} is truncated or damaged: {cause}").help("copy or download it again")
    })?;
    let metadata = file.metadata();
    let groups = metadata.row_groups().iter();
    let sizes: Vec<_> = groups.map(|group| group.num_rows().max(0) as u64).collect();
    let rows = sizes.iter().fold(0u64, |rows, &size| rows.saturating_add(size));
    let stated = metadata.file_metadata().num_rows();
    ensure!(
        u64::try_from(stated) == Ok(rows),
        Format,
        "{name} is damaged: it has {stated} rows, and its row groups have {rows}"
    );

    let names = names(metadata.file_metadata().schema_descr());
    let mut notes = metadata.file_metadata().key_value_metadata().into_iter().flatten();
    let pandas = notes.find(|note| note.key == "pandas").and_then(|note| note.value.as_deref());
    let pandas: Value = pandas.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let index = pandas["index_columns"].as_array().into_iter().flatten();
    let index = index.filter_map(|name| Some(name.as_str()?.to_owned())).collect();
    Ok(Box::new(Parquet { file, raw, names, index, sizes, position: None, chunks: Vec::new() }))
}

/// A list is named after its field, and the parts of a struct by their paths.
fn names(schema: &SchemaDescriptor) -> Vec<String> {
    let root = |leaf| (leaf < schema.num_columns()).then(|| schema.get_column_root_idx(leaf));
    let name = |leaf: usize| {
        let has_sibling = [leaf.wrapping_sub(1), leaf + 1].map(root).contains(&root(leaf));
        match has_sibling {
            true => schema.column(leaf).path().string(),
            false => schema.get_column_root(leaf).name().to_owned(),
        }
    };
    (0..schema.num_columns()).map(name).collect()
}

impl Parquet {
    /// A column, moved on to the current row.
    fn chunk(&mut self, column: usize) -> Result<&Chunk, Fault> {
        let (group, row) = self.position.expect("cells are read after `advance`");
        let chunk = match &mut self.chunks[column] {
            Some(chunk) => chunk,
            empty => empty.insert(Box::new(Chunk::open(&self.file, &self.raw, group, column)?)),
        };
        chunk.seek(row)?;
        Ok(chunk)
    }
}

impl Table for Parquet {
    fn names(&self) -> &[String] {
        &self.names
    }

    fn is_index(&self, column: usize) -> bool {
        self.index.contains(&self.names[column]) || is_index_name(&self.names[column])
    }

    fn advance(&mut self) -> Result<bool> {
        let (mut group, mut row) = self.position.map_or((0, 0), |(group, row)| (group, row + 1));
        while self.sizes.get(group) == Some(&row) {
            (group, row) = (group + 1, 0);
        }
        if row == 0 {
            self.chunks = self.names.iter().map(|_| None).collect();
        }
        self.position = Some((group, row));
        Ok(group < self.sizes.len())
    }

    fn line(&self) -> Option<u64> {
        None
    }

    fn numbers(&mut self, column: usize, values: &mut Values) -> Result<(), Fault> {
        self.chunk(column)?.numbers(values)
    }

    fn text(&mut self, column: usize) -> Result<Option<Cow<'_, str>>, Fault> {
        self.chunk(column)?.text()
    }
}
