//! `x = select(a flag for each row, x, 0)` in place, which need touch only the rows that change.
//!
//! That is how a clipped sum drops an example, and usually it drops none.

use super::template::{THREADS, Template};
use crate::backend::cuda::lowering::Lowering;
use crate::backend::cuda::source::files;
use crate::error::Result;
use crate::plan::{Access, Home, Instruction, Region, RowProgram, Sink, ValueId};

/// The most elements that a thread zeroes.
const STEPS: usize = 64;
/// A shorter row would leave most of its block idle.
const LEAST_LEN: usize = THREADS / 2;

pub(super) struct ZeroRows {
    input: Region,
    result: Region,
    flags: Region,
    rows: usize,
    len: usize,
    /// The flag of a row that becomes zero.
    dropped: bool,
}

impl ZeroRows {
    /// Recognises a program that does this and nothing else.
    pub fn of(lowering: &Lowering, program: &RowProgram) -> Option<Self> {
        let [rows, len] = program.extents()[..] else { return None };
        let [Sink::Element(store, result)] = &program.sinks[..] else { return None };
        // Two loads, a constant and the select.
        if program.values.len() != 4 {
            return None;
        }
        let instruction = |id: ValueId| &program.values[id.0].instruction;
        let &Instruction::Select(flag, a, b) = instruction(*result) else { return None };
        let (flags, load, constant, dropped) = match [flag, a, b].map(instruction) {
            [
                Instruction::Load(flags),
                Instruction::Load(load),
                Instruction::Constant(constant),
            ] => (flags, load, constant, false),
            [
                Instruction::Load(flags),
                Instruction::Constant(constant),
                Instruction::Load(load),
            ] => (flags, load, constant, true),
            _ => return None,
        };
        let [old, new] = [load, store].map(|access| &lowering.buffers[access.buffer.0]);
        let is_in_place = matches!((&old.home, &new.home), (Home::Arena(a), Home::Arena(b)) if a == b)
            && (old.dtype, old.len) == (new.dtype, new.len)
            && load.position == store.position;
        let suits = is_in_place
            && constant.to_f64().to_bits() == 0
            && store.position.strides == [len as isize, 1]
            && flags.position.strides == [1, 0]
            && len >= LEAST_LEN;
        if !suits {
            return None;
        }
        let start =
            |access: &Access| Region { buffer: access.buffer, offset: access.position.offset };
        Some(Self {
            input: start(load),
            result: start(store),
            flags: start(flags),
            rows,
            len,
            dropped,
        })
    }

    pub fn lower(self, lowering: &mut Lowering) -> Result<()> {
        let Self { input, result, flags, rows, len, dropped } = self;
        let blocks = len.div_ceil(STEPS * THREADS);
        if result.buffer != input.buffer {
            lowering.alias(result.buffer, input.buffer);
        }
        let arguments =
            [result.into(), flags.into(), len.into(), blocks.into(), usize::from(dropped).into()];
        let reach = rows * len + blocks * THREADS;
        Template::new(files::ZERO_ROWS, lowering.dtype(result.buffer), reach).launch(
            lowering,
            rows * blocks * THREADS,
            &arguments,
        )
    }
}
