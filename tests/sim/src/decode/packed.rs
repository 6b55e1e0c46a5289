//! Integer instructions that treat a register as two or four narrow values.

use super::instruction::{Decoder, unsupported};
use crate::error::Result;
use crate::ptx::Type;

/// The `index`th value of type `part` in a register.
fn unpack(word: u32, part: Type, index: u32) -> i32 {
    part.integer((word >> (index * part.bits())).into()) as i32
}

impl Decoder<'_, '_, '_> {
    /// Takes a modifier such as `.s16x2`, and gives the type of one half.
    pub fn integer_pair(&mut self) -> Option<Type> {
        self.take_with(|name| {
            Type::named(name.strip_suffix("x2")?)
                .filter(|half| matches!(half, Type::U16 | Type::S16))
        })
    }

    pub fn pairwise(&mut self, half: Type) -> Result {
        let operation: fn(i32, i32) -> i32 = match self.name {
            "add" => |a, b| a + b,
            "min" => i32::min,
            "max" => i32::max,
            _ => return Err(unsupported()),
        };
        let least = if self.take("relu") { 0 } else { i32::MIN };
        self.binary(move |a, b| {
            let result =
                |index| operation(unpack(a, half, index), unpack(b, half, index)).max(least) as u16;
            u32::from(result(1)) << 16 | u32::from(result(0))
        })
    }

    /// `dp4a` and `dp2a`
    pub fn dot_product(&mut self) -> Result {
        let (count, a_part) = if self.name == "dp4a" {
            (4, self.byte_type()?)
        } else {
            (2, self.part_type(Type::U16, Type::S16)?)
        };
        let first = if count == 2 && self.require(&["lo", "hi"])? == "hi" { 2 } else { 0 };
        let b_part = self.byte_type()?;
        self.ternary(move |a, b, c: i32| {
            let product = |index| unpack(a, a_part, index) * unpack(b, b_part, first + index);
            c.wrapping_add((0..count).map(product).sum())
        })
    }

    /// `vabsdiff4`, the one video instruction that NVRTC still emits.
    pub fn byte_differences(&mut self) -> Result {
        let (_result_part, a_part, b_part) =
            (self.byte_type()?, self.byte_type()?, self.byte_type()?);
        let accumulates = self.take("add");
        self.ternary(move |a, b, c: u32| {
            let differences = [0, 1, 2, 3]
                .map(|index| unpack(a, a_part, index).abs_diff(unpack(b, b_part, index)));
            if accumulates {
                c.wrapping_add(differences.iter().sum())
            } else {
                u32::from_le_bytes(differences.map(|difference| difference as u8))
            }
        })
    }

    fn byte_type(&mut self) -> Result<Type> {
        self.part_type(Type::U8, Type::S8)
    }

    /// These instructions say `.u32` or `.s32` for the signedness of their parts.
    fn part_type(&mut self, unsigned: Type, signed: Type) -> Result<Type> {
        Ok(if self.require(&["u32", "s32"])? == "s32" { signed } else { unsigned })
    }
}
