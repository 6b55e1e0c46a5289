//! Fine-tuning a model on a dataset in files, privately too: what `pergrad train` does.
//!
//! A [`Job`](crate::extract::Job) names the model, the data and the loss. A [`Training`] says how to train.
//!
//! ```no_run
//! use pergrad::pretrained::LoraOptions;
//! use pergrad::train::Training;
//! use pergrad::{data::Source, extract::Job};
//!
//! let job = Job::new("HuggingFaceTB/SmolLM2-135M-Instruct", Source::new("chats.jsonl"));
//! let outcome = job.train(&Training::new().lora(LoraOptions::new(8)).epsilon(8.0), "tuned")?;
//! println!("{} steps", outcome.steps);
//! # Ok::<(), pergrad::Error>(())
//! ```

mod batches;
mod curves;
mod data_tag;
mod descent;
mod discretion;
mod evaluation;
mod guarantee;
mod inputs;
mod metrics;
mod network;
mod options;
mod output;
mod private;
mod ranks;
mod recipe;
mod record;
mod replay;
mod run;
mod state;
mod workspace;

pub use guarantee::Guarantee;
pub use metrics::Metrics;
pub use options::{Algorithm, Decay, Training};
pub use run::Outcome;

pub(crate) use replay::{Recorded, Replay, Wanted};
