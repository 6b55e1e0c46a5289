//! The body of a row kernel while it is written, and each instruction as a C expression in it.

use std::collections::HashMap;

use super::code::Code;
use super::flow::Flow;
use super::reduction::Scope;
use super::scalars::{binary, bits, comparison, literal, unary};
use super::signature::Signature;
use super::vectors::Vectors;
use crate::array::{DType, Scalar};
use crate::backend::cuda::commands::Argument;
use crate::backend::cuda::lowering::Lowering;
use crate::backend::cuda::source::c_type;
use crate::plan::{Access, Affine, Instruction, Region, RowProgram, ValueId};
use crate::primitive::Binary;

pub(super) struct Body<'a> {
    pub lowering: &'a mut Lowering,
    pub program: &'a RowProgram,
    pub flow: &'a Flow,
    pub vectors: &'a Vectors,
    pub signature: Signature,
    pub code: Code,
    /// Loads that have been copied to shared memory, and the expression that reads each back.
    pub copies: HashMap<ValueId, String>,
    /// The same for elements of tiles, which are read at each use and so take no registers.
    pub tiled: HashMap<ValueId, String>,
}

impl<'a> Body<'a> {
    pub fn new(
        lowering: &'a mut Lowering,
        program: &'a RowProgram,
        flow: &'a Flow,
        vectors: &'a Vectors,
        signature: Signature,
    ) -> Self {
        Self {
            lowering,
            program,
            flow,
            vectors,
            signature,
            code: Code::default(),
            copies: HashMap::new(),
            tiled: HashMap::new(),
        }
    }

    pub fn c_type(&self, id: ValueId) -> &'static str {
        c_type(self.program.values[id.0].dtype)
    }

    /// How the innermost loop refers to a value.
    pub fn name(&self, id: ValueId) -> String {
        if let Some(element) = self.tiled.get(&id) {
            return element.clone();
        }
        match self.flow.scopes[id.0] {
            Scope::Outer => format!("v{}", id.0),
            Scope::Slot => format!("v{}[k]", id.0),
            Scope::Lane => format!("v{}[k][j]", id.0),
        }
    }

    pub fn expression(&mut self, id: ValueId) -> String {
        let value = &self.program.values[id.0];
        let scope = self.flow.scopes[id.0];
        let inside = match scope {
            Scope::Outer => "live",
            Scope::Slot => "mask.any()",
            Scope::Lane => "mask.has(j)",
        };
        match value.instruction {
            Instruction::Constant(constant) => self.constant(id, constant),
            Instruction::Load(ref access) => {
                let pointer = self.pointer(access);
                let position = self.position(&access.position, scope);
                format!("{inside} ? widen({pointer}[{position}]) : 0")
            }
            Instruction::Index(ref position) => {
                let offset = self.signature.fresh("i64", "offset", position.offset.into());
                format!("{offset} + {}", self.position(position, scope))
            }
            Instruction::Gather { ref table, index, stride, extent } => {
                let pointer = self.pointer(table);
                let position = self.position(&table.position, scope);
                let step = self.gather_step(index, stride, extent);
                format!("{inside} ? widen({pointer}[{position} + {step}]) : 0")
            }
            Instruction::Unary(op, x) => format!("{}({})", unary(op), self.name(x)),
            Instruction::Binary(op, a, b) => binary(op, &self.name(a), &self.name(b)),
            Instruction::Compare(op, a, b) => {
                format!("{} {} {}", self.name(a), comparison(op), self.name(b))
            }
            Instruction::Select(condition, a, b) => {
                format!("{} ? {} : {}", self.name(condition), self.name(a), self.name(b))
            }
            Instruction::Cast(dtype, x) => {
                format!("widen(narrow<{}>({}))", c_type(dtype), self.name(x))
            }
            Instruction::Check { index, extent, check } => {
                let extent = self.signature.fresh("i64", "extent", extent.into());
                let check = self.signature.fresh("u32", "check", Argument::Bits(check.into()));
                self.signature.declare("u64*", "status", Argument::Status);
                format!("checked({}, {extent}, {check}, status, {inside})", self.name(index))
            }
            Instruction::Reduce(..) => unreachable!("a reduction is a statement of its own"),
        }
    }

    /// Most constants are parameters, as one over the batch size had better be. Exponents and
    /// integer divisors are literals, which spares a call of `pow` or a 64-bit division.
    fn constant(&mut self, id: ValueId, constant: Scalar) -> String {
        let dtype = self.program.values[id.0].dtype;
        let is_literal = self.program.values.iter().any(|user| match user.instruction {
            Instruction::Binary(Binary::Pow, _, operand) => operand == id,
            Instruction::Binary(Binary::Div | Binary::Rem, _, operand) => {
                operand == id && dtype == DType::I64
            }
            _ => false,
        });
        if is_literal || dtype == DType::Bool {
            return literal(dtype, constant);
        }
        self.signature.fresh(c_type(dtype), "constant", Argument::Bits(bits(dtype, constant)))
    }

    /// A parameter that points at an access's offset.
    pub fn pointer(&mut self, access: &Access) -> String {
        let region = Region { buffer: access.buffer, offset: access.position.offset };
        self.signature.pointer(self.lowering.dtype(access.buffer), region)
    }

    /// The distance from the offset: at lane `j` in that scope, and otherwise at the first lane.
    pub fn position(&mut self, position: &Affine, scope: Scope) -> String {
        let first = self.signature.position(&position.strides);
        match position.strides.last() {
            Some(&stride) if stride != 0 && scope == Scope::Lane && self.vectors.width > 1 => {
                format!("{first} + j * {}", self.signature.stride(stride))
            }
            _ => first,
        }
    }

    pub fn gather_step(&mut self, index: ValueId, stride: isize, extent: usize) -> String {
        let extent = self.signature.fresh("i64", "extent", extent.into());
        format!(
            "(Index)clamped({}, {extent}) * {}",
            self.name(index),
            self.signature.stride(stride)
        )
    }
}
