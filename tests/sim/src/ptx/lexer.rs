//! Splits PTX into words, strings and single punctuation marks.

pub struct Lexer<'a> {
    rest: &'a str,
    rest_line: u32,
    /// The token that `next` will return; empty at the end of the text.
    pub token: &'a str,
    pub line: u32,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut lexer = Self { rest: text, rest_line: 1, token: "", line: 1 };
        lexer.next();
        lexer
    }

    pub fn next(&mut self) -> &'a str {
        self.skip_blanks();
        let (token, rest) = self.rest.split_at(token_length(self.rest));
        self.rest = rest;
        self.line = self.rest_line;
        std::mem::replace(&mut self.token, token)
    }

    /// Consumes the next token if it is `token`.
    pub fn accept(&mut self, token: &str) -> bool {
        let found = self.token == token;
        if found {
            self.next();
        }
        found
    }

    /// Skips a directive that ends with its line instead of a semicolon.
    pub fn skip_line(&mut self) {
        let line = self.line;
        while self.line == line && !self.next().is_empty() {}
    }

    fn skip_blanks(&mut self) {
        loop {
            let length = match self.rest.as_bytes() {
                [b'/', b'/', ..] => self.rest.find('\n').unwrap_or(self.rest.len()),
                [b'/', b'*', ..] => self.rest.find("*/").map_or(self.rest.len(), |end| end + 2),
                [first, ..] if first.is_ascii_whitespace() => 1,
                _ => return,
            };
            let (blank, rest) = self.rest.split_at(length);
            self.rest_line += blank.bytes().filter(|&byte| byte == b'\n').count() as u32;
            self.rest = rest;
        }
    }
}

fn token_length(text: &str) -> usize {
    if let Some(string) = text.strip_prefix('"') {
        return string.find('"').map_or(text.len(), |end| end + 2);
    }
    let bytes = text.as_bytes();
    let is_decimal = matches!(bytes, [b'0'..=b'9', b'.' | b'e' | b'E', ..]);
    let mut length = 0;
    loop {
        length += match bytes[length..] {
            // `.reg.b32` is two directives, but `add.s32` and `%tid.x` are one word.
            [b'.', ..] if length > 0 && bytes[0] == b'.' => break,
            [b'e' | b'E', b'+' | b'-', ..] if is_decimal => 2,
            [b':', b':', ..] => 2,
            [byte, ..] if byte.is_ascii_alphanumeric() || b"_$%.".contains(&byte) => 1,
            _ => break,
        };
    }
    length.max(text.chars().next().map_or(0, char::len_utf8))
}
