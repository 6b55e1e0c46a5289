//! The primitives. Everything else is composed from them.

use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use super::{Fused, Variable};
use crate::array::{Array, DType, Scalar};
use crate::primitive::{
    Binary, Compare, ConvPass, HostFunction, Reduction, Unary, UserKernel, Window,
};

/// What a node computes. Whatever the node's own type says, such as a new shape, is not repeated.
///
/// Nothing broadcasts or casts implicitly: elementwise operands all have the result's shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    Input(usize),
    /// One example, or another value that vectorisation will replace.
    Placeholder,
    Constant(Arc<Array>),
    Fill(Scalar),
    /// `0, 1, 2, ...` as an `I64` vector.
    Iota,

    Read(Variable),
    /// Its value is the variable's new value. A second input, if any, says whether it happens.
    Assign(Variable, Update),
    /// Waits for its inputs. Its value is `true`.
    Group,
    Identity,

    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    Select,
    Cast,
    /// Passes `I64` indices through, and fails the run if one is out of range.
    Check(IndexCheck),

    Reshape,
    Permute(Vec<usize>),
    /// Stretches axes of extent 1. The rank does not change.
    Broadcast,
    Slice {
        axis: usize,
        start: usize,
        step: isize,
    },
    Concat {
        axis: usize,
    },
    /// Replaces an axis with two, `[output, taps]`. The window has no padding.
    Unfold {
        axis: usize,
        window: Window,
    },

    /// `table[outer.., n, inner..]` and `indices[outer.., j]` give `[outer.., j, inner..]`.
    Gather,
    /// The transpose of `Gather`: `values[outer.., j, inner..]` and indices give the table.
    ScatterAdd,
    /// Removes the axis.
    Reduce(Reduction, usize),
    Cumsum(usize),

    /// `[batch.., m, k]` times `[batch.., k, n]`. `precise` forbids TF32.
    ///
    /// Once simplified, it may have 16-bit operands and an `F32` result. So may a weight gradient.
    MatMul {
        precise: bool,
    },
    Conv(ConvPass, ConvShape),
    /// Over the trailing axes, one for each window.
    Pool(Pooling, Vec<Window>),
    Fused(Fused),

    StopGradient,
    /// The identity, but what is computed from it is never merged with an earlier copy, so that
    /// the copy need not be kept. The number tells one recomputation from another.
    Recompute(usize),
    /// The inputs are a function's arguments and then its results; the outputs are those results.
    CustomGradient(GradientRule),
    Host(Shared<HostFunction>),
    Kernel(Shared<UserKernel>),
    /// The sum of an `F32`, `F64` or `I64` tensor over the ranks, as its one result.
    AllReduce,
    /// One result of `Fused`, `CustomGradient` or a call. Result `i` is node `input + 1 + i`.
    Output(usize),
}

impl Op {
    /// Whether the op must run, and once, whenever an output waits for it.
    pub fn is_call(&self) -> bool {
        matches!(self, Self::Host(_) | Self::Kernel(_) | Self::AllReduce)
    }

    /// The name of the user's code, if the op calls some.
    pub fn callee(&self) -> Option<&str> {
        if let Self::Kernel(kernel) = self {
            return Some(&kernel.entry);
        }
        if let Self::Host(function) = self {
            return Some(&function.name);
        }
        None
    }

    /// Whether the op's results are the [`Output`](Self::Output) nodes that follow it.
    pub fn is_tuple(&self) -> bool {
        self.is_call() || matches!(self, Self::Fused(_) | Self::CustomGradient(_))
    }

    pub fn is_elementwise(&self) -> bool {
        matches!(
            self,
            Self::Unary(_) | Self::Binary(_) | Self::Compare(_) | Self::Select | Self::Cast
        )
    }

    /// Whether the op only changes how its one input's elements are addressed.
    pub fn is_view(&self) -> bool {
        matches!(
            self,
            Self::Reshape
                | Self::Permute(_)
                | Self::Broadcast
                | Self::Slice { .. }
                | Self::Unfold { .. }
                | Self::Recompute(_)
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Update {
    Replace,
    /// Combines the old value with the input.
    With(Binary),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct IndexCheck {
    pub extent: usize,
    pub subject: Checked,
}

/// What a check is about, for its error. A condition is checked as an index into one position: 0 where
/// it holds, and 1 where it does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Checked {
    /// With what the message calls one, such as "label".
    Index(&'static str),
    /// That a result of arithmetic fits this integer type.
    Fits(DType),
    /// That an integer divisor is not zero.
    Divisor,
    /// That targets sum to 1 along the last axis.
    Probabilities,
    /// That an optimiser can use a gradient. The node's scope is the parameter's name.
    FiniteGradient,
}

/// What the three passes of one convolution have in common.
///
/// Each of `sets` runs of `images` images has a weight of its own. Sets are folded into the leading
/// axis of every tensor, so with one set the shapes are PyTorch's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConvShape {
    pub sets: usize,
    pub images: usize,
    pub groups: usize,
    pub input_channels: usize,
    pub output_channels: usize,
    pub windows: Vec<Window>,
    pub precise: bool,
}

impl ConvShape {
    /// The shape of the tensor that `pass` computes.
    pub fn result(&self, pass: ConvPass) -> Vec<usize> {
        let leading = match pass {
            ConvPass::Forward => [self.sets * self.images, self.output_channels],
            ConvPass::InputGradient => [self.sets * self.images, self.input_channels],
            ConvPass::WeightGradient => {
                [self.sets * self.output_channels, self.input_channels / self.groups]
            }
        };
        let spatial = self.windows.iter().map(|window| match pass {
            ConvPass::Forward => window.output,
            ConvPass::InputGradient => window.input,
            ConvPass::WeightGradient => window.taps,
        });
        leading.into_iter().chain(spatial).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pooling {
    Max,
    /// Where `Max` found each value, as an `I32` position in the plane.
    ArgMax,
    /// Takes values and `ArgMax` positions, and sums each value into its position.
    Unpool,
}

/// The gradient that the user gave a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GradientRule {
    /// How many arguments the function has.
    pub arguments: usize,
    /// Which of the graph's [`RuleBody`](super::builder::RuleBody)s it is.
    pub index: usize,
}

/// An `Arc` that equals only its own clones.
#[derive(Debug)]
pub(crate) struct Shared<T>(pub Arc<T>);

impl<T> Shared<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> Eq for Shared<T> {}

impl<T> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}
