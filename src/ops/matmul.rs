//! Matrix products.

use super::broadcast_shapes;
use crate::array::TensorType;
use crate::error::{ensure, error};
use crate::graph::{Op, Tensor};

impl Tensor<'_> {
    /// The matrix product of floats, as in NumPy: leading axes broadcast, and a vector is a row on
    /// the left or a column on the right.
    #[track_caller]
    pub fn matmul(self, other: Self) -> Self {
        self.op("matmul", || {
            self.expect_same_dtype(other)?;
            self.expect_float()?;
            let have_axes = self.rank() > 0 && other.rank() > 0;
            ensure!(have_axes, Shape, "cannot multiply {self:?} by {other:?}: use `*` for scalars");
            let a = if self.rank() == 1 { self.unsqueeze(0) } else { self };
            let b = if other.rank() == 1 { other.unsqueeze(1) } else { other };
            let (columns, rows) = (a.dim(-1), b.dim(-2));
            if columns != rows {
                let error = error!(Shape, "cannot multiply {self:?} by {other:?}");
                return Err(error.help(format_args!(
                    "the left's {columns} columns must equal the right's {rows} rows"
                )));
            }
            let batch = broadcast_shapes(&a.batch_shape(), &b.batch_shape())?;
            let product = match b.rank() {
                // One large product is faster than many, and its weight gradient needs no sum.
                2 => a.merge_axes(0, a.rank() - 1).product(b, false),
                _ => a.with_batch(&batch).product(b.with_batch(&batch), false),
            };
            let mut shape = batch;
            if self.rank() > 1 {
                shape.push(a.dim(-2));
            }
            if other.rank() > 1 {
                shape.push(b.dim(-1));
            }
            Ok(product.reshape(shape))
        })
    }

    /// `self @ weight^T + bias`, with the weight `[outputs, inputs]` and the bias `[outputs]`, as in PyTorch.
    #[track_caller]
    pub fn linear(self, weight: Self, bias: Option<Self>) -> Self {
        self.op("linear", || {
            ensure!(
                weight.rank() == 2,
                Shape,
                "expected a weight [outputs, inputs], got {weight:?}"
            );
            let inputs = weight.extent(1);
            let fits = self.shape().last() == Some(&inputs);
            ensure!(fits, Shape, "expected [.., {inputs}] for the weight {weight:?}, got {self:?}");
            let product = self.matmul(weight.t());
            let Some(bias) = bias else { return Ok(product) };
            let outputs = weight.extent(0);
            ensure!(bias.shape() == [outputs], Shape, "expected a bias [{outputs}], got {bias:?}");
            Ok(product + bias)
        })
    }

    /// [`Op::MatMul`].
    pub(crate) fn product(self, other: Self, precise: bool) -> Self {
        let shape = self.shape_with(self.rank() - 1, other.dim(-1));
        let ty = TensorType::new(self.dtype(), shape);
        self.graph.push(Op::MatMul { precise }, &[self, other], ty)
    }

    /// The axes before the last two.
    pub(super) fn batch_shape(self) -> Vec<usize> {
        self.shape()[..self.rank() - 2].to_vec()
    }

    pub(super) fn with_batch(self, batch: &[usize]) -> Self {
        self.broadcast_to([batch, &[self.dim(-2), self.dim(-1)]].concat())
    }
}
