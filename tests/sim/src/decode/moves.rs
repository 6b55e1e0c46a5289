//! `mov` in its many roles, and conversions between kinds of address.

use std::sync::LazyLock;
use std::time::Instant;

use super::function::Symbol;
use super::instruction::{Decoder, unsupported};
use crate::error::{Result, ensure};
use crate::machine::program::Address;
use crate::machine::registers::{Register, WARP, each_lane, mask_where};
use crate::machine::window;
use crate::ptx::{Operand, Space, Type};

impl<'a> Decoder<'_, 'a, '_> {
    pub fn mov(&mut self) -> Result {
        let element = self.element()?;
        match (self.operand(0)?, self.operand(1)?) {
            _ if element == Type::Predicate => return self.predicate_logic(),
            (Operand::List(targets), _) => return self.unpack(element, targets),
            (_, Operand::List(sources)) => return self.pack(element, sources),
            (_, Operand::Name("%clock" | "%clock64" | "%globaltimer", 0)) => {
                static START: LazyLock<Instant> = LazyLock::new(Instant::now);
                let target = self.target(element)?;
                self.step(move |registers, mask| {
                    registers.set_raw(
                        target,
                        element,
                        mask,
                        [START.elapsed().as_nanos() as u64; WARP],
                    );
                });
                return Ok(());
            }
            (_, source @ Operand::Name(name, _))
                if matches!(self.builder.lookup(name)?, Symbol::Stack(_)) =>
            {
                let address = self.address(source)?.0;
                return self.take_address(element, address);
            }
            _ => {}
        }
        let (target, source) = (self.target(element)?, self.source(1, element)?);
        self.copy(element, target, source);
        Ok(())
    }

    fn copy(&mut self, element: Type, target: Register, source: Register) {
        if element.bits() == 64 {
            self.step(move |registers, mask| {
                registers.set_row(target, mask, *registers.row(source));
                registers.set_row(target.high(), mask, *registers.row(source.high()));
            });
        } else {
            self.step(move |registers, mask| {
                registers.set_row(target, mask, *registers.row(source))
            });
        }
    }

    fn pack(&mut self, element: Type, sources: &[Operand<'a>]) -> Result {
        let (target, bits) = (self.target(element)?, part_bits(element, sources.len())?);
        let sources = sources.iter().map(|source| self.value(source, Type::U32));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        self.step(move |registers, mask| {
            let packed = sources.iter().rev().fold([0; WARP], |packed, &source| {
                let part = registers.row(source);
                each_lane(|lane| {
                    packed[lane] << bits | u64::from(part[lane] & u32::MAX >> (32 - bits))
                })
            });
            registers.set_raw(target, element, mask, packed);
        });
        Ok(())
    }

    fn unpack(&mut self, element: Type, targets: &[Operand<'a>]) -> Result {
        let (source, bits) = (self.source(1, element)?, part_bits(element, targets.len())?);
        for (target, start) in targets.iter().zip((0..).step_by(bits as usize)) {
            let target = self.named_register(target, Type::U32)?.0;
            let row = if start < 32 { source } else { source.high() };
            self.map(target, row, move |word: u32| word >> (start % 32));
        }
        Ok(())
    }

    pub fn convert_address(&mut self) -> Result {
        let space = self.take_with(Space::named).ok_or_else(unsupported)?;
        let mut address = self.address(self.operand(1)?)?.0;
        if self.name == "isspacep" {
            let target = self.target(Type::Predicate)?;
            self.step(move |registers, mask| {
                let addresses = address.lanes(registers);
                let inside = mask_where(|lane| crate::machine::space_of(addresses[lane]) == space);
                registers.set_predicate(target, mask, inside);
            });
            return Ok(());
        }
        let (element, window) = (self.element()?, window(space) as i64);
        address.offset = address.offset.wrapping_add(if self.take("to") {
            window.wrapping_neg()
        } else {
            window
        });
        self.take_address(element, address)
    }

    fn take_address(&mut self, element: Type, address: Address) -> Result {
        let (target, [low, high]) = (self.target(element)?, address.base);
        if address.offset == 0 && high == low.high() {
            self.copy(element, target, low);
        } else {
            self.step(move |registers, mask| {
                registers.set_raw(target, element, mask, address.lanes(registers))
            });
        }
        Ok(())
    }
}

fn part_bits(element: Type, parts: usize) -> Result<u32> {
    ensure!(
        matches!(parts, 2 | 4) && element.bytes() >= parts,
        InvalidPtx,
        "{element:?} has no {parts} parts"
    );
    Ok(element.bits() / parts as u32)
}
