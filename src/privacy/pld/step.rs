//! The privacy loss of one step, and a pessimistic version of it on a grid.

use std::f64::consts::SQRT_2;

use crate::privacy::Phase;
use crate::privacy::logarithms::log_add;

/// How the neighbouring dataset differs from the one that was trained on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Neighbour {
    Removed,
    Added,
}

/// In units of the noise, a step's output is `N(0, 1)` without the example, and with it the mixture
/// `(1 - rate) N(0, 1) + rate N(shift, 1)`. The loss is the logarithm of the ratio of the densities.
#[derive(Clone, Copy, Debug)]
pub(super) struct Loss {
    neighbour: Neighbour,
    shift: f64,
    rate: f64,
    steps: f64,
    low: f64,
    high: f64,
}

/// A loss that is always a whole number of intervals.
pub(super) struct Discrete {
    /// The least loss, in intervals.
    pub first: i64,
    pub log_masses: Vec<f64>,
    /// How many steps have this loss.
    pub steps: f64,
}

impl Loss {
    /// Leaves out the highest losses, whose probability is at most `exp(log_tail)`.
    pub fn new(phase: &Phase, neighbour: Neighbour, log_tail: f64) -> Self {
        let (shift, rate) = (phase.noise.recip(), phase.sample_rate);
        let log_ratio = |x: f64| log_add((-rate).ln_1p(), rate.ln() + shift * (x - shift / 2.0));
        let reach = (-2.0 * log_tail).sqrt();
        let (low, high) = match neighbour {
            Neighbour::Removed => (log_ratio(-reach), log_ratio(shift + reach)),
            Neighbour::Added => (-log_ratio(reach), -log_ratio(-reach)),
        };
        // Zero is kept in range, so that the width also bounds how far the grid is from its origin.
        let (low, high) = (low.min(0.0), high.max(0.0));
        Self { neighbour, shift, rate, steps: phase.steps as f64, low, high }
    }

    pub fn width(&self) -> f64 {
        self.high - self.low
    }

    /// Splits the mass between two grid points among them, so as to keep its probability under both
    /// datasets ("connecting the dots"). Merging the two parts again is post-processing, so the result
    /// is no more private than the truth, and its error is only of second order in the interval.
    pub fn discretise(&self, interval: f64) -> Discrete {
        let first = (self.low / interval).floor() as i64;
        // One more point than the range needs, as an atom at its very end could round past it.
        let last = (self.high / interval).ceil() as i64 + 1;
        let mut lower = self.edge(first as f64 * interval);
        let mut carried = self.masses(self.edge(f64::NEG_INFINITY), lower).0;
        let mut log_masses = Vec::with_capacity((last - first + 1) as usize);
        for point in first..last {
            let upper = self.edge((point + 1) as f64 * interval);
            let (own, other) = self.masses(lower, upper);
            let surplus = own - (other.ln() + point as f64 * interval).exp();
            let raised = (surplus / -(-interval).exp_m1()).clamp(0.0, own);
            log_masses.push((carried + (own - raised)).ln());
            (lower, carried) = (upper, raised);
        }
        log_masses.push(carried.ln());
        Discrete { first, log_masses, steps: self.steps }
    }

    /// The output that has this loss, as a point of each of the mixture's components.
    fn edge(&self, loss: f64) -> [Quantile; 2] {
        let log_ratio = if self.neighbour == Neighbour::Removed { loss } else { -loss };
        let log_miss = (-self.rate).ln_1p();
        let x = if log_ratio > log_miss {
            let log_hit = log_ratio + (-(log_miss - log_ratio).exp_m1()).ln();
            (log_hit - self.rate.ln()) / self.shift + self.shift / 2.0
        } else {
            f64::NEG_INFINITY
        };
        [Quantile::new(x), Quantile::new(x - self.shift)]
    }

    /// The probability between two edges under the dataset, and under its neighbour.
    fn masses(&self, a: [Quantile; 2], b: [Quantile; 2]) -> (f64, f64) {
        let without = a[0].mass_to(b[0]);
        let with = (1.0 - self.rate) * without + self.rate * a[1].mass_to(b[1]);
        if self.neighbour == Neighbour::Removed { (with, without) } else { (without, with) }
    }
}

/// A point of the standard normal distribution. Keeping its smaller tail keeps both tails precise.
#[derive(Clone, Copy)]
struct Quantile {
    is_negative: bool,
    tail: f64,
}

impl Quantile {
    fn new(x: f64) -> Self {
        Self { is_negative: x < 0.0, tail: libm::erfc(x.abs() / SQRT_2) / 2.0 }
    }

    fn mass_to(self, other: Self) -> f64 {
        match self.is_negative == other.is_negative {
            true => (self.tail - other.tail).abs(),
            false => 1.0 - self.tail - other.tail,
        }
    }
}
