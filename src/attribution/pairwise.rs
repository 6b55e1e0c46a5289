//! Scores every query with every training example, from whole gradients.
//!
//! The queries take *turns*. A turn has a pass over the training set for each part of the layers,
//! and a score is the sum of what those passes give.

use std::ops::Range;

use super::directions::{Directions, Form, Recipe};
use super::norms::norms;
use super::ranking::{Extremes, Listing};
use super::stage::stage;
use super::survey::Survey;
use super::table::Table;
use super::work::Work;
use super::{details, parts};
use crate::array::ArrayFile;
use crate::data::Examples;
use crate::error::Result;
use crate::extract::{Budget, Pass, Rows, Settings};
use crate::per_example::Layer;

/// The rankings get this part of the memory.
const RANKINGS_SHARE: usize = 4;
/// With this many queries in a turn, its products run at full speed.
const ENOUGH_QUERIES: usize = 128;
/// More are of use only until their products take this many times as long as a forward pass.
const PRODUCTS_TO_MODEL: usize = 32;
/// A turn's scores are on disk until it ends, at 4 bytes for each query, example and part.
const MAX_QUERIES: usize = 2048;
/// How many scores are read back at a time.
const SCORES_AT_ONCE: usize = 1 << 16;

/// The queries, once it is known which can be scored.
pub(super) struct Queries<'a> {
    pub examples: &'a Examples,
    pub norms: Vec<f64>,
    listing: Listing,
    /// How many rankings there is memory for.
    at_once: usize,
}

impl<'a> Queries<'a> {
    /// Names those that will have no scores, and sets memory aside for the rankings.
    pub fn survey(work: &mut Work<'_>, examples: &'a Examples) -> Result<Self> {
        let listing = Listing::new(work.scoring.listed_at_each_end(), work.training.len());
        let budget = Budget::new(work.loaded.job, work.loaded.store);
        let at_once = work.journal.choice("rankings", || {
            Ok(listing.queries_at_once(&budget, RANKINGS_SHARE)?.min(examples.len()))
        })?;
        work.loaded.reserved += at_once * listing.bytes_per_query();
        budget.impose(work.loaded.store, work.loaded.reserved);

        let norms = norms(work, "queries", examples, &Vec::from_iter(0..examples.len()))?;
        Survey::of_norms(&norms).report_queries(examples.len())?;
        Ok(Self { examples, norms, listing, at_once })
    }

    fn has_scores(&self, query: usize) -> bool {
        self.norms[query].is_finite() && self.norms[query] > 0.0
    }
}

pub(super) struct Pairwise<'a> {
    pub queries: &'a Queries<'a>,
    pub recipe: Recipe<'a>,
    /// For cosines, those of the training examples. The recipe divides by the queries'.
    pub norms: Option<Vec<f64>>,
    /// What [`parts::room`] gave.
    pub room: usize,
}

/// What a turn comes to.
struct Ranked {
    rankings: Vec<Extremes>,
    not_finite: Vec<usize>,
}

impl Pairwise<'_> {
    /// Writes each query's ranking.
    pub fn rank(&self, work: &mut Work<'_>, table: &mut Table<'_>) -> Result<Survey> {
        let count = self.queries.examples.len();
        let turns = count.div_ceil(self.queries_in_a_turn(work));
        let mut not_finite = Vec::new();
        for turn in 0..turns {
            let queries = turn * count / turns..(turn + 1) * count / turns;
            let ranked = self.turn(work, queries.clone())?;
            not_finite.extend(ranked.not_finite);
            not_finite.sort_unstable();
            not_finite.dedup();
            for (query, extremes) in queries.clone().zip(ranked.rankings) {
                if self.queries.has_scores(query) {
                    table.write_query(query, extremes)?;
                }
            }
            self.add_shares(work, table, queries)?;
        }
        Ok(Survey { not_finite, ..Survey::default() })
    }

    /// As many as are of use, if the largest layer has room for them.
    fn queries_in_a_turn(&self, work: &Work<'_>) -> usize {
        let Recipe { layers, forms, .. } = &self.recipe;
        let positions = layers.iter().map(|layer| layer.positions).max().unwrap_or(0).max(1);
        let model = positions * work.loaded.store.bytes() / size_of::<f32>();
        let each: usize = layers.iter().zip(forms).map(|(layer, form)| form.elements(layer)).sum();
        let useful = (PRODUCTS_TO_MODEL * model / each.max(1)).clamp(ENOUGH_QUERIES, MAX_QUERIES);
        let fits = |&queries: &usize| {
            (0..layers.len()).all(|layer| self.recipe.bytes(layer, queries) <= self.room)
        };
        let most =
            work.candidates.map_or(useful, |it| it.queries_in_a_pass(work.share.len()).min(useful));
        Vec::from_iter(1..=most.min(self.queries.at_once)).partition_point(fits).max(1)
    }

    fn turn(&self, work: &mut Work<'_>, queries: Range<usize>) -> Result<Ranked> {
        let name = format!("rankings-{}", queries.start);
        let rankings = queries.clone().map(|_| Extremes::new(self.queries.listing)).collect();
        let mut ranked = Ranked { rankings, not_finite: Vec::new() };
        if ranked.restore(work, &name, self.queries.listing)? {
            return Ok(ranked);
        }
        let bytes = (0..self.recipe.layers.len()).map(|it| self.recipe.bytes(it, queries.len()));
        let candidates = work.candidates.map(|all| all.of(queries.clone()));
        let examples = candidates.as_deref().unwrap_or(work.share);
        let mut products = Vec::new();
        for layers in parts::split(bytes, self.room) {
            products.push(parts::scoped(work, |work| {
                self.pass(work, examples, queries.clone(), layers)
            })?);
        }
        self.add_up(work, examples, queries.clone(), &products, &mut ranked)?;

        // The rankings take the place of the scores on disk, if they are much smaller.
        let is_last = queries.end == self.queries.examples.len();
        if !is_last && self.queries.listing.bytes_per_query() < examples.len() {
            ranked.save(work, &name, self.queries.listing)?;
            products.into_iter().for_each(Rows::remove);
        }
        Ok(ranked)
    }

    fn pass(
        &self,
        work: &mut Work<'_>,
        examples: &[usize],
        queries: Range<usize>,
        layers: Range<usize>,
    ) -> Result<Rows> {
        let name = &format!("products-{}-{}", queries.start, layers.start);
        let inverse = self.recipe.load(&mut work.loaded, layers.clone())?;
        let directions =
            Directions::zeros(&mut work.loaded, &self.recipe, queries, layers.clone())?;
        parts::scoped(work, |work| directions.fill(work, "directions", layers, inverse.as_ref()))?;
        let _stage = stage("scoring");
        let pass = Pass { name, examples: work.training, indices: examples, sums: &[] };
        work.gradient_rows(&pass, |_, gradients| directions.products(gradients, inverse.as_ref()))
    }

    /// Computes the directions again, for the few `queries` whose scores a report splits among tokens.
    fn add_shares(
        &self,
        work: &mut Work<'_>,
        table: &mut Table<'_>,
        queries: Range<usize>,
    ) -> Result<()> {
        let Some(last) =
            queries.clone().rfind(|&it| details::wants_shares(work.loaded.objective, table, it))
        else {
            return Ok(());
        };
        let Recipe { layers, .. } = self.recipe;
        let recipe = &Recipe { forms: vec![Form::Dense; layers.len()], ..self.recipe };
        let for_factors = || (0..layers.len()).map(|layer| recipe.bytes(layer, 0));
        let each = parts::bytes(layers.iter().map(Layer::elements).sum(), 0);
        let spare = self.room.saturating_sub(for_factors().max().unwrap_or(0));
        if spare < each {
            tracing::warn!("a report will lack the tokens' shares: raise --memory to have them");
            table.listed.scope.queries_with_shares = 0;
            return Ok(());
        }
        let at_once = (spare / each).min(last + 1 - queries.start);
        for first in (queries.start..=last).step_by(at_once) {
            let group = first..(first + at_once).min(last + 1);
            parts::scoped(work, |work| {
                let all =
                    Directions::zeros(&mut work.loaded, recipe, group.clone(), 0..layers.len())?;
                for part in parts::split(for_factors(), self.room - at_once * each) {
                    parts::scoped(work, |work| {
                        let inverse = recipe.load(&mut work.loaded, part.clone())?;
                        all.fill(work, "shares", part, inverse.as_ref())
                    })?;
                }
                details::add_shares(&mut work.loaded, work.training, table, group, |g, position| {
                    all.by_parameter(g, position)
                })
            })?;
        }
        Ok(())
    }

    /// Ranks the `examples` by the sum of each part's `products`.
    fn add_up(
        &self,
        work: &Work<'_>,
        examples: &[usize],
        queries: Range<usize>,
        products: &[Rows],
        ranked: &mut Ranked,
    ) -> Result<()> {
        let width = queries.len();
        let at_once = SCORES_AT_ONCE.div_ceil(width);
        for (block, examples) in examples.chunks(at_once).enumerate() {
            let mut sums = vec![0f64; examples.len() * width];
            for rows in products {
                let part = rows.read(block * at_once..block * at_once + examples.len())?;
                for (sum, &product) in sums.iter_mut().zip(part.as_slice::<f32>()?) {
                    *sum += f64::from(product);
                }
            }
            for (&example, sums) in examples.iter().zip(sums.chunks(width)) {
                let scores = (queries.clone().zip(sums))
                    .filter(|&(query, _)| self.queries.has_scores(query))
                    .filter(|&(query, _)| work.candidates.is_none_or(|it| it.has(query, example)))
                    .map(|(query, &sum)| (query, self.score(sum, example)));
                if scores.clone().any(|(_, score)| !score.is_finite()) {
                    ranked.not_finite.push(example);
                    continue;
                }
                for (query, score) in scores {
                    ranked.rankings[query - queries.start].add(score, example);
                }
            }
        }
        Ok(())
    }

    fn score(&self, product: f64, example: usize) -> f64 {
        match self.norms.as_ref().map(|norms| norms[example]) {
            None => product,
            Some(0.0) => 0.0,
            Some(norm) if norm.is_finite() => product / norm,
            Some(_) => f64::NAN,
        }
    }
}

const NOT_FINITE: &str = "not_finite";

impl Ranked {
    /// As a score and an index for each place in each ranking, with NaN in those that are empty.
    fn save(&self, work: &mut Work<'_>, name: &str, listing: Listing) -> Result<()> {
        let mut values = Vec::new();
        for (before, extremes) in self.rankings.iter().enumerate() {
            values.extend(extremes.kept().flat_map(|kept| [kept.score, kept.index as f64]));
            values.resize((before + 1) * 2 * listing.places(), f64::NAN);
        }
        let mut notes = Settings::default();
        notes.set(NOT_FINITE, serde_json::json!(self.not_finite));
        parts::scoped(work, |work| {
            let variable = work.loaded.store.state(name, values)?;
            work.journal.save(name, notes, work.loaded.store, &[variable])
        })
    }

    /// Whether an earlier job had saved them.
    fn restore(&mut self, work: &mut Work<'_>, name: &str, listing: Listing) -> Result<bool> {
        let Some(notes) = work.journal.restore(name, work.loaded.store, &[])? else {
            return Ok(false);
        };
        self.not_finite = notes.json(NOT_FINITE).unwrap_or_default();
        let values = ArrayFile::open(&work.journal.path(name))?.read_verified(name)?;
        let rankings = values.as_slice::<f64>()?.chunks(2 * listing.places());
        for (extremes, places) in self.rankings.iter_mut().zip(rankings) {
            places.chunks(2).for_each(|place| extremes.add(place[0], place[1] as usize));
        }
        Ok(true)
    }
}
