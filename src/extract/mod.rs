//! Per-example gradients of a model and a dataset in files: what the `pergrad` command does.
//!
//! A [`Job`] names the model, the data and the loss. A [`Request`] names what to compute.
//!
//! ```no_run
//! use pergrad::data::Source;
//! use pergrad::extract::{Job, Loss, Output, Request};
//!
//! let job = Job::new("model.onnx", Source::new("train.npz")).loss(Loss::CrossEntropy);
//! let request = Request::new([Output::Norms, Output::ClippedSum]).clip(1.0);
//! let summary = job.extract(&request, "gradients.safetensors")?;
//! println!("{} examples", summary.examples);
//! # Ok::<(), pergrad::Error>(())
//! ```

mod annotations;
mod batches;
mod budget;
mod check;
mod checksums;
mod class_axis;
mod collision;
mod curvature;
mod file;
mod fingerprint;
mod gram;
mod inspect;
mod job;
mod journal;
mod layout;
mod loss;
mod measure;
mod merge;
mod model_files;
mod named;
mod non_finite;
mod objective;
mod onnx_parameters;
mod output_kind;
mod partial;
mod pending;
mod progress;
mod rank;
mod request;
mod rescaling;
mod rows;
mod run;
mod selection;
mod settings;
mod shard;
mod sweep;
mod watch;
mod writer;

pub use check::CheckReport;
pub use inspect::{Inspection, inspect};
pub use job::{Job, Precision};
pub use loss::Loss;
pub use merge::merge;
pub use output_kind::OutputKind;
pub use rank::Rank;
pub use request::{Output, Request};
pub use run::Summary;
pub use shard::Shard;

pub(crate) use crate::runtime::overlap;
pub(crate) use budget::{Budget, Wording, resized};
pub(crate) use collision::{refuse_output_in_data, would_join};
pub(crate) use curvature::with_keys;
pub(crate) use file::Gradients;
pub(crate) use fingerprint::{data_fingerprint, fingerprint};
pub(crate) use journal::Journal;
pub(crate) use layout::{SHARD_KEYS, TOKENS};
pub(crate) use loss::Criterion;
pub(crate) use model_files::ModelFiles;
pub(crate) use named::named;
pub(crate) use non_finite::NonFinite;
pub(crate) use objective::{Model as LoadedModel, Objective};
pub(crate) use partial::PartialFolder;
pub(crate) use pending::Pending;
pub(crate) use request::{DEFAULT_PROJECTION_DIM, Projection};
pub(crate) use rows::Rows;
pub(crate) use settings::{MODEL_CLASSES, Settings};
pub(crate) use sweep::{Loaded, Pass};
pub(crate) use watch::Watch;
