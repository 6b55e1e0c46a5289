//! Keeping a damaged file from crashing the `parquet` crate, which trusts much of what it reads.

use std::cell::Cell;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;

use super::thrift::Thrift;
use crate::data::files::limits;
use crate::error::Bytes;

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Turns a panic into an error, and keeps it from being printed. Other panics print as before.
pub(super) fn guarded<T>(read: impl FnOnce() -> Result<T>) -> Result<T, String> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_GUARDED.get() {
                earlier(panic);
            }
        }));
    });
    IS_GUARDED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    IS_GUARDED.set(false);
    match outcome {
        Ok(Err(ParquetError::General(cause))) => Err(cause),
        Ok(Err(ParquetError::External(cause))) => Err(cause.to_string()),
        Ok(result) => result.map_err(|cause| cause.to_string()),
        Err(_) => Err("its parts do not agree".to_owned()),
    }
}

fn refuse<T>(problem: impl Into<String>) -> Result<T> {
    Err(ParquetError::General(problem.into()))
}

/// Refuses a footer that is too long, or whose schema is so deep that it would overflow the stack.
pub(super) fn check_footer(mut file: &File) -> Result<()> {
    const SCHEMA: i64 = 2;
    const CHILDREN: i64 = 5;

    let (mut tail, end) = ([0; 8], file.seek(SeekFrom::End(0))?.saturating_sub(8));
    file.seek(SeekFrom::Start(end))?;
    file.read_exact(&mut tail)?;
    let [a, b, c, d, b'P', b'A', b'R', b'1'] = tail else { return refuse("it has no footer") };
    let (len, limit) = (u32::from_le_bytes([a, b, c, d]), limits::PARQUET_FOOTER_BYTES);
    let Some(start) = end.checked_sub(len.into()).filter(|_| len as usize <= limit) else {
        return refuse(format!(
            "its footer is longer than the file or the limit of {}",
            Bytes(limit)
        ));
    };
    file.seek(SeekFrom::Start(start))?;

    // The schema is a tree, listed depth first. These are the children still to come at each depth.
    let (mut open, mut children, limit) = (Vec::new(), 0, 2 * limits::AXES + 2);
    Thrift::new(BufReader::new(file)).walk(&mut |path, integer| match (path, integer) {
        ([SCHEMA, CHILDREN], Some(count)) => children = count,
        ([SCHEMA], None) if open.len() <= limit => {
            while open.pop_if(|left| *left == 0).is_some() {}
            open.last_mut().into_iter().for_each(|left: &mut i64| *left -= 1);
            open.push(std::mem::take(&mut children).max(0));
        }
        _ => {}
    })?;
    if open.len() > limit {
        return refuse(format!("its columns are nested deeper than the limit of {}", limits::AXES));
    }
    Ok(())
}

/// Refuses pages that claim to be larger than their column, before room is made for them.
pub(super) fn check_page_sizes(mut file: &File, chunk: &ColumnChunkMetaData) -> Result<()> {
    const INFLATED_SIZE: i64 = 2;
    const STORED_SIZE: i64 = 3;

    let (start, mut left) = chunk.byte_range();
    if start.saturating_add(left) > file.metadata()?.len() {
        return refuse("it reaches past the end of the file");
    }
    file.seek(SeekFrom::Start(start))?;
    let mut reader = BufReader::with_capacity(1 << 10, file);
    let limit = chunk.uncompressed_size().min(limits::PARQUET_PAGE_BYTES as i64);
    while left > 0 {
        let (mut inflated, mut stored, mut header) = (0, 0, (&mut reader).take(left));
        Thrift::new(&mut header).walk(&mut |path, integer| match (path, integer) {
            ([INFLATED_SIZE], Some(size)) => inflated = inflated.max(size),
            ([STORED_SIZE], Some(size)) => stored = size,
            _ => {}
        })?;
        let rest = header.limit().checked_sub(stored as u64).filter(|_| inflated <= limit);
        let Some(rest) = rest else {
            let limit = Bytes(limits::PARQUET_PAGE_BYTES);
            return refuse(format!("a page is larger than its column or the limit of {limit}"));
        };
        reader.seek_relative(stored)?;
        left = rest;
    }
    Ok(())
}

/// Refuses pages that claim more values than there are, before room is made for them.
pub(super) struct CheckedPages {
    pub pages: Box<dyn PageReader>,
    pub values_left: u64,
}

impl PageReader for CheckedPages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        let Some(page) = self.pages.get_next_page()? else { return Ok(None) };
        let claimed = u64::from(page.num_values());
        let is_dictionary = page.is_dictionary_page();
        let room = if is_dictionary { 8 * page.buffer().len() as u64 } else { self.values_left };
        if claimed > room {
            return refuse(format!("a page claims {claimed} values"));
        }
        self.values_left -= if is_dictionary { 0 } else { claimed };
        Ok(Some(page))
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.pages.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.pages.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        self.pages.at_record_boundary()
    }
}

impl Iterator for CheckedPages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
