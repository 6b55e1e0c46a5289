//! Learning rates that are computed on the device from the step.

use std::f64::consts::PI;
use std::fmt;
use std::sync::Arc;

use crate::array::DType;
use crate::error::{Result, ensure};
use crate::graph::{Tensor, Variable};

type Formula = dyn for<'g> Fn(Tensor<'g>) -> Tensor<'g> + Send + Sync;

/// A learning rate as a function of the number of updates made so far.
///
/// An `f64` converts to a constant rate, and a scalar [`Variable`] to a rate that you
/// [`set`](crate::Store::set) yourself.
#[derive(Clone)]
#[must_use]
pub struct Schedule {
    formula: Arc<Formula>,
    /// The rates and factors that it was built from, none of which may be negative.
    settings: Vec<f64>,
}

impl Schedule {
    /// Any formula of the number of updates so far, which it gets as an `f64` scalar.
    pub fn new(formula: impl for<'g> Fn(Tensor<'g>) -> Tensor<'g> + Send + Sync + 'static) -> Self {
        Self { formula: Arc::new(formula), settings: Vec::new() }
    }

    /// A straight line from `start` to `end` over `steps` updates, then `end`.
    pub fn linear(start: f64, end: f64, steps: usize) -> Self {
        Self::new(move |step| start + (end - start) * progress(step, steps)).of([start, end])
    }

    /// Half a cosine wave from `start` to `end` over `steps` updates, then `end`.
    pub fn cosine(start: f64, end: f64, steps: usize) -> Self {
        Self::new(move |step| {
            end + 0.5 * (start - end) * (1.0 + (PI * progress(step, steps)).cos())
        })
        .of([start, end])
    }

    /// `start`, multiplied by `factor` once for each `every` updates. An interval of 0 counts as 1.
    pub fn step_decay(start: f64, factor: f64, every: usize) -> Self {
        Self::new(move |step| {
            start * step.full_like(factor).pow((step / every.max(1) as f64).floor())
        })
        .of([start, factor])
    }

    /// Rises in a straight line to this schedule's first rate, which update `steps` uses, and then
    /// follows the schedule from its start.
    pub fn with_warmup(self, steps: usize) -> Self {
        let Self { formula, settings } = self;
        Self::new(move |step| {
            let rate = formula((step - steps as f64).maximum(0.0));
            rate.cast(DType::F64) * progress(step + 1.0, steps)
        })
        .of(settings)
    }

    fn of(self, settings: impl Into<Vec<f64>>) -> Self {
        Self { settings: settings.into(), ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        let valid = self.settings.iter().all(|setting| (0.0..f64::INFINITY).contains(setting));
        ensure!(
            valid,
            InvalidArgument,
            "a learning rate must be at least 0, got {:?}",
            self.settings
        );
        Ok(())
    }

    pub(super) fn rate<'g>(&self, updates: Tensor<'g>) -> Tensor<'g> {
        updates.op("rate", || {
            let rate = (self.formula)(updates);
            ensure!(rate.numel() == 1, Shape, "a learning rate must be one number, got {rate:?}");
            Ok(rate.cast(DType::F64).reshape([]))
        })
    }
}

/// From 0 to 1 over `steps`, and then 1.
fn progress(step: Tensor<'_>, steps: usize) -> Tensor<'_> {
    step.lt(steps as f64).select(step / steps as f64, 1.0)
}

impl From<f64> for Schedule {
    fn from(rate: f64) -> Self {
        Self::new(move |step| step.full_like(rate)).of([rate])
    }
}

impl From<Variable> for Schedule {
    fn from(rate: Variable) -> Self {
        Self::new(move |step| step.graph.read(rate))
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Schedule").field(&self.settings).finish()
    }
}
