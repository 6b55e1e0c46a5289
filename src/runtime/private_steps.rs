//! A store's private steps: counting them, and showing them in a variable.

use std::path::Path;

use super::Store;
use super::ledger::{LEDGER_TABLE, Ledger, StepSettings};
use crate::array::ArrayFile;
use crate::error::Result;

impl Store {
    /// Adds the variable that shows the record, unless the store has it.
    pub(crate) fn open_ledger(&mut self) -> Result<()> {
        if !self.has_ledger_table() {
            self.training_state(LEDGER_TABLE, self.ledger.table()?)?;
        }
        Ok(())
    }

    /// How many private steps are on record, for each of their settings.
    pub(crate) fn private_steps(&self) -> Result<Vec<(StepSettings, usize)>> {
        Ok(self.full_ledger()?.totals())
    }

    /// Records one more private step.
    pub(crate) fn charge(&mut self, settings: StepSettings) -> Result<()> {
        let mut ledger = self.full_ledger()?;
        let own = ledger.own;
        let count = ledger.counts(settings)?.entry(own).or_default();
        *count = count.saturating_add(1);
        self.set_ledger(ledger)
    }

    /// Records those of a file's private steps that the store lacks.
    pub(crate) fn record_steps_of(&mut self, file: &ArrayFile<'_>) -> Result<()> {
        self.set_ledger(self.ledger.merged(&Ledger::of_file(file)?)?)
    }

    /// The value of [`LEDGER_KEY`](super::ledger::LEDGER_KEY) for a file that is not safetensors,
    /// unless no step is on record.
    #[cfg_attr(not(feature = "onnx"), expect(dead_code))]
    pub(crate) fn ledger_text(&self) -> Result<Option<String>> {
        Ok(self.full_ledger()?.to_text())
    }

    /// As [`record_steps_of`](Self::record_steps_of), for such a text from the file at `path`.
    #[cfg_attr(not(feature = "onnx"), expect(dead_code))]
    pub(crate) fn record_steps_in(&mut self, text: &str, path: &Path) -> Result<()> {
        self.set_ledger(self.ledger.merged(&Ledger::parse(text, path)?)?)
    }

    pub(super) fn has_ledger_table(&self) -> bool {
        self.find(LEDGER_TABLE).is_some()
    }

    fn set_ledger(&mut self, ledger: Ledger) -> Result<()> {
        self.ledger = ledger;
        match self.find(LEDGER_TABLE) {
            Some(table) => self.set(table, self.ledger.table()?),
            None => Ok(()),
        }
    }

    /// Setting the table can add to the record, but takes nothing off it.
    fn full_ledger(&self) -> Result<Ledger> {
        let mut ledger = self.ledger.clone();
        if let Some(table) = self.find(LEDGER_TABLE) {
            ledger.cover(&self.get(table)?)?;
        }
        Ok(ledger)
    }
}
