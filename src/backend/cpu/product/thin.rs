//! Products of a matrix and a vector. They use each element once, so packing could never pay.

use std::slice;

use super::addressing::{operands, strides};
use crate::backend::cpu::memory::{carve, carved_bytes};
use crate::backend::cpu::partition::{block, blocks, coordinates, even_size};
use crate::backend::cpu::routine::{Job, Work};
use crate::backend::cpu::schedule::Lowering;
use crate::backend::cpu::simd::{Float, LANES, fold_vectors, lanewise, vectorised};
use crate::backend::cpu::strided::{self, Axis};
use crate::plan::Gemm;

/// `result[j]` is the sum over `p` of `vector[p] * matrix[p, j]`.
pub(super) fn lower<T: Float>(lowering: &mut Lowering, gemm: &Gemm) {
    let ([a_row, a_depth], [b_depth, b_column]) = (strides(&gemm.a), strides(&gemm.b));
    let vector_is_a = gemm.m == 1;
    let len = if vector_is_a { gemm.n } else { gemm.m };
    let vector_stride = if vector_is_a { a_depth } else { b_depth };
    let result_stride = if vector_is_a { 1 } else { gemm.c.leading };
    let [depth_stride, line_stride] =
        if vector_is_a { [b_depth, b_column] } else { [a_depth, a_row] };
    // The matrix is contiguous along one of its axes, and is read along that one.
    let by_dots = line_stride != 1 || depth_stride == 1 && gemm.k > 1;
    let (span, depth) = if by_dots { (16, 4096) } else { (512, 256) };
    let span = even_size(len, span);
    let depth = gemm.k.min(depth);
    let grid = [gemm.batch.iter().product(), len.div_ceil(span)];
    let lens = [depth, span, span];
    let work = Work {
        items: grid[0] * grid[1],
        cycles: 100 + span * gemm.k / 4,
        scratch_bytes: carved_bytes::<T>(&lens),
    };
    let gemm = gemm.clone();
    lowering.push(work, move |job: Job| {
        let [gathered, totals, sums] = carve::<T, 3>(job.scratch, lens);
        for item in job.items {
            let [index, lines] = coordinates(item, grid);
            let [a, b, c] = operands::<T>(&gemm, index, job.memory);
            let (vector, matrix) = if vector_is_a { (a, b) } else { (b, a) };
            let lines = block(len, span, lines);
            let (totals, sums) = (&mut totals[..lines.len()], &mut sums[..lines.len()]);
            totals.fill(T::ZERO);
            for depths in blocks(gemm.k, depth) {
                let mut vector = vector.wrapping_add(depths.start * vector_stride);
                let matrix =
                    matrix.wrapping_add(depths.start * depth_stride + lines.start * line_stride);
                // SAFETY: each slice is a contiguous part of an operand, which the step does not
                // write.
                unsafe {
                    if vector_stride != 1 {
                        let axis = Axis::new(depths.len(), vector_stride, 1);
                        strided::copy(vector, gathered.as_mut_ptr(), &[axis]);
                        vector = gathered.as_mut_ptr();
                    }
                    let vector = slice::from_raw_parts(vector, depths.len());
                    let run = move |offset, len| slice::from_raw_parts(matrix.add(offset), len);
                    let sums = &mut *sums;
                    let width = lines.len();
                    if by_dots {
                        vectorised!(for (line, sum) in sums.iter_mut().enumerate() {
                            *sum = dot(vector, run(line * line_stride, vector.len()));
                        });
                    } else {
                        vectorised!(combine(sums, vector, |p| run(p * depth_stride, width)));
                    }
                }
                totals.iter_mut().zip(&*sums).for_each(|(total, &sum)| *total += sum);
            }
            let axis = Axis::new(lines.len(), 1, result_stride);
            // SAFETY: only this item has these elements of `c`.
            unsafe { strided::copy(totals.as_ptr(), c.add(lines.start * result_stride), &[axis]) };
        }
    });
}

#[inline(always)]
fn dot<T: Float>(a: &[T], b: &[T]) -> T {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut total = T::ZERO;
    if !a.is_empty() {
        let product = |index: usize| lanewise(a[index], b[index], T::mul);
        total = fold_vectors(a.len().min(b.len()), product, T::add);
    }
    a_rest.iter().zip(b_rest).fold(total, |total, (&a, &b)| total + a * b)
}

/// Sets `sums` to the weighted sum of the rows, four at a time to spare loads and stores.
#[inline(always)]
fn combine<'a, T: Float>(sums: &mut [T], weights: &[T], row: impl Fn(usize) -> &'a [T]) {
    sums.fill(T::ZERO);
    let (fours, rest) = weights.as_chunks::<4>();
    for (index, w) in fours.iter().enumerate() {
        let row = |offset| &row(4 * index + offset)[..sums.len()];
        let (a, b, c, d) = (row(0), row(1), row(2), row(3));
        for j in 0..sums.len() {
            sums[j] += (w[0] * a[j] + w[1] * b[j]) + (w[2] * c[j] + w[3] * d[j]);
        }
    }
    for (index, &weight) in (4 * fours.len()..).zip(rest) {
        sums.iter_mut().zip(row(index)).for_each(|(sum, &x)| *sum += weight * x);
    }
}
