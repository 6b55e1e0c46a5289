//! Functions of single elements. Each `apply` is the definition that back ends must match.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};

use crate::array::{DType, Scalar};

/// `Neg`, `Abs` and `Sign` take floats and integers, `Not` takes booleans, and the rest floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Unary {
    Neg,
    Abs,
    Sign,
    Floor,
    Ceil,
    Round,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tanh,
    Sigmoid,
    Erf,
    /// GELU as GPT-2 approximates it. It is a primitive so that a product can apply it.
    GeluTanh,
    Not,
}

impl Unary {
    #[cfg(test)]
    #[rustfmt::skip]
    pub const ALL: [Self; 18] = [
        Self::Neg, Self::Abs, Self::Sign, Self::Floor, Self::Ceil, Self::Round,
        Self::Sqrt, Self::Exp, Self::Expm1, Self::Log, Self::Log1p, Self::Sin,
        Self::Cos, Self::Tanh, Self::Sigmoid, Self::Erf, Self::GeluTanh, Self::Not,
    ];

    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Neg | Self::Abs | Self::Sign => dtype != DType::Bool,
            Self::Not => dtype == DType::Bool,
            Self::Floor
            | Self::Ceil
            | Self::Round
            | Self::Sqrt
            | Self::Exp
            | Self::Expm1
            | Self::Log
            | Self::Log1p
            | Self::Sin
            | Self::Cos
            | Self::Tanh
            | Self::Sigmoid
            | Self::Erf
            | Self::GeluTanh => dtype.is_float(),
        }
    }

    pub fn apply(self, x: Scalar) -> Scalar {
        let float = |function: fn(f64) -> f64| Scalar::Float(function(x.to_f64()));
        match (self, x) {
            (Self::Neg, Scalar::Int(x)) => Scalar::Int(x.wrapping_neg()),
            (Self::Abs, Scalar::Int(x)) => Scalar::Int(x.wrapping_abs()),
            (Self::Sign, Scalar::Int(x)) => Scalar::Int(x.signum()),
            (Self::Not, _) => Scalar::Int(1 - x.to_i64()),
            (Self::Neg, _) => float(|x| -x),
            (Self::Abs, _) => float(f64::abs),
            (Self::Sign, _) => float(|x| if x == 0.0 { 0.0 } else { x.signum() }),
            (Self::Floor, _) => float(f64::floor),
            (Self::Ceil, _) => float(f64::ceil),
            (Self::Round, _) => float(f64::round_ties_even),
            (Self::Sqrt, _) => float(f64::sqrt),
            (Self::Exp, _) => float(f64::exp),
            (Self::Expm1, _) => float(f64::exp_m1),
            (Self::Log, _) => float(f64::ln),
            (Self::Log1p, _) => float(f64::ln_1p),
            (Self::Sin, _) => float(f64::sin),
            (Self::Cos, _) => float(f64::cos),
            (Self::Tanh, _) => float(f64::tanh),
            (Self::Sigmoid, _) => float(|x| 1.0 / (1.0 + (-x).exp())),
            (Self::Erf, _) => float(libm::erf),
            (Self::GeluTanh, _) => float(gelu_tanh),
        }
    }
}

/// `gelu_tanh(x)` is `x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x^2))`. That equals the usual
/// formula, in which `1 + tanh` cancels for negative `x`.
pub(crate) const GELU_LINEAR: f64 = FRAC_2_SQRT_PI * SQRT_2;
pub(crate) const GELU_CUBIC: f64 = 0.044_715 * GELU_LINEAR;

pub(crate) fn gelu_tanh(x: f64) -> f64 {
    x / (1.0 + (-x * (GELU_LINEAR + GELU_CUBIC * x * x)).exp())
}

/// Both operands and the result have one type. Integers wrap, and dividing one by zero gives zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    /// Integer division truncates.
    Div,
    /// The remainder of truncating division, with the sign of the dividend.
    Rem,
    /// Floats only.
    Pow,
    /// A cotangent times a slope, as floats: zero if the cotangent is, whatever the slope.
    ChainMul,
    /// A cotangent over a float: zero if the cotangent is, whatever the divisor.
    ChainDiv,
    /// A product of floats that is zero if either factor is, even if the other is not finite.
    AbsorbingMul,
    /// NaN if either operand is.
    Max,
    /// NaN if either operand is.
    Min,
    /// Bitwise on integers, logical on booleans; likewise `Or` and `Xor`.
    And,
    Or,
    Xor,
    /// Element `b` of the SplitMix64 stream that starts at `a`: the source of random draws. `i64` only.
    Hash,
}

impl Binary {
    #[cfg(test)]
    #[rustfmt::skip]
    pub const ALL: [Self; 15] = [
        Self::Add, Self::Sub, Self::Mul, Self::Div, Self::Rem, Self::Pow,
        Self::ChainMul, Self::ChainDiv, Self::AbsorbingMul, Self::Max, Self::Min, Self::And,
        Self::Or, Self::Xor, Self::Hash,
    ];

    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Pow | Self::ChainMul | Self::ChainDiv | Self::AbsorbingMul => dtype.is_float(),
            Self::And | Self::Or | Self::Xor => !dtype.is_float(),
            Self::Hash => dtype == DType::I64,
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Rem | Self::Max | Self::Min => {
                dtype != DType::Bool
            }
        }
    }

    pub fn is_commutative(self) -> bool {
        matches!(
            self,
            Self::Add | Self::Mul | Self::AbsorbingMul | Self::And | Self::Or | Self::Xor
        )
    }

    pub fn apply(self, a: Scalar, b: Scalar) -> Scalar {
        match (a, b) {
            (Scalar::Int(a), Scalar::Int(b)) => Scalar::Int(self.apply_to_integers(a, b)),
            _ => Scalar::Float(self.apply_to_floats(a.to_f64(), b.to_f64())),
        }
    }

    #[inline(always)]
    pub fn apply_to_integers(self, a: i64, b: i64) -> i64 {
        match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div | Self::Rem if b == 0 => 0,
            Self::Div => a.wrapping_div(b),
            Self::Rem => a.wrapping_rem(b),
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            Self::Hash => split_mix(a as u64, b as u64) as i64,
            Self::Pow | Self::ChainMul | Self::ChainDiv | Self::AbsorbingMul => {
                unreachable!("shape inference refuses {self:?} of integers")
            }
        }
    }

    #[inline(always)]
    pub fn apply_to_floats(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::ChainMul | Self::ChainDiv if a == 0.0 => 0.0,
            Self::AbsorbingMul if a == 0.0 || b == 0.0 => 0.0,
            Self::Mul | Self::ChainMul | Self::AbsorbingMul => a * b,
            Self::Div | Self::ChainDiv => a / b,
            Self::Rem => a % b,
            Self::Pow => a.powf(b),
            Self::Max | Self::Min if a.is_nan() || b.is_nan() => f64::NAN,
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            Self::And | Self::Or | Self::Xor | Self::Hash => {
                unreachable!("shape inference refuses bit operations on floats")
            }
        }
    }
}

/// How far apart the states of neighbouring positions in a stream are.
pub(crate) const SPLIT_MIX_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

#[inline(always)]
fn split_mix(start: u64, position: u64) -> u64 {
    let z = start.wrapping_add(position.wrapping_add(1).wrapping_mul(SPLIT_MIX_STEP));
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// Takes two operands of any one type and gives a boolean. Only `Ne` holds for NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Compare {
    Eq,
    Ne,
    Lt,
    Le,
}

impl Compare {
    pub fn apply(self, a: Scalar, b: Scalar) -> Scalar {
        Scalar::Int(i64::from(match (a, b) {
            (Scalar::Int(a), Scalar::Int(b)) => self.holds(a, b),
            _ => self.holds(a.to_f64(), b.to_f64()),
        }))
    }

    #[inline(always)]
    pub fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Self::Eq => a == b,
            Self::Ne => a != b,
            Self::Lt => a < b,
            Self::Le => a <= b,
        }
    }
}

/// Combines many floats or integers into one, in any fixed order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reduction {
    Sum,
    Prod,
    Max,
    Min,
}

impl Reduction {
    pub fn combiner(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Prod => Binary::Mul,
            Self::Max => Binary::Max,
            Self::Min => Binary::Min,
        }
    }

    /// The result for no elements, in the widened type.
    pub fn identity(self, dtype: DType) -> Scalar {
        let identity = match self {
            Self::Sum => 0.0,
            Self::Prod => 1.0,
            Self::Max => f64::NEG_INFINITY,
            Self::Min => f64::INFINITY,
        };
        Scalar::Float(identity).cast(dtype.widened())
    }
}
