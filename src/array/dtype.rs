//! Element types.

use std::fmt;

use half::{bf16, f16};

use super::Scalar;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// 32-bit float.
    F32,
    /// 64-bit float.
    F64,
    /// 16-bit float with the range of `f32`.
    BF16,
    /// IEEE 16-bit float.
    F16,
    /// 64-bit signed integer.
    I64,
    /// 32-bit signed integer.
    I32,
    /// 8-bit unsigned integer.
    U8,
    /// `true` or `false`, stored as one byte.
    Bool,
}

impl DType {
    /// The size of one element in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::BF16 | Self::F16 => 2,
            Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether this is a floating-point type. Only those have gradients.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::BF16 | Self::F16)
    }

    /// Whether this is an integer type.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::I64 | Self::I32 | Self::U8)
    }

    /// The type in which arithmetic on this one is done: `F32`, `F64`, `I64` or `Bool`.
    pub(crate) fn widened(self) -> Self {
        match self {
            Self::BF16 | Self::F16 => Self::F32,
            Self::I32 | Self::U8 => Self::I64,
            Self::F32 | Self::F64 | Self::I64 | Self::Bool => self,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A Rust type that is one of the [`DType`]s.
pub trait Element: sealed::Convert + Copy + Send + Sync + 'static {
    /// The matching run-time type.
    const DTYPE: DType;
}

mod sealed {
    use super::Scalar;

    pub trait Convert: bytemuck::NoUninit + bytemuck::CheckedBitPattern {
        fn to_scalar(self) -> Scalar;
        fn from_scalar(value: Scalar) -> Self;
    }
}
pub(crate) use sealed::Convert;

macro_rules! element {
    ($($type:ty, $dtype:ident, $variant:ident, |$value:ident| $narrow:expr;)+) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl Convert for $type {
            fn to_scalar(self) -> Scalar {
                Scalar::$variant(self.into())
            }

            fn from_scalar($value: Scalar) -> Self {
                $narrow
            }
        }
    )+};
}

element! {
    f32, F32, Float, |value| value.to_f32();
    f64, F64, Float, |value| value.to_f64();
    bf16, BF16, Float, |value| bf16::from_f32(value.to_f32());
    f16, F16, Float, |value| f16::from_f32(value.to_f32());
    i64, I64, Int, |value| value.to_i64();
    i32, I32, Int, |value| value.to_i64() as i32;
    u8, U8, Int, |value| value.to_i64() as u8;
    bool, Bool, Int, |value| value.to_f64() != 0.0;
}

/// Evaluates `$body` with `$T` naming the Rust type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::array::with_element!(@arms $dtype, $T, $body,
            F32 f32, F64 f64, BF16 half::bf16, F16 half::f16, I64 i64, I32 i32, U8 u8, Bool bool)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($variant:ident $type:ty),+) => {
        match $dtype {
            $($crate::array::DType::$variant => {
                type $T = $type;
                $body
            })+
        }
    };
}
pub(crate) use with_element;
