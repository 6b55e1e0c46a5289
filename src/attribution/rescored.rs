//! Scoring the best candidates of a saved projection again, from their whole gradients.

use super::candidates::Candidates;
use super::index::Index;
use super::projected;
use super::ranking::Listing;
use super::survey::Survey;
use super::table::Table;
use super::work::Work;
use super::{Method, ekfac, exact};
use crate::data::{Examples, Source};
use crate::error::{Error, Result, error};
use crate::extract::{Budget, Gradients, Job, Loaded, Settings, data_fingerprint};

/// At each end, a query has this many candidates for each example that it lists, and at least
/// `MIN_CANDIDATES`.
const CANDIDATES_FOR_EACH: usize = 10;
const MIN_CANDIDATES: usize = 100;

/// The settings that decide which examples are read from the data's files.
const READING: [&str; 5] = ["target", "columns", "ignore", "classes", "max_length"];
/// Of what the files only point to. Earlier releases did not record them.
const CONTENTS: [&str; 2] = ["images_fingerprint", "chat_fingerprint"];

/// `job` with `data` in place of the projection, if those are the files that were projected.
pub(super) fn job_on(data: &Source, job: &Job, saved: &Gradients<'_>) -> Result<Job> {
    if saved.settings.get("data_fingerprint") != Some(&data_fingerprint(data)?) {
        let help = match (saved.settings.get("data"), saved.settings.get("labels")) {
            (Some(data), Some(labels)) => format!("give {data:?} and --labels {labels:?}"),
            (Some(data), None) => format!("give {data:?}"),
            (None, _) => "give the files that it was extracted from".to_owned(),
        };
        return Err(
            not_its_data(data, saved).help(format_args!("{help}, unchanged, or extract it again"))
        );
    }
    let mut job = job.clone();
    job.data = data.clone().limit(saved.rows);
    // An --id that the projection lacks names only the queries.
    job.data.id = None;
    job.data.target = job.data.target.or(saved.settings.get("target").map(str::to_owned));
    job.data.encoding = saved.settings.get("encoding").map(str::to_owned);
    job.with_defaults(&saved.settings)
}

/// The examples of a job from [`job_on`], if they are read as they were for the projection.
pub(super) fn open_training(loaded: &mut Loaded<'_>, saved: &Gradients<'_>) -> Result<Examples> {
    let Loaded { job, objective, .. } = *loaded;
    let training = objective.examples(loaded.store, &job.data)?;
    let mut own = Settings::of_objective(job, objective, loaded.store)?;
    own.add_source(&job.data);
    own.add_examples(&training);
    own.set("examples", training.len());
    let recorded = CONTENTS.into_iter().filter(|key| saved.settings.get(key).is_some());
    let keys: Vec<_> = recorded.chain(READING).chain(["examples"]).collect();
    own.only(&keys).expect_same(&saved.settings.only(&keys), || {
        not_its_data(&job.data, saved).help("read it as it was read then, or extract it again")
    })?;
    Ok(training)
}

fn not_its_data(data: &Source, saved: &Gradients<'_>) -> Error {
    let (data, index) = (data.path.display(), saved.arrays.path().display());
    error!(InvalidArgument, "{data} is not the data that {index} was extracted from")
}

/// Writes each query's ranking of those of its candidates that are in this shard.
pub(super) fn rank_queries(
    mut work: Work<'_>,
    index: Index,
    queries: &Examples,
    table: &mut Table<'_>,
) -> Result<Survey> {
    let wanted = work.scoring.listed_at_each_end().saturating_mul(CANDIDATES_FOR_EACH);
    let at_each_end = wanted.max(MIN_CANDIDATES);
    if 2 * at_each_end.min(index.len()) >= index.len() {
        return rank_exactly(&mut work, queries, table);
    }
    let listing = Listing::new(at_each_end, index.len());
    let own = work.scoring.share_of(index.len());
    let mut not_finite = index.survey()?.not_finite;
    not_finite.retain(|example| own.contains(example));
    let candidates = choose(&mut work, index, queries, listing)?.within(own);
    let share = &candidates.of(0..queries.len());
    let mut work = Work { share, candidates: Some(&candidates), ..work };
    not_finite.extend(rank_exactly(&mut work, queries, table)?.not_finite);
    not_finite.sort_unstable();
    not_finite.dedup();
    Ok(Survey { not_finite, ..Survey::default() })
}

fn choose(
    work: &mut Work<'_>,
    training: Index,
    queries: &Examples,
    listing: Listing,
) -> Result<Candidates> {
    let Work { ref mut loaded, journal, scoring, .. } = *work;
    // They are held three times while they are saved.
    let bytes = Candidates::bytes(queries.len(), listing);
    Budget::new(loaded.job, loaded.store)
        .expect_room("with the model, the list of candidates", bytes.saturating_mul(3))
        .map_err(|error| error.help("lower --top, give fewer queries, or raise --memory"))?;
    loaded.reserved = 3 * bytes;
    let candidates = Candidates::choose(journal, queries.len(), listing, |keep| {
        let queries = Index::of_queries(loaded, journal, queries, training.projection)?;
        projected::shortlist(loaded, scoring, &training, &queries, listing, keep)
    })?;
    loaded.reserved = bytes;
    Ok(candidates)
}

fn rank_exactly(work: &mut Work<'_>, queries: &Examples, table: &mut Table<'_>) -> Result<Survey> {
    match work.scoring.method_used() {
        Method::Ekfac => ekfac::rank_queries(work, queries, table),
        _ => exact::rank_queries(work, queries, table),
    }
}
