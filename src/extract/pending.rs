//! An output that is being made: claimed by one job, and hidden until it is whole.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::error::{Bytes, Error, Result, ensure, error};

const LOCK: &str = "lock";
const RESULT: &str = "result";
const PROGRESS: &str = "progress";

const STREAMS: [&str; 5] = ["-", "/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"];

/// The folder `OUTPUT.partial`, locked. Dropping it removes it, unless it holds progress to resume from.
pub(crate) struct Pending {
    /// As the user wrote it, for messages.
    name: PathBuf,
    destination: PathBuf,
    folder: PathBuf,
    lock: File,
    /// Whether a job that did not finish had left the folder.
    pub was_abandoned: bool,
}

impl Pending {
    /// Fails if another job has claimed `path`, or if it could not be written.
    pub fn claim(path: &Path) -> Result<Self> {
        // Through any link, so that two names for one file share a lock.
        let destination = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        // A stream may lead to a log, which the result would replace.
        let is_stream = STREAMS.iter().any(|stream| path.starts_with(stream));
        let is_file_name = !is_stream
            && !path.to_string_lossy().ends_with(std::path::is_separator)
            && path.file_name().is_some()
            && (destination.is_file() || !destination.exists());
        if !is_file_name {
            return Err(error!(Io, "cannot write {}: it is not a file", path.display())
                .help("give -o the name of a file"));
        }
        let (name, folder) = (path.to_owned(), folder_for(&destination));
        let was_abandoned = folder.exists();
        match lock(&folder) {
            Ok(lock) => Ok(Self { name, destination, folder, lock, was_abandoned }),
            Err(TryLockError::WouldBlock) => {
                Err(error!(Io, "another job is writing {}", path.display())
                    .help("wait for it, or give this one another -o; each shard needs its own"))
            }
            Err(TryLockError::Error(cause)) => Err(unwritable(path, &cause)),
        }
    }

    /// Whether a job has recorded that it is on its way to writing `path`.
    pub fn has_progress(path: &Path) -> bool {
        folder_for(path).join(PROGRESS).exists()
    }

    /// Refuses to replace one of the job's own inputs.
    pub fn spare(&self, inputs: impl IntoIterator<Item: AsRef<Path>>) -> Result<()> {
        let is_output =
            |input: &Path| fs::canonicalize(input).is_ok_and(|it| it == self.destination);
        ensure!(
            !inputs.into_iter().any(|input| is_output(input.as_ref())),
            InvalidArgument,
            "the output {} is one of the inputs: give -o another name",
            self.name.display()
        );
        Ok(())
    }

    pub fn name(&self) -> &Path {
        &self.name
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Where a job records how far it has come.
    pub fn progress_path(&self) -> PathBuf {
        self.folder.join(PROGRESS)
    }

    /// The unfinished result of an earlier job, if that recorded its progress.
    pub fn reopen(&self) -> Option<File> {
        let file = File::options().read(true).write(true).open(self.folder.join(RESULT));
        file.ok().filter(|_| self.progress_path().exists())
    }

    /// A new result of `len` bytes, in place of any unfinished one.
    pub fn create(&self, len: u64) -> Result<File> {
        if self.reopen().is_some() {
            tracing::warn!("starting {} again; --resume would carry on", self.name.display());
        }
        self.discard();
        if let Some(free) = free_space(&self.folder).filter(|&free| free < len) {
            let (name, len, free) =
                (self.name.display(), Bytes(len as usize), Bytes(free as usize));
            return Err(error!(
                Io,
                "no space for {name}: it takes {len}, and its disk has {free} free"
            )
            .help("free some space, or ask for less with --what, --params or --limit"));
        }
        let file = File::create_new(self.folder.join(RESULT));
        file.and_then(|file| file.set_len(len).map(|()| file)).map_err(|cause| self.failed(&cause))
    }

    /// Gives the result its name. Until then, an earlier file of that name is as it was.
    pub fn publish(&self, result: &File) -> Result<()> {
        let renamed = result
            .sync_all()
            .and_then(|()| fs::rename(self.folder.join(RESULT), &self.destination));
        renamed.map_err(|cause| self.failed(&cause))?;
        self.discard();
        Ok(())
    }

    /// Removes what there was to resume from. The progress goes first, as it vouches for the result.
    pub fn discard(&self) {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let temporary = files.filter(|file| file.file_name().to_string_lossy().starts_with(".tmp"));
        let own = [PROGRESS, RESULT].map(|name| self.folder.join(name));
        for path in own.into_iter().chain(temporary.map(|file| file.path())) {
            let _ = fs::remove_file(path);
        }
    }

    pub fn failed(&self, cause: &io::Error) -> Error {
        unwritable(&self.name, cause)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if self.reopen().is_none() {
            self.discard();
            // A job that opened the lock before it was removed must not take it for the current one.
            if fs::remove_file(self.folder.join(LOCK)).is_ok() {
                let _ = self.lock.write_all(b"removed");
            }
            let _ = fs::remove_dir(&self.folder);
        }
    }
}

fn folder_for(destination: &Path) -> PathBuf {
    let mut folder = destination.as_os_str().to_owned();
    folder.push(".partial");
    folder.into()
}

fn lock(folder: &Path) -> Result<File, TryLockError> {
    let mut cause = io::Error::other("its lock file is not one of ours");
    // Another try is needed only if a job ends at this very moment.
    for _ in 0..8 {
        match fs::create_dir(folder) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => {
                return Err(TryLockError::Error(cause));
            }
            _ => {}
        }
        match File::options().create(true).append(true).open(folder.join(LOCK)) {
            Err(error) => cause = error,
            Ok(file) => {
                match file.try_lock() {
                    Err(TryLockError::Error(cause)) => {
                        tracing::warn!(
                            "cannot lock {} against other jobs: {cause}",
                            folder.display()
                        );
                    }
                    outcome => outcome?,
                }
                if file.metadata().map_err(TryLockError::Error)?.len() == 0 {
                    return Ok(file);
                }
            }
        }
    }
    Err(TryLockError::Error(cause))
}

fn unwritable(path: &Path, cause: &io::Error) -> Error {
    let error = error!(Io, "cannot write {}: {cause}", path.display());
    match cause.kind() {
        io::ErrorKind::NotFound => error.help("create its folder first"),
        _ => error,
    }
}

#[cfg(unix)]
fn free_space(folder: &Path) -> Option<u64> {
    // Some network file systems report no blocks at all.
    let disk = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}

#[cfg(not(unix))]
fn free_space(_folder: &Path) -> Option<u64> {
    None
}
