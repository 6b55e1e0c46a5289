//! Im2col: a convolution's input unfolded into patches, which are kept for its weight gradient
//! where there is room.

use std::collections::HashMap;

use super::depthwise;
use super::template::{Planes, Template, Volumes};
use crate::backend::cuda::lowering::Lowering;
use crate::backend::cuda::source::{File, files};
use crate::error::Result;
use crate::plan::{Conv, Region, Step};
use crate::primitive::{ConvPass, Window};

/// `[channels, taps, images, positions]`: a product can read each image apart, or all as one.
#[derive(Clone, Copy)]
pub(super) struct Patches {
    pub start: Region,
    /// The distance from one tap to the next.
    pub leading: usize,
}

impl Patches {
    /// The elements of all of a convolution's patches.
    fn len(conv: &Conv) -> usize {
        let volumes = Volumes::of(&conv.windows);
        planes(conv) * volumes.taps * volumes.output
    }

    pub fn skip_images(self, conv: &Conv, images: usize) -> Self {
        Self { start: self.start.advance(images * Volumes::of(&conv.windows).output), ..self }
    }
}

/// Everything that patches depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Origin {
    input: Region,
    images: usize,
    channels: usize,
    windows: [Window; Window::MAX_AXES],
}

impl Origin {
    /// `None` for a pass that does not always unfold its input.
    fn of(conv: &Conv) -> Option<Self> {
        let &Conv { pass, sets, images, input_channels: channels, windows, input, .. } = conv;
        if pass == ConvPass::InputGradient || depthwise::suits(conv) || is_pointwise(conv) {
            return None;
        }
        Some(Self { input, images: sets * images, channels, windows })
    }
}

/// Keeps the patches that several steps of a plan read.
pub(super) struct PatchCache {
    readers: HashMap<Origin, usize>,
    unfolded: HashMap<Origin, Patches>,
    pub bytes: usize,
}

impl PatchCache {
    pub fn new(steps: &[Step]) -> Self {
        let mut readers = HashMap::new();
        for step in steps {
            if let Step::Conv(conv) = step
                && let Some(origin) = Origin::of(conv)
            {
                *readers.entry(origin).or_default() += 1;
            }
        }
        Self { readers, unfolded: HashMap::new(), bytes: 0 }
    }

    /// Forgets the patches of whatever this step writes.
    pub fn note_writes(&mut self, step: &Step) {
        if !self.unfolded.is_empty() {
            let (_, writes) = step.buffers();
            self.unfolded.retain(|origin, _| !writes.contains(&origin.input.buffer));
        }
    }

    /// All of a step's patches, if an earlier step has unfolded them or a later one will want them.
    /// Those kept take at most half of the memory for unfolding.
    pub fn patches(&mut self, lowering: &mut Lowering, conv: &Conv) -> Result<Option<Patches>> {
        let Some(origin) = Origin::of(conv) else { return Ok(None) };
        let dtype = lowering.dtype(conv.input.buffer);
        let len = Patches::len(conv);
        let later_readers = self.readers.get_mut(&origin).expect("`new` counted this step");
        *later_readers -= 1;
        let fits = self.bytes + len * dtype.size() <= lowering.limits.unfolded_bytes / 2;
        if *later_readers > 0 && fits && !self.unfolded.contains_key(&origin) {
            self.bytes += len * dtype.size();
            let start = lowering.lasting_scratch(dtype, len);
            self.unfolded.insert(origin, unfold(lowering, conv, start)?);
        }
        Ok(self.unfolded.get(&origin).copied())
    }
}

/// Whether the input is its own patches, image by image.
pub(super) fn is_pointwise(conv: &Conv) -> bool {
    conv.windows.iter().all(|w| (w.taps, w.stride, w.padding, w.output) == (1, 1, 0, w.input))
}

pub(super) fn unfold(lowering: &mut Lowering, conv: &Conv, start: Region) -> Result<Patches> {
    let volumes = Volumes::of(&conv.windows);
    let bytes_read = volumes.input * lowering.dtype(conv.input.buffer).size();
    let leading = conv.sets * conv.images * volumes.output;
    template(lowering, conv, files::UNFOLD)
        .constant("CHANNELS", conv.input_channels)
        .launch_over_planes(
            lowering,
            Planes { count: planes(conv), bytes_read, results: volumes.output },
            &[conv.input.into(), start.into(), leading.into()],
        )?;
    Ok(Patches { start, leading })
}

/// Sums `copies[images, channels, taps, positions]` into the input.
pub(super) fn fold(lowering: &mut Lowering, conv: &Conv, copies: Region) -> Result<()> {
    let volumes = Volumes::of(&conv.windows);
    let bytes_read = volumes.taps * volumes.output * lowering.dtype(conv.input.buffer).size();
    template(lowering, conv, files::FOLD).launch_over_planes(
        lowering,
        Planes { count: planes(conv), bytes_read, results: volumes.input },
        &[copies.into(), conv.input.into()],
    )
}

fn planes(conv: &Conv) -> usize {
    conv.sets * conv.images * conv.input_channels
}

fn template(lowering: &Lowering, conv: &Conv, file: File) -> Template {
    let reach = Volumes::of(&conv.windows).reach_over(planes(conv)).max(Patches::len(conv));
    Template::new(file, lowering.dtype(conv.input.buffer), reach).windows(&conv.windows)
}
