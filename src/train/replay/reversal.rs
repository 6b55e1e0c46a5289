//! Goes back through a run, a step at a time, for a group of queries.

use super::adjoints::{Adjoints, Pullback, feeds};
use super::memory::Memory;
use super::query::Queries;
use super::recorded::Recorded;
use super::saved;
use super::timeline::{Checkpoint, Timeline};
use crate::data::Examples;
use crate::error::Result;
use crate::extract::Journal;
use crate::graph::Variable;
use crate::runtime::Store;
use crate::train::batches::Splitting;

/// The derivatives that a replay is for.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub queries: &'a Examples,
    /// How many of those are replayed.
    pub count: usize,
    /// What the caller keeps for each while it is.
    pub bytes_each: usize,
    /// Whether each token has a weight, and not only each example.
    pub by_token: bool,
}

pub(crate) struct Replay<'a> {
    run: &'a Recorded,
    timeline: Timeline<'a>,
    queries: Queries<'a>,
    /// For as many queries as go back together.
    adjoints: Vec<Adjoints>,
    /// How many of those are in use, and the programs for so many.
    in_use: usize,
    pullback: Pullback<'a>,
    splitting: Splitting,
    by_token: bool,
    /// The state that the adjoints are those of.
    reached: Option<Checkpoint>,
    has_checked_weights: bool,
}

impl<'a> Replay<'a> {
    /// The store must be as the run began.
    pub fn new(
        run: &'a Recorded,
        store: &mut Store,
        journal: &Journal<'_>,
        wanted: Wanted<'a>,
    ) -> Result<Self> {
        let Wanted { queries, count, bytes_each: query_bytes, by_token } = wanted;
        let Recorded { network, recipe, .. } = run;
        let mut timeline = Timeline::new(run, store)?;
        let memory = Memory {
            run,
            checkpoint_bytes: timeline.checkpoint_bytes(store)?,
            query_bytes,
            by_token,
        };
        let in_use = journal.choice("queries at once", || memory.queries_at_once(store, count))?;
        let adjoints = (0..in_use).map(|query| Adjoints::new(store, &timeline, query));
        let adjoints = adjoints.collect::<Result<Vec<_>>>()?;
        let mut pullback = Pullback::new(network, &timeline, &adjoints);
        let sizes = journal.choice("sizes", || memory.sizes(store, &mut pullback, in_use))?;
        let capacity = memory.capacity(store, sizes, in_use);
        tracing::debug!(capacity, queries = in_use, sizes.forward, sizes.backward, "replay");

        let splitting = |size| Splitting::new(network, run.examples(), size, recipe.batch_size);
        timeline.begin(store, splitting(sizes.forward), capacity)?;
        Ok(Self {
            run,
            queries: Queries::new(run.objective(), queries, &timeline.statistics),
            timeline,
            adjoints,
            in_use,
            pullback,
            splitting: splitting(sizes.backward),
            by_token,
            reached: None,
            has_checked_weights: false,
        })
    }

    /// The most queries in a group.
    pub fn queries_at_once(&self) -> usize {
        self.adjoints.len()
    }

    /// Puts the weights that the run saved in the store.
    pub fn load_result(&self, store: &mut Store) -> Result<()> {
        saved::load(self.run, store, &self.queries.weights)
    }

    /// The norm of a query's gradient at the store's weights, or NaN if its loss is not finite.
    pub fn query_norm(&mut self, store: &mut Store, query: usize) -> Result<f64> {
        self.queries.norm(store, query)
    }

    /// Replays the run to its end, and starts back from there for these queries. Returns their losses.
    pub fn start(&mut self, store: &mut Store, group: &[usize]) -> Result<Vec<f64>> {
        self.resume(store, group.len(), self.run.steps())?;
        if !self.has_checked_weights {
            saved::expect_reached(self.run, store, &self.queries.weights, |store, variable| {
                self.timeline.value_at_start(store, variable)
            })?;
            self.has_checked_weights = true;
        }
        let pairs = group.iter().zip(&self.adjoints);
        pairs.map(|(&query, adjoints)| self.queries.seed(store, query, adjoints)).collect()
    }

    /// Replays the first `steps`, to go back from there with the [adjoints](Self::adjoints) in the store.
    pub fn resume(&mut self, store: &mut Store, queries: usize, steps: usize) -> Result<()> {
        if queries != self.in_use {
            self.in_use = queries;
            self.pullback =
                Pullback::new(&self.run.network, &self.timeline, &self.adjoints[..queries]);
        }
        if let Some(earlier) = self.reached.take() {
            self.timeline.recycle(earlier);
        }
        let report = |done| self.run.job.report_progress(done, steps);
        self.reached = Some(self.timeline.visit(store, steps, report)?);
        Ok(())
    }

    /// What must be saved between two steps to [resume](Self::resume) there, for so many queries.
    pub fn adjoints(&self, queries: usize) -> Vec<Variable> {
        self.adjoints[..queries].iter().flat_map(|it| it.of_state.values().copied()).collect()
    }

    /// Goes back through one more step. `add` is given a query's place in its group, an example, and
    /// the derivatives of that query's loss by the example's weight, or its tokens', in this step.
    pub fn step_back(
        &mut self,
        store: &mut Store,
        mut add: impl FnMut(usize, usize, &[f32]),
    ) -> Result<()> {
        let (recipe, data) = (&self.run.recipe, self.run.examples());
        let after = self.reached.take().expect("the replay has been started");
        let done = after.done - 1;
        let before = self.timeline.visit(store, done, |_| ())?;
        store.set(self.timeline.rate, recipe.rate(done))?;
        self.pullback.undo_update(store, &before, &after)?;
        self.timeline.recycle(after);
        self.reached = Some(before);

        for part in self.splitting.split(data, self.timeline.order.batch(done)) {
            let feeds = feeds(part.draws(), part.weights(&[]), part.read(data)?, self.by_token)?;
            recipe.seed_dropout(store, done)?;
            let derivatives = self.pullback.gradient.run(store, &feeds)?.remove(0);
            let (rows, weights) = (feeds[0].len(), feeds[1].len());
            for (place, all) in derivatives.as_slice::<f32>()?.chunks(weights).enumerate() {
                for (&example, own) in part.examples.iter().zip(all.chunks(weights / rows)) {
                    add(place, example, own);
                }
            }
        }
        Ok(())
    }

    /// The queries' losses after a run in which the examples that are `dropped`, in rising order, have
    /// the weight 0.
    pub fn losses_without(
        &mut self,
        store: &mut Store,
        dropped: &[usize],
        group: &[usize],
    ) -> Result<Vec<f64>> {
        self.timeline.train_without(store, dropped)?;
        group.iter().map(|&query| self.queries.loss(store, query)).collect()
    }
}
