//! A plan, as its user sees it.

use std::fmt::{self, Write};

use crate::array::DType;
use crate::error::Bytes;
use crate::graph::Trace;
use crate::plan::{Home, Plan, Step};

/// What a program compiles to, from [`Program::plan`](crate::Program::plan).
///
/// Printing it shows every step, the form chosen for each per-example gradient, and the peak memory.
/// That text is for people, and may change.
#[derive(Clone)]
pub struct PlanSummary {
    steps: usize,
    peak_bytes: usize,
    text: String,
}

impl PlanSummary {
    pub(super) fn new(plan: &Plan, trace: &Trace) -> Self {
        let (mut text, mut peak_bytes) = (String::new(), plan.arena_bytes);
        let mut line =
            |line: fmt::Arguments<'_>| writeln!(text, "{line}").expect("a string can grow");
        let names: Vec<_> = trace.variables.iter().map(|(_, info)| &info.name).collect();
        for (id, buffer) in plan.buffers.iter().enumerate() {
            let role = match buffer.home {
                Home::Input(index) => format!("input {index}"),
                Home::Output(index) => format!("output {index}"),
                Home::Variable(index) => format!("variable `{}`", names[index]),
                Home::Constant(_) => "constant".to_owned(),
                Home::Arena(_) => continue,
            };
            if !matches!(buffer.home, Home::Variable(_)) {
                peak_bytes += buffer.bytes();
            }
            line(format_args!("%{id}: {role}, {} x {}", buffer.len, buffer.dtype));
        }
        for step in &plan.steps {
            match product_type(plan, step).filter(|&dtype| dtype != DType::F32) {
                Some(dtype) => line(format_args!("{step}, in {dtype}")),
                None => line(format_args!("{step}")),
            }
        }
        trace.notes.iter().for_each(|note| line(format_args!("{note}")));
        let (steps, peak, scratch) = (plan.steps.len(), Bytes(peak_bytes), Bytes(plan.arena_bytes));
        line(format_args!("{steps} steps, peak memory {peak}, of which {scratch} is scratch"));
        Self { steps, peak_bytes, text }
    }

    /// The number of steps: fused kernels, matrix products, host calls and so on.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// The device memory of a run's inputs, outputs, constants and scratch.
    ///
    /// It leaves out the variables, and the bounded workspace of matrix products and convolutions.
    pub fn peak_bytes(&self) -> usize {
        self.peak_bytes
    }
}

/// The type of a matrix product's or a convolution's operands, which decides its speed.
fn product_type(plan: &Plan, step: &Step) -> Option<DType> {
    let operand = match step {
        Step::Gemm(gemm) => gemm.a.start,
        Step::Conv(conv) => conv.weight,
        _ => return None,
    };
    Some(plan.buffers[operand.buffer.0].dtype)
}

impl fmt::Display for PlanSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text.trim_end())
    }
}

impl fmt::Debug for PlanSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
