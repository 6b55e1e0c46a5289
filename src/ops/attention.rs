//! Scaled dot-product attention.

use super::Keep;
use crate::array::DType;
use crate::error::ensure;
use crate::graph::Tensor;

/// Which keys each query may attend to. A query that is left with none gives zeros.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct AttentionMask<'g> {
    causal: bool,
    allowed: Option<Tensor<'g>>,
    bias: Option<Tensor<'g>>,
}

impl<'g> AttentionMask<'g> {
    /// Every query sees every key.
    pub fn none() -> Self {
        Self::default()
    }

    /// Query `i` sees keys `0..=i`.
    pub fn causal() -> Self {
        Self { causal: true, ..Self::none() }
    }

    /// Also requires `allowed`: booleans that broadcast to the scores `[.., queries, keys]`.
    #[track_caller]
    pub fn allow(self, allowed: Tensor<'g>) -> Self {
        let allowed = match self.allowed {
            Some(earlier) => earlier & allowed,
            None => allowed,
        };
        Self { allowed: Some(allowed), ..self }
    }

    /// Also adds floats that broadcast to the scores. Minus infinity forbids a key.
    #[track_caller]
    pub fn bias(self, bias: Tensor<'g>) -> Self {
        let bias = match self.bias {
            Some(earlier) => earlier + bias,
            None => bias,
        };
        Self { bias: Some(bias), ..self }
    }
}

impl<'g> Tensor<'g> {
    /// `softmax(queries @ keys^T / sqrt(width)) @ values`, where this tensor is the queries.
    ///
    /// Each is `[.., positions, width]`, and the leading axes broadcast.
    #[track_caller]
    pub fn attention(self, keys: Self, values: Self, mask: AttentionMask<'g>) -> Self {
        self.op("attention", || Ok(self.attention_weights(keys, mask).matmul(values)))
    }

    /// The softmax inside [`attention`](Self::attention): `[.., queries, keys]`.
    #[track_caller]
    pub fn attention_weights(self, keys: Self, mask: AttentionMask<'g>) -> Self {
        self.op("attention_weights", || {
            ensure!(
                self.rank() >= 2,
                Shape,
                "expected queries [.., positions, width], got {self:?}"
            );
            let mut scores = self.matmul(keys.t()).widen() * (self.dim(-1) as f64).powf(-0.5);
            let shape = scores.shape();
            if let Some(bias) = mask.bias {
                scores += bias.widen().broadcast_to(&shape);
            }
            if mask.causal {
                let visible = self.graph.arange(self.dim(-2)).unsqueeze(1);
                let visible = visible.ge(self.graph.arange(keys.dim(-2)));
                scores = visible.select(scores, f64::NEG_INFINITY);
            }
            if let Some(allowed) = mask.allowed {
                let boolean = allowed.dtype() == DType::Bool;
                ensure!(
                    boolean,
                    DType,
                    "a mask of {allowed:?} is not boolean: pass it as a `bias`"
                );
                scores = allowed.broadcast_to(&shape).select(scores, f64::NEG_INFINITY);
            }
            if mask.allowed.is_none() && mask.bias.is_none() || keys.dim(-2) == 0 {
                return Ok(scores.softmax(-1).cast(self.dtype()));
            }
            let blind = scores.max_over(Keep(-1)).eq(f64::NEG_INFINITY);
            Ok(blind.select(0.0, blind.select(0.0, scores).softmax(-1)).cast(self.dtype()))
        })
    }
}
