//! Rust's operators on tensors.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Rem, Sub};
use std::ops::{AddAssign, DivAssign, MulAssign, SubAssign};

use super::Operand;
use crate::error::{ensure, error};
use crate::graph::Tensor;
use crate::primitive::{Binary, Unary};

impl<'g> Tensor<'g> {
    /// The quotient of integers, rounded towards zero. A divisor of 0 gives 0.
    #[track_caller]
    pub fn div_trunc(self, divisor: impl Operand<'g>) -> Self {
        self.op("div_trunc", || {
            ensure!(self.dtype().is_integer(), DType, "expected integers, got {self:?}");
            Ok(self.binary("div_trunc", Binary::Div, divisor))
        })
    }

    #[track_caller]
    fn operator(self, name: &'static str, op: Binary, other: impl Operand<'g>) -> Self {
        self.op(name, || {
            // `correct.sum() / 100.0` reads as a division of floats, and would give an accuracy of 0.
            if op == Binary::Div && self.dtype().is_integer() {
                return Err(error!(DType, "`/` would truncate the integers {self:?}")
                    .help("convert them with `cast(DType::F32)` first, or use `div_trunc`"));
            }
            Ok(self.binary(name, op, other))
        })
    }
}

macro_rules! binary_operators {
    ($($trait:ident $method:ident $op:ident,)+) => {$(
        impl<'g, T: Operand<'g>> $trait<T> for Tensor<'g> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: T) -> Self {
                self.operator(stringify!($method), Binary::$op, other)
            }
        }

        impl<'g> $trait<Tensor<'g>> for f64 {
            type Output = Tensor<'g>;

            #[track_caller]
            fn $method(self, other: Tensor<'g>) -> Tensor<'g> {
                other.op(stringify!($method), || Ok(other.operand(self).$method(other)))
            }
        }
    )+};
}

binary_operators! {
    Add add Add,
    Sub sub Sub,
    Mul mul Mul,
    Div div Div,
    Rem rem Rem,
    BitAnd bitand And,
    BitOr bitor Or,
    BitXor bitxor Xor,
}

macro_rules! compound_operators {
    ($($trait:ident $method:ident $plain:ident,)+) => {$(
        /// Points this handle at a new tensor. Its copies, and any variable, stay as they are.
        impl<'g, T: Operand<'g>> $trait<T> for Tensor<'g> {
            #[track_caller]
            fn $method(&mut self, other: T) {
                *self = self.$plain(other);
            }
        }
    )+};
}

compound_operators! {
    AddAssign add_assign add,
    SubAssign sub_assign sub,
    MulAssign mul_assign mul,
    DivAssign div_assign div,
}

impl Neg for Tensor<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.unary("neg", Unary::Neg)
    }
}

impl Not for Tensor<'_> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        self.unary("not", Unary::Not)
    }
}
