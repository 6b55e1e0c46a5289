//! Normalisation by the statistics of a batch.

use super::normalization::{EPSILON, scale_and_shift};
use super::{layer, per_channel};
use crate::error::{Error, Result, ensure, error};
use crate::graph::{Effect, Tensor, Variable};
use crate::ops::{Keep, check_epsilon};
use crate::runtime::{Init, Store};

/// Gives each channel mean 0 and variance 1, then a scale and a shift.
///
/// It stands for PyTorch's `BatchNorm1d`, `BatchNorm2d` and `BatchNorm3d`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct BatchNorm {
    /// `[channels]`, starting as ones.
    pub weight: Variable,
    /// `[channels]`, starting as zeros.
    pub bias: Variable,
    /// `[channels]`, starting as zeros.
    pub running_mean: Variable,
    /// `[channels]`, starting as ones. It follows the variance with the divisor `n - 1`.
    pub running_var: Variable,
    /// An `i64` scalar.
    pub num_batches_tracked: Variable,
    momentum: f64,
    epsilon: f64,
}

impl BatchNorm {
    /// Adds the five variables, each named `{name}.` and then as its field is.
    pub fn new(store: &mut Store, name: &str, channels: usize) -> Result<Self> {
        let [weight, bias] = scale_and_shift(store, name, channels)?;
        let mut statistic = |statistic: &str, start: f64| {
            let name = format!("{name}.{statistic}");
            let value = store.initial_value(&name, &[channels], Init::Constant(start))?;
            store.state(&name, value.cast(value.dtype().widened()))
        };
        let statistics = [statistic("running_mean", 0.0)?, statistic("running_var", 1.0)?];
        let count = store.state(&format!("{name}.num_batches_tracked"), 0i64)?;
        Ok(Self::from_variables([weight, bias], statistics, count))
    }

    pub(crate) fn from_variables(
        [weight, bias]: [Variable; 2],
        [running_mean, running_var]: [Variable; 2],
        num_batches_tracked: Variable,
    ) -> Self {
        let momentum = 0.1;
        let epsilon = EPSILON;
        Self { weight, bias, running_mean, running_var, num_batches_tracked, momentum, epsilon }
    }

    /// The same layer with this as each batch's share in the running statistics, in place of 0.1.
    #[must_use]
    pub fn with_momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// The same layer with this added to the variance, in place of 1e-5.
    #[must_use]
    pub fn with_epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Normalises `[batch, channels, ..]`: in `training` by the batch's own statistics, and
    /// otherwise by the running ones.
    ///
    /// In training, the result waits for assigns to the running statistics. Those are read after `x`
    /// is computed, so calls that follow from one another are in order; put any others in order with
    /// [`Graph::after`](crate::Graph::after). Training is refused in a per-example closure.
    #[track_caller]
    pub fn forward<'g>(&self, x: Tensor<'g>, training: bool) -> Tensor<'g> {
        layer(self.weight, x, || {
            x.expect_float()?;
            check_epsilon(self.epsilon)?;
            let wide = x.widen();
            let (weight, bias) = (per_channel(self.weight, wide)?, per_channel(self.bias, wide)?);
            let normalized =
                if training { self.by_batch(wide)? } else { self.by_running_statistics(wide)? };
            Ok((normalized * weight + bias).cast(x.dtype()))
        })
    }

    /// Why training is refused in a per-example closure.
    pub(crate) fn interaction() -> Error {
        error!(
            ExamplesInteract,
            "a BatchNorm in training mode makes each example's loss depend on the others"
        )
    }

    fn by_running_statistics<'g>(&self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        let read = |statistic| x.graph.after([x], || per_channel(statistic, x));
        Ok((x - read(self.running_mean)?) * (read(self.running_var)? + self.epsilon).rsqrt())
    }

    fn by_batch<'g>(&self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        if x.graph.context().example.is_some() {
            return Err(Self::interaction()
                .help("use a GroupNorm in its place, or pass `false` for `training`"));
        }
        let count = x.shape_with(1, 1).iter().product::<usize>();
        let epsilon = self.epsilon;
        let valid = (0.0..=1.0).contains(&self.momentum);
        ensure!(valid, InvalidArgument, "the momentum is from 0 to 1, got {}", self.momentum);
        if let Some(all) = x.statistics_over_ranks() {
            let writes = self.track_batch(x, all.mean, all.unbiased);
            return Ok(((x - all.mean) * (all.variance + epsilon).rsqrt()).after(writes));
        }

        ensure!(count > 1, Shape, "training needs at least two values a channel, got {x:?}");
        let unbiased = variance(x) * (count as f64 / (count - 1) as f64);
        let writes = self.track_batch(x, mean(x), unbiased);
        let normalized = x.with_derivative(
            |x| (x - mean(x)) * (variance(x) + epsilon).rsqrt(),
            move |x, y, dy| (dy - mean(dy) - y * mean(dy * y)) * (variance(x) + epsilon).rsqrt(),
        );
        Ok(normalized.after(writes))
    }

    fn track_batch<'g>(
        &self,
        x: Tensor<'g>,
        mean: Tensor<'g>,
        variance: Tensor<'g>,
    ) -> [Effect<'g>; 3] {
        x.graph.after([x], || {
            let batches = x.graph.read(self.num_batches_tracked);
            [
                self.track(self.running_mean, mean),
                self.track(self.running_var, variance),
                self.num_batches_tracked.assign(batches + 1.0),
            ]
        })
    }

    fn track<'g>(&self, running: Variable, latest: Tensor<'g>) -> Effect<'g> {
        let old = latest.graph.read(running);
        let latest = latest.flatten(0).cast(old.dtype());
        running.assign((1.0 - self.momentum) * old + self.momentum * latest)
    }
}

/// Over every axis but the channels.
fn mean(x: Tensor<'_>) -> Tensor<'_> {
    x.mean_over(Keep((0..x.rank() as isize).filter(|&axis| axis != 1).collect::<Vec<_>>()))
}

fn variance(x: Tensor<'_>) -> Tensor<'_> {
    mean((x - mean(x)).square())
}
