//! Choosing between two subgraphs.

use crate::array::DType;
use crate::error::ensure;
use crate::graph::{Graph, Op, Tensor};

impl Graph {
    /// The result of `if_true` where the one boolean in `predicate` holds, else that of `if_false`.
    ///
    /// Assigns, prints, host calls and index checks that are built in a branch happen only when it is
    /// taken, and the result waits for them. No gradient, not even NaN, comes from the other branch.
    /// The arithmetic of both branches is always done. Only its result may leave a branch.
    ///
    /// In a per-example closure each example takes its own branch. Its gradient is guarded likewise,
    /// but a further `grad` of the per-example results is not, and can be NaN.
    #[track_caller]
    pub fn cond<'g>(
        &'g self,
        predicate: Tensor<'g>,
        if_true: impl FnOnce() -> Tensor<'g>,
        if_false: impl FnOnce() -> Tensor<'g>,
    ) -> Tensor<'g> {
        self.op("cond", || {
            let valid = predicate.dtype() == DType::Bool && predicate.numel() == 1;
            ensure!(valid, DType, "expected one boolean, got {predicate:?}: `select` takes many");
            let predicate = predicate.reshape([]);
            let (a, first) = self.branch(predicate, if_true);
            // The branches exclude each other, so any order between them is right. Giving them one
            // lets both use the same variable.
            let (b, second) = self.after(first.clone(), || self.branch(!predicate, if_false));
            a.expect_same_dtype(b)?;
            ensure!(a.shape() == b.shape(), Shape, "the branches give {a:?} and {b:?}");
            Ok(self.unsealed(|| predicate.select(a, b)).after([first, second].concat()))
        })
    }

    /// Builds a branch, and returns its result with the nodes that touch state.
    fn branch<'g>(
        &'g self,
        predicate: Tensor<'g>,
        build: impl FnOnce() -> Tensor<'g>,
    ) -> (Tensor<'g>, Vec<Tensor<'g>>) {
        let guard = self.context().guard.map_or(predicate, |outer| self.tensor(outer) & predicate);
        let start = self.nodes().len();
        let result = self.with(|context| context.guard = Some(guard.id), || self.call_back(build));
        self.expect_unsealed(&[result]).map_err(|error| self.fail(error)).ok();
        self.seal(start, guard.id);
        let stateful = self.built_since(start).filter(|tensor| {
            let node = tensor.node();
            // Nodes of one example, inside a `per_example` in this branch, are not part of the run.
            let ours = node.example == self.context().example;
            ours && (node.op.is_call() || matches!(node.op, Op::Read(_) | Op::Assign(..)))
        });
        (result, stateful.collect())
    }
}
