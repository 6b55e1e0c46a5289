//! Rust's operators on tensors. Integer `/` and `%` truncate, and give 0 for a divisor of 0.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Rem, Sub};
use std::ops::{AddAssign, DivAssign, MulAssign, SubAssign};

use super::Operand;
use crate::graph::Tensor;
use crate::primitive::{Binary, Unary};

macro_rules! binary_operators {
    ($($trait:ident $method:ident $op:ident,)+) => {$(
        impl<'g, T: Operand<'g>> $trait<T> for Tensor<'g> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: T) -> Self {
                self.binary(stringify!($method), Binary::$op, other)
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
