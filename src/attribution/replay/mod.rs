//! Exact influence, by differentiating through a run of `pergrad train`.

mod group;
mod job;
mod retraining;
mod terms;

pub(super) use job::score;
