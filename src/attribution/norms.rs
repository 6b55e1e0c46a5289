//! The norms of gradients, however small.

use super::stage::stage;
use super::work::Work;
use crate::array::DType;
use crate::data::Examples;
use crate::error::Result;
use crate::extract::{Loaded, Pass};

/// A gradient of a smaller norm, as a confident prediction has, may have squares that underflow in `f32`.
const FAINT: f64 = 1e-15;

/// One for every example, which is 0 for those that are not among `indices`.
pub(super) fn norms(
    work: &mut Work<'_>,
    name: &str,
    examples: &Examples,
    indices: &[usize],
) -> Result<Vec<f64>> {
    let _stage = stage("measuring norms");
    let mut norms = vec![0f64; examples.len()];
    let pass = Pass { name, examples, indices, sums: &[] };
    let rows = work.gradient_rows(&pass, |_, gradients| gradients.norms().unsqueeze(1))?;
    rows.for_each(|position, row| norms[indices[position]] = row[0].into())?;

    let faint = &Vec::from_iter(indices.iter().copied().filter(|&it| norms[it] < FAINT));
    let pass = Pass { name: &format!("faint-{name}"), examples, indices: faint, sums: &[] };
    // There may be room for fewer dense gradients than `--batch-size`.
    let Loaded { job, objective, reserved, .. } = work.loaded;
    let mut fitted = job.clone();
    fitted.batch_size = None;
    let mut loaded = Loaded { job: &fitted, objective, store: &mut *work.loaded.store, reserved };
    let rows = loaded.gradient_rows(work.journal, &pass, |g, gradients| {
        let squares = gradients.parameters().iter().map(|&parameter| {
            gradients.dense(parameter).unsqueeze(1).flatten(1).cast(DType::F64).square().sum_over(1)
        });
        g.stack(Vec::from_iter(squares), 1).sum_over(1).sqrt().unsqueeze(1)
    })?;
    rows.for_each(|position, row| norms[faint[position]] = row[0].into())?;
    Ok(norms)
}
