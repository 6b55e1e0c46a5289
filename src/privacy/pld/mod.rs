//! The accountant that composes whole privacy loss distributions.
//!
//! Every grid gives an upper bound on epsilon, so the grid is refined until the bound stops improving
//! or the work reaches a fixed limit.

mod composition;
mod step;

use composition::Composition;
use step::{Loss, Neighbour};

use super::Phase;
use super::phase::total_steps;

/// The share of delta that is set aside for each of: the steps' tails, the total's tail, and rounding.
const RESERVE: f64 = 1e-4;
/// Refining stops when it changes epsilon by less than this share. The error left is far less.
const TOLERANCE: f64 = 5e-3;
const FIRST_POINTS: f64 = 64.0;
/// Beyond this many points a search for powers costs more than it gains, so the last ones are kept.
const MOST_SEARCHED_POINTS: f64 = 65536.0;
/// The most points of one transform, and of all steps' grids together.
const MOST_POINTS: usize = 1 << 21;
/// The most points of all phases' transforms together.
const MOST_WORK: usize = 1 << 26;

/// An upper bound on epsilon, which is infinite if no grid within the limits can hold the problem.
pub(super) fn epsilon(phases: &[Phase], delta: f64) -> f64 {
    // Rounding errors grow with the power that a spectrum is raised to.
    if total_steps(phases) > u32::MAX as usize {
        return f64::INFINITY;
    }
    let removed = one_way(phases, delta, Neighbour::Removed, 0.0);
    removed.max(one_way(phases, delta, Neighbour::Added, removed))
}

/// Does not try to get below `good_enough`.
fn one_way(phases: &[Phase], delta: f64, neighbour: Neighbour, good_enough: f64) -> f64 {
    let log_tail = RESERVE.ln() + delta.ln();
    let log_step_tail = log_tail - (total_steps(phases) as f64).ln();
    let losses: Vec<_> =
        phases.iter().map(|phase| Loss::new(phase, neighbour, log_step_tail)).collect();
    let widths = || losses.iter().map(Loss::width);

    let width: f64 = widths().sum();
    let finest = (width / MOST_POINTS as f64).max(1e-12);
    let mut interval = (widths().fold(0.0, f64::max) / FIRST_POINTS).max(finest);
    let most_points = MOST_POINTS.min(MOST_WORK / phases.len());
    let mut best = f64::INFINITY;
    let mut last_powers = None;
    while interval >= finest {
        let parts = losses.iter().map(|loss| loss.discretise(interval)).collect();
        let delta = delta * (1.0 - 3.0 * RESERVE);
        let composition = Composition { parts, interval, delta, log_tail };
        let powers = match last_powers {
            Some(powers) if width / interval > MOST_SEARCHED_POINTS => powers,
            Some(_) | None => composition.best_powers(),
        };
        last_powers = Some(powers);
        let window = composition.window(powers);
        if window.points > most_points {
            break;
        }
        let epsilon = composition.epsilon(window).max(0.0);
        let settled = (best - epsilon).max(interval) < TOLERANCE * epsilon;
        best = best.min(epsilon);
        if settled || best <= good_enough {
            break;
        }
        let has_room = 4 * window.points <= most_points && interval >= 4.0 * finest;
        interval /= if has_room { 4.0 } else { 2.0 };
    }
    best
}
