//! The map `hadamard-sketch-2`. `tests/fixtures/projection.py` defines it with explicit matrices.
//!
//! A large parameter is sketched as a [matrix](matrices), which works on the factors of its gradient.
//! A small one is sketched as a [vector](vectors), from its dense gradient.

mod matrices;
mod primes;
mod side;
mod vectors;

use crate::graph::Tensor;
use crate::per_example::gradient::{Gradient, total, widest_dtype};
use matrices::MatrixSketch;
use vectors::VectorSketch;

/// A matrix with at most this many entries for each dimension is quicker to sketch as a vector.
const SMALL_MATRIX: usize = 8;
/// Likewise a convolution's weight. Its factors have many positions, so they pay only in a larger one.
const SMALL_CONVOLUTION: usize = 64;

/// `[B, dimensions]`
pub(super) fn project<'g>(gradients: &[Gradient<'g>], dimensions: usize, seed: u64) -> Tensor<'g> {
    let dtype = widest_dtype(gradients);
    let mut matrices = MatrixSketch::new(dimensions, seed, dtype);
    let mut vectors = VectorSketch::new(dimensions, seed, dtype);
    // Last layer first, as the backward pass reaches them.
    for gradient in gradients.iter().rev() {
        let small = if gradient.one.rank() > 2 { SMALL_CONVOLUTION } else { SMALL_MATRIX };
        let len = gradient.one.numel();
        match gradient.matrix_shape() {
            Some(shape) if len > small * dimensions => matrices.add(gradient, shape),
            _ if len > 0 => vectors.add(gradient),
            _ => {}
        }
    }
    let first = &gradients[0];
    let parts = [matrices.finish(), vectors.finish()];
    total(parts.into_iter().flatten())
        .unwrap_or_else(|| first.graph().zeros(dtype, [first.batch(), dimensions]))
}
