//! Datasets in host memory, and files of arrays.

mod dataset;
#[cfg(feature = "extract")]
mod examples;

pub use crate::array::{load_safetensors, save_safetensors};
pub use dataset::{Batches, Dataset};
#[cfg(feature = "extract")]
pub(crate) use examples::Examples;
