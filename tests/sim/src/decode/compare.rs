//! Comparisons, and the selection that uses them.

use std::num::FpCategory;

use half::{bf16, f16};

use super::bits::combination;
use super::instruction::{Decoder, Shareable, unsupported, with_type};
use crate::error::Result;
use crate::machine::program::Condition;
use crate::machine::registers::{ALL, Register, Value, each_lane, has_lane, mask_where};
use crate::ptx::Type;

/// Every comparison is one of these, perhaps with its operands swapped or its result negated.
#[derive(Clone, Copy)]
enum Relation {
    Equal,
    Less,
    LessOrEqual,
    LessOrGreater,
    Ordered,
}

#[derive(Clone, Copy)]
struct Comparison {
    relation: Relation,
    swapped: bool,
    negated: bool,
}

fn comparison(name: &str, is_float: bool) -> Option<Comparison> {
    use Relation::{Equal, Less, LessOrEqual, LessOrGreater, Ordered};
    let (relation, swapped, negated) = match name {
        "eq" => (Equal, false, false),
        "ne" if is_float => (LessOrGreater, false, false),
        "ne" | "neu" => (Equal, false, true),
        "equ" => (LessOrGreater, false, true),
        "lt" | "lo" => (Less, false, false),
        "le" | "ls" => (LessOrEqual, false, false),
        "gt" | "hi" => (Less, true, false),
        "ge" | "hs" => (LessOrEqual, true, false),
        "ltu" => (LessOrEqual, true, true),
        "leu" => (Less, true, true),
        "gtu" => (LessOrEqual, false, true),
        "geu" => (Less, false, true),
        "num" => (Ordered, false, false),
        "nan" => (Ordered, false, true),
        _ => return None,
    };
    Some(Comparison { relation, swapped, negated })
}

impl Decoder<'_, '_, '_> {
    pub fn compare(&mut self) -> Result {
        let result_type = if self.name == "set" { self.element()? } else { Type::Predicate };
        let element = self.element()?;
        if result_type != Type::Predicate && matches!(element, Type::F16x2 | Type::Bf16x2) {
            return self.compare_pairs(result_type, element);
        }
        self.flushes = element == Type::F32 && self.take("ftz");
        let (comparison, sources) = (self.comparison(element)?, self.sources(element)?);
        let (combine, targets) = (self.take_with(combination), self.items(0)?);
        if result_type == Type::Predicate && combine.is_none() && targets.len() == 1 {
            let target = self.target(Type::Predicate)?;
            return self.relate(target, element, comparison, sources);
        }
        let holds = self.builder.register(Type::Predicate);
        self.relate(holds, element, comparison, sources)?;
        let (combine, other) = match combine {
            Some(combine) => (combine, self.condition(self.operand(3)?)?),
            None => ((|holds, _| holds) as _, Condition { register: holds, negated: false }),
        };
        // `setp p|q` gives `q` the opposite comparison.
        let mut outputs = [holds, self.builder.register(Type::Predicate)];
        if result_type == Type::Predicate {
            for (output, target) in outputs.iter_mut().zip(targets) {
                *output = self.named_register(target, Type::Predicate)?.0;
            }
        }
        self.step(move |registers, mask| {
            let (holds, other) = (registers.predicate(holds), other.lanes(registers));
            registers.set_predicate(outputs[0], mask, combine(holds, other));
            registers.set_predicate(outputs[1], mask, combine(!holds, other));
        });
        let truth = match result_type {
            Type::Predicate => return Ok(()),
            Type::F32 => 1f32.to_raw(),
            Type::F16 => f16::ONE.to_raw(),
            Type::Bf16 => bf16::ONE.to_raw(),
            Type::U16 | Type::U32 | Type::S16 | Type::S32 => u64::MAX,
            _ => return Err(unsupported()),
        };
        let choices = [truth, 0].map(|value| self.builder.constant(value, result_type));
        let target = self.target(result_type)?;
        self.choose(target, choices, Condition { register: holds, negated: false });
        Ok(())
    }

    /// `set` on both halves of a register.
    fn compare_pairs(&mut self, result_type: Type, element: Type) -> Result {
        let (half, one) = match element {
            Type::F16x2 => (Type::F16, f16::ONE.to_bits()),
            _ => (Type::Bf16, bf16::ONE.to_bits()),
        };
        let truth = u32::from(if result_type == element { one } else { u16::MAX });
        let comparison = self.comparison(half)?;
        let (target, low) = (self.target(result_type)?, self.sources(element)?);
        let high = low.map(|pair| {
            let high = self.builder.register(half);
            self.map(high, pair, |pair: u32| pair >> 16);
            high
        });
        let holds = [(); 2].map(|()| self.builder.register(Type::Predicate));
        self.relate(holds[0], half, comparison, low)?;
        self.relate(holds[1], half, comparison, high)?;
        self.step(move |registers, mask| {
            let [low, high] = holds.map(|holds| registers.predicate(holds));
            let result = |holds, lane| if has_lane(holds, lane) { truth } else { 0 };
            registers.set_row(
                target,
                mask,
                each_lane(|lane| result(high, lane) << 16 | result(low, lane)),
            );
        });
        Ok(())
    }

    fn comparison(&mut self, element: Type) -> Result<Comparison> {
        self.take_with(|name| comparison(name, !element.is_integer())).ok_or_else(unsupported)
    }

    fn sources(&mut self, element: Type) -> Result<[Register; 2]> {
        Ok([self.source(1, element)?, self.source(2, element)?])
    }

    fn relate(
        &mut self,
        target: Register,
        element: Type,
        Comparison { relation, swapped, negated }: Comparison,
        [a, b]: [Register; 2],
    ) -> Result {
        let sources = if swapped { [b, a] } else { [a, b] };
        with_type!(element, T in [u16, u32, u64, i16, i32, i64, f16, bf16, f32, f64] => {
            match relation {
                Relation::Equal => self.test(target, sources, negated, |a: T, b| a == b),
                Relation::Less => self.test(target, sources, negated, |a: T, b| a < b),
                Relation::LessOrEqual => self.test(target, sources, negated, |a: T, b| a <= b),
                Relation::LessOrGreater => {
                    self.test(target, sources, negated, |a: T, b| (a < b) | (b < a));
                }
                Relation::Ordered => {
                    self.test(target, sources, negated, |a: T, b| (a <= b) | (b < a));
                }
            }
            Ok(())
        })
    }

    fn test<T: Value>(
        &mut self,
        target: Register,
        [a, b]: [Register; 2],
        negated: bool,
        holds: impl Fn(T, T) -> bool + Shareable,
    ) {
        let flip = if negated { ALL } else { 0 };
        self.step(move |registers, mask| {
            let (a, b) = (registers.get(a), registers.get(b));
            registers.set_predicate(
                target,
                mask,
                mask_where(|lane| holds(a[lane], b[lane])) ^ flip,
            );
        });
    }

    pub fn classify(&mut self) -> Result {
        use FpCategory::{Infinite, Nan, Normal, Subnormal, Zero};
        let categories = self.take_with(|name| match name {
            "finite" => Some(&[Zero, Subnormal, Normal][..]),
            "infinite" => Some(&[Infinite]),
            "number" => Some(&[Zero, Subnormal, Normal, Infinite]),
            "notanumber" => Some(&[Nan]),
            "normal" => Some(&[Zero, Normal]),
            "subnormal" => Some(&[Subnormal]),
            _ => None,
        });
        let (categories, element) = (categories.ok_or_else(unsupported)?, self.element()?);
        let (target, source) = (self.target(Type::Predicate)?, self.source(1, element)?);
        with_type!(element, T in [f32, f64] => {
            self.test(target, [source; 2], false, |a: T, _| categories.contains(&a.classify()));
            Ok(())
        })
    }

    pub fn select(&mut self) -> Result {
        let element = self.element()?;
        let (target, condition) = (self.target(element)?, self.condition(self.operand(3)?)?);
        let choices = self.sources(element)?;
        self.choose(target, choices, condition);
        if element.bits() == 64 {
            self.choose(target.high(), choices.map(Register::high), condition);
        }
        Ok(())
    }

    /// Selects between two rows.
    fn choose(&mut self, target: Register, [a, b]: [Register; 2], condition: Condition) {
        self.step(move |registers, mask| {
            let (a, b, holds) = (*registers.row(a), *registers.row(b), condition.lanes(registers));
            registers.set_row(
                target,
                mask,
                each_lane(|lane| if has_lane(holds, lane) { a[lane] } else { b[lane] }),
            );
        });
    }
}
