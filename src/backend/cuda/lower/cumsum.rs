//! Running sums.

use super::template::Template;
use crate::backend::cuda::commands::Argument;
use crate::backend::cuda::limits::WARP;
use crate::backend::cuda::lowering::Lowering;
use crate::backend::cuda::source::files;
use crate::error::Result;
use crate::plan::{Cumsum, Region};

/// The steps that a thread takes along a segment, where lines are cut into segments.
const STEPS: usize = 128;
const THREADS_PER_MULTIPROCESSOR: usize = 1024;

/// Lines too few to fill the GPU are cut up. Each segment's total is found, the totals are summed
/// in their turn, and each segment then starts from the sum of those before it.
pub(super) fn lower(lowering: &mut Lowering, cumsum: &Cumsum) -> Result<()> {
    let &Cumsum { outer, extent, inner, input, result } = cumsum;
    let dtype = lowering.dtype(input.buffer);
    // Neighbouring threads should read neighbouring elements.
    let lanes = if inner == 1 && extent > 8 { WARP } else { 1 };
    let line_threads = outer * inner * lanes;
    let is_full = line_threads >= lowering.limits.multiprocessors * THREADS_PER_MULTIPROCESSOR;
    let segment = if is_full { extent } else { extent.min(STEPS * lanes) };
    let segments = extent.div_ceil(segment);

    let threads = line_threads * segments;
    let scan = |lowering: &mut Lowering, result: Option<Region>, totals: Option<Region>| {
        let [result, totals] = [result, totals].map(Argument::pointer_or_null);
        let sizes = [extent, inner, segment, threads].map(Argument::from);
        Template::new(files::CUMSUM, dtype, threads.max(2 * outer * extent * inner))
            .constant("LANES", lanes)
            .launch(lowering, threads, &[&[input.into(), result, totals], &sizes[..]].concat())
    };
    if segments == 1 {
        return scan(lowering, Some(result), None);
    }
    let totals = lowering.scratch(dtype, outer * segments * inner);
    let running = lowering.scratch(dtype, outer * segments * inner);
    scan(lowering, None, Some(totals))?;
    lower(lowering, &Cumsum { extent: segments, input: totals, result: running, ..*cumsum })?;
    scan(lowering, Some(result), Some(running))
}
