//! Row programs on both sides of each schedule's thresholds.

use super::builder::{COLUMNS, Case, POINTS, Program, ROWS, noise, strided};
use crate::array::DType::{self, BF16, Bool, F16, F32, F64, I32, I64, U8};
use crate::array::Scalar;
use crate::plan::{Home, Instruction, Region, Step, ValueId};
use crate::primitive::Binary::{self, Add, Div, Mul, Sub};
use crate::primitive::Reduction::{Max, Min, Prod, Sum};
use crate::primitive::{Compare, Unary};

fn case(name: &str, domain: [&[usize]; 3], build: impl FnOnce(&mut Program)) -> Case {
    let mut case = Case::new(format!("{name} {domain:?}"));
    case.program(domain, build);
    case
}

fn flat(name: &str, columns: &[usize], build: impl FnOnce(&mut Program)) -> Case {
    case(name, [&[], &[], columns], build).using("elementwise")
}

/// Every function and cast, on every pair of awkward values.
pub fn functions() -> Vec<Case> {
    const FLOATS: [f64; 13] = [
        0.0,
        -0.0,
        0.5,
        -1.0,
        1.5,
        -2.5,
        3.0,
        300.7,
        -1e20,
        1e-40,
        f64::INFINITY,
        f64::NEG_INFINITY,
        f64::NAN,
    ];
    const INTEGERS: [i64; 9] = [0, 1, -1, 7, -7, 300, 1 << 40, i64::MAX, i64::MIN];
    let build = |dtype: DType| {
        let values: Vec<Scalar> = match dtype.is_float() {
            true => FLOATS.map(Scalar::Float).into(),
            false => INTEGERS.map(Scalar::Int).into(),
        };
        let count = values.len();
        flat(&format!("functions of {dtype}"), &[count, count], |p| {
            let values = p.case.input_with(dtype, count, move |i| values[i]);
            let (a, b) = (p.load(values, &[1, 0]), p.load(values, &[0, 1]));
            let mut results = Vec::new();
            results
                .extend(Unary::ALL.iter().filter(|op| op.accepts(dtype)).map(|&op| p.unary(op, b)));
            results.extend(
                Binary::ALL.iter().filter(|op| op.accepts(dtype)).map(|&op| p.binary(op, a, b)),
            );
            results.extend([Compare::Eq, Compare::Ne, Compare::Le].map(|op| p.compare(op, a, b)));
            let less = p.compare(Compare::Lt, a, b);
            results.push(p.push(dtype, Instruction::Select(less, a, b)));
            results.into_iter().for_each(|result| p.output(p.dtype(result), result));
            for to in [F32, F64, BF16, F16, I64, I32, U8, Bool] {
                let cast = p.cast(to, b);
                p.output(to, cast);
            }
        })
    };
    [F32, F64, I64, Bool].map(build).into()
}

pub fn elementwise() -> Vec<Case> {
    let biased = |from: DType, to: DType, columns: &[usize]| {
        flat(&format!("{from} plus a bias as {to}"), columns, |p| {
            let mut strides = vec![0; columns.len()];
            if let Some(stride) = strides.last_mut() {
                *stride = 1;
            }
            let bias = p.case.input(from, columns.last().copied().unwrap_or(1));
            let (x, bias) = (p.input(from, POINTS), p.load(bias, &strides));
            let sum = p.binary(Add, x, bias);
            p.output(to, sum);
        })
    };
    let shapes: [&[usize]; 9] = [
        &[],
        &[127],
        &[129],
        &[1030],
        &[7, 6],
        &[5, 3, 8],
        &[9, 33],
        &[(1 << 18) - 4],
        &[(1 << 18) + 1],
    ];
    let mut cases: Vec<Case> = shapes.map(|shape| biased(F32, F32, shape)).into();
    let types = [(BF16, BF16), (F16, F32), (F64, F64), (U8, U8), (I32, Bool)];
    cases.extend(types.map(|(from, to)| biased(from, to, &[301])));

    cases.push(flat("views", &[6, 8], |p| {
        let x = p.case.input(F32, 200);
        let views =
            [(1, [8, 1]), (4, [12, 1]), (199, [-8, -1]), (40, [-8, 1]), (0, [20, 2]), (3, [1, 0])];
        for (offset, strides) in views {
            let view = p.load(Region { offset, ..x }, &strides);
            p.output(F32, view);
        }
    }));
    cases.push(flat("equally misaligned", &[1000], |p| {
        let (x, y) = (p.case.input(F32, 1003), p.case.output(F32, 1003));
        let x = p.load(Region { offset: 3, ..x }, &[1]);
        p.store(Region { offset: 3, ..y }, &[1], x);
        p.case.program([&[], &[], &[3]], |p| {
            let zero = p.constant(F32, 0.0);
            p.store(y, &[1], zero);
        });
    }));
    cases.extend([12, 7].map(|width| {
        flat("embedding", &[9, width], |p| {
            let (table, ids) = (p.case.input(BF16, 5 * width), p.case.indices(9, |i| i as i64 - 2));
            let (index, stride) = (p.load(ids, &[1, 0]), width as isize);
            let table = strided(table, &[0, 1]);
            let row = p.push(F32, Instruction::Gather { table, index, stride, extent: 5 });
            p.output(F32, row);
        })
    }));
    cases
}

pub fn transposes() -> Vec<Case> {
    let transpose = |dtype, [planes, height, width]: [usize; 3], kernels| {
        let case = flat(&format!("transposed {dtype}"), &[planes, height, width], |p| {
            let (len, turned) =
                (planes * height * width, [(height * width) as isize, 1, height as isize]);
            let (x, y) = (p.case.input(dtype, len), p.case.output(dtype, len));
            let (x, other) = (p.load(x, &turned), p.input(dtype, POINTS));
            let sum = p.binary(Add, x, other);
            p.output(dtype, sum);
            p.store(y, &turned, sum);
        });
        case.using(kernels)
    };
    // Lines that start anywhere in a sector: whole ones with no gaps, and stretches of long ones.
    let copy = |dtype: DType, shape @ [planes, lines, length]: [usize; 3]| {
        let case =
            flat(&format!("odd transpose of {dtype}{shape:?}"), &[planes, length, lines], |p| {
                let x = p.case.input(dtype, planes * lines * length + 1);
                let strides = [(lines * length) as isize, 1, length as isize];
                let x = p.load(Region { offset: 1, ..x }, &strides);
                p.output(dtype, x);
            });
        case.using("transposed")
    };
    let many = flat("many transposes", &[200, 2], |p| {
        for _ in 0..6 {
            let x = p.case.input(F64, 400);
            let x = p.load(x, &[1, 200]);
            p.output(F64, x);
        }
    });
    vec![
        transpose(F32, [2, 15, 17], "elementwise"),
        transpose(F32, [2, 16, 16], "transposed"),
        transpose(F32, [3, 65, 33], "transposed"),
        transpose(BF16, [2, 3, 700], "transposed"),
        transpose(U8, [2, 700, 3], "transposed"),
        many.using("transposed"),
        copy(F32, [2, 129, 33]),
        copy(F32, [1, 300, 10]),
        copy(F64, [1, 3, 701]),
        copy(BF16, [2, 35, 259]),
        copy(F16, [3, 33, 99]),
    ]
}

/// The losses, and the gradient written over the logits.
pub fn cross_entropy(dtype: DType, rows: usize, columns: usize) -> Case {
    let mut case = Case::new(format!("cross-entropy of {dtype}[{rows}, {columns}]"));
    let (buffer, strides) = (case.output(dtype, rows * columns), [columns as isize, 1]);
    case.program([&[], &[], &[rows * columns]], |p| {
        // Masked at the start of each row, and elsewhere too large to exponentiate unshifted.
        let logits =
            p.case.input_with(dtype, rows * columns, move |i| match i % columns < columns / 3 {
                true => Scalar::Float(f64::NEG_INFINITY),
                false => Scalar::Float((noise(i) % 1000) as f64 / 100.0 + 200.0),
            });
        let logits = p.load(logits, &[1]);
        p.store(buffer, &[1], logits);
    });
    case.program([&[], &[rows], &[columns]], |p| {
        let labels = p.case.indices(rows, move |i| (columns - 1 - i % 2) as i64);
        let (x, label) = (p.load(buffer, &strides), p.load(labels, &[1, 0]));
        let label = p.check(label, columns, 0);
        let peak = p.reduce(Max, x);
        let shifted = p.binary(Sub, x, peak);
        let weight = p.unary(Unary::Exp, shifted);
        let total = p.reduce(Sum, weight);
        let (column, zero) = (p.index(&[0, 1]), p.constant(dtype, 0.0));
        let is_label = p.compare(Compare::Eq, column, label);
        let picked = p.push(dtype, Instruction::Select(is_label, x, zero));
        let (picked, log_total) = (p.reduce(Sum, picked), p.unary(Unary::Log, total));
        let margin = p.binary(Sub, peak, picked);
        let loss = p.binary(Add, log_total, margin);
        p.output_rows(loss);
        let (probability, target) = (p.binary(Div, weight, total), p.cast(dtype, is_label));
        let gradient = p.binary(Sub, probability, target);
        p.store(buffer, &strides, gradient);
    });
    case
}

fn normalized(p: &mut Program, x: ValueId) -> ValueId {
    let mean = p.mean(x);
    let centered = p.binary(Sub, x, mean);
    let square = p.binary(Mul, centered, centered);
    let variance = p.mean(square);
    let deviation = p.unary(Unary::Sqrt, variance);
    p.binary(Div, centered, deviation)
}

pub fn layer_norm(dtype: DType, rows: usize, columns: usize) -> Case {
    case(&format!("layer norm of {dtype}"), [&[], &[rows], &[columns]], |p| {
        let (x, gain) = (p.input(dtype, POINTS), p.input(dtype, COLUMNS));
        let normalized = normalized(p, x);
        let y = p.binary(Mul, normalized, gain);
        p.output(dtype, y);
    })
}

pub fn layer_norm_backward(dtype: DType, rows: usize, columns: usize) -> Case {
    norm_gradients(dtype, [&[], &[rows], &[columns]])
}

fn norm_gradients(dtype: DType, domain: [&[usize]; 3]) -> Case {
    case(&format!("layer norm backward of {dtype}"), domain, |p| {
        let [x, dy, gain] = [POINTS, POINTS, COLUMNS].map(|parts| p.input(dtype, parts));
        let (normalized, scaled) = (normalized(p, x), p.binary(Mul, dy, gain));
        let (product, gain_term) =
            (p.binary(Mul, scaled, normalized), p.binary(Mul, dy, normalized));
        let (mean, projection) = (p.mean(scaled), p.mean(product));
        let (centered, along) =
            (p.binary(Sub, scaled, mean), p.binary(Mul, normalized, projection));
        let dx = p.binary(Sub, centered, along);
        p.output(dtype, dx);
        p.output_rows(projection);
        p.output_columns(Sum, gain_term);
        p.output_columns(Sum, dy);
    })
}

/// Each kind of reduction, and how many elements of a recomputed value equal its maximum.
fn reductions(dtype: DType, rows: &[usize], columns: &[usize]) -> Case {
    case(&format!("reductions of {dtype}"), [&[], rows, columns], |p| {
        let [x, y] = [(); 2].map(|()| p.input(dtype, POINTS));
        let (product, sign) = (p.binary(Mul, x, y), p.unary(Unary::Sign, x));
        let (value, size) = (p.binary(Add, product, x), p.unary(Unary::Abs, x));
        let peak = p.reduce(Max, value);
        let is_peak = p.compare(Compare::Eq, value, peak);
        let is_peak = p.cast(I64, is_peak);
        p.output_rows(peak);
        for (kind, operand) in [(Sum, size), (Prod, sign), (Min, x), (Max, is_peak)] {
            let result = p.reduce(kind, operand);
            p.output_rows(result);
        }
    })
}

pub fn short_rows() -> Vec<Case> {
    const REGISTERS: &str = "rows_in_registers";
    let mut cases = Vec::new();
    for (rows, columns) in
        [(70, 2), (37, 10), (5, 127), (5, 129), (5, 512), (3, 516), (2, 8191), (2, 8192)]
    {
        cases.push(cross_entropy(F32, rows, columns).using("elementwise rows_in_registers"));
    }
    cases.push(cross_entropy(BF16, 3, 1001).using("elementwise rows_in_registers"));
    cases.push(layer_norm(F32, 5, 8189).using(REGISTERS));
    cases.push(layer_norm(F16, 5, 768).using(REGISTERS));
    cases.push(layer_norm(F64, 2, 8192).using(REGISTERS));
    cases.push(reductions(F32, &[3, 5], &[6, 4]).using(REGISTERS));
    cases.push(reductions(I64, &[], &[777]).using(REGISTERS));
    cases.push(reductions(F32, &[40], &[]).using(REGISTERS));
    for (rows, columns, kernels) in
        [(50, 16, REGISTERS), (50, 17, REGISTERS), (2048, 17, "rows_streamed")]
    {
        let case = case("over a strided axis", [&[], &[rows], &[columns]], |p| {
            let (x, y) = (p.case.input(F32, rows * columns), p.case.output(F32, rows * columns));
            let x = p.load(x, &[1, rows as isize]);
            let normalized = normalized(p, x);
            p.store(y, &[1, rows as isize], normalized);
        });
        cases.push(case.using(kernels));
    }
    cases
}

/// The mean is a hundred times the spread, so a sum of plain squares would lose most of its digits.
fn offset_variance(columns: usize) -> Case {
    case("variance", [&[], &[2], &[columns]], |p| {
        let (x, offset) = (p.input(F32, POINTS), p.constant(F32, 60.0));
        let x = p.binary(Add, x, offset);
        let mean = p.mean(x);
        let centered = p.binary(Sub, x, mean);
        let square = p.binary(Mul, centered, centered);
        let variance = p.mean(square);
        p.output_rows(variance);
    })
}

/// Scales by the mean absolute deviation, which cannot be found in the same pass as the mean.
fn three_passes(columns: usize) -> Case {
    case("three passes", [&[], &[2], &[columns]], |p| {
        let x = p.input(F32, POINTS);
        let mean = p.mean(x);
        let centered = p.binary(Sub, x, mean);
        let distance = p.unary(Unary::Abs, centered);
        let spread = p.mean(distance);
        let scaled = p.binary(Div, centered, spread);
        p.output(F32, scaled);
    })
}

/// The sum of `dy * softmax(x)` is taken in the same pass as the maximum and the divisor.
pub fn softmax_backward(dtype: DType, rows: usize, columns: usize) -> Case {
    case(&format!("softmax backward of {dtype}"), [&[], &[rows], &[columns]], |p| {
        let [x, dy] = [(); 2].map(|()| p.input(dtype, POINTS));
        let peak = p.reduce(Max, x);
        let shifted = p.binary(Sub, x, peak);
        let weight = p.unary(Unary::Exp, shifted);
        let total = p.reduce(Sum, weight);
        let y = p.binary(Div, weight, total);
        let product = p.binary(Mul, dy, y);
        let projection = p.reduce(Sum, product);
        let centered = p.binary(Sub, dy, projection);
        let dx = p.binary(Mul, y, centered);
        p.output(dtype, dx);
        p.output_rows(projection);
    })
}

/// Divides huge numbers by their maximum so that their squares can be summed.
fn scaled_norm(columns: usize) -> Case {
    case("scaled norm", [&[], &[2], &[columns]], |p| {
        let (x, huge) = (p.input(F32, POINTS), p.constant(F32, 1e30));
        let x = p.binary(Mul, x, huge);
        let peak = p.reduce(Max, x);
        let scaled = p.binary(Div, x, peak);
        let (square, size) = (p.binary(Mul, scaled, scaled), p.unary(Unary::Abs, x));
        let share = p.binary(Div, size, peak);
        for terms in [square, share] {
            let sum = p.reduce(Sum, terms);
            p.output_rows(sum);
        }
    })
}

pub fn long_rows() -> Vec<Case> {
    vec![
        cross_entropy(F32, 2, 8196).using("elementwise rows_streamed"),
        cross_entropy(BF16, 3, 16_383).using("elementwise rows_streamed"),
        cross_entropy(F32, 3, 50_257).using("elementwise rows_split"),
        cross_entropy(F64, 2, 16_384).using("elementwise rows_split"),
        layer_norm(F32, 2, 8193).using("rows_streamed"),
        layer_norm(F64, 2, 20_001).using("rows_split"),
        layer_norm(BF16, 9, 8195).using("rows_streamed"),
        softmax_backward(F32, 3, 9001).using("rows_streamed"),
        softmax_backward(F64, 2, 20_000).using("rows_split"),
        scaled_norm(9000).using("rows_streamed"),
        offset_variance(12_000).using("rows_streamed"),
        offset_variance(70_000).using("rows_split"),
        three_passes(8193).using("rows_in_shared_memory"),
        three_passes(57_344).using("rows_in_shared_memory"),
        three_passes(57_348).using("rows_split"),
        reductions(F32, &[2], &[3, 3001]).using("rows_streamed"),
        reductions(F32, &[], &[100_003]).using("rows_split"),
    ]
}

pub fn columns() -> Vec<Case> {
    let plain = |dtype: DType, domain| {
        let case = case(&format!("columns of {dtype}"), domain, |p| {
            let (x, scale) = (p.input(dtype, POINTS), p.input(dtype, ROWS));
            let scaled = p.binary(Mul, x, scale);
            p.output(dtype, scaled);
            p.output_rows(scale);
            p.output_columns(Sum, scaled);
            p.output_columns(Max, x);
        });
        case.using("columns")
    };
    // Bytes make for wide vectors, whose sums in 64 bits take the most shared memory.
    let statistics = case("every reduction of bytes", [&[], &[300], &[64]], |p| {
        let x = p.input(U8, POINTS);
        let [single, double] = [F32, F64].map(|dtype| p.cast(dtype, x));
        let reductions = [(Sum, x), (Max, x), (Min, x), (Sum, single), (Sum, double)];
        reductions.into_iter().for_each(|(kind, x)| p.output_columns(kind, x));
    });
    vec![
        statistics.using("columns"),
        plain(F32, [&[], &[2], &[1100]]),
        plain(F32, [&[], &[512], &[10]]),
        plain(F32, [&[], &[513], &[36]]),
        plain(F32, [&[], &[20_000], &[3]]),
        plain(BF16, [&[2], &[30, 20], &[3, 8]]),
        plain(F32, [&[], &[2001], &[33]]),
        plain(BF16, [&[2], &[11, 9], &[333]]),
        plain(I64, [&[3, 2], &[5], &[]]),
        layer_norm_backward(F32, 7, 6).using("rows_in_registers"),
        layer_norm_backward(F32, 70, 768).using("rows_in_registers columns"),
        layer_norm_backward(BF16, 3, 4096).using("rows_in_registers"),
        layer_norm_backward(F32, 3, 8192).using("rows_in_registers"),
        layer_norm_backward(F64, 3, 4099).using("rows_in_shared_memory"),
        layer_norm_backward(F32, 2, 20_000).using("rows_split columns"),
        layer_norm_backward(F32, 9, 8193).using("rows_streamed columns"),
        layer_norm_backward(F32, 3, 8191).using("rows_in_registers"),
        layer_norm_backward(BF16, 3, 8190).using("rows_in_registers"),
        layer_norm_backward(BF16, 150, 333).using("rows_in_registers columns"),
        norm_gradients(F32, [&[3], &[300], &[33]]).using("rows_in_registers columns"),
    ]
}

/// Positions past 2^31. A buffer of 2 GiB is really addressed, though only at a few places. Each
/// schedule also runs with 64-bit indices, which an `Index` that reaches that far calls for.
pub fn far_positions() -> Vec<Case> {
    const STEP: isize = (1 << 29) + 8;
    let mut far = Case::new("a view of a huge buffer").using("elementwise rows_in_registers");
    let huge = far.scratch(U8, 4 * STEP as usize + 64);
    far.program([&[], &[], &[5, 64]], |p| {
        let x = p.input(U8, POINTS);
        p.store(huge, &[STEP, 1], x);
    });
    far.program([&[], &[5], &[64]], |p| {
        let (x, index) =
            (p.load(Region { offset: 4 * STEP as usize, ..huge }, &[-STEP, 1]), p.index(&[1, 0]));
        let table = strided(huge, &[0, 1]);
        let gathered = p.push(I64, Instruction::Gather { table, index, stride: STEP, extent: 5 });
        let product = p.binary(Mul, x, gathered);
        let sum = p.reduce(Sum, product);
        p.output(U8, x);
        p.output_rows(sum);
    });

    let widen = |mut case: Case| {
        let Some(Step::Rows(program)) = case.steps.pop() else { unreachable!() };
        let strides = vec![1 << 32; program.extents().len()];
        case.name += ", wide";
        case.program([&[]; 3], |p| {
            p.program = program;
            let index = p.index(&strides);
            p.output(I64, index);
        });
        case
    };
    let narrow = [
        transposes().swap_remove(2),
        cross_entropy(F32, 5, 129).using("elementwise rows_in_registers"),
        cross_entropy(F32, 2, 16_385).using("elementwise rows_split"),
        three_passes(8193).using("rows_in_shared_memory"),
        layer_norm_backward(F32, 70, 768).using("rows_in_registers columns"),
        columns().swap_remove(4),
        columns().swap_remove(6),
        transposes().swap_remove(9),
    ];
    narrow.map(widen).into_iter().chain([far]).collect()
}

/// Rows that a flag keeps or zeroes in place, and programs that only look like that.
pub fn zeroed_rows() -> Vec<Case> {
    let build = |dtype: DType, len: usize, fill: f64, flag_keeps: bool, kernels| {
        let (mut case, rows) = (Case::new(format!("zeroed rows, {dtype}, {len}, {fill}")), 5);
        let (domain, dense): ([&[usize]; 3], _) = ([&[], &[], &[rows, len]], [len as isize, 1]);
        let flags = case.input_with(Bool, rows, |row| Scalar::Int(i64::from(row % 3 == 1)));
        let values = case.scratch(dtype, rows * len);
        let results = case.buffer(dtype, rows * len, Home::Arena(0));
        case.program(domain, |p| {
            let x = p.input(dtype, POINTS);
            // The negative half of the values become NaN, which zeroing must remove.
            let root = if dtype.is_float() { p.unary(Unary::Sqrt, x) } else { x };
            p.store(values, &dense, root);
        });
        case.program(domain, |p| {
            let (flag, x) = (p.load(flags, &[1, 0]), p.load(values, &dense));
            let fill = p.constant(dtype, fill);
            let (a, b) = if flag_keeps { (x, fill) } else { (fill, x) };
            let chosen = p.push(dtype, Instruction::Select(flag, a, b));
            p.store(results, &dense, chosen);
        });
        case.program(domain, |p| {
            let x = p.load(results, &dense);
            p.output(dtype, x);
        });
        case.using(kernels)
    };
    let zeroing = "elementwise zero_rows elementwise";
    vec![
        build(F32, 128, 0.0, true, zeroing),
        build(F32, 20_001, 0.0, false, zeroing),
        build(BF16, 333, 0.0, true, zeroing),
        build(I64, 300, 0.0, false, zeroing),
        build(F32, 127, 0.0, true, "elementwise"),
        build(F32, 128, 2.0, true, "elementwise"),
    ]
}
