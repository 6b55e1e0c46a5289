//! Logic, shifts and bit fields.

use super::immediate;
use super::instruction::{Decoder, unsupported, with_type};
use super::integer::with_integer;
use crate::error::Result;
use crate::machine::registers::{Mask, each_lane};
use crate::ptx::Type;

impl Decoder<'_, '_, '_> {
    pub fn bits(&mut self, element: Type) -> Result {
        match self.name {
            "and" => with_type!(element, T in [u16, u32, u64] => self.binary(|a: T, b: T| a & b)),
            "or" => with_type!(element, T in [u16, u32, u64] => self.binary(|a: T, b: T| a | b)),
            "xor" => with_type!(element, T in [u16, u32, u64] => self.binary(|a: T, b: T| a ^ b)),
            "not" => with_type!(element, T in [u16, u32, u64] => self.unary(|a: T| !a)),
            "cnot" => {
                with_type!(element, T in [u16, u32, u64] => self.unary(|a: T| T::from(a == 0)))
            }
            "shl" => with_type!(element, T in [u16, u32, u64] => self.binary(T::unbounded_shl)),
            "shr" => with_integer!(element, T => self.binary(T::unbounded_shr)),
            "popc" => with_type!(element, T in [u32, u64] => self.unary(T::count_ones)),
            "clz" => with_type!(element, T in [u32, u64] => self.unary(T::leading_zeros)),
            "brev" => with_type!(element, T in [u32, u64] => self.unary(T::reverse_bits)),
            "bfind" => {
                let as_shift = self.take("shiftamt");
                with_type!(element, T in [u32, u64, i32, i64] => self.unary(move |a: T| {
                    let significant = if i128::from(a) < 0 { !a } else { a };
                    match significant.checked_ilog2() {
                        Some(position) if as_shift => T::BITS - 1 - position,
                        position => position.unwrap_or(u32::MAX),
                    }
                }))
            }
            "bfe" => with_type!(element, T in [u32, u64, i32, i64] => {
                self.ternary(|a: T, start: u32, length: u32| {
                    // The field goes to the top, so that the way down extends it as its type does.
                    let spare = T::BITS.saturating_sub(length & 0xff);
                    a.unbounded_shr(start & 0xff).unbounded_shl(spare).unbounded_shr(spare)
                })
            }),
            "bfi" => self.insert_field(element),
            "shf" => {
                let left = self.require(&["l", "r"])? == "l";
                let wraps = self.require(&["wrap", "clamp"])? == "wrap";
                self.ternary(move |low: u32, high: u32, shift: u32| {
                    let both = u64::from(high) << 32 | u64::from(low);
                    let shift = if wraps { shift % 32 } else { shift.min(32) };
                    (both >> if left { 32 - shift } else { shift }) as u32
                })
            }
            "prmt" => self.ternary(|low: u32, high: u32, selectors: u32| {
                let both = u64::from(high) << 32 | u64::from(low);
                u32::from_le_bytes([0, 4, 8, 12].map(|shift| {
                    let selector = selectors >> shift;
                    let byte = (both >> (selector % 8 * 8)) as i8;
                    (if selector & 8 == 0 { byte } else { byte >> 7 }) as u8
                }))
            }),
            "fns" => self.ternary(|bits: u32, base: u32, offset: i32| {
                let is_set = |position: &u32| bits.unbounded_shr(*position) & 1 != 0;
                let skipped = offset.unsigned_abs().saturating_sub(1) as usize;
                let found = match offset.signum() {
                    0 => Some(base).filter(is_set),
                    1 => (base..32).filter(is_set).nth(skipped),
                    _ => (0..=base.min(31)).rev().filter(is_set).nth(skipped),
                };
                found.unwrap_or(u32::MAX)
            }),
            "lop3" => self.truth_table(),
            _ => Err(unsupported()),
        }
    }

    fn insert_field(&mut self, element: Type) -> Result {
        let (target, field, base) =
            (self.target(element)?, self.source(1, element)?, self.source(2, element)?);
        let (start, length) = (self.source(3, Type::U32)?, self.source(4, Type::U32)?);
        self.step(move |registers, mask| {
            let [field, base] = [field, base].map(|source| registers.get_raw(source, element));
            let [start, length] =
                [start, length].map(|source| registers.get::<u8>(source).map(u32::from));
            let result = each_lane(|lane| {
                let place = (!u64::MAX.unbounded_shl(length[lane])).unbounded_shl(start[lane]);
                base[lane] & !place | field[lane].unbounded_shl(start[lane]) & place
            });
            registers.set_raw(target, element, mask, result);
        });
        Ok(())
    }

    fn truth_table(&mut self) -> Result {
        let table = immediate(self.operand(4)?, Type::U8)?;
        self.operands = &self.operands[..4];
        self.ternary(move |a: u32, b: u32, c: u32| {
            let literal =
                |value: u32, row: u32, bit: u32| if row & bit == 0 { !value } else { value };
            let rows = (0..8).filter(|row| table >> row & 1 != 0);
            rows.fold(0, |result, row| {
                result | literal(a, row, 4) & literal(b, row, 2) & literal(c, row, 1)
            })
        })
    }

    pub fn predicate_logic(&mut self) -> Result {
        let target = self.target(Type::Predicate)?;
        let a = self.condition(self.operand(1)?)?;
        let (combine, b): (Combine, _) = match self.name {
            "mov" => (|a, _| a, a),
            "not" => (|a, _| !a, a),
            name => (combination(name).ok_or_else(unsupported)?, self.condition(self.operand(2)?)?),
        };
        self.step(move |registers, mask| {
            registers.set_predicate(target, mask, combine(a.lanes(registers), b.lanes(registers)));
        });
        Ok(())
    }
}

pub type Combine = fn(Mask, Mask) -> Mask;

pub fn combination(name: &str) -> Option<Combine> {
    match name {
        "and" => Some(|a, b| a & b),
        "or" => Some(|a, b| a | b),
        "xor" => Some(|a, b| a ^ b),
        _ => None,
    }
}
