//! Memory that is fetched a little at a time during a computation, for what comes after it.

use std::cell::Cell;

use super::memory::CACHE_LINE;
use super::simd::prefetch_far;

/// The bytes of contiguous memory that are fetched at once.
const RUN: usize = 512;
/// More than this would push what is in use out of the second-level cache.
const MOST_CONTIGUOUS: usize = 128 << 10;

/// Evenly spaced runs, which need not be valid memory. By default there are none.
#[derive(Default)]
pub(super) struct Ahead {
    next: Cell<usize>,
    left: Cell<usize>,
    bytes: usize,
    stride: usize,
}

impl Ahead {
    /// A matrix, one of whose axes is contiguous. Each is given as an extent and a stride.
    pub fn matrix<T>(start: *const T, down: (usize, usize), across: (usize, usize)) -> Self {
        let ((runs, stride), (len, _)) =
            if across.1 == 1 { (down, across) } else { (across, down) };
        let (bytes, stride) = (len * size_of::<T>(), stride * size_of::<T>());
        Self { next: start.addr().into(), left: runs.into(), bytes, stride }
    }

    pub fn contiguous<T>(start: *const T, len: usize) -> Self {
        let bytes = len * size_of::<T>();
        let runs = if bytes <= MOST_CONTIGUOUS { bytes.div_ceil(RUN) } else { 0 };
        Self::matrix(start.cast::<u8>(), (runs, RUN), (RUN, 1))
    }

    /// Fetches the next run, if any is left.
    #[inline(always)]
    pub fn fetch(&self) {
        let Some(left) = self.left.get().checked_sub(1) else { return };
        let start = self.next.get();
        for line in start / CACHE_LINE..(start + self.bytes).div_ceil(CACHE_LINE) {
            prefetch_far(std::ptr::without_provenance::<u8>(line * CACHE_LINE));
        }
        self.left.set(left);
        self.next.set(start + self.stride);
    }
}
