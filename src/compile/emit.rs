//! Writes each group of tasks as a step.

use std::collections::HashMap;

use super::domain::Domain;
use super::layout::Layout;
use super::task::{Map, Origin, TaskId, Tasks, View, Work};
use crate::array::DType;
use crate::plan::{Access, BufferId, Instruction, Level, RowProgram, Sink, Step, Value, ValueId};
use crate::primitive::Binary;

/// A group that only stands for a buffer has no step.
pub(super) fn steps(tasks: &mut Tasks, groups: &[Vec<TaskId>]) -> Vec<Option<Step>> {
    // What one group reads of another must be in memory.
    for group in groups {
        let producers = group.iter().flat_map(|&member| tasks.list[member].producers());
        let outside: Vec<_> = producers.filter(|task| group.binary_search(task).is_err()).collect();
        for task in outside {
            tasks.buffer_of(task);
        }
    }
    let step = |group: &Vec<TaskId>| match &tasks.list[group[0]].work {
        Work::Held => None,
        Work::Step(step) => Some(Step::clone(step)),
        _ => Some(Step::Rows(row_program(tasks, group))),
    };
    groups.iter().map(step).collect()
}

fn row_program(tasks: &Tasks, group: &[TaskId]) -> RowProgram {
    let domain = Domain::of(tasks, group).expect("lowering and fusion only make valid groups");
    let [groups, rows, columns] = domain.parts();
    let program = RowProgram { groups, rows, columns, values: Vec::new(), sinks: Vec::new() };
    let mut emitter =
        Emitter { tasks, domain, program, known: HashMap::new(), results: HashMap::new() };
    group.iter().for_each(|&member| emitter.task(member));
    emitter.program
}

struct Emitter<'a> {
    tasks: &'a Tasks,
    domain: Domain,
    program: RowProgram,
    known: HashMap<Value, ValueId>,
    results: HashMap<TaskId, ValueId>,
}

impl Emitter<'_> {
    fn task(&mut self, id: TaskId) {
        let task = &self.tasks.list[id];
        let result = match task.work {
            Work::Map(map) => self.map(map, &task.operands, task.dtype),
            Work::ReduceRows { op, .. } => {
                let x = self.element(&task.operands[0]);
                self.value(Instruction::Reduce(op, x), task.dtype, Level::Row)
            }
            Work::ReduceColumns { op, rows, columns } => {
                let dims = [(task.len / columns, columns as isize), (rows, 0), (columns, 1)];
                let buffer = task.buffer.expect("a column reduction is used outside its group");
                let access = self.access(buffer, &Layout::new(0, dims));
                let x = self.element(&task.operands[0]);
                return self.program.sinks.push(Sink::Columns(access, op, x));
            }
            Work::Place(buffer, ref layout) => {
                let x = self.operand(&task.operands[0]);
                return self.store(buffer, layout, x);
            }
            Work::Held | Work::Step(_) => unreachable!("only fusible tasks are in a row program"),
        };
        self.results.insert(id, result);
        if let Some(buffer) = task.buffer {
            self.store(buffer, &Layout::contiguous(task.len), result);
        }
    }

    fn map(&mut self, map: Map, operands: &[View], dtype: DType) -> ValueId {
        let level = self.domain.level(operands[0].layout.len());
        let mut x = |position: usize| self.operand(&operands[position]);
        let instruction = match map {
            Map::Copy => return x(0),
            Map::Unary(op) => Instruction::Unary(op, x(0)),
            Map::Binary(op) => Instruction::Binary(op, x(0), x(1)),
            Map::Compare(op) => Instruction::Compare(op, x(0), x(1)),
            Map::Select => Instruction::Select(x(0), x(1), x(2)),
            Map::Cast if operands[0].dtype.widened() == dtype => return x(0),
            Map::Cast => Instruction::Cast(dtype, x(0)),
            Map::Check { extent, check } => Instruction::Check { index: x(0), extent, check },
            Map::Gather { stride, extent } => {
                let index = x(1);
                Instruction::Gather { table: self.loaded(&operands[0]), index, stride, extent }
            }
        };
        let value = self.value(instruction, dtype, level);
        // Rounding each result, not only the stored ones, makes fusion invisible in narrow types.
        let may_round = match map {
            Map::Binary(op) => !matches!(op, Binary::Max | Binary::Min),
            _ => matches!(map, Map::Unary(_)),
        };
        match may_round && dtype != dtype.widened() {
            true => self.value(Instruction::Cast(dtype, value), dtype, level),
            false => value,
        }
    }

    fn operand(&mut self, view: &View) -> ValueId {
        let instruction = match view.origin {
            Origin::Task(task) if self.results.contains_key(&task) => return self.results[&task],
            Origin::Task(_) => Instruction::Load(self.loaded(view)),
            Origin::Fill(value) => Instruction::Constant(value),
            Origin::Iota => Instruction::Index(self.domain.affine(&view.layout)),
        };
        // What is the same along a row is fetched once for the row.
        let along_row = self.domain.affine(&view.layout).strides;
        let mut along_row = along_row.iter().rev().take(self.program.columns.len());
        let once = self.domain.has_reduction() && along_row.all(|&stride| stride == 0);
        self.value(instruction, view.dtype, if once { Level::Row } else { Level::Element })
    }

    /// An operand at element level, as a reduction needs, even if it is the same along each row.
    fn element(&mut self, view: &View) -> ValueId {
        let value = self.operand(view);
        match self.program.values[value.0] {
            Value { level: Level::Element, .. } => value,
            Value { dtype, .. } => {
                self.value(Instruction::Cast(dtype, value), dtype, Level::Element)
            }
        }
    }

    fn loaded(&self, view: &View) -> Access {
        let buffer = view.task().and_then(|task| self.tasks.list[task].buffer);
        self.access(buffer.expect("what another group made is in memory"), &view.layout)
    }

    fn access(&self, buffer: BufferId, layout: &Layout) -> Access {
        Access { buffer, position: self.domain.affine(layout) }
    }

    fn store(&mut self, buffer: BufferId, layout: &Layout, value: ValueId) {
        let access = self.access(buffer, layout);
        self.program.sinks.push(match self.domain.level(layout.len()) {
            Level::Element => Sink::Element(access, value),
            Level::Row => Sink::Row(access, value),
        });
    }

    fn value(&mut self, instruction: Instruction, dtype: DType, level: Level) -> ValueId {
        let value = Value { instruction, dtype: dtype.widened(), level };
        *self.known.entry(value).or_insert_with_key(|value| {
            self.program.values.push(value.clone());
            ValueId(self.program.values.len() - 1)
        })
    }
}
