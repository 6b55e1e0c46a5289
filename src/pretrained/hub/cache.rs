//! One repository's part of the cache that `huggingface_hub` defines.
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG                 a file's contents
//!                     snapshots/COMMIT/FILE      a relative link to its blob
//!                     refs/REVISION              the commit that a branch or tag was last seen at
//!                     .no_exist/COMMIT/FILE      marks a file that the commit does not have
//! .locks/models--OWNER--NAME/ETAG.lock           held while the blob is written
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::name::is_commit;
use crate::error::{Error, Result, error};

pub(super) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(cache: &Path, repository: &str) -> Self {
        let folder = format!("models--{}", repository.replace('/', "--"));
        Self { root: cache.join(&folder), locks: cache.join(".locks").join(&folder) }
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let text = fs::read_to_string(self.root.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// Writes nothing if nothing has changed, so that a full cache may be read-only.
    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.root.join("refs").join(revision);
        put(&path, |new| File::create_new(new)?.write_all(commit.as_bytes()))
            .map_err(unwritable(&path))
    }

    pub fn file(&self, commit: &str, file: &str) -> Option<PathBuf> {
        Some(self.in_snapshot(commit, file)).filter(|path| path.is_file())
    }

    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence_mark(commit, file).is_file()
    }

    /// The mark only saves a request, so a failure to write it does not matter.
    pub fn mark_absent(&self, commit: &str, file: &str) {
        let _ = put(&self.absence_mark(commit, file), |new| File::create_new(new).map(drop));
    }

    /// Adds a file to a snapshot. Unless its blob is there already, `complete` appends to an open
    /// file whatever an earlier download left out.
    pub fn add(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        complete: impl FnOnce(&mut File, &Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let (path, blob) = (self.in_snapshot(commit, file), self.root.join("blobs").join(etag));
        let lock = self.lock(etag, file)?;
        if path.is_file() {
            return Ok(path);
        }
        if !blob.is_file() {
            // Where the file system has no locks, no two writers may share a partial file.
            let own = lock.as_ref().map_or_else(unique_ending, |_| String::new());
            let partial = blob.with_file_name(format!("{etag}{own}.incomplete"));
            let mut out = open_to_append(&partial)?;
            complete(&mut out, &partial)?;
            out.sync_all().and_then(|()| fs::rename(&partial, &blob)).map_err(unwritable(&blob))?;
        }
        let target =
            Path::new(&"../".repeat(2 + file.matches('/').count())).join("blobs").join(etag);
        // Where there are no links, the snapshot holds the file itself, as it does for Python.
        let linked = put(&path, |new| link(&target, new)).or_else(|_| fs::rename(&blob, &path));
        linked.map_err(unwritable(&path))?;
        Ok(path)
    }

    /// `None` if the file system has no locks.
    fn lock(&self, etag: &str, file: &str) -> Result<Option<File>> {
        let lock = open_to_append(&self.locks.join(format!("{etag}.lock")))?;
        let held = match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                tracing::info!("waiting for another process to download {file}");
                lock.lock().is_ok()
            }
            tried => tried.is_ok(),
        };
        Ok(held.then_some(lock))
    }

    fn in_snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.root.join("snapshots").join(commit).join(file)
    }

    fn absence_mark(&self, commit: &str, file: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(file)
    }
}

fn unique_ending() -> String {
    format!(".{:016x}", getrandom::u64().unwrap_or(std::process::id().into()))
}

/// Makes a file under another name and then renames it, so that no reader sees a part of it.
fn put(path: &Path, make: impl FnMut(&Path) -> io::Result<()>) -> io::Result<()> {
    let new = tempfile::Builder::new().make_in(created_parent(path)?, make)?;
    new.persist(path).map_err(|failure| failure.error)
}

fn open_to_append(path: &Path) -> Result<File> {
    let open = |_| File::options().append(true).create(true).open(path);
    created_parent(path).and_then(open).map_err(unwritable(path))
}

fn created_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().expect("every file in the cache is in a folder");
    fs::create_dir_all(parent).map(|()| parent)
}

#[cfg(unix)]
fn link(target: &Path, path: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, path)
}

#[cfg(not(unix))]
fn link(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(super) fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        error!(Io, "cannot write {}: {cause}", path.display())
            .help("set HF_HUB_CACHE to a folder that you can write to, with room for the model")
    }
}
