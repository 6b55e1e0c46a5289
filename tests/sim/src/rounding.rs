//! IEEE 754 rounding in all four directions, for hosts that only round to nearest.
//!
//! Each operation finds the nearest result and the side of it on which the exact one lies, then
//! steps to the neighbour if the direction calls for it.

use std::cmp::Ordering;

use half::{bf16, f16};

use crate::machine::registers::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

pub trait Float: Value {
    fn widen(self) -> f64;
    fn nearest(value: f64) -> Self;
}

impl Float for f64 {
    fn widen(self) -> f64 {
        self
    }
    fn nearest(value: f64) -> Self {
        value
    }
}

impl Float for f32 {
    #[inline(always)]
    fn widen(self) -> f64 {
        self.into()
    }
    #[inline(always)]
    fn nearest(value: f64) -> Self {
        value as f32
    }
}

macro_rules! half_float {
    ($($half:ty),*) => {$(
        impl Float for $half {
            fn widen(self) -> f64 {
                self.to_f32().into()
            }
            fn nearest(value: f64) -> Self {
                // An odd last bit records inexactness, so that rounding twice does no harm.
                let truncated: f32 = Rounding::Zero.narrow(value);
                let inexact = f64::from(truncated) != value;
                Self::from_f32(f32::from_bits(truncated.to_bits() | u32::from(inexact)))
            }
        }
    )*};
}
half_float!(f16, bf16);

impl Rounding {
    /// Rounds an exact value that lies `above` or `below` its `nearest` float, or on it.
    #[inline(always)]
    pub fn adjust<T: Float>(self, nearest: T, above: bool, below: bool) -> T {
        let bits = nearest.to_raw();
        let negative = bits >> (T::TYPE.bits() - 1) != 0;
        let (outside, inside) = if negative { (below, above) } else { (above, below) };
        let outward = self == if negative { Self::Down } else { Self::Up };
        let inward = !outward & (self != Self::Nearest);
        T::from_raw(bits + u64::from(outward & outside) - u64::from(inward & inside))
    }

    #[inline(always)]
    pub fn narrow<T: Float>(self, value: f64) -> T {
        let nearest = T::nearest(value);
        self.adjust(nearest, value > nearest.widen(), value < nearest.widen())
    }

    pub fn integer_to_float<T: Float>(self, value: i128) -> T {
        let nearest = value as f64;
        let error = value - nearest as i128;
        if T::TYPE.bits() == 64 {
            self.adjust(T::nearest(nearest), error > 0, error < 0)
        } else {
            self.narrow(to_odd(nearest, error as f64))
        }
    }

    #[inline(always)]
    pub fn to_whole(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }

    /// `a * b + c`, rounded once.
    #[inline(always)]
    pub fn multiply_add<T: Float>(self, a: T, b: T, c: T) -> T {
        let (a, b, c) = (a.widen(), b.widen(), c.widen());
        // Negating twice gives terms that cancel the sum -0, as rounding down requires.
        let sign = if self == Self::Down { -1.0 } else { 1.0 };
        let sum = sign * (sign * a).mul_add(b, sign * c);
        if T::TYPE.bits() == 64 {
            return self.correct(sum, [a, b, c], || sign_of_sum(&[(a, b), (c, 1.0), (sum, -1.0)]));
        }
        // The product of narrower floats is exact, so Knuth's two-sum finds the whole error.
        let product = a * b;
        let addend = sum - product;
        self.narrow(to_odd(sum, (product - (sum - addend)) + (c - addend)))
    }

    pub fn multiply<T: Float>(self, a: T, b: T) -> T {
        // The zero that changes no sum, in this direction.
        let zero = if self == Self::Down { 0.0 } else { -0.0 };
        self.multiply_add(a, b, T::nearest(zero))
    }

    pub fn divide<T: Float>(self, a: T, b: T) -> T {
        let (a, b) = (a.widen(), b.widen());
        let quotient = a / b;
        if T::TYPE.bits() < 64 || b == 0.0 {
            return self.narrow(quotient);
        }
        self.correct(quotient, [a, b], || sign_of_sum(&[(a, b.signum()), (quotient, -b.abs())]))
    }

    pub fn square_root<T: Float>(self, a: T) -> T {
        let (a, root) = (a.widen(), a.widen().sqrt());
        if T::TYPE.bits() < 64 {
            return self.narrow(root);
        }
        self.correct(root, [a], || sign_of_sum(&[(a, 1.0), (root, -root)]))
    }

    /// Rounds an `f64` operation, given its nearest result and a way to find the error's sign.
    fn correct<T: Float, const N: usize>(
        self,
        nearest: f64,
        operands: [f64; N],
        error: impl FnOnce() -> Ordering,
    ) -> T {
        let error = if nearest.is_nan() || !operands.iter().all(|operand| operand.is_finite()) {
            Ordering::Equal
        } else if nearest.is_infinite() {
            0f64.total_cmp(&nearest)
        } else {
            error()
        };
        self.adjust(T::nearest(nearest), error.is_gt(), error.is_lt())
    }
}

/// `value + error` rounded to the neighbour whose last bit is odd, unless it is exact.
#[inline(always)]
fn to_odd(value: f64, error: f64) -> f64 {
    let inexact = error.abs() > 0.0;
    let inside = inexact & ((error < 0.0) != (value < 0.0));
    f64::from_bits(value.to_bits().wrapping_sub(inside.into()) | u64::from(inexact))
}

/// The exact sign of a sum of products of finite numbers.
fn sign_of_sum(products: &[(f64, f64)]) -> Ordering {
    fn split(value: f64) -> (i128, usize) {
        let exponent = (value.to_bits() >> 52) as usize & 0x7ff;
        let mantissa = value.to_bits() & ((1 << 52) - 1) | u64::from(exponent > 0) << 52;
        (i128::from(mantissa) * value.signum() as i128, exponent.max(1))
    }
    // A fixed-point number in base 2^16, wide enough for any product, with carries left for last.
    let mut digits = [0i128; 256];
    for &(a, b) in products {
        let ((a, a_exponent), (b, b_exponent)) = (split(a), split(b));
        let exponent = a_exponent + b_exponent;
        digits[exponent / 16] += (a * b) << (exponent % 16);
    }
    let (mut carry, mut remainder) = (0, false);
    for digit in digits {
        remainder |= (carry + digit) & 0xffff != 0;
        carry = (carry + digit) >> 16;
    }
    carry.cmp(&0).then(remainder.cmp(&false))
}

/// Rounds to TensorFloat-32's ten mantissa bits, with ties away from zero as `cvt.rna` does.
pub fn to_tf32(value: f32) -> f32 {
    if value.is_finite() { f32::from_bits((value.to_bits() + 0x1000) & !0x1fff) } else { value }
}

#[cfg(test)]
mod tests {
    use super::Rounding::{Down, Nearest, Up, Zero};
    use super::*;

    #[test]
    fn a_tiny_addend_decides_the_direction() {
        assert_eq!(Up.multiply_add(1f32, 1.0, 1e-40), 1f32.next_up());
        assert_eq!(Zero.multiply_add(1f32, 1.0, -1e-40), 1f32.next_down());
        assert_eq!(Down.multiply_add(-1f64, 1.0, -5e-324), (-1f64).next_down());
        assert_eq!(Up.multiply_add(-1f64, 1.0, -5e-324), -1.0);
    }

    #[test]
    fn overflow_and_underflow_follow_the_direction() {
        assert_eq!(Zero.multiply(f32::MAX, 2.0), f32::MAX);
        assert_eq!(Up.multiply(f64::MAX, -2.0), f64::MIN);
        assert_eq!(Up.multiply(1e-300, 1e-300), 5e-324);
        assert_eq!(Down.multiply(1e-300, -1e-300), -5e-324);
        assert_eq!(Zero.divide(1.0, 0.0), f64::INFINITY);
    }

    #[test]
    fn cancellation_gives_negative_zero_only_downwards() {
        assert!(Down.multiply_add(1f32, 1.0, -1.0).is_sign_negative());
        assert!(Up.multiply_add(1f32, 1.0, -1.0).is_sign_positive());
        assert!(Down.multiply(0f64, 1.0).is_sign_positive());
    }

    #[test]
    fn narrowing_rounds_once() {
        let above_tie = 1.0 + 2f64.powi(-11) + 2f64.powi(-40);
        assert_eq!(Nearest.narrow::<f16>(above_tie).to_bits(), 0x3c01);
        let above_tie = (1 << 60) + (1 << 36) + 1;
        assert_eq!(Nearest.integer_to_float::<f32>(above_tie), above_tie as f32);
    }
}
