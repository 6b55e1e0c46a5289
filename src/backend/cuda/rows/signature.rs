//! A kernel's parameters, and the arithmetic that turns them into positions.
//!
//! Extents, strides, offsets and constants are all parameters, so that a kernel's text depends
//! only on a program's structure.

use std::collections::HashMap;

use super::domain::Size;
use crate::array::DType;
use crate::backend::cuda::commands::Argument;
use crate::backend::cuda::source::{self, c_type};
use crate::plan::{Access, Affine, Instruction, Region, RowProgram, Sink};

/// Axes that a kernel walks with one row-major counter, and the name of that counter.
pub(super) type Counter = (&'static str, Vec<usize>);

pub(super) struct Signature {
    pub is_wide: bool,
    /// The type and the name of each parameter.
    pub declarations: Vec<(String, String)>,
    pub arguments: Vec<Argument>,
    extents: Vec<usize>,
    counters: Vec<Counter>,
    /// The text for a counter divided by the extents after an axis.
    quotients: HashMap<usize, String>,
    /// The terms of a position, by counter and strides. Equal text lets NVRTC share the work.
    terms: HashMap<(usize, Vec<isize>), Vec<String>>,
}

impl Signature {
    pub fn new(program: &RowProgram, counters: Vec<Counter>) -> Self {
        Self {
            is_wide: source::is_wide(reach(program)),
            declarations: Vec::new(),
            arguments: Vec::new(),
            extents: program.extents(),
            counters,
            quotients: HashMap::new(),
            terms: HashMap::new(),
        }
    }

    /// The counters `group`, `row` and `column`.
    pub fn domain_counters(program: &RowProgram) -> Vec<Counter> {
        let mut axes = 0..;
        let parts =
            [("group", &program.groups), ("row", &program.rows), ("column", &program.columns)];
        parts.map(|(name, part)| (name, axes.by_ref().take(part.len()).collect())).into()
    }

    /// Declares a parameter under exactly this name.
    pub fn declare(&mut self, c_type: &str, name: &str, argument: Argument) {
        let declaration = (c_type.to_owned(), name.to_owned());
        if !self.declarations.contains(&declaration) {
            self.declarations.push(declaration);
            self.arguments.push(argument);
        }
    }

    pub fn counts(&mut self, counts: &[(&str, usize)]) {
        for &(name, count) in counts {
            self.declare("Index", name, count.into());
        }
    }

    /// Declares a parameter, and returns its name: `stem` and a number.
    pub fn fresh(&mut self, c_type: &str, stem: &str, argument: Argument) -> String {
        let name = format!("{stem}{}", self.arguments.len());
        self.declare(c_type, &name, argument);
        name
    }

    pub fn pointer(&mut self, dtype: DType, region: Region) -> String {
        self.fresh(&format!("{}*", c_type(dtype)), "p", region.into())
    }

    pub fn stride(&mut self, stride: isize) -> String {
        match stride {
            -1..=1 => stride.to_string(),
            _ => self.fresh("Index", "stride", Argument::Bits(stride as u64)),
        }
    }

    /// The position, less its offset, at the counters' current values.
    ///
    /// With `q[i]` as a counter divided by the extents after axis `i`, coordinate `i` is
    /// `q[i] - extent[i] q[i - 1]`. So a position is linear in the `q`, needs no remainders, and
    /// has no term, and no division, wherever two axes are contiguous. The terms are unsigned
    /// because they may wrap, though their sum does not.
    pub fn position(&mut self, strides: &[isize]) -> String {
        let mut terms = Vec::new();
        for counter in 0..self.counters.len() {
            let key = (counter, self.counters[counter].1.iter().map(|&a| strides[a]).collect());
            if !self.terms.contains_key(&key) {
                let new = self.terms_of(counter, strides);
                self.terms.insert(key.clone(), new);
            }
            terms.extend_from_slice(&self.terms[&key]);
        }
        if terms.is_empty() { "0".to_owned() } else { format!("(Index)({})", terms.join(" + ")) }
    }

    fn terms_of(&mut self, counter: usize, strides: &[isize]) -> Vec<String> {
        let (name, axes) = self.counters[counter].clone();
        let mut terms = Vec::new();
        let mut spanned = 0;
        let mut divisor = 1;
        for &axis in axes.iter().rev() {
            let coefficient = strides[axis] - spanned;
            if coefficient != 0 {
                let quotient = self.quotient(name, axis, divisor);
                terms.push(match coefficient {
                    1 => quotient,
                    _ => format!("{quotient} * {}", self.stride(coefficient)),
                });
            }
            spanned = strides[axis] * self.extents[axis] as isize;
            divisor *= self.extents[axis];
        }
        terms
    }

    fn quotient(&mut self, counter: &str, axis: usize, divisor: usize) -> String {
        if let Some(text) = self.quotients.get(&axis) {
            return text.clone();
        }
        let text = if divisor == 1 {
            format!("(Offset){counter}")
        } else if self.is_wide {
            format!("(Offset){counter} / {}", self.fresh("Offset", "divisor", divisor.into()))
        } else {
            let (magic, shift) = reciprocal(divisor);
            let magic = self.fresh("u32", "magic", magic.into());
            format!("quotient({counter}, {magic}, {})", self.fresh("u32", "shift", shift.into()))
        };
        self.quotients.insert(axis, text.clone());
        text
    }
}

/// The arguments with which the prelude's `quotient` divides by `divisor`.
fn reciprocal(divisor: usize) -> (usize, usize) {
    let power = divisor.next_power_of_two();
    (((power - divisor) << 32) / divisor + 1, power.ilog2() as usize)
}

/// A bound on every counter, and on how far any position is from its offset.
fn reach(program: &RowProgram) -> usize {
    let extents = program.extents();
    let span = |Affine { strides, .. }: &Affine| -> usize {
        strides.iter().zip(&extents).map(|(stride, n)| stride.unsigned_abs() * (n - 1)).sum()
    };
    let of_values = program.values.iter().map(|value| match &value.instruction {
        Instruction::Load(Access { position, .. }) | Instruction::Index(position) => span(position),
        Instruction::Gather { table, stride, extent, .. } => {
            span(&table.position) + stride.unsigned_abs() * extent
        }
        Instruction::Constant(_)
        | Instruction::Unary(..)
        | Instruction::Binary(..)
        | Instruction::Compare(..)
        | Instruction::Select(..)
        | Instruction::Cast(..)
        | Instruction::Check { .. }
        | Instruction::Reduce(..) => 0,
    });
    let of_sinks = program.sinks.iter().map(Sink::access).map(|access| span(&access.position));
    of_values.chain(of_sinks).fold(Size::of(program).points(), usize::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reciprocal_divides_exactly_up_to_the_largest_narrow_index() {
        let largest = i32::MAX as usize;
        for divisor in (2..2000).chain([50_257, 1 << 20, (1 << 30) + 1, largest]) {
            let (magic, shift) = reciprocal(divisor);
            assert!(magic < 1 << 32);
            let last_multiple = largest / divisor * divisor;
            for n in [0, divisor - 1, divisor, last_multiple - 1, last_multiple, largest] {
                assert_eq!((((n * magic) >> 32) + n) >> shift, n / divisor, "{n} / {divisor}");
            }
        }
    }
}
