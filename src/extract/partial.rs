//! The folder `OUTPUT.partial`, which one job at a time works in.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

const LOCK: &str = "lock";
/// Holds an earlier job's files from when this one starts again until it has progress of its own.
const EARLIER: &str = "earlier";

/// Another try is needed only if a job ends at that very moment.
const TRIES: usize = 8;

pub(crate) struct PartialFolder {
    path: PathBuf,
    lock: File,
    /// Where the files that were set aside had been, in the order in which they went.
    set_aside: OnceLock<Vec<PathBuf>>,
}

impl PartialFolder {
    /// Where the folder for this output is.
    pub fn path_for(destination: &Path) -> PathBuf {
        let mut path = destination.as_os_str().to_owned();
        path.push(".partial");
        path.into()
    }

    /// Makes the folder if need be, and locks it until this is dropped.
    pub fn lock(destination: &Path) -> Result<Self, TryLockError> {
        let path = Self::path_for(destination);
        let mut builder = DirBuilder::new();
        // Others may not be allowed to read the output that is to be replaced.
        if destination.exists() {
            #[cfg(unix)]
            std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        }
        let mut failure = io::Error::other("its lock file is not one of ours");
        for _ in 0..TRIES {
            if let Err(cause) = builder.create(&path)
                && cause.kind() != io::ErrorKind::AlreadyExists
            {
                return Err(TryLockError::Error(cause));
            }
            let lock = match File::options().create(true).append(true).open(path.join(LOCK)) {
                Ok(lock) => lock,
                Err(cause) => {
                    failure = cause;
                    continue;
                }
            };
            match lock.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Err(TryLockError::WouldBlock),
                Err(TryLockError::Error(cause)) => {
                    tracing::warn!("cannot lock {} against other jobs: {cause}", path.display());
                }
            }
            let was_removed = lock.metadata().map_err(TryLockError::Error)?.len() > 0;
            if !was_removed {
                let folder = Self { path, lock, set_aside: OnceLock::new() };
                // A job that was killed may have set only some of its files aside.
                folder.forget_earlier_job();
                return Ok(folder);
            }
        }
        Err(TryLockError::Error(failure))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Moves those of an earlier job's `files` that exist out of the way, so that [`leave`](Self::leave)
    /// can put them back. The first is the one that vouches for the others.
    pub fn set_aside(&self, files: &[PathBuf]) -> io::Result<()> {
        let existing = || files.iter().filter(|file| file.exists()).cloned().collect();
        fs::create_dir(self.join(EARLIER))?;
        for file in self.set_aside.get_or_init(existing) {
            fs::rename(file, self.place_aside(file))?;
        }
        Ok(())
    }

    /// Removes what was set aside.
    pub fn forget_earlier_job(&self) {
        let _ = fs::remove_dir_all(self.join(EARLIER));
    }

    fn files_set_aside(&self) -> &[PathBuf] {
        self.set_aside.get().map_or(&[], Vec::as_slice)
    }

    fn place_aside(&self, file: &Path) -> PathBuf {
        self.join(EARLIER).join(file.file_name().unwrap_or_default())
    }

    /// The bytes that [forgetting](Self::forget_earlier_job) would free.
    pub fn space_of_earlier_job(&self) -> u64 {
        self.files_set_aside().iter().map(|file| space_taken(&self.place_aside(file))).sum()
    }

    #[cfg(unix)]
    pub fn free_space(&self) -> Option<u64> {
        // Some network file systems report no blocks at all.
        let disk = rustix::fs::statvfs(&self.path).ok().filter(|disk| disk.f_blocks > 0)?;
        Some(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    #[cfg(not(unix))]
    pub fn free_space(&self) -> Option<u64> {
        None
    }

    /// For a job that has removed its own files. Puts back any that it set aside, and otherwise
    /// removes the lock, and the folder if nothing else is in it.
    pub fn leave(&mut self) {
        if self.join(EARLIER).exists() {
            for file in self.files_set_aside().iter().rev() {
                let _ = fs::rename(self.place_aside(file), file);
            }
            self.forget_earlier_job();
            return;
        }
        // A job that opened the lock before it was removed must not take it for the current one.
        if fs::remove_file(self.join(LOCK)).is_ok() {
            let _ = self.lock.write_all(b"removed");
        }
        let _ = fs::remove_dir(&self.path);
    }
}

/// Less than its length, where rows are yet to be written.
#[cfg(unix)]
fn space_taken(file: &Path) -> u64 {
    use std::os::unix::fs::MetadataExt;
    fs::metadata(file).map_or(0, |file| file.blocks() * 512)
}

#[cfg(not(unix))]
fn space_taken(file: &Path) -> u64 {
    fs::metadata(file).map_or(0, |file| file.len())
}
