//! Reductions of a tile, along its rows or down them.

use std::slice;

use super::kernels::{max, min};
use crate::array::DType;
use crate::backend::cpu::simd::{LANES, fold_vectors, lanewise, vectorised};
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
        let Self { pitch, height, width, .. } = *self;
        let (from, to) = (self.from.cast::<T>(), self.to.cast::<T>());
        // SAFETY: the caller vouches for each row and each result.
        unsafe {
            let row = move |index: usize| {
                slice::from_raw_parts(from.offset(index as isize * pitch), width)
            };
            match self.direction {
                Direction::Along { pitch } if width > LONGEST => {
                    for index in 0..height {
                        *to.offset(index as isize * pitch) = pairwise(row(index), combine);
                    }
                }
                Direction::Along { pitch } => vectorised!(for index in 0..height {
                    *to.offset(index as isize * pitch) = along(row(index), combine);
                }),
                Direction::Down { accumulate } => vectorised!({
                    let mut down = Down { row, height, accumulate, combine, column: 0 };
                    let results = slice::from_raw_parts_mut(to, width);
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
fn along<T: Copy>(row: &[T], combine: impl Fn(T, T) -> T + Copy) -> T {
    let (total, rest) = match row.as_chunks::<LANES>() {
        ([], _) => (row[0], &row[1..]),
        (vectors, rest) => (fold_vectors(vectors.len(), |index| vectors[index], combine), rest),
    };
    rest.iter().fold(total, |total, &x| combine(total, x))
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
                totals = lanewise(totals, *strip(row), self.combine);
            }
            if self.accumulate {
                totals = lanewise(totals, *result, self.combine);
            }
            *result = totals;
            self.column += N;
        }
    }
}
