//! Hashes that tell whether files are those of an earlier job.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use crate::array::unreadable;
use crate::data::Source;
use crate::error::Result;

/// A hash of the files' contents. It notices accidents, not forgeries.
pub(crate) fn fingerprint(paths: &[PathBuf]) -> Result<String> {
    let mut hash = Xxh3::new();
    for path in paths {
        add_contents(&mut hash, path)?;
    }
    Ok(format!("{:032x}", hash.digest128()))
}

/// As [`fingerprint`], with the names of a folder's or a glob's files, which may be labels and ids.
pub(crate) fn data_fingerprint(data: &Source) -> Result<String> {
    let paths = data.paths()?;
    if data.path.is_file() {
        return fingerprint(&paths);
    }
    // The folder itself, or that in which the glob begins.
    let base = data.path.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new(""));
    let mut hash = Xxh3::new();
    for path in &paths {
        add_contents(&mut hash, path)?;
        if Some(path) != data.labels.as_ref() {
            hash.update(path.strip_prefix(base).unwrap_or(path).as_os_str().as_encoded_bytes());
            hash.update(&[0]);
        }
    }
    Ok(format!("{:032x}", hash.digest128()))
}

fn add_contents(hash: &mut Xxh3, path: &Path) -> Result<()> {
    let failed = |cause| unreadable(path, cause);
    let mut file = File::open(path).map_err(failed)?;
    let mut buffer = [0; 1 << 16];
    let mut len = 0u64;
    while let count @ 1.. = file.read(&mut buffer).map_err(failed)? {
        hash.update(&buffer[..count]);
        len += count as u64;
    }
    hash.update(&len.to_le_bytes());
    Ok(())
}
