//! Indented C.

#[derive(Default)]
pub(super) struct Code {
    pub text: String,
    depth: usize,
}

impl Code {
    /// Adds lines, and indents by the braces that end and begin them.
    pub fn add(&mut self, lines: &str) {
        for line in lines.lines().map(str::trim) {
            self.depth -= usize::from(line.starts_with('}'));
            self.text += &"    ".repeat(self.depth + 1);
            self.text += line;
            self.text.push('\n');
            self.depth += usize::from(line.ends_with('{'));
        }
    }
}

/// Adds formatted lines to a `Body`.
macro_rules! emit {
    ($body:expr, $($text:tt)+) => {{
        let lines = format!($($text)+);
        $body.code.add(&lines)
    }};
}
pub(super) use emit;
