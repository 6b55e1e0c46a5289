//! Each token's share of a score `v . g`, where `g` is the gradient of a training text's loss.
//!
//! Where the loss is a sum over tokens, a token's share is the derivative of its own loss along `v`.
//! A classifier has one loss. But a layer's gradient is a sum over the positions that the layer was
//! applied to, so its part of the score splits by position.

use std::ops::Range;

use super::batches::{Padding, expect_room};
use super::tokens::{self, Tokens};
use crate::array::Array;
use crate::attribution::listed::{Listed, Row, Shares};
use crate::attribution::table::Table;
use crate::autodiff::Backward;
use crate::data::Examples;
use crate::error::Result;
use crate::extract::{Loaded, LoadedModel, Objective};
use crate::graph::{Graph, Tensor};
use crate::pretrained::{self, Head};
use crate::runtime::Program;

/// Whether [`add_shares`] needs the direction of a query that has been written.
pub(in crate::attribution) fn wants_shares(
    objective: &Objective,
    table: &Table<'_>,
    query: usize,
) -> bool {
    let LoadedModel::Pretrained(_, checkpoint) = &objective.model else { return false };
    let Listed { lists, scope, .. } = &table.listed;
    let mut first = lists.iter().take(scope.queries_with_shares);
    checkpoint.head() != Head::ImageClassifier
        && first.any(|(&own, ends)| own == query && ends.iter().any(|rows| !rows.is_empty()))
}

/// Splits the first scores of a `group` of queries that has just been written, if they are of texts.
///
/// `direction` takes a query's position in the group, as `[1]`, and gives its `v`: a tensor for each
/// parameter. For a cosine, any multiple of `v` will do.
pub(in crate::attribution) fn add_shares(
    loaded: &mut Loaded<'_>,
    training: &Examples,
    table: &mut Table<'_>,
    group: Range<usize>,
    direction: impl for<'g> Fn(&'g Graph, Tensor<'g>) -> Vec<Tensor<'g>> + Sync,
) -> Result<()> {
    let objective = loaded.objective;
    let LoadedModel::Pretrained(model, checkpoint) = &objective.model else { return Ok(()) };
    let Listed { scope, are_cosines: is_cosine, .. } = table.listed;
    let queries =
        Vec::from_iter(group.clone().filter(|&query| wants_shares(objective, table, query)));
    if queries.is_empty() {
        return Ok(());
    }
    let mut wanted = Vec::new();
    for (query, ends) in table.listed.lists.iter_mut().filter(|(own, _)| queries.contains(own)) {
        let rows = ends.iter_mut().flat_map(|rows| rows.iter_mut().take(scope.rows_with_shares));
        wanted.push((query - group.start, rows.collect()));
    }

    let _span = tracing::info_span!("shares").entered();
    let head = checkpoint.head();
    let columns = training.names().len();
    let mut splitter = Splitter {
        training,
        head,
        is_cosine,
        direct: Program::dynamic(|g, position| {
            let parts = direction(g, position[0]).into_iter().zip(&objective.parameters);
            parts.map(|(part, &parameter)| shaped_like(part, g.read(parameter))).collect()
        }),
        split: Program::dynamic(|g, inputs| {
            let (example, direction) = inputs.split_at(columns);
            match head {
                Head::SequenceClassifier => by_position(g, objective, example, direction),
                _ => vec![by_loss(objective, model, example, direction)],
            }
        }),
    };
    if let Err(error) = splitter.run(loaded, wanted) {
        tracing::warn!("a report will lack the tokens' shares: {error}");
        table.listed.scope.queries_with_shares = 0;
    }
    Ok(())
}

/// Whether an example's loss is a sum over its tokens.
pub(in crate::attribution) fn has_token_losses(objective: &Objective) -> bool {
    matches!(&objective.model, LoadedModel::Pretrained(_, it) if tokens::have_losses(it.head()))
}

/// Keeps the shares of a query that has just been written. `of` gives an example's, by position.
pub(in crate::attribution) fn add_known_shares<'a>(
    objective: &Objective,
    training: &Examples,
    table: &mut Table<'_>,
    query: usize,
    of: impl Fn(usize) -> &'a [f64],
) -> Result<()> {
    let LoadedModel::Pretrained(_, checkpoint) = &objective.model else { return Ok(()) };
    // They cost nothing more, so every listed row gets them.
    for row in table.listed.lists.get_mut(&query).into_iter().flatten().flatten() {
        let tokens = Tokens::of(checkpoint.head(), &training.batch(&[row.index])?, 0);
        let shares = Vec::from_iter(of(row.index).iter().map(|&share| share as f32));
        row.shares = Some(Shares { tokens: tokens.pick(&shares), rest: None });
    }
    Ok(())
}

fn shaped_like<'g>(part: Tensor<'g>, parameter: Tensor<'g>) -> Tensor<'g> {
    part.reshape(parameter.shape()).cast(parameter.dtype())
}

/// The gradient is linear in the tokens' weights, so its own gradient by them is a forward derivative.
fn by_loss<'g>(
    objective: &Objective,
    model: &pretrained::Model,
    example: &[Tensor<'g>],
    direction: &[Tensor<'g>],
) -> Tensor<'g> {
    let losses = model.token_losses(model.example_logits(example), example[example.len() - 1]);
    let weights = losses.full_like(1.0);
    let backward = Backward::seeded(losses, weights).zeros_if_unconnected(true);
    let gradients = backward.grad(&objective.parameters);
    let mut along = Backward::seeded(gradients[0], direction[0]);
    for (&gradient, &part) in gradients.iter().zip(direction).skip(1) {
        along = along.and_seeded(gradient, part);
    }
    along.grad(weights)
}

/// The share of each position, and what belongs to none.
fn by_position<'g>(
    g: &'g Graph,
    objective: &Objective,
    example: &[Tensor<'g>],
    direction: &[Tensor<'g>],
) -> Vec<Tensor<'g>> {
    objective.gradients(g, example).dot_by_position(direction, example[0].dim(1)).into()
}

struct Splitter<'a> {
    training: &'a Examples,
    head: Head,
    is_cosine: bool,
    direct: Program<'a, Vec<Array>>,
    split: Program<'a, Vec<Array>>,
}

impl Splitter<'_> {
    /// Takes each query's position in its group, and its rows.
    fn run(&mut self, loaded: &mut Loaded<'_>, wanted: Vec<(usize, Vec<&mut Row>)>) -> Result<()> {
        expect_room(loaded, &mut self.direct, [0i64])?;
        let mut longest_that_fits = 0;
        let indices = wanted.iter().flat_map(|(_, rows)| rows).map(|row| row.index);
        let padding = Padding::new(self.training, indices);
        for (position, rows) in wanted {
            let direction = self.direct.run_on_device(loaded.store, [position as i64])?;
            for row in rows {
                let example = padding.batch(&[row.index])?;
                let uploaded = example.iter().map(|array| loaded.store.upload(array));
                let mut inputs = uploaded.collect::<Result<Vec<_>>>()?;
                inputs.extend_from_slice(&direction);
                let length = example[0].len();
                if length > longest_that_fits {
                    expect_room(loaded, &mut self.split, &inputs)?;
                    longest_that_fits = length;
                }
                let parts = self.split.run(loaded.store, &inputs)?;
                row.shares = self.shares(&example, &parts, row.score);
            }
        }
        Ok(())
    }

    /// `None` unless they are finite.
    fn shares(&self, example: &[Array], parts: &[Array], score: f64) -> Option<Shares> {
        let parts: Vec<_> = parts.iter().map(Array::to_vec::<f64>).collect();
        let sum: f64 = parts.iter().flatten().sum();
        // A cosine is the product over two norms.
        let scale = if self.is_cosine { score / sum } else { 1.0 };
        let scaled = |part: &Vec<f64>| Vec::from_iter(part.iter().map(|x| (scale * x) as f32));
        let parts: Vec<_> = parts.iter().map(scaled).collect();
        if !parts.iter().flatten().all(|share| share.is_finite()) {
            return None;
        }
        let tokens = Tokens::of(self.head, example, 0).pick(&parts[0]);
        Some(Shares { tokens, rest: parts.get(1).map(|rest| rest[0]) })
    }
}
