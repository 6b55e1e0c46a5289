//! Points a step at other buffers. Each step is taken apart in full, so no new field can be missed.

use super::buffer::{BufferId, Region};
use super::{
    Attention, Call, Collective, Conv, Cumsum, Epilogue, Gemm, Gradients, Instruction, MaxPool,
    RowProgram, ScatterAdd, Sink, Step, Unpool, WeightedProduct,
};

impl Step {
    /// Replaces each buffer that the step reads or writes.
    pub fn rename(&mut self, new: impl Fn(BufferId) -> BufferId) {
        for buffer in self.buffers_mut() {
            *buffer = new(*buffer);
        }
    }

    fn buffers_mut(&mut self) -> Vec<&mut BufferId> {
        let regions: Vec<&mut Region> = match self {
            Self::Rows(program) => return row_buffers(program),
            Self::Host(Call { function: _, inputs, outputs })
            | Self::Kernel(Call { function: _, inputs, outputs }) => {
                return inputs.iter_mut().map(|(buffer, _)| buffer).chain(outputs).collect();
            }
            Self::Collective(Collective::AllReduce { input, result }) => {
                return vec![input, result];
            }
            Self::Collective(Collective::Wait | Collective::Commit) => Vec::new(),
            Self::Gemm(gemm) => gemm_regions(gemm),
            Self::Attention(attention) => attention_regions(attention),
            Self::WeightedProduct(WeightedProduct {
                examples: _,
                positions: _,
                rows: _,
                columns: _,
                left,
                right,
                weights,
                result,
            }) => vec![&mut left.start, &mut right.start, weights, result],
            Self::Conv(Conv {
                pass: _,
                sets: _,
                images: _,
                groups: _,
                input_channels: _,
                output_channels: _,
                windows: _,
                input,
                weight,
                output,
                precise: _,
            }) => vec![input, weight, output],
            Self::MaxPool(MaxPool { planes: _, windows: _, input, values, indices }) => {
                [input, values].into_iter().chain(indices).collect()
            }
            Self::Unpool(Unpool { planes: _, windows: _, values, indices, result })
            | Self::ScatterAdd(ScatterAdd {
                outer: _,
                count: _,
                extent: _,
                inner: _,
                values,
                indices,
                result,
            }) => vec![values, indices, result],
            Self::Cumsum(Cumsum { outer: _, extent: _, inner: _, input, result }) => {
                vec![input, result]
            }
        };
        regions.into_iter().map(|region| &mut region.buffer).collect()
    }
}

fn row_buffers(program: &mut RowProgram) -> Vec<&mut BufferId> {
    let RowProgram { groups: _, rows: _, columns: _, values, sinks } = program;
    let loads = values.iter_mut().filter_map(|value| match &mut value.instruction {
        Instruction::Load(access) | Instruction::Gather { table: access, .. } => Some(access),
        Instruction::Constant(_)
        | Instruction::Index(_)
        | Instruction::Unary(..)
        | Instruction::Binary(..)
        | Instruction::Compare(..)
        | Instruction::Select(..)
        | Instruction::Cast(..)
        | Instruction::Check { .. }
        | Instruction::Reduce(..) => None,
    });
    let stores = sinks.iter_mut().map(Sink::access_mut);
    loads.chain(stores).map(|access| &mut access.buffer).collect()
}

fn gemm_regions(gemm: &mut Gemm) -> Vec<&mut Region> {
    let Gemm { batch: _, m: _, n: _, k: _, a, b, c, precise: _, epilogue } = gemm;
    let Epilogue { addend, bias, activation: _, preactivation } = epilogue;
    let matrices = [a, b, c].into_iter().chain(addend).chain(preactivation);
    matrices.map(|matrix| &mut matrix.start).chain(bias).collect()
}

fn attention_regions(attention: &mut Attention) -> Vec<&mut Region> {
    let Attention {
        batch: _,
        group: _,
        queries: _,
        keys: _,
        width: _,
        value_width: _,
        scoring: _,
        q,
        k,
        v,
        bias,
        allowed,
        seeds,
        out,
        statistics,
        gradients,
    } = attention;
    let gradients = gradients.iter_mut().flat_map(|Gradients { out, q, k, v }| [out, q, k, v]);
    let strided = [q, k, v, out].into_iter().chain(bias).chain(allowed).chain(gradients);
    strided.map(|operand| &mut operand.start).chain(seeds).chain([statistics]).collect()
}
