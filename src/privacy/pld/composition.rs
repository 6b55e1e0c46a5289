//! The sum of the losses of all steps, by FFT, and the epsilon that follows from it.
//!
//! Epsilon is decided by a tail of mass delta, which an FFT's rounding could drown. So masses are first
//! *tilted*: multiplied by `exp(tilt * loss)`, which commutes with convolution and lifts that tail.

use realfft::RealFftPlanner;
use realfft::num_complex::Complex;

use super::step::Discrete;
use crate::privacy::logarithms::log_sum;
use crate::privacy::rdp::epsilon_from_moment;

/// Where the total's moments are taken. Any positive values give valid bounds.
#[derive(Clone, Copy)]
pub(super) struct Powers {
    tilt: f64,
    /// For Chernoff bounds on the two tails of the tilted total.
    above: f64,
    below: f64,
}

pub(super) struct Composition {
    pub parts: Vec<Discrete>,
    pub interval: f64,
    pub delta: f64,
    /// The logarithm of the mass that may lie on each side of the window.
    pub log_tail: f64,
}

/// The totals that are kept. The others wrap around into them, which only adds mass.
#[derive(Clone, Copy)]
pub(super) struct Window {
    tilt: f64,
    /// The least total, in intervals.
    first: i64,
    /// A power of two.
    pub points: usize,
}

impl Composition {
    pub fn best_powers(&self) -> Powers {
        let best =
            |bound: &dyn Fn(f64) -> f64| minimise(bound, 1e-9 / self.interval, 8.0 / self.interval);
        // The full power would centre the total on epsilon, but lets a heavy tail take over.
        let tilt =
            best(&|power| epsilon_from_moment(self.log_moment(power), power, self.delta)) / 2.0;
        let edge = self.edge(tilt);
        Powers { tilt, above: best(&edge), below: best(&|power| -edge(-power)) }
    }

    pub fn window(&self, Powers { tilt, above, below }: Powers) -> Window {
        let edge = self.edge(tilt);
        let first = (edge(-below) / self.interval).floor();
        let needed = (edge(above) / self.interval - first + 2.0).max(2.0) as usize;
        let points = needed.checked_next_power_of_two().unwrap_or(usize::MAX);
        Window { tilt, first: first as i64, points }
    }

    /// Where the tilted total's upper tail starts, for a positive power, or else its lower tail.
    /// Tilting raises the upper tail, so that bound holds for the true total too.
    fn edge(&self, tilt: f64) -> impl Fn(f64) -> f64 {
        let threshold = self.log_moment(tilt) + self.log_tail;
        move |power| (self.log_moment(tilt + power) - threshold) / power
    }

    fn log_moment(&self, power: f64) -> f64 {
        self.parts.iter().map(|part| part.steps * part.log_moment(power * self.interval)).sum()
    }

    /// The least epsilon for which the mean of `max(0, 1 - exp(epsilon - total))` is at most delta.
    pub fn epsilon(&self, window: Window) -> f64 {
        let (tilted, log_scale) = self.tilted_masses(window);
        // Negative masses show how large rounding errors are. Every mass is raised by more than that.
        let error = tilted.iter().fold(0.0, |error, &mass| (-mass).max(mass * 1e-16).max(error));

        // Walking down the grid, in units of delta: what an epsilon of `total` would spend, and the
        // masses from `total` up, each discounted by `exp(total - its own)`.
        let (mut discounted, mut spent) = (0.0, 0.0);
        let shrink = -(-self.interval).exp_m1();
        for (offset, mass) in tilted.iter().enumerate().rev() {
            let total = (window.first + offset as i64) as f64 * self.interval;
            if total <= 0.0 {
                return 0.0;
            }
            let log_mass = (mass.max(0.0) + 2.0 * error).ln() + log_scale - window.tilt * total;
            discounted += (log_mass - self.delta.ln()).exp();
            if spent + discounted * shrink > 1.0 {
                return total + (-(1.0 - spent) / discounted).ln_1p().max(-self.interval);
            }
            spent += discounted * shrink;
            discounted *= 1.0 - shrink;
        }
        window.first as f64 * self.interval
    }

    /// The tilted masses of the totals in the window, and the logarithm of what they were divided by.
    fn tilted_masses(&self, window: Window) -> (Vec<f64>, f64) {
        const SIZED: &str = "the buffers come from the plan";
        let mut planner = RealFftPlanner::new();
        let forward = planner.plan_fft_forward(window.points);
        let (mut masses, mut spectrum) = (forward.make_input_vec(), forward.make_output_vec());
        let mut product = vec![Complex::new(1.0 / window.points as f64, 0.0); spectrum.len()];
        let (slope, period) = (window.tilt * self.interval, window.points as i64);
        let mut log_scale = 0.0;
        for part in &self.parts {
            let log_moment = part.log_moment(slope);
            log_scale += part.steps * log_moment;
            masses.fill(0.0);
            for (point, log_mass) in (part.first..).zip(&part.log_masses) {
                let tilted = log_mass + slope * point as f64 - log_moment;
                masses[point.rem_euclid(period) as usize] += tilted.exp();
            }
            forward.process(&mut masses, &mut spectrum).expect(SIZED);
            // After many steps, most frequencies have decayed to far less than rounding.
            let faint = (-200.0 / part.steps).exp();
            for (product, value) in product.iter_mut().zip(&spectrum) {
                *product = match value.norm_sqr() < faint {
                    true => Complex::ZERO,
                    false => *product * value.powu(part.steps as u32),
                };
            }
        }
        planner.plan_fft_inverse(window.points).process(&mut product, &mut masses).expect(SIZED);
        masses.rotate_left(window.first.rem_euclid(period) as usize);
        (masses, log_scale)
    }
}

impl Discrete {
    /// `ln E[exp(slope * point)]`
    fn log_moment(&self, slope: f64) -> f64 {
        let points = (self.first..).zip(&self.log_masses);
        log_sum(points.map(|(point, log_mass)| log_mass + slope * point as f64))
    }
}

/// Roughly where a function with one minimum has it, by golden sections of the range's logarithm.
fn minimise(function: &dyn Fn(f64) -> f64, low: f64, high: f64) -> f64 {
    const GOLDEN: f64 = 0.618_033_988_749_895;
    let (mut near, mut far) = (low.ln(), high.ln());
    let mut best = far + GOLDEN * (near - far);
    let mut least = function(best.exp());
    // `best` is always the golden section that is closer to `near`, and the probe is the other.
    while (far - near).abs() > 0.1 {
        let probe = near + GOLDEN * (far - near);
        let value = function(probe.exp());
        if value < least {
            (near, best, least) = (best, probe, value);
        } else {
            (near, far) = (probe, near);
        }
    }
    best.exp()
}
