//! The ghost norm: a squared norm from the Gram matrices of a gradient's factors.
//!
//! It rests on one identity: the dot product of `a (x) b` and `c (x) d` is `(a . c) (b . d)`.

use super::ceiling::{
    Cancellation, ErrorBounds, Norms, accurate_sum, greatest_length, least_normal, product_error,
    reduction_error, roundoff,
};
use super::cost::count;
use super::dense::split;
use super::gradient::{Gradient, Grams, Lengths, total};
use super::terms::{Factor, longest};
use crate::array::DType;
use crate::graph::Tensor;

/// A sum's error grows with its length, so the Gram matrix of a wider factor, such as a vocabulary's,
/// is added up from those of its parts.
const MAX_UNCUT_WIDTH: usize = 8192;
/// The widths of parts whose results take little time to add, beside the time of their products.
const NARROW_PART: usize = 4096;
const F32_PART: usize = 512;
/// With fewer positions than this, Gram matrices in `f64` cost little beside their layer.
const FEW_POSITIONS: usize = 8;
/// Tensor cores align a product by its factors' exponents, and a subnormal `f16` has that of this.
const LEAST_NORMAL_F16: f64 = 1.0 / 16384.0;

impl<'g> Gradient<'g> {
    /// The first stage of the ghost norms, for each chunk of the batch.
    pub fn chunk_grams(&self) -> &[Grams<'g>] {
        let build = || {
            let all = self.factors().expect("the factored form exists");
            let examples = self.chunk_elements() / longest(&all).pow(2).max(1);
            let mut chunks = Vec::new();
            for range in split(self.batch(), examples) {
                let own = |factor: Factor<'g>| factor.map(|tensor| tensor.slice(0, range.clone()));
                let factors: Vec<_> = all.iter().map(|sides| sides.map(own)).collect();
                let with_earlier =
                    |i: usize| (0..=i).map(|j| self.grams(factors[i], factors[j])).collect();
                let sides = (0..factors.len()).map(with_earlier).collect();
                chunks.push(Grams { examples: range.len(), factors, sides });
            }
            chunks
        };
        self.once(&self.measured.grams, build).as_slice()
    }

    /// The second stage, which only clipping needs.
    pub fn chunk_lengths(&self) -> &[Lengths<'g>] {
        let of_chunk = |Grams { examples, factors, sides }: &Grams<'g>| {
            let of_term =
                |i: usize| [0, 1].map(|side| self.lengths(factors[i][side], sides[i][i][side]));
            let rows: Vec<_> = (0..factors.len()).map(of_term).collect();
            let sizes = rows.iter().map(|&[left, right]| (left * right).sum_over(1));
            Lengths { size: total(sizes).unwrap_or(self.zeros([*examples])), rows }
        };
        let build = || self.chunk_grams().iter().map(of_chunk).collect();
        self.once(&self.measured.lengths, build).as_slice()
    }

    pub fn ghost_norms(&self) -> Norms<'g> {
        let grams = self.chunk_grams();
        let lengths = self.chunk_lengths();
        let chunks = grams.iter().zip(lengths);
        let (squares, errors): (Vec<_>, Vec<_>) =
            chunks.map(|(grams, lengths)| self.squares_and_errors(grams, lengths)).unzip();
        let mut accurate = self.graph().concat(squares, 0);
        let mut squared = self.wide_squares(grams).unwrap_or(accurate);
        let mut error = self.graph().concat(errors, 0);
        let mut size = self.graph().concat(lengths.iter().map(|chunk| chunk.size), 0);

        let factors = &grams[0].factors;
        if let Some(shared) = self.shared() {
            let elements = self.one.numel() as f64;
            let own = accurate_sum(shared.square().reshape([1, shared.numel()]));
            let cross = 2.0 * self.terms_dot(shared);
            [squared, accurate] = [squared, accurate].map(|terms| terms + cross + own);

            let length = (own + self.length_floor(self.one.numel())).sqrt();
            let widths = factors.iter().map(|[left, right]| left.work() + right.work());
            let width = widths.max().unwrap_or(0);
            let dot_error = (width + factors.len() + 2) as f64 * roundoff(self.dtype())
                + reduction_error(self.dtype(), elements.max(count([longest(factors), width])));
            error += dot_error * length * (2.0 * size + length);
            size += length;
        }
        // Cancellation can leave a sum of products just below zero.
        let [squared, accurate] = [squared, accurate].map(|sum| sum.maximum(0.0));
        let cancellation = Some(Cancellation { error, uncancelled: size.square() });
        Norms { squared, accurate, cancellation, errors: self.ghost_errors(factors) }
    }

    /// The squared norms of an `f32` layer that is used a few times, by way of `f64`.
    ///
    /// A loss on a pair of like inputs takes the difference of two like terms. A ghost norm squares
    /// that cancellation, so in `f32` it has no digits left where they agree to one part in 4,000.
    fn wide_squares(&self, chunks: &[Grams<'g>]) -> Option<Tensor<'g>> {
        let positions: usize = chunks[0].factors.iter().map(|[left, _]| left.positions()).sum();
        let is_f32 = self.dtype() == DType::F32 && self.terms.as_ref()?.narrow_type().is_none();
        if !is_f32 || !(2..FEW_POSITIONS).contains(&positions) {
            return None;
        }
        let mut squares = Vec::new();
        for Grams { factors, .. } in chunks {
            let mut products = Vec::new();
            for (i, a) in factors.iter().enumerate() {
                for (j, b) in factors[..=i].iter().enumerate() {
                    let [left, right] = [0, 1].map(|side| a[side].gram(b[side], DType::F64));
                    let times = if i == j { 1.0 } else { 2.0 };
                    products.push((left * right).sum_over([1, 2]) * times);
                }
            }
            squares.push(total(products)?.cast(DType::F32));
        }
        Some(self.graph().concat(squares, 0))
    }

    /// The squared norms of one chunk, and the most that they are out by.
    fn squares_and_errors(
        &self,
        grams: &Grams<'g>,
        lengths: &Lengths<'g>,
    ) -> (Tensor<'g>, Tensor<'g>) {
        let (mut squares, mut errors) = (Vec::new(), Vec::new());
        let adding_pairs = (count([grams.sides.len(); 2]) + 2.0) * roundoff(self.dtype());
        for (i, with_earlier) in grams.sides.iter().enumerate() {
            for (j, &[left, right]) in with_earlier.iter().enumerate() {
                let times = if i == j { 1.0 } else { 2.0 };
                squares.push(accurate_sum(left * right) * times);

                let side_error = |side: usize| {
                    let rate = self.gram_error(grams.factors[i][side], grams.factors[j][side]);
                    let (down, across) = (lengths.rows[i][side], lengths.rows[j][side]);
                    rate * (down.unsqueeze(2) * across.unsqueeze(1))
                };
                let (left, right) = (left.abs(), right.abs());
                let products = count([left.extent(1), left.extent(2)]);
                let adding = reduction_error(self.dtype(), products) + adding_pairs;
                let error = (side_error(0) + adding * left) * right + side_error(1) * left;
                errors.push(error.sum_over([1, 2]) * times);
            }
        }
        let zeros = self.zeros([grams.examples]);
        (total(squares).unwrap_or(zeros), total(errors).unwrap_or(zeros))
    }

    /// The Gram matrix of each side of two terms: `[B, T, T']`.
    fn grams(&self, a: [Factor<'g>; 2], b: [Factor<'g>; 2]) -> [Tensor<'g>; 2] {
        let gram = |side: usize| match (a[side], b[side]) {
            (Factor::Dense(x), Factor::Dense(y)) => self.dense_factor_gram(x, y),
            (x, y) => x.gram(y, self.dtype()),
        };
        // A gather that is built before the other side's product is not fused with what follows
        // that product, so it need not wait for it. That is what frees a tied head's logits early.
        let right_is_gathered = a[1].is_dense() != b[1].is_dense();
        if right_is_gathered {
            let right = gram(1);
            return [gram(0), right];
        }
        [gram(0), gram(1)]
    }

    fn dense_factor_gram(&self, x: Tensor<'g>, y: Tensor<'g>) -> Tensor<'g> {
        let gram =
            |[x, y]: [Tensor<'g>; 2]| x.cast(self.dtype()).product(y.cast(self.dtype()).t(), true);
        let Some(part) = self.part_width([x, y]) else { return gram([x, y]) };
        let parts = x.extent(2) / part;
        // `[examples, parts, T, part]`
        let cut = |x: Tensor<'g>| {
            let shape = [x.extent(0), x.extent(1), parts, part];
            x.slice(2, ..parts * part).reshape(shape).move_axis(2, 1)
        };
        let results = parts * x.extent(1) * y.extent(1);
        let ranges = split(x.extent(0), self.chunk_elements() / results.max(1));
        let chunks = ranges.into_iter().map(|range| {
            let some = [x, y].map(|x| x.slice(0, range.clone()));
            let mut sum = gram(some.map(cut)).sum_over(1);
            if parts * part < x.extent(2) {
                sum += gram(some.map(|x| x.slice(2, parts * part..)));
            }
            sum
        });
        self.graph().concat(chunks, 0)
    }

    /// The width of the parts that the Gram matrix of these two is added up from, if it is cut.
    fn part_width(&self, factors: [Tensor<'g>; 2]) -> Option<usize> {
        let part = match self.operand_type(factors) {
            DType::BF16 | DType::F16 if self.rates().tensor_cores => NARROW_PART,
            DType::F64 => return None,
            _ => F32_PART,
        };
        let is_cut_anyway = self.rates().sum_block <= part;
        (factors[0].extent(2) > MAX_UNCUT_WIDTH && !is_cut_anyway).then_some(part)
    }

    /// The length of each position's row, from the factor's own Gram matrix: `[B, T]`.
    fn lengths(&self, factor: Factor<'g>, gram: Tensor<'g>) -> Tensor<'g> {
        let shape = [gram.extent(0), factor.positions()];
        if !factor.is_dense() {
            return self.graph().ones(self.dtype(), shape);
        }
        let own = self.graph().arange(shape[1]).broadcast_to(shape).unsqueeze(2);
        let squares = if shape[1] == 1 { gram } else { gram.gathered(own) };
        let mut floor = self.length_floor(factor.width());
        if factor.tensor().dtype() == DType::F16 && self.rates().tensor_cores {
            floor += factor.width() as f64 * LEAST_NORMAL_F16.powi(2);
        }
        (squares.squeeze(2) + floor).sqrt()
    }

    /// With this added to the squared lengths of rows of this width, the error of their dot product
    /// also covers each product and each partial sum that underflowed.
    fn length_floor(&self, width: usize) -> f64 {
        (4.0 + width as f64 / 32.0) * least_normal(self.dtype()) / roundoff(self.dtype())
    }

    /// The most that a Gram matrix's element is out by, as a fraction of its two rows' lengths.
    fn gram_error(&self, a: Factor<'g>, b: Factor<'g>) -> f64 {
        let (Factor::Dense(x), Factor::Dense(y)) = (a, b) else { return 0.0 };
        let part = self.part_width([x, y]).unwrap_or(a.width().max(1));
        // A product of two rows is a reduction in the result's type.
        let as_reduction = product_error(self.rates(), self.dtype(), part);
        let error = match (a.positions(), b.positions()) {
            (1, 1) => as_reduction,
            _ => product_error(self.rates(), self.operand_type([x, y]), part),
        };
        error + (a.width().saturating_sub(1) / part) as f64 * roundoff(self.dtype())
    }

    fn ghost_errors(&self, factors: &[[Factor<'g>; 2]]) -> ErrorBounds {
        let dtype = self.dtype();
        let positions: usize = factors.iter().map(|[left, _]| left.positions()).sum();
        let mut errors = ErrorBounds::new(dtype, self.one.numel() as f64, count([positions; 2]));
        for &[left, right] in factors {
            errors.gram = errors.gram.max(self.gram_error(left, left));
            errors.gram = errors.gram.max(self.gram_error(right, right));
        }
        for term in self.terms.iter().flat_map(|terms| &terms.terms) {
            errors.sum = errors.sum.max(self.weighted_error(term));
        }
        // The terms and the shared part are added up after they are scaled.
        errors.sum +=
            (factors.len() + 1) as f64 * roundoff(dtype) + self.isolation_error(positions);
        errors.sum_underflow *= (positions + 1) as f64;

        // What a scaled row is out by gets multiplied by the other factor's row. That is no longer
        // than a finite Gram matrix allows, nor than the uncancelled norm over the least length.
        let width = factors.iter().flatten().map(|factor| factor.work()).max().unwrap_or(0);
        let row_error = 4.0 * least_normal(dtype) * (width as f64).sqrt();
        errors.factor_underflow = row_error * positions as f64 * greatest_length(dtype);
        errors.factor_underflow_rate = row_error / self.length_floor(0).sqrt();
        errors
    }
}
