//! Full per-example gradients, a bounded number of examples at a time.

use std::collections::BTreeSet;
use std::ops::Range;

use super::vectorize::{Mapped, Vectorizer};
use crate::graph::{NodeId, Op, Tensor};

const DEFAULT_CHUNK_ELEMENTS: usize = 1 << 23;

/// The one-example graph, and the means to vectorise parts of it again.
pub(super) struct Examples<'g> {
    pub vectorizer: Vectorizer<'g>,
    /// The most elements in a chunk of dense gradients, or of products between positions.
    pub chunk_elements: usize,
    /// The elements in an example's largest activation.
    activation: usize,
    /// The nodes of the backward pass that are larger than any activation, and all that follows from
    /// them: the parts that only exist as parameter gradients, and so must not be built for all
    /// examples at once.
    bulky: BTreeSet<NodeId>,
}

impl<'g> Examples<'g> {
    pub fn new(
        mut vectorizer: Vectorizer<'g>,
        forward: &[Tensor<'g>],
        backward: &[Tensor<'g>],
    ) -> Self {
        let own = forward.iter().filter(|&&tensor| vectorizer.map(tensor).is_batched());
        let activation = own.map(|tensor| tensor.numel()).max().unwrap_or(0);
        let mut bulky = BTreeSet::new();
        for &tensor in backward {
            let follows = tensor.node().predecessors().any(|other| bulky.contains(&other));
            let size = tensor.results().map(Tensor::numel).fold(tensor.numel(), usize::max);
            if follows || size > activation && vectorizer.map(tensor).is_batched() {
                bulky.insert(tensor.id);
            }
        }
        Self { vectorizer, chunk_elements: DEFAULT_CHUNK_ELEMENTS, activation, bulky }
    }

    /// Splits the batch into ranges whose dense gradients fit in a chunk.
    pub fn ranges(&self, gradient: Tensor<'g>) -> Vec<Range<usize>> {
        let batch = self.vectorizer.batch;
        // A chunk as large as an activation adds little to what the batch needs anyway.
        let elements = self.chunk_elements.max(self.activation.saturating_mul(batch));
        split(batch, elements / gradient.numel().max(1))
    }

    /// The gradients of some examples, as `[examples, elements]` in at least 32 bits.
    ///
    /// Part of a batch is computed anew on each call, so that it need not be kept for the next.
    pub fn dense(&mut self, gradient: Tensor<'g>, range: Range<usize>) -> Tensor<'g> {
        let count = range.len();
        let each = gradient.graph.unsealed(|| match count == self.vectorizer.batch {
            true => self.vectorizer.batched(gradient),
            false => self.part(gradient, range).batched(gradient),
        });
        each.reshape([count, gradient.numel()]).widen()
    }

    /// A vectoriser that starts where `gradient`'s bulky nodes do, on a slice of the batch.
    fn part(&mut self, gradient: Tensor<'g>, range: Range<usize>) -> Vectorizer<'g> {
        let graph = gradient.graph;
        // No two parts that build anything start at the same node.
        let salt = graph.nodes().len();
        let (mut seen, mut stack, mut known) = (BTreeSet::new(), vec![gradient.id], Vec::new());
        while let Some(id) = stack.pop() {
            let (tensor, node) = (graph.tensor(id), graph.node(id));
            if !seen.insert(id) {
                continue;
            }
            if self.bulky.contains(&id) {
                stack.extend(node.predecessors().chain(node.guard));
                continue;
            }
            let part = match self.vectorizer.map(tensor) {
                // A call that is only waited for has no elements to slice.
                mapped if node.op.is_tuple() => Mapped::Shared(mapped.tensor()),
                Mapped::Batched(all) => {
                    let some = all.slice(0, range.clone());
                    Mapped::Batched(some.apply(Op::Recompute(salt), some.shape()))
                }
                shared => shared,
            };
            known.push((tensor, part));
        }
        Vectorizer::new(graph, range.len(), known)
    }
}

/// `0..len` in at least one range, each of at most `size` (or 1) and all about equal.
pub(super) fn split(len: usize, size: usize) -> Vec<Range<usize>> {
    let count = len.div_ceil(size.max(1)).max(1);
    (0..count).map(|i| i * len / count..(i + 1) * len / count).collect()
}
