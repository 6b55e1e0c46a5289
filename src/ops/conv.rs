//! Convolution over one to three spatial axes, channels first.

use super::Sliding;
use crate::array::TensorType;
use crate::error::{Result, ensure};
use crate::graph::{ConvShape, Op, Tensor};
use crate::primitive::ConvPass;

impl Tensor<'_> {
    /// Cross-correlates `[batch, inputs, spatial..]` with `[outputs, inputs / groups, taps..]`.
    #[track_caller]
    pub fn conv(self, weight: Self, sliding: &Sliding) -> Self {
        self.op("conv", || {
            let groups = self.check_kernel(weight, sliding)?;
            let (channels, taken) = (self.extent(1), weight.extent(1).saturating_mul(groups));
            ensure!(channels == taken, Shape, "{weight:?} takes {taken} channels, not {self:?}");
            let shape = ConvShape {
                sets: 1,
                images: self.extent(0),
                groups,
                input_channels: channels,
                output_channels: weight.extent(0),
                windows: sliding.windows(&self.shape()[2..], &weight.shape()[2..], &[1])?,
                precise: false,
            };
            Ok(self.convolved(weight, ConvPass::Forward, &shape))
        })
    }

    /// The transpose of [`conv`](Self::conv). The weight is `[inputs, outputs / groups, taps..]`.
    #[track_caller]
    pub fn conv_transpose(self, weight: Self, sliding: &Sliding) -> Self {
        self.op("conv_transpose", || {
            let groups = self.check_kernel(weight, sliding)?;
            let (channels, taken) = (self.extent(1), weight.extent(0));
            ensure!(channels == taken, Shape, "{weight:?} takes {taken} channels, not {self:?}");
            let shape = ConvShape {
                sets: 1,
                images: self.extent(0),
                groups,
                input_channels: weight.extent(1).saturating_mul(groups),
                output_channels: channels,
                windows: sliding.transposed_windows(&self.shape()[2..], &weight.shape()[2..])?,
                precise: false,
            };
            Ok(self.convolved(weight, ConvPass::InputGradient, &shape))
        })
    }

    /// [`Op::Conv`], with operands in the order that [`ConvPass`] names them.
    pub(crate) fn convolved(self, other: Self, pass: ConvPass, shape: &ConvShape) -> Self {
        let ty = TensorType::new(self.dtype(), shape.result(pass));
        self.graph.push(Op::Conv(pass, shape.clone()), &[self, other], ty)
    }

    /// Returns the number of groups.
    fn check_kernel(self, weight: Self, sliding: &Sliding) -> Result<usize> {
        self.expect_same_dtype(weight)?;
        self.expect_float()?;
        ensure!(
            self.rank() >= 3 && self.rank() == weight.rank(),
            Shape,
            "expected [batch, channels, spatial..] and a weight of the same rank, \
             got {self:?} and {weight:?}"
        );
        let groups = sliding.groups;
        let even = groups > 0 && weight.extent(0).is_multiple_of(groups);
        ensure!(even, Shape, "the first axis of {weight:?} does not split into {groups} groups");
        Ok(groups)
    }
}
