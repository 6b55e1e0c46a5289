//! Differentiating through a finished run: the derivative of a query's loss by each example's weight.
//!
//! Training is a chain of steps, so reverse mode goes from the last step to the first. It carries the
//! *adjoints*: the loss's derivatives by the weights and the optimiser's state at that step. The states
//! themselves are computed again from a few checkpoints. This is the algorithm REPLAY, as MAGIC uses it
//! (arXiv 2504.16430).

mod adjoints;
mod memory;
mod query;
mod recorded;
mod reversal;
mod saved;
mod schedule;
mod timeline;

pub(crate) use recorded::Recorded;
pub(crate) use reversal::{Replay, Wanted};
