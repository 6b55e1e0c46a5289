//! Tests whether the scores predict what training again does.
//!
//! A derivative is exact for a small enough change, but dropping an example may be far too large a one. So the
//! run is repeated once without a hundredth of its examples, whose scores should add up to each loss's change.

use super::group::Scored;
use crate::attribution::roughness::Roughness;
use crate::attribution::stage::stage;
use crate::error::{ErrorKind, Result};
use crate::primitive::Stream;
use crate::train::Recorded;

const ONE_IN: usize = 100;
/// The sets of examples that show how large a predicted change usually is. One of them is dropped.
const CANDIDATES: usize = 15;
/// The standard deviation of a normal distribution, over the median of its magnitude.
const DEVIATIONS_PER_MEDIAN: f64 = 1.48;
/// What rounding alone may move a loss by, as a share of it or of 1.
const ROUNDING: f64 = 8.0 * f32::EPSILON as f64;
/// Stands for any larger miss, or a loss that is not finite.
const HOPELESS: f64 = 1e6;

/// A miss is a share of the prediction, or of a usual one if that is larger.
///
/// `retrain` gives the losses after a run without some examples.
pub(super) fn measure(
    scored: &Scored,
    retrain: impl FnOnce(&[usize]) -> Result<Vec<f64>>,
) -> Result<Roughness> {
    let _stage = stage("testing the scores");
    let candidates: Vec<_> = (0..CANDIDATES).map(|it| subset(scored.scores[0].len(), it)).collect();
    let predicted = |query: usize, dropped: &[usize]| -> f64 {
        dropped.iter().map(|&example| scored.scores[query][example]).sum()
    };
    let usual = |query| {
        let sizes = candidates.iter().map(|dropped| predicted(query, dropped).abs());
        (DEVIATIONS_PER_MEDIAN * median(sizes.collect())).max(f64::MIN_POSITIVE)
    };
    let usual: Vec<_> = (0..scored.scores.len()).map(usual).collect();

    // Scores that happen to cancel would be put to no test.
    let strength = |dropped: &[usize]| -> f64 {
        let share =
            |(query, usual): (usize, &f64)| (predicted(query, dropped).abs() / usual).min(1.0);
        usual.iter().enumerate().map(share).sum()
    };
    let dropped = candidates.iter().max_by(|a, b| strength(a).total_cmp(&strength(b)));
    let dropped = dropped.expect("there are candidates");
    let missing_by = |miss| Roughness { dropped: dropped.len(), miss };
    let losses = match retrain(dropped) {
        Err(error) if error.kind() == ErrorKind::NotFinite => return Ok(missing_by(HOPELESS)),
        outcome => outcome?,
    };

    let mut misses = Vec::new();
    for (query, (&before, after)) in scored.losses.iter().zip(losses).enumerate() {
        let predicted = predicted(query, dropped);
        let error = (after - before - predicted).abs() - ROUNDING * before.abs().max(1.0);
        let miss = if error <= 0.0 { 0.0 } else { error / predicted.abs().max(usual[query]) };
        misses.push(miss.min(HOPELESS));
    }
    Ok(missing_by(median(misses)))
}

pub(super) fn report(run: &Recorded, roughness: Roughness) {
    let advice = run.smoothing_advice();
    if roughness.is_smooth() {
        tracing::info!("{roughness}");
    } else if roughness.is_usable() {
        tracing::info!("{roughness}\nhelp: {advice}");
    } else {
        tracing::warn!("{roughness}\nhelp: {advice}");
    }
}

/// A random hundredth of the examples, in rising order.
fn subset(examples: usize, number: usize) -> Vec<usize> {
    let mut chosen = Stream::new(0).named("dropped").numbered(number as u64).permutation(examples);
    chosen.truncate(examples.div_ceil(ONE_IN));
    chosen.shrink_to_fit();
    chosen.sort_unstable();
    chosen
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
