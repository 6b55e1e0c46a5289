//! Cuts the domain of a row program into tiles.
//!
//! A tile is a box: a block of groups by a block of rows by a block of columns. Its values are
//! matrices, with the groups and rows together as the height.

use std::ops::Range;

use crate::backend::cpu::partition::even_size;
use crate::backend::cpu::strided::{Axes, Axis, for_each_point};
use crate::plan::{Access, Affine, Instruction, RowProgram, Sink};

/// The most points in a tile: enough to hide the interpreter, and few enough for the first cache.
pub(super) const TILE: usize = 2048;
const _: () = assert!(TILE.ilog2() as usize <= Axes::CAPACITY);

/// From this width on, a call of a kernel for each row is cheaper than first making operands dense.
pub(super) const WIDE: usize = 64;
/// The height of a tile that reads or writes down its columns, so that it uses whole cache lines.
const TRANSPOSED_HEIGHT: usize = 32;
/// The most rows that a column reduction adds one after another.
const SUMMED_HEIGHT: usize = 256;

/// With fewer points than this in its two inner axes, a strided copy is mostly overhead.
const SHORT_RUNS: usize = 48;

/// The directions in which a value varies within a tile. It is held once along the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Spread {
    pub rows: bool,
    pub columns: bool,
}

impl Spread {
    pub fn union(self, other: Self) -> Self {
        Self { rows: self.rows || other.rows, columns: self.columns || other.columns }
    }
}

/// Cuts one of the domain's three parts into blocks, each a box and a range of row-major positions.
#[derive(Debug)]
pub(super) struct Split {
    /// Among all the axes of the domain.
    axes: Range<usize>,
    extents: Vec<usize>,
    /// The extents of a full block: ones, then part of an axis, then whole axes.
    block: Vec<usize>,
    /// The number of points in a full block.
    pub len: usize,
    /// The number of blocks.
    pub count: usize,
}

impl Split {
    fn new(first_axis: usize, extents: &[usize], limit: usize) -> Self {
        let mut block = vec![1; extents.len()];
        let mut len = 1;
        let mut count = 1;
        for (axis, &extent) in extents.iter().enumerate().rev() {
            if count == 1 {
                let room = limit / len;
                let size = even_size(extent, room);
                // Whole vectors, where there is room to round up.
                let rounded = size.next_multiple_of(32);
                block[axis] = if size < extent && rounded <= room { rounded } else { size };
            }
            len *= block[axis];
            count *= extent.div_ceil(block[axis]);
        }
        let axes = first_axis..first_axis + extents.len();
        Self { axes, extents: extents.to_vec(), block, len, count }
    }

    /// The points in all the blocks.
    pub fn points(&self) -> usize {
        self.extents.iter().product()
    }

    /// Moves the tile to a block, and returns the number of points in it.
    pub fn place(&self, mut index: usize, tile: &mut Tile) -> usize {
        let mut len = 1;
        for (axis, (&extent, &block)) in
            self.axes.clone().zip(self.extents.iter().zip(&self.block)).rev()
        {
            let mut origin = 0;
            if block < extent {
                let blocks = extent.div_ceil(block);
                (index, origin) = (index / blocks, index % blocks * block);
            }
            tile.origin[axis] = origin;
            tile.shape[axis] = block.min(extent - origin);
            len *= tile.shape[axis];
        }
        len
    }

    /// The extent and stride of each axis that a block spans, innermost first.
    fn spanned<'a>(&'a self, strides: &'a [isize]) -> impl Iterator<Item = (usize, isize)> + 'a {
        let axes = self.block.iter().copied().zip(strides[self.axes.clone()].iter().copied());
        axes.rev().filter(|&(extent, _)| extent > 1)
    }

    /// The distance between the points of a block, if it is always the same.
    pub fn step(&self, strides: &[isize]) -> Option<isize> {
        even_step(self.spanned(strides))
    }
}

fn even_step(mut axes: impl Iterator<Item = (usize, isize)>) -> Option<isize> {
    let Some((mut len, step)) = axes.next() else { return Some(1) };
    for (extent, stride) in axes {
        if stride != step * len as isize {
            return None;
        }
        len *= extent;
    }
    Some(step)
}

#[derive(Debug)]
pub(super) struct Tiling {
    pub groups: Split,
    pub rows: Split,
    pub columns: Split,
}

impl Tiling {
    pub fn new(program: &RowProgram) -> Self {
        let RowProgram { groups, rows, columns, .. } = program;
        let first_column = groups.len() + rows.len();
        let runs_down = |access: &Access| {
            let strides = &access.position.strides;
            strides[first_column - 1] == 1 && strides.last().is_some_and(|last| last.abs() > 1)
        };
        let least_height = match rows.last() {
            Some(&extent) if accesses(program).any(runs_down) => extent.min(TRANSPOSED_HEIGHT),
            _ => 1,
        };
        let columns = Split::new(first_column, columns, TILE / least_height);
        let sums_down = program.sinks.iter().any(|sink| matches!(sink, Sink::Columns(..)));
        let room = TILE / columns.len;
        let rows =
            Split::new(groups.len(), rows, if sums_down { room.min(SUMMED_HEIGHT) } else { room });
        let groups = Split::new(0, groups, if rows.count == 1 { room / rows.len } else { 1 });
        Self { groups, rows, columns }
    }

    pub fn height(&self) -> usize {
        self.groups.len * self.rows.len
    }

    /// The spread of a value that differs at every point.
    pub fn full(&self) -> Spread {
        Spread { rows: self.height() > 1, columns: self.columns.len > 1 }
    }

    pub fn spread(&self, strides: &[isize]) -> Spread {
        let varies = |split: &Split| split.spanned(strides).any(|(_, stride)| stride != 0);
        Spread { rows: varies(&self.groups) || varies(&self.rows), columns: varies(&self.columns) }
    }

    /// The distance between rows, if kernels can work on memory with these strides where it lies.
    pub fn pitch_in_place(&self, strides: &[isize]) -> Option<isize> {
        let spread = self.spread(strides);
        if spread.columns && self.columns.step(strides) != Some(1) {
            return None;
        }
        if !spread.rows {
            return Some(0);
        }
        let pitch = even_step(self.rows.spanned(strides).chain(self.groups.spanned(strides)))?;
        let width = if spread.columns { self.columns.len } else { 1 };
        (pitch == width as isize || width >= WIDE).then_some(pitch)
    }

    /// The offset of each point of a full tile, if they lie in so many short runs that looking each
    /// one up is quicker than following the strides. The patches of an image do.
    pub fn scattered_offsets(&self, strides: &[isize]) -> Option<Vec<isize>> {
        let mut tile = self.tile();
        for split in [&self.groups, &self.rows, &self.columns] {
            split.place(0, &mut tile);
        }
        let merged = tile.axes(self.full(), strides, [self.columns.len as isize, 1], |axis| axis);
        let (inner, outer) = merged.split_inner();
        if outer.len() < 2
            || inner.extent * outer[0].extent >= SHORT_RUNS
            || self.spread(strides) != self.full()
        {
            return None;
        }
        let mut offsets = Vec::new();
        for_each_point(&[&[inner], outer].concat(), 0, 0, &mut |offset, _| offsets.push(offset));
        Some(offsets)
    }

    pub fn tile(&self) -> Tile {
        let Range { start: first_column, end: rank } = self.columns.axes;
        Tile { origin: vec![0; rank], shape: vec![1; rank], first_column }
    }
}

/// Every load and store of a program.
fn accesses(program: &RowProgram) -> impl Iterator<Item = &Access> {
    let loads = program.values.iter().filter_map(|value| match &value.instruction {
        Instruction::Load(access) => Some(access),
        _ => None,
    });
    loads.chain(program.sinks.iter().map(Sink::access))
}

/// Gives a program with no reduction rows, so that it can be tiled like any other.
///
/// Its last axis stays as the columns. If an access is contiguous along an axis that tiles would
/// hardly span, that becomes the innermost of the rows, and tiles then follow both.
pub(super) fn with_rows(program: &RowProgram) -> RowProgram {
    let mut program = program.clone();
    let reduces = program.values.iter().any(|it| matches!(it.instruction, Instruction::Reduce(..)))
        || program.sinks.iter().any(|sink| !matches!(sink, Sink::Element(..)));
    if reduces || !program.rows.is_empty() || program.columns.len() < 2 {
        return program;
    }
    let last = program.columns.len() - 1;
    let contiguous = accesses(&program).find_map(|access| {
        let strides = &access.position.strides;
        strides.iter().position(|&stride| stride == 1).filter(|_| strides[last].abs() > 1)
    });
    let is_out_of_reach = |&axis: &usize| {
        let inside: usize = program.columns[axis + 1..].iter().product();
        inside * program.columns[axis].min(TRANSPOSED_HEIGHT) > TILE
    };
    if let Some(axis) = contiguous.filter(is_out_of_reach) {
        program.columns[axis..last].rotate_left(1);
        for position in program.positions_mut() {
            position.strides[axis..last].rotate_left(1);
        }
    }
    program.rows = program.columns.drain(..last).collect();
    program
}

/// The box that is being computed.
pub(super) struct Tile {
    origin: Vec<usize>,
    shape: Vec<usize>,
    first_column: usize,
}

impl Tile {
    /// The position of the tile's first point.
    pub fn start(&self, position: &Affine) -> isize {
        let terms = self.origin.iter().zip(&position.strides);
        terms
            .fold(position.offset as isize, |sum, (&origin, stride)| sum + origin as isize * stride)
    }

    /// Pairs the tile's axes in memory with those of a matrix, whose rows and columns are the given
    /// distances apart. `orient` says which side is the source.
    #[inline]
    pub fn axes(
        &self,
        spread: Spread,
        strides: &[isize],
        [pitch, step]: [isize; 2],
        orient: impl Fn(Axis) -> Axis,
    ) -> Axes {
        let mut axes = Axes::new();
        let columns = (spread.columns, self.first_column..self.shape.len(), step);
        for (varies, part, mut to) in [columns, (spread.rows, 0..self.first_column, pitch)] {
            for axis in part.rev().filter(|_| varies) {
                let extent = self.shape[axis];
                axes.push_outer(orient(Axis { extent, from: strides[axis], to }));
                to *= extent as isize;
            }
        }
        axes
    }
}
