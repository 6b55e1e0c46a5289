//! The options of convolution and pooling.

use crate::error::{Result, ensure, error};
use crate::primitive::Window;

/// One number for every spatial axis, or an array with a number for each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PerAxis(Vec<usize>);

impl From<usize> for PerAxis {
    fn from(value: usize) -> Self {
        Self(vec![value])
    }
}

impl<const N: usize> From<[usize; N]> for PerAxis {
    fn from(values: [usize; N]) -> Self {
        Self(values.to_vec())
    }
}

impl From<&[usize]> for PerAxis {
    fn from(values: &[usize]) -> Self {
        Self(values.to_vec())
    }
}

impl PerAxis {
    /// Larger than any real setting, and small enough that no arithmetic on it overflows.
    const MAX: usize = 1 << 24;

    pub(crate) fn expand(&self, name: &str, axes: usize, least: usize) -> Result<Vec<usize>> {
        let (values, most) = (&self.0, Self::MAX);
        let allowed = values.iter().all(|value| (least..=most).contains(value));
        ensure!(allowed, InvalidArgument, "{name} must be from {least} to {most}, got {values:?}");
        match values[..] {
            [value] => Ok(vec![value; axes]),
            _ if values.len() == axes => Ok(values.clone()),
            _ => Err(error!(Shape, "{name} {values:?} does not fit {axes} spatial axes")),
        }
    }
}

/// How a convolution's kernel or a pooling window slides: `Sliding::new().stride(2).padding(1)`.
///
/// The defaults are PyTorch's: no padding, dilation 1, one group, and a stride of 1 for convolution
/// and of the window's size for pooling.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Sliding {
    stride: Option<PerAxis>,
    padding: PerAxis,
    dilation: PerAxis,
    pub(crate) output_padding: PerAxis,
    pub(crate) groups: usize,
}

impl Default for Sliding {
    fn default() -> Self {
        let (padding, output_padding) = (0.into(), 0.into());
        Self { stride: None, padding, dilation: 1.into(), output_padding, groups: 1 }
    }
}

impl Sliding {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { stride: Some(stride.into()), ..self }
    }

    /// Positions added at both ends of the input: zeros, which max pooling ignores.
    pub fn padding(self, padding: impl Into<PerAxis>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// The distance between the taps of one window.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// Convolution only: splits the channels into groups that do not mix.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Transposed convolution only: positions added at the far end of the result.
    pub fn output_padding(self, output_padding: impl Into<PerAxis>) -> Self {
        Self { output_padding: output_padding.into(), ..self }
    }

    /// The windows of `taps` over `input`, one for each spatial axis.
    pub(crate) fn windows(
        &self,
        input: &[usize],
        taps: &[usize],
        default_stride: &[usize],
    ) -> Result<Vec<Window>> {
        let unused = self.output_padding == Self::new().output_padding;
        ensure!(unused, InvalidArgument, "only a transposed convolution has output padding");
        let fit = |(window, &input): (Window, &usize)| {
            let (span, padded) = (span(&window), input + 2 * window.padding);
            ensure!(span <= padded, Shape, "a window of {span} does not fit in {padded} positions");
            Ok(Window { input, output: (padded - span) / window.stride + 1, ..window })
        };
        bounded(self.unplaced(taps, default_stride)?.into_iter().zip(input).map(fit))
    }

    /// The windows of the convolution whose result has the extents `output`.
    pub(crate) fn transposed_windows(
        &self,
        output: &[usize],
        taps: &[usize],
    ) -> Result<Vec<Window>> {
        let extra = self.output_padding.expand("output padding", taps.len(), 0)?;
        let fit = |((window, &output), extra): ((Window, &usize), usize)| {
            let small = extra < window.stride.max(window.dilation);
            ensure!(small, InvalidArgument, "output padding must be below stride or dilation");
            let reach = output.saturating_sub(1).saturating_mul(window.stride);
            let reach = reach.saturating_add(span(&window) + extra);
            let left = output > 0 && reach > 2 * window.padding;
            ensure!(left, Shape, "padding {} leaves nothing of {output} positions", window.padding);
            Ok(Window { input: reach - 2 * window.padding, output, ..window })
        };
        bounded(self.unplaced(taps, &[1])?.into_iter().zip(output).zip(extra).map(fit))
    }

    fn unplaced(&self, taps: &[usize], default_stride: &[usize]) -> Result<Vec<Window>> {
        let axes = taps.len();
        let supported = (1..=Window::MAX_AXES).contains(&axes);
        ensure!(supported, Shape, "expected [batch, channels] and 1 to 3 spatial axes, got {axes}");
        let taps = PerAxis::from(taps).expand("the window's size", axes, 1)?;
        let stride = self.stride.clone().unwrap_or_else(|| default_stride.into());
        let stride = stride.expand("stride", axes, 1)?;
        let padding = self.padding.expand("padding", axes, 0)?;
        let dilation = self.dilation.expand("dilation", axes, 1)?;
        let window = |i: usize| Window {
            taps: taps[i],
            stride: stride[i],
            dilation: dilation[i],
            padding: padding[i],
            ..Window::UNIT
        };
        Ok((0..axes).map(window).collect())
    }
}

/// Refuses padding so large that a back end could not size a padded plane.
fn bounded(windows: impl Iterator<Item = Result<Window>>) -> Result<Vec<Window>> {
    let windows = windows.collect::<Result<Vec<_>>>()?;
    let padded: Vec<_> = windows.iter().map(|it| it.input.saturating_add(2 * it.padding)).collect();
    let size = padded.iter().fold(1usize, |size, &extent| size.saturating_mul(extent));
    ensure!(size < 1 << 40, Shape, "with its padding, a plane of {padded:?} is too large");
    Ok(windows)
}

/// The distance from a window's first tap to its last, inclusive.
fn span(window: &Window) -> usize {
    (window.taps - 1) * window.dilation + 1
}
