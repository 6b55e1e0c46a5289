//! Each kind of model's own loss.

use super::{Checkpoint, Head};
use crate::array::DType;
use crate::error::{Result, error};
use crate::graph::Tensor;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Objective {
    NextToken,
    TokenLabels,
    SingleLabel,
    MultiLabel,
    Regression,
}

impl Checkpoint {
    /// The name of the loss that `Model::example_loss` computes, as the command spells it.
    pub(crate) fn loss_name(&self) -> Result<&'static str> {
        if self.head() == Head::None {
            let class = self.architecture();
            return Err(error!(Format, "this {class} has no loss that is supported").help(
                "use a classifier that was trained from it, or export it with its loss to ONNX",
            ));
        }
        Ok(match self.objective()? {
            Objective::NextToken | Objective::TokenLabels | Objective::SingleLabel => {
                "cross-entropy"
            }
            Objective::MultiLabel => "bce",
            Objective::Regression => "mse",
        })
    }

    pub(super) fn objective(&self) -> Result<Objective> {
        let config = &self.files.config;
        let Some(classes) = self.limits.classes else { return Ok(Objective::NextToken) };
        if self.head() == Head::TokenClassifier {
            return Ok(Objective::TokenLabels);
        }
        Ok(match config.text("problem_type")? {
            None if classes == 1 => Objective::Regression,
            None | Some("single_label_classification") => Objective::SingleLabel,
            Some("multi_label_classification") => Objective::MultiLabel,
            Some("regression") => Objective::Regression,
            Some(_) => return Err(config.unsupported("problem_type")),
        })
    }
}

impl Objective {
    pub fn loss<'g>(self, logits: Tensor<'g>, target: Tensor<'g>) -> Tensor<'g> {
        // A confident classifier's gradient is `p - 1` for a `p` near 1, which `f32` would ruin.
        let precise = || logits.cast(DType::F64);
        let loss = match self {
            Self::NextToken | Self::TokenLabels => self.token_losses(logits, target).sum(),
            Self::SingleLabel => precise().cross_entropy(target).mean(),
            Self::MultiLabel => precise().binary_cross_entropy_with_logits(target).mean(),
            Self::Regression => precise().squared_error(target).mean(),
        };
        loss.cast(logits.dtype().widened())
    }

    pub fn token_losses<'g>(self, logits: Tensor<'g>, target: Tensor<'g>) -> Tensor<'g> {
        // A vocabulary is too wide for `f64`, and seldom so sure of a token.
        let logits = if self == Self::NextToken { logits } else { logits.cast(DType::F64) };
        logits.cross_entropy(target)
    }
}
