//! NVIDIA's maths library, which is PTX like any other, against the host's.

use crate::harness::{Gpu, compile, evaluate, random_bits};

unsafe extern "C" {
    safe fn erf(x: f64) -> f64;
    safe fn erfc(x: f64) -> f64;
    safe fn tgamma(x: f64) -> f64;
    safe fn remainder(x: f64, y: f64) -> f64;
}

/// A call in C, where `#` stands for the `f` of the single-precision name, and the same in Rust.
type Case = (&'static str, fn(f64, f64) -> f64);

const CASES: &[Case] = &[
    ("exp#(a)", |a, _| a.exp()),
    ("exp2#(a)", |a, _| a.exp2()),
    ("expm1#(a)", |a, _| a.exp_m1()),
    ("log#(a)", |a, _| a.ln()),
    ("log2#(a)", |a, _| a.log2()),
    ("log10#(a)", |a, _| a.log10()),
    ("log1p#(a)", |a, _| a.ln_1p()),
    ("sin#(a)", |a, _| a.sin()),
    ("cos#(a)", |a, _| a.cos()),
    ("tan#(a)", |a, _| a.tan()),
    ("asin#(a)", |a, _| a.asin()),
    ("acos#(a)", |a, _| a.acos()),
    ("atan2#(a, b)", f64::atan2),
    ("sinh#(a)", |a, _| a.sinh()),
    ("cosh#(a)", |a, _| a.cosh()),
    ("tanh#(a)", |a, _| a.tanh()),
    ("erf#(a)", |a, _| erf(a)),
    ("erfc#(a)", |a, _| erfc(a)),
    ("tgamma#(a)", |a, _| tgamma(a)),
    ("pow#(a, b)", f64::powf),
    ("fmod#(a, b)", |a, b| a % b),
    ("remainder#(a, b)", |a, b| remainder(a, b)),
    ("hypot#(a, b)", f64::hypot),
    ("cbrt#(a)", |a, _| a.cbrt()),
    ("rsqrt#(a)", |a, _| a.sqrt().recip()),
];

/// Compares to within the library's documented error, which is a few units in the last place.
fn compare(name: &str, suffix: &str, narrow: fn(f64) -> f64, epsilon: f64, tiny: f64) {
    // The large values take the slow path of `sin` and `cos`.
    let special = [0.0, 1.0, -2.0, 1e-20, 123_456.7, -1e22, 3e38, f64::INFINITY, f64::NAN];
    let pairs = special.iter().flat_map(|&a| special.map(|b| [a, b, 0.0]));
    let scaled = |bits: u64| f64::from(bits as i32) * 2f64.powi((bits >> 33) as i32 % 12 - 36);
    let random =
        random_bits(2).zip(random_bits(3)).take(400).map(|(a, b)| [scaled(a), scaled(b), 0.0]);
    let inputs: Vec<_> = pairs.chain(random).map(|triple| triple.map(narrow)).collect();

    let calls: Vec<_> = CASES.iter().map(|(call, _)| call.replace('#', suffix)).collect();
    let calls: Vec<_> = calls.iter().map(String::as_str).collect();
    let rows = evaluate::<f64, f64>(&Gpu::new(), ["double"; 2], "", &calls, &inputs);
    for ((call, function), row) in CASES.iter().zip(rows) {
        for (&[a, b, _], actual) in inputs.iter().zip(row) {
            let expected = narrow(function(a, b));
            let is_close = (actual - expected).abs() <= 10.0 * epsilon * expected.abs() + tiny;
            let is_same = actual == expected || actual.is_nan() && expected.is_nan();
            assert!(
                is_same || is_close && expected.is_finite(),
                "{name} {call} of {a:e}, {b:e}: {actual:e}, not {expected:e}"
            );
        }
    }
}

#[test]
#[ignore = "needs scripts/simulate"]
fn single_precision() {
    compare(
        "float",
        "f",
        |value| (value as f32).into(),
        f32::EPSILON.into(),
        f32::MIN_POSITIVE.into(),
    );
}

#[test]
#[ignore = "needs scripts/simulate"]
fn double_precision() {
    compare("double", "", |value| value, f64::EPSILON, f64::MIN_POSITIVE);
}

#[test]
#[ignore = "needs scripts/simulate"]
fn the_rest_of_the_library_runs_with_and_without_fast_maths() {
    let names = "acosh asinh atan atanh cospi erfcinv erfcx erfinv exp10 j0 j1 y0 y1 lgamma logb \
                 normcdf normcdfinv rcbrt sinpi ilogb llround cyl_bessel_i0 exp log sin tanh sqrt";
    let calls: String =
        names.split(' ').map(|name| format!("*y++ = {name}(a); *y++ = {name}f(a);")).collect();
    let source = format!("KERNEL library(double a, double* y) {{ {calls} }}");
    let gpu = Gpu::new();
    for option in ["--fmad=true", "--use_fast_math"] {
        let y = gpu.allocate::<[f64; 2]>(names.split(' ').count());
        gpu.load(&compile(&source, &[option])).unwrap().run("library", 1, 1, &[&0.6, &y]).unwrap();
        for (name, [double, single]) in names.split(' ').zip(gpu.download(&y)) {
            if name == "acosh" {
                assert!(double.is_nan() && single.is_nan(), "0.6 is outside the domain of acosh");
            } else {
                assert!((double - single).abs() < 1e-6, "{name}: {double} and {single}");
            }
        }
    }
}
