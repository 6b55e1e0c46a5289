//! Translates a row program into passes of tile operations.

use std::collections::HashMap;

use super::code::{Action, Op, Pass, Place, Totals};
use super::kernels::{self, Kernel};
use super::tiling::{Spread, Tiling, WIDE};
use super::{placement, reductions};
use crate::array::{Convert, DType, Scalar, with_element};
use crate::backend::cpu::schedule::Lowering;
use crate::plan::{Access, Affine, Instruction, Level, RowProgram, Sink, ValueId};

/// `totals` has an entry for each [`Sink::Columns`], in order.
pub(super) fn compile(
    lowering: &Lowering,
    program: &RowProgram,
    tiling: &Tiling,
    totals: &[Totals],
) -> Vec<Pass> {
    let values = &program.values;
    let staged = tiling.columns.count > 1;
    let is_staged = |id: usize| staged && matches!(values[id].instruction, Instruction::Reduce(..));
    // A value's stage is the number of passes that must end before it is known.
    let mut stages: Vec<usize> = Vec::with_capacity(values.len());
    for (id, value) in values.iter().enumerate() {
        let latest = value.instruction.operands().iter().map(|operand| stages[operand.0]).max();
        stages.push(latest.unwrap_or(0) + usize::from(is_staged(id)));
    }
    let slots: Vec<usize> = (0..values.len()).filter(|&id| is_staged(id)).collect();
    let last = stages.iter().copied().max().unwrap_or(0);

    let mut unchecked: Vec<bool> =
        values.iter().map(|value| matches!(value.instruction, Instruction::Check { .. })).collect();
    let compile_pass = |stage: usize| {
        let reductions = slots.iter().enumerate().filter(|&(_, &id)| stages[id] == stage + 1);
        let mut needed = vec![false; values.len()];
        for (_, &id) in reductions.clone() {
            needed[values[id].instruction.operands()[0].0] = true;
        }
        if stage == last {
            needed.copy_from_slice(&unchecked);
            program.sinks.iter().for_each(|sink| needed[sink.value().0] = true);
        }
        for id in (0..values.len()).rev() {
            if needed[id] && !is_staged(id) {
                values[id].instruction.operands().iter().for_each(|it| needed[it.0] = true);
                unchecked[id] = false;
            }
        }

        let (known, expanded) = (vec![usize::MAX; values.len()], HashMap::new());
        let mut emitter =
            Emitter { lowering, program, tiling, slots: &slots, ops: Vec::new(), known, expanded };
        let in_head = |id: usize| staged && values[id].level == Level::Row;
        (0..values.len()).filter(|&id| needed[id] && in_head(id)).for_each(|id| emitter.value(id));
        let head = emitter.ops.len();
        (0..values.len()).filter(|&id| needed[id] && !in_head(id)).for_each(|id| emitter.value(id));
        for (slot, &id) in reductions {
            let partial = emitter.reduce(id);
            emitter.ops[partial].place = Place::Partials(slot);
        }
        if stage == last {
            emitter.sinks(totals);
        }
        let sweeps = stage < last
            || (0..values.len()).any(|id| needed[id] && !in_head(id))
            || program.sinks.iter().any(|sink| !matches!(sink, Sink::Row(..)));
        let mut pass = Pass { ops: emitter.ops, head, sweeps, registers: 0 };
        placement::place(&mut pass, tiling, lowering);
        pass
    };
    (0..=last).map(compile_pass).collect()
}

/// Builds the ops of one pass. Each is given a placeholder register, for [`placement`] to settle.
struct Emitter<'a> {
    lowering: &'a Lowering<'a>,
    program: &'a RowProgram,
    tiling: &'a Tiling,
    /// The reductions that are finished from partial results.
    slots: &'a [usize],
    ops: Vec<Op>,
    /// The op that gives each value.
    known: Vec<usize>,
    expanded: HashMap<(usize, Spread), usize>,
}

impl Emitter<'_> {
    fn push(&mut self, action: Action, operands: &[usize], size: usize, spread: Spread) -> usize {
        let place = match action {
            Action::Accumulate(..) | Action::Store(_) | Action::StoreOnce(_) => Place::Nowhere,
            _ => Place::Register(0),
        };
        self.ops.push(Op { action, operands: operands.to_vec(), size, spread, place });
        self.ops.len() - 1
    }

    fn present(&mut self, place: Place, size: usize, spread: Spread) -> usize {
        self.ops.push(Op { action: Action::Present, operands: Vec::new(), size, spread, place });
        self.ops.len() - 1
    }

    fn dtype(&self, value: ValueId) -> DType {
        self.program.values[value.0].dtype
    }

    fn stored(&self, access: &Access) -> DType {
        self.lowering.buffer(access.buffer).dtype
    }

    /// The spread of a value that differs from row to row only.
    fn per_row(&self) -> Spread {
        Spread { columns: false, ..self.tiling.full() }
    }

    fn value(&mut self, id: usize) {
        let dtype = self.dtype(ValueId(id));
        self.known[id] = match self.program.values[id].instruction {
            Instruction::Constant(scalar) => {
                self.present(Place::Constant(bits(scalar, dtype)), dtype.size(), Spread::default())
            }
            Instruction::Load(ref access) => {
                let loaded = self.load(access);
                self.convert(loaded, self.stored(access), dtype)
            }
            Instruction::Index(ref position) => {
                self.index(position, self.tiling.spread(&position.strides))
            }
            Instruction::Gather { ref table, index, stride, extent } => {
                let gathered = self.gather(table, self.known[index.0], stride, extent);
                self.convert(gathered, self.stored(table), dtype)
            }
            Instruction::Unary(op, x) => self.map(kernels::unary(op, dtype), &[x], dtype),
            Instruction::Binary(op, a, b) => self.map(kernels::binary(op, dtype), &[a, b], dtype),
            Instruction::Compare(op, a, b) => {
                self.map(kernels::compare(op, self.dtype(a)), &[a, b], dtype)
            }
            Instruction::Select(condition, a, b) => {
                self.map(kernels::select(dtype), &[condition, a, b], dtype)
            }
            Instruction::Cast(to, x) => {
                let narrowed = self.convert(self.known[x.0], self.dtype(x), to);
                self.convert(narrowed, to, dtype)
            }
            Instruction::Check { index, extent, check } => {
                let index = self.known[index.0];
                self.push(
                    Action::Check { extent, check },
                    &[index],
                    dtype.size(),
                    self.ops[index].spread,
                )
            }
            Instruction::Reduce(reduction, _) => match self.slots.binary_search(&id) {
                Ok(slot) => {
                    let partials =
                        self.present(Place::Partials(slot), dtype.size(), self.per_row());
                    let finish = Action::Finish(reductions::kernel(reduction, dtype));
                    self.push(finish, &[partials], dtype.size(), self.per_row())
                }
                Err(_) => self.reduce(id),
            },
        };
    }

    fn load(&mut self, access: &Access) -> usize {
        let strides = &access.position.strides;
        let (size, spread) = (self.stored(access).size(), self.tiling.spread(strides));
        match self.tiling.pitch_in_place(strides) {
            Some(pitch) => self.present(Place::Memory(access.clone(), pitch), size, spread),
            None => self.push(Action::Load(access.clone()), &[], size, spread),
        }
    }

    fn index(&mut self, position: &Affine, spread: Spread) -> usize {
        self.push(Action::Index(position.clone()), &[], DType::I64.size(), spread)
    }

    fn gather(&mut self, table: &Access, index: usize, stride: isize, extent: usize) -> usize {
        let strides = &table.position.strides;
        let spread = self.tiling.spread(strides).union(self.ops[index].spread);
        let whole_rows =
            !self.ops[index].spread.columns && self.tiling.columns.step(strides) == Some(1);
        let lookups = Spread { columns: spread.columns && !whole_rows, ..spread };
        let operands = [self.index(&table.position, lookups), self.expand(index, lookups)];
        let action = Action::Gather { table: table.buffer, stride, extent };
        self.push(action, &operands, self.stored(table).size(), spread)
    }

    fn map(&mut self, kernel: Kernel, values: &[ValueId], dtype: DType) -> usize {
        let mut operands: Vec<usize> = values.iter().map(|value| self.known[value.0]).collect();
        let spread =
            operands.iter().fold(Spread::default(), |all, &op| all.union(self.ops[op].spread));
        for (position, operand) in operands.iter_mut().enumerate() {
            let own = self.ops[*operand].spread;
            let is_condition = values.len() == 3 && position == 0;
            let by_rows = spread.columns && self.tiling.columns.len >= WIDE;
            let usable = if is_condition {
                by_rows && own.columns
            } else {
                by_rows || own == Spread::default()
            };
            if !usable {
                *operand = self.expand(*operand, spread);
            }
        }
        self.push(Action::Map(kernel), &operands, dtype.size(), spread)
    }

    fn expand(&mut self, op: usize, spread: Spread) -> usize {
        if self.ops[op].spread == spread {
            return op;
        }
        if let Some(&expanded) = self.expanded.get(&(op, spread)) {
            return expanded;
        }
        let expanded = self.push(Action::Expand, &[op], self.ops[op].size, spread);
        self.expanded.insert((op, spread), expanded);
        expanded
    }

    /// Casts by way of the widened types, as [`Scalar::cast`] does.
    fn convert(&mut self, mut op: usize, from: DType, to: DType) -> usize {
        for step in [from, from.widened(), to.widened(), to].windows(2) {
            if from != to && step[0] != step[1] {
                let action = Action::Map(kernels::convert(step[0], step[1]));
                op = self.push(action, &[op], step[1].size(), self.ops[op].spread);
            }
        }
        op
    }

    fn reduce(&mut self, id: usize) -> usize {
        let Instruction::Reduce(reduction, x) = self.program.values[id].instruction else {
            unreachable!("only reductions are passed")
        };
        let operand = self.expand(self.known[x.0], self.tiling.full());
        let action = Action::Reduce(reductions::kernel(reduction, self.dtype(x)));
        self.push(action, &[operand], self.dtype(x).size(), self.per_row())
    }

    /// Stores come after everything else, as they may overwrite what the program loads.
    fn sinks(&mut self, totals: &[Totals]) {
        let (full, mut totals) = (self.tiling.full(), totals.iter());
        let mut stores = Vec::new();
        for sink in &self.program.sinks {
            let (op, dtype) = (self.known[sink.value().0], self.dtype(sink.value()));
            let (action, spread) = match sink {
                Sink::Columns(_, reduction, _) => {
                    let totals = totals.next().expect("each column sink has totals").clone();
                    let action = Action::Accumulate(reductions::kernel(*reduction, dtype), totals);
                    let operand = self.expand(op, full);
                    self.push(action, &[operand], dtype.size(), full);
                    continue;
                }
                Sink::Element(access, _) => (Action::Store(access.clone()), full),
                Sink::Row(access, _) => (Action::StoreOnce(access.clone()), self.per_row()),
            };
            stores.push((action, self.convert(op, dtype, self.stored(sink.access())), spread));
        }
        for (action, operand, spread) in stores {
            self.push(action, &[operand], self.ops[operand].size, spread);
        }
    }
}

/// A word whose first bytes are the scalar as a `dtype`.
fn bits(scalar: Scalar, dtype: DType) -> u64 {
    let mut bytes = [0; 8];
    with_element!(dtype, T => {
        bytes[..dtype.size()].copy_from_slice(bytemuck::bytes_of(&T::from_scalar(scalar)));
    });
    u64::from_ne_bytes(bytes)
}
