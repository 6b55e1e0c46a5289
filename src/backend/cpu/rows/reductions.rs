//! Reductions of a tile, along its rows or down them.

use std::slice;

use super::super::simd::vectorised;
use super::kernels::{max, min};
use crate::array::DType;
use crate::primitive::Reduction;

/// A matrix with contiguous rows, and where its reduction goes.
pub(super) struct Fold {
    pub from: *const u8,
    /// Elements between rows.
    pub pitch: isize,
    pub height: usize,
    pub width: usize,
    pub to: *mut u8,
    pub direction: Direction,
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    /// One result for each row, this many elements apart.
    Along { pitch: isize },
    /// One result for each column, contiguous; it is combined with the one there if `accumulate`.
    Down { accumulate: bool },
}

/// Needs a fold whose pointers are valid for the kernel's type, and whose two sides do not overlap.
pub(super) type FoldKernel = unsafe fn(&Fold);

pub(super) fn kernel(reduction: Reduction, dtype: DType) -> FoldKernel {
    macro_rules! kernel {
        ($type:ty, $combine:expr) => {
            // SAFETY: a kernel's caller vouches for the fold.
            |fold: &Fold| unsafe { fold.run::<$type>($combine) }
        };
    }
    macro_rules! number {
        ($float:expr, $integer:expr) => {
            match dtype {
                DType::F32 => kernel!(f32, $float),
                DType::F64 => kernel!(f64, $float),
                _ => kernel!(i64, $integer),
            }
        };
    }
    match reduction {
        Reduction::Sum => number!(|a, b| a + b, i64::wrapping_add),
        Reduction::Prod => number!(|a, b| a * b, i64::wrapping_mul),
        Reduction::Max => number!(max, max),
        Reduction::Min => number!(min, min),
    }
}

/// Longer rows are halved, which bounds the growth of rounding errors.
const LONGEST: usize = 4096;

impl Fold {
    #[inline(always)]
    unsafe fn run<T: Copy>(&self, combine: impl Fn(T, T) -> T + Copy) {
        let (from, to) = (self.from.cast::<T>(), self.to.cast::<T>());
        // SAFETY: the caller vouches for each row and each result.
        unsafe {
            let row = |index: usize| {
                slice::from_raw_parts(from.offset(index as isize * self.pitch), self.width)
            };
            match self.direction {
                Direction::Along { pitch } if self.width > LONGEST => {
                    for index in 0..self.height {
                        *to.offset(index as isize * pitch) = pairwise(row(index), combine);
                    }
                }
                Direction::Along { pitch } => vectorised!(for index in 0..self.height {
                    *to.offset(index as isize * pitch) = along(row(index), combine);
                }),
                Direction::Down { accumulate } => vectorised!({
                    let mut down =
                        Down { row, height: self.height, accumulate, combine, column: 0 };
                    let results = slice::from_raw_parts_mut(to, self.width);
                    down.strips::<T, 32>(results);
                    down.strips::<T, 4>(results);
                    down.strips::<T, 1>(results);
                }),
            }
        }
    }
}

fn pairwise<T: Copy>(row: &[T], combine: impl Fn(T, T) -> T + Copy) -> T {
    if let [first, rest @ ..] = row
        && rest.len() < 32
    {
        return rest.iter().fold(*first, |total, &x| combine(total, x));
    }
    let (left, right) = row.split_at(row.len() / 2);
    combine(pairwise(left, combine), pairwise(right, combine))
}

#[inline(always)]
fn merge<T: Copy, const N: usize>(
    totals: &mut [T; N],
    terms: &[T; N],
    combine: impl Fn(T, T) -> T,
) {
    for lane in 0..N {
        totals[lane] = combine(totals[lane], terms[lane]);
    }
}

#[inline(always)]
fn along<T: Copy>(row: &[T], combine: impl Fn(T, T) -> T + Copy) -> T {
    let (vectors, rest) = row.as_chunks::<8>();
    let (mut lanes, vectors) = match vectors.as_chunks::<4>() {
        // Four totals hide the latency of each step.
        ([first, fours @ ..], vectors) => {
            let [mut a, mut b, mut c, mut d] = *first;
            for four in fours {
                merge(&mut a, &four[0], combine);
                merge(&mut b, &four[1], combine);
                merge(&mut c, &four[2], combine);
                merge(&mut d, &four[3], combine);
            }
            merge(&mut a, &b, combine);
            merge(&mut c, &d, combine);
            merge(&mut a, &c, combine);
            (a, vectors)
        }
        ([], [first, vectors @ ..]) => (*first, vectors),
        ([], []) => return rest[1..].iter().fold(rest[0], |total, &x| combine(total, x)),
    };
    for vector in vectors {
        merge(&mut lanes, vector, combine);
    }
    let total = across(&lanes, combine);
    rest.iter().fold(total, |total, &x| combine(total, x))
}

#[inline(always)]
fn across<T: Copy>(lanes: &[T; 8], combine: impl Fn(T, T) -> T) -> T {
    let pair = |lane: usize| combine(lanes[lane], lanes[lane + 4]);
    combine(combine(pair(0), pair(2)), combine(pair(1), pair(3)))
}

/// Reduces columns from left to right, in strips narrow enough to stay in registers.
struct Down<Row, Combine> {
    row: Row,
    height: usize,
    accumulate: bool,
    combine: Combine,
    column: usize,
}

impl<Row, Combine> Down<Row, Combine> {
    #[inline(always)]
    fn strips<'a, T: Copy + 'a, const N: usize>(&mut self, results: &mut [T])
    where
        Row: Fn(usize) -> &'a [T],
        Combine: Fn(T, T) -> T + Copy,
    {
        for result in results[self.column..].as_chunks_mut::<N>().0 {
            let strip = |row| &(self.row)(row)[self.column..].as_chunks::<N>().0[0];
            let mut totals = *strip(0);
            for row in 1..self.height {
                merge(&mut totals, strip(row), self.combine);
            }
            if self.accumulate {
                merge(&mut totals, result, self.combine);
            }
            *result = totals;
            self.column += N;
        }
    }
}
