//! Flash attention: one kernel forward, and one each for the gradients of queries and of keys.

mod tiling;

use self::tiling::{Overhead, Pass, Sizes};
use super::parts::{add_parts, dense, is_aligned};
use super::template::Template;
use crate::array::DType;
use crate::backend::cuda::commands::Argument;
use crate::backend::cuda::lowering::Lowering;
use crate::backend::cuda::source::files;
use crate::error::Result;
use crate::plan::{Attention, Gradients, Strided};

/// How much of the streamed side the heads of one wave may have between them: part of an L2 cache.
const WAVE_BYTES: usize = 16 << 20;
/// Blocks differ in length under a causal mask, so each multiprocessor needs several to stay busy.
const BLOCKS_PER_MULTIPROCESSOR: usize = 6;
const MAX_PARTS: usize = 8;
/// The numbers that the first backward kernel leaves the second for each query.
const SUMMARY: usize = 4;

pub(super) fn lower(lowering: &mut Lowering, step: &Attention) -> Result<()> {
    let kernels = Kernels::new(lowering, step);
    let statistics = dense(step.statistics, &kernels.shape(step.group, step.queries, 2));
    let Some(gradients) = &step.gradients else {
        return kernels.launch(lowering, Pass::Forward, step.group, &[&step.out, &statistics]);
    };
    let summaries = kernels.scratch(lowering, step.group, step.queries, SUMMARY);
    let operands = [&gradients.out, &summaries, &step.out, &statistics, &gradients.q];
    kernels.launch(lowering, Pass::QueryGradient, step.group, &operands)?;
    kernels.key_gradients(lowering, gradients, &summaries)
}

/// What the launches of one step have in common.
struct Kernels<'a> {
    step: &'a Attention,
    dtype: DType,
    sizes: Sizes,
    is_aligned: bool,
    is_padded: bool,
    masks_vary_by_query: bool,
    /// What an `Index` must hold: positions, and offsets within one head.
    reach: usize,
}

impl<'a> Kernels<'a> {
    fn new(lowering: &Lowering, step: &'a Attention) -> Self {
        let dtype = lowering.dtype(step.q.start.buffer);
        let mut matrices = vec![&step.q, &step.k, &step.v, &step.out];
        if let Some(Gradients { out, q, k, v }) = &step.gradients {
            matrices.extend([out, q, k, v]);
        }
        let masks: Vec<_> = step.bias.iter().chain(&step.allowed).collect();
        let rows = step.batch.len() + 1;

        let has_whole_chunks = |width: usize| (width * dtype.size()).is_multiple_of(16);
        let is_aligned = has_whole_chunks(step.width)
            && has_whole_chunks(step.value_width)
            && matrices.iter().all(|matrix| is_aligned(matrix, dtype));
        let masks_vary_by_query = masks.iter().any(|mask| mask.strides[rows] != 0);
        let is_padded = !(step.width.is_multiple_of(16) && step.value_width.is_multiple_of(16));
        let overhead = if masks_vary_by_query || step.seeds.is_some() || !is_aligned {
            Overhead::Much
        } else if is_padded || !masks.is_empty() {
            Overhead::Some
        } else {
            Overhead::Least
        };

        let strides = matrices.iter().chain(&masks).flat_map(|operand| &operand.strides[rows..]);
        let longest_stride = strides.copied().fold(step.width.max(step.value_width), usize::max);
        let reach = (step.queries + step.keys + 256) * longest_stride.max(SUMMARY);
        let sizes = Sizes::new(step, dtype, lowering.limits, overhead);
        Self { step, dtype, sizes, is_aligned, is_padded, masks_vary_by_query, reach }
    }

    fn shape(&self, heads: usize, rows: usize, columns: usize) -> Vec<usize> {
        [&self.step.batch[..], &[heads, rows, columns]].concat()
    }

    fn scratch(
        &self,
        lowering: &mut Lowering,
        heads: usize,
        rows: usize,
        columns: usize,
    ) -> Strided {
        let shape = self.shape(heads, rows, columns);
        dense(lowering.scratch(self.dtype.widened(), shape.iter().product()), &shape)
    }

    /// A block adds up the whole group's heads if that leaves enough blocks. Otherwise several
    /// blocks each take a part of the group, and the parts are added afterwards.
    fn key_gradients(
        &self,
        lowering: &mut Lowering,
        gradients: &Gradients,
        summaries: &Strided,
    ) -> Result<()> {
        let Attention { group, keys, width, value_width, .. } = *self.step;
        let passes = self.sizes.key_passes();
        let blocks =
            self.step.heads() / group * keys.div_ceil(self.sizes.tiling(passes[0])?.kept());
        let wanted = (BLOCKS_PER_MULTIPROCESSOR * lowering.limits.multiprocessors).div_ceil(blocks);
        let heads_per_part = group.div_ceil(wanted.min(MAX_PARTS));
        let parts = group.div_ceil(heads_per_part);

        let results = [(&gradients.k, width), (&gradients.v, value_width)];
        let [k, v] = results.map(|(result, width)| {
            if parts == 1 { result.clone() } else { self.scratch(lowering, parts, keys, width) }
        });
        for pass in passes {
            self.launch(lowering, pass, parts, &[&gradients.out, summaries, &k, &v])?;
        }
        if parts > 1 {
            for (partial, (result, width)) in [k, v].iter().zip(results) {
                let shape = self.shape(parts, keys, width);
                add_parts(lowering, &shape, self.step.batch.len(), partial, result)?;
            }
        }
        Ok(())
    }

    /// Launches a pass with blocks for this many heads at each batch index. `own` are its operands
    /// after those that all passes have.
    fn launch(
        &self,
        lowering: &mut Lowering,
        pass: Pass,
        heads: usize,
        own: &[&Strided],
    ) -> Result<()> {
        let step = self.step;
        let tiling = self.sizes.tiling(pass)?;
        let tiles = self.sizes.kept_positions(pass).div_ceil(tiling.kept());
        let seeds = step.seeds.map(|seeds| dense(seeds, &self.shape(step.group, 1, 1)));
        let common = [
            Some(&step.q),
            Some(&step.k),
            Some(&step.v),
            step.bias.as_ref(),
            step.allowed.as_ref(),
            seeds.as_ref(),
        ];
        let operands: Vec<_> = common.into_iter().chain(own.iter().copied().map(Some)).collect();

        // A launch takes the last two batch axes.
        let (looped, launched) = step.batch.split_at(step.batch.len().saturating_sub(2));
        let blocks = launched.iter().product::<usize>() * heads * tiles;
        for index in 0..looped.iter().product() {
            let mut arguments = self.scalars(launched.last().copied().unwrap_or(1), tiles);
            for operand in &operands {
                arguments.extend(heads_arguments(*operand, looped, index));
            }
            if let Pass::KeyGradient { .. } = pass {
                arguments.push(heads.into());
            }
            self.template(lowering, pass, heads, self.reach.max(blocks))
                .constant("SLABS", tiling.slabs)
                .constant("STREAMED", tiling.streamed)
                .constant("STAGES", tiling.stages)
                .threads(tiling.threads())
                .shared_bytes(self.sizes.shared_bytes_for(pass, tiling))
                .launch(lowering, blocks * tiling.threads(), &arguments)?;
        }
        Ok(())
    }

    fn template(&self, lowering: &Lowering, pass: Pass, heads: usize, reach: usize) -> Template {
        let (step, dtype) = (self.step, self.dtype);
        let template = match pass {
            Pass::Forward => Template::new(files::ATTENTION_FORWARD, dtype, reach),
            Pass::QueryGradient => Template::new(files::ATTENTION_QUERY_GRADIENT, dtype, reach),
            Pass::KeyGradient { for_keys, for_values } => {
                Template::new(files::ATTENTION_KEY_GRADIENT, dtype, reach)
                    .alias("Gradient", if heads == 1 { dtype } else { dtype.widened() })
                    .constant("FOR_KEYS", for_keys.into())
                    .constant("FOR_VALUES", for_values.into())
            }
        };
        let products =
            if self.sizes.on_tensor_cores { files::TENSOR_PRODUCTS } else { files::PLAIN_PRODUCTS };
        let bias = step.bias.as_ref().map(|bias| lowering.dtype(bias.start.buffer));
        template
            .including(&[files::PIPELINE, files::FRAGMENTS, products, files::ATTENTION])
            .alias("Bias", bias.unwrap_or(dtype))
            .constant("WIDTH", self.sizes.width)
            .constant("VALUE_WIDTH", self.sizes.value_width)
            .constant("IS_PADDED", self.is_padded.into())
            .constant("ALIGNED", self.is_aligned.into())
            .constant("HAS_BIAS", bias.is_some().into())
            .constant("HAS_ALLOWED", step.allowed.is_some().into())
            .constant("HAS_DROPOUT", step.seeds.is_some().into())
            .constant("MASKS_VARY_BY_QUERY", self.masks_vary_by_query.into())
    }

    /// The start of `COMMON_PARAMETERS`.
    fn scalars(&self, inner: usize, tiles: usize) -> Vec<Argument> {
        let Attention { group, queries, keys, width, value_width, scoring, .. } = *self.step;
        let diagonal = |d: i64| Argument::Bits(d.clamp(-(queries as i64), keys as i64) as u64);
        let wide = |x: f64| match self.dtype {
            DType::F64 => Argument::Bits(x.to_bits()),
            _ => Argument::Bits((x as f32).to_bits().into()),
        };
        let head_bytes = queries.max(keys) * (width + value_width) * self.dtype.size();
        let wave = (WAVE_BYTES / head_bytes).max(1).next_multiple_of(group);

        let mut arguments =
            [inner, group, queries, keys, width, value_width].map(Argument::from).to_vec();
        arguments.extend([
            diagonal(scoring.band.first),
            diagonal(scoring.band.last),
            wide(scoring.scale),
        ]);
        arguments.extend([Argument::Bits(scoring.drop_below() as u64), wide(scoring.kept_scale())]);
        arguments.extend([tiles, wave].map(Argument::from));
        arguments
    }
}

/// `HEADS`, at a row-major index into the batch axes that are looped over.
fn heads_arguments(operand: Option<&Strided>, looped: &[usize], mut index: usize) -> [Argument; 6] {
    let mut arguments = [Argument::Bits(0); 6];
    let Some(Strided { start, strides }) = operand else { return arguments };
    let (outer, launched) = strides.split_at(looped.len());
    let mut offset = 0;
    for (extent, stride) in looped.iter().zip(outer).rev() {
        offset += index % extent * stride;
        index /= extent;
    }
    arguments[0] = start.advance(offset).into();
    for (argument, &stride) in arguments.iter_mut().rev().zip(launched.iter().rev()) {
        *argument = stride.into();
    }
    arguments
}
