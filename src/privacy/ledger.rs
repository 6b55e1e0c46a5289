//! The record of private steps. It is a variable, so every checkpoint has it.

use super::Phase;
use super::phase::merged;
use crate::array::{Array, DType};
use crate::error::{Result, error};
use crate::graph::Variable;
use crate::runtime::Store;

/// Rows of noise, sample rate and steps. Unused rows are zeros.
const NAME: &str = "privacy.phases";
const SHAPE: [usize; 2] = [256, 3];

/// All the private steps that the store's variables have been through, those before a checkpoint too.
///
/// Steps with equal settings are one phase. Give them to an [`Accountant`](super::Accountant).
pub fn spent(store: &Store) -> Result<Vec<Phase>> {
    let Some(variable) = store.find(NAME) else { return Ok(Vec::new()) };
    let table = store.get(variable)?;
    let phase = |&[noise, sample_rate, steps]: &[f64; 3]| {
        let is_count = steps > 0.0 && steps.fract() == 0.0;
        Phase::new(noise, sample_rate, steps as usize).ok().filter(|_| is_count)
    };
    let rows = table.as_slice::<f64>().ok().filter(|_| table.shape() == SHAPE);
    let used = rows.map(|rows| rows.as_chunks().0.iter().filter(|&&row| row != [0.0; 3]));
    used.and_then(|rows| rows.map(phase).collect()).ok_or_else(|| {
        error!(Format, "`{NAME}` is not a record of private steps, so the privacy spent is unknown")
            .help("load an undamaged checkpoint, and leave that variable to `PrivateOptimizer`")
    })
}

/// Writes the record. All of a store's private optimisers share it.
pub(super) struct Ledger(Variable);

impl Ledger {
    pub fn open(store: &mut Store) -> Result<Self> {
        match store.find(NAME) {
            Some(variable) => Ok(Self(variable)),
            None => store.training_state(NAME, Array::zeros(DType::F64, &SHAPE)?).map(Self),
        }
    }

    /// As [`spent`], but refuses another store, whose record would be the wrong one.
    pub fn read(&self, store: &Store) -> Result<Vec<Phase>> {
        store.name(self.0)?;
        spent(store)
    }

    /// Adds a phase to the record, and returns the whole.
    pub fn charge(&self, store: &mut Store, phase: Phase) -> Result<Vec<Phase>> {
        let phases = merged(self.read(store)?.into_iter().chain([phase]));
        let [capacity, width] = SHAPE;
        if phases.len() > capacity {
            return Err(error!(
                InvalidArgument,
                "a store records at most {capacity} different pairs of noise and sample rate"
            )
            .help("change them less often, or go back to a pair that was used before"));
        }
        let row = |phase: &Phase| [phase.noise, phase.sample_rate, phase.steps as f64];
        let mut table: Vec<_> = phases.iter().flat_map(row).collect();
        table.resize(capacity * width, 0.0);
        store.set(self.0, &Array::new(&SHAPE, &table)?)?;
        Ok(phases)
    }
}
