//! Max pooling and its transpose.

use super::template::{Planes, Template, Volumes};
use crate::backend::cuda::commands::Argument;
use crate::backend::cuda::lowering::Lowering;
use crate::backend::cuda::source::files;
use crate::error::Result;
use crate::plan::{MaxPool, Unpool};

pub(super) fn lower_max(lowering: &mut Lowering, pool: &MaxPool) -> Result<()> {
    let &MaxPool { planes: count, ref windows, input, values, indices } = pool;
    let dtype = lowering.dtype(input.buffer);
    let volumes = Volumes::of(windows);
    let planes =
        Planes { count, bytes_read: volumes.input * dtype.size(), results: volumes.output };
    let arguments = [input.into(), values.into(), Argument::pointer_or_null(indices)];
    let template = Template::new(files::MAX_POOL, dtype, volumes.reach_over(count));
    template.windows(windows).launch_over_planes(lowering, planes, &arguments)
}

pub(super) fn lower_unpool(lowering: &mut Lowering, unpool: &Unpool) -> Result<()> {
    let &Unpool { planes: count, ref windows, values, indices, result } = unpool;
    let dtype = lowering.dtype(values.buffer);
    let volumes = Volumes::of(windows);
    let bytes_read = volumes.output * (dtype.size() + size_of::<i32>());
    let planes = Planes { count, bytes_read, results: volumes.input };
    let arguments = [values.into(), indices.into(), result.into()];
    let template = Template::new(files::UNPOOL, dtype, volumes.reach_over(count));
    template.windows(windows).launch_over_planes(lowering, planes, &arguments)
}
