//! Matrix products.

use std::cmp::Reverse;

use super::long_lines;
use super::template::{THREADS, Template};
use crate::backend::cuda::api::{LISTED_ALIGNMENT, Operand, Product};
use crate::backend::cuda::commands::{Argument, Command};
use crate::backend::cuda::lowering::Lowering;
use crate::backend::cuda::source::files;
use crate::error::{Result, error};
use crate::plan::{Gemm, Matrix};

/// Some of cuBLAS's kernels put the batch on a grid axis that holds no more.
const MAX_BATCH: usize = 65_535;
/// A power of two, so that each piece of a taller matrix stays aligned.
const MAX_ROWS: usize = 1 << 30;
/// cuBLAS takes one strided batch axis, or a list of addresses. It has more kernels for the first,
/// which is worth a launch for each index of the other axes from this many multiplications a call.
const LARGE_CALL: usize = 1 << 30;
/// Where a list will not do, more calls than this, each with fewer multiplications than
/// [`SMALL_CALL`], would be mostly launch overhead, so a kernel of our own does them all.
const MANY_CALLS: usize = 16;
const SMALL_CALL: usize = 1 << 24;
/// The side of the square of results that a block of that kernel computes.
const TILE: usize = THREADS.isqrt();

/// Leaves out the epilogue. Also takes batch axes of extent 1, and an `F32` result for 16-bit operands.
pub(super) fn multiply(lowering: &mut Lowering, gemm: &Gemm, accumulate: bool) -> Result<()> {
    if let Some(pieces) = long_lines::pieces(lowering, gemm) {
        for (piece, adds) in pieces {
            multiply(lowering, &piece, accumulate || adds)?;
        }
        return Ok(());
    }
    let mut axes = batch_axes(gemm);
    axes.sort_by_key(|axis| Reverse(axis.extent));
    let (batched, looped) = match axes.split_first() {
        Some((longest, rest)) if can_stride(lowering, gemm, longest) => (longest, rest),
        _ => (&Axis::UNIT, &axes[..]),
    };
    let calls: usize = looped.iter().map(|axis| axis.extent).product();
    let work = [gemm.m, gemm.n, gemm.k].into_iter().fold(batched.extent, usize::saturating_mul);
    if calls > 1 && work < LARGE_CALL && can_list(lowering, gemm, &axes) {
        return call_listed(lowering, gemm, &axes, accumulate);
    }
    if calls > MANY_CALLS && work < SMALL_CALL && axes.len() <= 3 {
        return launch_small(lowering, gemm, &axes, accumulate);
    }
    for offsets in all_offsets(looped) {
        call_strided(lowering, gemm, batched, offsets, accumulate)?;
    }
    Ok(())
}

/// The offsets in `a`, `b` and `c` at each index of these axes.
fn all_offsets(axes: &[Axis]) -> impl Iterator<Item = [usize; 3]> {
    (0..axes.iter().map(|axis| axis.extent).product()).map(move |mut rest: usize| {
        let mut offsets = [0; 3];
        for axis in axes {
            offsets = axis.step(offsets, rest % axis.extent);
            rest /= axis.extent;
        }
        offsets
    })
}

/// An axis, with its strides in `a`, `b` and `c`.
#[derive(Clone, Copy)]
struct Axis {
    extent: usize,
    strides: [usize; 3],
}

impl Axis {
    const UNIT: Self = Self { extent: 1, strides: [0; 3] };

    fn step(&self, offsets: [usize; 3], count: usize) -> [usize; 3] {
        [0, 1, 2].map(|matrix| offsets[matrix] + count * self.strides[matrix])
    }
}

/// The batch axes, merged where the strides allow.
fn batch_axes(gemm: &Gemm) -> Vec<Axis> {
    let mut axes: Vec<Axis> = Vec::new();
    for (index, &extent) in gemm.batch.iter().enumerate().filter(|(_, extent)| **extent > 1) {
        let strides = matrices(gemm).map(|matrix| matrix.batch_strides[index]);
        match axes.last_mut() {
            Some(outer) if outer.strides == strides.map(|stride| stride * extent) => {
                *outer = Axis { extent: outer.extent * extent, strides };
            }
            _ => axes.push(Axis { extent, strides }),
        }
    }
    axes
}

/// The distance between rows, and between columns.
fn strides(matrix: &Matrix) -> [usize; 2] {
    if matrix.transposed { [1, matrix.leading] } else { [matrix.leading, 1] }
}

fn matrices(gemm: &Gemm) -> [&Matrix; 3] {
    [&gemm.a, &gemm.b, &gemm.c]
}

/// Whether cuBLAS may be given this axis as a strided batch.
fn can_stride(lowering: &Lowering, gemm: &Gemm, axis: &Axis) -> bool {
    let is_shared = |matrix: &Matrix, [rows, columns]: [usize; 2], stride: usize| {
        let [row_stride, column_stride] = strides(matrix);
        stride <= rows.saturating_sub(1) * row_stride + columns.saturating_sub(1) * column_stride
    };
    let shares_a = is_shared(&gemm.a, [gemm.m, gemm.k], axis.strides[0]);
    let shares_b = is_shared(&gemm.b, [gemm.k, gemm.n], axis.strides[1]);
    lowering.limits.shared_batches || !(shares_a || shares_b)
}

/// Whether one call takes the whole batch, with every matrix aligned as a list requires.
fn can_list(lowering: &Lowering, gemm: &Gemm, axes: &[Axis]) -> bool {
    let is_aligned = |(index, matrix): (usize, &Matrix)| {
        let period = LISTED_ALIGNMENT / lowering.dtype(matrix.start.buffer).size();
        matrix.start.offset.is_multiple_of(period)
            && axes.iter().all(|axis| axis.strides[index].is_multiple_of(period))
    };
    gemm.batch.iter().product::<usize>() <= MAX_BATCH
        && matrices(gemm).into_iter().enumerate().all(is_aligned)
}

fn call_listed(
    lowering: &mut Lowering,
    gemm: &Gemm,
    axes: &[Axis],
    accumulate: bool,
) -> Result<()> {
    let lists = [0, 1, 2].map(|index| {
        let start = matrices(gemm)[index].start;
        // cuBLAS wants the list itself aligned too. No call reads the entry that pads it.
        let first = lowering.listed.len().next_multiple_of(LISTED_ALIGNMENT / size_of::<u64>());
        lowering.listed.resize(first, start.into());
        let starts = all_offsets(axes).map(|offsets| start.advance(offsets[index]));
        lowering.listed.extend(starts.map(Argument::Pointer));
        Argument::List(first)
    });
    let batch = Axis { extent: gemm.batch.iter().product(), ..Axis::UNIT };
    call(lowering, gemm, gemm.m, batch, lists, accumulate)
}

fn call_strided(
    lowering: &mut Lowering,
    gemm: &Gemm,
    batch: &Axis,
    offsets: [usize; 3],
    accumulate: bool,
) -> Result<()> {
    let rows = Axis { extent: gemm.m, strides: [strides(&gemm.a)[0], 0, gemm.c.leading] };
    for first in (0..batch.extent).step_by(MAX_BATCH) {
        let part = Axis { extent: MAX_BATCH.min(batch.extent - first), ..*batch };
        for first_row in (0..gemm.m).step_by(MAX_ROWS) {
            let offsets = rows.step(batch.step(offsets, first), first_row);
            let starts = [0, 1, 2].map(|i| matrices(gemm)[i].start.advance(offsets[i]).into());
            call(lowering, gemm, MAX_ROWS.min(gemm.m - first_row), part, starts, accumulate)?;
        }
    }
    Ok(())
}

/// Adds one call of cuBLAS, for this many rows of this part of the batch.
fn call(
    lowering: &mut Lowering,
    gemm: &Gemm,
    rows: usize,
    batch: Axis,
    starts: [Argument; 3],
    accumulate: bool,
) -> Result<()> {
    let &Gemm { m, n, k, .. } = gemm;
    let narrow = |size: usize| {
        i32::try_from(size).map_err(|_| {
            error!(
                Shape,
                "[{m}, {k}] times [{k}, {n}] has a side or stride of {size}, too long for cuBLAS"
            )
            .help("multiply slices of fewer than 2^31 columns, and join or add the results")
        })
    };
    let operand = |index: usize| -> Result<_> {
        let matrix = matrices(gemm)[index];
        Ok(Operand {
            start: starts[index],
            dtype: lowering.dtype(matrix.start.buffer),
            transposed: matrix.transposed,
            leading: narrow(matrix.leading)?,
            batch_stride: batch.strides[index] as i64,
        })
    };
    let product = Product {
        batch: narrow(batch.extent)?,
        is_listed: matches!(starts[0], Argument::List(_)),
        m: narrow(rows)?,
        n: narrow(n)?,
        k: narrow(k)?,
        a: operand(0)?,
        b: operand(1)?,
        c: operand(2)?,
        accumulate,
        tf32: lowering.tf32 && !gemm.precise,
    };
    lowering.commands.push(Command::Product(product));
    Ok(())
}

fn launch_small(
    lowering: &mut Lowering,
    gemm: &Gemm,
    axes: &[Axis],
    accumulate: bool,
) -> Result<()> {
    let axes = [0, 1, 2].map(|index| *axes.get(index).unwrap_or(&Axis::UNIT));
    let mut arguments: Vec<Argument> = Vec::new();
    for (index, matrix) in matrices(gemm).into_iter().enumerate() {
        arguments.push(matrix.start.into());
        arguments.extend(strides(matrix).map(Argument::from));
        arguments.extend(axes.map(|axis| Argument::from(axis.strides[index])));
    }
    arguments.extend([gemm.m, gemm.n, gemm.k, axes[0].extent, axes[1].extent].map(Argument::from));

    let batch: usize = axes.iter().map(|axis| axis.extent).product();
    let blocks = batch * gemm.m.div_ceil(TILE) * gemm.n.div_ceil(TILE);
    Template::new(files::SMALL_PRODUCTS, lowering.dtype(gemm.a.start.buffer), blocks)
        .alias("Result", lowering.dtype(gemm.c.start.buffer))
        .constant("TILE", TILE)
        .constant("ACCUMULATE", accumulate.into())
        .launch(lowering, blocks * THREADS, &arguments)
}
