//! What a model asks of a dataset.

use crate::array::DType;

/// What one input of a model takes from one example.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    pub name: String,
    pub dtype: DType,
    /// Without the batch axis. `None` is an axis of any extent.
    pub shape: Vec<Option<usize>>,
}
