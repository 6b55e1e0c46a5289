//! Datasets in host memory, and files of arrays.

mod dataset;

pub use crate::array::{load_safetensors, save_safetensors};
pub use dataset::{Batches, Dataset};
