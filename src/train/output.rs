//! All that a run writes. Of several ranks, only the first does.

use std::fs;
use std::time::{Duration, Instant};

use super::curves;
use super::guarantee::Guarantee;
use super::metrics::{self, Log, Metrics};
use super::network::Network;
use super::record::{Record, read_json, write, write_json};
use super::state::State;
use super::workspace::{CHECKPOINT, LEDGER, METRICS, RECORD, Workspace};
use crate::array::{ArrayFile, unreadable};
use crate::error::{Error, Result, error};
use crate::extract::{Settings, Watch};
use crate::runtime::Store;

const GUARANTEE: &str = "privacy.json";
const CURVES: &str = "training.html";

/// State is saved after this long, or else so seldom that saving takes a fiftieth of the time.
const SAVE_INTERVAL: Duration = Duration::from_millis(500);
const WORK_FOR_EACH_SAVE: u32 = 50;

pub(super) struct Output<'a> {
    workspace: &'a Workspace,
    /// The files that the run reads.
    watch: &'a Watch,
    pub record: Record,
    log: Log,
    next_save: Instant,
}

impl<'a> Output<'a> {
    /// Carries on from the workspace's progress if the run is to `resume`, and else starts afresh.
    pub fn open(
        workspace: &'a Workspace,
        watch: &'a Watch,
        settings: &Settings,
        resume: bool,
    ) -> Result<Self> {
        let record = starting_record(workspace, settings, resume)?;
        let log = Log::open(workspace.path(METRICS))?;
        Ok(Self { workspace, watch, record, log, next_save: Instant::now() })
    }

    /// Loads what an earlier run saved. Returns whether that had weights.
    pub fn restore(&self, store: &mut Store, state: &State) -> Result<bool> {
        let damaged = |error| start_again(self.workspace, error);
        let (checkpoint, ledger) = (self.workspace.path(CHECKPOINT), self.workspace.path(LEDGER));
        if checkpoint.exists() {
            state.load(store, &checkpoint).map_err(damaged)?;
        }
        if ledger.exists() {
            let file = ArrayFile::open(&ledger).map_err(damaged)?;
            store.record_steps_of(&file).map_err(damaged)?;
        }
        Ok(checkpoint.exists())
    }

    /// Forgets the metrics of all but the first `done` steps.
    pub fn rewind(&mut self, done: usize) -> Result<()> {
        self.log.truncate(done)
    }

    pub fn save_record(&self) -> Result<()> {
        write_json(&self.workspace.path(RECORD), &self.record)
    }

    pub fn save_ledger(&self, store: &Store) -> Result<()> {
        store.save_variables(self.workspace.path(LEDGER), &[])
    }

    /// Logs a step, and saves the state after it if that is due.
    pub fn add_step(
        &mut self,
        store: &Store,
        state: &State,
        metrics: &Metrics,
        is_last: bool,
    ) -> Result<()> {
        self.log.add(metrics)?;
        let start = Instant::now();
        if is_last || start >= self.next_save {
            // A checkpoint vouches for the data so far, and for the metrics of its steps.
            self.watch.check()?;
            self.log.sync()?;
            self.workspace.forget_earlier_run();
            state.save(store, &self.workspace.path(CHECKPOINT))?;
            let pause = SAVE_INTERVAL.max(start.elapsed() * WORK_FOR_EACH_SAVE);
            self.next_save = Instant::now() + pause;
        }
        Ok(())
    }

    pub fn publish(
        self,
        store: &Store,
        network: &Network,
        guarantee: Option<Guarantee>,
    ) -> Result<()> {
        let log = self.workspace.path(METRICS);
        let page = curves::page(&metrics::read(&log)?, &self.record.settings(), guarantee);
        self.workspace.publish(self.record, |folder| {
            network.save(store, folder)?;
            write(&folder.join(METRICS), &fs::read(&log).map_err(|it| unreadable(&log, it))?)?;
            write(&folder.join(CURVES), page.as_bytes())?;
            if let Some(guarantee) = guarantee {
                write_json(&folder.join(GUARANTEE), &guarantee)?;
            }
            // Saving copies from the model's files.
            self.watch.check()
        })
    }
}

/// The last loss on the evaluation data, and what was spent, as the finished result has them.
pub(super) fn figures(
    workspace: &Workspace,
    is_private: bool,
) -> Result<(Option<f64>, Option<Guarantee>)> {
    let result = &workspace.destination;
    let eval_loss = metrics::read(&result.join(METRICS))?.last().and_then(|last| last.eval_loss);
    Ok((eval_loss, is_private.then(|| read_json(&result.join(GUARANTEE))).transpose()?))
}

/// Whether the run to resume has its result already.
pub(super) fn is_finished(workspace: &Workspace, settings: &Settings) -> Result<bool> {
    if workspace.has_progress() {
        return Ok(false);
    }
    let Some(earlier) = workspace.finished()? else { return Ok(false) };
    let same = settings.expect_same(&earlier.settings(), || {
        error!(
            InvalidArgument,
            "cannot resume {}: it was made differently",
            workspace.name.display()
        )
        .help("give -o another name, or run without --resume to replace it")
    });
    match same {
        // The run to resume was to replace this result, and stopped before it saved anything.
        Err(_) if workspace.was_abandoned => Ok(false),
        same => same.map(|()| true),
    }
}

/// The record of the run to resume, or else a new one in a workspace with no progress.
fn starting_record(workspace: &Workspace, settings: &Settings, resume: bool) -> Result<Record> {
    let name = workspace.name.display();
    if workspace.has_progress() {
        if resume {
            let earlier = Record::read(&workspace.path(RECORD));
            let earlier = earlier.map_err(|error| start_again(workspace, error))?;
            settings.expect_same(&earlier.settings(), || {
                error!(InvalidArgument, "cannot resume {name}: it was begun differently")
                    .help("repeat the first command, or give -o another name")
            })?;
            return Ok(earlier);
        }
        if workspace.path(LEDGER).exists() {
            return Err(error!(InvalidArgument, "an unfinished run has spent privacy on {name}")
                .help(format_args!(
                    "carry on with --resume; or, if nothing of it was shown or kept, delete {}",
                    workspace.folder().display()
                )));
        }
        tracing::warn!("starting {name} again; --resume would carry on");
        workspace.set_aside()?;
    }
    workspace.discard()?;
    Ok(Record::new(settings))
}

fn start_again(workspace: &Workspace, error: Error) -> Error {
    error.help(format_args!("to start again, delete {}", workspace.folder().display()))
}
