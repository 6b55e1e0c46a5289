//! When, and how often, each value of a program is computed.

use super::online::{self, Known};
use super::reduction::{RowReduction, Scope};
use super::vectors::Vectors;
use crate::plan::{Affine, Instruction, RowProgram, Sink, ValueId};

/// One trip along a row.
#[derive(Debug, Default)]
pub(super) struct Pass {
    pub reductions: Vec<RowReduction>,
    /// Indices of element and column sinks.
    pub sinks: Vec<usize>,
    /// What those need, with any checks, apart from outer values. In dependency order.
    pub values: Vec<ValueId>,
}

impl Pass {
    pub fn is_empty(&self) -> bool {
        self.reductions.is_empty() && self.sinks.is_empty() && self.values.is_empty()
    }
}

pub(super) struct Flow {
    pub scopes: Vec<Scope>,
    /// The first pass in which each value can be had.
    pub stages: Vec<usize>,
    /// One for each stage. The last is empty if it would only have row values to store.
    pub passes: Vec<Pass>,
}

impl Flow {
    /// A thread's slots differ along the axes from `first_slot_axis` on. `online` saves a pass
    /// for softmax, variances and their gradients, at the cost of some arithmetic.
    pub fn new(
        program: &RowProgram,
        vectors: &Vectors,
        first_slot_axis: usize,
        online: bool,
    ) -> Self {
        let scope_of = |Affine { strides, .. }: &Affine| match strides[first_slot_axis..] {
            [.., stride] if stride != 0 && vectors.width > 1 => Scope::Lane,
            ref strides if strides.iter().any(|&stride| stride != 0) => Scope::Slot,
            _ => Scope::Outer,
        };
        let mut flow = Self { scopes: Vec::new(), stages: Vec::new(), passes: Vec::new() };
        let mut reductions = Vec::new();
        for (id, value) in program.values.iter().enumerate() {
            let operands = value.instruction.operands();
            let scope = operands.iter().map(|x| flow.scopes[x.0]).fold(Scope::Outer, Scope::max);
            let stage = operands.iter().map(|x| flow.stages[x.0]).fold(0, usize::max);
            let (scope, stage) = match &value.instruction {
                Instruction::Load(access) => (scope_of(&access.position), 0),
                Instruction::Index(position) => (scope_of(position), 0),
                Instruction::Gather { table, .. } => (scope.max(scope_of(&table.position)), stage),
                &Instruction::Reduce(kind, operand) => {
                    let plain = RowReduction {
                        result: ValueId(id),
                        kind,
                        operand,
                        weights: Vec::new(),
                        cotangent: None,
                        scale: None,
                        online: None,
                    };
                    let known = Known { scopes: &flow.scopes, stages: &flow.stages };
                    let reduction = if online {
                        online::in_earlier_pass(&known, program, &plain).unwrap_or(plain)
                    } else {
                        plain
                    };
                    let stage = reduction.result_stage(&flow.stages);
                    reductions.push(reduction);
                    (Scope::Outer, stage)
                }
                Instruction::Constant(_)
                | Instruction::Unary(..)
                | Instruction::Binary(..)
                | Instruction::Compare(..)
                | Instruction::Select(..)
                | Instruction::Cast(..)
                | Instruction::Check { .. } => (scope, stage),
            };
            flow.scopes.push(scope);
            flow.stages.push(stage);
        }
        flow.passes = flow.assign(program, reductions);
        flow
    }

    fn assign(&self, program: &RowProgram, reductions: Vec<RowReduction>) -> Vec<Pass> {
        let stage = |id: ValueId| self.stages[id.0];
        let count = self.stages.iter().max().map_or(1, |last| last + 1);
        let mut passes: Vec<Pass> = (0..count).map(|_| Pass::default()).collect();
        let mut roots = vec![Vec::new(); count];
        for reduction in reductions {
            let pass = reduction.pass(&self.stages);
            roots[pass].extend(reduction.inputs());
            passes[pass].reductions.push(reduction);
        }
        for (id, value) in program.values.iter().enumerate() {
            if matches!(value.instruction, Instruction::Check { .. })
                && self.scopes[id] != Scope::Outer
            {
                roots[self.stages[id]].push(ValueId(id));
            }
        }

        // A store may overwrite what was loaded, so none comes before the last pass that loads.
        let point_sinks =
            program.sinks.iter().enumerate().filter(|(_, s)| !matches!(s, Sink::Row(..)));
        let last_busy = roots.iter().rposition(|roots| !roots.is_empty()).unwrap_or(0);
        let sink_stages = point_sinks.clone().map(|(_, sink)| stage(sink.value()));
        let last = sink_stages.fold(last_busy, usize::max);
        for (index, sink) in point_sinks {
            let pass = if let Sink::Element(..) = sink { last } else { stage(sink.value()) };
            passes[pass].sinks.push(index);
            roots[pass].push(sink.value());
        }
        for (pass, roots) in passes.iter_mut().zip(roots) {
            pass.values = self.ancestry(program, roots);
        }
        passes
    }

    /// `roots` and all that they are computed from, apart from outer values, in dependency order.
    pub fn ancestry(&self, program: &RowProgram, mut roots: Vec<ValueId>) -> Vec<ValueId> {
        let mut needed = vec![false; program.values.len()];
        while let Some(id) = roots.pop() {
            if self.scopes[id.0] != Scope::Outer && !needed[id.0] {
                needed[id.0] = true;
                roots.extend(program.values[id.0].instruction.operands());
            }
        }
        (0..needed.len()).filter(|&id| needed[id]).map(ValueId).collect()
    }

    /// The outer values that become available at this stage.
    pub fn outer(&self, stage: usize) -> impl Iterator<Item = ValueId> {
        let is_due = move |&id: &usize| self.scopes[id] == Scope::Outer && self.stages[id] == stage;
        (0..self.scopes.len()).filter(is_due).map(ValueId)
    }

    pub fn reductions(&self) -> impl Iterator<Item = &RowReduction> {
        self.passes.iter().flat_map(|pass| &pass.reductions)
    }

    /// How many times the row is walked.
    pub fn trips(&self) -> usize {
        self.passes.iter().filter(|pass| !pass.is_empty()).count()
    }
}
