//! One pass over a dataset, which shows its progress and can be resumed.

use std::time::Instant;

use super::Job;
use super::batches::Batches;
use super::budget::{Budget, warn_if_loading_exceeded_memory};
use super::journal::Journal;
use super::objective::Objective;
use super::pending::START_AGAIN;
use super::rows::Rows;
use super::settings::Settings;
use crate::array::{Array, DType};
use crate::data::Examples;
use crate::error::{Result, error};
use crate::graph::{Graph, Tensor, Variable};
use crate::per_example::PerExample;
use crate::runtime::{Program, Store, overlap};

/// A job whose model is loaded.
pub(crate) struct Loaded<'a> {
    pub job: &'a Job,
    pub objective: &'a Objective,
    pub store: &'a mut Store,
    /// The bytes that the job keeps beside its batches.
    pub reserved: usize,
}

pub(crate) struct Pass<'a> {
    /// No other pass of the job has it, and it is fit for a file's name.
    pub name: &'a str,
    pub examples: &'a Examples,
    /// Those that it takes, in rising order.
    pub indices: &'a [usize],
    /// The variables that it assigns, which are saved with its progress.
    pub sums: &'a [Variable],
}

/// How far a pass has come.
#[derive(Default)]
struct PassProgress {
    batches: usize,
    width: usize,
    checksum: u64,
}

impl<'a> Loaded<'a> {
    /// Has the store keep its plans within the job's memory.
    pub fn within_budget(job: &'a Job, objective: &'a Objective, store: &'a mut Store) -> Self {
        warn_if_loading_exceeded_memory(job, store);
        Budget::new(job, store).impose(store, 0);
        Self { job, objective, store, reserved: 0 }
    }

    /// The batches in which `program` takes a pass, as they were when the job began.
    pub fn batches_of(
        &self,
        journal: &Journal<'_>,
        pass: &Pass<'_>,
        program: &mut Program<'_, Vec<Array>>,
    ) -> Result<Batches> {
        let Pass { name, examples, indices, .. } = *pass;
        journal.batches(name, examples, indices.iter().copied(), || {
            let budget = Budget::new(self.job, self.store).reserving(self.reserved);
            let budget = budget.in_proportion_to(self.store);
            let footprint = |batch: &[Array], fit| program.footprint(self.store, batch, fit);
            Batches::fitted(&budget, examples, indices.iter().copied(), footprint)
        })
    }

    /// The `rows` that come from each example's gradient, or NaN where its loss is not finite.
    pub fn gradient_rows(
        &mut self,
        journal: &Journal<'_>,
        pass: &Pass<'_>,
        rows: impl for<'g> Fn(&'g Graph, &PerExample<'g>) -> Tensor<'g> + Sync,
    ) -> Result<Rows> {
        let objective = self.objective;
        self.sweep(journal, pass, |g, batch| {
            let gradients = objective.gradients(g, batch);
            let is_finite = gradients.losses().is_finite().unsqueeze(1);
            is_finite.select(rows(g, &gradients), f64::NAN)
        })
    }

    /// Runs `body` on each batch. It gives a matrix with a row for each example, after any assigns.
    ///
    /// The rows come back in the order of the pass's indices.
    pub fn sweep(
        &mut self,
        journal: &Journal<'_>,
        pass: &Pass<'_>,
        body: impl for<'g> Fn(&'g Graph, &[Tensor<'g>]) -> Tensor<'g> + Sync,
    ) -> Result<Rows> {
        let Self { job, objective, .. } = *self;
        let Pass { name, examples, indices, sums } = *pass;
        let _span = tracing::info_span!("pass", name).entered();
        let mut program = Program::dynamic(|g, batch| vec![body(g, batch).cast(DType::F32)]);
        let batches = self.batches_of(journal, pass, &mut program)?;

        let mut progress = match journal.restore(name, self.store, sums)? {
            Some(notes) => PassProgress::read(&notes).ok_or_else(|| pass.damaged())?,
            None => PassProgress::default(),
        };
        let file = journal.file(&format!("{name}.rows"))?;
        let mut rows = Rows::new(file, 0, indices.len(), progress.width);
        let written = pass.positions(batches.before(progress.batches));
        if rows.checksum(&written).ok() != Some(progress.checksum) {
            return Err(pass.damaged());
        }

        let device = self.store.device();
        let report = |done| job.report_progress(batches.before(done).len(), indices.len());
        report(progress.batches);
        while progress.batches < batches.len() {
            let first = progress.batches;
            let next_save = journal.next_save(self.store, sums)?;
            let due = (first..batches.len())
                .take_while(|&batch| batch == first || Instant::now() < next_save);
            let read = due.map(|batch| Ok((batch, examples.batch(batches.get(batch))?)));
            let compute = |(batch, arrays): (usize, Vec<Array>)| {
                let outcome = program.run(self.store, &arrays);
                let blame =
                    |error| objective.blame(error, self.store, examples, batches.get(batch));
                let values = outcome.map_err(blame)?.remove(0);
                report(batch + 1);
                Ok((batch, values))
            };
            overlap(device, read, compute, |(batch, values)| {
                progress.checksum ^= rows.write(&pass.positions(batches.get(batch)), &values)?;
                progress.width = rows.width;
                progress.batches += 1;
                Ok(())
            })?;
            if Instant::now() >= next_save {
                rows.sync()?;
                journal.save(name, progress.notes(), self.store, sums)?;
            }
        }
        Ok(rows)
    }
}

impl Pass<'_> {
    fn positions(&self, examples: &[usize]) -> Vec<usize> {
        examples.iter().map(|&example| self.indices.partition_point(|&it| it < example)).collect()
    }

    fn damaged(&self) -> crate::Error {
        error!(Format, "what was saved of the pass `{}` is damaged", self.name).help(START_AGAIN)
    }
}

impl PassProgress {
    fn notes(&self) -> Settings {
        let mut notes = Settings::default();
        notes.set("batches", self.batches);
        notes.set("width", self.width);
        notes.set("checksum", self.checksum);
        notes
    }

    fn read(notes: &Settings) -> Option<Self> {
        Some(Self {
            batches: notes.json("batches")?,
            width: notes.json("width")?,
            checksum: notes.json("checksum")?,
        })
    }
}
