//! The random numbers of a map. They are hashes of positions, so none is stored.

use crate::array::DType;
use crate::graph::{Graph, Tensor};
use crate::per_example::gradient::Gradient;
use crate::primitive::Stream;

#[derive(Clone, Copy)]
pub(super) struct Draws<'g> {
    pub graph: &'g Graph,
    stream: Stream,
}

impl<'g> Draws<'g> {
    pub fn new(graph: &'g Graph, seed: u64) -> Self {
        Self { graph, stream: Stream::new(seed) }
    }

    pub fn of_parameter(gradient: &Gradient<'g>, seed: u64) -> Self {
        let graph = gradient.graph();
        Self::new(graph, seed).named(graph.variables().name(gradient.variable))
    }

    /// Independent draws for each name.
    pub fn named(self, name: &str) -> Self {
        Self { stream: self.stream.named(name), ..self }
    }

    /// 1 or -1 for each of `positions`.
    pub fn signs(self, positions: Tensor<'g>, dtype: DType) -> Tensor<'g> {
        sign_of(self.bits(positions), dtype)
    }

    /// The [`signs`](Self::signs) of a matrix's row-major positions.
    pub fn sign_matrix(self, shape: [usize; 2], dtype: DType) -> Tensor<'g> {
        self.signs(self.graph.arange(shape[0] * shape[1]), dtype).reshape(shape)
    }

    /// An integer in `0..bound` for each of `positions`.
    pub fn below(self, bound: usize, positions: Tensor<'g>) -> Tensor<'g> {
        (self.bits(positions) & self.graph.integer(i64::MAX)) % bound as f64
    }

    /// What [`Tensor::hash`] takes to give these draws' bits.
    pub fn key(self) -> i64 {
        self.stream.key()
    }

    fn bits(self, positions: Tensor<'g>) -> Tensor<'g> {
        self.graph.integer(self.key()).hash(positions)
    }
}

/// 1 or -1, from the highest of each integer's random `bits`.
pub(super) fn sign_of(bits: Tensor<'_>, dtype: DType) -> Tensor<'_> {
    1.0 - 2.0 * bits.lt(0.0).cast(dtype)
}
