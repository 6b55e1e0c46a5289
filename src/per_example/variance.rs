//! The variance of the gradient over examples.
//!
//! In `f32`, the mean square less the squared mean is all rounding once the mean is a few hundred
//! deviations from zero. So dense gradients are centred first, and factors are multiplied in `f64`.

use super::gradient::{Form, Gradient};
use super::terms::Term;
use crate::array::DType;
use crate::graph::Tensor;

impl<'g> Gradient<'g> {
    /// With the divisor `B`, in the parameter's shape.
    pub fn variance(&self) -> Tensor<'g> {
        // What all examples share adds nothing to the variance.
        let term = self.single_outer_product().filter(|_| self.dtype() != DType::F64);
        let factored = term.map(|term| 2.0 * self.term_cost(term, DType::F64));
        let form = self.choose("variance", factored, 2.0 * self.dense_cost());
        let [sum, sum_of_squares] = match term {
            Some(term) if form == Form::Factored => self.wide_moments(term),
            _ => self.centred_moments(),
        };
        let count = self.batch() as f64;
        (sum_of_squares / count - (sum / count).square()).maximum(0.0).cast(self.dtype())
    }

    /// The sum over examples of a term and of its square, in `f64`.
    fn wide_moments(&self, term: &Term<'g>) -> [Tensor<'g>; 2] {
        let term = term.cast(DType::F64);
        let squared = term.map_values(Tensor::square);
        [self.summed(&term, DType::F64), self.summed(&squared, DType::F64)]
    }

    /// The sum over examples of the deviation from the mean and of its square. The first is not quite
    /// zero, and corrects for the mean's own rounding.
    fn centred_moments(&self) -> [Tensor<'g>; 2] {
        let mean = self.weighted_sum(None).reshape([self.one.numel()]) / self.batch() as f64;
        let mut sums = [self.zeros(mean.shape()); 2];
        for range in self.ranges() {
            let deviations = self.dense(range) - mean;
            sums[0] += deviations.sum_over(0);
            sums[1] += deviations.square().sum_over(0);
        }
        sums.map(|sum| sum.reshape(self.one.shape()))
    }
}
