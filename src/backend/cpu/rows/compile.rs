//! Translates a row program into passes of tile operations.

use std::collections::HashMap;

use super::code::{Action, Op, Pass, Place, Totals};
use super::kernels::{self, Kernel};
use super::stages::{Role, Stage, stages};
use super::tiling::{Spread, Tiling, WIDE};
use super::{lookahead, placement, reductions};
use crate::array::{Convert, DType, Scalar, with_element};
use crate::backend::cpu::schedule::Lowering;
use crate::plan::{Access, Affine, Instruction, Level, RowProgram, Sink, ValueId};

/// `totals` has an entry for each [`Sink::Columns`], in order.
pub(super) fn compile(
    lowering: &Lowering,
    program: &RowProgram,
    tiling: &Tiling,
    totals: &[Totals],
    may_keep: bool,
) -> Vec<Pass> {
    let (stages, kept) = stages(program, tiling, may_keep);
    let in_head = |&id: &usize| tiling.columns.count > 1 && program.values[id].level == Level::Row;
    let mut spreads = HashMap::new();
    let mut passes = Vec::new();
    for (index, Stage { roles, reductions }) in stages.iter().enumerate() {
        let known = vec![usize::MAX; roles.len()];
        let expanded = HashMap::new();
        let mut emitter = Emitter { lowering, program, tiling, ops: Vec::new(), known, expanded };
        let (head, body): (Vec<_>, Vec<_>) =
            (0..roles.len()).filter(|&id| roles[id] != Role::Unused).partition(in_head);
        head.iter().for_each(|&id| emitter.value(id, roles[id], &mut spreads));
        let head = emitter.ops.len();
        body.iter().for_each(|&id| emitter.value(id, roles[id], &mut spreads));
        for &(slot, id) in reductions {
            emitter.value(id, Role::Computed, &mut spreads);
            emitter.ops[emitter.known[id]].place = Place::Partials(slot);
        }
        if index + 1 == stages.len() {
            emitter.sinks(totals);
        }
        let sweeps = !reductions.is_empty()
            || !body.is_empty()
            || program.sinks.iter().any(|sink| !matches!(sink, Sink::Row(..)));
        let mut pass = Pass { ops: emitter.ops, head, sweeps, registers: kept, ..Pass::default() };
        placement::place(&mut pass, tiling, lowering);
        passes.push(pass);
    }
    lookahead::plan(&mut passes, tiling, lowering);
    passes
}

/// Builds the ops of one pass. Each is given a placeholder register, for [`placement`] to settle.
struct Emitter<'a> {
    lowering: &'a Lowering<'a>,
    program: &'a RowProgram,
    tiling: &'a Tiling,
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

    /// `kept` has the spread of each value that has been kept.
    fn value(&mut self, id: usize, role: Role, kept: &mut HashMap<usize, Spread>) {
        let dtype = self.dtype(ValueId(id));
        let op = match (role, &self.program.values[id].instruction) {
            (Role::Recalled(first), _) => self.present(Place::Kept(first), dtype.size(), kept[&id]),
            (Role::Finished(slot), &Instruction::Reduce(reduction, _)) => {
                let partials = self.present(Place::Partials(slot), dtype.size(), self.per_row());
                let finish = Action::Finish(reductions::kernel(reduction, dtype));
                self.push(finish, &[partials], dtype.size(), self.per_row())
            }
            _ => self.compute(id),
        };
        if let Role::Kept(first) = role {
            self.ops[op].place = Place::Kept(first);
            kept.insert(id, self.ops[op].spread);
        }
        self.known[id] = op;
    }

    fn compute(&mut self, id: usize) -> usize {
        let dtype = self.dtype(ValueId(id));
        match self.program.values[id].instruction {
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
            Instruction::Select(condition, a, b) if self.chooses_rows(condition, [a, b]) => {
                let operands = [condition, a, b].map(|value| self.known[value.0]);
                self.push(Action::Choose, &operands, dtype.size(), self.union(&operands))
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
            Instruction::Reduce(reduction, x) => {
                let operand = self.expand(self.known[x.0], self.tiling.full());
                let action = Action::Reduce(reductions::kernel(reduction, dtype));
                self.push(action, &[operand], dtype.size(), self.per_row())
            }
        }
    }

    fn load(&mut self, access: &Access) -> usize {
        let strides = &access.position.strides;
        let (size, spread) = (self.stored(access).size(), self.tiling.spread(strides));
        match self.tiling.pitch_in_place(strides) {
            Some(pitch) => self.present(Place::Memory(access.clone(), pitch), size, spread),
            None => match self.tiling.scattered_offsets(strides) {
                Some(offsets) => {
                    self.push(Action::Pick(access.clone(), offsets), &[], size, spread)
                }
                None => self.push(Action::Load(access.clone()), &[], size, spread),
            },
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

    fn union(&self, ops: &[usize]) -> Spread {
        ops.iter().fold(Spread::default(), |all, &op| all.union(self.ops[op].spread))
    }

    /// Whether a select takes long rows whole, from one side or the other.
    fn chooses_rows(&self, condition: ValueId, sides: [ValueId; 2]) -> bool {
        let varies = |value: ValueId| self.ops[self.known[value.0]].spread.columns;
        self.tiling.columns.len >= WIDE && !varies(condition) && sides.into_iter().any(varies)
    }

    fn map(&mut self, kernel: Kernel, values: &[ValueId], dtype: DType) -> usize {
        let mut operands: Vec<usize> = values.iter().map(|value| self.known[value.0]).collect();
        let spread = self.union(&operands);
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

    /// Stores come after everything else, as they may overwrite what the program loads.
    fn sinks(&mut self, totals: &[Totals]) {
        let full = self.tiling.full();
        let mut totals = totals.iter();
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
