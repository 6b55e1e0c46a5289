//! Assigns: the only ops that change a variable.

use crate::array::DType;
use crate::error::{ensure, error};
use crate::graph::{Effect, Op, Tensor, Update, Variable, VariableInfo};
use crate::primitive::Binary;

impl Variable {
    /// Replaces the variable's value with one of the same type and shape.
    #[track_caller]
    pub fn assign(self, value: Tensor<'_>) -> Effect<'_> {
        self.update("assign", Update::Replace, value)
    }

    /// Adds a value of the same type and shape to the variable.
    #[track_caller]
    pub fn assign_add(self, value: Tensor<'_>) -> Effect<'_> {
        self.update("assign_add", Update::With(Binary::Add), value)
    }

    /// Subtracts a value of the same type and shape from the variable.
    #[track_caller]
    pub fn assign_sub(self, value: Tensor<'_>) -> Effect<'_> {
        self.update("assign_sub", Update::With(Binary::Sub), value)
    }

    #[track_caller]
    fn update<'g>(self, name: &'static str, update: Update, value: Tensor<'g>) -> Effect<'g> {
        let graph = value.graph;
        Effect(graph.op(name, || {
            let info = graph.variables().get(self)?;
            let VariableInfo { name: target, ty, .. } = info;
            let context = graph.context();
            if context.example.is_some() {
                let error = error!(ExamplesInteract, "every example would write to `{target}`");
                return Err(error.help("build the assign outside the per-example closure"));
            }
            info.expect_value(&value.ty())?;
            if let Update::With(op) = update {
                ensure!(op.accepts(ty.dtype), DType, "`{target}` is {ty}, which has no arithmetic");
            }
            // The operators check that a narrow integer does not wrap around.
            if matches!(ty.dtype, DType::U8 | DType::I32)
                && let Update::With(op) = update
            {
                let old = graph.after([value], || graph.read(self));
                let new = if op == Binary::Add { old + value } else { old - value };
                return Ok(self.assign(new).0);
            }
            let mut inputs = vec![value];
            if let Some(guard) = context.guard {
                inputs.push(graph.tensor(guard));
            }
            Ok(graph.push(Op::Assign(self, update), &inputs, ty.clone()))
        }))
    }
}
