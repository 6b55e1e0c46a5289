//! Steps as kernel launches and cuBLAS calls.

mod attention;
mod conv;
mod cumsum;
mod depthwise;
mod epilogue;
mod gemm;
mod long_lines;
mod parts;
mod patches;
mod pool;
mod remainders;
mod scatter;
mod sides;
mod template;
mod weighted_product;
mod zero_rows;

use self::patches::PatchCache;
use self::zero_rows::ZeroRows;
use super::api::Dimensions;
use super::batch;
use super::commands::{Command, Launch};
use super::limits::Limits;
use super::lowering::Lowering;
use super::rows;
use super::source::Source;
use crate::error::Result;
use crate::plan::{Call, Plan, Region, Step};
use crate::primitive::UserKernel;

pub(super) fn lower(plan: &Plan, limits: Limits, tf32: bool) -> Result<Lowering> {
    let mut lowering = Lowering::new(plan, limits, tf32);
    let mut patches = PatchCache::new(&plan.steps);
    for step in &plan.steps {
        lower_step(&mut lowering, step, &mut patches)?;
        lowering.end_step();
        patches.note_writes(step);
    }
    batch::join_launches(&mut lowering, &plan.steps);
    Ok(lowering)
}

fn lower_step(lowering: &mut Lowering, step: &Step, patches: &mut PatchCache) -> Result<()> {
    match step {
        Step::Rows(program) => match ZeroRows::of(lowering, program) {
            Some(zeroing) => zeroing.lower(lowering),
            None => rows::lower(lowering, program),
        },
        Step::Gemm(gemm) => epilogue::lower(lowering, gemm),
        Step::Attention(step) => attention::lower(lowering, step),
        Step::WeightedProduct(step) => weighted_product::lower(lowering, step),
        Step::Conv(conv) if depthwise::suits(conv) => depthwise::lower(lowering, conv),
        Step::Conv(conv) => conv::lower(lowering, conv, patches),
        Step::MaxPool(pool) => pool::lower_max(lowering, pool),
        Step::Unpool(unpool) => pool::lower_unpool(lowering, unpool),
        Step::ScatterAdd(scatter) => scatter::lower(lowering, scatter),
        Step::Cumsum(cumsum) => cumsum::lower(lowering, cumsum),
        Step::Host(call) => {
            lowering.commands.push(Command::Host(call.clone()));
            Ok(())
        }
        &Step::Collective(step) => {
            lowering.commands.push(Command::Collective(step));
            Ok(())
        }
        Step::Kernel(call) => {
            lowering.commands.push(Command::Launch(foreign_launch(call)));
            Ok(())
        }
    }
}

fn foreign_launch(call: &Call<UserKernel>) -> Launch {
    let kernel = &call.function;
    let UserKernel { grid, block, shared_bytes, .. } = **kernel;
    let buffers = call.inputs.iter().map(|(buffer, _)| buffer).chain(&call.outputs);
    Launch {
        source: Source::foreign(kernel),
        dimensions: Dimensions { grid, block, shared_bytes },
        arguments: buffers.map(|&buffer| Region { buffer, offset: 0 }.into()).collect(),
        site: Some(kernel.host.site.clone()),
    }
}
