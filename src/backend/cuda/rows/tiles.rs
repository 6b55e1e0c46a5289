//! Loads whose lines do not start on sectors.
//!
//! A warp that reads 32 elements of such a line touches a sector too many, and cannot use vectors.
//! So the block first copies its tile of the tensor to shared memory, by aligned vectors, and its
//! threads take their elements from there in whatever order suits them.

use std::ops::Range;

use super::body::Body;
use super::code::emit;
use super::reduction::Scope;
use super::vectors::MAX_BYTES;
use crate::backend::cuda::limits::WARP;
use crate::backend::cuda::lowering::Lowering;
use crate::backend::cuda::source::c_type;
use crate::plan::{Access, Instruction, RowProgram, ValueId};

/// The unit in which a GPU fetches memory.
pub(super) const SECTOR_BYTES: usize = 32;
/// A run touches a sector more than it fills, so shorter ones would gain too little.
const MIN_RUN_BYTES: usize = 8 * SECTOR_BYTES;

/// The part of a tensor that one block reads: some contiguous lines, or a stretch of each.
#[derive(Clone, Debug)]
pub(super) struct Tile {
    pub load: ValueId,
    /// The distance between lines.
    stride: isize,
    /// Set when the tile takes whole lines with no gaps between, and so is copied as one run.
    is_dense: bool,
    runs: usize,
    /// The most elements in a run, rounded up to whole vectors.
    run_length: usize,
    bytes: usize,
}

/// The most lines in a tile, and the most elements of each.
pub(super) type Shape = [usize; 2];

impl Tile {
    /// For a load whose lines have `line_length` elements. `None` if it is best left as it is.
    pub fn new(
        lowering: &Lowering,
        program: &RowProgram,
        load: ValueId,
        stride: isize,
        line_length: usize,
        [lines, length]: Shape,
    ) -> Option<Self> {
        let size = lowering.dtype(loaded(program, load)?.buffer).size();
        let is_dense = stride == line_length as isize && line_length <= length;
        let (runs, run_length) = if is_dense { (1, lines * length) } else { (lines, length) };
        let run_length = run_length.next_multiple_of(MAX_BYTES / size);
        let bytes = runs * (run_length * size + MAX_BYTES);
        // A warp copies a run, and takes the partial sectors at both its ends with one access.
        let suits = 2 * SECTOR_BYTES / size <= WARP && (is_dense || length * size >= MIN_RUN_BYTES);
        suits.then_some(Self { load, stride, is_dense, runs, run_length, bytes })
    }
}

/// The dynamic shared memory that these tiles take.
pub(super) fn shared_bytes(tiles: &[Tile]) -> usize {
    tiles.iter().map(|tile| tile.bytes).sum()
}

/// Whether there are tiles, and a multiprocessor has room for those of two blocks.
pub(super) fn are_usable(lowering: &Lowering, tiles: &[Tile]) -> bool {
    (1..=lowering.limits.shared_bytes / 2).contains(&shared_bytes(tiles))
}

/// Each load, and what it reads.
pub(super) fn loads(program: &RowProgram) -> impl Iterator<Item = (ValueId, &Access)> {
    (0..program.values.len()).map(ValueId).filter_map(|id| Some((id, loaded(program, id)?)))
}

fn loaded(program: &RowProgram, id: ValueId) -> Option<&Access> {
    match &program.values[id.0].instruction {
        Instruction::Load(access) => Some(access),
        _ => None,
    }
}

/// Whether the lines of an access, which run along `line_axes`, all start on sectors.
pub(super) fn starts_on_sectors(
    lowering: &Lowering,
    access: &Access,
    line_axes: Range<usize>,
) -> bool {
    let period = (SECTOR_BYTES / lowering.dtype(access.buffer).size()) as isize;
    let mut strides = access.position.strides.iter().enumerate();
    access.position.offset as isize % period == 0
        && strides.all(|(axis, stride)| line_axes.contains(&axis) || stride % period == 0)
}

/// The distance from one row to the next, and from one column to the next, if each is constant.
pub(super) fn row_and_column_strides(program: &RowProgram, access: &Access) -> Option<[isize; 2]> {
    let merged = |extents: &[usize], strides: &[isize]| {
        let is_even =
            (1..extents.len()).all(|i| strides[i - 1] == strides[i] * extents[i] as isize);
        strides.last().copied().filter(|_| is_even)
    };
    let strides = &access.position.strides[program.groups.len()..];
    let (rows, columns) = strides.split_at(program.rows.len());
    Some([merged(&program.rows, rows)?, merged(&program.columns, columns)?])
}

/// Where a block's tiles lie, in C.
pub(super) struct Placement<'a> {
    /// Statements that set the counters to the tiles' first element.
    pub origin: &'a str,
    /// How many lines are inside the domain, and how many elements of each.
    pub inside: [&'a str; 2],
    /// The line and the element that a thread wants for its current slot.
    pub wanted: [&'a str; 2],
}

impl Body<'_> {
    /// Copies the tiles, after which their loads read shared memory. A kernel that does so again
    /// needs a barrier first.
    pub fn copy_tiles(&mut self, tiles: &[Tile], placement: &Placement) {
        if tiles.is_empty() {
            return;
        }
        let &Placement { origin, inside: [lines, length], wanted: [line, element] } = placement;
        emit!(self, "extern __shared__ uint4 cells[];");
        for (index, &Tile { load, stride, is_dense, runs, run_length, .. }) in
            tiles.iter().enumerate()
        {
            let access = loaded(self.program, load).expect("only loads have tiles");
            let name = load.0;
            let stored = c_type(self.lowering.dtype(access.buffer));
            let pointer = self.pointer(access);
            let stride = self.signature.stride(stride);
            let position = self.position(&access.position, Scope::Slot);
            let start = shared_bytes(&tiles[..index]) / MAX_BYTES;
            let is_row_value = self.flow.scopes[load.0] == Scope::Outer;
            let (extent, cell) = match (is_dense, is_row_value) {
                (true, true) => (format!("1, {lines}, 0"), format!("0, {line}")),
                (true, false) => (
                    format!("1, {lines} * {stride}, 0"),
                    format!("0, ({line}) * {stride} + {element}"),
                ),
                (false, _) => {
                    (format!("{lines}, {length}, {stride}"), format!("{line}, {element}"))
                }
            };
            emit!(
                self,
                "Tile<{stored}, THREADS, {runs}, {run_length}> tile{name};
                 {{
                 {origin}
                 tile{name}.fetch(cells + {start}, {pointer} + {position}, {extent});
                 }}"
            );
            let element = format!("widen(tile{name}.at({cell}))");
            if is_row_value {
                self.copies.insert(load, format!("live ? {element} : 0"));
            } else {
                self.tiled.insert(load, format!("(mask.any() ? {element} : 0)"));
            }
        }
        // Placing a tile waits for it to arrive, so all are fetched first.
        tiles.iter().for_each(|tile| emit!(self, "tile{}.place();", tile.load.0));
        emit!(self, "__syncthreads();");
    }
}
