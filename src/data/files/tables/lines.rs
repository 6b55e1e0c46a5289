//! The lines of a text file, whatever its character set and line ends.

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::data::files::format::Stream;
use crate::data::files::limits;
use crate::data::files::storage::unreadable;
use crate::error::{Bytes, Error, Result, error};

pub(super) struct Lines<'a> {
    pub path: &'a Path,
    /// That of the last line that was read, counting from 1.
    pub number: u64,
    reader: BufReader<Box<dyn Read>>,
    bytes: Vec<u8>,
    charset: Charset,
}

#[derive(Clone, Copy, PartialEq)]
enum Charset {
    /// All has been ASCII so far.
    Unknown,
    Utf8,
    /// What Excel saves in the West, and a guess for text that is not UTF-8 from this line on.
    Windows1252(u64),
}

impl<'a> Lines<'a> {
    pub fn open(stream: Stream<'a>) -> Result<Self> {
        let (path, head, mut reader) = (stream.path, stream.head()?, stream.reader()?);
        if head.starts_with(b"\xff\xfe\0\0") || head.starts_with(b"\0\0\xfe\xff") {
            return Err(error!(Format, "{} is UTF-32", path.display()).help("save it as UTF-8"));
        }
        let (encoding, mark) = Encoding::for_bom(&head).unzip();
        let skipped = reader.read_exact(&mut [0; 3][..mark.unwrap_or(0)]);
        skipped.map_err(|cause| unreadable(path, cause))?;
        let encoding = encoding.or_else(|| unmarked_utf16(&head));
        if let Some(encoding) = encoding.filter(|&own| own == UTF_16LE || own == UTF_16BE) {
            let decoder = Some(encoding.new_decoder_without_bom_handling());
            reader = BufReader::new(Box::new(Utf16 { reader, decoder }));
        }
        let charset = encoding.map_or(Charset::Unknown, |_| Charset::Utf8);
        Ok(Self { path, number: 0, reader, bytes: Vec::new(), charset })
    }

    /// Appends the next line to `row`, with its LF, CRLF or CR. Returns whether there was one.
    pub fn append(&mut self, row: &mut String) -> Result<bool> {
        self.bytes.clear();
        let path = self.path;
        loop {
            let buffer = self.reader.fill_buf().map_err(|cause| unreadable(path, cause))?;
            let len = match self.bytes.last() {
                Some(b'\n') => 0,
                Some(b'\r') => usize::from(buffer.first() == Some(&b'\n')),
                _ => memchr::memchr2(b'\n', b'\r', buffer).map_or(buffer.len(), |end| end + 1),
            };
            if len == 0 {
                break;
            }
            if row.len() + self.bytes.len() + len > limits::ROW_BYTES {
                let (line, limit) = (self.number + 1, Bytes(limits::ROW_BYTES));
                let problem = format!("the row is longer than the limit of {limit}");
                return Err(self.error(line, &problem).help("look for a quote that is not closed"));
            }
            self.bytes.extend_from_slice(&buffer[..len]);
            self.reader.consume(len);
        }
        if self.bytes.is_empty() {
            return Ok(false);
        }
        self.number += 1;
        self.decode(row).map(|()| true)
    }

    fn decode(&mut self, row: &mut String) -> Result<()> {
        match (str::from_utf8(&self.bytes), self.charset) {
            (Ok(text), _) if text.is_ascii() => row.push_str(text),
            (Ok(text), Charset::Unknown | Charset::Utf8) => {
                self.charset = Charset::Utf8;
                row.push_str(text);
            }
            (Err(_), Charset::Unknown) => {
                self.charset = Charset::Windows1252(self.number);
                return self.decode(row);
            }
            (Err(_), Charset::Windows1252(_)) => {
                row.push_str(&WINDOWS_1252.decode_without_bom_handling(&self.bytes).0);
            }
            (Err(_), Charset::Utf8) => return Err(self.not_utf8(self.number)),
            (Ok(_), Charset::Windows1252(since)) => return Err(self.not_utf8(since)),
        }
        Ok(())
    }

    fn not_utf8(&self, line: u64) -> Error {
        self.error(line, "the line is not UTF-8, though the file is").help("save it all as UTF-8")
    }

    pub fn error(&self, line: u64, problem: &str) -> Error {
        error!(Format, "{}, line {line}: {problem}", self.path.display())
    }

    pub fn warn_if_guessed(&self) {
        if let Charset::Windows1252(line) = self.charset {
            let path = self.path.display();
            tracing::warn!(
                "{path}, line {line} is not UTF-8, so the file was read as Windows-1252"
            );
        }
    }
}

/// Text that begins with mostly Latin letters has a zero in every other byte.
fn unmarked_utf16(head: &[u8]) -> Option<&'static Encoding> {
    let units = head.as_chunks::<2>().0;
    let mostly =
        |latin: fn(&&[u8; 2]) -> bool| 2 * units.iter().filter(latin).count() > units.len();
    let little = mostly(|unit| matches!(unit, [1..=255, 0])).then_some(UTF_16LE);
    little.or(mostly(|unit| matches!(unit, [0, 1..=255])).then_some(UTF_16BE))
}

/// UTF-16 as UTF-8. Damage is an error, and never a replacement character.
struct Utf16 {
    reader: BufReader<Box<dyn Read>>,
    /// Gone once the text has ended.
    decoder: Option<Decoder>,
}

impl Read for Utf16 {
    fn read(&mut self, text: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = &mut self.decoder {
            let bytes = self.reader.fill_buf()?;
            let ended = bytes.is_empty();
            let (outcome, read, written) =
                decoder.decode_to_utf8_without_replacement(bytes, text, ended);
            self.reader.consume(read);
            self.decoder.take_if(|_| ended);
            match outcome {
                DecoderResult::Malformed(..) if ended => {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                DecoderResult::Malformed(..) => {
                    return Err(io::Error::new(io::ErrorKind::InvalidData, "invalid UTF-16"));
                }
                DecoderResult::InputEmpty if written == 0 => {}
                _ => return Ok(written),
            }
        }
        Ok(0)
    }
}
