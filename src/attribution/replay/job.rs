//! Scoring by replay, from the run's folder to the table.

use super::group::{Groups, Scored};
use super::retraining;
use super::terms::Terms;
use crate::attribution::output::Output;
use crate::attribution::ranking::{Extremes, Listing};
use crate::attribution::scoring::Scoring;
use crate::attribution::survey::Survey;
use crate::attribution::table::Table;
use crate::attribution::{details, queries};
use crate::data::Examples;
use crate::error::Result;
use crate::extract::{Budget, Job, Journal, Loaded, Pending, Settings, Summary, fingerprint};
use crate::runtime::Store;
use crate::train::{Recorded, Replay, Wanted};

/// A query's score for every token may take this part of the memory.
const TOKENS_SHARE: usize = 16;

pub(in crate::attribution) fn score(
    given: &Job,
    scoring: &Scoring,
    pending: &Pending,
) -> Result<Summary> {
    let (run, mut store) = Recorded::open(given)?;
    let job = &run.job;
    let objective = run.objective();
    let training = run.examples();
    pending.spare(objective.paths.iter().chain(&job.data.labels))?;
    let (files, result_watch) = given.open_model(pending)?;
    let mut settings = Settings::of_files(given, &files.fingerprinted())?;
    drop(files);

    let source = scoring.query_source().expect("only queries are scored by replay");
    let mut loaded = Loaded::within_budget(job, objective, &mut store);
    let queries = &queries::open(&mut loaded, source, training.schema())?;
    settings.0.extend(Settings::of_objective(job, objective, &store)?.0);
    settings.0.extend(run.settings().only(&["data_fingerprint"]).0);
    settings.set("run_fingerprint", fingerprint(&[run.record_path()])?);
    settings.add_source(&job.data);
    settings.add_examples(training);
    scoring.add_to(&mut settings, training.len(), Some(queries))?;

    let settings = &settings;
    let device = store.device();
    let examples = training.len();
    let id_of = &|example| training.id(example);
    let output =
        Output { job, scoring, pending, device, settings, examples, id_of, queries: Some(queries) };
    output.write(|journal, table| {
        let outcome = rank(&run, &mut store, scoring, queries, journal, table);
        // A file that changed is the better thing to report, whatever came of it.
        run.check_inputs()?;
        result_watch.check()?;
        // Training stops at an example that is not finite, so a finished run has none.
        outcome.map(|()| Survey::default())
    })
}

fn rank(
    run: &Recorded,
    store: &mut Store,
    scoring: &Scoring,
    queries: &Examples,
    journal: &Journal<'_>,
    table: &mut Table<'_>,
) -> Result<()> {
    let examples = run.examples().len();
    let listing = Listing::new(scoring.listed_at_each_end(), examples);
    let mut share = Vec::from_iter(scoring.share_of(queries.len()));
    let by_token = journal.choice("tokens", || Ok(splits_among_tokens(run, store, table)))?;
    let terms = &Terms::new(run.examples(), by_token);
    let bytes_each = Groups::bytes_per_query(terms) + listing.bytes_per_query();
    let wanted = Wanted { queries, count: share.len(), bytes_each, by_token };
    let mut replay = Replay::new(run, store, journal, wanted)?;

    // Of every query, so that a shard fails only where the whole job would.
    replay.load_result(store)?;
    let norms = (0..queries.len()).map(|query| replay.query_norm(store, query));
    let norms = norms.collect::<Result<Vec<_>>>()?;
    Survey::of_norms(&norms).report_queries(queries.len())?;
    share.retain(|&query| norms[query].is_finite() && norms[query] > 0.0);

    let at_once = replay.queries_at_once();
    let groups = Groups::new(run, store, journal, terms, at_once)?;
    for (position, group) in share.chunks(at_once).enumerate() {
        let Scored { losses, scores: of_terms } = groups.score(&mut replay, store, group)?;
        let scores = of_terms.iter().map(|it| terms.sums(it)).collect();
        let scored = Scored { losses, scores };
        if position == 0 {
            let retrain = |dropped: &[usize]| replay.losses_without(store, dropped, group);
            let roughness =
                journal.choice("roughness", || retraining::measure(&scored, retrain))?;
            retraining::report(run, roughness);
            table.listed.roughness = Some(roughness);
        }
        for (place, &query) in group.iter().enumerate() {
            let mut extremes = Extremes::new(listing);
            for (example, &score) in scored.scores[place].iter().enumerate() {
                extremes.add(score, example);
            }
            table.write_query(query, extremes)?;
            if by_token {
                let shares = |example| &of_terms[place][terms.of(example)];
                details::add_known_shares(run.objective(), run.examples(), table, query, shares)?;
            }
        }
    }
    replay.load_result(store)?;
    drop(replay);
    let mut loaded = Loaded::within_budget(&run.job, run.objective(), store);
    details::add_predictions(&mut loaded, Some(run.examples()), Some(queries), table)
}

/// Whether each token gets a weight of its own, so that a report can show its share of a score.
fn splits_among_tokens(run: &Recorded, store: &Store, table: &Table<'_>) -> bool {
    if table.listed.scope.queries_with_shares == 0 || !details::has_token_losses(run.objective()) {
        return false;
    }
    let bytes = Groups::bytes_per_query(&Terms::new(run.examples(), true));
    let fits = bytes <= Budget::new(&run.job, store).room() / TOKENS_SHARE;
    if !fits {
        tracing::warn!("a report will lack the tokens' shares: raise --memory to have them");
    }
    fits
}
