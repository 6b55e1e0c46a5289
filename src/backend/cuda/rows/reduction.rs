//! A reduction along rows, and the loops of the kernel that computes it.

use crate::plan::ValueId;
use crate::primitive::{Binary, Reduction};

/// The innermost loop of a kernel in which a value changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scope {
    /// The same for all of a thread's chunks in a row.
    Outer,
    /// The same for all the lanes of a vector.
    Slot,
    Lane,
}

/// A reduction along rows. Only [`in_earlier_pass`](super::online::in_earlier_pass) sets the last
/// four fields.
#[derive(Clone, Debug)]
pub(super) struct RowReduction {
    pub result: ValueId,
    pub kind: Reduction,
    pub operand: ValueId,
    /// Each term is multiplied by these.
    pub weights: Vec<ValueId>,
    /// And then by this, with [`Binary::ChainMul`].
    pub cotangent: Option<ValueId>,
    /// The finished sum is multiplied or divided by this.
    pub scale: Option<(Binary, ValueId)>,
    /// Set when the terms are `f(operand - shift)`, summed before `shift` is known.
    pub online: Option<Online>,
}

impl RowReduction {
    /// The first pass that can take it, given the stage of each value.
    pub fn pass(&self, stages: &[usize]) -> usize {
        self.inputs().map(|id| stages[id.0]).fold(0, usize::max)
    }

    /// The first stage at which its result can be had: after its pass, with any shift and scale.
    pub fn result_stage(&self, stages: &[usize]) -> usize {
        let mut stage = self.pass(stages) + 1;
        if let Some(Online { shift, .. }) = self.online {
            stage = stage.max(stages[shift.0]);
        }
        if let Some((_, scale)) = self.scale {
            stage = stage.max(stages[scale.0]);
        }
        stage
    }

    /// What is needed at each point.
    pub fn inputs(&self) -> impl Iterator<Item = ValueId> {
        self.weights.iter().copied().chain(self.cotangent).chain([self.operand])
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Online {
    /// The prelude's type for the running sum, which says what `f` is.
    pub accumulator: &'static str,
    pub shift: ValueId,
}

impl Online {
    /// The most numbers in an accumulator.
    pub const MAX_FIELDS: usize = 4;
}
