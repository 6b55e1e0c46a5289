//! Shares of a dataset.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::error::{Error, Result, ensure, error};

/// One of several runs of consecutive examples, whose sizes differ by at most one. It parses from `I/N`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shard {
    pub(super) index: usize,
    pub(super) count: usize,
}

impl Shard {
    /// Shard `index` of `count`, counting from 0.
    pub fn new(index: usize, count: usize) -> Result<Self> {
        ensure!(count > 0, InvalidArgument, "there must be at least one shard");
        ensure!(
            index < count,
            InvalidArgument,
            "there is no shard {index}/{count}: they count from 0 to {}",
            count - 1
        );
        Ok(Self { index, count })
    }

    /// Its number, counting from 0.
    pub fn index(self) -> usize {
        self.index
    }

    /// The number of shards.
    pub fn count(self) -> usize {
        self.count
    }

    /// A name of this shard's own: `out.safetensors` gives `out-00002-of-00008.safetensors`.
    pub fn file_name(self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        let mut name = path.file_stem().unwrap_or_default().to_owned();
        name.push(format!("-{:05}-of-{:05}", self.index, self.count));
        if let Some(extension) = path.extension() {
            name.push(".");
            name.push(extension);
        }
        path.with_file_name(name)
    }

    pub(super) fn range(self, examples: usize) -> Range<usize> {
        let start = |index: usize| (index as u128 * examples as u128 / self.count as u128) as usize;
        start(self.index)..start(self.index + 1)
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = text.split_once('/').and_then(|(i, n)| i.parse().ok().zip(n.parse().ok()));
        let (index, count) =
            numbers.ok_or_else(|| error!(InvalidArgument, "`{text}` is not I/N, such as 0/4"))?;
        Self::new(index, count)
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}
