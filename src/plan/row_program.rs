//! Fused elementwise work and reductions.

use super::buffer::BufferId;
use crate::array::{DType, Scalar};
use crate::primitive::{Binary, Compare, Reduction, Unary};

/// Straight-line code that is run at every point of a `[groups, rows, columns]` domain.
///
/// Each of the three parts is a list of axes, outermost first, none of extent 1; an empty list has
/// one point. A row is all the columns at one group and row index. Reductions along a row
/// ([`Instruction::Reduce`]) feed later instructions, and so cut the program into stages.
/// Reductions down the rows of a group ([`Sink::Columns`]) can only be stored.
///
/// A program with no reduction has only `columns`, and only [`Level::Element`] values.
/// A program with no [`Sink::Columns`] has no `groups`.
///
/// A [`Sink::Element`] may overwrite the very element that a load at the same point reads: that is
/// how variables are updated, and how a dying buffer is reused. So at each point, every load
/// (in every stage) must come before any such store. A program that writes a variable has no
/// reduction, and must write nothing once a check has failed in this run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RowProgram {
    pub groups: Vec<usize>,
    pub rows: Vec<usize>,
    pub columns: Vec<usize>,
    /// In dependency order.
    pub values: Vec<Value>,
    pub sinks: Vec<Sink>,
}

impl RowProgram {
    /// The extent of every axis, in the order of [`Affine::strides`].
    pub fn extents(&self) -> Vec<usize> {
        [&self.groups[..], &self.rows, &self.columns].concat()
    }

    /// What each load and gather reads.
    pub fn loads(&self) -> impl Iterator<Item = &Access> {
        self.values.iter().filter_map(|value| match &value.instruction {
            Instruction::Load(access) | Instruction::Gather { table: access, .. } => Some(access),
            _ => None,
        })
    }

    /// Every position that has a stride for each axis, for a change of the axes.
    pub fn positions_mut(&mut self) -> impl Iterator<Item = &mut Affine> {
        let of_values = self.values.iter_mut().filter_map(|value| match &mut value.instruction {
            Instruction::Load(access) | Instruction::Gather { table: access, .. } => {
                Some(&mut access.position)
            }
            Instruction::Index(position) => Some(position),
            Instruction::Constant(_)
            | Instruction::Unary(..)
            | Instruction::Binary(..)
            | Instruction::Compare(..)
            | Instruction::Select(..)
            | Instruction::Cast(..)
            | Instruction::Check { .. }
            | Instruction::Reduce(..) => None,
        });
        of_values.chain(self.sinks.iter_mut().map(|sink| &mut sink.access_mut().position))
    }
}

/// An index into [`RowProgram::values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ValueId(pub usize);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Value {
    pub instruction: Instruction,
    /// Always a widened type: `F32`, `F64`, `I64` or `Bool`.
    pub dtype: DType,
    pub level: Level,
}

/// How often a value is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Level {
    /// Once a row, from other row values or by a reduction. Its strides along columns are zero.
    Row,
    /// Once a point. A row value among its operands is the same for the whole row.
    Element,
}

/// `offset + sum(strides[axis] * coordinate[axis])`, over the axes of [`RowProgram::extents`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Affine {
    pub offset: usize,
    /// Zero broadcasts, and a negative stride reverses.
    pub strides: Vec<isize>,
}

/// An element of a buffer for each point. Loads widen it, and stores cast to the buffer's type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub buffer: BufferId,
    pub position: Affine,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Instruction {
    Constant(Scalar),
    Load(Access),
    /// The position itself, as an `I64`.
    Index(Affine),
    /// Loads from `index * stride` elements past `table`, with `index` clamped to `0..extent`.
    Gather {
        table: Access,
        index: ValueId,
        stride: isize,
        extent: usize,
    },
    Unary(Unary, ValueId),
    Binary(Binary, ValueId, ValueId),
    Compare(Compare, ValueId, ValueId),
    /// The condition, the value where it holds, and the value where it does not.
    Select(ValueId, ValueId, ValueId),
    /// [`Scalar::cast`] to this type, widened again; so a cast to `BF16` is an `F32`, rounded.
    Cast(DType, ValueId),
    /// The index if it is in `0..extent`. Otherwise 0, and the run fails with a `Fault`.
    Check {
        index: ValueId,
        extent: usize,
        check: u32,
    },
    /// Combines an element value along each row.
    Reduce(Reduction, ValueId),
}

impl Instruction {
    pub fn operands(&self) -> Vec<ValueId> {
        match *self {
            Self::Constant(_) | Self::Load(_) | Self::Index(_) => vec![],
            Self::Gather { index: x, .. }
            | Self::Check { index: x, .. }
            | Self::Unary(_, x)
            | Self::Cast(_, x)
            | Self::Reduce(_, x) => vec![x],
            Self::Binary(_, a, b) | Self::Compare(_, a, b) => vec![a, b],
            Self::Select(condition, a, b) => vec![condition, a, b],
        }
    }
}

/// A result. No two of the elements that a program stores have one address.
///
/// A program may have no sink, when it exists for its checks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Sink {
    /// Stores a value of either level at every point.
    Element(Access, ValueId),
    /// Stores a row value once a row. The strides along columns are zero.
    Row(Access, ValueId),
    /// Combines an element value down the rows, and stores the result for each group and column.
    /// The strides along rows are zero.
    Columns(Access, Reduction, ValueId),
}

impl Sink {
    pub fn access(&self) -> &Access {
        let (Self::Element(access, _) | Self::Row(access, _) | Self::Columns(access, ..)) = self;
        access
    }

    pub fn access_mut(&mut self) -> &mut Access {
        let (Self::Element(access, _) | Self::Row(access, _) | Self::Columns(access, ..)) = self;
        access
    }

    pub fn value(&self) -> ValueId {
        let (Self::Element(_, value) | Self::Row(_, value) | Self::Columns(_, _, value)) = *self;
        value
    }
}
