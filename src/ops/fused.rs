//! Builds the fused ops, and the decompositions that define them.

use std::ops::Range;

use super::Keep;
use crate::array::{DType, TensorType};
use crate::graph::{Attention, AttentionOperands, Fused, Op, Tensor};
use crate::primitive::{Band, Scoring};

/// The widest head whose sums fit a GPU's registers, in bytes of the widened type: 256 `f32`.
const MAX_HEAD_BYTES: usize = 1024;
/// Where attention is decomposed, it holds the scores of this many queries at a time.
const BLOCK_QUERIES: usize = 256;

impl<'g> AttentionOperands<Tensor<'g>> {
    /// [`Fused::Attention`], or its decomposition for sizes that have no step.
    pub(super) fn attend(self, scoring: Scoring) -> Tensor<'g> {
        let Self { q, k, v, .. } = self;
        let wide = q.dtype().widened();
        let is_empty = [q, k, v].iter().any(|x| x.numel() == 0);
        if is_empty || q.dim(-1).max(v.dim(-1)) * wide.size() > MAX_HEAD_BYTES {
            let block = |queries: Range<usize>| {
                let part = self.part(queries.clone());
                q.graph.recompute(|| part.decomposed(scoring, queries.start))
            };
            return q.graph.concat(self.query_blocks().map(block), -2);
        }
        let (has_bias, has_allowed) = (self.bias.is_some(), self.allowed.is_some());
        let op = Op::Fused(Fused::Attention(Attention { scoring, has_bias, has_allowed }));
        let last = q.rank() - 1;
        let result = TensorType::new(q.dtype(), q.shape_with(last, v.dim(-1)));
        let statistics = TensorType::new(wide, q.shape_with(last, 2));
        q.graph.push_tuple(op, &self.to_vec(), &[result, statistics]).1[0]
    }

    /// Attention in plain ops, for queries that start at position `first`. It holds their scores.
    pub fn decomposed(self, scoring: Scoring, first: usize) -> Tensor<'g> {
        attention_weights(self, scoring, first).matmul(self.v)
    }

    /// At least one range, which between them hold every query.
    pub fn query_blocks(self) -> impl Iterator<Item = Range<usize>> {
        let queries = self.q.dim(-2);
        let starts = (0..queries.max(1)).step_by(BLOCK_QUERIES);
        starts.map(move |start| start..queries.min(start + BLOCK_QUERIES))
    }

    /// The operands for some of the queries.
    pub fn part(self, queries: Range<usize>) -> Self {
        let rows = |x: Tensor<'g>| if x.dim(-2) == 1 { x } else { x.slice(-2, queries.clone()) };
        Self { q: rows(self.q), bias: self.bias.map(rows), allowed: self.allowed.map(rows), ..self }
    }
}

/// The weights of the queries that start at position `first`, after dropout.
pub(super) fn attention_weights<'g>(
    operands: AttentionOperands<Tensor<'g>>,
    scoring: Scoring,
    first: usize,
) -> Tensor<'g> {
    let AttentionOperands { q, k, bias, allowed, seeds, .. } = operands;
    let (graph, keys) = (q.graph, k.dim(-2));
    let query = graph.arange(first + q.dim(-2)).slice(0, first..).unsqueeze(1);
    let key = graph.arange(keys);

    let mut scores = q.widen().matmul(k.widen().t()) * scoring.scale;
    let mut conditions = Vec::from_iter(allowed);
    if let Some(bias) = bias {
        scores += bias.widen();
        conditions.push(bias.ne(f64::NEG_INFINITY));
    }
    if scoring.band.first != Band::ALL.first {
        conditions.push((key - query).ge(graph.integer(scoring.band.first)));
    }
    if scoring.band.last != Band::ALL.last {
        conditions.push((key - query).le(graph.integer(scoring.band.last)));
    }
    for visible in &conditions {
        scores = visible.select(scores, f64::NEG_INFINITY);
    }

    let mut weights = if conditions.is_empty() || keys == 0 {
        scores.softmax(-1)
    } else {
        let is_fully_masked = scores.max_over(Keep(-1)).eq(f64::NEG_INFINITY);
        is_fully_masked.select(0.0, is_fully_masked.select(0.0, scores).softmax(-1))
    };
    if let Some(seeds) = seeds {
        let draws = seeds.hash(query * graph.integer(keys as i64) + key);
        let draws = draws & graph.integer(Scoring::DRAW_MASK);
        let is_dropped = draws.lt(graph.integer(scoring.drop_below()));
        weights = is_dropped.select(0.0, weights * scoring.kept_scale());
    }
    weights.cast(q.dtype())
}

impl Tensor<'_> {
    /// The sum over examples of `weights[b] * self[b]^T right[b]`, in at least 32 bits.
    ///
    /// The factors are `[examples, positions, ..]`. Neither is rounded after it is scaled, and an
    /// example of weight zero adds nothing, even if it is not finite.
    pub(crate) fn weighted_product(self, right: Self, weights: Self) -> Self {
        let is_narrow = matches!(self.dtype(), DType::BF16 | DType::F16);
        let has_step = self.graph.rates().tensor_cores
            && is_narrow
            && right.dtype() == self.dtype()
            && weights.dtype() == DType::F32
            && self.numel() > 0
            && right.numel() > 0;
        if !has_step {
            return self.decomposed_weighted_product(right, weights);
        }
        let ty = TensorType::new(DType::F32, [self.dim(-1), right.dim(-1)]);
        let op = Op::Fused(Fused::WeightedProduct);
        self.graph.push_tuple(op, &[self, right, weights], &[ty]).1[0]
    }

    /// [`weighted_product`](Self::weighted_product) in plain ops, under any leading axes.
    pub(crate) fn decomposed_weighted_product(self, right: Self, weights: Self) -> Self {
        let weights = weights.unsqueeze(-1).unsqueeze(-1);
        // Only what would spoil the sum is zeroed, so that a weight of zero keeps its derivative.
        let usable = |x: Self| (weights.ne(0.0) | x.is_finite()).select(x.widen(), 0.0);
        let (left, right) = (usable(self), usable(right));
        let (left, right) = if left.dim(-1) < right.dim(-1) {
            (left * weights, right)
        } else {
            (left, right * weights)
        };
        let pooled = |x: Self| x.merge_axes(x.rank() - 3, x.rank() - 1);
        pooled(left).t().product(pooled(right), true)
    }
}
