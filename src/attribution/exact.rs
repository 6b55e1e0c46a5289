//! Dot products and cosines of whole gradients.

use super::directions::{Form, Recipe};
use super::layout::{find_layers, parameter_names};
use super::norms::norms;
use super::pairwise::{Pairwise, Queries};
use super::survey::Survey;
use super::table::Table;
use super::work::Work;
use super::{Method, parts};
use crate::data::Examples;
use crate::error::Result;
use crate::per_example::Found;

/// Writes each example's squared norm.
pub(super) fn rank_own(work: &mut Work<'_>, table: &mut Table<'_>) -> Result<Survey> {
    let norms = norms(work, "norms", work.training, work.share)?;
    table.write_own(work.share.iter().map(|&example| (example, norms[example].powi(2))))?;
    Ok(Survey::of_norms(&norms))
}

/// Writes each query's ranking.
pub(super) fn rank_queries(
    work: &mut Work<'_>,
    examples: &Examples,
    table: &mut Table<'_>,
) -> Result<Survey> {
    let queries = &Queries::survey(work, examples)?;
    let norms = match work.scoring.method_used() {
        Method::Cosine => Some(norms(work, "norms", work.training, work.share)?),
        _ => None,
    };
    let found = find_layers(&work.loaded, examples)?;
    let forms = found.iter().map(form).collect();
    let layers = &Vec::from_iter(found.into_iter().map(|found| found.layer));
    let names = &parameter_names(&work.loaded);
    let of_queries = norms.is_some().then_some(queries.norms.as_slice());
    let recipe =
        Recipe { queries: examples, layers, forms, names, preconditioner: None, norms: of_queries };
    let room = parts::room(work, &[work.training, examples])?;
    Pairwise { queries, recipe, norms, room }.rank(work, table)
}

fn form(Found { layer, sides }: &Found) -> Form {
    let is_embedding = sides.iter().any(|side| side.is_looked_up);
    if layer.positions == 1 && !is_embedding { Form::RankOne } else { Form::Dense }
}
