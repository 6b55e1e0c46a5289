//! The gradient rule of each primitive, written in ordinary ops.
//!
//! An elementwise rule applies its slope with `chain_mul` or `chain_div`, which keep a zero cotangent
//! zero. So an element that the loss does not use gets no gradient from whatever was computed there.
//!
//! Products, powers and `abs` use `absorbing_mul`, in which a zero slope also beats an infinite
//! cotangent, so the gradient of `sqrt(sum(x * x))` at zero is zero. The others must not, as their slopes
//! reach zero by underflow: `log(sigmoid(-200))` has slope 1, and NaN at least shows that it was lost.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::accumulate::accumulate;
use crate::array::DType;
use crate::graph::{ConvShape, Node, Op, Pooling, Tensor};
use crate::ops::Keep;
use crate::primitive::{Binary, ConvPass, Reduction, Unary, Window};

/// Each tap that is padded back into place costs a pass over the whole axis, so more are scattered.
const MAX_PADDED_TAPS: usize = 16;

/// Whether a gradient passes through this node. One that passes may still be zero.
pub(super) fn carries_gradient(node: &Node) -> bool {
    let stops = matches!(node.op, Op::StopGradient | Op::Assign(..));
    !stops && (node.op.is_tuple() || node.ty.dtype.is_float())
}

/// The cotangent of the float input at `position` of `y`, given `y`'s own, `dy`. `None` is zero.
///
/// `start` is where that input begins, if `y` is a concatenation.
pub(super) fn cotangent<'g>(
    y: Tensor<'g>,
    position: usize,
    start: usize,
    dy: Tensor<'g>,
) -> Option<Tensor<'g>> {
    let node = y.node();
    let input = |position: usize| y.graph.tensor(node.inputs[position]);
    let x = input(position);
    let first = position == 0;
    Some(match &node.op {
        Op::Identity | Op::Recompute(_) => dy,
        Op::Unary(op) => return unary(*op, x, y, dy),
        Op::Binary(op) => binary(*op, first, input(0), input(1), y, dy)?,
        Op::Select if position == 1 => input(0).select(dy, 0.0),
        Op::Select => input(0).select(0.0, dy),
        Op::Cast => dy.cast(x.dtype()),

        Op::Reshape => dy.reshape(x.shape()),
        Op::Permute(order) => {
            let mut inverse: Vec<_> = (0..order.len()).collect();
            inverse.sort_by_key(|&axis| order[axis]);
            dy.permuted(inverse)
        }
        Op::Broadcast => dy.sum_to(&x.shape()),
        &Op::Slice { axis, start, step } => unslice(dy, axis, start, step, x.extent(axis)),
        &Op::Concat { axis } => dy.sliced(axis, start, 1, x.extent(axis)),
        &Op::Unfold { axis, window } => fold(dy, axis, window)?,

        Op::Gather => dy.scattered(input(1), x.extent(input(1).rank() - 1)),
        Op::ScatterAdd => dy.gathered(input(1)),
        &Op::Reduce(op, axis) => reduce(op, axis as isize, x, y, dy),
        &Op::Cumsum(axis) => dy.flip(axis as isize).cumsum(axis as isize).flip(axis as isize),

        &Op::MatMul { precise } if first => dy.product(input(1).t(), precise),
        &Op::MatMul { precise } => input(0).t().product(dy, precise),
        Op::Conv(pass, shape) => conv(*pass, shape, first, input(1 - position), dy),
        Op::Pool(Pooling::Max, windows) => {
            let winners = y.graph.pooled(Pooling::ArgMax, windows, &[x]);
            y.graph.pooled(Pooling::Unpool, windows, &[dy, winners])
        }
        Op::Pool(Pooling::Unpool, windows) => {
            let plane = -(windows.len() as isize);
            let winners = input(1).flatten(plane).cast(DType::I64);
            winners.lt(0.0).select(0.0, dy.flatten(plane).gathered(winners)).reshape(x.shape())
        }

        // The walk reads a tuple's cotangents from its outputs, and applies its rule itself.
        Op::Output(_)
        | Op::Fused(_)
        | Op::CustomGradient(_)
        | Op::Host(_)
        | Op::Kernel(_)
        | Op::AllReduce => {
            return None;
        }
        Op::Input(_)
        | Op::Placeholder
        | Op::Constant(_)
        | Op::Fill(_)
        | Op::Iota
        | Op::Read(_)
        | Op::Assign(..)
        | Op::Group
        | Op::Compare(_)
        | Op::Check(_)
        | Op::Pool(Pooling::ArgMax, _)
        | Op::StopGradient => return None,
    })
}

fn unary<'g>(op: Unary, x: Tensor<'g>, y: Tensor<'g>, dy: Tensor<'g>) -> Option<Tensor<'g>> {
    Some(match op {
        Unary::Neg => -dy,
        Unary::Abs => dy.absorbing_mul(x.sign()),
        Unary::Sqrt => (0.5 * dy).chain_div(y),
        Unary::Exp => dy.chain_mul(y),
        Unary::Expm1 => dy.chain_mul(x.exp()),
        Unary::Log => dy.chain_div(x),
        Unary::Log1p => dy.chain_div(1.0 + x),
        Unary::Sin => dy.chain_mul(x.cos()),
        Unary::Cos => -dy.chain_mul(x.sin()),
        Unary::Tanh => dy.chain_mul(1.0 - y * y), // uses `y`, so that `x` can be freed early
        Unary::Sigmoid => dy.chain_mul(y * (1.0 - y)),
        Unary::Erf => dy.chain_mul(FRAC_2_SQRT_PI * (-x.square()).exp()),
        Unary::GeluTanh => x.gelu_tanh_gradient(dy),
        Unary::Sign | Unary::Floor | Unary::Ceil | Unary::Round | Unary::Not => return None,
    })
}

/// The cotangent of `a` if `first`, else of `b`, for `y = op(a, b)`.
fn binary<'g>(
    op: Binary,
    first: bool,
    a: Tensor<'g>,
    b: Tensor<'g>,
    y: Tensor<'g>,
    dy: Tensor<'g>,
) -> Option<Tensor<'g>> {
    let (own, other) = if first { (a, b) } else { (b, a) };
    Some(match (op, first) {
        (Binary::Add, _) | (Binary::Sub | Binary::Rem, true) => dy,
        (Binary::Sub, false) => -dy,
        (Binary::Mul | Binary::ChainMul | Binary::AbsorbingMul, _) => dy.absorbing_mul(other),
        (Binary::Div | Binary::ChainDiv, true) => dy.chain_div(b),
        (Binary::Div | Binary::ChainDiv, false) => -dy.absorbing_mul(y.chain_div(b)),
        (Binary::Rem, false) => -dy.chain_mul(((a - y) / b).round()),
        (Binary::Pow, true) => dy.absorbing_mul(b.chain_mul(a.pow(b - 1.0))),
        (Binary::Pow, false) => {
            // `0^0` is 1, and PyTorch takes it to be flat in the exponent, as `0^b` is beyond it.
            let is_flat = a.eq(0.0) & b.eq(0.0);
            dy.absorbing_mul(y.chain_mul(is_flat.select(1.0, a).log()))
        }
        (Binary::Max, _) => own.lt(other).select(0.0, own.eq(other).select(0.5 * dy, dy)),
        (Binary::Min, _) => own.gt(other).select(0.0, own.eq(other).select(0.5 * dy, dy)),
        (Binary::And | Binary::Or | Binary::Xor | Binary::Hash, _) => return None,
    })
}

fn reduce<'g>(
    op: Reduction,
    axis: isize,
    x: Tensor<'g>,
    y: Tensor<'g>,
    dy: Tensor<'g>,
) -> Tensor<'g> {
    let dy = dy.unsqueeze(axis);
    match op {
        Reduction::Sum => dy.broadcast_to(x.shape()),
        // Not `y / x`, which fails where an element is zero.
        Reduction::Prod => {
            let products_after = products_before(x.flip(axis), axis).flip(axis);
            dy.absorbing_mul(products_before(x, axis) * products_after)
        }
        Reduction::Max | Reduction::Min => {
            let winners = x.eq(y.unsqueeze(axis)) | x.is_nan();
            winners.select(dy / winners.cast(x.dtype()).sum_over(Keep(axis)), 0.0)
        }
    }
}

/// The product of the elements before each one, in logarithmically many steps.
fn products_before(x: Tensor<'_>, axis: isize) -> Tensor<'_> {
    let len = x.dim(axis);
    let mut products = delay(x, axis, 1.min(len));
    for by in (0..usize::BITS).map(|power| 1 << power).take_while(|&by| by < len) {
        products = products * delay(products, axis, by);
    }
    products
}

/// Shifts along an axis, filling with ones.
fn delay(x: Tensor<'_>, axis: isize, by: usize) -> Tensor<'_> {
    x.slice(axis, ..x.dim(axis).saturating_sub(by)).pad(axis, by, 0, 1.0)
}

/// Puts a slice's cotangent back among zeros, in an axis of `extent` positions.
fn unslice(dy: Tensor<'_>, axis: usize, start: usize, step: isize, extent: usize) -> Tensor<'_> {
    let len = dy.extent(axis);
    let stride = step.unsigned_abs();
    let along = axis as isize;
    let span = if len == 0 { 0 } else { (len - 1) * stride + 1 };
    let is_reversed = step < 0 && len > 0;
    let (dy, start) = if is_reversed { (dy.flip(along), start + 1 - span) } else { (dy, start) };
    let spread = dy.unsqueeze(along + 1).pad(along + 1, 0, stride - 1, 0.0);
    let spread =
        if stride == 1 { dy } else { spread.merge_axes(axis, axis + 2).slice(along, ..span) };
    spread.pad(along, start, extent - start - span, 0.0)
}

/// Adds overlapping windows back into the axis that they came from.
fn fold(dy: Tensor<'_>, axis: usize, window: Window) -> Option<Tensor<'_>> {
    let Window { input, taps, stride, dilation, .. } = window;
    if taps > MAX_PADDED_TAPS {
        let positions = dy.graph.arange(input).unfolded(0, window).flatten(0);
        let values = dy.merge_axes(axis, axis + 2);
        let leading: Vec<_> = values.shape().into_iter().take(axis + 1).collect();
        return Some(values.scattered(positions.broadcast_to(leading), input));
    }
    let tap = |k| unslice(dy.at(axis as isize + 1, k), axis, k * dilation, stride as isize, input);
    accumulate((0..taps).map(tap).collect())
}

/// The three passes are the partial derivatives of one trilinear form, so each gives the others.
fn conv<'g>(
    pass: ConvPass,
    shape: &ConvShape,
    first: bool,
    other: Tensor<'g>,
    dy: Tensor<'g>,
) -> Tensor<'g> {
    use ConvPass::{Forward, InputGradient, WeightGradient};
    match (pass, first) {
        (Forward, true) => dy.convolved(other, InputGradient, shape),
        (Forward, false) => other.convolved(dy, WeightGradient, shape),
        (InputGradient, true) => dy.convolved(other, Forward, shape),
        (InputGradient, false) => dy.convolved(other, WeightGradient, shape),
        (WeightGradient, true) => other.convolved(dy, InputGradient, shape),
        (WeightGradient, false) => other.convolved(dy, Forward, shape),
    }
}
