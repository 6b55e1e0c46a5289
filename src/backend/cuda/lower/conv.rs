//! Convolution as matrix products over unfolded patches.
//!
//! For one image and group, `output[channels, positions] = weight[channels, patch] patches[patch,
//! positions]`, where a patch is every tap of every input channel. The other two passes solve for
//! the other two factors.

use super::gemm;
use super::patches::{self, PatchCache, Patches};
use super::template::Volumes;
use crate::backend::cuda::lowering::Lowering;
use crate::backend::cuda::rows;
use crate::error::Result;
use crate::plan::{Conv, Epilogue, Gemm, Matrix, Region};
use crate::primitive::ConvPass;

pub(super) fn lower(lowering: &mut Lowering, conv: &Conv, cache: &mut PatchCache) -> Result<()> {
    let kept = cache.patches(lowering, conv)?;
    let room = lowering.limits.unfolded_bytes - cache.bytes;
    if !sums_images(conv) || !sums_are_small(lowering, conv) {
        return lower_in_chunks(lowering, conv, kept, room);
    }
    // A product for each image fills the GPU, however few results one product has.
    let sets = conv.sets * conv.images;
    let len = Shape::of(conv).weight;
    let weight = lowering.scratch(lowering.dtype(conv.input.buffer).widened(), sets * len);
    lower_in_chunks(lowering, &Conv { sets, images: 1, weight, ..*conv }, kept, room)?;
    rows::sum_parts(lowering, weight, conv.weight, [conv.sets, conv.images, len])
}

/// Takes as many images at a time as `room` has bytes for.
fn lower_in_chunks(
    lowering: &mut Lowering,
    conv: &Conv,
    kept: Option<Patches>,
    room: usize,
) -> Result<()> {
    let dtype = lowering.dtype(conv.input.buffer);
    let shape = Shape::of(conv);
    let sums_images = sums_images(conv);
    if patches::is_pointwise(conv) && !sums_images {
        return multiply(lowering, conv, by_image(conv, conv.input, shape.patch));
    }

    let per_image = shape.patches + if sums_images { shape.output } else { 0 };
    let capacity = (room / (per_image * dtype.size())).max(1);
    let sets = (capacity / conv.images).clamp(1, conv.sets);
    let images = capacity.min(conv.images);
    let unfolded = if kept.is_some() { 0 } else { sets * images * shape.patches };
    let scratch = lowering.scratch(dtype, unfolded);
    let gathered = sums_images.then(|| lowering.scratch(dtype, sets * images * shape.output));
    // A sum over several chunks must not be rounded to 16 bits after each.
    let total = (sums_images && images < conv.images && dtype != dtype.widened())
        .then(|| lowering.scratch(dtype.widened(), shape.weight));

    for first_set in (0..conv.sets).step_by(sets) {
        let weight = conv.weight.advance(first_set * shape.weight);
        for first_image in (0..conv.images).step_by(images) {
            let skipped = first_set * conv.images + first_image;
            let chunk = Conv {
                sets: sets.min(conv.sets - first_set),
                images: images.min(conv.images - first_image),
                input: conv.input.advance(skipped * shape.input),
                output: conv.output.advance(skipped * shape.output),
                weight: total.unwrap_or(weight),
                ..*conv
            };
            if conv.pass == ConvPass::InputGradient {
                multiply(lowering, &chunk, by_image(&chunk, scratch, shape.patch))?;
                patches::fold(lowering, &chunk, scratch)?;
                continue;
            }
            let patches = match kept {
                Some(patches) => patches.skip_images(conv, skipped),
                None => patches::unfold(lowering, &chunk, scratch)?,
            };
            let patches = side_by_side(&chunk, patches);
            if let Some(gathered) = gathered {
                sum_over_images(lowering, &chunk, patches, gathered, first_image > 0)?;
            } else {
                multiply(lowering, &chunk, patches)?;
            }
        }
        if let Some(total) = total {
            rows::copy(lowering, total, weight, &[(shape.weight, 1)])?;
        }
    }
    Ok(())
}

fn sums_images(conv: &Conv) -> bool {
    conv.pass == ConvPass::WeightGradient && conv.images > 1
}

/// Whether a weight gradient for each image is less to write than the images are to rearrange.
fn sums_are_small(lowering: &Lowering, conv: &Conv) -> bool {
    let dtype = lowering.dtype(conv.input.buffer);
    let shape = Shape::of(conv);
    let bytes = shape.weight * dtype.widened().size();
    bytes <= (shape.patches + shape.output) * dtype.size()
        && conv.sets * conv.images * bytes <= lowering.limits.unfolded_bytes
}

/// Sizes in elements.
struct Shape {
    volumes: Volumes,
    /// The output channels of a group.
    channels: usize,
    /// The taps of all the input channels of a group.
    patch: usize,
    /// One image's input, output and patches.
    input: usize,
    output: usize,
    patches: usize,
    /// One set's weight.
    weight: usize,
}

impl Shape {
    fn of(conv: &Conv) -> Self {
        let volumes = Volumes::of(&conv.windows);
        let patch = conv.input_channels / conv.groups * volumes.taps;
        Self {
            volumes,
            channels: conv.output_channels / conv.groups,
            patch,
            input: conv.input_channels * volumes.input,
            output: conv.output_channels * volumes.output,
            patches: conv.groups * patch * volumes.output,
            weight: conv.output_channels * patch,
        }
    }
}

/// The matrices of `[sets, images, groups, rows, positions]`.
fn by_image(conv: &Conv, start: Region, rows: usize) -> Matrix {
    let positions = Volumes::of(&conv.windows).output;
    let image = conv.groups * rows * positions;
    let batch_strides = vec![conv.images * image, image, rows * positions];
    Matrix { start, transposed: false, leading: positions, batch_strides }
}

/// The matrices of `[groups, patch, sets, images, positions]`.
fn side_by_side(conv: &Conv, Patches { start, leading }: Patches) -> Matrix {
    let Shape { volumes: Volumes { output: positions, .. }, patch, .. } = Shape::of(conv);
    let batch_strides = vec![conv.images * positions, positions, patch * leading];
    Matrix { start, transposed: false, leading, batch_strides }
}

/// The pass as one product for each set, image and group.
fn multiply(lowering: &mut Lowering, conv: &Conv, patches: Matrix) -> Result<()> {
    let Shape { volumes, channels, .. } = Shape::of(conv);
    let output = by_image(conv, conv.output, channels);
    gemm::multiply(lowering, &product(conv, patches, output, volumes.output), false)
}

fn product(conv: &Conv, patches: Matrix, output: Matrix, positions: usize) -> Gemm {
    let Shape { channels, patch, weight, .. } = Shape::of(conv);
    let batch_strides = vec![weight, 0, channels * patch];
    let weight = Matrix { start: conv.weight, transposed: false, leading: patch, batch_strides };

    let transpose = |matrix| Matrix { transposed: true, ..matrix };
    let ([m, k, n], a, b, c) = match conv.pass {
        ConvPass::Forward => ([channels, patch, positions], weight, patches, output),
        ConvPass::InputGradient => {
            ([patch, channels, positions], transpose(weight), output, patches)
        }
        ConvPass::WeightGradient => {
            ([channels, positions, patch], output, transpose(patches), weight)
        }
    };
    let batch = vec![conv.sets, conv.images, conv.groups];
    Gemm { batch, m, n, k, a, b, c, precise: conv.precise, epilogue: Epilogue::default() }
}

/// The weight gradient of several images. With their outputs laid side by side, as their patches
/// are, they are one wide image, so that a single product sums over them.
fn sum_over_images(
    lowering: &mut Lowering,
    conv: &Conv,
    patches: Matrix,
    gathered: Region,
    accumulate: bool,
) -> Result<()> {
    let shape = Shape::of(conv);
    let positions = shape.volumes.output;
    let axes = [
        (conv.sets, conv.images * shape.output),
        (conv.output_channels, positions),
        (conv.images, shape.output),
        (positions, 1),
    ];
    rows::copy(lowering, conv.output, gathered, &axes)?;
    let leading = conv.images * positions;
    let batch_strides = vec![conv.images * shape.output, 0, shape.channels * leading];
    let output = Matrix { start: gathered, transposed: false, leading, batch_strides };
    let wide = Conv { images: 1, ..*conv };
    gemm::multiply(lowering, &product(&wide, patches, output, leading), accumulate)
}
