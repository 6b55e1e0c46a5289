//! The graph of one example, from which a gradient that has no terms is computed in chunks.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use super::mapped::Mapped;
use super::vectorize::Vectorizer;
use crate::graph::{NodeId, Op, Tensor};

const DEFAULT_CHUNK_ELEMENTS: usize = 1 << 23;

/// A dense gradient of this many elements an example is no larger than a small activation.
pub(super) const TINY_ELEMENTS: usize = 1 << 14;

/// The one-example graph, and the means to vectorise parts of it again.
pub(super) struct Examples<'g> {
    pub vectorizer: Vectorizer<'g>,
    /// The most elements in a chunk of dense gradients, or of products between positions.
    pub chunk_elements: usize,
    /// The parts of the backward pass that only exist as parameter gradients, and so must not be
    /// built for all examples at once.
    bulky: BTreeSet<NodeId>,
    /// How many terms have each tensor as a factor.
    readers: HashMap<NodeId, usize>,
}

impl<'g> Examples<'g> {
    pub fn new(
        mut vectorizer: Vectorizer<'g>,
        forward: &[Tensor<'g>],
        backward: &[Tensor<'g>],
    ) -> Self {
        let (mut activations, mut weights) = (HashSet::new(), HashSet::new());
        for &tensor in forward {
            if vectorizer.map(tensor).is_batched() {
                activations.insert(tensor.numel());
            } else {
                weights.insert(tensor.numel());
            }
        }
        let largest = activations.iter().copied().max().unwrap_or(0);

        // They start at a node that is larger than any activation, or at a product that has the
        // size of a weight and of no activation: beside the logits, most weights are small.
        let mut bulky = BTreeSet::new();
        for &tensor in backward {
            let node = tensor.node();
            let follows = node.predecessors().any(|other| bulky.contains(&other));
            let size = tensor.results().map(Tensor::numel).fold(tensor.numel(), usize::max);
            let is_product = matches!(node.op, Op::MatMul { .. } | Op::Conv(..) | Op::ScatterAdd);
            let is_weight =
                size > TINY_ELEMENTS && weights.contains(&size) && !activations.contains(&size);
            let starts = size > largest || is_product && is_weight;
            if follows || starts && vectorizer.map(tensor).is_batched() {
                bulky.insert(tensor.id);
            }
        }
        Self { vectorizer, chunk_elements: DEFAULT_CHUNK_ELEMENTS, bulky, readers: HashMap::new() }
    }

    pub fn is_bulky(&self, gradient: Tensor<'g>) -> bool {
        self.bulky.contains(&gradient.id)
    }

    pub fn add_reader(&mut self, factor: Tensor<'g>) {
        *self.readers.entry(source(factor)).or_default() += 1;
    }

    /// How many terms have this factor, as the queries, keys and values of a layer have one input.
    pub fn readers(&self, factor: Tensor<'g>) -> usize {
        self.readers.get(&source(factor)).copied().unwrap_or(1)
    }

    /// The gradients of some examples, as the backward pass gives them. With `anew`, their bulky
    /// nodes share no work with any other call, so that nothing need be kept for the next.
    pub fn dense(&mut self, gradient: Tensor<'g>, range: Range<usize>, anew: bool) -> Tensor<'g> {
        gradient.graph.unsealed(|| match range.len() == self.vectorizer.batch && !anew {
            true => self.vectorizer.batched(gradient),
            false => self.part(gradient, range, anew).batched(gradient),
        })
    }

    /// A vectoriser that starts where `gradient`'s bulky nodes do, on a slice of the batch.
    fn part(&mut self, gradient: Tensor<'g>, range: Range<usize>, anew: bool) -> Vectorizer<'g> {
        let graph = gradient.graph;
        // No two parts that build anything start at the same node.
        let salt = graph.nodes().len();
        let mut seen = BTreeSet::new();
        let mut stack = vec![gradient.id];
        let mut known = Vec::new();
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
                    let mut some = all.slice(0, range.clone());
                    if anew {
                        some = some.apply(Op::Recompute(salt), some.shape());
                    }
                    Mapped::Batched(some)
                }
                shared => shared,
            };
            known.push((tensor, part));
        }
        let mut part = Vectorizer::new(graph, range.len(), known);
        // The whole batch's vectoriser has already listed these faults.
        part.faults = self.vectorizer.faults.as_ref().map(|_| Vec::new());
        part
    }
}

/// The same values, but what is computed from them is not merged with an earlier copy.
pub(super) fn recomputed(tensor: Tensor<'_>) -> Tensor<'_> {
    let salt = tensor.graph.nodes().len();
    tensor.apply(Op::Recompute(salt), tensor.shape())
}

/// The node whose elements this tensor rearranges.
fn source(mut tensor: Tensor<'_>) -> NodeId {
    while matches!(tensor.node().op, Op::Reshape | Op::Permute(_) | Op::Identity) {
        tensor = tensor.inputs()[0];
    }
    tensor.id
}

/// `0..len` in at least one range, each of at most `size` (or 1) and all about equal.
pub(super) fn split(len: usize, size: usize) -> Vec<Range<usize>> {
    let count = len.div_ceil(size.max(1)).max(1);
    (0..count).map(|i| i * len / count..(i + 1) * len / count).collect()
}
