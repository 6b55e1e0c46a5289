//! Sums into places that are known only at run time.

use super::memory::{carve, carved_bytes};
use super::pool::{Job, Work, coordinates, part};
use super::schedule::Lowering;
use super::simd::{Float, prefetch_far, vectorised};
use super::window::volumes;
use crate::plan::{ScatterAdd, Unpool};

/// Beyond this many values, one place could get enough of them for a plain sum to drift.
const PLAIN_SUM_LIMIT: usize = 4096;

/// Each item owns a range of result rows and scans all the indices for them, so no sum is shared.
pub(super) fn lower_add<T: Float>(lowering: &mut Lowering, step: &ScatterAdd) {
    let ScatterAdd { outer, count, extent, inner, values, indices, result } = *step;
    let compensated = count > PLAIN_SUM_LIMIT;
    // Every range repeats the scan, which only rows of some width can repay.
    let for_threads = (2 * lowering.threads).div_ceil(outer).min(inner.div_ceil(4));
    let for_scratch = if compensated { (extent * inner).div_ceil(1 << 20) } else { 1 };
    let ranges = for_threads.max(for_scratch).min(extent);
    let scratch = [if compensated { extent.div_ceil(ranges) * inner } else { 0 }];
    let work = Work {
        items: outer * ranges,
        cycles: 2 * count + (count + extent) * inner / ranges / 2,
        scratch_bytes: carved_bytes::<T>(&scratch),
    };
    lowering.push(work, move |job: Job| {
        let [errors] = carve::<T, 1>(job.scratch, scratch);
        for item in job.items {
            let [slice, range] = coordinates(item, [outer, ranges]);
            let rows = part(extent, ranges, range);
            let (first, last) = (slice * count, (slice + 1) * count);
            let owned = (slice * extent + rows.start) * inner..(slice * extent + rows.end) * inner;
            // SAFETY: the step writes neither operand, and only this item has these rows.
            let (indices, values, sums) = unsafe {
                (
                    job.memory.read::<i64>(indices, first..last),
                    job.memory.read::<T>(values, first * inner..last * inner),
                    job.memory.write::<T>(result, owned),
                )
            };
            sums.fill(T::ZERO);
            errors.fill(T::ZERO);
            let errors = &mut *errors;
            vectorised!(for (&index, values) in indices.iter().zip(values.chunks_exact(inner)) {
                let Some(row) = usize::try_from(index).ok().filter(|row| rows.contains(row)) else {
                    continue;
                };
                let start = (row - rows.start) * inner;
                let terms = sums[start..].iter_mut().zip(values);
                if compensated {
                    let terms = terms.zip(&mut errors[start..]);
                    terms.for_each(|((sum, &value), error)| add_compensated(sum, error, value));
                } else {
                    terms.for_each(|(sum, &value)| *sum += value);
                }
            });
        }
    });
}

/// Kahan's summation: `error` carries what rounding dropped from the last addition.
#[inline(always)]
fn add_compensated<T: Float>(sum: &mut T, error: &mut T, value: T) {
    let term = value + *error;
    let next = *sum + term;
    let dropped = term - (next - *sum);
    // An infinite sum has no error to speak of, and must not turn into NaN.
    *error = if (dropped * T::ZERO).is_nan() { T::ZERO } else { dropped };
    *sum = next;
}

/// Neighbouring windows often have one winner, so each load of a sum must wait for the stores
/// before it. This many planes share each wait.
const INTERLEAVED_PLANES: usize = 8;
/// A plane of up to a page.
const SMALL_PLANE: usize = 1024;

pub(super) fn lower_unpool<T: Float>(lowering: &mut Lowering, step: &Unpool) {
    let Unpool { planes, windows, values, indices, result } = *step;
    let [input, output, _] = volumes(&windows);
    let work = Work { items: planes, cycles: input / 4 + 2 * output, scratch_bytes: 0 };
    lowering.push(work, move |Job { items, memory, .. }| {
        let outputs = items.start * output..items.end * output;
        // SAFETY: the step writes neither operand, and only this job has these planes.
        let (indices, values, sums) = unsafe {
            (
                memory.read::<i32>(indices, outputs.clone()),
                memory.read::<T>(values, outputs),
                memory.write::<T>(result, items.start * input..items.end * input),
            )
        };
        let mut plane = 0;
        while plane < items.len() {
            let (indices, values) = (&indices[plane * output..], &values[plane * output..]);
            let sums = &mut sums[plane * input..];
            plane += if items.len() - plane >= INTERLEAVED_PLANES {
                unpool::<T, INTERLEAVED_PLANES>(indices, values, sums, input, output)
            } else {
                unpool::<T, 1>(indices, values, sums, input, output)
            };
        }
    });
}

/// Does the first `N` planes, and returns `N`.
fn unpool<T: Float, const N: usize>(
    indices: &[i32],
    values: &[T],
    sums: &mut [T],
    input: usize,
    output: usize,
) -> usize {
    let (indices, values, sums) =
        (&indices[..N * output], &values[..N * output], &mut sums[..N * input]);
    sums.fill(T::ZERO);
    let mut discarded = T::ZERO;
    let (sums, discarded) = (sums.as_mut_ptr(), &raw mut discarded);
    let spacing = input.div_ceil(output);
    for position in 0..output {
        // So many short runs hide from the processor that the next planes follow.
        if input <= SMALL_PLANE {
            prefetch_far(indices.as_ptr().wrapping_add(N * (output + position)));
            prefetch_far(values.as_ptr().wrapping_add(N * (output + position)));
            prefetch_far(sums.wrapping_add(N * (input + position * spacing)));
        }
        let mut updates = [(discarded, T::ZERO); N];
        for (plane, update) in updates.iter_mut().enumerate() {
            // SAFETY: the slices were cut to `N` planes, and the index is tested.
            unsafe {
                let at = plane * output + position;
                // The index of an empty window, -1, is out of range.
                let index = *indices.get_unchecked(at) as usize;
                let sum = if index < input { sums.add(plane * input + index) } else { discarded };
                *update = (sum, *sum + *values.get_unchecked(at));
            }
        }
        // SAFETY: each pointer was just read.
        updates.into_iter().for_each(|(sum, total)| unsafe { *sum = total });
    }
    N
}
