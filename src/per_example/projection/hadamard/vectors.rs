//! The sketch of vectors and small matrices: a count sketch in which each entry has several buckets.
//!
//! The entries get random signs, and are cut into *rows* of a prime length: 61 for 2,048 dimensions.
//! Each row is added to every one of 33 rows of buckets, with a random sign for each. That is a matrix
//! product, and the rows of many parameters go through it together.

use std::ops::Range;

use super::primes::prime_at_most;
use crate::array::DType;
use crate::graph::Tensor;
use crate::per_example::gradient::Gradient;
use crate::per_example::projection::draws::{Draws, sign_of};

/// The least number of buckets for each entry. Two large entries that share theirs overlap by only about
/// the inverse of its root.
const BUCKETS_AN_ENTRY: usize = 32;
/// A shorter vector is repeated to fill this many rows, or all of them would meet in a few buckets.
const LEAST_ROWS: usize = 4;
/// With this many rows in a product, its result costs little beside them. More would only take memory.
const ENOUGH_ROWS: usize = 1024;

/// The sum of the sketches of the vectors so far.
pub(super) struct VectorSketch<'a, 'g> {
    dimensions: usize,
    seed: u64,
    dtype: DType,
    row_len: usize,
    /// Those that will be in the next product.
    waiting: Vec<Vector<'a, 'g>>,
    /// `[B, rows of buckets, row_len]`
    sum: Option<Tensor<'g>>,
}

struct Vector<'a, 'g> {
    gradient: &'a Gradient<'g>,
    copies: usize,
    /// Its place among the product's rows.
    rows: Range<usize>,
}

impl<'a, 'g> VectorSketch<'a, 'g> {
    pub fn new(dimensions: usize, seed: u64, dtype: DType) -> Self {
        let row_len = prime_at_most(dimensions / BUCKETS_AN_ENTRY).unwrap_or(1);
        Self { dimensions, seed, dtype, row_len, waiting: Vec::new(), sum: None }
    }

    /// The parameter is not empty.
    pub fn add(&mut self, gradient: &'a Gradient<'g>) {
        let len = gradient.one.numel();
        let copies = (LEAST_ROWS * self.row_len).div_ceil(len);
        let rows = (copies * len).div_ceil(self.row_len);

        let multiplications = rows as f64 * self.dimensions as f64;
        let sketching = gradient.product(multiplications, 0.0, self.dtype);
        gradient.choose("projection", None, gradient.dense_cost() + sketching);

        // A vector that needs several chunks is thus alone in its product.
        let rows_in_a_chunk = gradient.chunk_elements() / gradient.batch().max(1) / self.row_len;
        if self.waiting_rows() + rows > rows_in_a_chunk.min(ENOUGH_ROWS) {
            self.multiply();
        }
        let start = self.waiting_rows();
        self.waiting.push(Vector { gradient, copies, rows: start..start + rows });
    }

    /// `[B, dimensions]`, unless there was no vector.
    pub fn finish(mut self) -> Option<Tensor<'g>> {
        self.multiply();
        let buckets = self.sum?.flatten(1);
        Some(buckets.pad(1, 0, self.dimensions - buckets.extent(1), 0.0))
    }

    fn waiting_rows(&self) -> usize {
        self.waiting.last().map_or(0, |vector| vector.rows.end)
    }

    /// Adds the vectors that are waiting to the sum.
    fn multiply(&mut self) {
        let Some(&Vector { gradient: first, .. }) = self.waiting.first() else { return };
        let (graph, rows) = (first.graph(), self.waiting_rows());
        let bucket_rows = self.dimensions / self.row_len;
        let keys = self.row_keys().unsqueeze(1);
        let signs = |positions: Tensor<'g>| sign_of(keys.hash(positions), self.dtype);
        let entry_signs = signs(graph.arange(self.row_len)).flatten(0);
        let row_signs = signs(graph.arange(bucket_rows) + self.row_len as f64);
        let weights = (row_signs / (bucket_rows as f64).sqrt()).t();

        let mut chunks = Vec::new();
        for examples in first.ranges() {
            let mut pieces = Vec::new();
            for vector in &self.waiting {
                pieces.extend(self.signed_rows(vector, examples.clone(), entry_signs));
            }
            let entries = graph.concat(pieces, 1).reshape([examples.len(), rows, self.row_len]);
            let weights = weights.broadcast_to([examples.len(), bucket_rows, rows]);
            chunks.push(weights.product(entries, true));
        }
        let sketch = graph.concat(chunks, 0);
        self.sum = Some(self.sum.map_or(sketch, |sum| sum + sketch));
        self.waiting.clear();
    }

    /// The key of each waiting row's signs, from its parameter's name and its index in that parameter.
    fn row_keys(&self) -> Tensor<'g> {
        let (mut keys, mut starts) = (Vec::new(), Vec::new());
        for Vector { gradient, rows, .. } in &self.waiting {
            keys.resize(rows.end, Draws::of_parameter(gradient, self.seed).key());
            starts.resize(rows.end, rows.start as i64);
        }
        let graph = self.waiting[0].gradient.graph();
        let indices = graph.arange(keys.len()) - graph.constant(starts);
        graph.constant(keys).hash(indices)
    }

    /// A vector's entries times their `signs`, and the zeros that fill its last row: `[examples, ..]`.
    fn signed_rows(
        &self,
        &Vector { gradient, copies, ref rows }: &Vector<'a, 'g>,
        examples: Range<usize>,
        signs: Tensor<'g>,
    ) -> [Tensor<'g>; 2] {
        let (count, len) = (examples.len(), gradient.one.numel());
        let mut entries = gradient.dense(examples).cast(self.dtype);
        if copies > 1 {
            let repeated = entries.unsqueeze(1).broadcast_to([count, copies, len]);
            entries = repeated.flatten(1) / (copies as f64).sqrt();
        }
        let start = rows.start * self.row_len;
        let signed = entries * signs.slice(0, start..start + copies * len);
        let padding = rows.len() * self.row_len - copies * len;
        [signed, signs.graph.zeros(self.dtype, [count, padding])]
    }
}
