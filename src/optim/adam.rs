//! Adam and AdamW.

use super::{Rule, Update};
use crate::error::{Result, ensure};
use crate::graph::Tensor;

/// PyTorch's `Adam`, or with [`decoupled_weight_decay`](Self::decoupled_weight_decay) its `AdamW`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Adam {
    betas: [f64; 2],
    epsilon: f64,
    root_epsilon: f64,
    weight_decay: f64,
    decoupled_weight_decay: f64,
}

impl Default for Adam {
    fn default() -> Self {
        Self {
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            root_epsilon: 0.0,
            weight_decay: 0.0,
            decoupled_weight_decay: 0.0,
        }
    }
}

impl Adam {
    /// With betas 0.9 and 0.999, epsilon 1e-8 and no weight decay.
    pub fn new() -> Self {
        Self::default()
    }

    /// The decay rates of the running means of the gradient and of its square.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// What is added to the root of the second moment.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// What is added to the second moment under its root, as Optax's `eps_root` is. By default nothing.
    ///
    /// Gradients below its own root then take steps in proportion, so the update is smooth around zero.
    pub fn root_epsilon(self, root_epsilon: f64) -> Self {
        Self { root_epsilon, ..self }
    }

    /// Adds this multiple of the parameter to its gradient: an L2 penalty.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// AdamW: shrinks the parameter by this multiple of the learning rate at each step.
    pub fn decoupled_weight_decay(self, decoupled_weight_decay: f64) -> Self {
        Self { decoupled_weight_decay, ..self }
    }
}

impl Rule for Adam {
    fn slots(&self) -> &[&'static str] {
        &["exp_avg", "exp_avg_sq"]
    }

    fn apply<'g>(&self, update: &Update<'g>, slots: &mut [Tensor<'g>]) -> Tensor<'g> {
        let Update { value, rate, .. } = *update;
        let [first, second] = self.betas;
        let dtype = value.dtype();
        let gradient = update.decayed_gradient(self.weight_decay);
        slots[0] = first * slots[0] + (1.0 - first) * gradient;
        slots[1] = second * slots[1] + (1.0 - second) * gradient.square();

        // In `f64`, as `1 - 0.999^step` cancels most of an `f32`'s digits.
        let correction = |beta: f64, step: Tensor<'g>| 1.0 - step.full_like(beta).pow(step);
        let size = update.of_step(|step| (rate / correction(first, step)).cast(dtype));
        let unbias = update.of_step(|step| correction(second, step).rsqrt().cast(dtype));
        let root = if self.root_epsilon > 0.0 {
            (slots[1] * unbias.square() + self.root_epsilon).sqrt()
        } else {
            flat_at_zero_sqrt(slots[1]) * unbias
        };
        let scale = root + self.epsilon;
        let shrunk = match self.decoupled_weight_decay {
            0.0 => value,
            decay => value * (1.0 - rate * decay).cast(dtype),
        };
        shrunk - size * slots[0] / scale
    }

    fn validate(&self) -> Result<()> {
        let rates = self.betas.iter().all(|beta| (0.0..1.0).contains(beta));
        ensure!(rates, InvalidArgument, "Adam's betas must be in [0, 1), got {:?}", self.betas);
        let rest =
            [self.epsilon, self.root_epsilon, self.weight_decay, self.decoupled_weight_decay];
        let valid = rest.iter().all(|x| (0.0..f64::INFINITY).contains(x));
        ensure!(
            valid,
            InvalidArgument,
            "epsilon and weight decay must be at least 0, got {self:?}"
        );
        Ok(())
    }
}

/// A second moment of zero comes from gradients that are zero, or whose squares underflow. Either way it is
/// nothing beside epsilon, so the update's derivative by it is zero, and not the root's infinite slope.
fn flat_at_zero_sqrt(moment: Tensor<'_>) -> Tensor<'_> {
    moment.with_derivative(Tensor::sqrt, |_, root, dy| root.eq(0.0).select(0.0, 0.5 * dy / root))
}
