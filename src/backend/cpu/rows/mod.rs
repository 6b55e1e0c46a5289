//! Row programs, run by an interpreter whose every instruction is a SIMD loop over a tile.
//!
//! A value is held only along the directions in which it varies, read in place where its layout
//! allows, and computed straight into its destination where that is safe. Rows that fit in a tile
//! take one pass. Longer ones take a pass for each stage, and recompute what a later stage
//! needs unless it is costly enough to keep.

mod code;
mod compile;
mod interpret;
mod kernels;
mod lookahead;
mod placement;
mod reductions;
mod simple;
mod stages;
#[cfg(test)]
mod tests;
mod tiling;

use std::ops::Range;
use std::sync::Arc;

use code::{Pass, Place, Totals};
use interpret::Interpreter;
pub(super) use simple::{Strided, copy, reduce};
use tiling::Tiling;

use super::memory::{CACHE_LINE, carve, carved_bytes};
use super::pool::{Job, Work, block, coordinates};
use super::schedule::Lowering;
use super::simd;
use crate::array::DType;
use crate::plan::{Region, RowProgram, Sink};

/// The blocks of rows in a segment: the run that one thread reduces down the columns.
const SEGMENT: usize = 32;

/// A compiled program. Its *units* are the segments of each block of groups.
struct Code {
    tiling: Tiling,
    passes: Vec<Pass>,
    /// The blocks of rows in a segment; one, if nothing is reduced down the columns.
    segment: usize,
    segments: usize,
    register_bytes: usize,
    /// The bytes of all the registers, and of the partial results for one block of rows.
    scratch: [usize; 2],
    /// The partial results of every block of rows, if threads share rows.
    shared_partials: Option<Region>,
}

pub(super) fn lower(lowering: &mut Lowering, program: &RowProgram) {
    let program = &tiling::with_rows(program);
    let tiling = Tiling::new(program);
    let column_sinks = || program.sinks.iter().filter(|sink| matches!(sink, Sink::Columns(..)));
    let segment = if column_sinks().next().is_some() { SEGMENT } else { 1 };
    let segments = tiling.rows.count.div_ceil(segment);
    let totals: Vec<_> =
        column_sinks().map(|sink| totals(lowering, program, &tiling, segments, sink)).collect();
    let shares_rows = tiling.groups.count * segments < 4 * lowering.threads;
    let passes = compile::compile(lowering, program, &tiling, &totals, !shares_rows);
    Code::new(lowering, tiling, passes, segment, shares_rows).push(lowering);

    for (sink, totals) in column_sinks().zip(totals) {
        if let Sink::Columns(access, reduction, _) = sink
            && totals.access != *access
        {
            let parts = [&program.groups[..], &[segments], &program.columns];
            let rows = program.groups.len()..program.groups.len() + program.rows.len();
            let [mut from, mut to] = [&totals.access, access].map(Strided::from);
            from.strides.splice(rows.clone(), [totals.segment_stride]);
            to.strides.splice(rows, [0]);
            reduce(lowering, *reduction, parts, from, to);
        }
    }
}

/// Finds room for a column reduction: its destination if that will do, or else a temporary.
fn totals(
    lowering: &mut Lowering,
    program: &RowProgram,
    tiling: &Tiling,
    segments: usize,
    sink: &Sink,
) -> Totals {
    let (access, dtype) = (sink.access(), program.values[sink.value().0].dtype);
    if segments == 1
        && lowering.buffer(access.buffer).dtype == dtype
        && tiling.columns.step(&access.position.strides) == Some(1)
        && let Some(group_stride) = tiling.groups.step(&access.position.strides)
    {
        return Totals { access: access.clone(), group_stride, segment_stride: 0 };
    }
    let extents = [&program.groups[..], &program.columns].concat();
    let len: usize = extents.iter().product();
    let mut dense = Strided::dense(lowering.temporary(dtype, segments * len), &extents);
    let groups = program.groups.len();
    dense.strides.splice(groups..groups, program.rows.iter().map(|_| 0));
    let group_stride = program.columns.iter().product::<usize>() as isize;
    Totals { access: dense.into(), group_stride, segment_stride: len as isize }
}

impl Code {
    fn new(
        lowering: &mut Lowering,
        tiling: Tiling,
        passes: Vec<Pass>,
        segment: usize,
        shares_rows: bool,
    ) -> Self {
        let ops = || passes.iter().flat_map(|pass| &pass.ops);
        let size = ops().map(|op| op.size).max().unwrap_or(1);
        // The extra lines keep registers from lying a multiple of 4 KiB apart, which stalls loads.
        let register_bytes = (tiling.height() * tiling.columns.len * size)
            .next_multiple_of(CACHE_LINE)
            + 5 * CACHE_LINE;
        let registers = passes.iter().map(|pass| pass.registers).max().unwrap_or(0);
        let slots = ops().filter_map(|op| {
            if let Place::Partials(slot) = op.place { Some(slot + 1) } else { None }
        });
        let partials = slots.max().unwrap_or(0) * tiling.height() * tiling.columns.count;

        let segments = tiling.rows.count.div_ceil(segment);
        let row_blocks = tiling.groups.count * tiling.rows.count;
        let shared_partials = (shares_rows && partials > 0)
            .then(|| lowering.temporary(DType::I64, row_blocks * partials));
        let scratch = [registers * register_bytes, partials * size_of::<u64>()];
        Self { tiling, passes, segment, segments, register_bytes, scratch, shared_partials }
    }

    /// Threads that share rows must meet after each pass, so each is then a routine of its own.
    fn push(self, lowering: &mut Lowering) {
        let code = Arc::new(self);
        let Self { tiling, passes, .. } = &*code;
        let together = if code.shared_partials.is_some() { 1 } else { passes.len() };
        for first in (0..passes.len()).step_by(together) {
            let range = first..first + together;
            let ops: usize = passes[range.clone()].iter().map(|pass| pass.ops.len()).sum();
            let pieces =
                if together == 1 && passes[first].sweeps { tiling.columns.count } else { 1 };
            let sweep = if together == 1 { 1 } else { tiling.columns.count };
            let tiles = code.segment.min(tiling.rows.count) * sweep;
            let work = Work {
                items: tiling.groups.count * code.segments * pieces,
                cycles: tiles * ops * (30 + tiling.height() * tiling.columns.len / 6),
                scratch_bytes: carved_bytes::<u8>(&code.scratch),
            };
            let code = Arc::clone(&code);
            lowering.push(work, move |job| code.run(range.clone(), pieces, job));
        }
    }

    /// An item is a unit, or one block of its columns if there are several `pieces`.
    fn run(&self, passes: Range<usize>, pieces: usize, job: Job) {
        let Tiling { groups, rows, columns } = &self.tiling;
        let [registers, partials] = carve::<u8, 2>(job.scratch, self.scratch);
        let mut interpreter =
            Interpreter::new(&self.tiling, job.memory, registers, self.register_bytes);
        interpreter.partials = partials.as_mut_ptr().cast();
        let mut item = job.items.start;
        while item < job.items.end {
            let [group, segment, piece] = coordinates(item, [groups.count, self.segments, pieces]);
            let taken = (pieces - piece).min(job.items.end - item);
            let blocks = if pieces == 1 { 0..columns.count } else { piece..piece + taken };
            interpreter.segment = segment;
            for (index, row) in block(rows.count, self.segment, segment).enumerate() {
                interpreter.move_to(group, row);
                interpreter.accumulate = index > 0;
                if let Some(shared) = self.shared_partials {
                    let words = self.scratch[1] / size_of::<u64>();
                    interpreter.partials =
                        job.memory.at(shared, (group * rows.count + row) * words);
                }
                for pass in &self.passes[passes.clone()] {
                    // SAFETY: all was sized for these passes, and only this job has these tiles.
                    unsafe { interpreter.sweep(pass, blocks.clone()) };
                }
            }
            item += taken;
        }
        simd::finish_streaming();
    }
}
