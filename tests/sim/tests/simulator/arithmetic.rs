//! Operations with exact results, compared bit for bit with Rust's.

use half::{bf16, f16};

use crate::harness::{Gpu, evaluate, random_bits};

/// A C expression in `a`, `b` and `c`, and the same thing in Rust.
type Case<T, U> = (&'static str, fn(T, T, T) -> U);

#[track_caller]
fn compare<T: Copy + std::fmt::Debug>(
    input: &str,
    preamble: &str,
    inputs: &[[T; 3]],
    cases: &[Case<T, u64>],
) {
    let expressions: Vec<_> = cases.iter().map(|case| case.0).collect();
    let rows = evaluate::<T, u64>(
        &Gpu::new(),
        [input, "unsigned long long"],
        preamble,
        &expressions,
        inputs,
    );
    for ((expression, expected), row) in cases.iter().zip(rows) {
        for (&[a, b, c], actual) in inputs.iter().zip(row) {
            assert_eq!(actual, expected(a, b, c), "{expression} of {a:?}, {b:?}, {c:?}");
        }
    }
}

/// All pairs of the special values, then random ones.
fn triples<T: Copy>(special: &[T], random: impl Fn(u64) -> T) -> Vec<[T; 3]> {
    let mut random = random_bits(1).map(random);
    let mut next = || random.next().unwrap();
    let pairs = special.iter().flat_map(|&a| special.iter().map(move |&b| (a, b)));
    let mut triples: Vec<_> = pairs.map(|(a, b)| [a, b, next()]).collect();
    triples.extend((0..500).map(|_| [next(), next(), next()]));
    triples
}

#[test]
#[ignore = "needs scripts/simulate"]
fn integers() {
    let preamble = r#"
        typedef unsigned long long u64; typedef long long i64; typedef unsigned u32;
        #define ASM(text, ...) [&] { u32 d; asm(text : "=r"(d) : __VA_ARGS__); return d; }()
        #define ASM3(name) \
            ASM(name " %0, %1, %2, %3;", "r"((u32)a), "r"((u32)b % 40), "r"((u32)c % 40))
        __device__ u64 chain(u64 a, u64 b, u64 c) {
            asm("{ .reg .u64 t; mad.lo.cc.u64 t, %1, %2, %0; madc.hi.cc.u64 %0, %1, %2, 0;"
                "  sub.cc.u64 t, %1, %2; subc.u64 %0, %0, 0; }" : "+l"(c) : "l"(a), "l"(b));
            return c;
        }"#;
    fn field(a: u64, b: u64, c: u64, signed: bool) -> u64 {
        let (start, length) = (b as u32 % 40, c as u32 % 40);
        let bit = |index: u32| (a >> index.min(31)) as u32 & 1;
        let fill = if signed && length > 0 { bit(start + length - 1) } else { 0 };
        (0..32)
            .map(|i| {
                u64::from(if i < length && start + i < 32 { bit(start + i) } else { fill }) << i
            })
            .sum()
    }
    let special = [0, 1, 2, 0x7fff_ffff, 0x8000_0000, 0xffff_ffff, 1 << 63, u64::MAX];
    compare(
        "u64",
        preamble,
        &triples(&special, |bits| bits >> (bits % 5 * 12)),
        &[
            ("a * b + c - (a ^ ~b)", |a, b, c| {
                a.wrapping_mul(b).wrapping_add(c).wrapping_sub(a ^ !b)
            }),
            ("a / (b | 1) + a % (c | 1)", |a, b, c| (a / (b | 1)).wrapping_add(a % (c | 1))),
            ("(i64)a / (i64)(b & ~1ull | 2)", |a, b, _| (a as i64 / (b & !1 | 2) as i64) as u64),
            ("(int)a % (int)(b & ~1ull | 2)", |a, b, _| (a as i32 % (b & !1 | 2) as i32) as u64),
            ("(i64)a / 7 + (u32)b / 10", |a, b, _| {
                (a as i64 / 7 + i64::from(b as u32 / 10)) as u64
            }),
            ("(i64)(int)a * (int)b", |a, b, _| (i64::from(a as i32) * i64::from(b as i32)) as u64),
            ("(u32)((short)a * (signed char)b)", |a, b, _| {
                (i32::from(a as i16) * i32::from(b as i8)) as u32 as u64
            }),
            ("(i64)a >> b % 64 ^ a << c % 64", |a, b, c| {
                (a as i64 >> (b % 64)) as u64 ^ a << (c % 64)
            }),
            ("(int)a >> b % 32", |a, b, _| (a as i32 >> (b % 32)) as u64),
            ("min((i64)a, (i64)b) ^ max((u32)a, (u32)c)", |a, b, c| {
                (a as i64).min(b as i64) as u64 ^ u64::from((a as u32).max(c as u32))
            }),
            ("(a < b) + 2 * ((int)a >= (int)b) + 4 * (a > c || (short)b <= 0)", |a, b, c| {
                u64::from(a < b)
                    + 2 * u64::from(a as i32 >= b as i32)
                    + 4 * u64::from(a > c || b as i16 <= 0)
            }),
            ("__mul64hi(a, b)", |a, b, _| {
                ((i128::from(a as i64) * i128::from(b as i64)) >> 64) as u64
            }),
            ("__mul24(a, b)", |a, b, _| {
                ((a as i32) << 8 >> 8).wrapping_mul((b as i32) << 8 >> 8) as u64
            }),
            ("__usad(a, b, c)", |a, b, c| {
                (a as u32).abs_diff(b as u32).wrapping_add(c as u32).into()
            }),
            ("__popcll(a) + 100 * __clz(b)", |a, b, _| {
                (a.count_ones() + 100 * (b as u32).leading_zeros()).into()
            }),
            ("__ffsll(a)", |a, _, _| if a == 0 { 0 } else { u64::from(a.trailing_zeros()) + 1 }),
            ("__fns(a, 4, 2)", |a, _, _| {
                (4..32).filter(|bit| a >> bit & 1 != 0).nth(1).unwrap_or(0xffff_ffff)
            }),
            ("__vadd2(a, b)", |a, b, _| {
                (a as u32 & 0xffff_0000).wrapping_add(b as u32 & 0xffff_0000) as u64
                    | a.wrapping_add(b) & 0xffff
            }),
            ("(short)__vmaxs2(a, b)", |a, b, _| (a as i16).max(b as i16) as u64),
            ("__vsadu4(a, b)", |a, b, _| {
                [0, 8, 16, 24]
                    .map(|shift| (a >> shift & 255).abs_diff(b >> shift & 255))
                    .iter()
                    .sum()
            }),
            ("__dp4a((int)a, (int)b, 1)", |a, b, _| {
                let product =
                    |shift: u32| i64::from((a >> shift) as i8) * i64::from((b >> shift) as i8);
                (1 + [0, 8, 16, 24].map(product).iter().sum::<i64>()) as u64
            }),
            ("__dp2a_hi((u32)a, (u32)b, 0u)", |a, b, _| {
                (a & 0xffff) * (b >> 16 & 255) + (a >> 16 & 0xffff) * (b >> 24 & 255)
            }),
            ("__brevll(a)", |a, _, _| a.reverse_bits()),
            ("__byte_perm(a, b, 0x4703)", |a, b, _| {
                a >> 24 & 0xff | (a & 0xff) << 8 | (b >> 24 & 0xff) << 16 | (b & 0xff) << 24
            }),
            ("__funnelshift_l(a, a, b)", |a, b, _| (a as u32).rotate_left(b as u32).into()),
            ("chain(a, b, c)", |a, b, c| {
                (((u128::from(a) * u128::from(b) + u128::from(c)) >> 64) as u64)
                    .wrapping_sub((a < b).into())
            }),
            (r#"ASM3("bfe.u32")"#, |a, b, c| field(a, b, c, false)),
            (r#"ASM3("bfe.s32")"#, |a, b, c| field(a, b, c, true)),
            (
                r#"ASM("lop3.b32 %0, %1, %2, %3, 0xca;", "r"((u32)a), "r"((u32)b), "r"((u32)c))"#,
                |a, b, c| (a & b | !a & c) & 0xffff_ffff,
            ),
            (r#"ASM("cvt.sat.u8.s64 %0, %1;", "l"(a))"#, |a, _, _| (a as i64).clamp(0, 255) as u64),
            ("__float_as_uint(a)", |a, _, _| (a as f32).to_bits().into()),
            ("__double_as_longlong((i64)a)", |a, _, _| (a as i64 as f64).to_bits()),
            ("(u64)__ull2float_rz(a)", |a, _, _| {
                a & u64::MAX << 40u32.saturating_sub(a.leading_zeros())
            }),
            ("(u64)__ull2double_rd(a)", |a, _, _| {
                a & u64::MAX << 11u32.saturating_sub(a.leading_zeros())
            }),
        ],
    );
}

/// The bits of a float, with all NaNs alike.
fn bits(value: impl Into<f64>) -> u64 {
    let value = value.into();
    if value.is_nan() { 1 } else { value.to_bits() }
}

const BITS: &str =
    "__device__ unsigned long long bits(double x) { return x != x ? 1 : __double_as_longlong(x); }";

fn floats() -> Vec<[f32; 3]> {
    let special =
        [0.0, -0.0, 1.0, -2.5, 0.5, 1e-40, 65520.0, 3e9, f32::MAX, f32::NEG_INFINITY, f32::NAN];
    triples(&special, |bits| (bits as i32) as f32 * 2f32.powi((bits >> 32) as i32 % 20 - 25))
}

#[test]
#[ignore = "needs scripts/simulate"]
fn single_precision() {
    compare(
        "float",
        BITS,
        &floats(),
        &[
            ("bits(fmaf(a, b, c))", |a, b, c| bits(a.mul_add(b, c))),
            ("bits(a / b)", |a, b, _| bits(a / b)),
            ("bits(sqrtf(a) - fabsf(b))", |a, b, _| bits(a.sqrt() - b.abs())),
            ("bits(fmodf(a, b))", |a, b, _| bits(a % b)),
            ("bits(copysignf(a, b))", |a, b, _| bits(a.copysign(b))),
            ("bits(fmaxf(a, b))", |a, b, _| {
                bits(if a == b && b.is_sign_negative() {
                    a
                } else if a == b {
                    b
                } else {
                    a.max(b)
                })
            }),
            ("bits(fminf(a, c))", |a, _, c| bits(a.min(c))),
            ("bits(floorf(a)) ^ bits(rintf(b)) >> 1", |a, b, _| {
                bits(a.floor()) ^ bits(b.round_ties_even()) >> 1
            }),
            ("bits(roundf(a)) ^ bits(ceil((double)b)) >> 1", |a, b, _| {
                bits(a.round()) ^ bits(b.ceil()) >> 1
            }),
            ("bits(__saturatef(a))", |a, _, _| bits(if a > 0.0 { a.min(1.0) } else { 0.0 })),
            ("__float2int_rz(a)", |a, _, _| a as i32 as u64),
            ("__float2uint_ru(a)", |a, _, _| (a.ceil() as u32).into()),
            (
                "__float2ll_rd(a)",
                |a, _, _| if a.is_nan() { 1 << 63 } else { a.floor() as i64 as u64 },
            ),
            ("(a < b) + 2 * !(a <= b) + 4 * (a != b) + 8 * (a >= c) + 16 * isinf(a)", |a, b, c| {
                let holds = [
                    a < b,
                    a.partial_cmp(&b).is_none_or(|order| order.is_gt()),
                    a != b,
                    a >= c,
                    a.is_infinite(),
                ];
                holds.iter().rev().fold(0, |sum, &bit| 2 * sum + u64::from(bit))
            }),
        ],
    );
}

#[test]
#[ignore = "needs scripts/simulate"]
fn half_precision() {
    let preamble = BITS.to_owned()
        + r#"
        typedef unsigned short u16;
        #define CVT(name, to, to_kind, from_kind, x) \
            [&] { to d; asm(name " %0, %1;" : to_kind(d) : from_kind(x)); return d; }()
        __device__ u16 h(float x) { return CVT("cvt.rn.f16.f32", u16, "=h", "f", x); }
        __device__ u16 bf(float x) { return CVT("cvt.rn.bf16.f32", u16, "=h", "f", x); }
        __device__ float from_h(u16 x) { return CVT("cvt.f32.f16", float, "=f", "h", x); }
        __device__ float from_bf(u16 x) { return CVT("cvt.f32.bf16", float, "=f", "h", x); }
        #define OP(name, x, y) \
            [&] { u16 d; asm(name " %0, %1, %2;" : "=h"(d) : "h"(x), "h"(y)); return d; }()
        __device__ unsigned less_and_greater(u16 x, u16 y) {
            unsigned d;
            asm("set.lt.f16x2.f16x2 %0, %1, %2;" : "=r"(d) : "r"(x << 16 | y), "r"(y << 16 | x));
            return d;
        }
        __device__ unsigned squares(float high, float low) {
            unsigned d;
            asm("{ .reg .b32 t; cvt.rn.f16x2.f32 t, %1, %2; mul.f16x2 %0, t, t; }"
                : "=r"(d) : "f"(high), "f"(low));
            return d;
        }"#;
    fn h(value: f32) -> f16 {
        f16::from_f32(value)
    }
    fn bf(value: f32) -> bf16 {
        bf16::from_f32(value)
    }
    compare(
        "float",
        &preamble,
        &floats(),
        &[
            ("bits(from_h(h(a)))", |a, _, _| bits(h(a))),
            ("bits(from_bf(bf(a)))", |a, _, _| bits(bf(a))),
            (r#"CVT("cvt.rz.bf16.f32", u16, "=h", "f", c)"#, |_, _, c| (c.to_bits() >> 16).into()),
            (r#"bits(from_h(CVT("cvt.rn.f16.f64", u16, "=h", "d", (double)a)))"#, |a, _, _| {
                bits(h(a))
            }),
            (r#"CVT("cvt.rzi.s32.f16", int, "=r", "h", h(a))"#, |a, _, _| {
                h(a).to_f32() as i32 as u64
            }),
            (r#"bits(from_h(OP("add.f16", h(a), h(b))))"#, |a, b, _| bits(h(a) + h(b))),
            (r#"bits(from_bf(OP("mul.bf16", bf(a), bf(c))))"#, |a, _, c| bits(bf(a) * bf(c))),
            (r#"bits(from_bf(OP("max.bf16", bf(a), bf(c))))"#, |a, _, c| {
                bits(bf(a).to_f32().max(bf(c).to_f32()))
            }),
            ("bits(from_h(squares(a, b) >> 16))", |a, _, _| bits(h(a) * h(a))),
            ("less_and_greater(h(a), h(b))", |a, b, _| {
                0x3c00 * (u64::from(h(a) < h(b)) << 16 | u64::from(h(a) > h(b)))
            }),
            ("bits(from_h(squares(a, b)))", |_, b, _| bits(h(b) * h(b))),
        ],
    );
}

#[test]
#[ignore = "needs scripts/simulate"]
fn directed_rounding_brackets_the_exact_result() {
    /// The nearest result, and a value with the sign of the exact one's excess over it.
    type Exact = fn(f64, f64) -> (f64, f64);
    let sum: Exact =
        |a, b| (a + b, if a.abs() > b.abs() { b - (a + b - a) } else { a - (a + b - b) });
    let product: Exact = |a, b| (a * b, a.mul_add(b, -(a * b)));
    let quotient: Exact = |a, b| (a / b, (a / b).mul_add(-b, a) * b);
    let root: Exact = |a, _| (a.abs().sqrt(), a.abs().sqrt().mul_add(-a.abs().sqrt(), a.abs()));
    let gpu = Gpu::new();
    for (is_single, name, letter) in [(true, "float", 'f'), (false, "double", 'd')] {
        let narrow = |value: f64| if is_single { f64::from(value as f32) } else { value };
        let inputs = triples(&[1.0, 4.0, 0.75], |bits| {
            narrow(bits as i64 as f64 * 2f64.powi(bits as i32 % 30 - 60))
        });
        for (call, exact) in [
            ("add#(a, b)", sum),
            ("mul#(a, b)", product),
            ("div#(a, b)", quotient),
            ("sqrt#(fabs(a))", root),
        ] {
            let calls =
                ["_rd", "_ru", "_rz"].map(|mode| format!("__{letter}{}", call.replace('#', mode)));
            let rows = evaluate::<f64, f64>(
                &gpu,
                ["double"; 2],
                "",
                &calls.each_ref().map(String::as_str),
                &inputs,
            );
            for (index, &[a, b, _]) in inputs.iter().enumerate() {
                let (wide, excess) = exact(a, b);
                let nearest = narrow(wide);
                let excess = if wide == nearest { excess } else { wide - nearest };
                let [below, above] = if is_single {
                    [(nearest as f32).next_down(), (nearest as f32).next_up()].map(f64::from)
                } else {
                    [nearest.next_down(), nearest.next_up()]
                };
                let down = if excess < 0.0 { below } else { nearest };
                let up = if excess > 0.0 { above } else { nearest };
                let expected = [down, up, if nearest > 0.0 { down } else { up }];
                assert_eq!(
                    [0, 1, 2].map(|row| rows[row][index]),
                    expected,
                    "{name} {call} of {a}, {b}"
                );
            }
        }
    }
}
