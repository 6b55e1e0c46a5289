//! Choosing between two subgraphs.

use super::custom_gradient::array;
use crate::array::DType;
use crate::error::ensure;
use crate::graph::{Graph, Op, Tensor};

/// What the branches of [`Graph::cond`] give: a [`Tensor`], or an array of them.
pub trait BranchResult<'g>: sealed::List<'g> {}

impl<'g, T: sealed::List<'g>> BranchResult<'g> for T {}

mod sealed {
    use super::{Tensor, array};

    pub trait List<'g> {
        const LEN: usize;
        fn list(self) -> Vec<Tensor<'g>>;
        fn pack(tensors: &[Tensor<'g>]) -> Self;
    }

    impl<'g> List<'g> for Tensor<'g> {
        const LEN: usize = 1;

        fn list(self) -> Vec<Self> {
            vec![self]
        }

        fn pack(tensors: &[Self]) -> Self {
            tensors[0]
        }
    }

    impl<'g, const N: usize> List<'g> for [Tensor<'g>; N] {
        const LEN: usize = N;

        fn list(self) -> Vec<Tensor<'g>> {
            self.into()
        }

        fn pack(tensors: &[Tensor<'g>]) -> Self {
            array(tensors)
        }
    }
}

impl Graph {
    /// The result of `if_true` where the one boolean in `predicate` holds, else that of `if_false`.
    /// Each gives a tensor, or an array of them.
    ///
    /// Assigns, prints, host calls and index checks that are built in a branch happen only when it is
    /// taken, and every result waits for them. No gradient, not even NaN, comes from the other branch.
    /// The arithmetic of both branches is always done. Only its results may leave a branch.
    ///
    /// In a per-example closure each example takes its own branch. Its gradient is guarded likewise,
    /// and so is a further `grad` of the per-example results.
    #[track_caller]
    pub fn cond<'g, R: BranchResult<'g>>(
        &'g self,
        predicate: Tensor<'g>,
        if_true: impl FnOnce() -> R,
        if_false: impl FnOnce() -> R,
    ) -> R {
        R::pack(&self.cond_dynamic(predicate, R::LEN, || if_true().list(), || if_false().list()))
    }

    /// As [`cond`](Self::cond), for branches that each give `count` tensors.
    #[track_caller]
    pub(crate) fn cond_dynamic<'g>(
        &'g self,
        predicate: Tensor<'g>,
        count: usize,
        if_true: impl FnOnce() -> Vec<Tensor<'g>>,
        if_false: impl FnOnce() -> Vec<Tensor<'g>>,
    ) -> Vec<Tensor<'g>> {
        let build = || {
            let valid = predicate.dtype() == DType::Bool && predicate.numel() == 1;
            ensure!(valid, DType, "expected one boolean, got {predicate:?}: `select` takes many");
            ensure!(
                count > 0,
                InvalidArgument,
                "a branch needs a result for the program to wait for"
            );
            let predicate = predicate.reshape([]);
            let (true_results, true_effects) = self.branch(predicate, if_true);
            // The branches exclude each other, so any order between them is right. Giving them one
            // lets both use the same variable.
            let (false_results, false_effects) =
                self.after(true_effects.clone(), || self.branch(!predicate, if_false));
            let effects = [true_effects, false_effects].concat();
            let choose = |(a, b): (Tensor<'g>, Tensor<'g>)| {
                a.expect_same_dtype(b)?;
                ensure!(a.shape() == b.shape(), Shape, "the branches give {a:?} and {b:?}");
                Ok(self.unsealed(|| predicate.select(a, b)).after(effects.iter().copied()))
            };
            true_results.into_iter().zip(false_results).map(choose).collect()
        };
        self.try_op("cond", build).unwrap_or_else(|| vec![self.poison(); count])
    }

    /// Builds a branch, and returns its results with the nodes that touch state.
    fn branch<'g>(
        &'g self,
        predicate: Tensor<'g>,
        build: impl FnOnce() -> Vec<Tensor<'g>>,
    ) -> (Vec<Tensor<'g>>, Vec<Tensor<'g>>) {
        let guard = self.context().guard.map_or(predicate, |outer| self.tensor(outer) & predicate);
        let start = self.nodes().len();
        let results = self.with(|context| context.guard = Some(guard.id), || self.call_back(build));
        self.or_fail(self.expect_unsealed(&results));
        self.seal(start, guard.id);
        let stateful = self.built_since(start).filter(|tensor| {
            let node = tensor.node();
            // Nodes of one example, inside a `per_example` in this branch, are not part of the run.
            let ours = node.example == self.context().example;
            ours && (node.op.is_call() || matches!(node.op, Op::Read(_) | Op::Assign(..)))
        });
        (results, stateful.collect())
    }
}
