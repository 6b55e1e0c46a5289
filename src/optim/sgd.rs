//! Stochastic gradient descent.

use super::{Rule, Update};
use crate::error::{Result, ensure};
use crate::graph::Tensor;

/// Stochastic gradient descent, as PyTorch's `SGD`.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Sgd {
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
}

impl Sgd {
    /// With no momentum and no weight decay.
    pub fn new() -> Self {
        Self::default()
    }

    /// Steps along `velocity = momentum * velocity + gradient`.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Whether it steps along `gradient + momentum * velocity` instead. That needs a momentum.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// Adds this multiple of the parameter to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

impl Rule for Sgd {
    fn slots(&self) -> &[&'static str] {
        if self.momentum == 0.0 { &[] } else { &["momentum_buffer"] }
    }

    fn apply<'g>(&self, update: &Update<'g>, slots: &mut [Tensor<'g>]) -> Tensor<'g> {
        let mut direction = update.decayed_gradient(self.weight_decay);
        if let [velocity] = slots {
            *velocity = self.momentum * *velocity + direction;
            direction =
                if self.nesterov { direction + self.momentum * *velocity } else { *velocity };
        }
        update.value - update.rate.cast(direction.dtype()) * direction
    }

    fn validate(&self) -> Result<()> {
        let valid =
            [self.momentum, self.weight_decay].iter().all(|x| (0.0..f64::INFINITY).contains(x));
        ensure!(
            valid,
            InvalidArgument,
            "momentum and weight decay must be at least 0, got {self:?}"
        );
        let idle = self.nesterov && self.momentum == 0.0;
        ensure!(!idle, InvalidArgument, "`nesterov` needs a `momentum` above 0");
        Ok(())
    }
}
