//! One parameter's per-example gradients, in either of their two forms.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use super::ceiling::Norms;
use super::dense::{Examples, TINY_ELEMENTS, recomputed, split};
use super::terms::{Factor, Terms};
use crate::array::DType;
use crate::graph::{Context, Graph, NodeId, Tensor, Variable};

/// How a parameter's per-example gradients are held while something is computed from them.
/// The results agree to rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// As a layer's inputs and output gradients, whose product is never formed.
    Factored,
    /// In full, for a bounded number of examples at a time.
    Dense,
}

#[derive(Clone)]
pub(super) struct Gradient<'g> {
    pub variable: Variable,
    /// In the graph of one example.
    pub one: Tensor<'g>,
    pub terms: Option<Terms<'g>>,
    pub examples: Rc<RefCell<Examples<'g>>>,
    /// The predicate of the `cond` branch that the gradients were taken in.
    pub guard: Option<NodeId>,
    pub preferred: Option<Form>,
    pub measured: Measured<'g>,
}

/// What has been built or decided so far. Each is set once something has asked.
#[derive(Clone, Default)]
pub(super) struct Measured<'g> {
    pub grams: OnceCell<Vec<Grams<'g>>>,
    pub lengths: OnceCell<Vec<Lengths<'g>>>,
    pub factored: OnceCell<Norms<'g>>,
    pub dense: OnceCell<Norms<'g>>,
    /// The form in which clipping both measures and adds up.
    pub clipping: OnceCell<Form>,
}

impl<'g> Gradient<'g> {
    pub fn graph(&self) -> &'g Graph {
        self.one.graph
    }

    pub fn batch(&self) -> usize {
        self.examples.borrow().vectorizer.batch
    }

    pub fn chunk_elements(&self) -> usize {
        self.examples.borrow().chunk_elements
    }

    /// Whether these are the gradients of [`Graph::isolated_examples`].
    pub fn is_isolated(&self) -> bool {
        self.examples.borrow().vectorizer.faults.is_some()
    }

    /// The type of every result.
    pub fn dtype(&self) -> DType {
        self.one.dtype().widened()
    }

    /// The type in which the device multiplies these two.
    pub fn operand_type(&self, [a, b]: [Tensor<'g>; 2]) -> DType {
        let stays_narrow = a.dtype() == b.dtype() && a.dtype().widened() == self.dtype();
        if stays_narrow { a.dtype() } else { self.dtype() }
    }

    /// The rows and columns of a parameter that is no vector. Its rows are its first axis longer than 1.
    pub fn matrix_shape(&self) -> Option<[usize; 2]> {
        let len = self.one.numel();
        let rows = self.one.shape().into_iter().find(|&extent| extent > 1)?;
        (rows < len).then_some([rows, len / rows])
    }

    pub fn zeros(&self, shape: impl AsRef<[usize]>) -> Tensor<'g> {
        self.graph().zeros(self.dtype(), shape)
    }

    /// Builds what is kept for later use. It must not belong to a branch that happens to ask first.
    pub fn once<'a, T>(&self, cell: &'a OnceCell<T>, build: impl FnOnce() -> T) -> &'a T {
        let outside = |context: &mut Context| context.guard = self.guard;
        cell.get_or_init(|| self.graph().with(outside, build))
    }

    pub fn factors(&self) -> Option<Vec<[Factor<'g>; 2]>> {
        self.terms.as_ref()?.factors()
    }

    pub fn shared(&self) -> Option<Tensor<'g>> {
        self.terms.as_ref()?.shared
    }

    /// The terms, if dense gradients are formed from them and not as the backward pass would.
    ///
    /// That pass multiplies no padding, but it rounds a product of 16-bit factors to 16 bits.
    pub fn dense_terms(&self) -> Option<&Terms<'g>> {
        self.terms.as_ref().filter(|terms| !terms.padded || terms.narrow_type().is_some())
    }

    /// Whether the whole batch's dense gradients may be kept from one use to the next: if they are
    /// tiny, or no larger than what they are made from, which can then be freed.
    pub fn keeps_dense(&self) -> bool {
        let examples = self.examples.borrow();
        if self.one.numel() <= TINY_ELEMENTS {
            return true;
        }
        let Some(terms) = self.dense_terms() else { return !examples.is_bulky(self.one) };
        let factors = terms.terms.iter().flat_map(|term| term.tensors());
        let freed: usize = factors.map(|x| x.ty().bytes() / examples.readers(x)).sum();
        self.one.numel() * self.dtype().size() <= freed / self.batch().max(1)
    }

    /// Splits the batch into ranges whose dense gradients fit in a chunk.
    pub fn ranges(&self) -> Vec<Range<usize>> {
        let is_activation =
            self.dense_terms().is_none() && !self.examples.borrow().is_bulky(self.one);
        match is_activation {
            true => split(self.batch(), self.batch()),
            false => split(self.batch(), self.chunk_elements() / self.one.numel().max(1)),
        }
    }

    /// `[examples, elements]`. Part of a batch is computed anew on each call, unless it may be kept.
    pub fn dense(&self, range: Range<usize>) -> Tensor<'g> {
        let anew = range.len() < self.batch() && !self.keeps_dense();
        self.formed(range, anew)
    }

    /// As [`dense`](Self::dense). With `anew` it shares no work with any other call.
    pub fn formed(&self, range: Range<usize>, anew: bool) -> Tensor<'g> {
        let shape = [range.len(), self.one.numel()];
        let Some(terms) = self.dense_terms() else {
            let each = self.examples.borrow_mut().dense(self.one, range, anew);
            return each.reshape(shape).widen();
        };
        let own = terms.terms.iter().map(|term| {
            let mut some = term.map(|tensor| tensor.slice(0, range.clone()));
            if anew {
                some = some.scaled(recomputed);
            }
            some.cast(self.dtype()).dense().reshape(shape)
        });
        let shared = terms.shared.map(|shared| shared.reshape([1, shape[1]]).broadcast_to(shape));
        total(own.chain(shared)).unwrap_or(self.zeros(shape))
    }

    /// Applies `each` to every chunk of dense gradients, and joins the results along the batch.
    pub fn map_chunks(&self, each: impl Fn(Tensor<'g>) -> Tensor<'g>) -> Tensor<'g> {
        self.graph().concat(self.ranges().into_iter().map(|range| each(self.dense(range))), 0)
    }

    /// Adds up `each` of every range, in the parameter's shape.
    pub fn sum_ranges(&self, each: impl Fn(Range<usize>) -> Tensor<'g>) -> Tensor<'g> {
        let parts = self.ranges().into_iter().map(each);
        total(parts).expect("there is at least one range").reshape(self.one.shape())
    }
}

pub(super) fn total<'g>(parts: impl IntoIterator<Item = Tensor<'g>>) -> Option<Tensor<'g>> {
    parts.into_iter().reduce(|sum, part| sum + part)
}

/// The widest type of the gradients, of which there is at least one.
pub(super) fn widest_dtype(gradients: &[Gradient<'_>]) -> DType {
    let widest = gradients.iter().map(Gradient::dtype).max_by_key(|dtype| dtype.size());
    widest.expect("there is at least one parameter")
}

/// The sum over the parameters that have a `part`, in the widest type of all.
pub(super) fn sum_over_some<'g>(
    gradients: &[Gradient<'g>],
    part: impl Fn(usize, &Gradient<'g>) -> Option<Tensor<'g>>,
) -> Option<Tensor<'g>> {
    let dtype = widest_dtype(gradients);
    // Like shapes are added up first, so that their small reductions fuse into one.
    let mut totals: Vec<(Vec<usize>, Tensor<'g>)> = Vec::new();
    // Last layer first, as the backward pass reaches them.
    for (index, gradient) in gradients.iter().enumerate().rev() {
        let Some(part) = part(index, gradient) else { continue };
        let (shape, part) = (gradient.one.shape(), part.cast(dtype));
        match totals.iter_mut().find(|(other, _)| *other == shape || part.rank() > 1) {
            Some((_, sum)) => *sum += part,
            None => totals.push((shape, part)),
        }
    }
    total(totals.into_iter().map(|(_, sum)| sum))
}

/// The Gram matrices of some examples.
#[derive(Clone)]
pub(super) struct Grams<'g> {
    pub examples: usize,
    pub factors: Vec<[Factor<'g>; 2]>,
    /// For terms `i` and `j <= i`, `sides[i][j]` has a `[examples, T_i, T_j]` for each side.
    pub sides: Vec<Vec<[Tensor<'g>; 2]>>,
}

/// The lengths of some examples' factors.
#[derive(Clone)]
pub(super) struct Lengths<'g> {
    /// For each term and side: `[examples, T]`.
    pub rows: Vec<[Tensor<'g>; 2]>,
    /// `[examples]`: the norm that there would be if nothing cancelled.
    pub size: Tensor<'g>,
}
