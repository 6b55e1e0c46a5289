//! Naming axes, and the rules of broadcasting.

use crate::error::{Result, ensure, error};
use crate::graph::Tensor;

/// The axes of a reduction: an `isize`, an array or slice of them, or any of those in [`Keep`].
pub trait Axes: sealed::List {}

impl<T: sealed::List> Axes for T {}

/// Makes a reduction keep the reduced axes with extent 1: `x - x.mean_over(Keep(-1))`.
#[derive(Clone, Copy, Debug)]
pub struct Keep<A>(pub A);

mod sealed {
    pub trait List {
        const KEEP: bool = false;
        fn list(&self) -> &[isize];
    }

    impl List for isize {
        fn list(&self) -> &[isize] {
            std::slice::from_ref(self)
        }
    }

    impl<const N: usize> List for [isize; N] {
        fn list(&self) -> &[isize] {
            self
        }
    }

    impl List for &[isize] {
        fn list(&self) -> &[isize] {
            self
        }
    }

    impl List for Vec<isize> {
        fn list(&self) -> &[isize] {
            self
        }
    }

    impl<A: List> List for super::Keep<A> {
        const KEEP: bool = true;
        fn list(&self) -> &[isize] {
            self.0.list()
        }
    }
}

/// Axes that have been checked against a tensor.
pub(crate) struct AxisSet {
    /// For each of the tensor's axes, whether it is in the set.
    pub chosen: Vec<bool>,
    pub keep: bool,
}

impl AxisSet {
    pub fn new<A: Axes>(tensor: Tensor<'_>, axes: A) -> Result<Self> {
        let mut chosen = vec![false; tensor.rank()];
        for &axis in axes.list() {
            let repeated = std::mem::replace(&mut chosen[tensor.axis(axis)?], true);
            ensure!(!repeated, Shape, "axis {axis} of {tensor:?} is named twice");
        }
        Ok(Self { chosen, keep: A::KEEP })
    }

    pub fn all(tensor: Tensor<'_>) -> Self {
        Self { chosen: vec![true; tensor.rank()], keep: false }
    }

    pub fn kept(&self) -> Self {
        Self { chosen: self.chosen.clone(), keep: true }
    }

    /// The shape that is left of `shape` after reducing these axes.
    pub fn reduced(&self, shape: &[usize]) -> Vec<usize> {
        let mut left = Vec::new();
        for (&extent, &is_chosen) in shape.iter().zip(&self.chosen) {
            if !is_chosen {
                left.push(extent);
            } else if self.keep {
                left.push(1);
            }
        }
        left
    }

    /// How many elements of `shape` go into each result.
    pub fn count(&self, shape: &[usize]) -> usize {
        shape.iter().zip(&self.chosen).filter(|(_, chosen)| **chosen).map(|(n, _)| n).product()
    }
}

/// `shape` with ones in front, up to `rank` axes.
pub(crate) fn with_rank(shape: &[usize], rank: usize) -> Vec<usize> {
    [&vec![1; rank.saturating_sub(shape.len())], shape].concat()
}

pub(crate) fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let rank = a.len().max(b.len());
    let extent = |pair| match pair {
        (1, extent) | (extent, 1) => Ok(extent),
        (x, y) if x == y => Ok(x),
        (x, y) => Err(error!(Shape, "shapes {a:?} and {b:?} do not broadcast: {x} is not {y}")
            .help("counting from the last axis, extents must be equal or 1")),
    };
    with_rank(a, rank).into_iter().zip(with_rank(b, rank)).map(extent).collect()
}
