//! What a job has done so far, from which it can be resumed.
//!
//! Each pass has an *entry* of its own in the job's folder. A pass that was too short to be worth an
//! entry is done again, in the same batches, so a resumed job ends in the same bytes.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::batches::Batches;
use super::checksums;
use super::pending::{Pending, START_AGAIN};
use super::settings::Settings;
use crate::array::{ArrayFile, TensorType, write_arrays, write_with_checksums};
use crate::data::Examples;
use crate::error::{Error, Result, error};
use crate::graph::Variable;
use crate::runtime::Store;

const VERSION_KEY: &str = "pergrad.journal";
const VERSION: &str = "1";
const CHOICES: &str = "choices";

/// Work is saved no more often than this, and so seldom that saving takes a fiftieth of the time.
const SAVE_INTERVAL: Duration = Duration::from_millis(500);
const WORK_FOR_EACH_SAVE: f64 = 50.0;
const DISK_BYTES_A_SECOND: f64 = 5e8;

type Choices = serde_json::Map<String, serde_json::Value>;

pub(crate) struct Journal<'a> {
    pending: &'a Pending,
    settings: Settings,
    choices: RefCell<Choices>,
    last_save: Cell<Instant>,
}

impl<'a> Journal<'a> {
    /// With `resume`, it carries on from any earlier job's, unless that had other `settings`.
    pub fn open(pending: &'a Pending, settings: Settings, resume: bool) -> Result<Self> {
        let mut choices = Choices::new();
        if resume && pending.reopen().is_some() {
            choices = recorded_choices(pending, &settings)?;
        } else {
            pending.create(0)?;
        }
        Ok(Self { pending, settings, choices: choices.into(), last_save: Instant::now().into() })
    }

    /// What was chosen for `name` when the job began. Free memory could lead to something else now,
    /// and so to other rounding.
    pub fn choice<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        choose: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if let Some(earlier) = self.choices.borrow().get(name) {
            return T::deserialize(earlier).map_err(|_| damaged(&self.pending.progress_path()));
        }
        let choice = choose()?;
        self.choices.borrow_mut().insert(name.to_owned(), serde_json::json!(choice));
        Ok(choice)
    }

    /// The batches of these examples, in the sizes that `fit` gave them when the job began.
    pub fn batches(
        &self,
        name: &str,
        examples: &Examples,
        indices: impl IntoIterator<Item = usize>,
        fit: impl FnOnce() -> Result<Batches>,
    ) -> Result<Batches> {
        let mut sizes = self.choice(name, || Ok(fit()?.sizes))?.into_iter();
        Batches::new(examples, indices, |_| match sizes.next() {
            Some(size @ 1..) => Ok(size),
            _ => Err(damaged(&self.pending.progress_path())),
        })
    }

    /// When enough work will have been done to be worth saving these variables.
    pub fn next_save(&self, store: &Store, variables: &[Variable]) -> Result<Instant> {
        let mut bytes = 0;
        for &variable in variables {
            bytes += store.ty(variable)?.bytes();
        }
        let worthwhile = WORK_FOR_EACH_SAVE * bytes as f64 / DISK_BYTES_A_SECOND;
        Ok(self.last_save.get() + SAVE_INTERVAL.max(Duration::from_secs_f64(worthwhile)))
    }

    /// Replaces the entry `name` in one step.
    pub fn save(
        &self,
        name: &str,
        notes: Settings,
        store: &Store,
        variables: &[Variable],
    ) -> Result<()> {
        // So that no entry vouches for work on other data.
        self.pending.check_inputs()?;
        let mut settings = self.settings.clone();
        settings.set(VERSION_KEY, VERSION);
        settings.set(CHOICES, serde_json::json!(*self.choices.borrow()));
        let nothing = std::iter::empty::<(&str, &TensorType, Variable)>();
        let get = |variable| store.get(variable);
        write_arrays(&self.pending.progress_path(), nothing, &settings.pairs(), get)?;

        let mut entries = Vec::new();
        for &variable in variables {
            entries.push((store.name(variable)?, store.ty(variable)?, variable));
        }
        write_with_checksums(&self.path(name), entries.into_iter(), &notes.pairs(), get)?;
        self.pending.forget_earlier_job();
        self.last_save.set(Instant::now());
        Ok(())
    }

    /// Sets the variables as the entry `name` has them, and returns its notes, if there is such an entry.
    pub fn restore(
        &self,
        name: &str,
        store: &mut Store,
        variables: &[Variable],
    ) -> Result<Option<Settings>> {
        let path = self.path(name);
        if !path.exists() {
            return Ok(None);
        }
        let entry = ArrayFile::open(&path).map_err(|_| damaged(&path))?;
        for &variable in variables {
            let value = entry.read_verified(store.name(variable)?).map_err(|_| damaged(&path))?;
            store.set(variable, value)?;
        }
        Ok(Some(checksums::other_metadata(&entry)))
    }

    pub fn pending(&self) -> &Pending {
        self.pending
    }

    /// The safetensors file of the entry `name`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.pending.working_file(name)
    }

    /// A file that lasts as long as the entries do, and is empty unless an earlier job left it.
    pub fn file(&self, name: &str) -> Result<(File, PathBuf)> {
        let path = self.pending.working_file(name);
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        Ok((file.map_err(|cause| self.pending.failed(&cause))?, path))
    }
}

/// Those of the job to resume, unless its record is damaged or is for other settings.
fn recorded_choices(pending: &Pending, settings: &Settings) -> Result<Choices> {
    let output = pending.name().display();
    let path = pending.progress_path();
    let record = ArrayFile::open(&path).map_err(|_| damaged(&path))?;
    if record.metadata(VERSION_KEY) != Some(VERSION) {
        return Err(error!(Format, "cannot resume {output}: another release began it")
            .help(format_args!("finish it with that release, or {START_AGAIN}")));
    }
    let earlier = Settings(record.all_metadata());
    settings.expect_same(&earlier.without(&[VERSION_KEY, CHOICES]), || {
        error!(InvalidArgument, "cannot resume {output}: it was begun differently")
            .help(format_args!("repeat the first command, or {START_AGAIN}"))
    })?;
    earlier.json(CHOICES).ok_or_else(|| damaged(&path))
}

pub(super) fn damaged(record: &Path) -> Error {
    error!(Format, "{}, the record of how far the job has come, is damaged", record.display())
        .help(START_AGAIN)
}
