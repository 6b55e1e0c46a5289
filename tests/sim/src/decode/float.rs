//! Floating-point arithmetic.
//!
//! The `.approx` instructions are at least as accurate here as PTX promises, so their last bits can
//! differ from a real device's. All others are exact.

use half::{bf16, f16};

use super::instruction::{Decoder, Shareable, unsupported, with_type};
use crate::error::Result;
use crate::ptx::Type;
use crate::rounding::{Float, Rounding};

impl Decoder<'_, '_, '_> {
    pub fn rounding(&mut self) -> Option<Rounding> {
        self.take_with(rounding_named)
    }

    pub fn float(&mut self, element: Type) -> Result {
        match element {
            Type::F16 | Type::F16x2 => return self.half::<f16>(element),
            Type::Bf16 | Type::Bf16x2 => return self.half::<bf16>(element),
            _ => {}
        }
        let flushes = self.take("ftz");
        // A subnormal exponent gives 1 whether it is flushed or not.
        self.flushes = flushes && self.name != "ex2";
        if self.take("approx") {
            self.approximate(element, flushes)?;
        } else {
            match self.rounding() {
                None | Some(Rounding::Nearest) => self.nearest(element)?,
                Some(rounding) => {
                    with_type!(element, T in [f32, f64] => self.directed::<T>(rounding))?
                }
            }
        }
        if element == Type::F32 {
            let target = self.target(element)?;
            if flushes {
                self.map(target, target, flush);
            }
            if self.take("sat") {
                self.map(target, target, |value: f32| saturate(value.into()) as f32);
            }
        }
        Ok(())
    }

    fn nearest(&mut self, element: Type) -> Result {
        with_type!(element, T in [f32, f64] => match self.name {
            "add" => self.binary(|a: T, b: T| a + b),
            "sub" => self.binary(|a: T, b: T| a - b),
            "mul" => self.binary(|a: T, b: T| a * b),
            "div" => {
                self.take("full");
                self.binary(|a: T, b: T| a / b)
            }
            "fma" | "mad" => self.ternary(T::mul_add),
            "rcp" => self.unary(T::recip),
            "sqrt" => self.unary(T::sqrt),
            "neg" => self.unary(|a: T| -a),
            "abs" => self.unary(T::abs),
            "copysign" => self.binary(|sign: T, magnitude: T| magnitude.copysign(sign)),
            "min" | "max" => {
                let (is_max, keeps_nan) = (self.name == "max", self.take("NaN"));
                self.binary(move |a: T, b: T| extreme(a, b, is_max, keeps_nan))
            }
            _ => Err(unsupported()),
        })
    }

    fn directed<T: Float>(&mut self, rounding: Rounding) -> Result {
        let constant = T::nearest;
        match self.name {
            "add" => self.binary(move |a: T, b| rounding.multiply_add(a, constant(1.0), b)),
            "sub" => self.binary(move |a: T, b| rounding.multiply_add(b, constant(-1.0), a)),
            "mul" => self.binary(move |a: T, b| rounding.multiply(a, b)),
            "div" => self.binary(move |a: T, b| rounding.divide(a, b)),
            // `expf` uses this one, and with the direction known it vectorises.
            "fma" | "mad" if rounding == Rounding::Down => {
                self.ternary(|a: T, b, c| Rounding::Down.multiply_add(a, b, c))
            }
            "fma" | "mad" => self.ternary(move |a: T, b, c| rounding.multiply_add(a, b, c)),
            "rcp" => self.unary(move |a: T| rounding.divide(constant(1.0), a)),
            "sqrt" => self.unary(move |a: T| rounding.square_root(a)),
            _ => Err(unsupported()),
        }
    }

    fn approximate(&mut self, element: Type, flushes: bool) -> Result {
        /// The flushing `f64` forms only see, and only produce, the high half.
        fn coarse(value: f64) -> f64 {
            let kept = if value.is_subnormal() { 1 << 63 } else { u64::MAX << 32 };
            if value.is_nan() { f64::NAN } else { f64::from_bits(value.to_bits() & kept) }
        }
        match (self.name, element) {
            ("rcp", Type::F32) => self.unary(f32::recip),
            ("sqrt", Type::F32) => self.unary(f32::sqrt),
            ("rsqrt", Type::F32) => self.unary(|a: f32| f64::from(a).sqrt().recip() as f32),
            // Dividing by more than 2^126 gives 0.
            ("div", Type::F32) => {
                self.binary(
                    |a: f32, b: f32| if b.recip().is_subnormal() { a * (0.0 * b) } else { a / b },
                )
            }
            ("ex2", Type::F32) => self.unary(exp2),
            ("lg2", Type::F32) => self.unary(f32::log2),
            ("sin", Type::F32) => self.unary(f32::sin),
            ("cos", Type::F32) => self.unary(f32::cos),
            ("tanh", Type::F32) => self.unary(f32::tanh),
            ("rcp", Type::F64) if flushes => self.unary(|a| coarse(coarse(a).recip())),
            ("rsqrt", Type::F64) if flushes => self.unary(|a| coarse(coarse(a).sqrt().recip())),
            ("rsqrt", Type::F64) => self.unary(|a: f64| a.sqrt().recip()),
            _ => Err(unsupported()),
        }
    }

    /// Arithmetic on one 16-bit float, or on a pair in one register.
    fn half<T: Float + PartialOrd>(&mut self, element: Type) -> Result {
        self.take_any(&["rn", "approx"]);
        let (flushes, saturates, rectifies) =
            (self.take("ftz"), self.take("sat"), self.take("relu"));
        let keeps_nan = self.take("NaN");
        let operation: fn(f64, f64, f64) -> f64 = match self.name {
            "add" => |a, b, _| a + b,
            "sub" => |a, b, _| a - b,
            "mul" => |a, b, _| a * b,
            "fma" => |a, b, c| {
                Rounding::Nearest.multiply_add(T::nearest(a), T::nearest(b), T::nearest(c)).widen()
            },
            "neg" => |a, _, _| -a,
            "abs" => |a, _, _| a.abs(),
            "min" if keeps_nan => |a, b, _| extreme(a, b, false, true),
            "max" if keeps_nan => |a, b, _| extreme(a, b, true, true),
            "min" => |a, b, _| extreme(a, b, false, false),
            "max" => |a, b, _| extreme(a, b, true, false),
            "ex2" => |a, _, _| a.exp2(),
            "tanh" => |a, _, _| a.tanh(),
            _ => return Err(unsupported()),
        };
        let exponent_bits = T::nearest(f64::INFINITY).to_raw() as u32;
        let flush = move |bits: u32| {
            if flushes && bits & exponent_bits == 0 { bits & 0x8000 } else { bits }
        };
        let single = move |sources: [u32; 3]| {
            let [a, b, c] = sources.map(|bits| T::from_raw(flush(bits).into()).widen());
            let result = operation(a, b, c);
            let result = if saturates {
                saturate(result)
            } else if rectifies {
                rectify(result)
            } else {
                result
            };
            flush(T::nearest(result).to_raw() as u32)
        };
        self.up_to_ternary(move |sources| {
            let high =
                if element.bits() == 32 { single(sources.map(|pair| pair >> 16)) } else { 0 };
            high << 16 | single(sources)
        })
    }

    fn up_to_ternary(&mut self, f: impl Fn([u32; 3]) -> u32 + Shareable) -> Result {
        match self.name {
            "fma" => self.ternary(move |a, b, c| f([a, b, c])),
            "neg" | "abs" | "ex2" | "tanh" => self.unary(move |a| f([a, 0, 0])),
            _ => self.binary(move |a, b| f([a, b, 0])),
        }
    }
}

pub fn rounding_named(name: &str) -> Option<Rounding> {
    match name {
        "rn" => Some(Rounding::Nearest),
        "rz" => Some(Rounding::Zero),
        "rm" => Some(Rounding::Down),
        "rp" => Some(Rounding::Up),
        _ => None,
    }
}

#[inline(always)]
pub fn flush(value: f32) -> f32 {
    if value.abs() < f32::MIN_POSITIVE { 0f32.copysign(value) } else { value }
}

/// Clamps to `[0, 1]`. NaN becomes 0.
#[inline(always)]
pub fn saturate(value: f64) -> f64 {
    if value > 0.0 { value.min(1.0) } else { 0.0 }
}

pub fn rectify(value: f64) -> f64 {
    if value <= 0.0 { 0.0 } else { value }
}

/// The lesser or the greater, where -0 is less than +0 and a NaN loses unless `keeps_nan`.
#[inline(always)]
fn extreme<T: Float + PartialOrd>(a: T, b: T, is_max: bool, keeps_nan: bool) -> T {
    let is_nan = |value: T| value.partial_cmp(&value).is_none();
    let b_is_negative = b.to_raw() >> (T::TYPE.bits() - 1) != 0;
    let b_is_less = (b < a) | (b == a) & b_is_negative;
    let b_wins = if is_nan(a) | is_nan(b) { is_nan(b) == keeps_nan } else { b_is_less != is_max };
    if b_wins { b } else { a }
}

/// `2^x` without branches, so that it vectorises: softmax spends its time here.
#[inline(always)]
fn exp2(x: f32) -> f32 {
    /// Adding this rounds to a whole number and leaves it in the low bits.
    const SHIFTER: f64 = (3u64 << 51) as f64;
    let x = f64::from(x.clamp(-200.0, 200.0));
    let shifted = x + SHIFTER;
    let rest = (x - (shifted - SHIFTER)) * std::f64::consts::LN_2;
    let factorials = [5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0];
    let taylor =
        factorials.iter().fold(1.0 / 40320.0, |sum, factorial| rest.mul_add(sum, 1.0 / factorial));
    (taylor * f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52)) as f32
}
