//! A CUDA-backed deep learning engine with exact per-example gradients.
#![allow(dead_code, unused_imports)]

mod array;
mod backend;
mod error;
mod plan;
mod primitive;

pub use array::{Array, DType, Element};
pub use error::{Error, ErrorKind, Result};
