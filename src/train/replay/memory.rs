//! Shares out a replay's memory among its queries, its micro-batches and its checkpoints.

use serde::{Deserialize, Serialize};

use super::adjoints::{self, Pullback};
use super::recorded::Recorded;
use super::schedule::checkpoints_for;
use crate::error::Result;
use crate::extract::{Budget, resized};
use crate::runtime::{Fit, Footprint, Program, Store};

/// With this many, what the queries share is a small part of the time, and more only take longer to compile.
const MOST_QUERIES: usize = 8;
/// With less memory than it takes to repeat no step more often than this, a replay is refused.
const MOST_REPEATS: usize = 16;
/// About what the compiled plans themselves take, for texts of several lengths.
const PLANS_BYTES: usize = 32 << 20;
/// Checkpoints that are not needed take no more than this, or than the rest of the job does.
const MODEST_BYTES: usize = 128 << 20;
/// The checkpoints before and after the step that is being undone.
const IN_USE: usize = 2;

/// How many examples run at a time, which decides the scores' last bits.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Sizes {
    pub forward: usize,
    pub backward: usize,
    /// The most that a plan takes at those sizes.
    working_bytes: usize,
}

pub(super) struct Memory<'a> {
    pub run: &'a Recorded,
    pub checkpoint_bytes: usize,
    /// What the caller keeps for each query that is replayed.
    pub query_bytes: usize,
    pub by_token: bool,
}

impl Memory<'_> {
    /// How many of `count` queries go back through the run together.
    pub fn queries_at_once(&self, store: &Store, count: usize) -> Result<usize> {
        let budget = Budget::new(&self.run.job, store);
        // A query's adjoints are as large as a checkpoint, and so is what a step makes of them.
        let each = self.checkpoint_bytes / 4 * 9 + self.query_bytes;
        let least = self.checkpoints_bytes(MOST_REPEATS);
        let what = format!("with the model, a replay of {} steps", self.run.steps());
        budget.expect_room(&what, least + self.checkpoint_bytes + each).map_err(|error| {
            error.help("raise --memory, use --method ekfac, or train an adapter with --lora-rank")
        })?;
        let most = ((budget.room() - least) / 3 / each).clamp(1, MOST_QUERIES);
        Ok(count.div_ceil(count.div_ceil(most).max(1)).max(1))
    }

    /// The run's own size, unless a smaller one is asked for or leaves needed room for checkpoints.
    pub fn sizes(
        &self,
        store: &mut Store,
        pullback: &mut Pullback<'_>,
        queries: usize,
    ) -> Result<Sizes> {
        let Recorded { job, network, recipe, record, .. } = self.run;
        let data = self.run.examples();
        let longest = (0..data.len()).max_by_key(|&example| data.padded_length(example));
        let specimen = data.batch(&[longest.expect("a dataset has an example")])?;
        let feeds = |size: usize, by_token: bool| {
            let (draws, weights) = (vec![0i64; size].into(), vec![1f32; size].into());
            adjoints::feeds(draws, weights, resized(&specimen, size)?, by_token)
        };

        let mut job = job.clone();
        let mut own = record.micro_batch_size.unwrap_or(1).min(recipe.batch_size);
        if network.mixes_examples() {
            own = recipe.batch_size;
            job = job.batch_size(own);
        }
        let budget = || Budget::new(&job, store).reserving(queries * self.query_bytes);
        let least = self.checkpoints_bytes(MOST_REPEATS);
        let wished = self.checkpoints_bytes(2).min(budget().room() / 2).max(least);
        let (tight, ample) = (budget().reserving(least), budget().reserving(wished));
        tight.impose(store, 0);

        let of_update = (queries + 1) * self.checkpoint_bytes;
        let mut footprint =
            |size, fit| pullback.gradient.footprint(store, feeds(size, self.by_token)?, fit);
        if job.batch_size.is_none_or(|size| size >= own) {
            let usual = total(footprint(own, Fit::Unlimited)?);
            if usual <= ample.room() {
                return Ok(Sizes {
                    forward: own,
                    backward: own,
                    working_bytes: usual.max(of_update),
                });
            }
        }
        let backward = ample.batch_size(own, &mut footprint);
        let backward = backward.or_else(|_| tight.batch_size(own, &mut footprint))?;
        let of_gradient = total(footprint(backward, Fit::Budget)?);
        let mut sizes =
            Sizes { forward: backward, backward, working_bytes: of_gradient.max(of_update) };

        // At the run's own size, the steps repeat bit for bit.
        let mut step = Program::dynamic(|g, it| network.gradients(g, &it[2..], it[0], it[1]).1);
        let of_step = total(step.footprint(store, feeds(own, false)?, Fit::Unlimited)?);
        if of_step <= tight.room() {
            sizes.forward = own;
            sizes.working_bytes = sizes.working_bytes.max(of_step);
        }
        Ok(sizes)
    }

    /// How many checkpoints to keep. The store's plans are then held to what those leave.
    pub fn capacity(&self, store: &mut Store, sizes: Sizes, queries: usize) -> usize {
        let budget = Budget::new(&self.run.job, store).reserving(queries * self.query_bytes);
        let slack = budget.room() / 32 + PLANS_BYTES.min(budget.room() / 3);
        let spare = (budget.room() - slack).saturating_sub(sizes.working_bytes);
        let states = self.run.steps() + 1;
        // One at every step would save only one more training, however much memory that took.
        let modest = (store.bytes() + sizes.working_bytes).max(MODEST_BYTES);
        let wished = (modest / self.checkpoint_bytes)
            .clamp(checkpoints_for(states, 2), checkpoints_for(states, 1));
        let capacity = (spare / self.checkpoint_bytes)
            .saturating_sub(IN_USE)
            .clamp(checkpoints_for(states, MOST_REPEATS), wished);
        budget.impose(store, (capacity + IN_USE) * self.checkpoint_bytes);
        capacity
    }

    fn checkpoints_bytes(&self, repeats: usize) -> usize {
        let checkpoints = checkpoints_for(self.run.steps() + 1, repeats) + IN_USE;
        checkpoints.saturating_mul(self.checkpoint_bytes)
    }
}

fn total(footprint: Footprint) -> usize {
    footprint.peak.saturating_add(footprint.transfers)
}
