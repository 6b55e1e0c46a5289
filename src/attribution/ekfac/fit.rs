//! Fits the factors to a sample of the training set: a pass for the bases, and one for the eigenvalues.

use std::collections::BTreeMap;
use std::ops::Range;

use super::eigenvectors;
use crate::array::DType;
use crate::attribution::factors::Factors;
use crate::attribution::layout::{Block, Layout, find_layers, parameter_names};
use crate::attribution::parts;
use crate::attribution::stage::stage;
use crate::attribution::work::Work;
use crate::error::{Result, error};
use crate::extract::{Budget, Pass, Settings, with_keys};
use crate::graph::{Tensor, Variable};
use crate::per_example::PerExample;
use crate::primitive::Stream;

/// The sample has at most this many examples, and at most about this many tokens.
const MAX_EXAMPLES: usize = 20_000;
const MAX_TOKENS: usize = 1 << 21;
/// However long they are, each adds only one draw to the eigenvalues.
const MIN_EXAMPLES: usize = 1_000;

pub(super) fn fit(work: &mut Work<'_>, room: usize) -> Result<Factors> {
    let found = find_layers(&work.loaded, work.training)?;
    let layout = Layout::new(found, parameter_names(&work.loaded));
    let room_for_bases = room_for_bases(work, &layout, room)?;
    let mut factors = Factors { layout, files: BTreeMap::new() };
    let mut sample = sample(work);
    // Examples that are not finite are rare, so sums are not masked: they start again without them.
    loop {
        let not_finite = Fit { sample: &sample, room, room_for_bases }.run(work, &mut factors)?;
        if not_finite.is_empty() {
            return Ok(factors);
        }
        sample.retain(|example| not_finite.binary_search(example).is_err());
        if sample.is_empty() {
            return Err(error!(InvalidArgument, "no training example has a finite gradient")
                .help("look for NaN in the model's weights and in the data"));
        }
    }
}

/// What a part's covariances may take, so that one can be decomposed beside them. Fails if none can.
fn room_for_bases(work: &Work<'_>, layout: &Layout, room: usize) -> Result<usize> {
    let widest = (0..layout.blocks.len()).max_by_key(|&block| layout.blocks[block].width);
    let Some(widest) = widest else { return Ok(room) };
    let Block { layer, width, .. } = layout.blocks[widest];
    let decomposing = eigenvectors::bytes(width);
    let what = format!("with the model, decomposing `{}`", layout.block(widest).0);
    Budget::new(work.loaded.job, work.loaded.store)
        .reserving(work.loaded.reserved)
        .expect_room(&what, decomposing + parts::bytes(layout.elements(layer), 0))
        .map_err(|error| error.help("raise --memory, or use --method preconditioned"))?;
    // By then, the memory of the batches is free too.
    Ok(room.saturating_sub(decomposing.saturating_sub(room / 3)))
}

fn sample(work: &Work<'_>) -> Vec<usize> {
    let training = work.training;
    let tokens: usize = (0..training.len()).map(|it| training.padded_length(it).max(1)).sum();
    let affordable = MAX_TOKENS / tokens.div_ceil(training.len());
    work.sample(affordable.clamp(MIN_EXAMPLES, MAX_EXAMPLES))
}

/// The layers, in parts that have room for their factors and for a batch's squares.
pub(super) fn parts_of(layout: &Layout, room: usize) -> Vec<Range<usize>> {
    let bytes = |layer| parts::bytes(layout.elements(layer), 3 * layout.layers[layer].elements());
    parts::split((0..layout.layers.len()).map(bytes), room)
}

struct Fit<'a> {
    sample: &'a [usize],
    room: usize,
    room_for_bases: usize,
}

/// What the passes of one kind sum.
#[derive(Clone, Copy)]
enum Factor {
    Bases,
    Eigenvalues,
}

impl Fit<'_> {
    /// Stops at the first pass that meets examples that are not finite, and returns those.
    fn run(&self, work: &mut Work<'_>, factors: &mut Factors) -> Result<Vec<usize>> {
        let layout = &factors.layout;
        let own_blocks = |layer| own_blocks(layout, layer..layer + 1);
        let covariances = (0..layout.layers.len()).map(|layer| {
            let elements = own_blocks(layer).map(|it| layout.block(it).1.iter().product::<usize>());
            let elements = elements.sum();
            parts::bytes(elements, elements + layout.layers[layer].elements())
        });
        let kinds = [
            (Factor::Bases, parts::split(covariances, self.room_for_bases)),
            (Factor::Eigenvalues, parts_of(layout, self.room)),
        ];
        for (kind, parts) in kinds {
            for layers in parts {
                let not_finite = self.part(work, factors, kind, layers)?;
                if !not_finite.is_empty() {
                    return Ok(not_finite);
                }
            }
        }
        Ok(Vec::new())
    }

    /// Leaves one kind's arrays for some layers in the journal, unless an earlier job has.
    fn part(
        &self,
        work: &mut Work<'_>,
        factors: &mut Factors,
        kind: Factor,
        layers: Range<usize>,
    ) -> Result<Vec<usize>> {
        let layout = &factors.layout;
        let arrays: Vec<_> = match kind {
            Factor::Bases => {
                own_blocks(layout, layers.clone()).map(|it| layout.block(it)).collect()
            }
            Factor::Eigenvalues => layers.clone().map(|it| layout.eigenvalues(it)).collect(),
        };
        let entry = format!("{}-{}-{}", kind.name(), self.sample.len(), layers.start);
        if !arrays.is_empty() && work.journal.restore(&entry, work.loaded.store, &[])?.is_none() {
            let not_finite = parts::scoped(work, |work| {
                let sums = arrays.iter().map(|(name, it)| parts::zeros(&mut work.loaded, name, it));
                let sums = &sums.collect::<Result<Vec<_>>>()?;
                let not_finite = parts::scoped(work, |work| {
                    self.sum(work, factors, (kind, &entry), layers, sums)
                })?;
                if not_finite.is_empty() {
                    self.finish(work, kind, sums)?;
                    work.journal.save(&entry, Settings::default(), work.loaded.store, sums)?;
                }
                Ok(not_finite)
            })?;
            if !not_finite.is_empty() {
                return Ok(not_finite);
            }
        }
        factors.files.extend(arrays.into_iter().map(|(name, _)| (name, work.journal.path(&entry))));
        Ok(Vec::new())
    }

    /// The pass itself. Returns the examples that are not finite.
    fn sum(
        &self,
        work: &mut Work<'_>,
        factors: &Factors,
        (kind, entry): (Factor, &str),
        layers: Range<usize>,
        sums: &[Variable],
    ) -> Result<Vec<usize>> {
        let layout = &factors.layout;
        let bases = match kind {
            Factor::Bases => None,
            Factor::Eigenvalues => Some(factors.load_bases(&mut work.loaded, layers.clone())?),
        };
        let _stage = stage(&format!("fitting the {}", kind.name()));
        // Draws that the bases were fitted to would understate the least eigenvalues.
        let stream = Stream::new(work.scoring.seed.unwrap_or(0)).named(kind.name());
        let examples = &with_keys(work.training, self.sample, stream);
        let name = &format!("sums-of-{entry}");
        let pass = Pass { name, examples, indices: self.sample, sums };
        let objective = work.loaded.objective;
        let rows = work.loaded.sweep(work.journal, &pass, |g, batch| {
            let gradients = objective.drawn_gradients(g, batch);
            let mut addends = Vec::new();
            let mut probe = gradients.losses().cast(DType::F32);
            for layer in layers.clone() {
                probe += gradients.matrices(&layout.layers[layer], Default::default()).probe();
                match &bases {
                    None => addends.extend(covariances(layout, &gradients, layer)),
                    Some(bases) => addends.push(bases.rotate(&gradients, layer).sum_of_squares()),
                }
            }
            probe.unsqueeze(1).after(sums.iter().zip(addends).map(|(sum, it)| sum.assign_add(it)))
        })?;
        let mut not_finite = Vec::new();
        rows.for_each(|position, row| {
            if !row[0].is_finite() {
                not_finite.push(self.sample[position]);
            }
        })?;
        Ok(not_finite)
    }

    /// Turns the sums into eigenvectors or into means.
    fn finish(&self, work: &mut Work<'_>, kind: Factor, sums: &[Variable]) -> Result<()> {
        if let Factor::Bases = kind {
            return eigenvectors::replace(&mut work.loaded, sums);
        }
        let store = &mut *work.loaded.store;
        for &sum in sums {
            let mut values = eigenvectors::finite(store, sum)?;
            for value in bytemuck::cast_slice_mut::<_, f32>(values.bytes_mut()) {
                *value /= self.sample.len() as f32;
            }
            store.set(sum, values)?;
        }
        Ok(())
    }
}

impl Factor {
    fn name(self) -> &'static str {
        match self {
            Self::Bases => "bases",
            Self::Eigenvalues => "eigenvalues",
        }
    }
}

/// The blocks that are fitted on these layers.
fn own_blocks(layout: &Layout, layers: Range<usize>) -> Range<usize> {
    let first_of = |layer| layout.blocks.partition_point(|block| block.layer < layer);
    first_of(layers.start)..first_of(layers.end)
}

/// A batch's sum for each of a layer's [own blocks](own_blocks).
fn covariances<'g>(layout: &Layout, gradients: &PerExample<'g>, layer: usize) -> Vec<Tensor<'g>> {
    let matrices = gradients.matrices(&layout.layers[layer], Default::default());
    let blocks = &layout.blocks[own_blocks(layout, layer..layer + 1)];
    let sides = blocks.chunk_by(|a, b| a.side == b.side).flat_map(|basis| {
        matrices.covariances(basis[0].side, &Vec::from_iter(basis.iter().map(|it| it.width)))
    });
    sides.collect()
}
