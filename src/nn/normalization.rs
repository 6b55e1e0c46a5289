//! The layers that normalise each example on its own.

use super::{layer, per_channel, per_feature};
use crate::error::{Result, ensure};
use crate::graph::{Tensor, Variable};
use crate::runtime::{Init, Store};

/// [`Tensor::layer_norm`] of the last axis, then a scale and a shift.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LayerNorm {
    /// `[width]`, starting as ones.
    pub weight: Variable,
    /// `[width]`, starting as zeros.
    pub bias: Variable,
    /// What is added to the variance; 1e-5 unless changed.
    pub epsilon: f64,
}

impl LayerNorm {
    /// Adds `{name}.weight` and `{name}.bias`.
    pub fn new(store: &mut Store, name: &str, width: usize) -> Result<Self> {
        let [weight, bias] = scale_and_shift(store, name, width)?;
        Ok(Self { weight, bias, epsilon: 1e-5 })
    }

    /// Normalises `[.., width]`.
    #[track_caller]
    pub fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        layer(self.weight, x, || {
            let wide = x.widen();
            let (weight, bias) = (per_feature(self.weight, wide)?, per_feature(self.bias, wide)?);
            Ok((wide.layer_norm(self.epsilon) * weight + bias).cast(x.dtype()))
        })
    }
}

/// [`Tensor::rms_norm`] of the last axis, then a scale.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RmsNorm {
    /// `[width]`, starting as ones.
    pub weight: Variable,
    /// What is added to the mean square; [`f32::EPSILON`] unless changed.
    pub epsilon: f64,
}

impl RmsNorm {
    /// Adds `{name}.weight`.
    pub fn new(store: &mut Store, name: &str, width: usize) -> Result<Self> {
        let weight = store.parameter(&format!("{name}.weight"), &[width], Init::Constant(1.0))?;
        Ok(Self { weight, epsilon: f32::EPSILON.into() })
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
    /// What is added to the variance; 1e-5 unless changed.
    pub epsilon: f64,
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
        Ok(Self { weight, bias, epsilon: 1e-5, groups })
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

/// Adds `{name}.weight` as ones and `{name}.bias` as zeros.
pub(super) fn scale_and_shift(store: &mut Store, name: &str, len: usize) -> Result<[Variable; 2]> {
    let weight = store.parameter(&format!("{name}.weight"), &[len], Init::Constant(1.0))?;
    let bias = store.parameter(&format!("{name}.bias"), &[len], Init::Constant(0.0))?;
    Ok([weight, bias])
}
