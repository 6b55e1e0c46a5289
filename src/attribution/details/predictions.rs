//! The model's loss and prediction for each listed example, from a forward pass.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::batches::{Padding, expect_room};
use super::outputs::prediction;
use super::tokens::{Tokens, have_losses, pieces, row_of};
use crate::array::Array;
use crate::attribution::listed::{Listed, Reading};
use crate::attribution::table::Table;
use crate::data::Examples;
use crate::error::Result;
use crate::extract::{Loaded, LoadedModel, Loss, Objective};
use crate::graph::{Graph, Tensor};
use crate::pretrained::{Head, Tokenizer};
use crate::runtime::Program;

/// A batch is large enough to be efficient, and small enough that repeating its last example to
/// fill it wastes little.
const BATCH_EXAMPLES: usize = 16;
const BATCH_TOKENS: usize = 128;

/// Call it once the whole table is written, with the weights that the scores are about.
pub(in crate::attribution) fn add_predictions(
    loaded: &mut Loaded<'_>,
    training: Option<&Examples>,
    queries: Option<&Examples>,
    table: &mut Table<'_>,
) -> Result<()> {
    let _span = tracing::info_span!("predictions").entered();
    if table.listed.rows().next().is_some()
        && let Err(error) = read_all(loaded, training, queries, &mut table.listed)
    {
        tracing::warn!("a report will lack the model's predictions: {error}");
    }
    Ok(())
}

fn read_all(
    loaded: &mut Loaded<'_>,
    training: Option<&Examples>,
    queries: Option<&Examples>,
    listed: &mut Listed,
) -> Result<()> {
    listed.classes = class_names(loaded, training.or(queries)).unwrap_or_default();
    let split: BTreeSet<_> =
        listed.rows().filter(|row| row.shares.is_some()).map(|row| row.index).collect();
    let mut reader = Reader::new(loaded.objective, listed.classes.clone(), !split.is_empty());
    if let Some(queries) = queries {
        listed.queries = reader.read(loaded, queries, listed.lists.keys().copied().collect())?;
    }
    let Some(training) = training else { return Ok(()) };
    // Beside a query, a text is shaded by its shares, and its tokens' losses have no place.
    if !reader.has_token_losses() || queries.is_none() {
        let indices = listed.rows().map(|row| row.index).collect();
        listed.examples = reader.read(loaded, training, indices)?;
    }
    let Some(head) = reader.head else { return Ok(()) };
    for index in split {
        let tokens = Tokens::of(head, &training.batch(&[index])?, 0);
        listed.examples.entry(index).or_default().tokens =
            pieces(reader.tokenizer.as_ref(), &tokens.ids)?;
    }
    Ok(())
}

fn class_names(loaded: &Loaded<'_>, examples: Option<&Examples>) -> Option<Vec<String>> {
    let Loaded { job, objective, .. } = *loaded;
    let given = match &objective.model {
        LoadedModel::Onnx(_, criterion) => criterion.labelled(&job.data).classes,
        LoadedModel::Pretrained(..) => job.data.classes.clone(),
    };
    given.or_else(|| objective.class_names()).or_else(|| Some(examples?.schema().class_names))
}

struct Reader<'a> {
    /// `None` for an ONNX model.
    head: Option<Head>,
    loss: Loss,
    classes: Vec<String>,
    /// A model that is given ids need not have one.
    tokenizer: Option<Tokenizer>,
    forward: Program<'a, Vec<Array>>,
}

impl<'a> Reader<'a> {
    fn new(objective: &'a Objective, classes: Vec<String>, has_shares: bool) -> Self {
        let mut reader = Self {
            head: None,
            loss: objective.loss,
            classes,
            tokenizer: None,
            forward: Program::dynamic(|g, batch| forward(g, objective, batch)),
        };
        if let LoadedModel::Pretrained(_, checkpoint) = &objective.model {
            reader.head = Some(checkpoint.head());
            if has_shares || reader.has_token_losses() {
                reader.tokenizer = checkpoint.tokenizer().ok();
            }
        }
        reader
    }

    fn has_token_losses(&self) -> bool {
        self.head.is_some_and(have_losses)
    }

    fn read(
        &mut self,
        loaded: &mut Loaded<'_>,
        examples: &Examples,
        indices: BTreeSet<usize>,
    ) -> Result<BTreeMap<usize, Reading>> {
        let mut indices = Vec::from_iter(indices);
        indices.sort_by_key(|&index| Reverse(examples.padded_length(index)));
        let mut readings = BTreeMap::new();
        let Some(&longest) = indices.first() else { return Ok(readings) };
        let size = self.batch_size(loaded, examples, longest)?;
        let padding = Padding::new(examples, indices.iter().copied());
        for chunk in indices.chunks(size) {
            let filled: Vec<_> = chunk.iter().copied().cycle().take(size).collect();
            let batch = padding.batch(&filled)?;
            let outputs = self.forward.run(loaded.store, &batch)?;
            for (row, &index) in chunk.iter().enumerate() {
                readings.insert(index, self.reading(&batch, &outputs, row)?);
            }
        }
        Ok(readings)
    }

    fn batch_size(
        &mut self,
        loaded: &Loaded<'_>,
        examples: &Examples,
        longest: usize,
    ) -> Result<usize> {
        let most = loaded.job.batch_size.unwrap_or(BATCH_EXAMPLES).min(BATCH_EXAMPLES);
        let size = (BATCH_TOKENS / examples.padded_length(longest).max(1)).clamp(1, most);
        // The job has taken one example's gradient, so there is room for its forward pass.
        if size == 1 {
            return Ok(1);
        }
        let batch = examples.batch(&vec![longest; size])?;
        Ok(if expect_room(loaded, &mut self.forward, &batch).is_ok() { size } else { 1 })
    }

    /// `outputs` are those of [`forward`].
    fn reading(&self, batch: &[Array], outputs: &[Array], row: usize) -> Result<Reading> {
        let losses: Vec<f32> = row_of(&outputs[0], row);
        let loss = Some(losses.iter().sum()).filter(|loss: &f32| loss.is_finite());
        let mut reading = Reading { loss, ..Reading::default() };
        let Some(predicted) = outputs.get(1) else { return Ok(reading) };
        let target = &batch[batch.len() - 1];
        let Some(head) = self.head.filter(|&head| have_losses(head)) else {
            reading.prediction =
                prediction(self.loss, &row_of(predicted, row), &row_of(target, row));
            return Ok(reading);
        };

        let tokens = Tokens::of(head, batch, row);
        reading.tokens = pieces(self.tokenizer.as_ref(), &tokens.ids)?;
        reading.token_losses = tokens.pick(&losses);
        let [predicted, labels]: [Vec<i64>; 2] = [predicted, target].map(|all| row_of(all, row));
        for (token, at) in tokens.counted().filter(|&(_, at)| predicted[at] != labels[at]) {
            let expected = match head {
                Head::LanguageModel => {
                    let after_the_last = [tokens.ids[token - 1], predicted[at]];
                    pieces(self.tokenizer.as_ref(), &after_the_last)?.remove(1)
                }
                _ => self.class_name(predicted[at] as usize),
            };
            reading.expected.insert(token, expected);
        }
        Ok(reading)
    }

    fn class_name(&self, class: usize) -> String {
        self.classes.get(class).cloned().unwrap_or_else(|| class.to_string())
    }
}

/// Each token's loss and likeliest label; or each example's loss, and its outputs if they are one row.
fn forward<'g>(g: &'g Graph, objective: &Objective, batch: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
    let of_example = |row: &[Tensor<'g>]| {
        let example: Vec<_> = row.iter().map(|tensor| tensor.unsqueeze(0)).collect();
        let last = example[example.len() - 1];
        let (loss, outputs) = match &objective.model {
            LoadedModel::Pretrained(model, checkpoint) => {
                let logits = model.example_logits(&example);
                if have_losses(checkpoint.head()) {
                    return Ok(vec![logits.cross_entropy(last), logits.argmax(-1)]);
                }
                (model.loss_of_logits(logits, last), logits)
            }
            LoadedModel::Onnx(..) if objective.loss == Loss::Output => {
                return Ok(vec![objective.example_loss(&example)]);
            }
            LoadedModel::Onnx(model, criterion) => {
                let outputs = model.forward_example(&example[..example.len() - 1]);
                (criterion.of(outputs, Some(last)), outputs)
            }
        };
        let is_one_row = outputs.shape().iter().filter(|&&extent| extent > 1).count() <= 1;
        Ok(if is_one_row { vec![loss, outputs] } else { vec![loss] })
    };
    g.try_op("predict", || g.vectorized(batch, of_example)).unwrap_or_else(|| vec![g.poison()])
}
