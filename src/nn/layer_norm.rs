//! Layer normalisation.

use super::{layer, read_like};
use crate::error::Result;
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
        let weight = store.parameter(&format!("{name}.weight"), &[width], Init::Constant(1.0))?;
        let bias = store.parameter(&format!("{name}.bias"), &[width], Init::Constant(0.0))?;
        Ok(Self { weight, bias, epsilon: 1e-5 })
    }

    /// Normalises `[.., width]`.
    #[track_caller]
    pub fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        layer(self.weight, x, || {
            x.in_full_precision(|x| {
                let weight = read_like(self.weight, x);
                x.layer_norm(self.epsilon) * weight.broadcast_to(x.shape())
                    + read_like(self.bias, x)
            })
        })
    }
}
