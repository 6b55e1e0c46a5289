//! The record of how far an extraction has come, from which it can be resumed.

use std::path::Path;

use super::Job;
use super::file::NonFinite;
use super::measure::Totals;
use super::settings::Settings;
use crate::array::{ArrayFile, write_arrays};
use crate::error::{Result, error};
use crate::runtime::{Device, Store};

const DONE: &str = "batches_done";
const SIZES: &str = "batch_sizes";

pub(super) struct Progress {
    /// Those of the result, and those that decide only its last bits.
    settings: Settings,
    /// As first chosen. Free memory could lead to others now, and so to other rounding.
    pub batch_sizes: Vec<usize>,
    pub batches_done: usize,
    pub non_finite: NonFinite,
}

impl Progress {
    pub fn start(mut settings: Settings, job: &Job, device: Device) -> Self {
        settings.set("pergrad", env!("CARGO_PKG_VERSION"));
        settings.set("device", if device == Device::Cpu { "cpu" } else { "cuda" });
        settings.set_if("batch_size", job.batch_size);
        settings.set_if("memory", job.memory);
        Self {
            settings,
            batch_sizes: Vec::new(),
            batches_done: 0,
            non_finite: NonFinite::default(),
        }
    }

    /// Moves on to where `record` says, unless that was for other settings.
    pub fn resume(&mut self, record: &ArrayFile<'_>, output: &Path) -> Result<()> {
        let mut earlier = Settings(record.all_metadata());
        let non_finite = NonFinite::take(&mut earlier);
        self.settings.expect_same(&earlier.without(&[DONE, SIZES]), || {
            error!(InvalidArgument, "cannot resume {}: it was begun differently", output.display())
                .help("repeat the first command, or run without --resume to start again")
        })?;
        let done = earlier.get(DONE).and_then(|text| text.parse().ok());
        let sizes = earlier.get(SIZES).and_then(|text| serde_json::from_str::<Vec<_>>(text).ok());
        (self.batches_done, self.batch_sizes) =
            done.zip(sizes.filter(|sizes| !sizes.contains(&0))).ok_or_else(|| damaged(output))?;
        self.non_finite = non_finite;
        Ok(())
    }

    /// Replaces the record at `path` in one step.
    pub fn save(&self, path: &Path, store: &Store, totals: &Totals) -> Result<()> {
        let mut settings = self.settings.clone();
        settings.set(DONE, self.batches_done);
        settings.set(SIZES, serde_json::json!(self.batch_sizes));
        self.non_finite.record(&mut settings);
        let entries =
            totals.variables.iter().map(|(name, total)| Ok((&**name, store.ty(*total)?, *total)));
        let entries = entries.collect::<Result<Vec<_>>>()?;
        write_arrays(path, entries.into_iter(), &settings.pairs(), |total| store.get(total))
    }
}

pub(super) fn restore(
    totals: &Totals,
    store: &mut Store,
    record: &ArrayFile<'_>,
    output: &Path,
) -> Result<()> {
    let names = record.names();
    totals.variables.iter().try_for_each(|(name, total)| match names.contains(name) {
        true => store.set(*total, &record.read(name)?),
        false => Err(damaged(output)),
    })
}

pub(super) fn damaged(output: &Path) -> crate::Error {
    error!(Format, "the record of how far {} has come is damaged", output.display())
        .help("run without --resume to start again")
}
