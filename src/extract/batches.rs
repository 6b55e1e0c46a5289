//! The order in which a job takes its examples.

use std::ops::Range;

use super::budget::{Budget, resized};
use crate::array::Array;
use crate::data::Examples;
use crate::error::Result;
use crate::runtime::{Fit, Footprint};

/// Batches of examples of one padded length each. The longest come first, so that a job that cannot
/// fit in memory fails at once.
pub(crate) struct Batches {
    order: Vec<usize>,
    batches: Vec<Range<usize>>,
    /// The batch size for each padded length, longest first.
    pub sizes: Vec<usize>,
}

impl Batches {
    /// `size_for` is given all the examples of each length in turn, and says how many make a batch.
    pub fn new(
        examples: &Examples,
        indices: impl IntoIterator<Item = usize>,
        mut size_for: impl FnMut(&[usize]) -> Result<usize>,
    ) -> Result<Self> {
        let mut order = Vec::new();
        let mut batches = Vec::new();
        let mut sizes = Vec::new();
        for bucket in examples.buckets(indices, |&example| example) {
            let size = size_for(&bucket)?;
            sizes.push(size);
            for batch in bucket.chunks(size) {
                batches.push(order.len()..order.len() + batch.len());
                order.extend(batch);
            }
        }
        Ok(Self { order, batches, sizes })
    }

    /// In sizes whose `footprint` fits in the budget.
    pub fn fitted(
        budget: &Budget,
        examples: &Examples,
        indices: impl IntoIterator<Item = usize>,
        mut footprint: impl FnMut(&[Array], Fit) -> Result<Footprint>,
    ) -> Result<Self> {
        Self::new(examples, indices, |bucket| {
            let sample = examples.batch(&bucket[..1])?;
            budget.batch_size(bucket.len(), |size, fit| footprint(&resized(&sample, size)?, fit))
        })
    }

    pub fn len(&self) -> usize {
        self.batches.len()
    }

    /// The examples of a batch, in rising order.
    pub fn get(&self, batch: usize) -> &[usize] {
        &self.order[self.batches[batch].clone()]
    }

    /// The examples of all the batches before this one.
    pub fn before(&self, batch: usize) -> &[usize] {
        &self.order[..self.batches.get(batch).map_or(self.order.len(), |range| range.start)]
    }
}
