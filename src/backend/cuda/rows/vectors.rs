//! How many neighbouring columns a thread takes with one access.

use super::domain::{is_stream, point_accesses};
use crate::backend::cuda::lowering::Lowering;
use crate::plan::{Affine, RowProgram};

pub(super) const MAX_BYTES: usize = 16;
const MAX_WIDTH: usize = 8;
/// Shorter rows than this gain too little from vectors to pay for handling their ends apart.
const MIN_RAGGED_COLUMNS: usize = 128;

#[derive(Clone, Debug)]
pub(super) struct Vectors {
    pub width: usize,
    /// Set when rows start or end in the middle of a vector, as those of an odd vocabulary do.
    /// Vectors are then laid on the alignment of this position, and hang over a row's ends.
    pub ragged: Option<Affine>,
}

impl Vectors {
    pub const SCALAR: Self = Self { width: 1, ragged: None };

    /// The widest vectors with which every stream is aligned.
    pub fn choose(lowering: &Lowering, program: &RowProgram, may_be_ragged: bool) -> Self {
        let Some(&innermost) = program.columns.last() else { return Self::SCALAR };
        let streams = point_accesses(program).filter(|access| is_stream(access));
        let widest = Self::widest(lowering, program);

        let mut candidates = Vec::new();
        if innermost.is_multiple_of(widest) {
            candidates.push(Self { width: widest, ragged: None });
        }
        if may_be_ragged
            && program.columns.len() == 1
            && innermost >= MIN_RAGGED_COLUMNS
            && let Some(first) = streams.clone().next()
        {
            candidates.push(Self { width: widest, ragged: Some(first.position.clone()) });
        }
        for width in [widest / 2, widest / 4] {
            if width > 1 && innermost.is_multiple_of(width) {
                candidates.push(Self { width, ragged: None });
            }
        }
        let suits =
            |vectors: &Self| streams.clone().all(|access| vectors.are_aligned(&access.position));
        candidates.into_iter().find(suits).unwrap_or(Self::SCALAR)
    }

    /// The width that a program gets when alignment is no obstacle.
    pub fn widest(lowering: &Lowering, program: &RowProgram) -> usize {
        let streams = point_accesses(program).filter(|access| is_stream(access));
        let size = streams.map(|access| lowering.dtype(access.buffer).size()).max();
        MAX_WIDTH.min(MAX_BYTES / size.unwrap_or(4))
    }

    /// Whether ragged vectors are contiguous at this position but lie across aligned ones, as they
    /// do in a bias that every row shares.
    pub fn straddle(&self, position: &Affine) -> bool {
        self.ragged.is_some() && position.strides.last() == Some(&1) && !self.are_aligned(position)
    }

    /// Whether each vector is contiguous and aligned at this position.
    pub fn are_aligned(&self, position: &Affine) -> bool {
        let Some((1, outer)) = position.strides.split_last() else { return false };
        if self.width == 1 {
            return false;
        }
        let is_whole = |elements: isize| elements % self.width as isize == 0;
        let Some(ragged) = &self.ragged else {
            return is_whole(position.offset as isize) && outer.iter().copied().all(is_whole);
        };
        is_whole(position.offset as isize - ragged.offset as isize)
            && outer.iter().zip(&ragged.strides).all(|(own, other)| is_whole(own - other))
    }

    /// The most vectors that a row touches.
    pub fn per_row(&self, columns: usize) -> usize {
        let overhang = if self.ragged.is_some() { self.width - 1 } else { 0 };
        (columns + overhang).div_ceil(self.width)
    }
}
