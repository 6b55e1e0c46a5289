//! Low-rank adaptation.

use super::{Linear, layer};
use crate::error::{Result, ensure, error};
use crate::graph::{Tensor, Variable};
use crate::runtime::{Init, Store};

/// A frozen [`Linear`] with a trainable low-rank correction: `base(x) + alpha / rank * b(a(x))`.
///
/// ```
/// # use pergrad::{Device, Store, nn::{Linear, Lora}};
/// # let mut store = Store::new(Device::Cpu)?;
/// let base = Linear::new(&mut store, "query", 64, 64)?;
/// let query = Lora::new(&mut store, "query", base, 4, 8.0)?;
/// assert_eq!(store.parameters(), [query.a.weight, query.b.weight]);
/// # Ok::<(), pergrad::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Lora {
    /// The layer that is adapted.
    pub base: Linear,
    /// From the inputs down to the rank.
    pub a: Linear,
    /// From the rank up to the outputs. It starts as zeros, so the layer starts as `base`.
    pub b: Linear,
    scale: f64,
    dropout: f64,
}

impl Lora {
    /// Freezes `base`, and adds `{name}.lora_A.weight` and `{name}.lora_B.weight`: the names in
    /// PEFT's adapter files.
    pub fn new(
        store: &mut Store,
        name: &str,
        base: Linear,
        rank: usize,
        alpha: f64,
    ) -> Result<Self> {
        ensure!(
            rank > 0 && alpha.is_finite(),
            InvalidArgument,
            "`{name}` needs a rank of at least 1 and a finite alpha, got {rank} and {alpha}"
        );
        let ty = store.ty(base.weight)?;
        let [outputs, inputs] = ty.shape[..] else {
            return Err(error!(Shape, "`{name}` adapts a matrix, but its base weight is {ty}"));
        };
        let a = Linear::without_bias(store, &format!("{name}.lora_A"), inputs, rank)?;
        let zeros = Init::Constant(0.0);
        let b = store.parameter(&format!("{name}.lora_B.weight"), &[outputs, rank], zeros)?;
        for frozen in [base.weight].into_iter().chain(base.bias) {
            store.set_trainable(frozen, false)?;
        }
        Ok(Self::from_variables(base, [a.weight, b], alpha / rank as f64))
    }

    pub(crate) fn from_variables(base: Linear, factors: [Variable; 2], scale: f64) -> Self {
        let [a, b] = factors.map(|weight| Linear::from_variables(weight, None));
        Self { base, a, b, scale, dropout: 0.0 }
    }

    /// The same layer with [`dropout`](Tensor::dropout) on the correction's input, for training.
    #[must_use]
    pub fn with_dropout(self, probability: f64) -> Self {
        Self { dropout: probability, ..self }
    }

    /// Maps `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        layer(self.base.weight, x, || {
            let base = self.base.project(x)?;
            let reduced = self.a.project(x.dropout(self.dropout))?;
            Ok(base + self.b.project(self.scale * reduced)?)
        })
    }
}
