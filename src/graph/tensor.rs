//! What a tensor tells of itself.

use std::collections::HashSet;

use super::builder::Tensor;
use super::{Graph, Op};
use crate::array::{DType, TensorType};
use crate::error::{Result, ensure, error};

impl<'g> Tensor<'g> {
    /// The graph that this tensor is in.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.node().ty.dtype
    }

    /// The extent of each axis.
    pub fn shape(self) -> Vec<usize> {
        self.node().ty.shape.clone()
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.node().ty.shape.len()
    }

    /// The number of elements.
    pub fn numel(self) -> usize {
        self.node().ty.len()
    }

    /// The extent of one axis; 1 if this tensor is the result of a mistake.
    #[track_caller]
    pub fn dim(self, axis: isize) -> usize {
        match self.axis(axis) {
            Ok(axis) => self.extent(axis),
            Err(error) => self.graph.try_op("dim", || Err(error)).unwrap_or(1),
        }
    }

    /// The extents of a tensor that must have `N` axes: `let [batch, width] = x.dims();`.
    #[track_caller]
    pub fn dims<const N: usize>(self) -> [usize; N] {
        if let Ok(dims) = self.shape().try_into() {
            return dims;
        }
        let error = error!(Shape, "expected {N} axes, got {self:?}");
        self.graph.try_op("dims", || Err(error)).unwrap_or([1; N])
    }

    /// The same value, which a [per-example closure](crate::Graph::per_example) may capture whole.
    ///
    /// A captured input that has an axis as long as the batch could be labels that were left out of the
    /// batch by mistake, and is refused. This says that it is the same for every example, as class weights
    /// or a soft prompt are.
    #[track_caller]
    pub fn shared(self) -> Self {
        self.op("shared", || {
            let shared = self.apply(Op::Identity, self.shape());
            self.graph.mark_shared(shared.id);
            Ok(shared)
        })
    }

    pub(crate) fn ty(self) -> TensorType {
        self.node().ty.clone()
    }

    pub(crate) fn inputs(self) -> Vec<Self> {
        self.node().inputs.iter().map(|&id| self.graph.tensor(id)).collect()
    }

    /// Whether this tensor, or any that it was computed from, has an op that `is_wanted`.
    pub(crate) fn depends_on(self, is_wanted: impl Fn(&Op) -> bool) -> bool {
        let mut seen = HashSet::new();
        let mut stack = vec![self];
        while let Some(tensor) = stack.pop() {
            if is_wanted(&tensor.node().op) {
                return true;
            }
            stack.extend(tensor.inputs().into_iter().filter(|input| seen.insert(input.id)));
        }
        false
    }

    /// The results of a tuple.
    pub(crate) fn results(self) -> impl Iterator<Item = Self> {
        let is_own = move |later: &Self| {
            let node = later.node();
            matches!(node.op, Op::Output(_)) && node.inputs[0] == self.id
        };
        self.graph.built_since(self.id + 1).take_while(is_own)
    }

    pub(crate) fn extent(self, axis: usize) -> usize {
        self.node().ty.shape.get(axis).copied().unwrap_or(1)
    }

    /// Resolves an axis that may count from the end.
    pub(crate) fn axis(self, axis: isize) -> Result<usize> {
        let rank = self.rank() as isize;
        ensure!((-rank..rank).contains(&axis), Shape, "{self:?} has no axis {axis}");
        Ok(axis.rem_euclid(rank) as usize)
    }

    /// This tensor's shape with one extent changed.
    pub(crate) fn shape_with(self, axis: usize, extent: usize) -> Vec<usize> {
        let mut shape = self.shape();
        // The result of a mistake may have fewer axes.
        if let Some(old) = shape.get_mut(axis) {
            *old = extent;
        }
        shape
    }

    /// Applies a primitive that keeps this tensor's element type.
    pub(crate) fn apply(self, op: Op, shape: impl Into<Vec<usize>>) -> Self {
        self.graph.push(op, &[self], TensorType::new(self.dtype(), shape))
    }

    /// [`Graph::op`] on this tensor's graph.
    #[track_caller]
    pub(crate) fn op(self, name: &'static str, build: impl FnOnce() -> Result<Self>) -> Self {
        self.graph.op(name, build)
    }

    pub(crate) fn expect_float(self) -> Result<()> {
        if !self.dtype().is_float() {
            let error = error!(DType, "expected floating-point values, got {self:?}");
            return Err(error.help("convert them with `cast(DType::F32)`"));
        }
        Ok(())
    }

    pub(crate) fn expect_same_dtype(self, other: Self) -> Result<()> {
        if self.dtype() != other.dtype() {
            let error = error!(DType, "{self:?} and {other:?} have different element types");
            return Err(error.help("convert one of them with `cast`"));
        }
        Ok(())
    }
}
