//! The statements that all row kernels share.
//!
//! A kernel defines `live`, false for a thread with no row, and gives a slot header: statements
//! that set the counters for slot `k`, and `mask`, which says which of its lanes `j` are inside.
//! Threads outside the domain load zeros and store nothing, but take part in every barrier.

use super::body::Body;
use super::code::emit;
use super::kernel::RowKernel;
use super::reduction::Scope;
use super::signature::Signature;
use crate::backend::cuda::commands::{Argument, Grid, RowLaunch};
use crate::backend::cuda::source::{self, c_type};
use crate::error::{Result, error};
use crate::plan::{Access, BufferId, Home, Instruction, RowProgram, Sink, Value, ValueId};
use crate::primitive::Reduction;

/// Every driver takes 4 KiB of parameters, and none of ours is over 8 bytes.
const MAX_PARAMETERS: usize = 512;

impl Body<'_> {
    pub fn define_outer(&mut self, id: ValueId) {
        let expression = self.copy_or_expression(id);
        emit!(self, "const {} v{} = {expression};", self.c_type(id), id.0);
    }

    fn copy_or_expression(&mut self, id: ValueId) -> String {
        self.copies.get(&id).cloned().unwrap_or_else(|| self.expression(id))
    }

    /// Computes `values` for one chunk, and runs `finish` at the end of each slot.
    /// `skips_outside` branches around the arithmetic of slots with no lane inside.
    pub fn chunk(
        &mut self,
        header: &str,
        skips_outside: bool,
        values: &[ValueId],
        finish: impl FnOnce(&mut Self),
    ) {
        let values: Vec<_> =
            values.iter().copied().filter(|id| !self.tiled.contains_key(id)).collect();
        for &id in &values {
            let lanes = if self.flow.scopes[id.0] == Scope::Lane { "[WIDTH]" } else { "" };
            emit!(self, "{} v{}[SLOTS]{lanes};", self.c_type(id), id.0);
        }
        // Even widening an element waits for it to arrive, so vectors are left packed until all
        // the loads are under way. Only the index of a gather has to be waited for.
        let program = self.program;
        let instruction = |id: ValueId| &program.values[id.0].instruction;
        let indices = values.iter().filter_map(|&id| match *instruction(id) {
            Instruction::Gather { index, .. } => Some(index),
            _ => None,
        });
        let for_indices = self.flow.ancestry(self.program, indices.collect());
        let (mut early, mut late) = (Vec::new(), Vec::new());
        for id in values {
            let is_read =
                matches!(instruction(id), Instruction::Load(_) | Instruction::Gather { .. });
            let is_needed_early = for_indices.contains(&id);
            if let Some(read) = self.declare_vector(id) {
                early.push((Scope::Slot, read));
                let unpack = format!("v{0}[k][j] = widen(packed{0}[k].elements[j]);", id.0);
                let statements = if is_needed_early { &mut early } else { &mut late };
                statements.push((Scope::Lane, unpack));
            } else {
                let expression = self.copy_or_expression(id);
                let assignment = format!("{} = {expression};", self.name(id));
                let statements = if is_read || is_needed_early { &mut early } else { &mut late };
                statements.push((self.flow.scopes[id.0], assignment));
            }
        }

        if !early.is_empty() {
            self.each_slot(header, |body| body.add_by_scope(&early));
        }
        self.each_slot(header, |body| {
            if skips_outside {
                emit!(body, "if (!mask.any()) continue;");
            }
            body.add_by_scope(&late);
            finish(body);
        });
    }

    pub fn each_slot(&mut self, header: &str, statements: impl FnOnce(&mut Self)) {
        emit!(self, "UNROLLED(k, SLOTS) {{\n{header}");
        statements(self);
        emit!(self, "}}");
    }

    /// Adds a slot's statements, then one loop for those of its lanes.
    fn add_by_scope(&mut self, statements: &[(Scope, String)]) {
        let of =
            |scope| statements.iter().filter(move |(own, _)| *own == scope).map(|(_, text)| text);
        of(Scope::Slot).for_each(|statement| self.code.add(statement));
        if of(Scope::Lane).next().is_some() {
            emit!(self, "UNROLLED(j, WIDTH) {{");
            of(Scope::Lane).for_each(|statement| self.code.add(statement));
            emit!(self, "}}");
        }
    }

    /// If a value can be read as whole vectors, declares them and returns the statement to read one.
    fn declare_vector(&mut self, id: ValueId) -> Option<String> {
        let (access, method, address) = match self.program.values[id.0].instruction {
            Instruction::Load(_) if self.copies.contains_key(&id) => return None,
            Instruction::Load(ref access) if self.vectors.straddle(&access.position) => {
                let position = self.position(&access.position, Scope::Slot);
                (access, "read_unaligned", format!("{} + {position}", self.pointer(access)))
            }
            Instruction::Load(ref access) => (access, "read", self.address(access)?),
            Instruction::Gather { ref table, index, stride, extent }
                if self.flow.scopes[index.0] != Scope::Lane
                    && stride % self.vectors.width as isize == 0 =>
            {
                let address = self.address(table)?;
                (table, "read", format!("{address} + {}", self.gather_step(index, stride, extent)))
            }
            _ => return None,
        };
        let stored = c_type(self.lowering.dtype(access.buffer));
        emit!(self, "Vector<{stored}, WIDTH> packed{}[SLOTS];", id.0);
        Some(format!("packed{}[k].{method}({address}, mask);", id.0))
    }

    /// The address of the current vector, if it can be accessed whole.
    fn address(&mut self, access: &Access) -> Option<String> {
        if !self.vectors.are_aligned(&access.position) {
            return None;
        }
        let pointer = self.pointer(access);
        Some(format!("{pointer} + {}", self.position(&access.position, Scope::Slot)))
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
            let pointer = self.pointer(access);
            let position = self.position(&access.position, Scope::Lane);
            let store = format!("convert({pointer}[{position}], lanes[j]);");
            emit!(self, "UNROLLED(j, WIDTH) {gate}if (mask.has(j)) {store}");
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
                let pointer = self.pointer(access);
                let position = self.position(&access.position, Scope::Outer);
                emit!(
                    self,
                    "if ({condition}) convert({pointer}[{position}], {});",
                    self.name(*value)
                );
            }
        }
    }

    /// Folds each lane of a value into `total`.
    pub fn accumulate(&mut self, total: &str, kind: Reduction, value: &str) {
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

        let mut preamble = source::index_types(is_wide);
        let shared = [("WIDTH", self.vectors.width), ("THREADS", grid.threads)];
        for (constant, value) in shared.iter().chain(constants) {
            preamble += &format!("constexpr int {constant} = {value};\n");
        }
        let statements = format!("{gate}{}", self.code.text);
        let kernel =
            RowKernel { name: name.to_owned(), preamble, parameters: declarations, statements };
        let (reads, writes) = reads_and_writes(self.program, &arguments);
        self.lowering.launch(kernel.source(), grid, arguments)?;
        let is_check = |value: &Value| matches!(value.instruction, Instruction::Check { .. });
        let has_check = self.program.values.iter().any(is_check);
        let position = self.lowering.commands.len() - 1;
        self.lowering.row_launches.insert(position, RowLaunch { kernel, reads, writes, has_check });
        Ok(())
    }
}

/// The buffers that a launch only reads, and those that it may write: results, and partial results.
fn reads_and_writes(
    program: &RowProgram,
    arguments: &[Argument],
) -> (Vec<BufferId>, Vec<BufferId>) {
    let buffers = arguments.iter().filter_map(|argument| match argument {
        Argument::Pointer(region) => Some(region.buffer),
        Argument::Bits(_) | Argument::Status | Argument::List(_) => None,
    });
    buffers.partition(|&buffer| {
        program.loads().any(|access| access.buffer == buffer)
            && program.sinks.iter().all(|sink| sink.access().buffer != buffer)
    })
}
