//! A scoring job from start to end.

use std::path::Path;

use super::output::Output;
use super::work::Work;
use super::{Method, Scoring, details, ekfac, exact, projected, queries, replay, saved, suspects};
use crate::error::Result;
use crate::extract::{Gradients, Job, Loaded, Objective, OutputKind, Pending, Settings, Summary};
use crate::runtime::Store;

impl Job {
    /// Scores the job's data, as the set that its model was trained on, and writes a CSV file.
    /// Beside it goes `PATH.pergrad`, which a [report](crate::report) and a [merge](super::merge) read.
    ///
    /// In place of the data, the job may name a file with [`Output::Projection`](crate::extract::Output).
    /// The loss, the columns, the parameters and the normalisation then default to that file's.
    ///
    /// An example that is not finite gets no score, nor does a query whose gradient is zero. The summary
    /// counts the training examples.
    pub fn score(&self, scoring: &Scoring, path: impl AsRef<Path>) -> Result<Summary> {
        let _span = tracing::info_span!("score").entered();
        self.validate()?;
        scoring.validate()?;
        Gradients::expect_finished(&self.data.path)?;
        let mut pending = Pending::claim(path.as_ref(), OutputKind::Scores)?;
        pending.watch_data(&self.data)?;
        for data in scoring.query_source().into_iter().chain(&scoring.data) {
            pending.watch_data(data)?;
        }
        pending.watch(scoring.factors.as_slice())?;

        let outcome = match Gradients::open_if_one(&self.data.path)? {
            Some(saved) => saved::score(self, &scoring.for_index()?, &saved, &pending),
            None if scoring.method == Some(Method::Replay) => {
                replay::score(self, &scoring.for_data()?, &pending)
            }
            None => score_data(self, &scoring.for_data()?, &pending),
        };
        outcome.map_err(|error| pending.explain(error))
    }
}

fn score_data(job: &Job, scoring: &Scoring, pending: &Pending) -> Result<Summary> {
    let mut store = projected::open_store(job, scoring, scoring.projection().0)?;
    let (files, model_watch) = job.open_model(pending)?;
    let mut settings = Settings::of_files(job, &files.fingerprinted())?;
    let mut objective =
        Objective::new(files, job, &mut store).map_err(|it| model_watch.explain(it))?;
    let mut loaded = Loaded::within_budget(job, &objective, &mut store);
    let training = &objective.examples(loaded.store, &job.data)?;
    let queries = match scoring.query_source() {
        Some(source) => Some(queries::open(&mut loaded, source, training.schema())?),
        None => None,
    };
    let queries = queries.as_ref();
    settings.0.extend(Settings::of_objective(job, &objective, &store)?.0);
    settings.add_data(&job.data)?;
    settings.add_examples(training);
    scoring.add_to(&mut settings, training.len(), queries)?;
    model_watch.check()?;

    let settings = &settings;
    let share = &Vec::from_iter(scoring.share_of(training.len()));
    let id_of = &|example| training.id(example);
    let device = store.device();
    let examples = share.len();
    let output = Output { job, scoring, pending, device, settings, examples, id_of, queries };
    output.write(move |journal, table| {
        let loaded = Loaded { job, objective: &objective, store: &mut store, reserved: 0 };
        let mut work =
            Work { loaded, journal, scoring, settings, training, share, candidates: None };
        let survey = match (scoring.method, queries) {
            (None, _) => suspects::rank(&mut work, table)?,
            (Some(Method::Preconditioned), _) => {
                let projections = projected::project(&mut work, queries)?;
                // Ranking takes the model's memory, so the predictions load it anew.
                let survey = projections.rank(job, store, scoring, table)?;
                if table.listed.rows().next().is_none() {
                    return Ok(survey);
                }
                store = Store::with_options(device, job.options())?;
                objective = objective.again(job, &mut store)?;
                survey
            }
            (Some(Method::Ekfac), None) => ekfac::rank_own(&mut work, table)?,
            (Some(Method::Ekfac), Some(queries)) => ekfac::rank_queries(&mut work, queries, table)?,
            (Some(Method::Dot | Method::Cosine), None) => exact::rank_own(&mut work, table)?,
            (Some(Method::Dot | Method::Cosine), Some(queries)) => {
                exact::rank_queries(&mut work, queries, table)?
            }
            (Some(Method::Replay), _) => {
                unreachable!("a replay loads the model that the run began with")
            }
        };
        let mut loaded = Loaded { job, objective: &objective, store: &mut store, reserved: 0 };
        details::add_predictions(&mut loaded, Some(training), queries, table)?;
        Ok(survey)
    })
}
