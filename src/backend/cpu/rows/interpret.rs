//! Runs tile operations.

use std::ops::Range;
use std::{ptr, slice};

use super::code::{Action, Lookahead, Op, Pass, Place, Totals};
use super::kernels::{Kernel, Run};
use super::reductions::{Direction, Fold, FoldKernel};
use super::tiling::{Spread, Tile, Tiling};
use crate::backend::cpu::memory::{CACHE_LINE, Memory};
use crate::backend::cpu::simd::{self, vectorised};
use crate::backend::cpu::strided::{self, Axes, Axis, by_size};
use crate::plan::{Access, Affine, Fault};

/// A value of the current tile.
#[derive(Clone, Copy)]
struct View {
    start: *mut u8,
    /// Elements between rows; zero if the value is the same in each.
    pitch: isize,
    size: usize,
    spread: Spread,
}

impl View {
    fn row(&self, row: usize) -> *mut u8 {
        self.start.wrapping_offset(row as isize * self.pitch * self.size as isize)
    }

    /// # Safety
    ///
    /// Both views must have this row, and `to` must have `width` elements in it.
    unsafe fn copy_row(&self, row: usize, to: &Self, width: usize) {
        let mut axes = Axes::new();
        axes.push_outer(Axis::new(width, usize::from(self.spread.columns), 1));
        // SAFETY: the caller vouches for the rows.
        unsafe { strided::copy_elements(self.size, self.row(row), to.row(row), &mut axes) };
    }

    /// Elements between rows and between columns.
    fn strides(&self) -> [isize; 2] {
        [self.pitch, isize::from(self.spread.columns)]
    }
}

/// One thread's state while it works through the tiles of a program.
pub(super) struct Interpreter<'a> {
    tiling: &'a Tiling,
    memory: &'a Memory,
    registers: *mut u8,
    register_bytes: usize,
    /// For the current rows: `[slot, row, block of columns]`, with a word for each element.
    pub partials: *mut u64,
    views: Vec<View>,
    /// For each lookahead, the next line to fetch and how many to fetch before each op.
    fetches: Vec<(*const u8, usize)>,
    tile: Tile,
    groups: usize,
    /// In each group.
    rows: usize,
    width: usize,
    column_block: usize,
    pub segment: usize,
    /// Whether earlier rows of this segment are in the totals.
    pub accumulate: bool,
}

impl<'a> Interpreter<'a> {
    pub fn new(
        tiling: &'a Tiling,
        memory: &'a Memory,
        registers: &'a mut [u8],
        register_bytes: usize,
    ) -> Self {
        Self {
            tiling,
            memory,
            registers: registers.as_mut_ptr(),
            register_bytes,
            partials: ptr::null_mut(),
            views: Vec::new(),
            fetches: Vec::new(),
            tile: tiling.tile(),
            groups: 1,
            rows: 1,
            width: 1,
            column_block: 0,
            segment: 0,
            accumulate: false,
        }
    }

    pub fn move_to(&mut self, group_block: usize, row_block: usize) {
        self.groups = self.tiling.groups.place(group_block, &mut self.tile);
        self.rows = self.tiling.rows.place(row_block, &mut self.tile);
    }

    /// Runs a pass over some blocks of columns of the current rows.
    ///
    /// # Safety
    ///
    /// The pass must have been compiled for this tiling and memory, the registers and partials must
    /// have room for it, and no other thread may be working on these tiles.
    pub unsafe fn sweep(&mut self, pass: &Pass, mut blocks: Range<usize>) {
        if !pass.sweeps {
            blocks.end = blocks.end.min(1);
        }
        self.views.clear();
        for block in blocks {
            self.column_block = block;
            self.width = self.tiling.columns.place(block, &mut self.tile);
            // The head's values are kept from the first block.
            self.views.truncate(pass.head);
            let ops = &pass.ops[self.views.len()..];
            self.aim(pass, ops.len());
            for op in ops {
                self.fetch();
                let view = self.locate(op);
                // SAFETY: the caller vouches for the pass, whose ops are run in order.
                unsafe { self.execute(op, view) };
                self.views.push(view);
            }
        }
    }

    /// Finds what to fetch during this tile, in `parts` equal parts.
    fn aim(&mut self, pass: &Pass, parts: usize) {
        self.fetches.clear();
        for Lookahead { access, size, distance } in &pass.lookaheads {
            let lines = (self.groups * self.rows * self.width * size).div_ceil(CACHE_LINE);
            let next = self.address(access, *size).wrapping_add(*distance);
            self.fetches.push((next, lines.div_ceil(parts)));
        }
    }

    fn fetch(&mut self) {
        for (next, lines) in &mut self.fetches {
            for _ in 0..*lines {
                simd::prefetch_far(*next);
                *next = next.wrapping_add(CACHE_LINE);
            }
        }
    }

    /// The rows and columns that a value of this spread has.
    fn shape(&self, spread: Spread) -> (usize, usize) {
        let height = if spread.rows { self.groups * self.rows } else { 1 };
        (height, if spread.columns { self.width } else { 1 })
    }

    fn address(&self, access: &Access, size: usize) -> *mut u8 {
        self.memory
            .start(access.buffer)
            .wrapping_offset(self.tile.start(&access.position) * size as isize)
    }

    fn locate(&self, op: &Op) -> View {
        let Op { size, spread, .. } = *op;
        let register = |index: usize| {
            let pitch = if spread.rows { self.shape(spread).1 } else { 0 };
            (self.registers.wrapping_add(index * self.register_bytes), pitch as isize)
        };
        let (start, pitch) = match &op.place {
            Place::Nowhere => (ptr::null_mut(), 0),
            Place::Constant(bits) => (ptr::from_ref(bits).cast_mut().cast(), 0),
            Place::Register(index) => register(*index),
            Place::Kept(first) => register(first + self.column_block),
            Place::Memory(access, pitch) => (self.address(access, size), *pitch),
            Place::Partials(slot) => {
                let blocks = self.tiling.columns.count;
                let start = self.partials.wrapping_add(slot * self.tiling.height() * blocks);
                // A reduction writes its own column of the slot, and the whole slot is read.
                let column = if let Action::Present = op.action { 0 } else { self.column_block };
                (start.cast::<u8>().wrapping_add(column * size), blocks as isize)
            }
        };
        View { start, pitch, size, spread }
    }

    /// # Safety
    ///
    /// As for [`sweep`](Self::sweep), with the earlier ops done. The same holds for each method
    /// below.
    unsafe fn execute(&self, op: &Op, result: View) {
        let operand = |index: usize| &self.views[op.operands[index]];
        let (height, width) = self.shape(op.spread);
        // SAFETY: the plan keeps every access inside its buffer, each view has the shape of its
        // spread, and placement keeps a result apart from what its op reads.
        unsafe {
            match &op.action {
                Action::Present => {}
                Action::Map(kernel) => self.map(*kernel, op, result),
                Action::Load(access) => {
                    let strides = &access.position.strides;
                    let mut axes =
                        self.tile.axes(op.spread, strides, result.strides(), |axis| axis);
                    strided::copy_elements(
                        op.size,
                        self.address(access, op.size),
                        result.start,
                        &mut axes,
                    );
                }
                Action::Pick(access, offsets) => {
                    by_size!(op.size, Self::pick)(
                        self,
                        self.address(access, op.size),
                        offsets,
                        result,
                    );
                }
                Action::StoreOnce(_) if self.column_block > 0 => {}
                Action::Store(access) | Action::StoreOnce(access) => {
                    let value = operand(0);
                    let strides = &access.position.strides;
                    let mut axes =
                        self.tile.axes(op.spread, strides, value.strides(), Axis::reversed);
                    strided::copy_elements(
                        op.size,
                        value.start,
                        self.address(access, op.size),
                        &mut axes,
                    );
                }
                Action::Stream(access, pitch) => {
                    let from = operand(0);
                    let start = self.address(access, op.size);
                    let to = View { start, pitch: *pitch, ..result };
                    let dense = [from.pitch, to.pitch] == [width as isize; 2];
                    let (rows, len) = if dense { (1, height * width) } else { (height, width) };
                    (0..rows)
                        .for_each(|row| simd::stream(from.row(row), to.row(row), len * op.size));
                }
                Action::Patch { access, pitch, when } => {
                    let to = View { start: self.address(access, op.size), pitch: *pitch, ..result };
                    for row in (0..height).filter(|&row| (*operand(0).row(row) != 0) == *when) {
                        operand(1).copy_row(row, &to, width);
                    }
                }
                Action::Choose => {
                    for row in 0..height {
                        let side = if *operand(0).row(row) != 0 { 1 } else { 2 };
                        operand(side).copy_row(row, &result, width);
                    }
                }
                Action::Expand => {
                    let [pitch, step] = operand(0).strides();
                    let mut axes = Axes::new();
                    axes.push_outer(Axis { extent: width, from: step, to: 1 });
                    axes.push_outer(Axis { extent: height, from: pitch, to: result.pitch });
                    strided::copy_elements(op.size, operand(0).start, result.start, &mut axes);
                }
                Action::Index(position) => self.index(position, result),
                &Action::Gather { table, stride, extent } => {
                    let gather = by_size!(op.size, Self::gather);
                    gather(
                        self,
                        self.memory.start(table),
                        [operand(0), operand(1)],
                        stride,
                        extent,
                        result,
                    );
                }
                &Action::Check { extent, check } => self.check(operand(0), extent, check, result),
                Action::Reduce(kernel) | Action::Finish(kernel) => {
                    let is_finish = matches!(op.action, Action::Finish(_));
                    let width = if is_finish { self.tiling.columns.count } else { self.width };
                    let View { start: from, pitch, .. } = *operand(0);
                    let direction = Direction::Along { pitch: result.pitch };
                    kernel(&Fold { from, pitch, height, width, to: result.start, direction });
                }
                Action::Accumulate(kernel, totals) => {
                    self.add_to_totals(*kernel, operand(0), totals)
                }
            }
        }
    }

    unsafe fn map(&self, kernel: Kernel, op: &Op, result: View) {
        let (height, width) = self.shape(op.spread);
        let mut run = Run {
            len: width,
            result: result.start,
            operands: [ptr::null(); 3],
            repeated: [false; 3],
        };
        let mut pitches = [0; 3];
        let mut dense = result.pitch == width as isize;
        for (index, &operand) in op.operands.iter().enumerate() {
            let view = &self.views[operand];
            let repeated = view.spread != op.spread && !view.spread.columns;
            dense &= view.pitch == if repeated { 0 } else { width as isize };
            (run.operands[index], run.repeated[index]) = (view.start, repeated);
            pitches[index] = view.pitch * view.size as isize;
        }
        if dense {
            run.len *= height;
        }
        for row in 0..if dense { 1 } else { height } {
            run.result = result.row(row);
            // SAFETY: the run is a row of each view, or all the rows where they follow one another.
            unsafe { kernel(&run) };
            for (operand, pitch) in run.operands.iter_mut().zip(pitches) {
                *operand = operand.wrapping_offset(pitch);
            }
        }
    }

    unsafe fn index(&self, position: &Affine, result: View) {
        let axes = self.tile.axes(result.spread, &position.strides, result.strides(), |axis| axis);
        let (inner, outer) = axes.split_inner();
        strided::for_each_point(outer, self.tile.start(position), 0, &mut |first, offset| {
            let start = result.start.cast::<i64>().wrapping_offset(offset);
            if inner.to == 1 {
                // SAFETY: this is a contiguous run of the result.
                let run = unsafe { slice::from_raw_parts_mut(start, inner.extent) };
                vectorised!(count_from(first as i64, inner.from as i64, run));
            } else {
                for index in 0..inner.extent as isize {
                    // SAFETY: this is an element of the result.
                    unsafe {
                        *start.offset(index * inner.to) = (first + index * inner.from) as i64
                    };
                }
            }
        });
    }

    unsafe fn pick<T: Copy>(&self, from: *const u8, offsets: &[isize], result: View) {
        let (mut height, mut width) = self.shape(result.spread);
        let mut full_width = self.tiling.columns.len;
        if width == full_width && result.pitch == width as isize {
            (height, width, full_width) = (1, height * width, offsets.len());
        }
        for (row, offsets) in offsets.chunks(full_width).take(height).enumerate() {
            // SAFETY: the row belongs to the view, and a short tile is a corner of a full one.
            unsafe {
                let row = slice::from_raw_parts_mut(result.row(row).cast::<T>(), width);
                row.iter_mut()
                    .zip(offsets)
                    .for_each(|(to, &at)| *to = *from.cast::<T>().offset(at));
            }
        }
    }

    unsafe fn gather<T: Copy>(
        &self,
        table: *const u8,
        [positions, indices]: [&View; 2],
        stride: isize,
        extent: usize,
        result: View,
    ) {
        let ((height, width), lookups) = (self.shape(result.spread), self.shape(indices.spread).1);
        for row in 0..height {
            // SAFETY: the rows belong to the views, and a clamped index stays inside the table.
            unsafe {
                let words =
                    |view: &View| slice::from_raw_parts(view.row(row).cast::<i64>(), lookups);
                let sources =
                    words(positions).iter().zip(words(indices)).map(|(&position, &index)| {
                        let index = index.clamp(0, extent as i64 - 1) as isize;
                        table.cast::<T>().offset(position as isize + index * stride)
                    });
                let to = result.row(row).cast::<T>();
                if lookups < width {
                    sources.for_each(|source| to.copy_from_nonoverlapping(source, width));
                } else {
                    sources.enumerate().for_each(|(column, source)| *to.add(column) = *source);
                }
            }
        }
    }

    unsafe fn check(&self, indices: &View, extent: usize, check: u32, result: View) {
        let (height, width) = self.shape(result.spread);
        let mut least: Option<i64> = None;
        for row in 0..height {
            // SAFETY: the rows belong to the views.
            let (indices, checked) = unsafe {
                (
                    slice::from_raw_parts(indices.row(row).cast::<i64>(), width),
                    slice::from_raw_parts_mut(result.row(row).cast::<i64>(), width),
                )
            };
            for (checked, &index) in checked.iter_mut().zip(indices) {
                *checked = index;
                if !(0..extent as i64).contains(&index) {
                    (*checked, least) = (0, Some(least.map_or(index, |least| least.min(index))));
                }
            }
        }
        if let Some(index) = least {
            let index = index.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
            self.memory.report(Fault { check, index });
        }
    }

    unsafe fn add_to_totals(&self, kernel: FoldKernel, value: &View, totals: &Totals) {
        let first = self.address(&totals.access, value.size);
        for group in 0..self.groups {
            let offset = self.segment as isize * totals.segment_stride
                + group as isize * totals.group_stride;
            let fold = Fold {
                from: value.row(group * self.rows),
                pitch: value.pitch,
                height: self.rows,
                width: self.width,
                to: first.wrapping_offset(offset * value.size as isize),
                direction: Direction::Down { accumulate: self.accumulate },
            };
            // SAFETY: these totals belong to this segment and tile alone.
            unsafe { kernel(&fold) };
        }
    }
}

#[inline(always)]
fn count_from(mut next: i64, step: i64, run: &mut [i64]) {
    for element in run {
        (*element, next) = (next, next + step);
    }
}
