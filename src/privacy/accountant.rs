//! From training settings to epsilon, and back.

use super::phase::{NOISES, merged};
use super::{Phase, pld, rdp};
use crate::error::{Result, ensure, error};

/// Calibrated noise is within this share of the least that would do.
const NOISE_TOLERANCE: f64 = 5e-4;

/// A way to bound the privacy that DP-SGD spends, for datasets that differ by one added or removed
/// example.
///
/// ```
/// use pergrad::privacy::{Accountant, Phase};
///
/// let training = [Phase::new(1.5, 0.04, 2250)?];
/// assert_eq!(format!("{:.2}", Accountant::Rdp.epsilon(&training, 1e-5)?), "7.33");
/// assert_eq!(format!("{:.2}", Accountant::Pld.epsilon(&training, 1e-5)?), "6.77");
/// # Ok::<(), pergrad::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Accountant {
    /// Rényi differential privacy: the looser bound, which many papers report.
    Rdp,
    /// Privacy loss distributions, rounded pessimistically: nearly exact, and never above `Rdp`.
    #[default]
    Pld,
}

impl Accountant {
    /// An epsilon for which all of `phases` together are (epsilon, `delta`)-differentially private.
    /// It is infinite if any of them [is not private](Phase::is_private).
    pub fn epsilon(self, phases: &[Phase], delta: f64) -> Result<f64> {
        if !(1e-100..1.0).contains(&delta) {
            return Err(error!(
                InvalidArgument,
                "delta must be at least 1e-100 and below 1, got {delta:?}"
            )
            .help("choose it well below one over the number of examples, such as 1e-6"));
        }
        let phases = merged(phases.iter().copied());
        if !phases.iter().all(Phase::is_private) {
            return Ok(f64::INFINITY);
        }
        let loose = rdp::epsilon(&phases, delta);
        Ok(match self {
            Self::Pld if loose > 0.0 => pld::epsilon(&phases, delta).min(loose),
            Self::Pld | Self::Rdp => loose,
        })
    }

    /// The least noise multiplier, rounded up, with which `steps` steps at `sample_rate` are
    /// (`epsilon`, `delta`)-differentially private together with the phases already `spent`.
    ///
    /// ```
    /// # use pergrad::privacy::Accountant;
    /// let noise = Accountant::Rdp.noise_for(7.33, 1e-5, 0.04, 2250, &[])?;
    /// assert_eq!(format!("{noise:.2}"), "1.50");
    /// # Ok::<(), pergrad::Error>(())
    /// ```
    pub fn noise_for(
        self,
        epsilon: f64,
        delta: f64,
        sample_rate: f64,
        steps: usize,
        spent: &[Phase],
    ) -> Result<f64> {
        let valid = epsilon > 0.0 && epsilon.is_finite();
        ensure!(valid, InvalidArgument, "epsilon must be positive and finite, got {epsilon:?}");
        ensure!(steps > 0, InvalidArgument, "noise must be calibrated for at least one step");
        if !spent.iter().all(Phase::is_private) {
            return Err(error!(
                InvalidArgument,
                "earlier steps used `insecure_seed`, so no budget can be kept"
            )
            .help("start again in a new store, from a model that has not seen this data"));
        }
        let already = self.epsilon(spent, delta)?;
        if already >= epsilon {
            return Err(error!(
                InvalidArgument,
                "earlier steps have spent epsilon {already:.4}, which leaves nothing of {epsilon:?}"
            )
            .help("raise the target, or start again from a model that has not seen this data"));
        }

        let suffices = |noise: f64| -> Result<bool> {
            let phases = [spent, &[Phase::new(noise, sample_rate, steps)?]].concat();
            Ok(self.epsilon(&phases, delta)? <= epsilon)
        };
        let mut low = 0.5;
        let mut high = 1.0;
        while !suffices(high)? {
            (low, high) = (high, 2.0 * high);
            if !NOISES.contains(&high) {
                return Err(error!(
                    InvalidArgument,
                    "no amount of noise gives epsilon {epsilon:?} at delta {delta:?}"
                )
                .help("raise epsilon or delta, or take fewer steps"));
            }
        }
        while high <= 1.0 && suffices(low)? {
            (low, high) = (low / 2.0, low);
            if !NOISES.contains(&low) {
                return Err(error!(
                    InvalidArgument,
                    "epsilon {epsilon:?} at delta {delta:?} needs no noise, so protects nobody"
                )
                .help("lower epsilon, and keep delta well below one over the number of examples"));
            }
        }
        while high > low * (1.0 + NOISE_TOLERANCE) {
            let middle = (low * high).sqrt();
            if suffices(middle)? {
                high = middle;
            } else {
                low = middle;
            }
        }
        Ok(high)
    }
}
