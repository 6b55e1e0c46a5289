//! The syntax of PTX. Names borrow from the source text; `decode` gives them meaning.

mod lexer;
mod parser;
mod types;

pub use parser::parse;
pub use types::{Space, Type};

#[derive(Default)]
pub struct Module<'a> {
    /// The ISA version, as major and minor.
    pub version: (u32, u32),
    /// The 90 of `sm_90`.
    pub target: u32,
    pub variables: Vec<Variable<'a>>,
    pub functions: Vec<Function<'a>>,
}

#[derive(Default)]
pub struct Function<'a> {
    pub name: &'a str,
    pub is_kernel: bool,
    pub results: Vec<Variable<'a>>,
    pub parameters: Vec<Variable<'a>>,
    /// From `.maxntid`, which is what `__launch_bounds__` becomes.
    pub max_threads: Option<[u32; 3]>,
    /// From `.reqntid`.
    pub required_threads: Option<[u32; 3]>,
    /// `None` in a declaration.
    pub body: Option<Vec<Statement<'a>>>,
}

pub struct Variable<'a> {
    pub name: &'a str,
    pub space: Space,
    pub element: Type,
    pub alignment: usize,
    /// 0 for an array of unstated length, which is how dynamic shared memory is declared.
    pub bytes: usize,
    pub initializer: Vec<Operand<'a>>,
}

pub enum Statement<'a> {
    /// One register, or with a `count` the family `name0`, `name1`...
    Register {
        name: &'a str,
        count: Option<u32>,
        element: Type,
    },
    Variable(Variable<'a>),
    Label(&'a str),
    BranchTargets(&'a str, Vec<Operand<'a>>),
    Block(Vec<Statement<'a>>),
    Instruction(Instruction<'a>),
}

pub struct Instruction<'a> {
    pub line: u32,
    pub guard: Option<Operand<'a>>,
    /// With its modifiers, as in `ld.global.v4.f32`.
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Debug)]
pub enum Operand<'a> {
    /// A register, variable, function or label, and a byte offset from it.
    Name(&'a str, i64),
    /// `!predicate`
    Negated(&'a str),
    /// `generic(variable)+offset`, in an initializer.
    Generic(&'a str, i64),
    Integer(i64),
    Single(u32),
    Double(u64),
    /// `[address]`
    Memory(Box<Operand<'a>>),
    /// `{a, b}`, `(a, b)` or `a|b`.
    List(Vec<Operand<'a>>),
}
