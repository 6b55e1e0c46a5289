//! Decodes one function: its scopes, its registers and its stack frame.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Linker;
use super::instruction::Decoder;
use crate::error::{Result, fail};
use crate::machine::program::{Action, Function, Instruction, Special};
use crate::machine::registers::{Register, WARP};
use crate::ptx::{self, Operand, Space, Statement, Type, Variable};

/// What a name stands for.
#[derive(Clone, PartialEq)]
pub enum Symbol {
    Register(Register, Type),
    /// `%r<9>`, whose members get rows when they are first used.
    Family(Type, u32),
    Static(Space, u64),
    Shared(usize),
    /// A local variable, or a parameter of a call.
    Stack(Range<usize>),
    Function(usize),
    Label(usize),
    Labels(Vec<usize>),
}

/// What a function refers to, from which a kernel's needs are worked out.
#[derive(Default)]
pub struct Uses {
    pub functions: BTreeSet<usize>,
    pub calls_pointers: bool,
    pub shared_slots: BTreeSet<usize>,
    /// The sizes of accesses that could reach shared memory.
    pub shared_widths: BTreeSet<usize>,
}

pub struct Builder<'a, 'l> {
    linker: &'l mut Linker<'a>,
    pub is_kernel: bool,
    pub uses: Uses,
    pub function: Function,
    scopes: Vec<HashMap<&'a str, Symbol>>,
    constants: HashMap<(u64, bool), Register>,
    carry: Option<Register>,
    /// The position of each label. Branches hold label numbers until the end.
    labels: Vec<usize>,
    stack_top: usize,
}

impl<'a, 'l> Builder<'a, 'l> {
    pub fn new(linker: &'l mut Linker<'a>, is_kernel: bool) -> Self {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
        let serial = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed);
        Self {
            linker,
            is_kernel,
            uses: Uses::default(),
            function: Function { serial, is_callable: !is_kernel, ..Function::default() },
            scopes: vec![HashMap::new()],
            constants: HashMap::new(),
            carry: None,
            labels: Vec::new(),
            stack_top: 0,
        }
    }

    pub fn build(
        mut self,
        syntax: &ptx::Function<'a>,
        body: &[Statement<'a>],
    ) -> Result<(Function, Uses)> {
        for parameter in &syntax.parameters {
            let place = if self.is_kernel {
                let start = self.function.parameter_bytes().next_multiple_of(parameter.alignment);
                self.define(parameter.name, Symbol::Static(Space::Parameter, start as u64));
                start..start + parameter.bytes
            } else {
                self.define_on_stack(parameter)
            };
            self.function.parameters.push(place);
        }
        self.function.results =
            syntax.results.iter().map(|result| self.define_on_stack(result)).collect();
        self.block(body)
            .map_err(|error| error.within(format_args!("function `{}`", syntax.name)))?;

        let code = &mut self.function.code;
        let line = code.last().map_or(1, |last| last.line);
        code.push(Instruction { guard: None, action: Action::Return, line });
        for instruction in code {
            let targets = match &mut instruction.action {
                Action::Branch(target) => std::slice::from_mut(target),
                Action::BranchTable(_, targets) => targets,
                _ => continue,
            };
            targets.iter_mut().for_each(|target| *target = self.labels[*target]);
        }
        Ok((self.function, self.uses))
    }

    fn block(&mut self, statements: &[Statement<'a>]) -> Result {
        self.scopes.push(HashMap::new());
        let stack_top = self.stack_top;
        // Labels may be used before they appear.
        for statement in statements {
            if let Statement::Label(name) = statement {
                self.define(name, Symbol::Label(self.labels.len()));
                self.labels.push(0);
            }
        }
        statements.iter().try_for_each(|statement| self.statement(statement))?;
        self.stack_top = stack_top;
        self.scopes.pop();
        Ok(())
    }

    fn statement(&mut self, statement: &Statement<'a>) -> Result {
        match statement {
            &Statement::Register { name, count: Some(count), element } => {
                self.define(name, Symbol::Family(element, count));
            }
            &Statement::Register { name, count: None, element } => {
                let register = self.register(element);
                self.define(name, Symbol::Register(register, element));
            }
            Statement::Variable(variable) => match variable.space {
                Space::Local | Space::Parameter => _ = self.define_on_stack(variable),
                Space::Shared => {
                    let symbol = self.linker.define_shared(variable)?;
                    self.define(variable.name, symbol);
                }
                _ => fail!(InvalidPtx, "`{}` must be declared outside functions", variable.name),
            },
            Statement::Label(name) => {
                let label = self.label(&Operand::Name(name, 0))?;
                self.labels[label] = self.function.code.len();
            }
            Statement::BranchTargets(name, targets) => {
                let labels =
                    targets.iter().map(|target| self.label(target)).collect::<Result<_>>()?;
                self.define(name, Symbol::Labels(labels));
            }
            Statement::Block(statements) => self.block(statements)?,
            Statement::Instruction(syntax) => {
                let instruction = Decoder::decode(self, syntax).map_err(|error| {
                    error.within(format_args!("PTX line {}: `{}`", syntax.line, syntax.opcode))
                })?;
                self.function.code.push(instruction);
            }
        }
        Ok(())
    }

    fn define(&mut self, name: &'a str, symbol: Symbol) {
        self.scopes.last_mut().expect("the parameters' scope is always there").insert(name, symbol);
    }

    fn define_on_stack(&mut self, variable: &Variable<'a>) -> Range<usize> {
        let start = self.stack_top.next_multiple_of(variable.alignment);
        self.stack_top = start + variable.bytes;
        self.function.frame_bytes = self.function.frame_bytes.max(self.stack_top);
        self.define(variable.name, Symbol::Stack(start..self.stack_top));
        start..self.stack_top
    }

    pub fn lookup(&mut self, name: &'a str) -> Result<Symbol> {
        let symbol = if let Some(local) = self.lookup_local(name) {
            local
        } else if let Some(global) = self.linker.symbols.get(name) {
            global.clone()
        } else if let Some(register) = self.predefined(name) {
            Symbol::Register(register, Type::U32)
        } else {
            fail!(InvalidPtx, "unknown name `{name}`");
        };
        match symbol {
            Symbol::Shared(slot) => _ = self.uses.shared_slots.insert(slot),
            Symbol::Function(index) => _ = self.uses.functions.insert(index),
            _ => {}
        }
        Ok(symbol)
    }

    /// Looks from the innermost scope outwards.
    fn lookup_local(&mut self, name: &'a str) -> Option<Symbol> {
        let family = name.trim_end_matches(|last: char| last.is_ascii_digit());
        let member = name[family.len()..].parse().unwrap_or(u32::MAX);
        for depth in (0..self.scopes.len()).rev() {
            if let Some(symbol) = self.scopes[depth].get(name) {
                return Some(symbol.clone());
            }
            if let Some(&Symbol::Family(element, count)) = self.scopes[depth].get(family)
                && member < count
            {
                let symbol = Symbol::Register(self.register(element), element);
                self.scopes[depth].insert(name, symbol.clone());
                return Some(symbol);
            }
        }
        None
    }

    pub fn architecture(&self) -> u32 {
        self.linker.target
    }

    pub fn label(&mut self, operand: &Operand<'a>) -> Result<usize> {
        if let Operand::Name(name, 0) = operand
            && let Symbol::Label(label) = self.lookup(name)?
        {
            return Ok(label);
        }
        fail!(InvalidPtx, "expected a label but found {operand:?}")
    }

    fn predefined(&mut self, name: &str) -> Option<Register> {
        let (name, axis) = name.split_once('.').unwrap_or((name, ""));
        let special = match (name, ["x", "y", "z"].iter().position(|&known| known == axis)) {
            ("%tid", Some(axis)) => Special::Thread(axis),
            ("%ntid", Some(axis)) => Special::BlockSize(axis),
            ("%ctaid", Some(axis)) => Special::Block(axis),
            ("%nctaid", Some(axis)) => Special::GridSize(axis),
            ("%laneid", None) => Special::Lane,
            ("%warpid", None) => Special::Warp,
            ("%smid", None) => Special::Multiprocessor,
            ("%dynamic_smem_size", None) => Special::DynamicSharedBytes,
            ("%lanemask_lt", None) => Special::LaneMask([true, false, false]),
            ("%lanemask_le", None) => Special::LaneMask([true, true, false]),
            ("%lanemask_eq", None) => Special::LaneMask([false, true, false]),
            ("%lanemask_ge", None) => Special::LaneMask([false, true, true]),
            ("%lanemask_gt", None) => Special::LaneMask([false, false, true]),
            ("%nsmid", None) => {
                return Some(self.constant(crate::device::MULTIPROCESSORS.into(), Type::U32));
            }
            ("WARP_SZ", None) => return Some(self.constant(WARP as u64, Type::U32)),
            _ => return None,
        };
        Some(self.special(special))
    }

    pub fn register(&mut self, element: Type) -> Register {
        let register = Register(self.function.rows);
        self.function.rows += element.bits().div_ceil(32);
        register
    }

    pub fn constant(&mut self, value: u64, element: Type) -> Register {
        let is_wide = element.bits() == 64;
        if let Some(&register) = self.constants.get(&(value, is_wide)) {
            return register;
        }
        let register = self.register(element);
        self.constants.insert((value, is_wide), register);
        self.function.constants.push((register, value as u32));
        if is_wide {
            self.function.constants.push((register.high(), (value >> 32) as u32));
        }
        register
    }

    pub fn special(&mut self, special: Special) -> Register {
        if let Some(&(register, _)) =
            self.function.specials.iter().find(|(_, known)| *known == special)
        {
            return register;
        }
        let register = self.register(Type::U32);
        self.function.specials.push((register, special));
        register
    }

    /// The carry flag of extended-precision arithmetic.
    pub fn carry(&mut self) -> Register {
        let register = self.carry.unwrap_or_else(|| self.register(Type::U32));
        *self.carry.insert(register)
    }
}
