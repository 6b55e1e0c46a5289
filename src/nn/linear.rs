//! The fully connected layer.

use super::{fan_in_uniform, layer, per_feature, read_like};
use crate::error::Result;
use crate::graph::{Tensor, Variable};
use crate::runtime::Store;

/// `x @ weight^T + bias` on the last axis.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Linear {
    /// `[outputs, inputs]`
    pub weight: Variable,
    /// `[outputs]`
    pub bias: Option<Variable>,
    transposed: bool,
}

impl Linear {
    /// Adds `{name}.weight` and `{name}.bias`.
    pub fn new(store: &mut Store, name: &str, inputs: usize, outputs: usize) -> Result<Self> {
        let layer = Self::without_bias(store, name, inputs, outputs)?;
        let bias = store.parameter(&format!("{name}.bias"), &[outputs], fan_in_uniform(inputs))?;
        Ok(Self { bias: Some(bias), ..layer })
    }

    /// Adds `{name}.weight`.
    pub fn without_bias(
        store: &mut Store,
        name: &str,
        inputs: usize,
        outputs: usize,
    ) -> Result<Self> {
        let weight = store.parameter(
            &format!("{name}.weight"),
            &[outputs, inputs],
            fan_in_uniform(inputs),
        )?;
        Ok(Self::from_variables(weight, None))
    }

    /// A layer over variables that exist already, such as an output head tied to an embedding.
    pub fn from_variables(weight: Variable, bias: Option<Variable>) -> Self {
        Self { weight, bias, transposed: false }
    }

    /// The same layer, for a weight that is `[inputs, outputs]`.
    #[cfg(feature = "pretrained")]
    pub(crate) fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }

    /// Maps `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        layer(self.weight, x, || self.project(x))
    }

    /// [`forward`](Self::forward), as a part of another layer.
    pub(super) fn project<'g>(&self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        let weight = read_like(self.weight, x);
        let y = if self.transposed { x.matmul(weight) } else { x.linear(weight, None) };
        self.bias.map_or(Ok(y), |bias| Ok(y + per_feature(bias, y)?))
    }
}
