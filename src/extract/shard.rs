//! Shares of a dataset.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::layout::SHARD_KEYS;
use super::settings::{DESCRIPTIVE, Settings};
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

    pub(crate) fn range(self, examples: usize) -> Range<usize> {
        let start = |index: usize| (index as u128 * examples as u128 / self.count as u128) as usize;
        start(self.index)..start(self.index + 1)
    }

    /// The paths by their shards' numbers, unless one of the `count` is missing or repeated.
    pub(crate) fn in_order(mut found: Vec<(usize, &Path)>, count: usize) -> Result<Vec<&Path>> {
        found.sort_by_key(|&(index, _)| index);
        if let Some([(index, a), (_, b)]) = found.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            let (a, b) = (a.display(), b.display());
            return Err(error!(InvalidArgument, "shard {index}/{count} is repeated: {a} and {b}"));
        }
        if found.len() < count {
            let is_missing = |index: &usize| found.binary_search_by_key(index, |it| it.0).is_err();
            let missing = (0..count).filter(is_missing).take(8).map(|it| format!("{it}/{count}"));
            let missing = missing.collect::<Vec<_>>().join(", ");
            let absent = count - found.len();
            return Err(error!(InvalidArgument, "{absent} of {count} shards missing: {missing}")
                .help("run each with --shard I/N, and name them all"));
        }
        Ok(found.into_iter().map(|(_, path)| path).collect())
    }
}

impl Settings {
    pub fn shard(&self) -> Option<Shard> {
        self.get("shard")?.parse().ok()
    }

    /// Fails unless these, of the `shard` at `path`, belong to the `whole` job that `first` is of.
    pub fn expect_same_job(
        &self,
        whole: &Self,
        (shard, count): (Shard, usize),
        [path, first]: [&Path; 2],
    ) -> Result<()> {
        let foreign = || {
            error!(
                InvalidArgument,
                "{} is from another job than {}",
                path.display(),
                first.display()
            )
            .help("merge only shards of one model, one dataset and one set of flags")
        };
        self.without(&SHARD_KEYS).expect_same(whole, foreign)?;
        if shard.count != count {
            return Err(foreign().detail(format_args!("it is one of {}, not {count}", shard.count)));
        }
        Ok(())
    }

    /// Shards that are all given one `path` would each replace the `earlier`, and only the merge would tell.
    pub fn spare_other_shard(&self, earlier: &Self, path: &Path) -> Result<()> {
        let (Some(shard), Some(other)) = (self.shard(), earlier.shard()) else { return Ok(()) };
        let shared = |all: &Self| all.without(&SHARD_KEYS).without(&DESCRIPTIVE);
        if other.count == shard.count && other != shard && shared(earlier) == shared(self) {
            let advice = shard.file_name(path);
            return Err(error!(
                InvalidArgument,
                "{} holds shard {other} of this job",
                path.display()
            )
            .help(format_args!("give each shard its own -o, such as {}", advice.display())));
        }
        Ok(())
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
