//! Element types and host arrays.

mod dtype;
mod element;
mod file;
mod host;
pub(crate) mod replacement;
mod scalar;
mod storage;
mod tensor_type;

pub use dtype::DType;
pub use element::Element;
pub(crate) use element::{Convert, with_element};
pub(crate) use file::{ArrayFile, write_with_checksums};
#[cfg(feature = "extract")]
pub(crate) use file::{CHECKSUM_KEY, hash_range, header, write_arrays};
pub use file::{load_safetensors, save_safetensors};
pub use host::Array;
#[cfg(any(feature = "onnx", feature = "pretrained"))]
pub(crate) use replacement::unreadable;
pub(crate) use scalar::Scalar;
pub(crate) use storage::Recycler;
pub(crate) use tensor_type::TensorType;
