//! Convolution as matrix products over unfolded patches.
//!
//! For one image and group, `output[channels, positions] = weight[channels, patch] patches[patch,
//! positions]`, where a patch is every tap of every input channel. The other two passes solve for
//! the other two factors.

use super::template::{Template, Volumes};
use super::{Lowering, advance, gemm};
use crate::backend::cuda::rows;
use crate::backend::cuda::source::{File, files};
use crate::error::Result;
use crate::plan::{Conv, Gemm, Matrix, Region};
use crate::primitive::{ConvPass, Window};

pub(super) fn lower(lowering: &mut Lowering, conv: &Conv) -> Result<()> {
    let dtype = lowering.dtype(conv.input.buffer);
    let shape = Shape::of(conv);
    let sums_images = conv.pass == ConvPass::WeightGradient && conv.images > 1;
    if sums_images && sums_are_small(lowering, conv) {
        // A product for each image fills the GPU, however few results one product has.
        let sets = conv.sets * conv.images;
        let weight = lowering.scratch(dtype.widened(), sets * shape.weight);
        lower(lowering, &Conv { sets, images: 1, weight, ..*conv })?;
        return rows::sum_parts(
            lowering,
            weight,
            conv.weight,
            [conv.sets, conv.images, shape.weight],
        );
    }
    if conv.windows.iter().all(is_pointwise) && !sums_images {
        // The input is its own patches.
        return multiply(lowering, conv, conv.input);
    }

    let per_image = shape.patches + if sums_images { shape.output } else { 0 };
    let capacity = (lowering.limits.unfolded_bytes / (per_image * dtype.size())).max(1);
    let (sets, images) = ((capacity / conv.images).clamp(1, conv.sets), capacity.min(conv.images));
    let patches = lowering.scratch(dtype, sets * images * shape.patches);
    let gathered = sums_images.then(|| lowering.scratch(dtype, sets * images * shape.output));
    // A sum over several chunks must not be rounded to 16 bits after each.
    let total = (sums_images && images < conv.images && dtype != dtype.widened())
        .then(|| lowering.scratch(dtype.widened(), shape.weight));

    for first_set in (0..conv.sets).step_by(sets) {
        let weight = advance(conv.weight, first_set * shape.weight);
        for first_image in (0..conv.images).step_by(images) {
            let skipped = first_set * conv.images + first_image;
            let chunk = Conv {
                sets: sets.min(conv.sets - first_set),
                images: images.min(conv.images - first_image),
                input: advance(conv.input, skipped * shape.input),
                output: advance(conv.output, skipped * shape.output),
                weight: total.unwrap_or(weight),
                ..*conv
            };
            if let Some(gathered) = gathered {
                sum_over_images(lowering, &chunk, patches, gathered, first_image > 0)?;
            } else if conv.pass == ConvPass::InputGradient {
                multiply(lowering, &chunk, patches)?;
                fold(lowering, &chunk, patches)?;
            } else {
                unfold(lowering, &chunk, patches, 1)?;
                multiply(lowering, &chunk, patches)?;
            }
        }
        if let Some(total) = total {
            rows::copy(lowering, total, weight, &[(shape.weight, 1)])?;
        }
    }
    Ok(())
}

/// Whether a weight gradient for each image is less to write than the images are to rearrange.
fn sums_are_small(lowering: &Lowering, conv: &Conv) -> bool {
    let (dtype, shape) = (lowering.dtype(conv.input.buffer), Shape::of(conv));
    let bytes = shape.weight * dtype.widened().size();
    bytes <= (shape.patches + shape.output) * dtype.size()
        && conv.sets * conv.images * bytes <= lowering.limits.unfolded_bytes
}

fn is_pointwise(window: &Window) -> bool {
    (window.taps, window.stride, window.padding, window.output) == (1, 1, 0, window.input)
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

/// The pass as one product for each set, image and group.
fn multiply(lowering: &mut Lowering, conv: &Conv, patches: Region) -> Result<()> {
    let positions = Volumes::of(&conv.windows).output;
    gemm::multiply(lowering, &product(conv, patches, positions), false)
}

/// `patches` and the output are `[sets, images, groups, _, positions]`.
fn product(conv: &Conv, patches: Region, positions: usize) -> Gemm {
    let Shape { channels, patch, weight, .. } = Shape::of(conv);
    let per_image = |start, rows: usize| {
        let image = conv.groups * rows * positions;
        let batch_strides = vec![conv.images * image, image, rows * positions];
        Matrix { start, transposed: false, leading: positions, batch_strides }
    };
    let (patches, output) = (per_image(patches, patch), per_image(conv.output, channels));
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
    Gemm { batch, m, n, k, a, b, c, precise: conv.precise }
}

/// The weight gradient of several images. Laid side by side they are one wide image, so that a
/// single product sums over them.
fn sum_over_images(
    lowering: &mut Lowering,
    conv: &Conv,
    patches: Region,
    gathered: Region,
    accumulate: bool,
) -> Result<()> {
    let shape = Shape::of(conv);
    let positions = shape.volumes.output;
    unfold(lowering, conv, patches, conv.images)?;
    let axes = [
        (conv.sets, conv.images * shape.output),
        (conv.output_channels, positions),
        (conv.images, shape.output),
        (positions, 1),
    ];
    rows::copy(lowering, conv.output, gathered, &axes)?;
    let wide = Conv { images: 1, output: gathered, ..*conv };
    gemm::multiply(lowering, &product(&wide, patches, conv.images * positions), accumulate)
}

/// Writes `[images / abreast, channels, taps, abreast, positions]`.
fn unfold(lowering: &mut Lowering, conv: &Conv, patches: Region, abreast: usize) -> Result<()> {
    let (template, planes, volumes) = patch_kernel(lowering, conv, files::UNFOLD);
    let threads = planes * volumes.output;
    template.launch(
        lowering,
        threads,
        &[conv.input.into(), patches.into(), threads.into(), abreast.into()],
    )
}

fn fold(lowering: &mut Lowering, conv: &Conv, patches: Region) -> Result<()> {
    let (template, planes, volumes) = patch_kernel(lowering, conv, files::FOLD);
    let threads = planes * volumes.input;
    template.launch(lowering, threads, &[patches.into(), conv.input.into(), threads.into()])
}

fn patch_kernel(lowering: &Lowering, conv: &Conv, file: File) -> (Template, usize, Volumes) {
    let volumes = Volumes::of(&conv.windows);
    let planes = conv.sets * conv.images * conv.input_channels;
    let reach = volumes.reach_over(planes).max(planes * volumes.taps * volumes.output);
    let template = Template::new(file, lowering.dtype(conv.input.buffer), reach)
        .windows(&conv.windows)
        .constant("CHANNELS", conv.input_channels);
    (template, planes, volumes)
}
