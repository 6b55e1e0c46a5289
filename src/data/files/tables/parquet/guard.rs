//! Keeping a damaged file from crashing the `parquet` crate, which trusts much of what it reads.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};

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
        Ok(result) => result.map_err(|cause| cause.to_string()),
        Err(_) => Err("its parts do not agree".to_owned()),
    }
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
            return Err(ParquetError::General(format!("a page claims {claimed} values")));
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
