//! What the interpreter runs: operations on whole tiles.

use super::kernels::Kernel;
use super::reductions::FoldKernel;
use super::tiling::Spread;
use crate::plan::{Access, Affine, BufferId};

/// One sweep along the rows. Rows wider than a tile need a pass for each stage of their program.
#[derive(Default)]
pub(super) struct Pass {
    pub ops: Vec<Op>,
    /// This many of the ops give row values, and run once before the sweep.
    pub head: usize,
    /// Whether the ops after the head depend on the column at all.
    pub sweeps: bool,
    pub registers: usize,
    pub lookaheads: Vec<Lookahead>,
}

pub(super) struct Op {
    pub action: Action,
    /// Earlier ops of the same pass.
    pub operands: Vec<usize>,
    /// The bytes in an element.
    pub size: usize,
    pub spread: Spread,
    pub place: Place,
}

/// Where an op's value lies. In each, the elements of a row are contiguous.
pub(super) enum Place {
    /// The op has no value.
    Nowhere,
    /// The bytes of the only element.
    Constant(u64),
    Register(usize),
    /// In a register for each block of columns, from this one on, until the rows are finished.
    Kept(usize),
    /// In a buffer, with rows this many elements apart.
    Memory(Access, isize),
    /// Slot of a reduction that has a result for each row and each block of columns.
    Partials(usize),
}

pub(super) enum Action {
    /// The value is in its place already.
    Present,
    Load(Access),
    /// Loads through a table, which has an offset for each point of a full tile.
    Pick(Access, Vec<isize>),
    Index(Affine),
    /// Repeats the operand to fill this op's spread.
    Expand,
    Map(Kernel),
    /// A select whose condition is the same along each row.
    Choose,
    /// The operands are positions and indices. Where they do not vary along rows and the result
    /// does, each pair names a whole contiguous row.
    Gather {
        table: BufferId,
        stride: isize,
        extent: usize,
    },
    Check {
        extent: usize,
        check: u32,
    },
    /// Reduces each row of the tile.
    Reduce(FoldKernel),
    /// Reduces each row's partial results.
    Finish(FoldKernel),
    /// Reduces each group's rows into running totals.
    Accumulate(FoldKernel, Totals),
    Store(Access),
    /// Stores whole rows, this many elements apart, without reading them into the cache.
    Stream(Access, isize),
    /// Stores the second operand in each row whose first is `when`, and leaves the other rows be.
    Patch {
        access: Access,
        pitch: isize,
        when: bool,
    },
    /// Stores a row value, in the first block of columns only.
    StoreOnce(Access),
}

/// Where a column reduction is gathered. The columns of a tile are contiguous there.
#[derive(Clone)]
pub(super) struct Totals {
    pub access: Access,
    /// Elements between the groups of a tile.
    pub group_stride: isize,
    /// Elements between segments, the runs of rows that are each reduced by one thread.
    pub segment_stride: isize,
}

/// Memory whose tiles follow one another, and how many bytes ahead of the tile to fetch it.
pub(super) struct Lookahead {
    pub access: Access,
    pub size: usize,
    pub distance: usize,
}
