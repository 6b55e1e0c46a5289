//! Scoring from a projection that `extract` saved.

use super::index::Index;
use super::output::Output;
use super::projected::{self, Projections};
use super::work::Work;
use super::{Scoring, details, queries, rescored};
use crate::error::{Result, error};
use crate::extract::{Gradients, Job, Loaded, Objective, Pending, Settings, Summary, Watch};
use crate::runtime::Store;

pub(super) fn score(
    job: &Job,
    scoring: &Scoring,
    saved: &Gradients<'_>,
    pending: &Pending,
) -> Result<Summary> {
    if job.data.labels.is_some() && scoring.data.is_none() {
        tracing::warn!("--labels has no effect on a saved projection: see --query-labels");
    }
    if job.data.id.is_some() && saved.settings.get("id").is_none() {
        let name = job.data.path.display();
        tracing::warn!("--id names only the queries: {name} was extracted without it");
    }
    let training = Index::open(saved, scoring, job.data.limit)?;
    match &scoring.data {
        Some(data) => {
            rescore(&rescored::job_on(data, job, saved)?, scoring, saved, training, pending)
        }
        None => score_projections(
            &job.with_defaults(&saved.settings)?,
            scoring,
            saved,
            training,
            pending,
        ),
    }
}

fn score_projections(
    job: &Job,
    scoring: &Scoring,
    saved: &Gradients<'_>,
    training: Index,
    pending: &Pending,
) -> Result<Summary> {
    let mut store = projected::open_store(job, scoring, training.dimensions())?;
    let (objective, model_watch) = objective_of(saved, job, &mut store, pending)?;
    let mut loaded = Loaded::within_budget(job, &objective, &mut store);
    let queries = match scoring.query_source() {
        Some(source) => Some(queries::open_for_saved(&mut loaded, source, saved)?),
        None => None,
    };
    let queries = queries.as_ref();
    model_watch.check()?;
    // Only the queries may have settled this.
    expect_same(saved, &Settings::of_objective(job, &objective, &store)?, &["class_axis"])?;

    let mut settings = saved.settings.clone();
    scoring.add_to(&mut settings, training.len(), queries)?;
    let settings = &settings;
    let device = store.device();
    let examples = scoring.share_of(training.len()).len();
    let id_of = &|example| saved.id(example);
    let output = Output { job, scoring, pending, device, settings, examples, id_of, queries };
    output.write(move |journal, table| {
        let mut loaded = Loaded { job, objective: &objective, store: &mut store, reserved: 0 };
        let projected =
            projected::project_queries(&mut loaded, journal, queries, training.projection)?;
        let survey =
            Projections { training, queries: projected }.rank(job, store, scoring, table)?;
        // Ranking took the model's memory, so the queries' predictions load it anew.
        if queries.is_some() && table.listed.rows().next().is_some() {
            let store = &mut Store::with_options(device, job.options())?;
            let objective = &objective.again(job, store)?;
            let mut loaded = Loaded { job, objective, store, reserved: 0 };
            details::add_predictions(&mut loaded, None, queries, table)?;
        }
        Ok(survey)
    })
}

/// `job` names the training data.
fn rescore(
    job: &Job,
    scoring: &Scoring,
    saved: &Gradients<'_>,
    index: Index,
    pending: &Pending,
) -> Result<Summary> {
    // The record has one seed, so the index's also draws EK-FAC's sample.
    let scoring = &scoring.clone().seed(index.projection.seed);
    let mut store = job.open_store()?;
    let (objective, model_watch) = objective_of(saved, job, &mut store, pending)?;
    let mut loaded = Loaded::within_budget(job, &objective, &mut store);
    let training = &rescored::open_training(&mut loaded, saved)?;
    let source = scoring.query_source().expect("--data needs --query");
    let queries = &queries::open(&mut loaded, source, training.schema())?;
    model_watch.check()?;
    let own = Settings::of_objective(job, &objective, loaded.store)?;
    expect_same(saved, &own, &["class_axis"])?;

    let device = loaded.store.device();
    let mut settings = saved.settings.clone();
    settings.0.extend(own.0);
    settings.add_source(&job.data);
    scoring.add_to(&mut settings, index.len(), Some(queries))?;
    let settings = &settings;
    let share = &Vec::from_iter(scoring.share_of(index.len()));
    let examples = share.len();
    let id_of = &|example| saved.id(example);
    let output =
        Output { job, scoring, pending, device, settings, examples, id_of, queries: Some(queries) };
    output.write(|journal, table| {
        let loaded = Loaded { job, objective: &objective, store: &mut store, reserved: 0 };
        let work = Work { loaded, journal, scoring, settings, training, share, candidates: None };
        let survey = rescored::rank_queries(work, index, queries, table)?;
        let mut loaded = Loaded { job, objective: &objective, store: &mut store, reserved: 0 };
        details::add_predictions(&mut loaded, Some(training), Some(queries), table)?;
        Ok(survey)
    })
}

/// The job's objective, if a query's gradient under it can be compared with a saved projection.
fn objective_of(
    saved: &Gradients<'_>,
    job: &Job,
    store: &mut Store,
    pending: &Pending,
) -> Result<(Objective, Watch)> {
    // This comes first, as another model may not even have the parameters that the file names.
    let (files, watch) = job.open_model(pending)?;
    let own = Settings::of_files(job, &files.fingerprinted())?;
    expect_same(saved, &own, &["model_fingerprint", "preparation_fingerprint"])?;
    let objective = Objective::new(files, job, store).map_err(|error| watch.explain(error))?;
    let own = Settings::of_objective(job, &objective, store)?;
    expect_same(saved, &own, &["parameters", "loss", "output", "normalize"])?;
    Ok((objective, watch))
}

fn expect_same(saved: &Gradients<'_>, own: &Settings, keys: &[&str]) -> Result<()> {
    own.only(keys).expect_same(&saved.settings.only(keys), || {
        error!(InvalidArgument, "{} was projected differently", saved.arrays.path().display())
            .help("use the model and flags that it was extracted with, or extract it again")
    })
}
