//! Stream capture, and the calls that it forbids.
//!
//! A graph is its operations in the order of their capture, which respects all its dependencies.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::stream::{Blocking, STREAMS, Stream};
use super::work::Work;
use crate::error::{Result, ensure, fail};
use crate::memory::Owner;
use crate::sync::{Lock, Table, ThreadId, thread_id};

pub static GRAPHS: Table<Graph> = Table::new("graph");
pub static EXECUTABLE_GRAPHS: Table<Graph> = Table::new("executable graph");

thread_local! {
    /// Set by `cuThreadExchangeStreamCaptureMode`.
    pub static THREAD_MODE: Cell<Mode> = const { Cell::new(Mode::Global) };
}

#[derive(Clone)]
pub struct Graph {
    pub owner: Owner,
    pub nodes: Arc<Vec<Work>>,
}

/// `CUstreamCaptureMode`
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Global = 0,
    ThreadLocal = 1,
    Relaxed = 2,
}

impl Mode {
    pub fn new(value: u32) -> Result<Self> {
        match value {
            0 => Ok(Self::Global),
            1 => Ok(Self::ThreadLocal),
            2 => Ok(Self::Relaxed),
            _ => fail!(InvalidValue, "{value} is not a capture mode"),
        }
    }
}

pub struct Capture {
    mode: Mode,
    thread: ThreadId,
    is_valid: AtomicBool,
    /// `None` once the capture has ended.
    nodes: Lock<Option<Vec<Work>>>,
}

impl Capture {
    pub fn invalidate(&self) {
        self.is_valid.store(false, Ordering::Relaxed);
    }

    pub fn is_valid(&self) -> bool {
        self.is_valid.load(Ordering::Relaxed)
    }
}

/// A stream's, or an event's, place in a capture.
#[derive(Clone)]
pub struct Participant {
    pub capture: Arc<Capture>,
    is_origin: bool,
    /// The nodes that its next one would come after.
    ancestors: BTreeSet<usize>,
}

impl Participant {
    pub fn add(&mut self, work: Work) -> Result {
        let mut nodes = self.capture.nodes.lock();
        let Some(nodes) = nodes.as_mut().filter(|_| self.capture.is_valid()) else {
            fail!(CaptureInvalidated, "an earlier error has invalidated the capture");
        };
        self.ancestors.insert(nodes.len());
        nodes.push(work);
        Ok(())
    }

    /// Makes a stream wait for this point, and so take part in the capture.
    pub fn fork_into(self, stream: &Stream) -> Result {
        ensure!(
            self.capture.nodes.lock().is_some(),
            CapturedEvent,
            "the event's capture has ended"
        );
        ensure!(
            stream.blocking != Blocking::Legacy,
            CaptureImplicit,
            "the legacy stream cannot be captured"
        );
        match &mut *stream.capture.lock() {
            Some(own) if Arc::ptr_eq(&own.capture, &self.capture) => {
                own.ancestors.extend(self.ancestors)
            }
            Some(own) => {
                own.capture.invalidate();
                self.capture.invalidate();
                fail!(CaptureMerge, "the event belongs to another capture");
            }
            idle => *idle = Some(Self { is_origin: false, ..self }),
        }
        Ok(())
    }
}

pub fn begin(stream: &Stream, mode: Mode) -> Result {
    ensure!(
        stream.blocking != Blocking::Legacy,
        CaptureUnsupported,
        "the legacy stream cannot be captured"
    );
    let mut participant = stream.capture.lock();
    ensure!(participant.is_none(), IllegalState, "the stream is already capturing");
    let capture = Capture {
        mode,
        thread: thread_id(),
        is_valid: true.into(),
        nodes: Lock::new(Some(Vec::new())),
    };
    *participant = Some(Participant {
        capture: Arc::new(capture),
        is_origin: true,
        ancestors: BTreeSet::new(),
    });
    Ok(())
}

pub fn end(stream: &Stream) -> Result<Graph> {
    let Some(Participant { capture, is_origin, ancestors }) = stream.capture.lock().clone() else {
        fail!(IllegalState, "the stream is not capturing");
    };
    ensure!(is_origin, CaptureUnmatched, "the capture was begun in another stream");
    let may_end = capture.mode == Mode::Relaxed || capture.thread == thread_id();
    ensure!(may_end, CaptureWrongThread, "the capture was begun by another thread");
    for stream in STREAMS.select(|_| true) {
        stream.capture.lock().take_if(|participant| Arc::ptr_eq(&participant.capture, &capture));
    }
    let nodes = capture.nodes.lock().take().unwrap_or_default();
    ensure!(capture.is_valid(), CaptureInvalidated, "an earlier error has invalidated the capture");
    ensure!(ancestors.len() == nodes.len(), CaptureUnjoined, "a forked stream has not been joined");
    Ok(Graph { owner: stream.owner, nodes: Arc::new(nodes) })
}

/// Guards a call that a graph would not replay, such as an allocation.
pub fn forbid_unsafe_call() -> Result {
    let thread_mode = THREAD_MODE.get();
    for capture in STREAMS.select(|_| true).iter().filter_map(|stream| stream.active_capture()) {
        let forbids = if capture.thread == thread_id() {
            capture.mode != Mode::Relaxed && thread_mode != Mode::Relaxed
        } else {
            capture.mode == Mode::Global && thread_mode == Mode::Global
        };
        if forbids {
            capture.invalidate();
            fail!(CaptureUnsupported, "this call is illegal during stream capture");
        }
    }
    Ok(())
}
