//! Sums over the examples, in the parameter's shape.

use std::ops::Range;

use super::ceiling::{product_error, roundoff};
use super::cost::count;
use super::dense::{recomputed, split};
use super::gradient::{Form, Gradient, total};
use super::terms::{Term, Terms};
use crate::array::DType;
use crate::graph::{ConvShape, Tensor};
use crate::primitive::ConvPass;

/// Tensor cores add this many terms at once, so examples with fewer positions share a product.
const FEW_POSITIONS: usize = 16;
/// The most that two `bf16` numbers miss an `f32` by, as a fraction of it.
const SPLIT_ERROR: f64 = 1.0 / 65536.0;

/// Isolated examples are added in `f32` only if there are at most this many, and each is one addend.
const MAX_F32_EXAMPLES: usize = 128;
/// What the rounding of four such sums comes to, in clipping bounds. The `k`th partial sum is at most
/// `k` bounds, and each addend is rounded once more when it is scaled.
const F32_ROUNDING: f64 =
    (2 * MAX_F32_EXAMPLES * (MAX_F32_EXAMPLES + 3)) as f64 * f32::EPSILON as f64 / 2.0;
/// What [`Gradient::isolation_error`] holds the rounding of four sums in `f64` to.
const F64_ROUNDING: f64 = 1.0 / 2048.0;
/// The most that four clipped sums of isolated examples are out by in all, as a fraction of the bound.
/// That is two micro-batches, each with and without one example.
pub(crate) const MICRO_BATCH_ROUNDING: f64 = F32_ROUNDING + F64_ROUNDING;
/// From this many positions on, writing out each example's product beats one product in `f64`.
const MANY_POSITIONS: usize = 32;

/// What each example's gradient is multiplied by.
#[derive(Clone, Copy)]
pub(super) struct Weights<'g> {
    /// `[B]`
    pub values: Tensor<'g>,
    /// `[B]` booleans. An example where it is false adds nothing, even if it is not finite.
    pub keep: Option<Tensor<'g>>,
}

impl<'g> Weights<'g> {
    /// The weighted sum of the `[examples, elements]` gradients of a range, in the weights' type.
    fn sum_rows(self, dense: Tensor<'g>, range: Range<usize>) -> Tensor<'g> {
        let values = self.values.slice(0, range.clone());
        let weighted = dense.cast(values.dtype()) * values.unsqueeze(1);
        kept(weighted, self.keep.map(|keep| keep.slice(0, range))).sum_over(0)
    }
}

/// How a term is weighted without rounding a scaled factor to 16 bits, which would move an
/// example's gradient by up to 2^-8 of its uncancelled size.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Weighting {
    /// The smaller factor is scaled, and the product is in at least 32 bits.
    Wide,
    /// The scaled factor is written as the sum of two in `bf16`, at twice the positions.
    Split,
    /// Each example's product is scaled: [`Tensor::weighted_product`].
    ByExample,
}

impl<'g> Gradient<'g> {
    /// The sum of each gradient times its weight, or the plain sum.
    pub fn weighted_sum(&self, weights: Option<Weights<'g>>) -> Tensor<'g> {
        let factored = self.terms.as_ref().map(|_| self.terms_cost());
        let dense = self.dense_sum_cost(self.measured.dense.get().is_some());
        self.sum_in(self.choose("sum", factored, dense), weights)
    }

    /// The cost of adding up dense gradients, which may have been `measured` before.
    pub fn dense_sum_cost(&self, measured: bool) -> f64 {
        match self.split_lookups() {
            Some((lookups, rest)) => {
                let rest = rest.map_or(0.0, |rest| rest.chunked_sum_cost(measured));
                self.traffic(lookups.elements()) + rest
            }
            None => self.chunked_sum_cost(measured),
        }
    }

    fn chunked_sum_cost(&self, measured: bool) -> f64 {
        match measured && self.keeps_dense() {
            true => self.traffic(self.one.numel() as f64),
            false => self.dense_cost(),
        }
    }

    /// As [`weighted_sum`](Self::weighted_sum), in a form that exists.
    pub fn sum_in(&self, form: Form, weights: Option<Weights<'g>>) -> Tensor<'g> {
        let weights = weights.map(|Weights { values, keep }| Weights {
            values: kept(values.cast(self.sum_dtype(form)), keep),
            keep,
        });
        if form == Form::Factored {
            return self.factored_sum(weights);
        }
        let Some((lookups, rest)) = self.split_lookups() else { return self.chunked_sum(weights) };
        let rows = self.term_sum(&lookups.merged_term(self.dtype()), weights);
        rest.map_or(rows, |rest| rest.chunked_sum(weights) + rows)
    }

    /// The type in which examples are added. In `f32`, one example's large partial sums could round
    /// away more of the others than the clipping bound, which matters only to isolated examples.
    pub fn sum_dtype(&self, form: Form) -> DType {
        let is_short = self.batch() <= MAX_F32_EXAMPLES && self.has_one_addend_an_example(form);
        if self.is_isolated() && !is_short { DType::F64 } else { self.dtype() }
    }

    /// Whether a weighted sum adds each example whole, and not in parts that could cancel.
    fn has_one_addend_an_example(&self, form: Form) -> bool {
        if form == Form::Dense {
            return !matches!(self.split_lookups(), Some((_, Some(_))));
        }
        let Some(Terms { terms, shared: None, .. }) = &self.terms else { return false };
        let [term] = &terms[..] else { return terms.is_empty() };
        match self.weighting(self.operand_type(term.tensors()), term.positions()) {
            Weighting::Wide => term.positions() == 1,
            Weighting::Split => false,
            Weighting::ByExample => true,
        }
    }

    /// With this share of its uncancelled norm in each example's ceiling, none has parts so large
    /// that sums in `f64` could pass [`F64_ROUNDING`]. It is 1e-7 for 64 examples of 32 positions.
    pub fn isolation_error(&self, positions: usize) -> f64 {
        if !self.is_isolated() {
            return 0.0;
        }
        let one_sum = count([self.batch(), self.batch(), positions + 1]) * roundoff(DType::F64);
        4.0 * one_sum / F64_ROUNDING
    }

    fn chunked_sum(&self, weights: Option<Weights<'g>>) -> Tensor<'g> {
        self.sum_ranges(|range| {
            // The weights may have waited for every parameter's norm.
            let dense = self.formed(range.clone(), !self.keeps_dense());
            match weights {
                Some(weights) => weights.sum_rows(dense, range),
                None => dense.sum_over(0),
            }
        })
    }

    fn factored_sum(&self, weights: Option<Weights<'g>>) -> Tensor<'g> {
        let terms = self.terms.as_ref().expect("the factored form exists");
        let own = terms.terms.iter().map(|term| self.term_sum(term, weights));
        let shared = terms.shared.map(|shared| match weights {
            Some(Weights { values, keep }) => {
                kept(shared.cast(values.dtype()) * values.sum(), keep.map(|keep| keep.any()))
            }
            None if self.batch() == 0 => self.zeros(self.one.shape()),
            None => shared * self.batch() as f64,
        });
        total(own.chain(shared)).unwrap_or(self.zeros(self.one.shape()))
    }

    fn term_sum(&self, term: &Term<'g>, weights: Option<Weights<'g>>) -> Tensor<'g> {
        let Some(all) = weights else { return self.summed(term, self.dtype()) };
        let Weights { values: weights, keep } = all;
        let dtype = self.operand_type(term.tensors());
        let scaled = |term: &Term<'g>| {
            term.map_values(|values| kept(values, keep))
                .scaled(|values| values.cast(weights.dtype()) * per_example(weights, values))
        };
        if weights.dtype() != self.dtype() {
            return match term.positions() < MANY_POSITIONS || is_scattered(term) {
                true => self.summed(&scaled(term), weights.dtype()),
                false => self.sum_of_products(term, all),
            };
        }
        let weighting = self.weighting(dtype, term.positions());
        let factors = match (weighting, term) {
            (Weighting::Wide, _) => None,
            (_, Term::Outer(..)) => term.factors(),
            // Patches are larger than their input, so those of the norms are not kept for this.
            (_, Term::Conv { .. }) => term.map(recomputed).factors(),
        };
        let Some([left, right]) = factors else { return self.summed(&scaled(term), self.dtype()) };
        if weighting == Weighting::Split {
            return self.summed(&in_two_parts(&scaled(&Term::Outer(left, right))), self.dtype());
        }
        left.tensor().weighted_product(right.tensor(), weights).reshape(self.one.shape())
    }

    /// A term's weighted sum, from each example's own product.
    fn sum_of_products(&self, term: &Term<'g>, weights: Weights<'g>) -> Tensor<'g> {
        let elements = self.one.numel();
        let mut sums = Vec::new();
        for range in split(self.batch(), self.chunk_elements() / elements.max(1)) {
            let some = term.map(|tensor| tensor.slice(0, range.clone()));
            let dense = some.cast(self.dtype()).dense().reshape([range.len(), elements]);
            sums.push(weights.sum_rows(dense, range));
        }
        total(sums).expect("there is at least one range").reshape(self.one.shape())
    }

    fn weighting(&self, dtype: DType, positions: usize) -> Weighting {
        if !self.rates().tensor_cores || dtype == self.dtype() {
            return Weighting::Wide;
        }
        match dtype {
            _ if positions >= FEW_POSITIONS => Weighting::ByExample,
            DType::BF16 => Weighting::Split,
            // A scaled factor could leave the range of `f16`.
            _ => Weighting::Wide,
        }
    }

    /// The most that a weighted sum moves one example's term by, as a fraction of its uncancelled
    /// size.
    pub fn weighted_error(&self, term: &Term<'g>) -> f64 {
        let (dtype, positions) = (self.operand_type(term.tensors()), term.positions());
        // Only a matrix product is known to add in blocks.
        let wide = match term {
            Term::Outer(..) if !is_scattered(term) => {
                product_error(self.rates(), self.dtype(), positions)
            }
            Term::Outer(..) | Term::Conv { .. } => positions as f64 * roundoff(self.dtype()),
        };
        let sum = match self.weighting(dtype, positions) {
            Weighting::Wide => wide,
            Weighting::Split => SPLIT_ERROR + product_error(self.rates(), dtype, 2 * positions),
            // Where it is vectorised again, it is computed as a wide product is.
            Weighting::ByExample => wide.max(product_error(self.rates(), dtype, positions)),
        };
        sum + roundoff(self.dtype())
    }

    /// The sum of the squared gradients.
    pub fn sum_of_squares(&self) -> Tensor<'g> {
        let single = self.single_outer_product().filter(|_| self.shared().is_none());
        let factored = single.map(|term| self.term_cost(term, self.dtype()));
        let form = self.choose("second moment", factored, self.dense_cost());
        match single.filter(|_| form == Form::Factored) {
            Some(term) => {
                self.summed(&term.cast(self.dtype()).map_values(Tensor::square), self.dtype())
            }
            None => self.sum_ranges(|range| self.dense(range).square().sum_over(0)),
        }
    }

    /// The gradient's one term, if it has one position. Its square is then the product of its
    /// factors' squares, which that of a sum is not.
    pub fn single_outer_product(&self) -> Option<&Term<'g>> {
        match &self.terms.as_ref()?.terms[..] {
            [term @ Term::Outer(left, _)] if left.positions() == 1 => Some(term),
            _ => None,
        }
    }

    /// One term's sum over examples and positions: a single product, as in an ordinary step.
    pub fn summed(&self, term: &Term<'g>, dtype: DType) -> Tensor<'g> {
        let sum = match term.cast(dtype).map(|tensor| tensor.merge_axes(0, 2)) {
            Term::Outer(left, right) => left.outer_sum(right, true),
            Term::Conv { input, gradient, shape } => {
                let all = ConvShape { images: self.batch() * shape.images, precise: true, ..shape };
                input.convolved(gradient, ConvPass::WeightGradient, &all)
            }
        };
        sum.reshape(self.one.shape())
    }
}

/// Whether the term is an embedding's, whose sum takes no product.
fn is_scattered(term: &Term<'_>) -> bool {
    matches!(term, Term::Outer(left, right) if !left.is_dense() || !right.is_dense())
}

/// An outer term in `bf16` alone. Its `f32` factor becomes its rounded value, followed by what that
/// rounding lost; its other factor is repeated.
fn in_two_parts<'g>(term: &Term<'g>) -> Term<'g> {
    term.map(|values| {
        let high = values.cast(DType::BF16);
        let low = match values.dtype() {
            DType::BF16 => values,
            _ => (values - high.widen()).cast(DType::BF16),
        };
        values.graph.concat([high, low], 1)
    })
}

/// One value an example, shaped to broadcast against `like`.
fn per_example<'g>(values: Tensor<'g>, like: Tensor<'g>) -> Tensor<'g> {
    let mut shape = values.shape();
    shape.resize(like.rank(), 1);
    values.reshape(shape)
}

fn kept<'g>(values: Tensor<'g>, keep: Option<Tensor<'g>>) -> Tensor<'g> {
    keep.map_or(values, |keep| per_example(keep, values).select(values, 0.0))
}
