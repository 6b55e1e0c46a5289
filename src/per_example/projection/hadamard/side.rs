//! A randomised Hadamard transform of one side of a matrix, as two matrix products.
//!
//! The features get random signs, and go into *blocks* by their index modulo a prime. The first product
//! takes each block to one number for each *output*. For each output, the second takes the numbers of
//! all the blocks to one for each *band*. So every feature reaches all `outputs * bands` results.
//!
//! For example, 768 features make 29 blocks of at most 27, then 32 outputs of 29 numbers, and then 32
//! outputs of 32 bands. That takes about 70 multiplications a feature, where one product would take 1,024.

use super::primes::prime_at_least;
use crate::array::DType;
use crate::graph::{Graph, Tensor};
use crate::per_example::cost::count;
use crate::per_example::gradient::Gradient;
use crate::per_example::projection::draws::Draws;
use crate::per_example::terms::Factor;

/// A vector that lies in one block gives outputs of uneven sizes, which triples the variance. So even
/// a narrow side has this many.
const LEAST_BLOCKS: usize = 11;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Sizes {
    /// The number of features.
    pub width: usize,
    /// A power of two.
    pub outputs: usize,
    /// A power of two.
    pub bands: usize,
}

impl Sizes {
    fn blocks(self) -> usize {
        prime_at_least(self.width.div_ceil(self.outputs).max(LEAST_BLOCKS)).min(self.width)
    }

    /// The most features in a block, which is no more than the outputs.
    fn block_len(self) -> usize {
        self.width.div_ceil(self.blocks())
    }

    /// What this side adds to the variance of a cosine.
    ///
    /// Each run of `bands` blocks is kept exactly, by the rows of one Hadamard matrix. Only blocks of
    /// different runs overlap.
    pub fn variance(self) -> f64 {
        let (blocks, bands) = (self.blocks(), self.bands);
        let pairs_in_a_run = count([blocks / bands, bands, bands]) + count([blocks % bands; 2]);
        (1.0 - pairs_in_a_run / count([blocks; 2])) / count([self.outputs, bands])
    }

    /// The seconds that it takes to transform this many dense rows.
    pub fn cost(self, gradient: &Gradient<'_>, rows: usize) -> f64 {
        let between = count([rows, self.outputs, self.blocks()]);
        let written = count([rows, self.width]) + between + count([rows, self.outputs, self.bands]);
        let multiplications = between * (self.block_len() + self.bands) as f64;
        gradient.product(multiplications, 0.0, gradient.dtype()) + gradient.traffic(2.0 * written)
    }
}

/// The tables of one transform.
#[derive(Clone, Copy)]
pub(super) struct Side<'g> {
    sizes: Sizes,
    /// `[width]`
    signs: Tensor<'g>,
    /// `[outputs, block_len]`
    first: Tensor<'g>,
    /// `[outputs, blocks, bands]`, with the scale, and of the results' type.
    second: Tensor<'g>,
}

impl<'g> Side<'g> {
    pub fn new(sizes: Sizes, draws: Draws<'g>, dtype: DType) -> Self {
        let Sizes { width, outputs, bands } = sizes;
        let (graph, blocks) = (draws.graph, sizes.blocks());
        let runs = blocks.div_ceil(bands);
        let signs = |name: &str| draws.named(name).sign_matrix([outputs * runs, bands], dtype);
        // The two sides share the scale of the sum over the bands.
        let scale = (outputs as f64 * (bands as f64).sqrt()).sqrt();
        let second = hadamard(graph, bands, bands).cast(dtype)
            * signs("blocks").unsqueeze(2)
            * (signs("bands") / scale).unsqueeze(1);
        Self {
            sizes,
            signs: draws.named("features").signs(graph.arange(width), DType::F32),
            first: hadamard(graph, outputs, sizes.block_len()),
            second: second.reshape([outputs, runs * bands, bands]).slice(1, ..blocks),
        }
    }

    /// A batched factor as `[B, outputs, positions * bands]`.
    pub fn transform(self, factor: Factor<'g>) -> Tensor<'g> {
        let Sizes { outputs, bands, .. } = self.sizes;
        let transformed = match factor.map(|tensor| tensor.merge_axes(0, 2)) {
            Factor::Dense(rows) => self.of_rows(rows),
            Factor::OneHot(features, _) => self.of_features(features),
        };
        let batch = factor.tensor().extent(0);
        transformed.reshape([outputs, batch, factor.positions() * bands]).move_axis(0, 1)
    }

    /// `[N, width]` to `[outputs, N, bands]`
    fn of_rows(self, rows: Tensor<'g>) -> Tensor<'g> {
        let (count, dtype) = (rows.extent(0), self.second.dtype());
        let blocks = self.sizes.blocks();
        // Both operands are exact in the rows' type, so 16-bit ones go to tensor cores. As a batch of
        // one, this wide product is not taken for a model's logits and split.
        let first = self.first.cast(rows.dtype()).cast(dtype).unsqueeze(0);
        let signed = self.in_blocks(rows).reshape([1, self.sizes.block_len(), count * blocks]);
        let between = first.product(signed.cast(dtype), true);
        between.reshape([self.sizes.outputs, count, blocks]).product(self.second, true)
    }

    /// `[N, width]` to `[block_len, N, blocks]`, times the signs.
    fn in_blocks(self, rows: Tensor<'g>) -> Tensor<'g> {
        let signs = self.signs.cast(rows.dtype()).unsqueeze(0);
        let blocks = self.sizes.blocks();
        let shortest = self.sizes.width / blocks;
        let even = shortest * blocks;
        // The features that are left over are handled separately, as padding first would take another pass.
        let cut = |x: Tensor<'g>| {
            x.slice(1, ..even).reshape([x.extent(0), shortest, blocks]).move_axis(0, 1)
        };
        let most = cut(rows) * cut(signs);
        if even == self.sizes.width {
            return most;
        }
        let rest = rows.slice(1, even..) * signs.slice(1, even..);
        let last = rest.pad(1, 0, blocks - rest.extent(1), 0.0).unsqueeze(0);
        rows.graph.concat([most, last], 0)
    }

    /// The same for the `N` rows of the identity matrix that have these indices.
    fn of_features(self, features: Tensor<'g>) -> Tensor<'g> {
        let blocks = self.sizes.blocks() as f64;
        let for_each_output = |x: Tensor<'g>| x.broadcast_to([self.sizes.outputs, x.numel()]);
        let first = self.first.gathered(for_each_output(features.div_trunc(blocks)));
        let signed = (first * self.signs.gathered(features)).cast(self.second.dtype());
        self.second.gathered(for_each_output(features % blocks)) * signed.unsqueeze(2)
    }
}

/// The first `columns` of Sylvester's Hadamard matrix, whose entry is -1 where the row's and the
/// column's indices have an odd number of bits in common.
fn hadamard(graph: &Graph, order: usize, columns: usize) -> Tensor<'_> {
    let sign = |bits: usize| if bits.count_ones().is_multiple_of(2) { 1f32 } else { -1.0 };
    let signs = graph.constant(Vec::from_iter((0..order).map(sign)));
    let common = graph.arange(order).unsqueeze(1) & graph.arange(columns);
    signs.gathered(common.flatten(0)).reshape([order, columns])
}
