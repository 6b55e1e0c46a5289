//! Dot products of gradients: each with itself, with a given direction, and with every other.
//!
//! All rest on one identity: the dot product of `a (x) b` and `c (x) d` is `(a . c) (b . d)`.

use std::cmp::Ordering;
use std::ops::Range;

use super::dense::split;
use super::gradient::{Form, Gradient, MEMORY_COST, Norms, total};
use super::terms::{Factor, Term};
use crate::array::DType;
use crate::graph::{Context, ConvShape, Tensor};
use crate::primitive::ConvPass;

/// Every two dense chunks make a block of the Gram matrix, so chunks grow to keep the graph small.
const MAX_GRAM_CHUNKS: usize = 32;

impl<'g> Gradient<'g> {
    pub fn norms(&self) -> Norms<'g> {
        let build = || {
            let factors = self.factors();
            let factored = factors.as_deref().map(|all| pair_cost(all, all) + self.patch_cost());
            let form = self.choose("norms", factored, self.dense_cost());
            match factors.filter(|_| form == Form::Factored) {
                Some(factors) => self.factored_norms(&factors),
                None => {
                    let squared = self.map_chunks(|dense| dense.square().sum_over(1));
                    Norms { squared, ceiling: squared, form }
                }
            }
        };
        // They are kept for later use, so must not belong to a branch that happens to ask first.
        let outside = |context: &mut Context| context.guard = self.guard;
        *self.norms.get_or_init(|| self.graph().with(outside, build))
    }

    /// The cost of writing out a convolution's patches, which its factored form needs. They are
    /// gathered a few taps at a time, which takes about twice as long as a plain copy.
    fn patch_cost(&self) -> usize {
        let patches = |term: &Term<'g>| match term {
            Term::Conv { .. } => {
                term.factors().map_or(0, |[_, patches]| patches.positions() * patches.width())
            }
            Term::Outer(..) => 0,
        };
        let terms = self.terms.iter().flat_map(|terms| &terms.terms);
        2 * MEMORY_COST * terms.map(patches).sum::<usize>()
    }

    fn factored_norms(&self, factors: &[[Factor<'g>; 2]]) -> Norms<'g> {
        let positions = || factors.iter().map(|[left, _]| left.positions());
        let some = |range: Range<usize>| {
            let own =
                |sides: [Factor<'g>; 2]| sides.map(|side| side.map(|x| x.slice(0, range.clone())));
            let pairs = (0..factors.len()).flat_map(|i| (i..factors.len()).map(move |j| (i, j)));
            let products = pairs.map(|(i, j)| {
                let product = self.position_products(own(factors[i]), own(factors[j]));
                product.sum_over([1, 2]) * if i == j { 1.0 } else { 2.0 }
            });
            let sizes = factors.iter().map(|&sides| {
                let [left, right] = own(sides).map(|side| side.squared_lengths(self.dtype()));
                (left * right).sqrt().sum_over(1)
            });
            let zeros = self.zeros([range.len()]);
            (total(products).unwrap_or(zeros), total(sizes).unwrap_or(zeros))
        };
        let ranges = split(self.batch(), self.chunk_elements() / longest(factors).pow(2).max(1));
        let (squares, sizes): (Vec<_>, Vec<_>) = ranges.into_iter().map(some).unzip();
        // `size` is the norm that there would be if nothing cancelled.
        let [mut squared, mut size] = [squares, sizes].map(|parts| self.graph().concat(parts, 0));
        if let Some(shared) = self.shared() {
            squared = squared + 2.0 * self.terms_dot(shared) + shared.square().sum();
            size += shared.square().sum().sqrt();
        }
        // Cancellation can leave a sum of products just below zero.
        let squared = squared.maximum(0.0);
        let epsilon = if self.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        let ceiling = match positions().sum::<usize>() + usize::from(self.shared().is_some()) {
            0 | 1 => squared,
            _ => squared + ((2.0 * epsilon).sqrt() * size.stop_gradient()).square(),
        };
        Norms { squared, ceiling, form: Form::Factored }
    }

    /// `[B, T, T']`
    fn position_products(&self, a: [Factor<'g>; 2], b: [Factor<'g>; 2]) -> Tensor<'g> {
        a[0].gram(b[0], self.dtype()) * a[1].gram(b[1], self.dtype())
    }

    /// `[B]`, for a direction in the parameter's shape.
    pub fn dot(&self, direction: Tensor<'g>) -> Tensor<'g> {
        let direction = direction.cast(self.dtype());
        let factored = self.terms.as_ref().map(|_| self.product_cost());
        if self.choose("dot products", factored, self.dense_cost()) == Form::Dense {
            let column = direction.reshape([direction.numel(), 1]);
            return self.map_chunks(|dense| dense.product(column, true).squeeze(1));
        }
        let own = self.terms_dot(direction);
        self.shared().map_or(own, |shared| own + (shared * direction).sum())
    }

    /// [`dot`](Self::dot), without the shared part.
    fn terms_dot(&self, direction: Tensor<'g>) -> Tensor<'g> {
        let matrix =
            |left: Factor<'g>, right: Factor<'g>| direction.reshape([left.width(), right.width()]);
        let dot = |term: &Term<'g>| match *term {
            Term::Outer(left, right @ Factor::Dense(values)) => {
                left.times(matrix(left, right)) * values
            }
            Term::Outer(left, right) => right.times(matrix(left, right).t()) * left.tensor(),
            Term::Conv { input, gradient, ref shape } => {
                let all = ConvShape {
                    images: self.batch() * shape.images,
                    precise: true,
                    ..shape.clone()
                };
                let weight = direction.reshape(shape.result(ConvPass::WeightGradient));
                let output = input.merge_axes(0, 2).convolved(weight, ConvPass::Forward, &all);
                output.reshape(gradient.shape()) * gradient
            }
        };
        let terms = self.terms.iter().flat_map(|terms| &terms.terms);
        total(terms.map(|term| dot(term).flatten(1).sum_over(1)))
            .unwrap_or(self.zeros([self.batch()]))
    }

    /// `[B, B']`: each example with each of `other`, which may be `self`.
    pub fn gram(&self, other: &Self) -> Tensor<'g> {
        let chunks = [self, other].map(|side| side.ranges().len().min(MAX_GRAM_CHUNKS));
        let factors = self.factors().zip(other.factors()).filter(|(own, others)| {
            own.first().zip(others.first()).is_none_or(|(a, b)| a[0].width() == b[0].width())
        });
        let factored = factors.as_ref().map(|(own, others)| {
            other.batch().saturating_mul(pair_cost(own, others)).saturating_add(self.patch_cost())
        });
        let dense = self.dense_cost() * chunks[1].div_ceil(2) + other.batch() * self.one.numel();
        let form = self.choose("Gram matrix", factored, dense);
        match factors.filter(|_| form == Form::Factored) {
            Some((own, others)) => self.factored_gram(other, &own, &others),
            None => self.dense_gram(other, chunks),
        }
    }

    fn factored_gram(
        &self,
        other: &Self,
        own: &[[Factor<'g>; 2]],
        others: &[[Factor<'g>; 2]],
    ) -> Tensor<'g> {
        let columns = other.batch();
        // All positions of all examples, as if they were one example's.
        let pooled = |x: Tensor<'g>| x.merge_axes(0, 2).unsqueeze(0);
        let rows = |range: Range<usize>| {
            let pairs = own.iter().flat_map(|a| others.iter().map(move |b| (a, b)));
            let blocks = pairs.map(|(a, b)| {
                let shape = [range.len(), a[0].positions(), columns, b[0].positions()];
                let a = a.map(|side| side.map(|x| pooled(x.slice(0, range.clone()))));
                let products = self.position_products(a, b.map(|side| side.map(pooled)));
                products.reshape(shape).sum_over([1, 3])
            });
            total(blocks).unwrap_or(self.zeros([range.len(), columns]))
        };
        let row_elements = columns * longest(own) * longest(others);
        let ranges = split(self.batch(), self.chunk_elements() / row_elements.max(1));
        let gram = self.graph().concat(ranges.into_iter().map(rows), 0);
        let shared = [
            self.shared().map(|shared| other.terms_dot(shared)),
            other.shared().map(|shared| self.terms_dot(shared).unsqueeze(1)),
            self.shared().zip(other.shared()).map(|(a, b)| (a * b).sum()),
        ];
        shared.into_iter().flatten().fold(gram, |gram, part| gram + part)
    }

    fn dense_gram(&self, other: &Self, chunks: [usize; 2]) -> Tensor<'g> {
        let [rows, columns] = [(self, chunks[0]), (other, chunks[1])]
            .map(|(side, chunks)| split(side.batch(), side.batch().div_ceil(chunks)));
        let symmetric = std::ptr::eq(self, other);
        let mut blocks: Vec<Vec<Tensor<'g>>> = Vec::new();
        for (i, range) in rows.into_iter().enumerate() {
            let own = self.dense(range);
            let block = |j: usize| match j.cmp(&i) {
                Ordering::Less if symmetric => blocks[j][i].t(),
                Ordering::Equal if symmetric => own.product(own.t(), true),
                _ => own.product(other.dense(columns[j].clone()).t(), true),
            };
            let row = (0..columns.len()).map(block).collect();
            blocks.push(row);
        }
        self.graph().concat(blocks.into_iter().map(|row| self.graph().concat(row, 1)), 0)
    }
}

fn longest(factors: &[[Factor<'_>; 2]]) -> usize {
    factors.iter().map(|[left, _]| left.positions()).max().unwrap_or(0)
}

/// The multiplications in the products of every position of one example with every one of another.
fn pair_cost(own: &[[Factor<'_>; 2]], others: &[[Factor<'_>; 2]]) -> usize {
    let pair = |a: &[Factor<'_>; 2], b: &[Factor<'_>; 2]| {
        let work = a[0].work().min(b[0].work()) + a[1].work().min(b[1].work());
        a[0].positions().saturating_mul(b[0].positions()).saturating_mul(work)
    };
    own.iter().flat_map(|a| others.iter().map(move |b| pair(a, b))).fold(0, usize::saturating_add)
}
