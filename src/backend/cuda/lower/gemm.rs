//! Matrix products.

use std::cmp::Reverse;

use super::template::{THREADS, Template};
use super::{Argument, Command, Lowering, advance};
use crate::backend::cuda::api::{Operand, Product};
use crate::backend::cuda::source::files;
use crate::error::{Result, error};
use crate::plan::{Gemm, Matrix};

/// Some of cuBLAS's kernels put the batch on a grid axis that holds no more.
const MAX_BATCH: usize = 65_535;
/// A power of two, so that each piece of a taller matrix stays aligned.
const MAX_ROWS: usize = 1 << 30;
/// cuBLAS takes one batch axis. More calls than this, each with fewer multiplications than
/// [`SMALL_CALL`], would be mostly launch overhead, so a kernel of our own does them all.
const MANY_CALLS: usize = 16;
const SMALL_CALL: usize = 1 << 24;
/// The side of the square of results that a block of that kernel computes.
const TILE: usize = THREADS.isqrt();

pub(super) fn lower(lowering: &mut Lowering, gemm: &Gemm) -> Result<()> {
    multiply(lowering, gemm, false)
}

/// Also takes batch axes of extent 1, and an `F32` result for 16-bit operands.
pub(super) fn multiply(lowering: &mut Lowering, gemm: &Gemm, accumulate: bool) -> Result<()> {
    let mut axes = batch_axes(gemm);
    axes.sort_by_key(|axis| Reverse(axis.extent));
    let (batched, looped) = axes.split_first().unwrap_or((&Axis::UNIT, &[]));
    let calls: usize = looped.iter().map(|axis| axis.extent).product();
    let work = [gemm.m, gemm.n, gemm.k].into_iter().fold(batched.extent, usize::saturating_mul);
    if calls > MANY_CALLS && work < SMALL_CALL && axes.len() <= 3 {
        return launch_small(lowering, gemm, &axes, accumulate);
    }

    for call in 0..calls {
        let mut offsets = [0; 3];
        let mut rest = call;
        for axis in looped {
            offsets = axis.step(offsets, rest % axis.extent);
            rest /= axis.extent;
        }
        call_cublas(lowering, gemm, batched, offsets, accumulate)?;
    }
    Ok(())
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
        let strides = [&gemm.a, &gemm.b, &gemm.c].map(|matrix| matrix.batch_strides[index]);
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

fn call_cublas(
    lowering: &mut Lowering,
    gemm: &Gemm,
    batch: &Axis,
    offsets: [usize; 3],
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
    let rows = Axis { extent: m, strides: [strides(&gemm.a)[0], 0, gemm.c.leading] };
    for first in (0..batch.extent).step_by(MAX_BATCH) {
        for first_row in (0..m).step_by(MAX_ROWS) {
            let offsets = rows.step(batch.step(offsets, first), first_row);
            let operand = |matrix: &Matrix, index: usize| -> Result<_> {
                Ok(Operand {
                    start: advance(matrix.start, offsets[index]),
                    dtype: lowering.dtype(matrix.start.buffer),
                    transposed: matrix.transposed,
                    leading: narrow(matrix.leading)?,
                    batch_stride: batch.strides[index] as i64,
                })
            };
            let product = Product {
                batch: narrow(MAX_BATCH.min(batch.extent - first))?,
                m: narrow(MAX_ROWS.min(m - first_row))?,
                n: narrow(n)?,
                k: narrow(k)?,
                a: operand(&gemm.a, 0)?,
                b: operand(&gemm.b, 1)?,
                c: operand(&gemm.c, 2)?,
                accumulate,
                tf32: lowering.tf32 && !gemm.precise,
            };
            lowering.commands.push(Command::Product(product));
        }
    }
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
    for (index, matrix) in [&gemm.a, &gemm.b, &gemm.c].into_iter().enumerate() {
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
