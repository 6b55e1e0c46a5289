//! Decodes one instruction. The other files of this module add a method for each family.
//!
//! A method takes the modifiers that it understands, and any that is left over is an error, so
//! nothing is ever ignored by accident.

use super::function::{Builder, Symbol};
use super::immediate;
use crate::error::{Error, Result, ensure, error, fail};
use crate::machine::program::{
    Action, Address, Compute, Condition, FUNCTION_ADDRESSES, Instruction, Special,
};
use crate::machine::registers::{Mask, Register, Registers, Value, each_lane};
use crate::machine::slot_address;
use crate::ptx::{self, Operand, Space, Type};

/// Evaluates `$body` with `$alias` standing for the listed Rust type that matches `$element`.
macro_rules! with_type {
    ($element:expr, $alias:ident in [$($rust:ty),+] => $body:expr) => {
        match $element {
            $(<$rust as $crate::machine::registers::Value>::TYPE => {
                type $alias = $rust;
                $body
            })+
            _ => Err($crate::decode::instruction::unsupported()),
        }
    };
}
pub(super) use with_type;

pub fn unsupported() -> Error {
    error!(InvalidPtx, "unknown instruction")
}

pub struct Decoder<'d, 'a, 'l> {
    pub builder: &'d mut Builder<'a, 'l>,
    pub opcode: &'a str,
    pub name: &'a str,
    modifiers: Vec<&'a str>,
    pub operands: &'d [Operand<'a>],
    /// Whether `f32` sources are read with subnormals flushed to zero.
    pub flushes: bool,
    /// What an instruction that only involves registers does, in order.
    steps: Vec<Compute>,
}

impl<'d, 'a, 'l> Decoder<'d, 'a, 'l> {
    pub fn decode(
        builder: &'d mut Builder<'a, 'l>,
        syntax: &'d ptx::Instruction<'a>,
    ) -> Result<Instruction> {
        let mut modifiers: Vec<_> = syntax.opcode.split('.').collect();
        let name = modifiers.remove(0);
        let (opcode, operands) = (syntax.opcode, &syntax.operands[..]);
        let mut decoder =
            Self { builder, opcode, name, modifiers, operands, flushes: false, steps: Vec::new() };
        let guard = syntax.guard.as_ref().map(|guard| decoder.condition(guard)).transpose()?;
        let action = decoder.action()?;
        if let Some(modifier) = decoder.modifiers.first() {
            fail!(InvalidPtx, "unknown instruction: `.{modifier}` is not understood");
        }
        Ok(Instruction { guard, action, line: syntax.line })
    }

    fn action(&mut self) -> Result<Action> {
        let name = self.name;
        match name {
            "ld" | "ldu" | "st" => return self.load_or_store(),
            "atom" | "red" => return self.atomic(),
            "membar" | "fence" => return Ok(self.fence()),
            "bra" | "brx" | "call" | "ret" | "exit" | "trap" => return self.control(),
            "bar" | "barrier" if !self.take("warp") => return self.barrier(),
            "bar" | "shfl" | "vote" | "match" | "redux" => return self.collective(),
            "mma" | "ldmatrix" | "stmatrix" | "movmatrix" => return self.whole_warp(),
            "cp" => return self.copying(),
            "createpolicy" => self.cache_policy(),
            "activemask" => self.active_mask(),
            "mov" => self.mov(),
            "cvta" | "isspacep" => self.convert_address(),
            "cvt" => self.convert(),
            "setp" | "set" => self.compare(),
            "selp" => self.select(),
            "testp" => self.classify(),
            // These only affect timing.
            "nanosleep" | "prefetch" | "prefetchu" => {
                self.modifiers.clear();
                Ok(())
            }
            "dp2a" | "dp4a" => self.dot_product(),
            "vabsdiff4" => self.byte_differences(),
            _ => self.arithmetic(),
        }?;
        Ok(Action::Compute(match <[_; 1]>::try_from(std::mem::take(&mut self.steps)) {
            Ok([only]) => only,
            Err(steps) => {
                Box::new(move |registers, mask| steps.iter().for_each(|step| step(registers, mask)))
            }
        }))
    }

    /// The instructions that several families share, told apart by their type.
    fn arithmetic(&mut self) -> Result {
        if let Some(half) = self.integer_pair() {
            return self.pairwise(half);
        }
        match self.element()? {
            Type::Predicate => self.predicate_logic(),
            element if element.is_integer() => self.integer(element),
            element => self.float(element),
        }
    }

    /// Takes the first modifier that `convert` accepts.
    pub fn take_with<T>(&mut self, convert: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, value) = self
            .modifiers
            .iter()
            .enumerate()
            .find_map(|(index, modifier)| Some((index, convert(modifier)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    pub fn take_any(&mut self, choices: &[&str]) -> Option<&'a str> {
        self.take_with(|modifier| choices.contains(&modifier).then_some(modifier))
    }

    pub fn take(&mut self, modifier: &str) -> bool {
        self.take_any(&[modifier]).is_some()
    }

    /// Takes every modifier with this prefix. It is for hints, which only affect timing.
    pub fn ignore_starting_with(&mut self, prefix: &str) {
        self.modifiers.retain(|modifier| !modifier.starts_with(prefix));
    }

    pub fn require(&mut self, choices: &[&str]) -> Result<&'a str> {
        self.take_any(choices).ok_or_else(unsupported)
    }

    pub fn require_architecture(&self, least: u32) -> Result {
        let target = self.builder.architecture();
        ensure!(target >= least, InvalidPtx, "needs sm_{least}, but the target is sm_{target}");
        Ok(())
    }

    pub fn element(&mut self) -> Result<Type> {
        self.take_with(Type::named).ok_or_else(unsupported)
    }

    pub fn operand(&self, index: usize) -> Result<&'d Operand<'a>> {
        self.operands.get(index).ok_or_else(|| error!(InvalidPtx, "too few operands"))
    }

    /// An operand as a list, which it is or of which it is the only item.
    pub fn items(&self, index: usize) -> Result<&'d [Operand<'a>]> {
        Ok(match self.operand(index)? {
            Operand::List(items) => items,
            item => std::slice::from_ref(item),
        })
    }

    /// The register that an operand names, which must be able to hold an `element`, and its type.
    pub fn named_register(
        &mut self,
        operand: &Operand<'a>,
        element: Type,
    ) -> Result<(Register, Type)> {
        match *operand {
            Operand::Name("_", 0) => Ok((self.builder.register(element), element)),
            Operand::Name(name, 0) => match self.builder.lookup(name)? {
                Symbol::Register(register, declared) if fits(declared, element) => {
                    Ok((register, declared))
                }
                _ => fail!(InvalidPtx, "`{name}` is not a register of the right size"),
            },
            _ => fail!(InvalidPtx, "expected a register but found {operand:?}"),
        }
    }

    pub fn target(&mut self, element: Type) -> Result<Register> {
        Ok(self.named_register(self.operand(0)?, element)?.0)
    }

    /// A register that holds an operand's value.
    pub fn value(&mut self, operand: &Operand<'a>, element: Type) -> Result<Register> {
        let value = if let &Operand::Name(name, offset) = operand {
            match self.builder.lookup(name)? {
                Symbol::Static(_, address) => address,
                Symbol::Shared(slot) => slot_address(slot).into(),
                Symbol::Function(index) => FUNCTION_ADDRESSES + index as u64,
                _ => return Ok(self.named_register(operand, element)?.0),
            }
            .wrapping_add_signed(offset)
        } else {
            immediate(operand, element)?
        };
        Ok(self.builder.constant(value, element))
    }

    pub fn source(&mut self, index: usize, element: Type) -> Result<Register> {
        let source = self.value(self.operand(index)?, element)?;
        if !self.flushes || element != Type::F32 {
            return Ok(source);
        }
        let flushed = self.builder.register(element);
        self.map(flushed, source, super::float::flush);
        Ok(flushed)
    }

    pub fn condition(&mut self, operand: &Operand<'a>) -> Result<Condition> {
        Ok(match *operand {
            Operand::Negated(name) => {
                Condition { negated: true, ..self.condition(&Operand::Name(name, 0))? }
            }
            _ => Condition { register: self.value(operand, Type::Predicate)?, negated: false },
        })
    }

    /// An address, and its state space if it is that of a variable.
    pub fn address(&mut self, operand: &Operand<'a>) -> Result<(Address, Option<Space>)> {
        let zero = self.builder.constant(0, Type::U32);
        let (base, offset, space) = match *operand {
            Operand::Name(name, offset) => match self.builder.lookup(name)? {
                Symbol::Register(low, declared) => {
                    ([low, if declared.bits() == 64 { low.high() } else { zero }], offset, None)
                }
                Symbol::Static(space, address) => ([zero; 2], address as i64 + offset, Some(space)),
                Symbol::Shared(slot) => {
                    ([zero; 2], i64::from(slot_address(slot)) + offset, Some(Space::Shared))
                }
                Symbol::Stack(place) => {
                    let frame = self.builder.special(Special::Frame);
                    ([frame, zero], place.start as i64 + offset, Some(Space::Local))
                }
                _ => fail!(InvalidPtx, "`{name}` has no address"),
            },
            _ => ([zero; 2], immediate(operand, Type::U64)? as i64, None),
        };
        Ok((Address { base, offset }, space))
    }

    pub fn step(&mut self, step: impl Fn(&mut Registers, Mask) + Send + Sync + 'static) {
        self.steps.push(Box::new(step));
    }

    pub fn map<A: Value, D: Value>(
        &mut self,
        target: Register,
        a: Register,
        f: impl Fn(A) -> D + Shareable,
    ) {
        self.step(move |registers, mask| {
            let a = registers.get(a);
            registers.set(target, mask, each_lane(|lane| f(a[lane])));
        });
    }

    pub fn unary<A: Value, D: Value>(&mut self, f: impl Fn(A) -> D + Shareable) -> Result {
        let (target, a) = (self.target_of(1, D::TYPE)?, self.source(1, A::TYPE)?);
        self.map(target, a, f);
        Ok(())
    }

    pub fn binary<A: Value, B: Value, D: Value>(
        &mut self,
        f: impl Fn(A, B) -> D + Shareable,
    ) -> Result {
        let target = self.target_of(2, D::TYPE)?;
        let (a, b) = (self.source(1, A::TYPE)?, self.source(2, B::TYPE)?);
        self.step(move |registers, mask| {
            let (a, b) = (registers.get(a), registers.get(b));
            registers.set(target, mask, each_lane(|lane| f(a[lane], b[lane])));
        });
        Ok(())
    }

    pub fn ternary<A: Value, B: Value, C: Value, D: Value>(
        &mut self,
        f: impl Fn(A, B, C) -> D + Shareable,
    ) -> Result {
        let target = self.target_of(3, D::TYPE)?;
        let (a, b, c) =
            (self.source(1, A::TYPE)?, self.source(2, B::TYPE)?, self.source(3, C::TYPE)?);
        self.step(move |registers, mask| {
            let (a, b, c) = (registers.get(a), registers.get(b), registers.get(c));
            registers.set(target, mask, each_lane(|lane| f(a[lane], b[lane], c[lane])));
        });
        Ok(())
    }

    /// The target of an instruction that must have exactly this many sources.
    fn target_of(&mut self, sources: usize, element: Type) -> Result<Register> {
        ensure!(
            self.operands.len() == sources + 1,
            InvalidPtx,
            "expected {} operands",
            sources + 1
        );
        self.target(element)
    }
}

/// Whether a register declared with one type has the rows for a value of another.
fn fits(declared: Type, element: Type) -> bool {
    (declared == Type::Predicate) == (element == Type::Predicate)
        && (element.bits() < 64 || declared.bits() == 64)
}

/// Fit to be part of a program, which any host thread may run.
pub trait Shareable: Send + Sync + 'static {}

impl<T: Send + Sync + 'static> Shareable for T {}
