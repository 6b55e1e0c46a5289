//! The terms of the training loss that have weights of their own: examples, or their tokens.

use std::ops::Range;

use crate::data::Examples;

/// Numbers the terms, example by example.
pub(super) struct Terms {
    /// The first of each example's, and then the number of all.
    starts: Vec<usize>,
}

impl Terms {
    pub fn new(examples: &Examples, are_tokens: bool) -> Self {
        let mut starts = vec![0];
        for example in 0..examples.len() {
            let own = if are_tokens { examples.padded_length(example) } else { 1 };
            starts.push(starts[example] + own);
        }
        Self { starts }
    }

    pub fn count(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    pub fn of(&self, example: usize) -> Range<usize> {
        self.starts[example]..self.starts[example + 1]
    }

    /// Each example's sum, of a value for each term.
    pub fn sums(&self, values: &[f64]) -> Vec<f64> {
        self.starts.windows(2).map(|ends| values[ends[0]..ends[1]].iter().sum()).collect()
    }
}
