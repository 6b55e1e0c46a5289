//! The folder `OUTPUT.partial`, which one job at a time works in.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

const LOCK: &str = "lock";

/// Another try is needed only if a job ends at that very moment.
const TRIES: usize = 8;

pub(crate) struct PartialFolder {
    path: PathBuf,
    lock: File,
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
                return Ok(Self { path, lock });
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

    /// Removes the lock, and the folder if nothing else is in it.
    pub fn remove(&mut self) {
        // A job that opened the lock before it was removed must not take it for the current one.
        if fs::remove_file(self.join(LOCK)).is_ok() {
            let _ = self.lock.write_all(b"removed");
        }
        let _ = fs::remove_dir(&self.path);
    }
}
