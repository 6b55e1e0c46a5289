//! A model of either kind, in training or in evaluation mode.

use std::path::Path;

use crate::array::Array;
use crate::error::Result;
use crate::extract::{Criterion, LoadedModel, Loss, Objective};
use crate::graph::{Graph, Tensor, Variable};
use crate::ops::IGNORED_LABEL;
use crate::per_example::PerExample;
use crate::runtime::Store;
use crate::{onnx, pretrained};

pub(super) struct Network {
    model: Model,
    pub parameters: Vec<Variable>,
    is_adapter: bool,
    mixes_examples: bool,
    loss: Loss,
}

enum Model {
    Onnx(Box<onnx::Model>, Criterion),
    Pretrained(pretrained::Model),
}

impl Network {
    /// In evaluation mode.
    pub fn new(objective: &Objective) -> Self {
        let (model, is_adapter) = match &objective.model {
            LoadedModel::Onnx(model, criterion) => {
                (Model::Onnx(model.clone(), criterion.clone()), false)
            }
            LoadedModel::Pretrained(model, checkpoint) => {
                (Model::Pretrained(model.clone()), checkpoint.is_adapter())
            }
        };
        let parameters = objective.parameters.clone();
        Self { model, parameters, is_adapter, mixes_examples: false, loss: objective.loss }
    }

    /// With dropout, and with batch statistics unless the run is private: they would have no noise.
    pub fn in_training(self, dropout: Option<f64>, is_private: bool) -> Self {
        let (model, mixes_examples) = match self.model {
            Model::Onnx(model, criterion) => {
                let mixes = !is_private && model.has_batch_norm();
                let model = if mixes { model.with_batch_statistics() } else { *model };
                (Model::Onnx(Box::new(model.with_dropout(dropout)), criterion), mixes)
            }
            Model::Pretrained(model) => {
                let mixes = !is_private && model.has_batch_norm();
                let model = if mixes { model.with_batch_statistics() } else { model };
                (Model::Pretrained(model.with_dropout(dropout)), mixes)
            }
        };
        Self { model, mixes_examples, ..self }
    }

    pub fn is_onnx(&self) -> bool {
        matches!(self.model, Model::Onnx(..))
    }

    pub fn is_adapter(&self) -> bool {
        self.is_adapter
    }

    /// Whether a BatchNorm takes the batch's statistics, so that a rank can neither split nor pad its share.
    pub fn mixes_examples(&self) -> bool {
        self.mixes_examples
    }

    /// Whether a text's dropout depends on the length that it is padded to.
    pub fn has_attention_dropout(&self) -> bool {
        matches!(&self.model, Model::Pretrained(model) if model.has_attention_dropout())
    }

    /// The loss of a batch of one, summed over its counted tokens.
    pub fn example_loss<'g>(&self, example: &[Tensor<'g>]) -> Tensor<'g> {
        match &self.model {
            Model::Onnx(model, criterion) => criterion.of_example(model, example),
            Model::Pretrained(model) => model.example_loss(example),
        }
    }

    /// Each row's entry in `draws` seeds its dropout.
    pub fn per_example<'g>(
        &self,
        g: &'g Graph,
        batch: &[Tensor<'g>],
        draws: Tensor<'g>,
    ) -> PerExample<'g> {
        g.per_example_with_draws(&self.parameters, batch, draws, |one| self.example_loss(one))
    }

    /// Each example's loss.
    pub fn losses<'g>(&self, g: &'g Graph, batch: &[Tensor<'g>], draws: Tensor<'g>) -> Tensor<'g> {
        if self.mixes_examples {
            return g.op("losses", || self.mixed_losses(g, batch));
        }
        self.per_example(g, batch, draws).losses()
    }

    /// Each example's loss, with `weights` for the examples, `[B]`, or for their tokens, `[B, T]`.
    pub fn weighted_losses<'g>(
        &self,
        g: &'g Graph,
        batch: &[Tensor<'g>],
        draws: Tensor<'g>,
        weights: Tensor<'g>,
    ) -> Tensor<'g> {
        let (Model::Pretrained(model), 2) = (&self.model, weights.rank()) else {
            let losses = self.losses(g, batch, draws);
            return losses * weights.cast(losses.dtype());
        };
        let inputs = [&[weights], batch].concat();
        let examples = g.per_example_with_draws(&self.parameters, &inputs, draws, |one| {
            model.example_loss_by(&one[1..], |logits, target| {
                let losses = model.token_losses(logits, target);
                (losses * one[0].cast(losses.dtype())).sum().cast(logits.dtype().widened())
            })
        });
        examples.losses()
    }

    /// Each example's loss, and the gradients of the sum of those times their `weights`.
    pub fn gradients<'g>(
        &self,
        g: &'g Graph,
        batch: &[Tensor<'g>],
        draws: Tensor<'g>,
        weights: Tensor<'g>,
    ) -> (Tensor<'g>, Vec<Tensor<'g>>) {
        let (losses, gradient) = self.gradients_on_demand(g, batch, draws, weights);
        (losses, (0..self.parameters.len()).map(gradient).collect())
    }

    /// As [`gradients`](Self::gradients), with a function that builds the one at a position.
    pub fn gradients_on_demand<'g>(
        &self,
        g: &'g Graph,
        batch: &[Tensor<'g>],
        draws: Tensor<'g>,
        weights: Tensor<'g>,
    ) -> (Tensor<'g>, Box<dyn Fn(usize) -> Tensor<'g> + 'g>) {
        if !self.mixes_examples {
            let examples = self.per_example(g, batch, draws);
            let losses = examples.losses();
            return (losses, Box::new(move |index| examples.weighted_sum_at(index, weights)));
        }
        g.share_batch(weights);
        let losses = self.losses(g, batch, draws);
        let total = (losses * weights.cast(losses.dtype())).sum();
        let gradients: Vec<_> = total.grad(self.parameters.clone());
        (losses, Box::new(move |index| gradients[index]))
    }

    /// The batch goes through the model whole, and then each row of the output through the loss.
    fn mixed_losses<'g>(&self, g: &'g Graph, batch: &[Tensor<'g>]) -> Result<Tensor<'g>> {
        let (inputs, target) = batch.split_at(batch.len() - usize::from(self.loss != Loss::Output));
        let output = match &self.model {
            Model::Onnx(model, _) => model.forward(inputs)[0],
            Model::Pretrained(model) => model.logits(pretrained::Inputs::pixel_values(inputs[0])),
        };
        let losses = g.vectorized(&[&[output], target].concat(), |row| {
            let row: Vec<_> = row.iter().map(|tensor| tensor.unsqueeze(0)).collect();
            Ok(vec![match &self.model {
                Model::Onnx(_, criterion) => criterion.of(row[0], row.get(1).copied()),
                Model::Pretrained(model) => model.loss_of_logits(row[0], row[1]),
            }])
        })?;
        Ok(losses[0])
    }

    /// What the summed loss of a batch's first `rows` is divided by to give PyTorch's mean: the
    /// positions that a cross-entropy counts, or else the examples.
    pub fn counted(&self, batch: &[Array], rows: usize) -> usize {
        let Some(target) = batch.last().filter(|_| self.loss == Loss::CrossEntropy) else {
            return rows;
        };
        let shape = target.shape();
        let elements = rows * shape[1..].iter().product::<usize>();
        match &self.model {
            Model::Onnx(_, criterion) if target.dtype().is_float() => {
                let class_axis = criterion.inner_axis().map_or(shape.len() - 1, |it| it as usize);
                elements / shape[class_axis]
            }
            _ => {
                let labels = target.to_vec::<i64>();
                labels[..elements].iter().filter(|&&label| label != IGNORED_LABEL).count()
            }
        }
    }

    pub fn save(&self, store: &Store, folder: &Path) -> Result<()> {
        match &self.model {
            Model::Onnx(model, _) => model.save(store, folder),
            Model::Pretrained(model) => model.save(store, folder),
        }
    }
}
