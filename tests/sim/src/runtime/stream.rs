//! Streams and events: queues of work, and the order between them.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::capture::{Capture, Participant};
use super::context::Context;
use super::work::Work;
use crate::counters::{Account, account};
use crate::error::{Error, Result, ensure, fail};
use crate::memory::Owner;
use crate::sync::{Lock, Table, ThreadId, catch_panic, thread_id};

pub static STREAMS: Table<Stream> = Table::new("stream");
pub static EVENTS: Table<Event> = Table::new("event");

/// A real queue is finite too. This bounds the memory of a program that never synchronises.
const QUEUE_LIMIT: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Blocking {
    Legacy,
    /// Ordered with the legacy stream.
    Yes,
    No,
}

pub struct Stream {
    pub owner: Owner,
    pub blocking: Blocking,
    queue: Lock<Queue>,
    /// Held while an entry runs, by whichever host thread runs it.
    running: Lock<()>,
    pub capture: Lock<Option<Participant>>,
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<Arc<Entry>>,
    completed: u64,
    /// Not yet reported, each with the thread that enqueued the work.
    faults: Vec<(ThreadId, Error)>,
}

struct Entry {
    work: Work,
    after: Vec<Position>,
    thread: ThreadId,
    account: Account,
}

/// The point in a stream after its first `count` entries.
#[derive(Clone)]
pub struct Position {
    pub stream: Arc<Stream>,
    count: u64,
}

impl Position {
    fn is_reached(&self) -> bool {
        self.stream.queue.lock().completed >= self.count
    }

    /// Runs the work before this point, and all that it waits for.
    pub fn reach(&self) {
        self.advance(true);
    }

    /// As [`reach`](Self::reach). Unless it `may_block`, it gives up at work that needs another process.
    pub fn advance(&self, may_block: bool) -> bool {
        let stream = &self.stream;
        while !self.is_reached() {
            let Some(entry) = stream.queue.lock().entries.front().cloned() else { break };
            // No lock is held here, or two streams that wait for each other in turn would deadlock.
            if !entry.after.iter().all(|position| position.advance(may_block)) {
                return false;
            }
            let _running = stream.running.lock();
            let queue = stream.queue.lock();
            if !queue.entries.front().is_some_and(|front| Arc::ptr_eq(front, &entry)) {
                continue;
            }
            // What follows a fault would only add false ones.
            let skips = entry.work.is_operation()
                && queue.faults.iter().any(|fault| fault.0 == entry.thread);
            drop(queue);
            if !may_block && !skips && !entry.work.is_ready() {
                return false;
            }
            let outcome =
                if skips { Ok(()) } else { catch_panic(|| entry.work.run(&entry.account)) };
            let mut queue = stream.queue.lock();
            queue.entries.pop_front();
            queue.completed += 1;
            queue.faults.extend(outcome.err().map(|error| (entry.thread, error)));
        }
        true
    }
}

impl Stream {
    pub fn new(owner: Owner, blocking: Blocking) -> Self {
        Self {
            owner,
            blocking,
            queue: Lock::default(),
            running: Lock::default(),
            capture: Lock::default(),
        }
    }

    pub fn legacy(owner: Owner) -> Self {
        Self::new(owner, Blocking::Legacy)
    }

    pub fn end(self: &Arc<Self>) -> Position {
        let queue = self.queue.lock();
        Position { stream: self.clone(), count: queue.completed + queue.entries.len() as u64 }
    }

    /// Enqueues an operation, or adds it to the graph that is being captured.
    pub fn submit(self: &Arc<Self>, context: &Context, work: Work) -> Result {
        if let Some(participant) = &mut *self.capture.lock() {
            return participant.add(work);
        }
        if work.is_operation() {
            account().lock().calls.direct_operations += 1;
        }
        self.enqueue(context, work, None)
    }

    fn enqueue(self: &Arc<Self>, context: &Context, work: Work, after: Option<Position>) -> Result {
        let mut after = Vec::from_iter(after);
        match self.blocking {
            Blocking::No => {}
            Blocking::Yes => after.push(context.legacy_stream.end()),
            Blocking::Legacy => {
                for stream in STREAMS
                    .select(|stream| stream.owner == self.owner && stream.blocking == Blocking::Yes)
                {
                    if let Some(capture) = stream.active_capture() {
                        capture.invalidate();
                        fail!(
                            CaptureImplicit,
                            "the legacy stream is used while a blocking stream is capturing"
                        );
                    }
                    after.push(stream.end());
                }
            }
        }
        after.retain(|position| !position.is_reached());
        let mut queue = self.queue.lock();
        queue.entries.push_back(Arc::new(Entry {
            work,
            after,
            thread: thread_id(),
            account: account(),
        }));
        let is_full = queue.entries.len() >= QUEUE_LIMIT;
        drop(queue);
        if is_full {
            self.end().reach();
        }
        Ok(())
    }

    pub fn active_capture(&self) -> Option<Arc<Capture>> {
        self.capture.lock().as_ref().map(|participant| participant.capture.clone())
    }

    /// Fails, and spoils the capture, if there is one.
    pub fn forbid_in_capture(&self, what: &str) -> Result {
        let Some(capture) = self.active_capture() else { return Ok(()) };
        capture.invalidate();
        fail!(CaptureUnsupported, "{what} is illegal during stream capture")
    }

    pub fn synchronize(self: &Arc<Self>, context: &Context) -> Result {
        self.forbid_in_capture("synchronising")?;
        if self.blocking == Blocking::Legacy {
            self.enqueue(context, Work::Wait, None)?;
        }
        self.end().reach();
        self.take_fault(context)
    }

    /// Reports one fault: any of this stream's own, or else one that the calling thread caused in a
    /// stream that this one may have waited for. Tests that share a context only see their own.
    pub fn take_fault(&self, context: &Context) -> Result {
        self.take_fault_if(|thread| self.blocking != Blocking::Legacy || thread == thread_id())?;
        for stream in context.streams() {
            stream.take_fault_if(|thread| thread == thread_id())?;
        }
        Ok(())
    }

    fn take_fault_if(&self, is_wanted: impl Fn(ThreadId) -> bool) -> Result {
        let faults = &mut self.queue.lock().faults;
        let Some(index) = faults.iter().position(|&(thread, _)| is_wanted(thread)) else {
            return Ok(());
        };
        let (_, error) = faults.remove(index);
        Err(error)
    }

    /// Prints the faults that nobody is left to ask for.
    pub fn forget_faults(&self) {
        self.queue.lock().faults.drain(..).for_each(|(_, error)| error.print());
    }

    pub fn record(self: &Arc<Self>, context: &Context, event: &Event) -> Result {
        ensure!(
            event.owner == self.owner,
            InvalidHandle,
            "the event and the stream are in different contexts"
        );
        let participant = self.capture.lock().clone();
        *event.record.lock() = if let Some(participant) = participant {
            Record::Captured(participant)
        } else {
            let time = Arc::new(OnceLock::new());
            self.enqueue(context, Work::Mark(time.clone()), None)?;
            Record::Queued(self.end(), time)
        };
        Ok(())
    }

    pub fn wait(self: &Arc<Self>, context: &Context, event: &Event) -> Result {
        let record = event.record.lock().clone();
        match (record, self.active_capture()) {
            (Record::Never, _) => Ok(()),
            (Record::Captured(point), _) => point.fork_into(self),
            (Record::Queued(position, _), None) => {
                self.enqueue(context, Work::Wait, Some(position))
            }
            (Record::Queued(..), Some(capture)) => {
                capture.invalidate();
                fail!(
                    CaptureIsolation,
                    "a capturing stream waits for an event from outside its capture"
                )
            }
        }
    }
}

pub struct Event {
    pub owner: Owner,
    pub is_timed: bool,
    pub record: Lock<Record>,
}

#[derive(Clone)]
pub enum Record {
    Never,
    Queued(Position, Arc<OnceLock<Instant>>),
    Captured(Participant),
}

impl Event {
    pub fn synchronize(&self, context: &Context) -> Result {
        let record = self.record.lock().clone();
        match record {
            Record::Never => Ok(()),
            Record::Queued(position, _) => {
                position.reach();
                position.stream.take_fault(context)
            }
            Record::Captured(participant) => {
                participant.capture.invalidate();
                fail!(CapturedEvent, "the event was last recorded during stream capture")
            }
        }
    }

    pub fn time(&self) -> Result<Instant> {
        match &*self.record.lock() {
            Record::Queued(_, time) if self.is_timed => match time.get() {
                Some(&time) => Ok(time),
                None => fail!(NotReady, "nothing has waited for the event"),
            },
            _ => fail!(InvalidHandle, "the event was not recorded with timing"),
        }
    }
}
