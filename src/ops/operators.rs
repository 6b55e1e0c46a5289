//! Rust's operators on tensors. Integer `/` and `%` truncate, and give 0 for a divisor of 0.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Rem, Sub};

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
