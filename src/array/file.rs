//! Named arrays in safetensors files, read and written one array at a time.
//!
//! A file is the length of its header, the header as JSON, and then each array's bytes.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, Value, json};

use super::replacement::unreadable;
use super::{Array, DType, TensorType, replacement};
use crate::error::{Error, Result, ensure, error};

const DTYPES: [(DType, Dtype); 8] = [
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::BF16, Dtype::BF16),
    (DType::F16, Dtype::F16),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::U8, Dtype::U8),
    (DType::Bool, Dtype::BOOL),
];

/// The header's key for text metadata.
const METADATA: &str = "__metadata__";

/// With an array's name after it, the metadata key whose value is that array's checksum.
pub(crate) const CHECKSUM_KEY: &str = "pergrad.crc32.";

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Reads every array in a safetensors file, by name. One that differs from the checksum that pergrad
/// saved with it is an error.
pub fn load_safetensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, Array>> {
    let file = ArrayFile::open(path.as_ref())?;
    file.names()
        .into_iter()
        .map(|name| file.read_verified(&name).map(|array| (name, array)))
        .collect()
}

/// Writes named arrays and text metadata to a safetensors file, which NumPy and PyTorch can open.
///
/// The file gets its name only once it is whole, so a failure leaves any earlier file as it was. It
/// keeps the permissions of that file, and a link is followed.
pub fn save_safetensors<'a>(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (impl AsRef<str>, &'a Array)>,
    metadata: &[(&str, &str)],
) -> Result<()> {
    let arrays: Vec<_> = arrays.into_iter().collect();
    let entries = arrays.iter().map(|(name, array)| (name.as_ref(), array.ty(), *array));
    write_arrays(path.as_ref(), entries, metadata, Ok)
}

/// As [`save_safetensors`], for arrays that `fetch` gives one at a time from each entry's handle.
pub(crate) fn write_arrays<'a, Handle, Fetched: Borrow<Array>>(
    path: &Path,
    entries: impl Iterator<Item = (&'a str, &'a TensorType, Handle)>,
    metadata: &[(&str, &str)],
    fetch: impl Fn(Handle) -> Result<Fetched>,
) -> Result<()> {
    let entries = widest_first(entries);
    let header = header(entries.iter().map(|&(name, ty, _)| (name, ty)), metadata)?;

    replacement::replace(path, |writer| {
        let failed = |cause| replacement::cannot_write(path, cause);
        writer.write_all(&header).map_err(failed)?;
        for (_, _, handle) in entries {
            writer.write_all(fetch(handle)?.borrow().bytes()).map_err(failed)?;
        }
        Ok(())
    })
}

/// As [`write_arrays`], with the checksums that [`ArrayFile::read_verified`] goes by.
pub(crate) fn write_with_checksums<'a, Handle: Copy>(
    path: &Path,
    entries: impl Iterator<Item = (&'a str, &'a TensorType, Handle)>,
    metadata: &[(&str, &str)],
    fetch: impl Fn(Handle) -> Result<Array>,
) -> Result<()> {
    let entries = widest_first(entries);
    let keys: Vec<_> = entries.iter().map(|(name, ..)| format!("{CHECKSUM_KEY}{name}")).collect();
    let header_with = |checksums: &[String]| {
        let mut metadata = metadata.to_vec();
        metadata.extend(keys.iter().zip(checksums).map(|(key, sum)| (key.as_str(), sum.as_str())));
        header(entries.iter().map(|&(name, ty, _)| (name, ty)), &metadata)
    };
    // Every checksum has eight digits, so the true header can take this one's place at the end.
    let mut checksums = vec!["0".repeat(8); entries.len()];
    let placeholder = header_with(&checksums)?;

    replacement::replace(path, |writer| {
        let failed = |cause| replacement::cannot_write(path, cause);
        writer.write_all(&placeholder).map_err(failed)?;
        for (&(_, _, handle), sum) in entries.iter().zip(&mut checksums) {
            let array = fetch(handle)?;
            *sum = checksum(&array);
            writer.write_all(array.bytes()).map_err(failed)?;
        }
        writer.rewind().map_err(failed)?;
        writer.write_all(&header_with(&checksums)?).map_err(failed)
    })
}

/// The order in which every array is aligned, for a reader that maps the file.
fn widest_first<'a, Handle>(
    entries: impl Iterator<Item = (&'a str, &'a TensorType, Handle)>,
) -> Vec<(&'a str, &'a TensorType, Handle)> {
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by_key(|(_, ty, _)| std::cmp::Reverse(ty.dtype.size()));
    entries
}

/// All that comes before the first array. Its keys are sorted, so equal contents give equal files.
pub(crate) fn header<'a>(
    entries: impl Iterator<Item = (&'a str, &'a TensorType)>,
    metadata: &[(&str, &str)],
) -> Result<Vec<u8>> {
    let metadata = metadata.iter().map(|&(key, text)| (key.to_owned(), Value::from(text)));
    let mut header = Map::from_iter([(METADATA.to_owned(), Value::Object(metadata.collect()))]);
    let mut end = 0;
    for (name, ty) in entries {
        let pair = DTYPES.iter().find(|(own, _)| *own == ty.dtype);
        let dtype = pair.expect("the table has every type").1;
        let offsets = [end, end + ty.bytes()];
        let entry = json!({ "dtype": dtype, "shape": ty.shape, "data_offsets": offsets });
        let is_new = header.insert(name.to_owned(), entry).is_none();
        ensure!(is_new, InvalidArgument, "the name `{name}` is taken: give each array its own");
        end = offsets[1];
    }
    let mut text = Value::Object(header).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}

/// An open safetensors file whose header is sound, and which is as long as that header says.
pub(crate) struct ArrayFile<'a> {
    path: &'a Path,
    file: File,
    header: Metadata,
    /// Where the first array begins.
    start: u64,
}

impl<'a> ArrayFile<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let name = path.display();
        let failed = |cause| unreadable(path, cause);
        let foreign = |cause: &dyn Display| {
            error!(Format, "{name} is not a safetensors file: {cause}")
                .help("from PyTorch, write one with `safetensors.torch.save_file`")
        };
        let mut file = File::open(path).map_err(failed)?;
        let len = file.metadata().map_err(failed)?.len();
        let mut prefix = [0; 8];
        if len < 8 {
            return Err(cut_short(path, "its header"));
        }
        file.read_exact(&mut prefix).map_err(failed)?;
        let header_len = u64::from_le_bytes(prefix);
        if header_len > MAX_HEADER_BYTES {
            return Err(foreign(&"it does not begin with the length of a header"));
        }
        let start = 8 + header_len;
        let held = len.checked_sub(start).ok_or_else(|| cut_short(path, "its header"))?;
        let mut text = vec![0; header_len as usize];
        file.read_exact(&mut text).map_err(failed)?;
        let header: Metadata = match serde_json::from_slice(&text) {
            Ok(header) => header,
            Err(cause) if text.starts_with(b"{") && !cause.is_data() => {
                return Err(error!(Format, "{name} is damaged: in its header, {cause}")
                    .help("copy or download it again, or use an earlier file"));
            }
            Err(cause) => return Err(foreign(&cause)),
        };

        let this = Self { path, file, header, start };
        let is_cut = |name: &String| this.info(name).data_offsets.1 as u64 > held;
        if let Some(first) = this.names().into_iter().find(is_cut) {
            return Err(cut_short(path, format_args!("`{first}`")));
        }
        let extra = held - this.header.data_len() as u64;
        ensure!(extra == 0, Format, "{name} is damaged: {extra} bytes follow its last array");
        Ok(this)
    }

    /// Whether a file begins as one of these does, be the rest of it sound or not.
    #[cfg(feature = "extract")]
    pub fn begins_as_one(start: &[u8]) -> bool {
        let Some((len, header)) = start.split_first_chunk() else { return false };
        u64::from_le_bytes(*len) <= MAX_HEADER_BYTES && header.starts_with(b"{")
    }

    pub fn path(&self) -> &Path {
        self.path
    }

    /// The arrays' names, in the order of their bytes.
    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    #[cfg(feature = "extract")]
    pub fn has(&self, name: &str) -> bool {
        self.header.info(name).is_some()
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    #[cfg_attr(not(feature = "extract"), expect(dead_code))]
    pub fn all_metadata(&self) -> BTreeMap<String, String> {
        self.header.metadata().clone().into_iter().flatten().collect()
    }

    /// The type and shape of one of [`names`](Self::names).
    pub fn ty(&self, name: &str) -> Result<TensorType> {
        let TensorInfo { dtype, shape, .. } = self.info(name);
        let path = self.path.display();
        match DTYPES.iter().find(|(_, stored)| stored == dtype) {
            Some(&(dtype, _)) => TensorType::new(dtype, shape.as_slice()).checked(),
            None => Err(error!(Format, "`{name}` in {path} has the unsupported type {dtype}")),
        }
    }

    /// The array of one of [`names`](Self::names).
    pub fn read(&self, name: &str) -> Result<Array> {
        self.read_part(name, self.ty(name)?, 0)
    }

    pub fn has_checksum(&self, name: &str) -> bool {
        self.metadata(&format!("{CHECKSUM_KEY}{name}")).is_some()
    }

    /// As [`read`](Self::read), but fails if the array differs from its checksum. One that another
    /// program wrote has none.
    pub fn read_verified(&self, name: &str) -> Result<Array> {
        let array = self.read(name)?;
        let key = format!("{CHECKSUM_KEY}{name}");
        if self.metadata(&key).is_some_and(|recorded| recorded != checksum(&array)) {
            let path = self.path.display();
            return Err(error!(Format, "{path} is damaged: `{name}` does not match its checksum")
                .help(format_args!(
                    "use another copy; if you changed it, remove `{key}` from the metadata"
                )));
        }
        Ok(array)
    }

    /// As [`read`](Self::read), for positions that its first axis has.
    #[cfg_attr(not(feature = "extract"), expect(dead_code))]
    pub fn read_rows(&self, name: &str, rows: Range<usize>) -> Result<Array> {
        let mut ty = self.ty(name)?;
        let skipped = rows.start * TensorType::new(ty.dtype, &ty.shape[1..]).bytes();
        ty.shape[0] = rows.len();
        self.read_part(name, ty, skipped)
    }

    fn read_part(&self, name: &str, ty: TensorType, skipped_bytes: usize) -> Result<Array> {
        let mut array = Array::zeros(ty.dtype, &ty.shape)?;
        let mut file = &self.file;
        let offset = self.info(name).data_offsets.0 + skipped_bytes;
        file.seek(SeekFrom::Start(self.start + offset as u64))
            .and_then(|_| file.read_exact(array.bytes_mut()))
            .map_err(|cause| unreadable(self.path, cause))?;
        if ty.dtype == DType::Bool {
            // Devices rely on a boolean being 0 or 1.
            array.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(array)
    }

    /// The CRC-32 of the bytes of one of [`names`](Self::names), which may be larger than memory.
    #[cfg(feature = "extract")]
    pub fn checksum(&self, name: &str) -> Result<u32> {
        let (start, end) = self.info(name).data_offsets;
        let mut hasher = crc32fast::Hasher::new();
        hash_range(&self.file, self.start + start as u64..self.start + end as u64, &mut hasher)
            .map_err(|cause| unreadable(self.path, cause))?;
        Ok(hasher.finalize())
    }

    /// The stored type, the shape and the position in the file of one of [`names`](Self::names).
    #[cfg(feature = "extract")]
    pub fn locate(&self, name: &str) -> (Dtype, &[usize], u64) {
        let TensorInfo { dtype, shape, data_offsets } = self.info(name);
        (*dtype, shape, self.start + data_offsets.0 as u64)
    }

    fn info(&self, name: &str) -> &TensorInfo {
        self.header.info(name).expect("the name came from the header")
    }
}

/// Feeds some bytes of a file to `hasher`, a little at a time.
#[cfg(feature = "extract")]
pub(crate) fn hash_range(
    mut file: &File,
    range: Range<u64>,
    hasher: &mut crc32fast::Hasher,
) -> std::io::Result<()> {
    const PIECE: u64 = 1 << 18;
    let mut piece = Vec::new();
    file.seek(SeekFrom::Start(range.start))?;
    for start in range.clone().step_by(PIECE as usize) {
        piece.resize(PIECE.min(range.end - start) as usize, 0);
        file.read_exact(&mut piece)?;
        hasher.update(&piece);
    }
    Ok(())
}

/// The CRC-32 of zlib, which any language has, in hexadecimal.
fn checksum(array: &Array) -> String {
    format!("{:08x}", crc32fast::hash(array.bytes()))
}

fn cut_short(path: &Path, part: impl Display) -> Error {
    error!(Format, "{} is truncated: it ends before the end of {part}", path.display())
        .help("the file is damaged: copy or download it again, or use an earlier file")
}
