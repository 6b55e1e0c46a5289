//! All-reduces between processes, with the checks that the real NCCL leaves out.

mod communicator;
mod element;

use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

pub use communicator::{COMMUNICATORS, Communicator};
pub use element::{Element, Operation};

use crate::error::Result;
use crate::memory;

/// How long to sleep between looks at the other ranks.
const POLL_INTERVAL: Duration = Duration::from_micros(500);

/// One call of `ncclAllReduce`.
pub struct AllReduce {
    pub communicator: Arc<Communicator>,
    /// Its place among the communicator's calls, which is how ranks match them.
    pub number: u64,
    pub source: u64,
    pub target: u64,
    pub count: usize,
    pub element: Element,
    pub operation: Operation,
    /// Set when the operand has been read.
    pub posted: OnceLock<Result>,
}

impl AllReduce {
    /// Whether [`run`](Self::run) would return at once. Call it only when the stream has come this far.
    pub fn is_ready(&self) -> bool {
        let communicator = &self.communicator;
        communicator.is_aborted() || self.post().is_err() || communicator.all_posted(self.number)
    }

    /// Like the real kernel, this waits for a rank that has died until the communicator is aborted.
    pub fn run(&self) -> Result {
        while !self.is_ready() {
            thread::sleep(POLL_INTERVAL);
        }
        if self.communicator.is_aborted() {
            return Ok(());
        }
        self.post()?;
        let operands = self.communicator.collect(self.number, &self.description())?;
        let result = self.element.reduce(self.operation, operands);
        memory::find(self.target, result.len())?.write(self.target, &result);
        Ok(())
    }

    fn description(&self) -> String {
        format!("{:?} of {} x {:?}", self.operation, self.count, self.element)
    }

    fn post(&self) -> Result {
        let post = || {
            let bytes = self.count * self.element.size();
            let allocation = memory::find(self.source, bytes)?;
            allocation.require_written(self.source, bytes)?;
            // SAFETY: the range is inside the allocation, and nothing else may write it during this work.
            let data =
                unsafe { std::slice::from_raw_parts(allocation.pointer(self.source), bytes) };
            self.communicator.post(self.number, &self.description(), data)
        };
        self.posted.get_or_init(post).clone()
    }
}
