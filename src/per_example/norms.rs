//! Each example's squared norm, in the cheaper form.

use super::ceiling::{Cancellation, ErrorBounds, Norms, accurate_sum, reduction_error, roundoff};
use super::gradient::{Form, Gradient};
use super::lookups::Lookups;
use crate::graph::Tensor;

impl<'g> Gradient<'g> {
    /// The squared norms, in the cheaper form or in one that is at hand.
    pub fn norms(&self) -> Norms<'g> {
        match self.measured.factored.get().or(self.measured.dense.get()) {
            Some(&norms) => norms,
            None => {
                let (factored, dense) = self.norm_costs();
                self.norms_in(self.choose("norms", factored, dense))
            }
        }
    }

    /// What the norms would cost factored and dense. Those that are at hand are free.
    pub fn norm_costs(&self) -> (Option<f64>, f64) {
        let factored = match self.measured.factored.get() {
            Some(_) => Some(0.0),
            None => self.factors().map(|factors| self.factored_norm_cost(&factors)),
        };
        let dense = match (self.measured.dense.get(), self.split_lookups()) {
            (Some(_), _) => 0.0,
            (None, None) => self.dense_cost(),
            (None, Some((lookups, rest))) => {
                self.traffic(lookups.elements()) + rest.map_or(0.0, |rest| rest.dense_cost())
            }
        };
        (factored, dense)
    }

    /// The squared norms in a form that exists.
    pub fn norms_in(&self, form: Form) -> Norms<'g> {
        match form {
            Form::Factored => *self.once(&self.measured.factored, || self.ghost_norms()),
            Form::Dense => *self.once(&self.measured.dense, || self.dense_norms()),
        }
    }

    fn dense_norms(&self) -> Norms<'g> {
        let (mut quick, mut accurate) = (Vec::new(), Vec::new());
        let mut measure = |dense: Tensor<'g>| {
            let squares = dense.square();
            quick.push(squares.flatten(1).sum_over(1));
            accurate.push(accurate_sum(squares));
        };
        match self.split_lookups() {
            None => self.ranges().into_iter().for_each(|range| measure(self.dense(range))),
            Some((lookups, None)) => measure(lookups.merged(self.dtype())),
            Some((lookups, Some(head))) => return head.tied_norms(lookups),
        }
        let [squared, accurate] = [quick, accurate].map(|chunks| self.graph().concat(chunks, 0));
        Norms { squared, accurate, cancellation: None, errors: self.dense_errors() }
    }

    fn dense_errors(&self) -> ErrorBounds {
        let elements = self.one.numel() as f64;
        let squares = reduction_error(self.dtype(), elements);
        ErrorBounds { squares, ..ErrorBounds::new(self.dtype(), elements, elements) }
    }

    /// The norms of this gradient plus that of `lookups`. Of this one, only the rows that were
    /// looked up are held until the backward pass reaches the embedding.
    fn tied_norms(&self, lookups: Lookups<'g>) -> Norms<'g> {
        let (mut squares, mut rows) = (Vec::new(), Vec::new());
        for range in self.ranges() {
            let dense = self.dense(range.clone());
            squares.push(accurate_sum(dense.square()));
            rows.push(lookups.rows_of(dense, range));
        }
        let head = self.graph().concat(squares, 0);
        let rows = self.graph().concat(rows, 0);

        let merged = lookups.merged(self.dtype());
        let embedding = accurate_sum(merged.square());
        let cross = accurate_sum(rows * merged);
        let squared = (head + embedding + 2.0 * cross).maximum(0.0);
        let uncancelled = (head.sqrt() + embedding.sqrt()).square();

        // Two more additions make the square. In a sum, the two parts are scaled and then added.
        let two_roundings = 2.0 * roundoff(self.dtype());
        let dense = self.dense_errors();
        let error = (dense.squares + two_roundings) * uncancelled;
        let errors = ErrorBounds { sum: two_roundings + self.isolation_error(1), ..dense };
        let cancellation = Some(Cancellation { error, uncancelled });
        Norms { squared, accurate: squared, cancellation, errors }
    }
}
