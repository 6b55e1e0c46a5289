//! Examples, and batches of them.

use std::slice::Chunks;

use crate::array::{Array, TensorType};
use crate::error::{Result, ensure};
use crate::primitive::Stream;

/// `N` arrays whose first axis counts the same examples, such as images and their labels.
///
/// ```
/// use pergrad::{Array, data::Dataset};
///
/// let data = Dataset::new([Array::from([0.5f32, 1.5, 2.5]), Array::from([0i64, 1, 0])])?;
/// let sizes: Vec<_> = data.batches(2)?.shuffled(7).map(|[x, _]| x.len()).collect();
/// assert_eq!(sizes, [2, 1]);
/// # Ok::<(), pergrad::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Dataset<const N: usize> {
    arrays: [Array; N],
}

impl<const N: usize> Dataset<N> {
    /// Fails unless every array has the same first extent.
    pub fn new(arrays: [Array; N]) -> Result<Self> {
        let len = arrays.first().and_then(|array| array.shape().first());
        ensure!(
            len.is_some() && arrays.iter().all(|array| array.shape().first() == len),
            Shape,
            "the first axis of each of {:?} must count the same examples",
            arrays.each_ref().map(Array::shape)
        );
        Ok(Self { arrays })
    }

    /// The number of examples.
    pub fn len(&self) -> usize {
        self.arrays[0].shape()[0]
    }

    /// Whether there are no examples.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// All the examples, in the form that a program takes.
    pub fn arrays(&self) -> &[Array; N] {
        &self.arrays
    }

    /// A batch of the examples at these positions.
    pub fn select(&self, examples: &[usize]) -> Result<[Array; N]> {
        let (len, last) = (self.len(), examples.iter().max());
        ensure!(
            last.is_none_or(|&last| last < len),
            OutOfRange,
            "example {} is outside 0..{len}",
            last.unwrap_or(&0)
        );
        Ok(self.rows(examples))
    }

    /// Every example once, in order, in batches of `size`. The last batch may be short.
    pub fn batches(&self, size: usize) -> Result<Batches<'_, N>> {
        ensure!(size > 0, InvalidArgument, "the batch size must be at least 1");
        Ok(Batches {
            dataset: self,
            order: (0..self.len()).collect(),
            size,
            drop_last: false,
            next: 0,
        })
    }

    fn rows(&self, examples: &[usize]) -> [Array; N] {
        self.arrays.each_ref().map(|array| {
            let size = TensorType::new(array.dtype(), &array.shape()[1..]).bytes();
            let rows: Vec<_> =
                examples.iter().map(|&row| &array.bytes()[row * size..][..size]).collect();
            let shape = [&[examples.len()], &array.shape()[1..]].concat();
            Array::from_bytes(TensorType::new(array.dtype(), shape), &rows.concat())
        })
    }
}

/// One pass over a [`Dataset`]. A batch is an array of [`Array`]s, which a program takes as its inputs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Batches<'a, const N: usize> {
    dataset: &'a Dataset<N>,
    order: Vec<usize>,
    size: usize,
    drop_last: bool,
    next: usize,
}

impl<const N: usize> Batches<'_, N> {
    /// Visits the examples in a random order that depends only on `seed`. Use a new one each epoch.
    pub fn shuffled(self, seed: u64) -> Self {
        Self { order: Stream::new(seed).permutation(self.dataset.len()), ..self }
    }

    /// Whether a short last batch is left out. By default it is not.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    fn batches(&self) -> Chunks<'_, usize> {
        let dropped = if self.drop_last { self.order.len() % self.size } else { 0 };
        self.order[..self.order.len() - dropped].chunks(self.size)
    }
}

impl<const N: usize> Iterator for Batches<'_, N> {
    type Item = [Array; N];

    fn next(&mut self) -> Option<Self::Item> {
        self.nth(0)
    }

    /// Skips without copying, so that resuming in the middle of an epoch is cheap.
    fn nth(&mut self, skipped: usize) -> Option<Self::Item> {
        let position = self.next.saturating_add(skipped);
        self.next = position.saturating_add(1);
        self.batches().nth(position).map(|examples| self.dataset.rows(examples))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.batches().len().saturating_sub(self.next);
        (left, Some(left))
    }
}

impl<const N: usize> ExactSizeIterator for Batches<'_, N> {}
