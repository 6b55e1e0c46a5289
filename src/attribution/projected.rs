//! Scores from projected gradients, which are streamed from disk and multiplied on the device in `f64`.

use std::ops::Range;

use super::index::Index;
use super::ranking::{Extremes, Listing};
use super::scoring::PROJECTED_DAMPING;
use super::stage::stage;
use super::survey::Survey;
use super::table::Table;
use super::whitening::{Panels, Whitening};
use super::work::Work;
use super::{Method, Scoring};
use crate::array::{Array, DType};
use crate::data::Examples;
use crate::error::Result;
use crate::extract::{Budget, Job, Journal, Loaded, Pass, Projection, overlap};
use crate::graph::Tensor;
use crate::per_example::ProjectionMap;
use crate::runtime::{Program, Store};

/// The most rows that are multiplied at a time.
const MAX_BLOCK: usize = 1024;

/// Of the memory beside the whitening, the rankings get half and the blocks of rows a quarter.
const RANKINGS_SHARE: usize = 2;
const BLOCKS_SHARE: usize = 4;

/// Refuses a second moment that could not be held, before any time is spent on projecting.
pub(super) fn open_store(job: &Job, scoring: &Scoring, dimensions: usize) -> Result<Store> {
    let store = job.open_store()?;
    if scoring.method == Some(Method::Preconditioned) {
        Panels::fitting(&Budget::new(job, &store), dimensions)?;
    }
    Ok(store)
}

pub(super) struct Projections {
    pub training: Index,
    /// With those of them that will have no scores.
    pub queries: Option<(Index, Survey)>,
}

pub(super) fn project(work: &mut Work<'_>, queries: Option<&Examples>) -> Result<Projections> {
    let (dimensions, seed) = work.scoring.projection();
    let projection = Projection { map: ProjectionMap::default(), dimensions, seed };
    let queries = project_queries(&mut work.loaded, work.journal, queries, projection)?;
    let pass = Pass { name: "projection", examples: work.training, indices: work.share, sums: &[] };
    Ok(Projections {
        training: Index::compute(&mut work.loaded, work.journal, &pass, projection)?,
        queries,
    })
}

pub(super) fn project_queries(
    loaded: &mut Loaded<'_>,
    journal: &Journal<'_>,
    queries: Option<&Examples>,
    projection: Projection,
) -> Result<Option<(Index, Survey)>> {
    let Some(examples) = queries else { return Ok(None) };
    let index = Index::of_queries(loaded, journal, examples, projection)?;
    let survey = index.survey()?;
    survey.report_queries(index.len())?;
    Ok(Some((index, survey)))
}

impl Projections {
    /// Takes the model's store, whose memory is now better spent on the scores.
    pub fn rank(
        &self,
        job: &Job,
        model_store: Store,
        scoring: &Scoring,
        table: &mut Table<'_>,
    ) -> Result<Survey> {
        let _stage = stage("scoring");
        let device = model_store.device();
        drop(model_store);
        let store = Store::with_options(device, job.options())?;
        let budget = Budget::new(job, &store);
        let similarity = Similarity::new(scoring.method_used(), scoring.damping_used());
        let mut scorer = Scorer::new(job, store, budget, similarity, &self.training)?;
        let share = scoring.share_of(self.training.len());
        match &self.queries {
            Some((queries, survey)) => {
                let listing = Listing::new(scoring.listed_at_each_end(), self.training.len());
                scorer.rank_queries(
                    share.clone(),
                    listing,
                    queries,
                    |query, extremes| match survey.is_zero(query) {
                        true => Ok(()),
                        false => table.write_query(query, extremes),
                    },
                )?;
            }
            None => scorer.rank_own(share.clone(), table)?,
        }
        scorer.survey.not_finite.retain(|example| share.contains(example));
        Ok(scorer.survey)
    }
}

/// Gives `keep` each query's ranking by what is nearest to the method of `scoring`. The model stays loaded.
pub(super) fn shortlist(
    loaded: &mut Loaded<'_>,
    scoring: &Scoring,
    training: &Index,
    queries: &Index,
    listing: Listing,
    keep: impl FnMut(usize, Extremes) -> Result<()>,
) -> Result<()> {
    let _stage = stage("choosing candidates");
    // This frees the memory of the model's plans.
    loaded.store.truncate(loaded.store.variables().iter().count())?;
    let budget = Budget::new(loaded.job, loaded.store).reserving(loaded.reserved);
    let store = Store::with_options(loaded.store.device(), loaded.job.options())?;
    // --damping is for the exact scores.
    let similarity = Similarity::new(scoring.method_used(), None);
    Scorer::new(loaded.job, store, budget, similarity, training)?.rank_queries(
        0..training.len(),
        listing,
        queries,
        keep,
    )
}

/// How two projections make a score.
#[derive(Clone, Copy, PartialEq)]
enum Similarity {
    Dot,
    Cosine,
    Preconditioned { damping: f64 },
}

impl Similarity {
    fn new(method: Method, damping: Option<f64>) -> Self {
        match method {
            Method::Dot => Self::Dot,
            Method::Cosine => Self::Cosine,
            Method::Preconditioned | Method::Ekfac | Method::Replay => {
                Self::Preconditioned { damping: damping.unwrap_or(PROJECTED_DAMPING) }
            }
        }
    }
}

/// A projected training set, ready to be scored. It needs no model.
struct Scorer<'a> {
    job: &'a Job,
    store: Store,
    training: &'a Index,
    survey: Survey,
    whitening: Option<Whitening>,
    is_cosine: bool,
    /// What the whitening leaves.
    budget: Budget,
    /// How many rows are multiplied at a time.
    block: usize,
}

impl<'a> Scorer<'a> {
    /// `store` is empty.
    fn new(
        job: &'a Job,
        mut store: Store,
        budget: Budget,
        similarity: Similarity,
        training: &'a Index,
    ) -> Result<Self> {
        let survey = training.survey()?;
        let panels = match similarity {
            Similarity::Preconditioned { .. } => {
                Some(Panels::fitting(&budget, training.dimensions())?)
            }
            Similarity::Dot | Similarity::Cosine => None,
        };
        let budget = budget.reserving(panels.as_ref().map_or(0, Panels::bytes));
        let block = block_rows(budget.room() / BLOCKS_SHARE, training.dimensions());

        let mut whitening = None;
        if let (Some(panels), Similarity::Preconditioned { damping }) = (panels, similarity) {
            let sum = Whitening::sum(&mut store, &panels, training, block)?;
            let count = training.len() - survey.not_finite.len();
            sum.invert(&mut store, count, damping)?;
            whitening = Some(sum);
        }
        let is_cosine = similarity == Similarity::Cosine;
        Ok(Self { job, store, training, survey, whitening, is_cosine, budget, block })
    }

    /// Writes the score with itself of each example in a `share`.
    fn rank_own(&mut self, share: Range<usize>, table: &mut Table<'_>) -> Result<()> {
        let Self { job, store, training, whitening, .. } = self;
        let mut squares = Program::new(|g, [rows]| {
            let mut rows = rows.cast(DType::F64);
            if let Some(whitening) = whitening {
                rows = whitening.apply(g, rows);
            }
            [rows.square().sum_over(1)]
        });
        let mut scores = Vec::with_capacity(share.len());
        let device = store.device();
        let compute = |(_, rows): (_, Array)| squares.run(store, rows);
        overlap(device, training.blocks(share.clone(), self.block), compute, |[block]| {
            scores.extend(block.to_vec::<f64>());
            job.report_progress(scores.len(), share.len());
            Ok(())
        })?;
        table.write_own(share.zip(scores))
    }

    /// Gives `write` each query's ranking of a `share` of the examples, in a pass for each block of queries.
    fn rank_queries(
        &mut self,
        share: Range<usize>,
        listing: Listing,
        queries: &Index,
        mut write: impl FnMut(usize, Extremes) -> Result<()>,
    ) -> Result<()> {
        let at_once = listing.queries_at_once(&self.budget, RANKINGS_SHARE)?.min(self.block);
        let (block, is_cosine) = (self.block, self.is_cosine);
        let Self { job, store, training, whitening, .. } = self;
        let mut prepare = Program::new(|g, [rows]| {
            let rows = widened(rows, is_cosine);
            // Whitening the queries twice spares whitening the training set at all.
            match whitening {
                Some(whitening) => [whitening.apply_transposed(g, whitening.apply(g, rows))],
                None => [rows],
            }
        });
        let mut products =
            Program::new(|_, [prepared, rows]| [prepared.matmul(widened(rows, is_cosine).t())]);

        let device = store.device();
        for group in queries.blocks(0..queries.len(), at_once) {
            let (group, rows) = group?;
            let [prepared] = prepare.run(store, rows)?;
            let mut rankings: Vec<_> = group.clone().map(|_| Extremes::new(listing)).collect();
            let compute =
                |(examples, rows)| Ok((examples, products.run(store, (&prepared, rows))?));
            let keep = |(examples, [scores]): (Range<usize>, [Array; 1])| {
                let lines = scores.as_slice::<f64>()?.chunks(examples.len());
                for (extremes, line) in rankings.iter_mut().zip(lines) {
                    for (&score, example) in line.iter().zip(examples.clone()) {
                        extremes.add(score, example);
                    }
                }
                Ok(())
            };
            overlap(device, training.blocks(share.clone(), block), compute, keep)?;
            for (query, extremes) in group.clone().zip(rankings) {
                write(query, extremes)?;
            }
            job.report_progress(group.end, queries.len());
        }
        Ok(())
    }
}

/// How many rows of this many dimensions can be worked on in `bytes`.
fn block_rows(bytes: usize, dimensions: usize) -> usize {
    // A row is held twice as it is read, and about three times in `f64`.
    let for_rows = bytes / (dimensions * (2 * size_of::<f32>() + 3 * size_of::<f64>()));
    // A block of queries and one of examples give a square of scores, and two of those are held.
    let for_scores = (bytes / (2 * size_of::<f64>())).isqrt();
    for_rows.min(for_scores).clamp(1, MAX_BLOCK)
}

/// In `f64`, and for a cosine, of length 1 unless they are zero.
fn widened(rows: Tensor<'_>, is_cosine: bool) -> Tensor<'_> {
    let rows = rows.cast(DType::F64);
    if !is_cosine {
        return rows;
    }
    let norms = rows.square().sum_over(1).sqrt().unsqueeze(1);
    rows / norms.eq(0.0).select(1.0, norms)
}
