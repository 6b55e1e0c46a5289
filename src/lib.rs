//! A CUDA-backed deep learning engine with exact per-example gradients.

mod array;
mod autodiff;
mod backend;
mod compile;
pub mod data;
mod error;
mod graph;
pub mod nn;
mod ops;
pub mod optim;
mod per_example;
mod plan;
mod primitive;
mod runtime;

pub use array::{Array, DType, Element};
pub use autodiff::{Backward, Source, Sources};
pub use error::{Error, ErrorKind, Result};
pub use graph::{Effect, Graph, Tensor, Variable};
pub use ops::{
    AttentionMask, Axes, HostError, IGNORED_LABEL, INFER, Keep, Kernel, Operand, PerAxis, Sliding,
    unbroadcast_axes,
};
pub use per_example::{Form, PerExample};
pub use runtime::{
    Device, GradientReport, Init, Input, Inputs, Options, PlanSummary, Program, Store,
    WeightOptions, check_gradients,
};

pub use {half, ndarray};
