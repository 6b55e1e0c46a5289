//! Named arrays in safetensors files.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::Path;

use safetensors::{Dtype, SafeTensors, View};

use super::{Array, DType, TensorType};
use crate::error::{Result, error};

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

/// Reads every array in a safetensors file, by name.
pub fn load_safetensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, Array>> {
    let (path, name) = (path.as_ref(), path.as_ref().display());
    let bytes = std::fs::read(path).map_err(|cause| error!(Io, "cannot read {name}: {cause}"))?;
    let file = SafeTensors::deserialize(&bytes)
        .map_err(|cause| error!(Format, "{name} is not a whole safetensors file: {cause}"))?;
    let mut arrays = BTreeMap::new();
    for (key, view) in file.iter() {
        let Some(&(dtype, _)) = DTYPES.iter().find(|(_, stored)| *stored == view.dtype()) else {
            return Err(error!(
                Format,
                "`{key}` in {name} has the unsupported type {}",
                view.dtype()
            ));
        };
        let ty = TensorType::new(dtype, view.shape()).checked()?;
        arrays.insert(key.to_owned(), Array::from_bytes(ty, view.data()));
    }
    Ok(arrays)
}

/// Writes named arrays and text metadata to a safetensors file, which NumPy and PyTorch can open.
///
/// The file gets its name only once it is whole, so a failure leaves any earlier file as it was.
pub fn save_safetensors<'a>(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (&'a str, &'a Array)>,
    metadata: &[(&str, &str)],
) -> Result<()> {
    let path = path.as_ref();
    let failed =
        |cause: &dyn std::fmt::Display| error!(Io, "cannot write {}: {cause}", path.display());
    let metadata: HashMap<_, _> =
        metadata.iter().map(|&(key, text)| (key.into(), text.into())).collect();
    let tensors = arrays.into_iter().map(|(name, array)| (name, Stored(array)));
    let bytes = safetensors::serialize(tensors, Some(metadata)).map_err(|cause| failed(&cause))?;
    write_atomically(path, &bytes).map_err(|cause| failed(&cause))
}

fn write_atomically(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
    // Created as any other file is, so that it gets the usual permissions.
    let mut partial =
        tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
    partial.write_all(bytes)?;
    partial.as_file().sync_all()?;
    partial.persist(path)?;
    Ok(())
}

struct Stored<'a>(&'a Array);

impl View for Stored<'_> {
    fn dtype(&self) -> Dtype {
        let pair = DTYPES.iter().find(|(own, _)| *own == self.0.dtype());
        pair.expect("the table has every type").1
    }

    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        self.0.bytes().into()
    }

    fn data_len(&self) -> usize {
        self.0.bytes().len()
    }
}
