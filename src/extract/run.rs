//! An extraction from start to end.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use super::batches::Batches;
use super::budget::{Budget, rows_in_transit, warn_if_loading_exceeded_memory};
use super::file::Gradients;
use super::gram::{Blocks, mirror};
use super::journal::{Journal, damaged};
use super::layout::{Contents, Layout};
use super::measure::{Measure, Totals, contents, footprint};
use super::non_finite::NonFinite;
use super::objective::Objective;
use super::pending::Pending;
use super::progress::{Progress, RowsChecksum};
use super::settings::Settings;
use super::watch::changed;
use super::writer::Writer;
use super::{Job, Output, OutputKind, Request, annotations};
use crate::array::Array;
use crate::data::Examples;
use crate::error::{Bytes, Error, ErrorKind, Result, error};
use crate::runtime::{Store, overlap};

/// The name of an extraction's one pass in its journal.
const ENTRY: &str = "extraction";

const FIRST_SAVE: Duration = Duration::from_millis(100);
/// Progress is saved after this long, or else so seldom that saving takes a hundredth of the time.
const SAVE_INTERVAL: Duration = Duration::from_millis(500);
const WORK_FOR_EACH_SAVE: u32 = 100;

/// What a finished file of gradients or scores covers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The number of examples.
    pub examples: usize,
    /// How many of them an earlier run had done.
    pub resumed: usize,
    /// How many have a loss or a gradient that is not finite. Sums and means leave them out.
    pub non_finite_count: usize,
    /// The indices in the dataset of the first 100 of those.
    pub non_finite: Vec<usize>,
}

impl Summary {
    pub(crate) fn new(examples: usize, resumed: usize, non_finite: NonFinite) -> Self {
        Self {
            examples,
            resumed,
            non_finite_count: non_finite.count,
            non_finite: non_finite.listed,
        }
    }
}

impl Job {
    /// Computes the outputs of `request` for every example, and writes them to a safetensors file.
    ///
    /// The work goes on in the folder `PATH.partial`, which no other job can use meanwhile. The file gets
    /// its name only when whole, so a run that fails leaves any earlier file as it was. It fails if
    /// the data changes meanwhile.
    pub fn extract(&self, request: &Request, path: impl AsRef<Path>) -> Result<Summary> {
        let _span = tracing::info_span!("extract").entered();
        self.validate()?;
        request.validate()?;
        request.warn_of_unused_settings();
        let mut pending = Pending::claim(path.as_ref(), OutputKind::Gradients)?;
        let mut store = self.open_store()?;
        let (files, model_watch) = self.open_model(&pending)?;
        let model_paths = files.fingerprinted();
        let objective =
            Objective::new(files, self, &mut store).map_err(|it| model_watch.explain(it))?;
        warn_if_loading_exceeded_memory(self, &store);
        let data_paths = pending.watch_data(&self.data)?;
        let examples =
            objective.examples(&mut store, &self.data).map_err(|it| pending.explain(it))?;

        let mut settings = Settings::of_files(self, &model_paths)?;
        settings.0.extend(Settings::of_objective(self, &objective, &store)?.0);
        settings.add_data(&self.data)?;
        settings.add_examples(&examples);
        request.add_to(&mut settings, examples.len());
        // The fingerprints must be of what was read.
        model_watch.check()?;
        pending.check_inputs()?;
        if self.data.paths()? != data_paths {
            return Err(changed(&self.data.path));
        }

        if request.resume && pending.reopen().is_none() && pending.name().exists() {
            match already_finished(pending.name(), &settings) {
                // The job to resume was to replace this file, and was killed before it saved anything.
                Err(_) if pending.was_abandoned => {}
                outcome => return outcome,
            }
        }
        if let Ok(earlier) = Gradients::open_header(pending.name()) {
            settings.spare_other_shard(&earlier.settings, pending.name())?;
        }
        let journal_settings = settings.clone().with_machine(self, store.device());
        let extraction = Extraction {
            job: self,
            request,
            objective: &objective,
            examples: &examples,
            range: request.shard.map_or(0..examples.len(), |shard| shard.range(examples.len())),
            pending: &pending,
            journal: Journal::open(&pending, journal_settings, request.resume)?,
        };
        extraction.run(&mut store, &settings)
    }
}

fn already_finished(path: &Path, settings: &Settings) -> Result<Summary> {
    let Gradients { settings: earlier, non_finite, rows, .. } = Gradients::open(path)?;
    settings.expect_same(&earlier, || {
        error!(InvalidArgument, "cannot resume {}: it was made differently", path.display())
            .help("give -o another name, or run without --resume to replace it")
    })?;
    Ok(Summary::new(rows, rows, non_finite))
}

struct Extraction<'a> {
    job: &'a Job,
    request: &'a Request,
    objective: &'a Objective,
    examples: &'a Examples,
    /// The examples of this shard.
    range: Range<usize>,
    pending: &'a Pending,
    journal: Journal<'a>,
}

impl Extraction<'_> {
    fn run(&self, store: &mut Store, settings: &Settings) -> Result<Summary> {
        let Self { job, request, objective, pending, .. } = *self;
        let contents = contents(request, objective, store, self.range.len())?;
        let annotations = annotations::contents(self.examples, self.range.len())?;
        let layout = Layout::new([contents.clone(), annotations].concat(), settings)?;
        tracing::info!("{} will take {}", pending.name().display(), Bytes(layout.len() as usize));
        let beside = Totals::needs(&contents, self.range.len()) + rows_in_transit(job, &contents);
        Budget::new(job, store).impose(store, beside);

        let fit = || self.fit_batches(store, &contents);
        let batches = self.journal.batches(ENTRY, self.examples, self.range.clone(), fit)?;
        let _span = tracing::info_span!("batches", sizes = ?batches.sizes).entered();
        let totals = Totals::new(store, &contents, batches.len())?;
        let (mut progress, file) = self.restore(store, &totals, layout.len())?;
        let mut writer = Writer::new(pending, file, layout)?;
        let row_tensors = contents.len() - totals.variables.len();
        self.verify_rows(&batches, &progress, row_tensors, &mut writer)?;

        let resumed = batches.before(progress.batches_done).len();
        self.fill(store, &batches, &totals, &mut progress, &mut writer)
            .and_then(|()| self.finish(store, &batches, &totals, &progress, writer))
            .map_err(|error| self.give_up(error))?;
        Ok(Summary::new(self.range.len(), resumed, progress.non_finite))
    }

    /// Sets the totals as an earlier job left them. Returns its progress and its unfinished result, or
    /// else no progress and `len` zeros.
    fn restore(&self, store: &mut Store, totals: &Totals, len: u64) -> Result<(Progress, File)> {
        let Some(notes) = self.journal.restore(ENTRY, store, &totals.variables)? else {
            return Ok((Progress::default(), self.pending.allocate(len)?));
        };
        let progress = Progress::read(notes).ok_or_else(|| damaged(&self.journal.path(ENTRY)))?;
        let Some(file) = self.pending.reopen() else {
            return Err(self.pending.damaged_result("it cannot be opened"));
        };
        Ok((progress, file))
    }

    /// Fails unless the rows that `progress` counts as done, in the first `tensors`, are still as written.
    fn verify_rows(
        &self,
        batches: &Batches,
        progress: &Progress,
        tensors: usize,
        writer: &mut Writer<'_>,
    ) -> Result<()> {
        let mut checksum = RowsChecksum::new(0, batches, writer.find(Output::Gram.tensor_name()));
        for batch in 0..progress.batches_done.min(batches.len()) {
            let rows = rows_of(batches.get(batch), &self.range);
            for tensor in 0..tensors {
                checksum.add(batch, tensor, &writer.read_rows(tensor, &rows)?);
            }
        }
        if checksum.value() != progress.rows_checksum {
            return Err(self.pending.damaged_result("its rows do not match their checksum"));
        }
        Ok(())
    }

    fn give_up(&self, error: Error) -> Error {
        let error = self.pending.explain(error);
        // The data must change, which rules out resuming.
        if error.kind() == ErrorKind::OutOfRange {
            self.pending.discard();
        }
        match self.pending.reopen() {
            Some(_) => error.help("once that is mended, --resume carries on"),
            None => error,
        }
    }

    fn fit_batches(&self, store: &Store, contents: &Contents) -> Result<Batches> {
        let Self { job, request, objective, examples, .. } = *self;
        let totals_bytes = Totals::needs(contents, self.range.len());
        let mut budget = Budget::new(job, store).reserving(totals_bytes);
        // A Gram matrix takes a run for every two batches.
        if !request.has(Output::Gram) {
            budget = budget.within_caches(store.device());
        }
        let mut blocks = Blocks::new(objective);
        Batches::fitted(&budget, examples, self.range.clone(), |batch, fit| {
            let mut needs = footprint(objective, request, store, batch, fit)?;
            let size = batch[0].shape()[0];
            if request.has(Output::Gram) && size < examples.len() {
                needs.peak = needs.peak.max(blocks.footprint(store, batch, fit)?.peak);
                // The whole rows of this batch, and those of the last.
                needs.transfers += 2 * size * examples.len() * size_of::<f32>();
            }
            Ok(needs)
        })
    }

    /// Writes the rows of the batches that are left, and adds them to the totals.
    fn fill(
        &self,
        store: &mut Store,
        batches: &Batches,
        totals: &Totals,
        progress: &mut Progress,
        writer: &mut Writer<'_>,
    ) -> Result<()> {
        let Self { job, request, objective, examples, ref range, .. } = *self;
        let mut measure = Measure::new(objective, examples, request, totals);
        let gram = writer.find(Output::Gram.tensor_name());
        let mut blocks = gram.map(|tensor| (tensor, Blocks::new(objective)));
        let mut checksum = RowsChecksum::new(progress.rows_checksum, batches, gram);
        let device = store.device();
        let mut interval = FIRST_SAVE;
        let report = |done| job.report_progress(batches.before(done).len(), range.len());
        report(progress.batches_done);
        loop {
            let deadline = Instant::now() + interval;
            let due =
                (progress.batches_done..batches.len()).take_while(|_| Instant::now() < deadline);
            let read = due.map(|batch| Ok((batch, examples.batch(batches.get(batch))?)));
            let compute = |(batch, arrays)| {
                let indices = batches.get(batch);
                let outcome = measure.run(store, indices, arrays);
                let (mut rows, non_finite) =
                    outcome.map_err(|error| objective.blame(error, store, examples, indices))?;
                if let Some((tensor, blocks)) = &mut blocks {
                    rows[*tensor] =
                        blocks.rows(store, examples, (batches, batch), &rows[*tensor])?;
                }
                if !progress.non_finite.is_full() {
                    warn_of_non_finite(&non_finite);
                }
                progress.non_finite.add(&NonFinite::of(non_finite));
                progress.batches_done += 1;
                report(progress.batches_done);
                Ok((batch, rows))
            };
            overlap(device, read, compute, |(batch, tensors): (usize, Vec<Array>)| {
                let rows = rows_of(batches.get(batch), range);
                for (tensor, values) in tensors.iter().enumerate() {
                    writer.write_rows(tensor, &rows, values)?;
                    checksum.add(batch, tensor, values.as_slice()?);
                }
                Ok(())
            })?;
            if progress.batches_done >= batches.len() {
                return Ok(());
            }
            let start = Instant::now();
            writer.sync()?;
            progress.rows_checksum = checksum.value();
            self.journal.save(ENTRY, progress.notes(), store, &totals.variables)?;
            interval = SAVE_INTERVAL.max(start.elapsed() * WORK_FOR_EACH_SAVE);
        }
    }

    fn finish(
        &self,
        store: &Store,
        batches: &Batches,
        totals: &Totals,
        progress: &Progress,
        mut writer: Writer<'_>,
    ) -> Result<()> {
        let counted = self.range.len().saturating_sub(progress.non_finite.count);
        for (name, &variable) in totals.names.iter().zip(&totals.variables) {
            let is_mean = Output::total_named(name) == Some(Output::SecondMoment);
            let divisor = if is_mean { counted.max(1) as f32 } else { 1.0 };
            let tensor = writer.find(name).expect("it is in the file");
            let total = store.get(variable)?;
            if let Ok(sums) = total.as_slice::<f64>() {
                writer.write_each(tensor, sums.iter().map(|&sum| sum as f32 / divisor))?;
            } else {
                let sums = total.as_slice::<f32>()?;
                writer.write_each(tensor, sums.iter().map(|sum| sum / divisor))?;
            }
        }
        if let Some(gram) = writer.find(Output::Gram.tensor_name()) {
            mirror(&mut writer, gram, batches)?;
        }
        annotations::write(&mut writer, self.examples, self.range.clone())?;
        writer.finish(&progress.non_finite)
    }
}

/// Where these examples lie in the file of a `shard`.
fn rows_of(examples: &[usize], shard: &Range<usize>) -> Vec<usize> {
    examples.iter().map(|example| example - shard.start).collect()
}

fn warn_of_non_finite(examples: &[usize]) {
    match examples {
        [] => {}
        [example] => tracing::warn!("example {example} has a loss or gradient that is not finite"),
        _ => tracing::warn!("examples {examples:?} have a loss or gradient that is not finite"),
    }
}
