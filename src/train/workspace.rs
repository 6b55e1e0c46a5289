//! The folder `OUTPUT.partial`, in which a run works until its result is whole.

use std::cell::Cell;
use std::fs::{self, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::record::{Record, write_json};
use crate::array::replacement::{self, cannot_write};
use crate::data::Source;
use crate::error::{Error, Result, error};
use crate::extract::{PartialFolder, refuse_output_in_data};

pub(super) const RECORD: &str = "training.json";
pub(super) const METRICS: &str = "metrics.jsonl";
pub(super) const CHECKPOINT: &str = "checkpoint.safetensors";
/// The record of private steps, which is written before each one.
pub(super) const LEDGER: &str = "privacy.safetensors";
/// What tells a private run that resumes whether its data is the same.
pub(super) const DATA_TAG: &str = "data-tag";
const RESULT: &str = "result";
/// An earlier result, between the two renames that replace it.
const PREVIOUS: &str = "previous";
/// What a run resumes from. The record is first, as it vouches for the rest.
const PROGRESS: [&str; 5] = [RECORD, CHECKPOINT, LEDGER, DATA_TAG, METRICS];

/// It is locked. Dropping it removes it, unless it holds progress to resume from or is abandoned.
pub(super) struct Workspace {
    /// As the user wrote it, for messages.
    pub name: PathBuf,
    pub destination: PathBuf,
    folder: PartialFolder,
    /// Whether a run that did not finish had left the folder.
    pub was_abandoned: bool,
    is_abandoned: Cell<bool>,
}

impl Workspace {
    /// Fails if another run has claimed `output`, or if it holds anything but an earlier result.
    pub fn claim(output: &Path) -> Result<Self> {
        let failed = |cause| cannot_write(output, cause);
        fs::create_dir_all(replacement::folder_of(output)).map_err(failed)?;
        let destination =
            fs::canonicalize(output).unwrap_or_else(|_| replacement::destination(output));
        let was_abandoned = PartialFolder::path_for(&destination).exists();
        let folder = match PartialFolder::lock(&destination) {
            Ok(folder) => folder,
            Err(TryLockError::WouldBlock) => {
                return Err(error!(Io, "another job is writing {}", output.display())
                    .help("wait for it, or give this one another -o"));
            }
            Err(TryLockError::Error(cause)) => return Err(failed(cause)),
        };
        let workspace = Self {
            name: output.to_owned(),
            destination,
            folder,
            was_abandoned,
            is_abandoned: Cell::new(false),
        };
        workspace.recover().map_err(failed)?;
        workspace.check_replaceable()?;
        Ok(workspace)
    }

    /// Undoes what a run that was killed had half done.
    fn recover(&self) -> io::Result<()> {
        if self.path(PREVIOUS).exists() && !self.destination.exists() {
            fs::rename(self.path(PREVIOUS), &self.destination)?;
        }
        for name in names_in(self.folder())? {
            if name.starts_with(".tmp") || name == RESULT || name == PREVIOUS {
                remove(&self.path(&name))?;
            }
        }
        Ok(())
    }

    fn check_replaceable(&self) -> Result<()> {
        let name = self.name.display();
        if !self.destination.exists() {
            return Ok(());
        }
        if !self.destination.is_dir() {
            return Err(error!(Io, "cannot write {name}: it is not a folder")
                .help("give -o the name of a folder"));
        }
        if !is_on_one_disk(&self.destination, self.folder()) {
            return Err(error!(Io, "cannot replace {name}: it is a mount point")
                .help("give -o a new folder inside it"));
        }
        let own = self.finished()?.map(|record| record.files).unwrap_or_default();
        let names = names_in(&self.destination).map_err(|it| cannot_write(&self.name, it))?;
        match names.iter().find(|name| !own.contains(name)) {
            Some(other) => Err(error!(
                InvalidArgument,
                "{name} holds {other}, which training did not write, and which would be lost"
            )
            .help("give -o another name, or move that away")),
            None => Ok(()),
        }
    }

    /// Refuses to replace one of the model's files.
    pub fn spare_model(&self, files: &[PathBuf]) -> Result<()> {
        for file in files {
            let folder = fs::canonicalize(replacement::folder_of(file));
            if folder.is_ok_and(|folder| folder.starts_with(&self.destination)) {
                let name = self.name.display();
                return Err(error!(
                    InvalidArgument,
                    "the output {name} holds the model that is to be trained"
                )
                .help("give -o another name"));
            }
        }
        Ok(())
    }

    /// Refuses to become a part of the data.
    pub fn spare_data(&self, data: &Source) -> Result<()> {
        refuse_output_in_data(&self.name, &self.destination, data)
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// The record of the result that is there already.
    pub fn finished(&self) -> Result<Option<Record>> {
        let path = self.destination.join(RECORD);
        path.exists().then(|| Record::read(&path)).transpose()
    }

    pub fn has_progress(&self) -> bool {
        let has = |name| self.path(name).exists();
        has(RECORD) && (has(CHECKPOINT) || has(LEDGER))
    }

    /// Leaves the folder as a killed run would, after an `error` that no setting caused. Even with no
    /// progress, it shows that an earlier result is to be replaced.
    pub fn abandon(&self, error: Error) -> Error {
        self.is_abandoned.set(true);
        error.detail("once that is mended, repeat the command with --resume")
    }

    /// Keeps an earlier run's progress, in case this run fails before it has any of its own.
    pub fn set_aside(&self) -> Result<()> {
        let files = PROGRESS.map(|name| self.path(name));
        self.folder.set_aside(&files).map_err(|cause| cannot_write(&self.name, cause))
    }

    pub fn forget_earlier_run(&self) {
        self.folder.forget_earlier_job();
    }

    /// Removes what there was to resume from.
    pub fn discard(&self) -> Result<()> {
        for name in PROGRESS.into_iter().chain([RESULT]) {
            let path = self.path(name);
            remove(&path).map_err(|cause| cannot_write(&path, cause))?;
        }
        Ok(())
    }

    /// Has `write` fill a new folder, adds the record, and gives the folder the output's name.
    pub fn publish(
        &self,
        mut record: Record,
        write: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let failed = |cause| cannot_write(&self.name, cause);
        let result = self.path(RESULT);
        fs::create_dir(&result).map_err(failed)?;
        write(&result)?;
        record.files = names_in(&result).map_err(failed)?;
        record.files.push(RECORD.to_owned());
        write_json(&result.join(RECORD), &record)?;

        self.check_replaceable()?;
        if let Ok(earlier) = fs::metadata(&self.destination) {
            fs::set_permissions(&result, earlier.permissions()).map_err(failed)?;
            fs::rename(&self.destination, self.path(PREVIOUS)).map_err(failed)?;
        }
        fs::rename(&result, &self.destination).map_err(failed)?;
        self.forget_earlier_run();
        self.discard()
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        let is_kept = self.is_abandoned.get() || self.has_progress();
        if self.recover().is_ok() && !is_kept && self.discard().is_ok() {
            self.folder.leave();
        }
    }
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    names.sort();
    Ok(names)
}

/// A file or a folder, if it is there.
fn remove(path: &Path) -> io::Result<()> {
    let outcome = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match outcome {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

#[cfg(unix)]
fn is_on_one_disk(a: &Path, b: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let disk = |path: &Path| fs::metadata(path).ok().map(|metadata| metadata.dev());
    disk(a) == disk(b)
}

#[cfg(not(unix))]
fn is_on_one_disk(_a: &Path, _b: &Path) -> bool {
    true
}
