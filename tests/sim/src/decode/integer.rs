//! Integer arithmetic.

use super::instruction::{Decoder, unsupported, with_type};
use crate::error::Result;
use crate::machine::registers::each_lane;
use crate::ptx::Type;

/// Evaluates `$body` with `$alias` as the integer type `$element`.
macro_rules! with_integer {
    ($element:expr, $alias:ident => $body:expr) => {
        $crate::decode::instruction::with_type!(
            $element, $alias in [u16, u32, u64, i16, i32, i64] => $body
        )
    };
}
pub(super) use with_integer;

impl Decoder<'_, '_, '_> {
    pub fn integer(&mut self, element: Type) -> Result {
        let carries_out = self.take("cc");
        if carries_out || matches!(self.name, "addc" | "subc" | "madc") {
            return self.with_carry(element, carries_out);
        }
        let saturates =
            element == Type::S32 && matches!(self.name, "add" | "sub") && self.take("sat");
        let rectifies =
            element == Type::S32 && matches!(self.name, "min" | "max") && self.take("relu");
        match self.name {
            "add" if saturates => self.binary(i32::saturating_add),
            "sub" if saturates => self.binary(i32::saturating_sub),
            "min" if rectifies => self.binary(|a: i32, b: i32| a.min(b).max(0)),
            "max" if rectifies => self.binary(|a: i32, b: i32| a.max(b).max(0)),
            "add" if element.bits() == 64 => self.add_wide(),
            "add" => self.binary(u32::wrapping_add),
            "sub" => with_integer!(element, T => self.binary(T::wrapping_sub)),
            "neg" => with_integer!(element, T => self.unary(T::wrapping_neg)),
            "abs" => with_type!(element, T in [i16, i32, i64] => self.unary(T::wrapping_abs)),
            "min" => with_integer!(element, T => self.binary(T::min)),
            "max" => with_integer!(element, T => self.binary(T::max)),
            "mul" | "mad" => self.multiply(element),
            "mul24" | "mad24" => self.multiply_24(element),
            // Division by zero does not trap on a GPU; its result is unspecified.
            "div" => with_integer!(element, T => {
                self.binary(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_div(b) })
            }),
            "rem" => with_integer!(element, T => {
                self.binary(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_rem(b) })
            }),
            "sad" => with_integer!(element, T => {
                self.ternary(|a: T, b: T, c: T| c.wrapping_add(a.abs_diff(b) as T))
            }),
            _ => self.bits(element),
        }
    }

    /// Every address is computed with this, so it works on the halves as they are stored.
    fn add_wide(&mut self) -> Result {
        let (target, a, b) =
            (self.target(Type::U64)?, self.source(1, Type::U64)?, self.source(2, Type::U64)?);
        self.step(move |registers, mask| {
            let [a_low, a_high, b_low, b_high] =
                [a, a.high(), b, b.high()].map(|half| registers.row(half));
            let low = each_lane(|lane| a_low[lane].wrapping_add(b_low[lane]));
            let high = each_lane(|lane| {
                a_high[lane]
                    .wrapping_add(b_high[lane])
                    .wrapping_add((low[lane] < a_low[lane]).into())
            });
            registers.set_row(target, mask, low);
            registers.set_row(target.high(), mask, high);
        });
        Ok(())
    }

    fn multiply(&mut self, element: Type) -> Result {
        macro_rules! product {
            ($input:ty => $output:ty, $product:expr) => {
                if self.name == "mul" {
                    self.binary::<$input, $input, $output>($product)
                } else {
                    self.ternary(|a: $input, b: $input, c: $output| c.wrapping_add($product(a, b)))
                }
            };
        }
        macro_rules! wide {
            ($input:ty => $output:ty) => {
                product!($input => $output, |a, b| <$output>::from(a) * <$output>::from(b))
            };
        }
        macro_rules! high {
            ($input:ty => $double:ty) => {
                product!($input => $input, |a, b| {
                    ((<$double>::from(a) * <$double>::from(b)) >> <$input>::BITS) as $input
                })
            };
        }
        match (self.require(&["lo", "hi", "wide"])?, element) {
            ("lo", Type::U64 | Type::S64) => product!(u64 => u64, u64::wrapping_mul),
            ("lo", _) => product!(u32 => u32, u32::wrapping_mul),
            ("wide", Type::U16) => wide!(u16 => u32),
            ("wide", Type::S16) => wide!(i16 => i32),
            ("wide", Type::U32) => wide!(u32 => u64),
            ("wide", Type::S32) => wide!(i32 => i64),
            ("hi", Type::U16) => high!(u16 => u32),
            ("hi", Type::S16) => high!(i16 => i32),
            ("hi", Type::U32) => high!(u32 => u64),
            ("hi", Type::S32) => high!(i32 => i64),
            ("hi", Type::U64) => high!(u64 => u128),
            ("hi", Type::S64) => high!(i64 => i128),
            _ => Err(unsupported()),
        }
    }

    fn multiply_24(&mut self, element: Type) -> Result {
        let shift = if self.require(&["lo", "hi"])? == "hi" { 16 } else { 0 };
        let low_24 = move |value: u32| element.integer((value << 8).into()) >> 8;
        let product = move |a, b| ((low_24(a) * low_24(b)) >> shift) as u32;
        if self.name == "mul24" {
            self.binary(product)
        } else {
            self.ternary(move |a, b, c: u32| product(a, b).wrapping_add(c))
        }
    }

    /// The links of a carry chain: `add.cc`, `addc`, `madc.hi.cc` and so on.
    fn with_carry(&mut self, element: Type, carries_out: bool) -> Result {
        let (name, carries_in) =
            self.name.strip_suffix('c').map_or((self.name, false), |name| (name, true));
        let (target, carry) = (self.target(element)?, self.builder.carry());
        let (a, b) = (self.source(1, element)?, self.source(2, element)?);
        let (shift, addend) = match name {
            "add" | "sub" => (None, b),
            "mad" if self.require(&["lo", "hi"])? == "hi" => {
                (Some(element.bits()), self.source(3, element)?)
            }
            "mad" => (Some(0), self.source(3, element)?),
            _ => return Err(unsupported()),
        };
        let (bits, sign) = (element.bits(), if name == "sub" { -1 } else { 1 });
        let unsigned = move |value: i128| value & ((1 << bits) - 1);
        self.step(move |registers, mask| {
            let [a, b, addend] = [a, b, addend].map(|source| registers.get_raw(source, element));
            let carries = registers.get::<u32>(carry);
            let sums = each_lane(|lane| {
                let (a, b) = (element.integer(a[lane]), element.integer(b[lane]));
                let first = shift.map_or(a, |shift| a.wrapping_mul(b) >> shift);
                let carry = if carries_in { carries[lane].into() } else { 0 };
                unsigned(first) + sign * (i128::from(addend[lane]) + carry)
            });
            registers.set_raw(target, element, mask, sums.map(|sum| sum as u64));
            if carries_out {
                registers.set(carry, mask, sums.map(|sum| u32::from(sum >> bits != 0)));
            }
        });
        Ok(())
    }
}
