//! Scaled dot-product attention.

use std::ops::Range;

use super::Keep;
use crate::array::DType;
use crate::error::ensure;
use crate::graph::Tensor;

/// Causal attention takes its queries in blocks of at least this many, and skips the keys that none
/// of a block can see.
const BLOCK_QUERIES: usize = 128;
/// With this many blocks, an eighth of the work that is left is masked.
const MOST_BLOCKS: usize = 8;

/// Which keys each query may attend to. A query that is left with none gives zeros.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct AttentionMask<'g> {
    /// If causal, the position of the first query.
    causal: Option<usize>,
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
        Self { causal: Some(0), ..Self::none() }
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

    /// The mask for some of the queries, and for the first `seen` keys.
    fn part(self, queries: Range<usize>, seen: usize) -> Self {
        let part = |mask: Tensor<'g>| {
            [(2, queries.clone()), (1, 0..seen)].into_iter().fold(mask, |mask, (back, range)| {
                let varies = mask.rank() >= back && mask.dim(-(back as isize)) != 1;
                if varies { mask.slice(-(back as isize), range) } else { mask }
            })
        };
        let causal = self.causal.map(|first| first + queries.start);
        Self { causal, allowed: self.allowed.map(part), bias: self.bias.map(part) }
    }

    /// Whether the last two axes of each tensor broadcast to these.
    fn fits(self, scores: [usize; 2]) -> bool {
        let fits = |(&own, wanted): (&usize, &usize)| own == 1 || own == *wanted;
        let mut masks = self.allowed.into_iter().chain(self.bias);
        masks.all(|mask| mask.shape().iter().rev().zip(scores.iter().rev()).all(fits))
    }
}

impl<'g> Tensor<'g> {
    /// `softmax(queries @ keys^T / sqrt(width)) @ values`, where this tensor is the queries.
    ///
    /// Each is `[.., positions, width]`, and the leading axes broadcast.
    #[track_caller]
    pub fn attention(self, keys: Self, values: Self, mask: AttentionMask<'g>) -> Self {
        self.op("attention", || Ok(self.attention_with(keys, values, mask, |weights| weights)))
    }

    /// As [`attention`](Self::attention), with an elementwise `change` to the weights.
    pub(crate) fn attention_with(
        self,
        keys: Self,
        values: Self,
        mask: AttentionMask<'g>,
        change: impl Fn(Self) -> Self,
    ) -> Self {
        let attend = |queries: Self, keys, values, mask| {
            change(queries.attention_weights(keys, mask)).matmul(values)
        };
        let positions = |x: Self| if x.rank() >= 2 { x.dim(-2) } else { 0 };
        let len = positions(self);
        let blocks = (len / BLOCK_QUERIES).min(MOST_BLOCKS);
        let is_square = [keys, values].map(positions) == [len; 2] && mask.fits([len; 2]);
        if mask.causal.is_none() || blocks < 2 || !is_square {
            return attend(self, keys, values, mask);
        }
        // Whole vectors and tiles of keys.
        let size = len.div_ceil(blocks).next_multiple_of(32);
        let parts = (0..len).step_by(size).map(|start| {
            let end = len.min(start + size);
            let [keys, values] = [keys, values].map(|x| x.slice(-2, ..end));
            attend(self.slice(-2, start..end), keys, values, mask.part(start..end, end))
        });
        self.graph.concat(parts, -2)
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
            if let Some(first) = mask.causal {
                let visible =
                    self.graph.arange(first + self.dim(-2)).slice(0, first..).unsqueeze(1);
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
