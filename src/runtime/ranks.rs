//! A store's part in a process group: meeting the other ranks, and agreeing with them.

use super::Store;
use crate::backend::collective::launcher::Place;
use crate::backend::collective::{Payload, topic};
use crate::error::Result;

impl Store {
    pub(crate) fn place(&self) -> Place {
        self.options.process_group.as_ref().map_or(Place::ALONE, |group| group.place)
    }

    /// Meets the other ranks, if any, and takes rank 0's seed so that all start with the same weights.
    pub(super) fn join_ranks(&mut self) -> Result<()> {
        if let Some(group) = self.options.process_group.as_ref().filter(|group| group.size() > 1) {
            self.backend.join(group)?;
        }
        let [seed, ..] = self.agree(Ok((topic("seed"), [self.options.seed as i64, 0, 0, 0])))?;
        self.options.seed = seed as u64;
        Ok(())
    }

    /// Fails on every rank unless all have succeeded, with the same topic. Returns rank 0's payload.
    pub(crate) fn agree(&mut self, outcome: Result<(i64, Payload)>) -> Result<Payload> {
        match (self.backend.member(), outcome) {
            (Some(member), Ok((topic, payload))) => member.agree(topic, payload),
            (Some(member), Err(error)) => {
                member.refuse();
                Err(error)
            }
            (None, outcome) => outcome.map(|(_, payload)| payload),
        }
    }
}
