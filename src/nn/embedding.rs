//! A table of vectors, looked up by index.

use super::layer;
use crate::error::{Result, ensure};
use crate::graph::{Tensor, Variable};
use crate::runtime::{Init, Store};

/// One learnt vector for each index. An index out of range fails the run.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// `[rows, width]`, drawn from the standard normal distribution.
    pub weight: Variable,
    padding: Option<usize>,
    transposed: bool,
}

impl Embedding {
    /// Adds `{name}.weight`.
    pub fn new(store: &mut Store, name: &str, rows: usize, width: usize) -> Result<Self> {
        let weight =
            store.parameter(&format!("{name}.weight"), &[rows, width], Init::Normal(1.0))?;
        Ok(Self::from_variable(weight, None))
    }

    /// Adds `{name}.weight`, whose row `padding` starts as zeros and gets no gradient from this layer.
    pub fn with_padding(
        store: &mut Store,
        name: &str,
        rows: usize,
        width: usize,
        padding: usize,
    ) -> Result<Self> {
        ensure!(
            padding < rows,
            InvalidArgument,
            "`{name}`: the padding index {padding} is outside 0..{rows}"
        );
        let name = format!("{name}.weight");
        let mut table = store.initial_value(&name, &[rows, width], Init::Normal(1.0))?;
        let row_bytes = width * table.dtype().size();
        table.bytes_mut()[padding * row_bytes..][..row_bytes].fill(0);
        Ok(Self::from_variable(store.variable(&name, table)?, Some(padding)))
    }

    pub(crate) fn from_variable(weight: Variable, padding: Option<usize>) -> Self {
        Self { weight, padding, transposed: false }
    }

    /// The same layer, for a weight that is `[width, rows]`.
    #[cfg(feature = "pretrained")]
    pub(crate) fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }

    /// The positions of the padding's row among the weight's elements, for a weight of this shape.
    #[cfg(feature = "extract")]
    pub(crate) fn padding_elements(&self, shape: &[usize]) -> Vec<usize> {
        match (self.padding, self.transposed) {
            (None, _) => Vec::new(),
            (Some(row), false) => (row * shape[1]..(row + 1) * shape[1]).collect(),
            (Some(row), true) => (row..shape[0] * shape[1]).step_by(shape[1]).collect(),
        }
    }

    /// Maps integers of any shape to `[.., width]`, in the weight's type.
    ///
    /// For mixed precision, cast the result.
    #[track_caller]
    pub fn forward<'g>(&self, indices: Tensor<'g>) -> Tensor<'g> {
        layer(self.weight, indices, || {
            let indices = indices.as_indices("index")?;
            let table = indices.graph.read(self.weight);
            let rows = if self.transposed { table.t() } else { table }.take(0, indices);
            // Masking the rows that were taken, and not the table, keeps per-example gradients factored.
            Ok(self.padding.map_or(rows, |padding| {
                indices.eq(padding as f64).unsqueeze(-1).select(rows.stop_gradient(), rows)
            }))
        })
    }
}
