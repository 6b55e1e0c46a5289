//! Sums over the examples, in the parameter's shape.

use super::gradient::{Form, Gradient, total};
use super::terms::{Factor, Term, Terms};
use crate::graph::{ConvShape, Tensor};
use crate::primitive::ConvPass;

impl<'g> Gradient<'g> {
    /// The sum of each gradient times its weight. An example that `keep` excludes adds nothing,
    /// even if its gradient is not finite.
    pub fn weighted_sum(&self, weights: Tensor<'g>, keep: Option<Tensor<'g>>) -> Tensor<'g> {
        let weights = weights.cast(self.dtype());
        let weights = keep.map_or(weights, |keep| keep.select(weights, 0.0));
        let measured_dense = self.norms.get().is_some_and(|norms| norms.form == Form::Dense);
        // Dense gradients that the norms needed anyway, and that are small enough to keep, are free.
        let at_hand = measured_dense && self.ranges().len() == 1;
        let dense = if at_hand { self.one.numel() } else { self.dense_cost() };
        // A clipped sum must add up what was measured, and in 16 bits the two forms can be far apart.
        let usable = |terms: &&Terms<'g>| !(keep.is_some() && measured_dense && terms.rounded);
        let factored = self.terms.as_ref().filter(usable).map(|_| self.product_cost());
        let form = self.choose("sum", factored, dense);

        let Some(terms) = self.terms.as_ref().filter(|_| form == Form::Factored) else {
            return self.sum_chunks(|dense, range| {
                let weighted = dense * weights.slice(0, range.clone()).unsqueeze(1);
                kept(weighted, keep.map(|keep| keep.slice(0, range))).sum_over(0)
            });
        };
        let own = terms.terms.iter().map(|term| {
            let term = term.map_values(|values| kept(values, keep));
            self.summed(&term.scaled(|values| values * per_example(weights, values)))
        });
        let shared = terms.shared.map(|shared| {
            let any = keep.map(|keep| keep.any());
            kept(shared * weights.sum(), any)
        });
        total(own.chain(shared)).unwrap_or(self.zeros(self.one.shape()))
    }

    /// The sum of the squared gradients.
    pub fn sum_of_squares(&self) -> Tensor<'g> {
        // The square of an outer product is the outer product of the squares; that of a sum is not.
        let single = self.terms.as_ref().and_then(|terms| match terms.terms[..] {
            [ref term @ Term::Outer(left, _)]
                if left.positions() == 1 && terms.shared.is_none() =>
            {
                Some(term)
            }
            _ => None,
        });
        let form =
            self.choose("second moment", single.map(|_| self.one.numel()), self.dense_cost());
        match single.filter(|_| form == Form::Factored) {
            Some(term) => self.summed(&term.map_values(Tensor::square)),
            None => self.sum_chunks(|dense, _| dense.square().sum_over(0)),
        }
    }

    /// One term's sum over examples and positions: a single product, as in an ordinary step.
    fn summed(&self, term: &Term<'g>) -> Tensor<'g> {
        let sum = match term.map(|tensor| tensor.merge_axes(0, 2)) {
            Term::Outer(Factor::OneHot(rows, width), right) => {
                right.tensor().scattered(rows, width)
            }
            Term::Outer(left, Factor::OneHot(columns, width)) => {
                left.tensor().scattered(columns, width).t()
            }
            Term::Outer(left, right) => left.tensor().t().product(right.tensor(), true),
            Term::Conv { input, gradient, shape } => {
                let all = ConvShape { images: self.batch() * shape.images, precise: true, ..shape };
                input.convolved(gradient, ConvPass::WeightGradient, &all)
            }
        };
        sum.reshape(self.one.shape())
    }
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
