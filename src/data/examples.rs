//! What a job needs of a dataset, whatever its format and whatever model it feeds.

use crate::array::Array;
use crate::error::Result;

/// Examples that were checked when they were opened, and can be read in any order.
pub(crate) trait Examples: Send + Sync {
    /// The number of examples, which is at least 1.
    fn len(&self) -> usize;

    /// The length that an example is padded to. Only examples of one length share a batch.
    fn padded_length(&self, _example: usize) -> usize {
        0
    }

    /// These examples, stacked along a first axis: the model's inputs, and then what its loss needs.
    /// An example may be named more than once.
    fn batch(&self, examples: &[usize]) -> Result<Vec<Array>>;
}
