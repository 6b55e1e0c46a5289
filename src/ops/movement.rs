//! Ops that rearrange elements. All but `concat` and `pad` are views, and copy nothing.

use std::ops::{Bound, RangeBounds};

use super::axes::{AxisSet, with_rank};
use crate::array::TensorType;
use crate::error::{Result, ensure, error};
use crate::graph::{Graph, Op, Tensor};
use crate::primitive::Window;

/// Stands for the one extent that [`Tensor::reshape`] works out, as -1 does in NumPy.
pub const INFER: usize = usize::MAX;

impl<'g> Tensor<'g> {
    /// The same elements, in row-major order, in another shape. One extent may be [`INFER`].
    #[track_caller]
    pub fn reshape(self, shape: impl AsRef<[usize]>) -> Self {
        self.op("reshape", || {
            let shape = self.inferred(shape.as_ref())?;
            Ok(if shape == self.shape() { self } else { self.apply(Op::Reshape, shape) })
        })
    }

    fn inferred(self, shape: &[usize]) -> Result<Vec<usize>> {
        let known: Vec<_> = shape.iter().copied().filter(|&extent| extent != INFER).collect();
        let unknowns = shape.len() - known.len();
        let known = TensorType::new(self.dtype(), known).checked()?.len();
        let missing = match unknowns {
            0 if known == self.numel() => 1,
            1 if known > 0 && self.numel().is_multiple_of(known) => self.numel() / known,
            _ => {
                let shape = format!("{shape:?}").replace(&INFER.to_string(), "INFER");
                return Err(error!(Shape, "cannot reshape {self:?} to {shape}"));
            }
        };
        Ok(shape.iter().map(|&extent| if extent == INFER { missing } else { extent }).collect())
    }

    /// Merges `from` and all later axes into one. A scalar becomes a vector.
    #[track_caller]
    pub fn flatten(self, from: isize) -> Self {
        self.op("flatten", || match (self.rank(), from) {
            (0, 0 | -1) => Ok(self.reshape([1])),
            (rank, _) => Ok(self.merge_axes(self.axis(from)?, rank)),
        })
    }

    /// Inserts an axis of extent 1, which is `axis` in the result.
    #[track_caller]
    pub fn unsqueeze(self, axis: isize) -> Self {
        self.op("unsqueeze", || {
            let (mut shape, rank) = (self.shape(), self.rank() as isize + 1);
            ensure!((-rank..rank).contains(&axis), Shape, "cannot insert axis {axis} in {self:?}");
            shape.insert(axis.rem_euclid(rank) as usize, 1);
            Ok(self.reshape(shape))
        })
    }

    /// Removes an axis of extent 1.
    #[track_caller]
    pub fn squeeze(self, axis: isize) -> Self {
        self.op("squeeze", || {
            let mut shape = self.shape();
            let extent = shape.remove(self.axis(axis)?);
            ensure!(extent == 1, Shape, "axis {axis} of {self:?} does not have extent 1");
            Ok(self.reshape(shape))
        })
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of this tensor.
    #[track_caller]
    pub fn permute(self, order: impl AsRef<[isize]>) -> Self {
        self.op("permute", || {
            let order = order.as_ref();
            let complete = AxisSet::new(self, order)?.chosen.iter().all(|&named| named);
            ensure!(complete, Shape, "{order:?} does not name every axis of {self:?}");
            Ok(self.permuted(order.iter().map(|&axis| self.axis(axis)).collect::<Result<_>>()?))
        })
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(self, a: isize, b: isize) -> Self {
        self.op("transpose", || {
            let mut order: Vec<_> = (0..self.rank()).collect();
            order.swap(self.axis(a)?, self.axis(b)?);
            Ok(self.permuted(order))
        })
    }

    /// Swaps the last two axes.
    #[track_caller]
    pub fn t(self) -> Self {
        self.op("t", || Ok(self.transpose(-2, -1)))
    }

    /// Repeats along new leading axes and along axes of extent 1.
    #[track_caller]
    pub fn broadcast_to(self, shape: impl AsRef<[usize]>) -> Self {
        self.op("broadcast_to", || {
            let shape = shape.as_ref();
            let own = with_rank(&self.shape(), shape.len());
            let fits = own.len() == shape.len()
                && own.iter().zip(shape).all(|(&from, &to)| from == to || from == 1);
            ensure!(fits, Shape, "cannot broadcast {self:?} to {shape:?}");
            let aligned = self.reshape(&own);
            Ok(if own == shape { aligned } else { aligned.apply(Op::Broadcast, shape) })
        })
    }

    /// A range of positions along one axis: `x.slice(1, 2..5)`.
    #[track_caller]
    pub fn slice(self, axis: isize, range: impl RangeBounds<usize>) -> Self {
        self.slice_by(axis, range, 1)
    }

    /// Every `step`th position of a range along one axis.
    #[track_caller]
    pub fn slice_by(self, axis: isize, range: impl RangeBounds<usize>, step: usize) -> Self {
        self.op("slice", || {
            let index = self.axis(axis)?;
            let start = match range.start_bound() {
                Bound::Included(&start) => start,
                Bound::Excluded(start) => start.saturating_add(1),
                Bound::Unbounded => 0,
            };
            let end = match range.end_bound() {
                Bound::Included(end) => end.saturating_add(1),
                Bound::Excluded(&end) => end,
                Bound::Unbounded => self.extent(index),
            };
            let inside = start <= end && end <= self.extent(index);
            ensure!(inside, Shape, "{start}..{end} is outside axis {axis} of {self:?}");
            ensure!(step > 0, InvalidArgument, "a slice's step must be at least 1");
            let len = (end - start).div_ceil(step);
            Ok(self.sliced(index, start, if len > 1 { step as isize } else { 1 }, len))
        })
    }

    /// One position along an axis, which is removed.
    #[track_caller]
    pub fn at(self, axis: isize, position: usize) -> Self {
        self.op("at", || Ok(self.slice(axis, position..=position).squeeze(axis)))
    }

    /// Splits an axis into `N` equal parts: `let [q, k, v] = qkv.chunks(-1);`.
    #[track_caller]
    pub fn chunks<const N: usize>(self, axis: isize) -> [Self; N] {
        let split = || {
            let extent = self.extent(self.axis(axis)?);
            let even = N > 0 && extent.is_multiple_of(N);
            ensure!(even, Shape, "axis {axis} of {self:?} does not split into {N} equal parts");
            // Even a part that is the whole is a tensor of its own, with a gradient of its own.
            let (axis, len) = (self.axis(axis)?, extent / N);
            let part = |i| Op::Slice { axis, start: i * len, step: 1 };
            Ok(std::array::from_fn(|i| self.apply(part(i), self.shape_with(axis, len))))
        };
        self.graph.try_op("chunks", split).unwrap_or([self.graph.poison(); N])
    }

    /// Reverses one axis.
    #[track_caller]
    pub fn flip(self, axis: isize) -> Self {
        self.op("flip", || {
            let axis = self.axis(axis)?;
            Ok(self.sliced(axis, self.extent(axis).saturating_sub(1), -1, self.extent(axis)))
        })
    }

    /// Extends one axis with `value` at both ends.
    #[track_caller]
    pub fn pad(self, axis: isize, before: usize, after: usize, value: f64) -> Self {
        self.op("pad", || {
            let index = self.axis(axis)?;
            let border = |len| self.graph.full(self.dtype(), self.shape_with(index, len), value);
            Ok(self.graph.concat([border(before), self, border(after)], axis))
        })
    }

    /// Replaces an axis with two: the windows of `size` that start every `step`, then their elements.
    #[track_caller]
    pub fn windows(self, axis: isize, size: usize, step: usize) -> Self {
        self.op("windows", || {
            let axis = self.axis(axis)?;
            ensure!(size > 0 && step > 0, InvalidArgument, "size and step must be at least 1");
            let input = self.extent(axis);
            ensure!(size <= input, Shape, "no window of {size} fits in axis {axis} of {self:?}");
            let (output, stride) = ((input - size) / step + 1, step.min(input));
            Ok(self.unfolded(axis, Window { input, output, taps: size, stride, ..Window::UNIT }))
        })
    }

    pub(crate) fn merge_axes(self, start: usize, end: usize) -> Self {
        let mut shape = self.shape();
        let end = end.min(shape.len());
        let merged = shape[start.min(end)..end].iter().product();
        shape.splice(start.min(end)..end, [merged]);
        self.reshape(shape)
    }

    pub(crate) fn permuted(self, order: Vec<usize>) -> Self {
        if order.is_sorted() {
            return self;
        }
        let shape: Vec<_> = order.iter().map(|&axis| self.extent(axis)).collect();
        self.apply(Op::Permute(order), shape)
    }

    /// Moves one axis to another position, keeping the order of the rest.
    pub(crate) fn move_axis(self, from: usize, to: usize) -> Self {
        let mut order: Vec<_> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to.min(order.len()), from);
        self.permuted(order)
    }

    pub(crate) fn sliced(self, axis: usize, start: usize, step: isize, len: usize) -> Self {
        if (start, step, len) == (0, 1, self.extent(axis)) {
            return self;
        }
        self.apply(Op::Slice { axis, start, step }, self.shape_with(axis, len))
    }

    /// [`Op::Unfold`], after zero padding as far as the window reaches.
    pub(crate) fn unfolded(self, axis: usize, window: Window) -> Self {
        let reach = (window.output - 1) * window.stride + (window.taps - 1) * window.dilation + 1;
        let after = reach.saturating_sub(window.padding + window.input);
        let padded = self.pad(axis as isize, window.padding, after, 0.0);
        let window = Window { input: padded.extent(axis), padding: 0, ..window };
        let mut shape = self.shape_with(axis, window.output);
        shape.insert((axis + 1).min(shape.len()), window.taps);
        padded.apply(Op::Unfold { axis, window }, shape)
    }
}

impl Graph {
    /// Joins tensors along an axis that they have. All their other extents must agree.
    #[track_caller]
    pub fn concat<'g>(
        &'g self,
        tensors: impl IntoIterator<Item = Tensor<'g>>,
        axis: isize,
    ) -> Tensor<'g> {
        let mut parts: Vec<_> = tensors.into_iter().collect();
        self.op("concat", || {
            let first = *parts.first().ok_or_else(|| error!(Shape, "there is nothing to join"))?;
            let axis = first.axis(axis)?;
            for &part in &parts {
                first.expect_same_dtype(part)?;
                let agree = part.shape_with(axis, 0) == first.shape_with(axis, 0);
                ensure!(agree, Shape, "cannot join {first:?} and {part:?} along axis {axis}");
            }
            // Any other empty part stays, so that what it came from is still connected.
            parts.retain(|part| part.extent(axis) > 0 || !matches!(part.node().op, Op::Fill(_)));
            let shape = first.shape_with(axis, parts.iter().map(|part| part.extent(axis)).sum());
            Ok(match parts[..] {
                [] => first,
                [only] => only,
                _ => self.push(Op::Concat { axis }, &parts, TensorType::new(first.dtype(), shape)),
            })
        })
    }

    /// Joins tensors of one shape along a new axis.
    #[track_caller]
    pub fn stack<'g>(
        &'g self,
        tensors: impl IntoIterator<Item = Tensor<'g>>,
        axis: isize,
    ) -> Tensor<'g> {
        let parts: Vec<_> = tensors.into_iter().collect();
        self.op("stack", || Ok(self.concat(parts.iter().map(|part| part.unsqueeze(axis)), axis)))
    }
}
