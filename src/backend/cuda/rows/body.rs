//! The statements that all row kernels share.
//!
//! A kernel defines `live`, false for a thread with no row, and gives a slot header: statements
//! that set the counters for slot `k`, and `mask`, which says which of its lanes `j` are inside.
//! Threads outside the domain still compute, on zeros, so as to take part in every barrier.

use std::collections::HashMap;

use super::code::{Code, emit};
use super::flow::{Flow, Scope};
use super::signature::Signature;
use super::vectors::Vectors;
use crate::backend::cuda::lower::{Argument, Grid, Lowering};
use crate::backend::cuda::source::{self, Source, c_type};
use crate::error::{Result, error};
use crate::plan::{Access, Home, Instruction, RowProgram, Sink, ValueId};
use crate::primitive::Reduction;

/// Every driver takes 4 KiB of parameters, and none of ours is over 8 bytes.
const MAX_PARAMETERS: usize = 512;

pub(super) struct Body<'a> {
    pub lowering: &'a mut Lowering,
    pub program: &'a RowProgram,
    pub flow: &'a Flow,
    pub vectors: &'a Vectors,
    pub signature: Signature,
    pub code: Code,
    /// Loads that have been copied to shared memory, and the expression that reads each back.
    pub copies: HashMap<ValueId, String>,
}

impl<'a> Body<'a> {
    pub fn new(
        lowering: &'a mut Lowering,
        program: &'a RowProgram,
        flow: &'a Flow,
        vectors: &'a Vectors,
        signature: Signature,
    ) -> Self {
        let (code, copies) = (Code::default(), HashMap::new());
        Self { lowering, program, flow, vectors, signature, code, copies }
    }

    pub fn c_type(&self, id: ValueId) -> &'static str {
        c_type(self.program.values[id.0].dtype)
    }

    pub fn define_outer(&mut self, id: ValueId) {
        let expression = self.expression(id);
        emit!(self, "const {} v{} = {expression};", self.c_type(id), id.0);
    }

    /// Computes `values` for one chunk, and runs `finish` at the end of each slot.
    pub fn chunk(&mut self, header: &str, values: &[ValueId], finish: impl FnOnce(&mut Self)) {
        for &id in values {
            let lanes = if self.flow.scopes[id.0] == Scope::Lane { "[WIDTH]" } else { "" };
            emit!(self, "{} v{}[SLOTS]{lanes};", self.c_type(id), id.0);
        }
        let reads = values.iter().copied().filter(|id| {
            let instruction = &self.program.values[id.0].instruction;
            matches!(instruction, Instruction::Load(_) | Instruction::Gather { .. })
        });
        let for_reads = self.flow.ancestry(self.program, reads.collect());
        let (early, late): (Vec<_>, Vec<_>) = values.iter().partition(|id| for_reads.contains(id));
        if !early.is_empty() {
            self.each_slot(header, |body| body.compute(&early));
        }
        self.each_slot(header, |body| {
            body.compute(&late);
            finish(body);
        });
    }

    pub fn each_slot(&mut self, header: &str, statements: impl FnOnce(&mut Self)) {
        emit!(self, "UNROLLED(k, SLOTS) {{\n{header}");
        statements(self);
        emit!(self, "}}");
    }

    fn compute(&mut self, values: &[ValueId]) {
        let mut by_lane = Vec::new();
        for &id in values {
            if let Some(address) = self.vector_address(id) {
                emit!(self, "load(v{}[k], {address}, mask);", id.0);
                continue;
            }
            let expression = self.copies.get(&id).cloned().unwrap_or_else(|| self.expression(id));
            let statement = format!("{} = {expression};", self.name(id));
            match self.flow.scopes[id.0] {
                Scope::Lane => by_lane.push(statement),
                _ => self.code.add(&statement),
            }
        }
        if !by_lane.is_empty() {
            emit!(self, "UNROLLED(j, WIDTH) {{\n{}\n}}", by_lane.join("\n"));
        }
    }

    /// Where a value's vector is, if it can be loaded whole.
    fn vector_address(&mut self, id: ValueId) -> Option<String> {
        match self.program.values[id.0].instruction {
            Instruction::Load(ref access) if !self.copies.contains_key(&id) => self.address(access),
            Instruction::Gather { ref table, index, stride, extent }
                if self.flow.scopes[index.0] != Scope::Lane
                    && stride % self.vectors.width as isize == 0 =>
            {
                let address = self.address(table)?;
                Some(format!("{address} + {}", self.gather_step(index, stride, extent)))
            }
            _ => None,
        }
    }

    fn address(&mut self, access: &Access) -> Option<String> {
        self.vectors.are_aligned(&access.position).then(|| {
            format!("{} + {}", self.pointer(access), self.position(&access.position, Scope::Slot))
        })
    }

    /// Opens a block in which the array `lanes` holds `expression` for each lane.
    pub fn open_lanes(&mut self, c_type: &str, expression: &str) {
        emit!(self, "{{\n{c_type} lanes[WIDTH];\nUNROLLED(j, WIDTH) lanes[j] = {expression};");
    }

    /// Stores the array `lanes`.
    pub fn store_lanes(&mut self, access: &Access) {
        let gate = if self.is_gated(access) { "if (healthy) " } else { "" };
        if let Some(address) = self.address(access) {
            emit!(self, "{gate}store({address}, lanes, mask);");
        } else {
            let (pointer, position) =
                (self.pointer(access), self.position(&access.position, Scope::Lane));
            emit!(
                self,
                "UNROLLED(j, WIDTH) {gate}if (mask.has(j)) convert({pointer}[{position}], lanes[j]);"
            );
        }
    }

    pub fn store(&mut self, access: &Access, value: ValueId) {
        self.open_lanes(self.c_type(value), &self.name(value));
        self.store_lanes(access);
        emit!(self, "}}");
    }

    /// Stores the row sinks, in the threads where `condition` holds.
    pub fn store_rows(&mut self, condition: &str) {
        for sink in &self.program.sinks {
            if let Sink::Row(access, value) = sink {
                let (pointer, position) =
                    (self.pointer(access), self.position(&access.position, Scope::Outer));
                emit!(
                    self,
                    "if ({condition}) convert({pointer}[{position}], {});",
                    self.name(*value)
                );
            }
        }
    }

    /// Folds each lane of a value into `total`.
    pub fn accumulate(&mut self, total: &str, kind: Reduction, value: ValueId) {
        let value = self.name(value);
        emit!(
            self,
            "UNROLLED(j, WIDTH) if (mask.has(j)) {total} = {kind:?}::of({total}, {value});"
        );
    }

    /// Variables must not change once a check has failed.
    fn is_gated(&self, access: &Access) -> bool {
        let home = &self.lowering.buffers[access.buffer.0].home;
        self.lowering.can_fault && matches!(home, Home::Variable(_))
    }

    /// Adds the launch. `constants` join `WIDTH` and `THREADS` ahead of the kernel.
    pub fn launch(mut self, name: &str, constants: &[(&str, usize)], grid: Grid) -> Result<()> {
        let mut gate = "";
        if self.program.sinks.iter().any(|sink| self.is_gated(sink.access())) {
            self.signature.declare("u64*", "status", Argument::Status);
            gate = "    const bool healthy = *status == NO_FAULT;\n";
        }
        let Signature { is_wide, declarations, arguments, .. } = self.signature;
        if arguments.len() > MAX_PARAMETERS {
            let count = arguments.len();
            let error =
                error!(Device, "a fused kernel needs {count} parameters, more than CUDA takes");
            return Err(error.help("split the expression over two programs"));
        }

        let mut code = source::index_types(is_wide);
        let shared = [("WIDTH", self.vectors.width), ("THREADS", grid.threads)];
        for (constant, value) in shared.iter().chain(constants) {
            code += &format!("constexpr int {constant} = {value};\n");
        }
        let (parameters, statements) = (declarations.join(", "), self.code.text);
        code += &format!("KERNEL(THREADS) {name}({parameters}) {{\n{gate}{statements}}}\n");
        self.lowering.launch(Source::new(name, code, &[]), grid, arguments)
    }
}
