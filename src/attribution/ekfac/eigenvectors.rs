//! Decomposes covariances on the host, in `f64`, as many at once as there are threads and memory for.

use std::cmp::Reverse;
use std::sync::{Mutex, PoisonError};
use std::thread;

use crate::array::Array;
use crate::attribution::stage::stage;
use crate::error::{Result, error};
use crate::extract::{Budget, Loaded};
use crate::graph::Variable;
use crate::primitive::linalg::eigh;
use crate::runtime::Store;

/// What a decomposition holds for each element of its matrix, at its peak.
const BYTES_AN_ELEMENT: usize = 7 * size_of::<f64>();

/// The bytes that it takes to decompose a block of this width.
pub(super) fn bytes(width: usize) -> usize {
    BYTES_AN_ELEMENT * width * width
}

/// Replaces each `[groups, width, width]` covariance with its eigenvectors, as columns.
pub(super) fn replace(loaded: &mut Loaded<'_>, covariances: &[Variable]) -> Result<()> {
    let _stage = stage("decomposing");
    let Loaded { job, reserved, .. } = *loaded;
    let mut queue = Vec::new();
    for &covariance in covariances {
        queue.push((loaded.store.shape(covariance)?[1], covariance));
    }
    // The widest go first, so that the threads end together.
    queue.sort_by_key(|&(width, _)| Reverse(width));
    let room = Budget::new(job, loaded.store).reserving(reserved).room();
    let threads = job.threads.unwrap_or_else(rayon::current_num_threads);
    let threads = threads.min(room / bytes(queue[0].0)).min(queue.len());

    let shared = Mutex::new((&mut *loaded.store, queue.into_iter()));
    let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
    let decompose_some = || loop {
        let (variable, mut matrices) = {
            let (store, queue) = &mut *lock();
            job.report_progress(covariances.len() - queue.len(), covariances.len());
            let Some((_, variable)) = queue.next() else { return Ok(()) };
            (variable, finite(store, variable)?)
        };
        let width = matrices.shape()[1];
        for matrix in bytemuck::cast_slice_mut(matrices.bytes_mut()).chunks_mut(width * width) {
            decompose(matrix, width)?;
        }
        lock().0.set(variable, matrices)?;
    };
    thread::scope(|scope| {
        let helpers: Vec<_> = (1..threads).map(|_| scope.spawn(decompose_some)).collect();
        let own = decompose_some();
        let join = |helper: thread::ScopedJoinHandle<'_, _>| {
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        helpers.into_iter().try_for_each(join).and(own)
    })
}

/// A sum over examples that were each finite.
pub(super) fn finite(store: &Store, sum: Variable) -> Result<Array> {
    let values = store.get(sum)?;
    if !values.as_slice::<f32>()?.iter().all(|value| value.is_finite()) {
        let name = store.name(sum)?;
        return Err(error!(InvalidArgument, "the gradients are too large: `{name}` overflows")
            .help("look for huge inputs or targets, and for a missing --normalize"));
    }
    Ok(values)
}

/// A feature that is always zero, such as a dead unit's, keeps its own axis and takes no time.
fn decompose(matrix: &mut [f32], width: usize) -> Result<()> {
    let live: Vec<_> = (0..width).filter(|&i| matrix[i * width + i] > 0.0).collect();
    let places = || live.iter().flat_map(|&row| live.iter().map(move |&it| row * width + it));
    let covariance: Vec<_> = places().map(|place| f64::from(matrix[place])).collect();
    matrix.fill(0.0);
    matrix.iter_mut().step_by(width + 1).for_each(|diagonal| *diagonal = 1.0);
    if live.is_empty() {
        return Ok(());
    }
    let Some((_, vectors)) = eigh(&covariance, live.len()) else {
        return Err(error!(InvalidArgument, "a covariance of width {width} has no decomposition")
            .help("try another --seed"));
    };
    places().zip(vectors).for_each(|(place, value)| matrix[place] = value as f32);
    Ok(())
}
