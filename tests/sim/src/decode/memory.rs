//! Loads, stores, atomics and fences.

use half::{bf16, f16};

use super::float::flush;
use super::instruction::{Decoder, Shareable, unsupported, with_type};
use super::integer::with_integer;
use crate::error::{Result, ensure, fail};
use crate::machine::program::{Access, Action, Address, Intent, Operation, Special, Update};
use crate::machine::registers::{Register, Value};
use crate::machine::window;
use crate::ptx::{Operand, Space, Type};
use crate::rounding::Float;

const ORDERS: &[&str] = &["relaxed", "acquire", "release", "acq_rel", "sc"];
const SCOPES: &[&str] = &["cta", "cluster", "gpu", "gl", "sys"];
const CACHE_OPERATORS: &[&str] = &["ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak"];

impl Decoder<'_, '_, '_> {
    pub fn load_or_store(&mut self) -> Result<Action> {
        let (is_store, element) = (self.name == "st", self.element()?);
        let length = match self.take_any(&["v2", "v4"]) {
            Some("v2") => 2,
            Some(_) => 4,
            None => 1,
        };
        let items = self.items(is_store.into())?;
        let bytes = element.bytes() * length;
        ensure!(
            items.len() == length && (1..=16).contains(&bytes),
            InvalidPtx,
            "the vector has the wrong size"
        );
        let (space, address) = self.memory_operand((!is_store).into(), bytes)?;

        let (mut registers, mut extend) = (Vec::new(), false);
        for item in items {
            if is_store {
                registers.push(self.value(item, element)?);
                continue;
            }
            let (register, declared) = match item {
                Operand::Name("_", 0) => (self.builder.register(Type::U64), element),
                _ => self.named_register(item, element)?,
            };
            let is_wider = declared.bits() == 64 && element.bits() < 64;
            ensure!(
                registers.is_empty() || is_wider == extend,
                InvalidPtx,
                "the registers differ in size"
            );
            extend = is_wider;
            registers.push(register);
        }

        if let [target] = registers[..]
            && space == Space::Parameter
            && !is_store
            && !extend
            && let Some(words) = self.parameter_words(address, bytes)
        {
            return Ok(Action::Compute(Box::new(move |registers, mask| {
                for (&word, target) in words.iter().zip([target, target.high()]) {
                    registers.set_row(target, mask, *registers.row(word));
                }
            })));
        }

        let (is_volatile, order) = (self.take("volatile"), self.take_any(ORDERS));
        self.take_any(SCOPES);
        self.take_any(CACHE_OPERATORS);
        self.ignore_starting_with("L1::");
        self.ignore_starting_with("L2::");
        let intent = match (is_store, order.is_some()) {
            (true, true) => Intent::AtomicWrite,
            (true, false) => Intent::Write,
            (false, true) => Intent::AtomicRead,
            (false, false) if self.take("nc") => Intent::ReadCached,
            (false, false) => Intent::Read,
        };
        Ok(Action::Memory(Box::new(Access {
            space,
            address,
            element,
            registers,
            operation: if is_store { Operation::Store } else { Operation::Load { extend } },
            intent,
            polls: !is_store && (is_volatile || order.is_some()),
            releases: order == Some("release"),
        })))
    }

    /// Registers that hold a kernel parameter from the start, if an access is plainly to one. Short
    /// kernels would otherwise spend much of their time checking these loads.
    fn parameter_words(&mut self, address: Address, bytes: usize) -> Option<Vec<Register>> {
        let start = usize::try_from(address.offset).ok()?;
        let is_plain = address.base == [self.builder.constant(0, Type::U32); 2]
            && bytes >= 4
            && start.is_multiple_of(bytes)
            && start + bytes <= self.builder.function.parameter_bytes();
        let word = |offset| self.builder.special(Special::Parameter(offset));
        is_plain.then(|| (start..start + bytes).step_by(4).map(word).collect())
    }

    pub fn atomic(&mut self) -> Result<Action> {
        let (element, has_target) = (self.element()?, self.name == "atom");
        let names = ["add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"];
        let name = self.require(&names)?;
        let target =
            if has_target { self.target(element)? } else { self.builder.register(element) };
        let first = usize::from(has_target);
        let (space, address) = self.memory_operand(first, element.bytes())?;
        let operand = self.source(first + 1, element)?;
        let operands =
            [operand, if name == "cas" { self.source(first + 2, element)? } else { operand }];
        let order = self.take_any(ORDERS);
        self.take_any(SCOPES);
        self.take("noftz");
        Ok(Action::Memory(Box::new(Access {
            space,
            address,
            element,
            registers: vec![target],
            operation: Operation::Atomic { operands, update: update(name, element, space)? },
            // An exchange whose result is dropped is the usual way to store atomically.
            intent: if name == "exch" { Intent::AtomicWrite } else { Intent::AtomicUpdate },
            polls: has_target,
            releases: matches!(order, Some("release" | "acq_rel")),
        })))
    }

    pub fn fence(&mut self) -> Action {
        self.take_any(ORDERS);
        self.take_any(SCOPES);
        Action::Fence
    }

    pub fn bracketed_address(&mut self, index: usize) -> Result<(Address, Option<Space>)> {
        let Operand::Memory(operand) = self.operand(index)? else {
            fail!(InvalidPtx, "expected an address in brackets");
        };
        self.address(operand)
    }

    pub fn memory_operand(&mut self, index: usize, bytes: usize) -> Result<(Space, Address)> {
        let (mut address, variable_space) = self.bracketed_address(index)?;
        let space = match (self.take_with(Space::named), variable_space) {
            // The parameters of calls live on the stack.
            (Some(Space::Parameter), Some(Space::Local)) => Space::Local,
            (Some(Space::Parameter), None) if !self.builder.is_kernel => Space::Local,
            (Some(space), _) => space,
            (None, space) => {
                address.offset = address.offset.wrapping_add(space.map_or(0, window) as i64);
                Space::Generic
            }
        };
        if matches!(space, Space::Shared | Space::Generic) {
            self.builder.uses.shared_widths.insert(bytes);
        }
        Ok((space, address))
    }
}

fn update(name: &str, element: Type, space: Space) -> Result<Update> {
    fn typed<T: Value>(update: impl Fn(T, T) -> T + Shareable) -> Result<Update> {
        Ok(Box::new(move |old, [operand, _]| {
            update(T::from_raw(old), T::from_raw(operand)).to_raw()
        }))
    }
    fn add<T: Float>(a: T, b: T) -> T {
        T::nearest(a.widen() + b.widen())
    }
    fn add_pair<T: Float>(a: u32, b: u32) -> u32 {
        let half = |shift: u32| {
            add(T::from_raw((a >> shift).into()), T::from_raw((b >> shift).into())).to_raw()
                << shift
        };
        (half(16) | half(0)) as u32
    }
    match (name, element) {
        ("add", Type::F32) if space != Space::Shared => typed(|a, b| flush(flush(a) + flush(b))),
        ("add", Type::F16x2) => typed(add_pair::<f16>),
        ("add", Type::Bf16x2) => typed(add_pair::<bf16>),
        ("add", _) if element.is_integer() => typed(u64::wrapping_add),
        ("add", _) => with_type!(element, T in [f16, bf16, f32, f64] => typed(add::<T>)),
        ("min", _) => with_integer!(element, T => typed(T::min)),
        ("max", _) => with_integer!(element, T => typed(T::max)),
        ("and", _) => typed(|a: u64, b| a & b),
        ("or", _) => typed(|a: u64, b| a | b),
        ("xor", _) => typed(|a: u64, b| a ^ b),
        ("inc", Type::U32) => typed(|old: u32, limit| if old >= limit { 0 } else { old + 1 }),
        ("dec", Type::U32) => {
            typed(|old: u32, limit| if old == 0 || old > limit { limit } else { old - 1 })
        }
        ("exch", _) => typed(|_, new: u64| new),
        ("cas", _) => Ok(Box::new(|old, [expected, new]| if old == expected { new } else { old })),
        _ => Err(unsupported()),
    }
}
