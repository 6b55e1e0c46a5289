//! The steps other than row programs.

use super::builder::{Case, noise};
use super::row_cases;
use crate::array::DType::{self, BF16, F16, F32, F64, I32, I64};
use crate::array::Scalar;
use crate::plan::{
    Conv, Cumsum, Epilogue, Gemm, Matrix, MaxPool, Region, ScatterAdd, Step, Unpool,
};
use crate::primitive::ConvPass::{self, Forward, InputGradient, WeightGradient};
use crate::primitive::{Unary, Window};

/// Both operands are padded, and `a` is shared along the first batch axis.
pub fn product(
    dtype: DType,
    batch: &[usize],
    [m, n, k]: [usize; 3],
    transposed: [bool; 2],
) -> Case {
    let mut case =
        Case::new(format!("{batch:?} products of {dtype}, {m} by {n} by {k}, {transposed:?}"));
    let strides = |size: usize| -> Vec<usize> {
        (1..=batch.len()).map(|axis| size * batch[axis..].iter().product::<usize>()).collect()
    };
    let count: usize = batch.iter().product();
    let mut operand = |[rows, columns]: [usize; 2], transposed| {
        let (lines, leading) = if transposed { (columns, rows + 1) } else { (rows, columns + 1) };
        let start = Region { offset: 1, ..case.input(dtype, count * lines * leading) };
        Matrix { start, transposed, leading, batch_strides: strides(lines * leading) }
    };
    let (mut a, b) = (operand([m, k], transposed[0]), operand([k, n], transposed[1]));
    if let Some(stride) = a.batch_strides.first_mut() {
        *stride = 0;
    }
    let start = case.output(dtype, count * m * n);
    let c = Matrix { start, transposed: false, leading: n, batch_strides: strides(m * n) };
    let epilogue = Epilogue::default();
    case.steps.push(Step::Gemm(Gemm {
        batch: batch.to_vec(),
        m,
        n,
        k,
        a,
        b,
        c,
        precise: false,
        epilogue,
    }));
    case.using("cublas")
}

/// The scores of attention, whose batch axes do not merge: `[examples, length, 2, heads, width]`
/// holds the queries and the keys.
pub fn attention(dtype: DType, [examples, length, heads, width]: [usize; 4]) -> Case {
    let mut case = Case::new(format!("{examples} by {heads} heads of {dtype}[{length}, {width}]"));
    let leading = 2 * heads * width;
    let start = case.input(dtype, examples * length * leading);
    let a =
        Matrix { start, transposed: false, leading, batch_strides: vec![length * leading, width] };
    let b =
        Matrix { start: Region { offset: leading / 2, ..start }, transposed: true, ..a.clone() };
    let start = case.output(dtype, examples * heads * length * length);
    let batch_strides = vec![heads * length * length, length * length];
    let c = Matrix { start, transposed: false, leading: length, batch_strides };
    let (batch, m, n, k) = (vec![examples, heads], length, length, width);
    let epilogue = Epilogue::default();
    case.steps.push(Step::Gemm(Gemm { batch, m, n, k, a, b, c, precise: false, epilogue }));
    case.using("cublas")
}

/// A matrix whose two lines are 2 GiB apart, as a result and then as each operand.
fn far_lines() -> Case {
    const STEP: usize = (1 << 29) + 8;
    let mut case = Case::new("products with lines that are far apart");
    let matrix = |start, transposed, leading| Matrix {
        start,
        transposed,
        leading,
        batch_strides: Vec::new(),
    };
    let huge = case.scratch(F32, STEP + 5);
    let (far, flipped) = (matrix(huge, false, STEP), matrix(huge, true, STEP));
    let input =
        |case: &mut Case, rows, columns| matrix(case.input(F32, rows * columns), false, columns);
    let output =
        |case: &mut Case, rows, columns| matrix(case.output(F32, rows * columns), false, columns);
    let products = [
        ([2, 5, 3], input(&mut case, 2, 3), input(&mut case, 3, 5), far.clone()),
        ([2, 3, 5], far.clone(), input(&mut case, 5, 3), output(&mut case, 2, 3)),
        ([3, 5, 2], input(&mut case, 3, 2), far.clone(), output(&mut case, 3, 5)),
        ([5, 5, 2], flipped.clone(), far.clone(), output(&mut case, 5, 5)),
        ([2, 2, 5], far, flipped, output(&mut case, 2, 2)),
    ];
    for ([m, n, k], a, b, c) in products {
        let (batch, epilogue) = (Vec::new(), Epilogue::default());
        case.steps.push(Step::Gemm(Gemm { batch, m, n, k, a, b, c, precise: false, epilogue }));
    }
    case.using("cublas")
}

/// Batches that share an operand or interleave it: few, many, and aligned for a list of odd length.
pub fn shared_operands() -> Vec<Case> {
    vec![
        product(F32, &[3], [5, 7, 3], [true, false]),
        product(BF16, &[40], [5, 7, 3], [false, true]),
        attention(F16, [1, 4, 3, 8]),
    ]
}

pub fn products() -> Vec<Case> {
    vec![
        far_lines(),
        attention(F16, [3, 4, 3, 8]),
        product(F32, &[], [5, 7, 3], [false, false]),
        product(F64, &[3], [5, 7, 3], [true, false]),
        product(BF16, &[2, 3], [5, 1, 40], [false, true]),
        product(F16, &[17, 16], [1, 7, 3], [true, true]),
        product(F32, &[65_540], [1, 2, 2], [false, false]),
        attention(F32, [3, 6, 2, 4]),
        attention(BF16, [17, 4, 18, 8]),
        attention(BF16, [3, 4, 2, 12]),
        product(F32, &[17, 17], [18, 3, 19], [true, false]).using("small_products"),
        product(BF16, &[17, 18], [2, 17, 3], [false, true]).using("small_products"),
    ]
}

/// Each axis is `[input, taps, stride, dilation, padding]`.
fn windows(axes: &[[usize; 5]]) -> [Window; 3] {
    let mut windows = [Window::UNIT; 3];
    for (window, &[input, taps, stride, dilation, padding]) in
        windows[3 - axes.len()..].iter_mut().zip(axes)
    {
        let output = (input + 2 * padding - (taps - 1) * dilation - 1) / stride + 1;
        *window = Window { input, output, taps, stride, dilation, padding };
    }
    windows
}

fn volume(windows: &[Window], extent: fn(&Window) -> usize) -> usize {
    windows.iter().map(extent).product()
}

/// `counts` is the sets, images, groups, input channels and output channels.
pub fn convolution(dtype: DType, pass: ConvPass, counts: [usize; 5], axes: &[[usize; 5]]) -> Case {
    let mut case = Case::new(format!("{pass:?} of {dtype}, {counts:?}, {axes:?}"));
    let ([sets, images, groups, input_channels, output_channels], windows) =
        (counts, windows(axes));
    let mut tensor = |written_by, len| match pass == written_by {
        true => case.output(dtype, sets * len),
        false => case.input(dtype, sets * len),
    };
    let input = tensor(InputGradient, images * input_channels * volume(&windows, |w| w.input));
    let filter = input_channels / groups * volume(&windows, |w| w.taps);
    let weight = tensor(WeightGradient, output_channels * filter);
    let output = tensor(Forward, images * output_channels * volume(&windows, |w| w.output));
    #[rustfmt::skip]
    case.steps.push(Step::Conv(Conv {
        pass, sets, images, groups, input_channels, output_channels, windows, input, weight, output,
        precise: false,
    }));
    case
}

/// A forward pass and a weight gradient of one input, which may be negated in between.
pub fn training(dtype: DType, counts: [usize; 5], axes: &[[usize; 5]], negates: bool) -> Case {
    let mut case = convolution(dtype, Forward, counts, axes);
    case.name += if negates { ", negated, and its gradient" } else { ", and its gradient" };
    let Some(Step::Conv(forward)) = case.steps.pop() else { unreachable!() };
    let len = |region: Region| case.plan().buffers[region.buffer.0].len;
    let [inputs, weights, outputs] = [forward.input, forward.weight, forward.output].map(len);
    let input = case.scratch(dtype, inputs);
    let negate = |case: &mut Case, from| {
        case.program([&[], &[], &[inputs]], |p| {
            let x = p.load(from, &[1]);
            let negated = p.unary(Unary::Neg, x);
            p.store(input, &[1], negated);
        });
    };
    negate(&mut case, forward.input);
    case.steps.push(Step::Conv(Conv { input, ..forward }));
    if negates {
        negate(&mut case, input);
    }
    let (weight, output) = (case.output(dtype, weights), case.input(dtype, outputs));
    case.steps.push(Step::Conv(Conv { pass: WeightGradient, input, weight, output, ..forward }));
    case
}

pub const AWKWARD: &[[usize; 5]] = &[[9, 3, 2, 2, 2], [8, 2, 1, 3, 1]];
/// The window after the only one would lie past 2^31, which calls for 64-bit indices.
const FAR: &[[usize; 5]] = &[[6, 3, 1 << 31, 1, 1], [5, 2, 1, 1, 0]];

pub fn convolutions() -> Vec<Case> {
    const UNFOLDED: [&str; 3] = ["unfold cublas", "cublas fold", "unfold cublas columns"];
    const SIDE_BY_SIDE: [&str; 3] = [UNFOLDED[0], UNFOLDED[1], "unfold elementwise cublas"];
    const DIRECT: [&str; 3] =
        ["depthwise", "depthwise_input_gradient", "depthwise_weight_gradient"];
    let pointwise = &[[4, 1, 1, 1, 0]; 2];
    let mut cases = Vec::new();
    let mut add = |dtype, counts, axes: &[[usize; 5]], kernels: [&'static str; 3]| {
        let passes = [Forward, InputGradient, WeightGradient].into_iter().zip(kernels);
        cases.extend(
            passes.map(|(pass, names)| convolution(dtype, pass, counts, axes).using(names)),
        );
    };
    add(F32, [2, 3, 2, 4, 6], AWKWARD, UNFOLDED);
    add(F32, [3, 1, 1, 1, 5], AWKWARD, ["unfold cublas", "cublas fold", "unfold cublas"]);
    add(BF16, [1, 2, 1, 2, 3], &[[4, 2, 2, 1, 0], [5, 3, 1, 1, 1], [7, 2, 3, 1, 0]], UNFOLDED);
    add(F32, [1, 2, 1, 2, 3], FAR, UNFOLDED);
    add(F32, [1, 2, 1, 2, 3], &[[32, 3, 1, 1, 1]; 2], UNFOLDED);
    add(F32, [1, 2, 1, 2, 3], &[[33, 3, 1, 1, 1]; 2], UNFOLDED);
    add(F64, [2, 1, 2, 4, 6], pointwise, ["cublas"; 3]);
    add(F32, [1, 3, 1, 4, 6], pointwise, ["cublas", "cublas", "cublas columns"]);
    add(F32, [2, 3, 2, 8, 18], &[[5, 3, 2, 1, 0]], SIDE_BY_SIDE);
    add(F32, [2, 3, 3, 3, 12], AWKWARD, DIRECT);
    add(F64, [1, 2, 1, 1, 1], &[[9, 8, 1, 1, 3]; 2], DIRECT);
    add(F32, [1, 2, 2, 2, 2], FAR, DIRECT);
    let split = [DIRECT[0], DIRECT[1], "depthwise_weight_gradient columns"];
    add(F16, [1, 300, 1, 1, 1], &[[6, 2, 2, 1, 0]; 2], split);
    cases.extend([
        training(F32, [2, 3, 2, 4, 6], AWKWARD, false).using("elementwise unfold cublas columns"),
        training(F32, [2, 3, 2, 8, 18], &[[5, 3, 2, 1, 0]], false)
            .using("elementwise unfold cublas elementwise cublas"),
        training(F32, [3, 1, 1, 1, 5], AWKWARD, true)
            .using("elementwise unfold cublas elementwise unfold cublas"),
    ]);
    cases
}

pub fn pooling() -> Vec<Case> {
    let build = |dtype, axes: &[[usize; 5]]| {
        let mut case = Case::new(format!("pooling of {dtype}, {axes:?}"));
        let (planes, windows) = (19, windows(axes));
        let [inputs, outputs] = [volume(&windows, |w| w.input), volume(&windows, |w| w.output)];
        // Few distinct values, so that windows tie.
        let levels =
            [f64::NEG_INFINITY, f64::NEG_INFINITY, -1.0, 0.0, 1.0, 1.0, 2.0, 2.0, f64::NAN];
        let input =
            case.input_with(dtype, planes * inputs, move |i| Scalar::Float(levels[noise(i) % 9]));
        let [values, unindexed] = [(); 2].map(|()| case.output(dtype, planes * outputs));
        let indices = case.output(I32, planes * outputs);
        let pool = MaxPool { planes, windows, input, values, indices: Some(indices) };
        case.steps.push(Step::MaxPool(pool.clone()));
        case.steps.push(Step::MaxPool(MaxPool { values: unindexed, indices: None, ..pool }));
        let (values, result) =
            (case.input(dtype, planes * outputs), case.output(dtype, planes * inputs));
        case.steps.push(Step::Unpool(Unpool { planes, windows, values, indices, result }));
        case.using("max_pool unpool")
    };
    vec![
        build(F32, &[[9, 2, 2, 1, 0]; 2]),
        build(BF16, AWKWARD),
        build(F64, &[[3, 2, 1, 1, 3], [4, 3, 2, 1, 1], [17, 9, 8, 1, 0]]),
        build(F32, &[[35, 3, 1, 1, 0]; 2]),
        build(F32, FAR),
    ]
}

const SORTED: &str = "sort_tiles scatter_starts scatter_runs scatter_sorted";
const MERGED: &str = "sort_tiles sort_merge scatter_starts scatter_runs scatter_sorted";

/// A third of the indices are one value, and some are out of range.
pub fn scatter(dtype: DType, [outer, count, extent, inner]: [usize; 4]) -> Case {
    let mut case = Case::new(format!("scatter of {dtype}[{outer}, {count}, {inner}] to {extent}"));
    let values = case.input(dtype, outer * count * inner);
    let index = move |i| if i % 3 == 0 { 1 } else { (noise(i) % (extent + 4)) as i64 - 2 };
    let (indices, result) =
        (case.indices(outer * count, index), case.output(dtype, outer * extent * inner));
    case.steps.push(Step::ScatterAdd(ScatterAdd {
        outer,
        count,
        extent,
        inner,
        values,
        indices,
        result,
    }));
    case
}

pub fn scatters() -> Vec<Case> {
    vec![
        scatter(F32, [300, 1, 10, 1]).using("scatter_scan"),
        scatter(BF16, [2, 50, 7, 12]).using("scatter_scan"),
        scatter(F32, [70, 16, 1000, 1]).using("scatter_scan"),
        scatter(F32, [70, 17, 1000, 1]).using(SORTED),
        scatter(F64, [1, 1024, 400, 3]).using(SORTED),
        scatter(F16, [2, 1025, 300, 16]).using(MERGED),
        scatter(F32, [1, 5000, 150, 8]).using(MERGED),
    ]
}

fn cumulative_sum(dtype: DType, [outer, extent, inner]: [usize; 3]) -> Case {
    let mut case = Case::new(format!("cumulative sum of {dtype}[{outer}, {extent}, {inner}]"));
    let len = outer * extent * inner;
    let (input, result) = (case.input(dtype, len), case.output(dtype, len));
    case.steps.push(Step::Cumsum(Cumsum { outer, extent, inner, input, result }));
    case.using("cumsum")
}

pub fn cumulative_sums() -> Vec<Case> {
    let shapes = [[300, 8, 1], [5, 9, 1], [2, 4096, 1], [2, 4097, 1], [2, 128, 5], [2, 129, 5]];
    let mut cases: Vec<Case> = shapes.map(|shape| cumulative_sum(F32, shape)).into();
    cases.extend([cumulative_sum(I64, [1, 17_000, 2]), cumulative_sum(F64, [3, 100, 1])]);
    cases
}

/// Plans that are only lowered and compiled: real models' sizes, and more than 2^31 points.
pub fn too_large_to_run() -> Vec<Case> {
    let same = &[[224, 3, 1, 1, 1]; 2];
    vec![
        row_cases::cross_entropy(F32, 65_536, 50_257).using("elementwise rows_streamed"),
        row_cases::layer_norm_backward(BF16, 1 << 20, 4096).using("rows_in_registers columns"),
        product(F32, &[], [3 << 30, 1, 2], [false, false]),
        convolution(F32, Forward, [1, 1024, 64, 64, 64], same).using("depthwise"),
        scatter(F32, [1, 16_384, 1 << 20, 4096]).using(MERGED),
        cumulative_sum(F32, [2, 3 << 30, 1]),
    ]
}
