//! The layers that normalise each example on its own.

use super::{layer, per_channel, per_feature};
use crate::error::{Result, ensure};
use crate::graph::{Tensor, Variable};
use crate::runtime::{Init, Store};

/// PyTorch's default for what is added to a variance.
pub(super) const EPSILON: f64 = 1e-5;

/// [`Tensor::layer_norm`] of the last axis, then a scale and a shift.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LayerNorm {
    /// `[width]`, starting as ones.
    pub weight: Variable,
    /// `[width]`, starting as zeros.
    pub bias: Option<Variable>,
    pub(crate) epsilon: f64,
}

impl LayerNorm {
    /// Adds `{name}.weight` and `{name}.bias`.
    pub fn new(store: &mut Store, name: &str, width: usize) -> Result<Self> {
        let [weight, bias] = scale_and_shift(store, name, width)?;
        Ok(Self { weight, bias: Some(bias), epsilon: EPSILON })
    }

    /// Adds `{name}.weight`.
    pub fn without_bias(store: &mut Store, name: &str, width: usize) -> Result<Self> {
        Ok(Self { weight: scale(store, name, width)?, bias: None, epsilon: EPSILON })
    }

    /// The same layer with this added to the variance, in place of 1e-5.
    #[must_use]
    pub fn with_epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Normalises `[.., width]`.
    #[track_caller]
    pub fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        layer(self.weight, x, || {
            let wide = x.widen();
            let weight = per_feature(self.weight, wide)?;
            let bias = self.bias.map(|bias| per_feature(bias, wide)).transpose()?;
            let scaled = wide.layer_norm(self.epsilon) * weight;
            Ok(bias.map_or(scaled, |bias| scaled + bias).cast(x.dtype()))
        })
    }
}

/// [`Tensor::rms_norm`] of the last axis, then a scale.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RmsNorm {
    /// `[width]`, starting as ones.
    pub weight: Variable,
    pub(crate) epsilon: f64,
}

impl RmsNorm {
    /// Adds `{name}.weight`.
    pub fn new(store: &mut Store, name: &str, width: usize) -> Result<Self> {
        Ok(Self { weight: scale(store, name, width)?, epsilon: f32::EPSILON.into() })
    }

    /// The same layer with this added to the mean square, in place of [`f32::EPSILON`].
    #[must_use]
    pub fn with_epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Normalises `[.., width]`.
    #[track_caller]
    pub fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        layer(self.weight, x, || {
            let wide = x.widen();
            Ok((per_feature(self.weight, wide)? * wide.rms_norm(self.epsilon)).cast(x.dtype()))
        })
    }
}

/// [`Tensor::group_norm`], then a scale and a shift of each channel.
///
/// Examples do not interact in it, so it is what replaces [`BatchNorm`](super::BatchNorm) in a model
/// whose per-example gradients are wanted.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GroupNorm {
    /// `[channels]`, starting as ones.
    pub weight: Variable,
    /// `[channels]`, starting as zeros.
    pub bias: Variable,
    epsilon: f64,
    groups: usize,
}

impl GroupNorm {
    /// Adds `{name}.weight` and `{name}.bias`.
    pub fn new(store: &mut Store, name: &str, groups: usize, channels: usize) -> Result<Self> {
        ensure!(
            groups > 0 && channels.is_multiple_of(groups),
            InvalidArgument,
            "`{name}`: {channels} channels do not split into {groups} groups"
        );
        let [weight, bias] = scale_and_shift(store, name, channels)?;
        Ok(Self { weight, bias, epsilon: EPSILON, groups })
    }

    /// The same layer with this added to the variance, in place of 1e-5.
    #[must_use]
    pub fn with_epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Normalises `[batch, channels, ..]`.
    #[track_caller]
    pub fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        layer(self.weight, x, || {
            let wide = x.widen();
            let (weight, bias) = (per_channel(self.weight, wide)?, per_channel(self.bias, wide)?);
            Ok((wide.group_norm(self.groups, self.epsilon) * weight + bias).cast(x.dtype()))
        })
    }
}

/// Adds `{name}.weight` as ones.
fn scale(store: &mut Store, name: &str, len: usize) -> Result<Variable> {
    store.parameter(&format!("{name}.weight"), &[len], Init::Constant(1.0))
}

/// Adds `{name}.weight` as ones and `{name}.bias` as zeros.
pub(super) fn scale_and_shift(store: &mut Store, name: &str, len: usize) -> Result<[Variable; 2]> {
    let weight = scale(store, name, len)?;
    let bias = store.parameter(&format!("{name}.bias"), &[len], Init::Constant(0.0))?;
    Ok([weight, bias])
}
