//! Influence with an eigenvalue-corrected Kronecker factorisation of the Fisher matrix.
//!
//! Each layer's gradient is a matrix `M`. With a basis `U` for its rows and `V` for its columns, the
//! Fisher matrix is taken to be diagonal in `U' M V`, and that diagonal is measured.

mod eigenvectors;
mod file;
mod fit;

use super::directions::{Form, Recipe};
use super::factors::Damped;
use super::layout::Layout;
use super::pairwise::{Pairwise, Queries};
use super::parts;
use super::stage::stage;
use super::survey::Survey;
use super::table::Table;
use super::work::Work;
use crate::data::Examples;
use crate::error::Result;
use crate::extract::Pass;

/// Writes each query's ranking.
pub(super) fn rank_queries(
    work: &mut Work<'_>,
    examples: &Examples,
    table: &mut Table<'_>,
) -> Result<Survey> {
    file::check_destination(work)?;
    let queries = &Queries::survey(work, examples)?;
    let room = parts::room(work, &[work.training, examples])?;
    let damped = &factors(work, room)?;
    let layout @ Layout { layers, names, .. } = &damped.factors.layout;
    let counts = [work.training.len(), examples.len()];
    let forms = (0..layers.len()).map(|layer| form(layout, layer, counts)).collect();
    let recipe = Recipe {
        queries: examples,
        layers,
        forms,
        names,
        preconditioner: Some(damped),
        norms: None,
    };
    Pairwise { queries, recipe, norms: None, room }.rank(work, table)
}

/// Writes each example's score with itself.
pub(super) fn rank_own(work: &mut Work<'_>, table: &mut Table<'_>) -> Result<Survey> {
    file::check_destination(work)?;
    let room = parts::room(work, &[work.training])?;
    let damped = &factors(work, room)?;
    let layout = &damped.factors.layout;
    let _stage = stage("scoring");
    let mut scores = vec![0f64; work.share.len()];
    for layers in fit::parts_of(layout, room) {
        let name = &format!("self-{}", layers.start);
        let pass = Pass { name, examples: work.training, indices: work.share, sums: &[] };
        let rows = parts::scoped(work, |work| {
            let inverse = damped.load(&mut work.loaded, layers.clone())?;
            work.gradient_rows(&pass, |g, gradients| {
                let each = layers.clone().rev().map(|layer| {
                    inverse
                        .bases
                        .rotate(gradients, layer)
                        .weighted_squares(inverse.scales(g, layer))
                });
                each.reduce(|a, b| a + b).expect("a part has a layer").unsqueeze(1)
            })
        })?;
        rows.for_each(|position, row| scores[position] += f64::from(row[0]))?;
    }
    let scored = || work.share.iter().copied().zip(scores.iter().copied());
    table.write_own(scored())?;
    let mut survey = Survey::default();
    scored().for_each(|(example, score)| survey.add(example, score));
    Ok(survey)
}

fn factors(work: &mut Work<'_>, room: usize) -> Result<Damped> {
    let scoring = work.scoring;
    let factors = match &scoring.factors {
        Some(path) => file::open(work, path)?,
        None => fit::fit(work, room)?,
    };
    if let Some(path) = &scoring.save_factors {
        file::save(work, &factors, path)?;
    }
    factors.damped(scoring.damping_used().expect("EK-FAC is damped"))
}

/// Either the training examples are rotated into the eigenbases, or the queries out of them.
fn form(layout: &Layout, index: usize, [examples, queries]: [usize; 2]) -> Form {
    let layer = &layout.layers[index];
    let [rows, columns] = layer.widths().map(|width| width as f64);
    let [for_rows, for_columns] = layout.bases[index].clone().map(|basis| {
        layout.blocks[basis].iter().map(|block| (block.width as f64).powi(2)).sum::<f64>()
    });
    let rotating_in = examples as f64 * (for_rows + for_columns);
    let rotating_out = queries as f64 * (columns * for_rows + rows * for_columns);
    if layer.positions == 1 && rotating_in < rotating_out { Form::Rotated } else { Form::Dense }
}
