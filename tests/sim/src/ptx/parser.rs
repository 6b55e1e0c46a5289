//! A recursive-descent parser for PTX.

use super::lexer::Lexer;
use super::{Function, Instruction, Module, Operand, Space, Statement, Type, Variable};
use crate::error::{Result, ensure, error, fail};

pub fn parse(text: &str) -> Result<Module<'_>> {
    let mut parser = Parser { lexer: Lexer::new(text) };
    ensure!(parser.lexer.token == ".version", InvalidImage, "the image is neither PTX nor a cubin");
    parser.module().map_err(|error| error.within(format_args!("PTX line {}", parser.lexer.line)))
}

struct Parser<'a> {
    lexer: Lexer<'a>,
}

impl<'a> Parser<'a> {
    fn module(&mut self) -> Result<Module<'a>> {
        let mut module = Module::default();
        loop {
            match self.lexer.token {
                "" => return Ok(module),
                ".file" => self.lexer.skip_line(),
                ".section" => self.skip_past("}")?,
                ".pragma" => self.skip_past(";")?,
                ".visible" | ".extern" | ".weak" | ".common" => _ = self.lexer.next(),
                ".entry" | ".func" => module.functions.push(self.function()?),
                ".version" => {
                    self.lexer.next();
                    module.version = self.take("a version", |token| {
                        let (major, minor) = token.split_once('.')?;
                        Some((major.parse().ok()?, minor.parse().ok()?))
                    })?;
                }
                ".target" => {
                    self.lexer.next();
                    module.target = self.take("an architecture", |token| {
                        token.strip_prefix("sm_")?.trim_end_matches(['a', 'f']).parse().ok()
                    })?;
                    while self.lexer.accept(",") {
                        self.lexer.next();
                    }
                }
                ".address_size" => {
                    self.lexer.next();
                    self.expect("64")?;
                }
                _ => {
                    module.variables.push(self.variable()?);
                    self.expect(";")?;
                }
            }
        }
    }

    fn function(&mut self) -> Result<Function<'a>> {
        let is_kernel = self.lexer.next() == ".entry";
        let mut function = Function {
            is_kernel,
            results: self.parameters()?,
            name: self.name()?,
            parameters: self.parameters()?,
            ..Function::default()
        };
        loop {
            match self.lexer.next() {
                ";" => return Ok(function),
                "{" => return Ok(Function { body: Some(self.block()?), ..function }),
                ".maxntid" => function.max_threads = Some(self.dimensions()?),
                ".reqntid" => function.required_threads = Some(self.dimensions()?),
                ".minnctapersm" | ".maxnreg" => _ = self.count()?,
                ".pragma" => self.skip_past(";")?,
                ".noreturn" => {}
                other => fail!(InvalidPtx, "unsupported function directive `{other}`"),
            }
        }
    }

    fn parameters(&mut self) -> Result<Vec<Variable<'a>>> {
        if self.lexer.accept("(") { self.list(")", Self::variable) } else { Ok(Vec::new()) }
    }

    fn dimensions(&mut self) -> Result<[u32; 3]> {
        let mut dimensions = [1; 3];
        for dimension in &mut dimensions {
            *dimension = self.count()?;
            if !self.lexer.accept(",") {
                break;
            }
        }
        Ok(dimensions)
    }

    fn variable(&mut self) -> Result<Variable<'a>> {
        let space = self.take("a declaration", |token| Space::named(token.strip_prefix('.')?))?;
        let alignment = if self.lexer.accept(".align") { self.count()? as usize } else { 0 };
        let element = self.element()?;
        // What a pointer parameter promises about its target does not affect the parameter.
        if self.lexer.accept(".ptr") {
            self.lexer.accept(".global");
            if self.lexer.accept(".align") {
                self.count()?;
            }
        }
        let name = self.name()?;
        let mut bytes = element.bytes();
        while self.lexer.accept("[") {
            let length = if self.lexer.token == "]" { 0 } else { self.count()? };
            bytes = bytes.saturating_mul(length as usize);
            self.expect("]")?;
        }
        let initializer = match self.lexer.accept("=").then(|| self.operand()).transpose()? {
            Some(Operand::List(values)) => values,
            value => value.into_iter().collect(),
        };
        let bytes = bytes.max(initializer.len() * element.bytes());
        let alignment = alignment.max(element.bytes()).max(1);
        Ok(Variable { name, space, element, alignment, bytes, initializer })
    }

    /// The statements up to and including the closing brace.
    fn block(&mut self) -> Result<Vec<Statement<'a>>> {
        let mut statements = Vec::new();
        while !self.lexer.accept("}") {
            if self.lexer.accept("{") {
                statements.push(Statement::Block(self.block()?));
            } else if self.lexer.accept(".reg") {
                let element = self.element()?;
                statements.extend(self.list(";", |parser| parser.register(element))?);
            } else {
                match self.lexer.token {
                    ";" | ".pragma" => self.skip_past(";")?,
                    ".loc" => self.lexer.skip_line(),
                    token if token.starts_with('.') => {
                        statements.push(Statement::Variable(self.variable()?));
                        self.expect(";")?;
                    }
                    _ => statements.push(self.label_or_instruction()?),
                }
            }
        }
        Ok(statements)
    }

    fn register(&mut self, element: Type) -> Result<Statement<'a>> {
        let name = self.name()?;
        let count = self.lexer.accept("<").then(|| self.count()).transpose()?;
        if count.is_some() {
            self.expect(">")?;
        }
        Ok(Statement::Register { name, count, element })
    }

    fn label_or_instruction(&mut self) -> Result<Statement<'a>> {
        let line = self.lexer.line;
        let guard = self.lexer.accept("@").then(|| self.operand()).transpose()?;
        let word = self.name()?;
        if !self.lexer.accept(":") {
            let operands = self.list(";", Self::operand)?;
            return Ok(Statement::Instruction(Instruction { line, guard, opcode: word, operands }));
        }
        if self.lexer.accept(".branchtargets") {
            return Ok(Statement::BranchTargets(word, self.list(";", Self::operand)?));
        }
        if self.lexer.accept(".callprototype") {
            self.skip_past(";")?;
        }
        Ok(Statement::Label(word))
    }

    fn operand(&mut self) -> Result<Operand<'a>> {
        if self.lexer.accept("{") {
            return Ok(Operand::List(self.list("}", Self::operand)?));
        } else if self.lexer.accept("(") {
            return Ok(Operand::List(self.list(")", Self::operand)?));
        } else if self.lexer.accept("!") {
            return Ok(Operand::Negated(self.name()?));
        } else if self.lexer.accept("[") {
            let address = self.operand()?;
            self.expect("]")?;
            return Ok(Operand::Memory(Box::new(address)));
        } else if self.lexer.token.starts_with(|first: char| first == '-' || first.is_ascii_digit())
        {
            return self.number();
        }
        let name = self.name()?;
        if name == "generic" && self.lexer.accept("(") {
            let name = self.name()?;
            self.expect(")")?;
            Ok(Operand::Generic(name, self.offset()?))
        } else if self.lexer.accept("|") {
            Ok(Operand::List(vec![Operand::Name(name, 0), self.operand()?]))
        } else {
            Ok(Operand::Name(name, self.offset()?))
        }
    }

    fn offset(&mut self) -> Result<i64> {
        if !self.lexer.accept("+") && self.lexer.token != "-" {
            return Ok(0);
        }
        match self.number()? {
            Operand::Integer(offset) => Ok(offset),
            _ => fail!(InvalidPtx, "an offset must be an integer"),
        }
    }

    fn number(&mut self) -> Result<Operand<'a>> {
        let negative = self.lexer.accept("-");
        self.take("a number", |token| {
            let integer = |digits: &str, radix| {
                let value = u64::from_str_radix(digits.trim_end_matches('U'), radix).ok()? as i64;
                Some(Operand::Integer(if negative { value.wrapping_neg() } else { value }))
            };
            let double = |bits: u64| Operand::Double(bits ^ u64::from(negative) << 63);
            match token.split_at_checked(2).unwrap_or_default() {
                ("0f" | "0F", digits) => {
                    let bits = u32::from_str_radix(digits, 16).ok()?;
                    Some(Operand::Single(bits ^ u32::from(negative) << 31))
                }
                ("0d" | "0D", digits) => u64::from_str_radix(digits, 16).ok().map(double),
                ("0x" | "0X", digits) => integer(digits, 16),
                ("0b" | "0B", digits) => integer(digits, 2),
                _ => integer(token, if token.starts_with('0') { 8 } else { 10 })
                    .or_else(|| token.parse().ok().map(f64::to_bits).map(double)),
            }
        })
    }

    /// Items separated by commas, up to and including `end`.
    fn list<T>(&mut self, end: &str, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.lexer.accept(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn name(&mut self) -> Result<&'a str> {
        let starts_name = |first: char| first.is_ascii_alphabetic() || "_$%".contains(first);
        self.take("a name", |token| token.starts_with(starts_name).then_some(token))
    }

    fn element(&mut self) -> Result<Type> {
        self.take("a type", |token| Type::named(token.strip_prefix('.')?))
    }

    fn count(&mut self) -> Result<u32> {
        self.take("a count", |token| token.parse().ok())
    }

    fn expect(&mut self, expected: &str) -> Result {
        self.take(expected, |token| (token == expected).then_some(()))
    }

    fn skip_past(&mut self, end: &str) -> Result {
        while self.lexer.token != end && !self.lexer.next().is_empty() {}
        self.expect(end)
    }

    /// Consumes the next token, which `convert` must accept.
    fn take<T>(&mut self, expected: &str, convert: impl FnOnce(&'a str) -> Option<T>) -> Result<T> {
        let token = self.lexer.token;
        let value = convert(token)
            .ok_or_else(|| error!(InvalidPtx, "expected {expected} but found `{token}`"))?;
        self.lexer.next();
        Ok(value)
    }
}
