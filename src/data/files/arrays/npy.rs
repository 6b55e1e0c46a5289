//! The header of a `.npy` file: `{'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }`.

use std::io::Read;

use super::{Header, Part};
use crate::data::files::element::{Encoding, Kind};
use crate::data::files::limits;
use crate::data::files::names::quoted;
use crate::error::{Result, ensure, error};

pub(super) fn header(reader: &mut dyn Read, part: &Part<'_>) -> Result<Header> {
    let (mut start, mut len) = ([0; 8], [0; 4]);
    part.read(reader, &mut start)?;
    let [0x93, b'N', b'U', b'M', b'P', b'Y', version @ 1..=3, _] = start else {
        return Err(error!(Format, "{part} is not a NumPy array of format version 1, 2 or 3"));
    };
    part.read(reader, &mut len[..if version == 1 { 2 } else { 4 }])?;
    let (len, limit) = (u32::from_le_bytes(len) as usize, limits::NPY_HEADER_BYTES);
    ensure!(len <= limit, Format, "{part} has a header of {len} bytes; the limit is {limit}");
    let mut text = vec![0; len];
    part.read(reader, &mut text)?;

    let text = String::from_utf8_lossy(&text).replace('"', "'").replace(char::is_whitespace, "");
    let damaged = || error!(Format, "{part} is damaged: its header is {}", quoted(&text));
    let after = |key: &str| text.split_once(key).map(|(_, rest)| rest).ok_or_else(damaged);
    let between = |key: &str, end: char| after(key)?.split_once(end).ok_or_else(damaged);

    if text.contains("'descr':[") {
        let error = error!(Format, "{part} is a structured array, but plain numbers are needed");
        return Err(error.help("save each field as an array of its own, with `numpy.savez`"));
    }
    let encoding = encoding(between("'descr':'", '\'')?.0, part)?;
    let order = after("'fortran_order':")?;
    let column_major = order.starts_with("True");
    // Python 2 wrote long integers as `3L`.
    let extents = between("'shape':(", ')')?.0.split_terminator(',');
    let shape = extents.map(|extent| extent.trim_end_matches('L').parse()).collect();
    match shape {
        Ok(shape) if column_major || order.starts_with("False") => {
            Ok(Header { encoding, shape, column_major })
        }
        _ => Err(damaged()),
    }
}

fn encoding(descr: &str, part: &Part<'_>) -> Result<Encoding> {
    let code = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr);
    let kind = match code {
        "f8" => Kind::F64,
        "f4" => Kind::F32,
        "f2" => Kind::F16,
        "i8" => Kind::I64,
        "i4" => Kind::I32,
        "i2" => Kind::I16,
        "i1" => Kind::I8,
        "u8" => Kind::U64,
        "u4" => Kind::U32,
        "u2" => Kind::U16,
        "u1" => Kind::U8,
        "b1" => Kind::Bool,
        _ => {
            let held = match code.chars().next() {
                Some('O') => "pickled Python objects",
                Some('U' | 'S') => "strings",
                Some('c') => "complex numbers",
                Some('M' | 'm') => "dates or durations",
                _ => "an unsupported type",
            };
            let error = error!(Format, "{part} holds {held} ({}), not numbers", quoted(descr));
            return Err(error.help("save `array.astype(\"float32\")`, and number classes from 0"));
        }
    };
    Ok(Encoding { kind, big_endian: descr.starts_with('>') })
}
