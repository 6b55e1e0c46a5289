//! The settings of a private run's steps.

use super::batches::Splitting;
use super::discretion::discreetly;
use super::guarantee::Privacy;
use super::network::Network;
use super::ranks::Ranks;
use super::recipe::Recipe;
use crate::data::Examples;
use crate::error::Result;
use crate::extract::{Job, resized};
use crate::optim::Optimizer;
use crate::privacy::{PrivateOptimizer, PrivateOptions};
use crate::runtime::{Device, Program, Store};

const MOST_AT_A_TIME: usize = 64;
/// A batch of texts spreads over about this many lengths, each of which pads its own micro-batch.
const USUAL_LENGTHS: usize = 8;
/// The tokens in a micro-batch that keep a device busy. More would only take memory.
const CPU_TOKENS: usize = 512;
const GPU_TOKENS: usize = 4096;

/// Those of an optimiser whose budget covers the `inherited` steps on record and all those of the recipe.
pub(super) fn options(
    optimizer: Optimizer,
    recipe: &Recipe,
    privacy: Privacy,
    inherited: usize,
    splitting: Splitting,
) -> PrivateOptions {
    PrivateOptimizer::around(optimizer)
        .expected_batch_size(recipe.batch_size)
        .sample_rate(privacy.sample_rate)
        .clip_norm(privacy.clip)
        .budget(privacy.epsilon, privacy.delta, inherited.saturating_add(recipe.steps))
        .micro_batch_size(splitting.most)
        .micro_batch_tokens(splitting.tokens())
}

/// A micro-batch's size decides how its gradients are rounded. So it depends on the length of its own
/// texts, and not on the longest in the data.
pub(super) fn splitting(
    job: &Job,
    store: &mut Store,
    ranks: &mut Ranks,
    network: &Network,
    data: &Examples,
    recipe: &Recipe,
    privacy: Privacy,
) -> Result<Splitting> {
    let mut sum_bytes = 0;
    for &parameter in &network.parameters {
        sum_bytes += store.ty(parameter)?.len() * size_of::<f64>();
    }
    let budget = ranks.budget(job, store)?.reserving(sum_bytes);
    budget.impose(store, 0);
    // Micro-batches are dealt out whole, so there must be enough for every rank.
    let share = recipe.batch_size.div_ceil(ranks.place.size);
    let has_texts = data.padded_length(0) > 0;
    let own = match job.batch_size {
        // To refuse the longest text would tell its length.
        Some(size) if has_texts => size.min(share),
        None if has_texts => {
            let tokens = if store.device() == Device::Cpu { CPU_TOKENS } else { GPU_TOKENS };
            let most = (recipe.batch_size / USUAL_LENGTHS).clamp(1, MOST_AT_A_TIME.min(share));
            return Ok(Splitting::of_tokens(tokens, most));
        }
        given => {
            let sample = discreetly(&job.data, || data.batch(&[0]))?;
            let mut sums = Program::dynamic(|g, batch| {
                let draws = g.arange(batch[0].extent(0));
                network.per_example(g, batch, draws).clipped_sum(privacy.clip)
            });
            let most = share.min(given.unwrap_or(MOST_AT_A_TIME));
            let footprint = |size, fit| sums.footprint(store, &resized(&sample, size)?, fit);
            budget.batch_size(most, footprint)?
        }
    };
    Ok(Splitting::of_size(ranks.least(store, own)?))
}
