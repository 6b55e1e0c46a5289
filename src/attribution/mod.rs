//! Scores from gradients: which examples look wrong, and which mattered to a prediction.
//!
//! ```no_run
//! use pergrad::attribution::Scoring;
//! use pergrad::data::Source;
//! use pergrad::extract::{Job, Loss};
//!
//! let job = Job::new("model.onnx", Source::new("train.npz")).loss(Loss::CrossEntropy);
//! job.score(&Scoring::suspects(), "suspects.csv")?;
//! job.score(&Scoring::queries(Source::new("test.npz")).top(5), "influences.csv")?;
//! # Ok::<(), pergrad::Error>(())
//! ```

mod candidates;
mod details;
mod directions;
mod ekfac;
mod exact;
mod factors;
mod index;
mod layout;
pub(crate) mod listed;
mod merge;
mod norms;
mod output;
mod pairwise;
mod parts;
mod projected;
mod queries;
mod ranking;
mod record;
mod replay;
mod rescored;
pub(crate) mod roughness;
mod run;
mod saved;
mod scoring;
mod stage;
mod survey;
mod suspects;
mod table;
mod whitening;
mod work;

pub use merge::merge;
pub(crate) use record::{Record, path_beside as record_path};
pub use scoring::{Method, Scoring};
pub(crate) use table::unguarded;
