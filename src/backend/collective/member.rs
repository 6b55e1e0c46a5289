//! Keeps the ranks in step, whatever fails on one of them.
//!
//! A run is a vote, its all-reduces, and another vote. The first shows that every rank has a plan,
//! with the same all-reduces. A rank that fails after it adds zeros to those that remain, and votes
//! against in the second, before which no rank writes a variable.
//!
//! Every vote is a minimum over the same few words. So ranks that have come to different points
//! still meet, and learn of it, where unlike calls of MPI or NCCL would hang.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::Transport;
use crate::array::TensorType;
use crate::error::{Error, Result, error};

/// What rank 0 hands to the others in a vote.
pub(crate) type Payload = [i64; 4];

/// The word that loses to every other.
const ABSTAIN: i64 = i64::MAX;

/// Names what a vote is about. All ranks must name the same.
pub(crate) fn topic(subject: impl Hash) -> i64 {
    let mut hasher = DefaultHasher::new();
    subject.hash(&mut hasher);
    hasher.finish() as i64
}

enum Ballot {
    For(i64, Payload),
    Against,
    Leaving,
}

/// One store's part in its process group.
pub(crate) struct Member {
    rank: usize,
    transport: Box<dyn Transport>,
    /// Between the two votes of a run, the all-reduces that have yet to start.
    remaining: Option<VecDeque<TensorType>>,
    /// Why the ranks can no longer work together.
    lost: Option<Error>,
}

impl Member {
    pub fn new(rank: usize, transport: impl Transport + 'static) -> Self {
        Self { rank, transport: Box::new(transport), remaining: None, lost: None }
    }

    /// Returns rank 0's payload, if every rank has come here with this topic.
    pub fn agree(&mut self, topic: i64, payload: Payload) -> Result<Payload> {
        self.vote(Ballot::For(topic, payload))
    }

    /// Fails the vote that the other ranks come to next.
    pub fn refuse(&mut self) {
        // The caller has the error that matters, and a lost group is reported by its next use.
        let _ = self.vote(Ballot::Against);
    }

    /// Begins a run with these all-reduces. It ends with `commit` or `abandon`.
    pub fn open(&mut self, sums: &[TensorType]) -> Result<()> {
        self.agree(topic(sums), Payload::default())?;
        self.remaining = Some(sums.iter().cloned().collect());
        Ok(())
    }

    /// Starts the run's next all-reduce.
    ///
    /// # Safety
    /// As for [`Transport::start`].
    pub unsafe fn start(&mut self, address: u64) -> Result<()> {
        let ty = self.remaining.as_mut().and_then(VecDeque::pop_front);
        let ty = ty.expect("the run was opened with its plan's all-reduces");
        // SAFETY: the caller vouches for the memory.
        self.call(|transport| unsafe { transport.start(address, &ty) })
    }

    pub fn wait(&mut self) -> Result<()> {
        self.call(|transport| transport.wait())
    }

    /// Waits for what a failed run has left under way, before its memory is freed.
    pub fn settle(&mut self) {
        if self.remaining.is_some() {
            // The run has an error of its own, and a lost group is reported by its next use.
            let _ = self.wait();
        }
    }

    /// Succeeds if no rank has failed, so that all may write their variables.
    pub fn commit(&mut self) -> Result<()> {
        self.remaining = None;
        self.agree(topic("commit"), Payload::default()).map(drop)
    }

    /// Sees the other ranks through a run that has failed here. After `commit` it does nothing.
    pub fn abandon(&mut self) {
        let Some(remaining) = self.remaining.take() else { return };
        for ty in &remaining {
            if self.call(|transport| transport.sum_zeros(ty)).is_err() {
                return;
            }
        }
        self.refuse();
    }

    fn vote(&mut self, ballot: Ballot) -> Result<Payload> {
        if self.remaining.is_some() {
            self.lost.get_or_insert(error!(ProcessGroup, "a panic cut an earlier run short"));
        }
        // The rank that left, the rank that failed, the topic and its complement, and the payload.
        let mut words = [ABSTAIN; 8];
        match ballot {
            Ballot::Leaving => words[0] = self.rank as i64,
            Ballot::Against => words[1] = self.rank as i64,
            Ballot::For(topic, payload) => {
                words[2] = topic;
                words[3] = !topic;
                if self.rank == 0 {
                    words[4..].copy_from_slice(&payload);
                }
            }
        }
        self.call(|transport| transport.least(&mut words))?;

        let [left, failed, least_topic, least_complement, payload @ ..] = words;
        if left != ABSTAIN {
            let error = error!(ProcessGroup, "rank {left} has left the job")
                .help("see its output for the cause; every rank must take the same steps");
            return Err(self.lost.insert(error).clone());
        }
        if failed != ABSTAIN {
            return Err(error!(OtherRank, "this step failed on rank {failed}")
                .help("see its error for the cause; no variable was changed on any rank"));
        }
        if least_topic != !least_complement {
            return Err(error!(InvalidArgument, "the ranks are not taking the same step").help(
                "run the same programs in the same order on every rank, with all-reduces of the \
                 same types\n      and sizes; private steps also need the same data, settings and \
                 record",
            ));
        }
        Ok(payload)
    }

    /// After a failure of the library, nobody knows which calls the other ranks have made.
    fn call(&mut self, call: impl FnOnce(&mut dyn Transport) -> Result<()>) -> Result<()> {
        if self.lost.is_none() {
            self.lost = call(self.transport.as_mut()).err();
        }
        match &self.lost {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }
}

impl Drop for Member {
    /// Tells the ranks that still expect this one, which would otherwise wait out their timeout.
    fn drop(&mut self) {
        let _ = self.vote(Ballot::Leaving);
    }
}
