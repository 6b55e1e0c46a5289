//! A CUDA-backed deep learning engine with exact per-example gradients.
//!
//! A [`Store`] holds [`Variable`]s on a [`Device`]. A [`Program`] is a closure that builds a [`Graph`] of
//! [`Tensor`]s; it is compiled once for each set of input shapes, and a run returns [`Array`]s.
//!
//! - [`Tensor::grad`] differentiates, and [`Graph::per_example`] does so for each example.
//! - In a program, only assigns change variables. [`Graph::after`] puts them in order, and a race does not compile.
//!
//! ```
//! use pergrad::{Device, Program, Store, ndarray::array};
//!
//! let mut store = Store::new(Device::auto())?;
//! let w = store.variable("w", [0f32, 0.0])?;
//! let mut step = Program::new(|g, [x, y]| {
//!     let loss = x.matmul(g.read(w)).squared_error(y).mean();
//!     [loss.after([w.assign_sub(0.25 * loss.grad(w))])]
//! });
//! let (x, y) = (array![[1f32, 0.0], [0.0, 2.0]], array![3f32, -2.0]);
//! for _ in 0..100 {
//!     step.run(&mut store, (&x, &y))?;
//! }
//! assert!((store.get(w)?.as_slice::<f32>()?[0] - 3.0).abs() < 1e-5);
//! # Ok::<(), pergrad::Error>(())
//! ```
//!
//! # Modules and features
//!
//! | module | what it has | feature |
//! | --- | --- | --- |
//! | [`nn`] | layers | |
//! | [`optim`] | optimisers and learning-rate schedules | |
//! | [`privacy`] | DP-SGD and its accountants | |
//! | [`data`] | batches and safetensors files; with `extract`, datasets in files | |
//! | [`onnx`] | models from ONNX files | `onnx` |
//! | [`pretrained`] | Hugging Face models and their tokenizers | `pretrained` |
//! | [`extract`] | per-example gradients from files to a file | `extract` |
//! | [`train`] | fine-tuning from files to a folder, privately too | `extract` |
//! | [`attribution`] | which examples look wrong, and which mattered | `extract` |
//! | [`report`] | scores or gradients as an HTML page | `extract` |
//!
//! The default feature `cli` builds the `pergrad` command and turns on `extract`, which turns on `onnx`
//! and `pretrained`. With `default-features = false` the crate is the engine alone. CUDA needs no
//! feature and no toolkit: its libraries are loaded when a GPU is first asked for.
//!
//! Warnings and timings go through the `tracing` crate, so install a subscriber to see them.

// The table above links to modules that a feature can leave out.
#![cfg_attr(not(feature = "extract"), allow(rustdoc::broken_intra_doc_links))]

mod array;
#[cfg(feature = "extract")]
pub mod attribution;
mod autodiff;
mod backend;
mod compile;
pub mod data;
mod error;
#[cfg(feature = "extract")]
pub mod extract;
mod graph;
#[cfg(feature = "extract")]
mod html;
pub mod nn;
#[cfg(feature = "onnx")]
pub mod onnx;
mod ops;
pub mod optim;
mod per_example;
mod plan;
#[cfg(feature = "pretrained")]
pub mod pretrained;
mod primitive;
mod printable;
pub mod privacy;
#[cfg(feature = "extract")]
pub mod report;
mod runtime;
#[cfg(feature = "extract")]
pub mod train;

pub use array::{Array, DType, Element};
pub use autodiff::{Backward, GradientSource, GradientSources};
pub use backend::collective::ProcessGroup;
pub use error::{Error, ErrorKind, Result};
pub use graph::{Effect, Graph, Tensor, Variable};
pub use ops::{
    AttentionMask, Axes, BranchResult, CrossEntropy, HostError, IGNORED_LABEL, INFER,
    Interpolation, Keep, Kernel, Operand, PerAxis, Sliding,
};
pub use per_example::{Form, PerExample, ProjectionMap};
// The command escapes all that it prints.
#[doc(hidden)]
pub use printable::Printable;
pub use runtime::{
    Device, DeviceArray, GradientReport, Init, Input, Inputs, PlanSummary, Program, StepCost,
    StepKind, Store, StoreOptions, WeightOptions, check_gradients,
};

pub use {half, ndarray};

/// Runs the Rust in the README and the manual as doctests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/per-example.md")]
#[doc = include_str!("../docs/memory.md")]
#[doc = include_str!("../docs/privacy.md")]
#[doc = include_str!("../docs/checkpoints.md")]
#[doc = include_str!("../docs/distributed.md")]
#[cfg_attr(feature = "extract", doc = include_str!("../docs/data.md"))]
#[cfg_attr(feature = "pretrained", doc = include_str!("../docs/pretrained.md"))]
#[cfg_attr(feature = "pretrained", doc = include_str!("../docs/texts.md"))]
#[cfg_attr(feature = "onnx", doc = include_str!("../docs/onnx.md"))]
struct Manual;
