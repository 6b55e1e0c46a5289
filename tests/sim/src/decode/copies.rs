//! `cp.async`, which copies from global to shared memory in the background, and its waits.

use super::instruction::Decoder;
use crate::error::{Result, ensure, fail};
use crate::machine::program::{Action, AsyncCopy, Copying, SourceSize};
use crate::machine::registers::WARP;
use crate::ptx::{Operand, Type};

impl Decoder<'_, '_, '_> {
    pub fn copying(&mut self) -> Result<Action> {
        self.require(&["async"])?;
        self.require_architecture(80)?;
        let copying = match self.require(&["ca", "cg", "commit_group", "wait_group", "wait_all"])? {
            "commit_group" => Copying::Commit,
            "wait_group" => Copying::WaitGroup(self.literal(0)?),
            "wait_all" => Copying::WaitAll,
            cache => Copying::Start(self.async_copy(cache)?),
        };
        Ok(Action::Copying(Box::new(copying)))
    }

    fn async_copy(&mut self, cache: &str) -> Result<AsyncCopy> {
        let bytes = self.literal(2)? as usize;
        let is_legal = bytes == 16 || cache == "ca" && matches!(bytes, 4 | 8);
        ensure!(is_legal, InvalidPtx, "`.{cache}` cannot copy {bytes} bytes");
        self.require(&["shared", "shared::cta"])?;
        self.require(&["global"])?;
        self.builder.uses.shared_widths.insert(bytes);
        let (target, source) = (self.bracketed_address(0)?.0, self.bracketed_address(1)?.0);

        self.take_any(&["L2::64B", "L2::128B", "L2::256B"]);
        // A cache policy comes last, and only affects timing.
        let operands = self.operands.len() - usize::from(self.take("L2::cache_hint"));
        let size = match operands {
            3 => SourceSize::Bytes(self.builder.constant(bytes as u64, Type::U32)),
            4 => match self.source(3, Type::U32) {
                Ok(register) => SourceSize::Bytes(register),
                Err(_) => SourceSize::Ignored(self.condition(self.operand(3)?)?),
            },
            _ => fail!(InvalidPtx, "wrong number of operands"),
        };
        Ok(AsyncCopy { target, source, bytes, size })
    }

    /// `createpolicy`, whose result is opaque and only affects timing.
    pub fn cache_policy(&mut self) -> Result {
        self.require(&["fractional", "range"])?;
        self.ignore_starting_with("L2::");
        self.require(&["b64"])?;
        let target = self.target(Type::U64)?;
        self.step(move |registers, mask| registers.set(target, mask, [0u64; WARP]));
        Ok(())
    }

    fn literal(&self, index: usize) -> Result<u32> {
        match *self.operand(index)? {
            Operand::Integer(value @ 0..=0xffff) => Ok(value as u32),
            ref operand => fail!(InvalidPtx, "expected a small constant but found {operand:?}"),
        }
    }
}
