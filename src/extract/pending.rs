//! An output that is being made: claimed by one job, and hidden until it is whole.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::OutputKind;
use super::collision::refuse_output_in_data;
use super::partial::PartialFolder;
use super::watch::Watch;
use crate::array::replacement;
use crate::data::Source;
use crate::error::{Bytes, Error, Result, ensure, error};

const RESULT: &str = "result";
const PROGRESS: &str = "progress";
/// Begins the names of the files that a job works with.
const WORKING: &str = "working-";

pub(super) const START_AGAIN: &str = "run without --resume to start again";

const STREAMS: [&str; 5] = ["-", "/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"];

/// Dropping it removes its folder, unless that holds progress to resume from. A job that started
/// again and failed before it saved any leaves the earlier job's.
pub(crate) struct Pending {
    /// As the user wrote it, for messages.
    name: PathBuf,
    destination: PathBuf,
    folder: PartialFolder,
    /// The files that the result is made from, which must stay as they are until it is whole.
    inputs: Watch,
    /// Whether a job that did not finish had left the folder.
    pub was_abandoned: bool,
}

impl Pending {
    /// Fails if another job has claimed `path`, or if it could not be written.
    pub fn claim(path: &Path, kind: OutputKind) -> Result<Self> {
        kind.validate(path)?;
        // Through any link, so that two names for one file share a lock.
        let destination = replacement::destination(path);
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
        let was_abandoned = PartialFolder::path_for(&destination).exists();
        let folder = PartialFolder::lock(&destination).map_err(|error| match error {
            TryLockError::WouldBlock => error!(Io, "another job is writing {}", path.display())
                .help("wait for it, or give this one another -o; each shard needs its own"),
            TryLockError::Error(cause) => unwritable(path, &cause),
        })?;
        Ok(Self {
            name: path.to_owned(),
            destination,
            folder,
            inputs: Watch::default(),
            was_abandoned,
        })
    }

    /// Whether a job has recorded that it is on its way to writing `path`.
    pub fn has_progress(path: &Path) -> bool {
        PartialFolder::path_for(&replacement::destination(path)).join(PROGRESS).exists()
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

    /// Spares these inputs, and has the job fail if one of them changes. Call it before they are read.
    pub fn watch(&mut self, inputs: &[impl AsRef<Path>]) -> Result<()> {
        self.spare(inputs)?;
        self.inputs.add(inputs)
    }

    /// [Watches](Self::watch) every file of a dataset, and returns their paths.
    pub fn watch_data(&mut self, data: &Source) -> Result<Vec<PathBuf>> {
        refuse_output_in_data(&self.name, &self.destination, data)?;
        let paths = data.paths()?;
        self.watch(&paths)?;
        Ok(paths)
    }

    /// Whether this real path is the output's or a watched input's.
    pub fn uses(&self, path: &Path) -> bool {
        path == self.destination || path.starts_with(self.folder.path()) || self.inputs.has(path)
    }

    /// Fails if a watched input has changed.
    pub fn check_inputs(&self) -> Result<()> {
        self.inputs.check()
    }

    /// As [`Watch::explain`].
    pub fn explain(&self, error: Error) -> Error {
        self.inputs.explain(error)
    }

    pub fn name(&self) -> &Path {
        &self.name
    }

    /// A file that is removed with the job's progress.
    pub fn working_file(&self, name: &str) -> PathBuf {
        self.folder.join(&format!("{WORKING}{name}"))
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

    /// The result that [`create`](Self::create) made, in this job or an earlier one, emptied.
    pub fn rewrite(&self) -> Result<File> {
        let path = self.folder.join(RESULT);
        let file = File::options().read(true).write(true).truncate(true).open(path);
        file.map_err(|cause| self.failed(&cause))
    }

    /// A new result of `len` bytes, in place of any unfinished one.
    pub fn create(&self, len: u64) -> Result<File> {
        if self.reopen().is_some() {
            tracing::warn!("starting {} again; --resume would carry on", self.name.display());
            self.folder.set_aside(&self.files()).map_err(|cause| self.failed(&cause))?;
        }
        self.discard();
        let draft = replacement::create_draft(&self.folder.join(RESULT), &self.destination);
        draft.map_err(|cause| self.failed(&cause))?;
        self.allocate(len)
    }

    /// As [`rewrite`](Self::rewrite), filled with `len` zeros.
    pub fn allocate(&self, len: u64) -> Result<File> {
        let file = self.rewrite()?;
        self.make_space(len)?;
        file.set_len(len).map_err(|cause| self.failed(&cause))?;
        Ok(file)
    }

    /// Fails unless the disk can hold `len` bytes, if need be in place of an earlier job's files.
    fn make_space(&self, len: u64) -> Result<()> {
        let Some(free) = self.folder.free_space() else { return Ok(()) };
        if free >= len {
            return Ok(());
        }
        let free = free + self.folder.space_of_earlier_job();
        if free < len {
            return Err(error!(
                Io,
                "no space for {}: it takes {}, and its disk has {} free",
                self.name.display(),
                Bytes(len as usize),
                Bytes(free as usize)
            )
            .help("free some space, or ask for less with --what, --params or --limit"));
        }
        self.forget_earlier_job();
        Ok(())
    }

    /// Gives the result its name, and the permissions of any earlier file, which until then is as it was.
    pub fn publish(&self, result: &File) -> Result<()> {
        let failed = |cause| self.failed(&cause);
        let path = self.folder.join(RESULT);
        result.sync_all().map_err(failed)?;
        self.check_inputs()?;
        // Where locks do nothing, a second job may have put its own unfinished result here.
        let own = result.metadata().map_err(failed)?;
        if !fs::metadata(&path).is_ok_and(|there| is_same_file(&own, &there)) {
            return Err(error!(Io, "another job has begun writing {}", self.name.display())
                .help("give each job, and each shard, its own -o"));
        }
        replacement::inherit_access(result, &self.destination).map_err(failed)?;
        fs::rename(path, &self.destination).map_err(failed)?;
        self.discard();
        self.forget_earlier_job();
        Ok(())
    }

    /// Removes what there was to resume from.
    pub fn discard(&self) {
        for file in self.files() {
            let _ = fs::remove_file(file);
        }
    }

    /// Call it once this job has saved progress of its own.
    pub fn forget_earlier_job(&self) {
        self.folder.forget_earlier_job();
    }

    /// The job's files. The progress is first, as it vouches for the others.
    fn files(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.folder.path()).into_iter().flatten().flatten();
        let temporary = entries.filter(|file| {
            let name = file.file_name();
            [".tmp", WORKING].iter().any(|start| name.to_string_lossy().starts_with(start))
        });
        let own = [PROGRESS, RESULT].map(|name| self.folder.join(name));
        own.into_iter().chain(temporary.map(|file| file.path())).collect()
    }

    /// The error for an unfinished result that cannot be carried on with.
    pub fn damaged_result(&self, cause: &str) -> Error {
        error!(Format, "{} is damaged: {cause}", self.folder.join(RESULT).display())
            .help(START_AGAIN)
    }

    pub fn failed(&self, cause: &io::Error) -> Error {
        unwritable(&self.name, cause)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if self.reopen().is_none() {
            self.discard();
            self.folder.leave();
        }
    }
}

#[cfg(unix)]
fn is_same_file(a: &fs::Metadata, b: &fs::Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    a.ino() == b.ino()
}

#[cfg(not(unix))]
fn is_same_file(a: &fs::Metadata, b: &fs::Metadata) -> bool {
    a.created().ok() == b.created().ok()
}

fn unwritable(path: &Path, cause: &io::Error) -> Error {
    let error = error!(Io, "cannot write {}: {cause}", path.display());
    match cause.kind() {
        io::ErrorKind::NotFound => error.help("create its folder first"),
        _ => error,
    }
}
