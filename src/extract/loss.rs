//! The losses that can be put on a model's first output.

use super::named::named;
use crate::array::TensorType;
use crate::data::Target;
use crate::error::{Result, ensure, error};
use crate::graph::Tensor;
use crate::onnx;

named! {
    /// The loss of one example, from the model's first output.
    pub enum Loss {
        /// Of logits with classes on the last axis, summed over the positions whose target is not
        /// -100. Targets are never shifted. They may also be probabilities.
        CrossEntropy = "cross-entropy",
        /// The mean of the squared errors.
        Mse = "mse",
        /// The mean of the binary cross-entropies, from logits.
        Bce = "bce",
        /// The output is the loss.
        Output = "output",
    }
}

impl Loss {
    /// Models that are exported for serving often end in the function that this loss begins with.
    pub(super) fn warn_unless_logits(self, file: &onnx::File) {
        let operator = match self {
            Self::CrossEntropy => "Softmax",
            Self::Bce => "Sigmoid",
            Self::Mse | Self::Output => return,
        };
        if file.ends_in(operator) {
            tracing::warn!(
                "the model ends in a {operator}, and --loss {self} applies a second one, so these are \
                 not the usual gradients; export the model without it, so that it returns logits"
            );
        }
    }

    /// What the data must hold for an output of this type, which is that of a batch of one.
    pub(super) fn target(self, output: &TensorType) -> Result<Target> {
        if !output.dtype.is_float() {
            return Err(error!(
                DType,
                "the model's first output is {output}, which has no gradient"
            )
            .help("export the model so that it returns logits or values first, not labels"));
        }
        ensure!(output.len() > 0, Shape, "the model's first output is {output}, which is empty");
        let shape = own_shape(&output.shape).to_vec();
        match (self, shape.split_last()) {
            (Self::CrossEntropy, Some((&count, positions))) if count > 1 => {
                Ok(Target::Classes { shape: positions.to_vec(), count })
            }
            (Self::CrossEntropy, _) => {
                Err(error!(Shape, "cross-entropy needs two classes or more on the last axis")
                    .detail(format_args!("for one example, the model's first output is {output}"))
                    .help("for a single logit, use --loss bce"))
            }
            (Self::Mse, _) => Ok(Target::Values { shape }),
            (Self::Bce, _) => Ok(Target::Probabilities { shape }),
            (Self::Output, _) if output.len() == 1 => Ok(Target::None),
            (Self::Output, _) => Err(error!(Shape, "--loss output needs one number an example")
                .detail(format_args!("for one example, the model's first output is {output}"))
                .help("choose another --loss, or sum the output in the model")),
        }
    }

    /// `target` is a batch of one of what [`target`](Self::target) asked for.
    pub(super) fn of<'g>(self, output: Tensor<'g>, target: Option<Tensor<'g>>) -> Tensor<'g> {
        let output = output.widen().reshape([&[1], own_shape(&output.shape())].concat());
        let Some(target) = target else { return output.sum() };
        let values = || target.cast(output.dtype());
        match self {
            Self::CrossEntropy if target.dtype().is_float() => {
                // A class of probability 0 adds nothing, even if its logit is masked with -inf.
                -(values() * values().eq(0.0).select(0.0, output.log_softmax(-1))).sum()
            }
            Self::CrossEntropy => output.cross_entropy(target).sum(),
            Self::Mse => output.squared_error(values()).mean(),
            Self::Bce => output.binary_cross_entropy_with_logits(values()).mean(),
            Self::Output => output.sum(),
        }
    }
}

/// A model that ends in `squeeze()` has dropped its batch axis.
fn own_shape(shape: &[usize]) -> &[usize] {
    shape.strip_prefix(&[1]).unwrap_or(shape)
}
