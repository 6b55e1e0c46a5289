//! The loss of one example of a model.

use super::objective::Objective;
use super::{Inputs, Model};
use crate::error::{Result, error};
use crate::graph::Tensor;

impl Model {
    /// The loss of one example: one row of each array in a batch of `Checkpoint::examples`.
    ///
    /// Those are the pixels, or the ids with any mask and token types, and then the labels. A language
    /// model's labels are the ids that follow.
    pub(crate) fn example_loss<'g>(&self, example: &[Tensor<'g>]) -> Tensor<'g> {
        self.example_loss_by(example, |logits, target| self.loss_of_logits(logits, target))
    }

    /// As [`example_loss`](Self::example_loss), with this function of the logits and the labels.
    pub(crate) fn example_loss_by<'g>(
        &self,
        example: &[Tensor<'g>],
        loss: impl FnOnce(Tensor<'g>, Tensor<'g>) -> Tensor<'g>,
    ) -> Tensor<'g> {
        example[0].op("example_loss", || {
            let (inputs, mask, target) = parts(example)?;
            let loss = loss(self.logits(inputs), target);
            Ok(match (self.objective, mask) {
                (Objective::NextToken | Objective::TokenLabels, _) | (_, None) => loss,
                // An empty text with no special tokens is all padding, and counts for nothing.
                (_, Some(mask)) => mask.at(1, 0).squeeze(0).select(loss, 0.0),
            })
        })
    }

    /// The logits from which [`example_loss`](Self::example_loss) comes.
    pub(crate) fn example_logits<'g>(&self, example: &[Tensor<'g>]) -> Tensor<'g> {
        example[0].op("example_logits", || Ok(self.logits(parts(example)?.0)))
    }

    /// The loss of a batch of one, from its logits.
    pub(crate) fn loss_of_logits<'g>(&self, logits: Tensor<'g>, target: Tensor<'g>) -> Tensor<'g> {
        self.objective.loss(logits, target)
    }

    /// The terms of that loss, for a language model or a classifier of tokens.
    pub(crate) fn token_losses<'g>(&self, logits: Tensor<'g>, target: Tensor<'g>) -> Tensor<'g> {
        self.objective.token_losses(logits, target)
    }
}

/// An example's inputs, their mask, and its target.
fn parts<'g>(example: &[Tensor<'g>]) -> Result<(Inputs<'g>, Option<Tensor<'g>>, Tensor<'g>)> {
    Ok(match *example {
        [pixels, target] if pixels.dtype().is_float() => {
            (Inputs::pixel_values(pixels), None, target)
        }
        [ids, target] => (Inputs::input_ids(ids), None, target),
        [ids, mask, target] => (Inputs::input_ids(ids).right_padded(mask), Some(mask), target),
        [ids, mask, types, target] => {
            let inputs = Inputs::input_ids(ids).right_padded(mask).token_type_ids(types);
            (inputs, Some(mask), target)
        }
        _ => {
            let count = example.len();
            return Err(error!(InvalidArgument, "{count} arrays are no example of this model"));
        }
    })
}
