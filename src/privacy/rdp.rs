//! The Rényi accountant.
//!
//! With noise `s` and sample rate `q`, a step's likelihood ratio is `1 + u`, where
//! `u = q (exp(x / s - 1 / 2s^2) - 1)` and `x` is standard normal. Its divergence of order `a` is
//! `ln E[(1 + u)^a] / (a - 1)`, and divergences add over steps. That moment can be within rounding of
//! 1, so what is computed here is its *excess* over 1, as a sum of positive terms.

use std::f64::consts::TAU;

use super::Phase;
use super::logarithms::{log_add, log_expm1, log_sum};

/// Below this noise, quadrature needs too many points, and a bound by convexity is nearly exact.
const LEAST_INTEGRATED_NOISE: f64 = 0.01;

pub(super) fn epsilon(phases: &[Phase], delta: f64) -> f64 {
    let at_order = |order: f64| {
        let each = phases.iter().map(|phase| phase.steps as f64 * log_moment(phase, order));
        let log_moment: f64 = each.sum();
        // The divergence bounds the total variation distance, which is the delta of epsilon 0.
        let negligible = -(-log_moment / (order - 1.0)).exp_m1() < delta * delta;
        if negligible { 0.0 } else { epsilon_from_moment(log_moment, order - 1.0, delta) }
    };
    orders().map(at_order).fold(f64::INFINITY, f64::min).max(0.0)
}

/// An epsilon that holds at `delta` for a privacy loss with `ln E[exp(power * loss)] = log_moment`.
pub(super) fn epsilon_from_moment(log_moment: f64, power: f64, delta: f64) -> f64 {
    (log_moment - delta.ln() - power.ln_1p()) / power - power.recip().ln_1p()
}

/// The orders that Google's `dp-accounting` tries, so that results can be compared with its.
fn orders() -> impl Iterator<Item = f64> {
    let fine = (11..110).map(|tenths| f64::from(tenths) / 10.0);
    fine.chain((11..64).chain([128, 256, 512, 1024]).map(f64::from))
}

fn log_moment(phase: &Phase, order: f64) -> f64 {
    let log_excess = if order.fract() == 0.0 {
        binomial_log_excess(phase, order as u32)
    } else if phase.noise >= LEAST_INTEGRATED_NOISE {
        integrated_log_excess(phase, order)
    } else {
        phase.sample_rate.ln() + unsampled_log_excess(phase.noise, order)
    };
    log_add(0.0, log_excess)
}

/// For a sample rate of 1.
fn unsampled_log_excess(noise: f64, order: f64) -> f64 {
    log_expm1(order * (order - 1.0) / (2.0 * noise * noise))
}

/// For a whole order, the excess is a binomial mixture of the unsampled excesses of lower orders.
fn binomial_log_excess(&Phase { noise, sample_rate, .. }: &Phase, order: u32) -> f64 {
    let log_factorial = |n: u32| libm::lgamma(f64::from(n) + 1.0);
    let term = |hits: u32| {
        let misses = order - hits;
        let ways = log_factorial(order) - log_factorial(hits) - log_factorial(misses);
        let missed = if misses == 0 { 0.0 } else { f64::from(misses) * (-sample_rate).ln_1p() };
        ways + f64::from(hits) * sample_rate.ln()
            + missed
            + unsampled_log_excess(noise, hits.into())
    };
    (2..=order).map(term).fold(f64::NEG_INFINITY, log_add)
}

/// As `E[u] = 0`, the excess is the mean of `(1 + u)^a - 1 - a u`, which is never negative.
///
/// The integrand is analytic in a strip as wide as the noise, and decays like a Gaussian, so the
/// trapezoid rule converges exponentially.
fn integrated_log_excess(&Phase { noise, sample_rate, .. }: &Phase, order: f64) -> f64 {
    const MARGIN: f64 = 10.0;
    let spacing = (noise / 2.0).clamp(0.05, 0.5);
    let points = ((order.max(2.0) / noise + 2.0 * MARGIN) / spacing) as u32;
    let integrand = |point: u32| {
        let x = f64::from(point) * spacing - MARGIN;
        let exponent = (x - 0.5 / noise) / noise;
        let u = sample_rate * exponent.exp_m1();
        let log_value = if u.abs() < 1e-5 {
            (order * (order - 1.0) / 2.0 * u * u * (1.0 + (order - 2.0) / 3.0 * u)).ln()
        } else if u < 1e20 {
            ((order * u.ln_1p()).exp_m1() - order * u).ln()
        } else {
            let log_u = sample_rate.ln() + exponent;
            order * log_u + (-order * ((1.0 - order) * log_u).exp()).ln_1p()
        };
        log_value - x * x / 2.0
    };
    let values: Vec<f64> = (0..=points).map(integrand).collect();
    log_sum(values.iter().copied()) + (spacing / TAU.sqrt()).ln()
}
