//! Max pooling and its transpose.

use super::Lowering;
use super::template::{Template, Volumes};
use crate::backend::cuda::source::files;
use crate::error::Result;
use crate::plan::{MaxPool, Unpool};

pub(super) fn lower_max(lowering: &mut Lowering, pool: &MaxPool) -> Result<()> {
    let volumes = Volumes::of(&pool.windows);
    let threads = pool.planes * volumes.output;
    let indices = pool.indices.map_or(0.into(), Into::into);
    let arguments = [pool.input.into(), pool.values.into(), indices, threads.into()];
    Template::new(
        files::MAX_POOL,
        lowering.dtype(pool.input.buffer),
        volumes.reach_over(pool.planes),
    )
    .windows(&pool.windows)
    .launch(lowering, threads, &arguments)
}

pub(super) fn lower_unpool(lowering: &mut Lowering, unpool: &Unpool) -> Result<()> {
    let &Unpool { planes, ref windows, values, indices, result } = unpool;
    let volumes = Volumes::of(windows);
    let threads = planes * volumes.input;
    Template::new(files::UNPOOL, lowering.dtype(values.buffer), volumes.reach_over(planes))
        .windows(windows)
        .launch(lowering, threads, &[values.into(), indices.into(), result.into(), threads.into()])
}
