//! Pooling over one to three spatial axes, channels first.

use super::{PerAxis, Sliding};
use crate::array::{DType, TensorType};
use crate::error::{Result, ensure};
use crate::graph::{ConvShape, Graph, Op, Pooling, Tensor};
use crate::primitive::{ConvPass, Window};

impl Tensor<'_> {
    /// The largest value in each window of `[batch, channels, spatial..]`.
    ///
    /// At a tie, the first position gets the gradient.
    #[track_caller]
    pub fn max_pool(self, size: impl Into<PerAxis>, sliding: &Sliding) -> Self {
        self.op("max_pool", || {
            let windows = self.pooling_windows(&size.into(), sliding)?;
            let plane: usize = windows.iter().map(|window| window.input).product();
            ensure!(
                i32::try_from(plane).is_ok(),
                Shape,
                "a plane of {self:?} is too large to pool"
            );
            Ok(self.graph.pooled(Pooling::Max, &windows, &[self]))
        })
    }

    /// The mean of each window of `[batch, channels, spatial..]`. Padding counts as zeros.
    #[track_caller]
    pub fn avg_pool(self, size: impl Into<PerAxis>, sliding: &Sliding) -> Self {
        self.op("avg_pool", || {
            let shape = ConvShape {
                sets: 1,
                images: self.extent(0) * self.extent(1),
                groups: 1,
                input_channels: 1,
                output_channels: 1,
                windows: self.pooling_windows(&size.into(), sliding)?,
                precise: true,
            };
            let ones =
                self.graph.ones(self.dtype().widened(), shape.result(ConvPass::WeightGradient));
            self.in_full_precision(|x| {
                let planes = x.reshape(shape.result(ConvPass::InputGradient));
                let sums = planes.convolved(ones, ConvPass::Forward, &shape);
                (sums / ones.numel() as f64).reshape([&x.shape()[..2], &sums.shape()[2..]].concat())
            })
        })
    }

    fn pooling_windows(self, size: &PerAxis, sliding: &Sliding) -> Result<Vec<Window>> {
        self.expect_float()?;
        let spatial = self.rank() >= 3 && !self.shape()[2..].contains(&0);
        ensure!(spatial, Shape, "expected [batch, channels, spatial..], got {self:?}");
        ensure!(sliding.groups == 1, InvalidArgument, "pooling has no groups");
        let taps = size.expand("the window's size", self.rank() - 2, 1)?;
        let windows = sliding.windows(&self.shape()[2..], &taps, &taps)?;
        let modest = windows.iter().all(|window| 2 * window.padding <= window.taps);
        ensure!(modest, InvalidArgument, "padding must be at most half of the window {taps:?}");
        Ok(windows)
    }
}

impl Graph {
    /// [`Op::Pool`].
    pub(crate) fn pooled<'g>(
        &'g self,
        pooling: Pooling,
        windows: &[Window],
        inputs: &[Tensor<'g>],
    ) -> Tensor<'g> {
        let TensorType { dtype, mut shape } = inputs[0].ty();
        for (extent, window) in shape.iter_mut().rev().zip(windows.iter().rev()) {
            *extent = if pooling == Pooling::Unpool { window.input } else { window.output };
        }
        let dtype = if pooling == Pooling::ArgMax { DType::I32 } else { dtype };
        self.push(Op::Pool(pooling, windows.to_vec()), inputs, TensorType::new(dtype, shape))
    }
}
