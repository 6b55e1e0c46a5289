//! Adds up the scores of a group of queries over the steps of a run, and saves its progress.

use std::time::Instant;

use super::terms::Terms;
use crate::array::{Array, DType, TensorType};
use crate::attribution::stage::stage;
use crate::error::{Error, Result, error};
use crate::extract::{Journal, Settings};
use crate::graph::Variable;
use crate::runtime::Store;
use crate::train::{Recorded, Replay};

/// For each query of a group.
pub(super) struct Scored {
    /// After the run.
    pub losses: Vec<f64>,
    /// Of each of the [`Terms`], or once those are summed, of each example.
    pub scores: Vec<Vec<f64>>,
}

pub(super) struct Groups<'a> {
    run: &'a Recorded,
    journal: &'a Journal<'a>,
    terms: &'a Terms,
    /// A row for each query, through which its scores and then its loss are saved.
    saved: Variable,
}

impl<'a> Groups<'a> {
    /// The scores are on the host, in the store, and on their way to the disk.
    pub fn bytes_per_query(terms: &Terms) -> usize {
        4 * size_of::<f64>() * terms.count()
    }

    pub fn new(
        run: &'a Recorded,
        store: &mut Store,
        journal: &'a Journal<'a>,
        terms: &'a Terms,
        queries: usize,
    ) -> Result<Self> {
        let ty = TensorType::new(DType::F64, [queries, terms.count() + 1]);
        Ok(Self { run, journal, terms, saved: store.scratch("pergrad.scores", &ty)? })
    }

    /// Carries on from what the journal has of this group.
    pub fn score(
        &self,
        replay: &mut Replay<'_>,
        store: &mut Store,
        group: &[usize],
    ) -> Result<Scored> {
        let entry = format!("replay-{}", group[0]);
        let steps = self.run.steps();
        let _stage = stage("repeating the run");
        let adjoints = replay.adjoints(group.len());
        let (mut scored, left) = match self.restore(store, &entry, group.len())? {
            Some((scored, 0)) => return Ok(scored),
            Some((scored, left)) => {
                self.journal.restore(&entry, store, &adjoints)?;
                replay.resume(store, group.len(), left)?;
                (scored, left)
            }
            None => {
                let scores = vec![vec![0.0; self.terms.count()]; group.len()];
                (Scored { losses: replay.start(store, group)?, scores }, steps)
            }
        };

        let _stage = stage("going back through the run");
        let mut has_entry = left < steps;
        let variables = [&[self.saved], &adjoints[..]].concat();
        let mut next_save = self.journal.next_save(store, &variables)?;
        for left in (0..left).rev() {
            let mut overflowed = None;
            replay.step_back(store, |place, example, derivatives| {
                let scores = &mut scored.scores[place][self.terms.of(example)];
                for (score, &derivative) in scores.iter_mut().zip(derivatives) {
                    *score -= f64::from(derivative);
                    if !derivative.is_finite() {
                        overflowed = Some(group[place]);
                    }
                }
            })?;
            if let Some(query) = overflowed {
                return Err(self.overflow(query, left + 1));
            }
            // A finished group's entry drops its adjoints, which would otherwise fill the disk.
            if Instant::now() >= next_save || left == 0 && has_entry {
                let variables = if left == 0 { &variables[..1] } else { &variables };
                self.save(store, &entry, &scored, left, variables)?;
                next_save = self.journal.next_save(store, variables)?;
                has_entry = true;
            }
            self.run.job.report_progress(steps - left, steps);
        }
        Ok(scored)
    }

    fn save(
        &self,
        store: &mut Store,
        entry: &str,
        scored: &Scored,
        left: usize,
        variables: &[Variable],
    ) -> Result<()> {
        self.run.check_inputs()?;
        let shape = store.shape(self.saved)?;
        let mut values = Vec::with_capacity(shape[0] * shape[1]);
        for (scores, &loss) in scored.scores.iter().zip(&scored.losses) {
            values.extend(scores);
            values.push(loss);
        }
        values.resize(shape[0] * shape[1], 0f64);
        store.set(self.saved, Array::new(shape, &values)?)?;
        let mut notes = Settings::default();
        notes.set("left", left);
        self.journal.save(entry, notes, store, variables)
    }

    /// The scores so far, and how many steps are left to go back through.
    fn restore(
        &self,
        store: &mut Store,
        entry: &str,
        queries: usize,
    ) -> Result<Option<(Scored, usize)>> {
        let Some(notes) = self.journal.restore(entry, store, &[self.saved])? else {
            return Ok(None);
        };
        let Some(left) = notes.json("left").filter(|&left| left < self.run.steps()) else {
            return Err(error!(Format, "what was saved of the replay is damaged")
                .help("run without --resume to start again"));
        };
        let values = store.get(self.saved)?;
        let terms = self.terms.count();
        let rows = values.as_slice::<f64>()?.chunks(terms + 1).take(queries);
        let (scores, losses) = rows.map(|row| (row[..terms].to_vec(), row[terms])).unzip();
        Ok(Some((Scored { losses, scores }, left)))
    }

    fn overflow(&self, query: usize, step: usize) -> Error {
        error!(
            InvalidArgument,
            "the run is too rough to differentiate: going back from its end, the derivative for query \
             {query} is NaN or infinite by step {step}"
        )
        .help(self.run.smoothing_advice())
        .help("or use --method ekfac")
    }
}
