//! Branches, calls and block barriers.

use std::ops::Range;

use super::function::Symbol;
use super::instruction::{Decoder, unsupported};
use crate::error::{Result, ensure, fail};
use crate::machine::program::{Action, Barrier, Call, Reduction};
use crate::ptx::{Operand, Type};

impl<'a> Decoder<'_, 'a, '_> {
    pub fn control(&mut self) -> Result<Action> {
        self.take("uni");
        Ok(match self.name {
            "bra" => Action::Branch(self.builder.label(self.operand(0)?)?),
            "brx" => {
                self.require(&["idx"])?;
                let Symbol::Labels(labels) = self.symbol(self.operand(1)?)? else {
                    fail!(InvalidPtx, "expected a list of branch targets");
                };
                Action::BranchTable(self.source(0, Type::U32)?, labels)
            }
            "call" => Action::Call(Box::new(self.call()?)),
            "ret" => Action::Return,
            "exit" => Action::Exit,
            _ => Action::Trap,
        })
    }

    /// `call (results), function, (arguments), prototype`, of which only the function is required.
    fn call(&mut self) -> Result<Call> {
        let has_results = matches!(self.operand(0)?, Operand::List(_));
        let callee = self.operand(has_results.into())?;
        self.builder.uses.calls_pointers |= matches!(self.symbol(callee)?, Symbol::Register(..));
        Ok(Call {
            target: self.value(callee, Type::U64)?,
            results: self.parameters(0)?,
            arguments: self.parameters(usize::from(has_results) + 1)?,
        })
    }

    fn parameters(&mut self, index: usize) -> Result<Vec<Range<usize>>> {
        let Some(Operand::List(names)) = self.operands.get(index) else { return Ok(Vec::new()) };
        let place = |name| match self.symbol(name)? {
            Symbol::Stack(place) => Ok(place),
            _ => fail!(InvalidPtx, "{name:?} is not a `.param` variable"),
        };
        names.iter().map(place).collect()
    }

    fn symbol(&mut self, operand: &Operand<'a>) -> Result<Symbol> {
        let Operand::Name(name, 0) = operand else {
            fail!(InvalidPtx, "expected a name but found {operand:?}");
        };
        self.builder.lookup(name)
    }

    pub fn barrier(&mut self) -> Result<Action> {
        self.take("cta");
        let aligned = self.take("aligned") || self.name == "bar";
        let reduces = self.require(&["sync", "red"])? == "red";
        let expected = if reduces { 3 } else { 1 };
        ensure!(
            self.operands.len() == expected,
            InvalidPtx,
            "barriers for part of a block are not simulated"
        );
        let &Operand::Integer(number) = self.operand(reduces.into())? else {
            return Err(unsupported());
        };
        let reduction = if reduces {
            let reduction = match self.require(&["popc", "and", "or"])? {
                "popc" => Reduction::Count,
                "and" => Reduction::All,
                _ => Reduction::Any,
            };
            let element = self.element()?;
            Some((reduction, self.target(element)?, self.condition(self.operand(2)?)?))
        } else {
            None
        };
        Ok(Action::Barrier(Box::new(Barrier { number, aligned, reduction })))
    }
}
