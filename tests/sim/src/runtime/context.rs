//! Contexts, and which one is current on each host thread.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use super::module::{FUNCTIONS, MODULES};
use super::stream::{EVENTS, STREAMS, Stream};
use crate::device;
use crate::error::{Result, ensure, error, fail};
use crate::memory::{self, Owner};
use crate::sync::{Handle, Lock, Table};

pub static CONTEXTS: Table<Context> = Table::new("context");

/// By device. Held while a primary context is retained or released.
static PRIMARIES: Lock<BTreeMap<usize, Handle>> = Lock::new(BTreeMap::new());

thread_local! {
    /// Never dropped, as the destructors of other thread-local values may still call the driver.
    static STACK: RefCell<ManuallyDrop<Vec<Handle>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

pub struct Context {
    pub owner: Owner,
    pub legacy_stream: Arc<Stream>,
    /// 0 once the context is destroyed. A primary context comes back when it is retained again.
    references: AtomicUsize,
}

impl Context {
    pub fn create(device: usize) -> Handle {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let owner = Owner { device, context: NEXT.fetch_add(1, Ordering::Relaxed) };
        let legacy_stream = Arc::new(Stream::legacy(owner));
        CONTEXTS.insert(Self { owner, legacy_stream, references: AtomicUsize::new(1) })
    }

    pub fn destroy(handle: Handle) -> Result {
        let is_primary = PRIMARIES.lock().values().any(|&primary| primary == handle);
        ensure!(!is_primary, InvalidContext, "a primary context is released, not destroyed");
        CONTEXTS.remove(handle)?.clear();
        with_stack(|stack| stack.pop_if(|top| *top == handle));
        Ok(())
    }

    pub fn retain_primary(device: usize) -> Result<Handle> {
        let mut primaries = PRIMARIES.lock();
        if let Some(&handle) = primaries.get(&device) {
            CONTEXTS.get(handle)?.references.fetch_add(1, Ordering::Relaxed);
        }
        Ok(*primaries.entry(device).or_insert_with(|| Self::create(device)))
    }

    pub fn release_primary(device: usize) -> Result {
        let primaries = PRIMARIES.lock();
        let context = primaries.get(&device).map(|&handle| CONTEXTS.get(handle)).transpose()?;
        let Some(context) = context.filter(|context| context.is_active()) else {
            fail!(InvalidContext, "the primary context of device {device} is not retained");
        };
        if context.references.fetch_sub(1, Ordering::Relaxed) == 1 {
            context.clear();
        }
        Ok(())
    }

    pub fn current() -> Result<Arc<Self>> {
        device::settings()?;
        let handle = with_stack(|stack| stack.last().copied());
        let handle =
            handle.ok_or_else(|| error!(InvalidContext, "no context is current on this thread"))?;
        let context = CONTEXTS.get(handle).ok().filter(|context| context.is_active());
        context.ok_or_else(|| error!(ContextIsDestroyed, "the current context has been destroyed"))
    }

    fn is_active(&self) -> bool {
        self.references.load(Ordering::Relaxed) > 0
    }

    /// Resolves a `CUstream`. The per-thread default stream is taken to be the legacy one.
    pub fn stream(&self, handle: Handle) -> Result<Arc<Stream>> {
        if handle <= 2 { Ok(self.legacy_stream.clone()) } else { STREAMS.get(handle) }
    }

    pub fn streams(&self) -> Vec<Arc<Stream>> {
        let mut streams = STREAMS.select(|stream| stream.owner == self.owner);
        streams.push(self.legacy_stream.clone());
        streams
    }

    /// Runs all the work that is waiting, and leaves its faults for those who synchronise.
    pub fn drain(&self) {
        self.streams().iter().for_each(|stream| stream.end().reach());
    }

    fn clear(&self) {
        self.drain();
        self.streams().iter().for_each(|stream| stream.forget_faults());
        STREAMS.remove_where(|stream| stream.owner == self.owner);
        EVENTS.remove_where(|event| event.owner == self.owner);
        FUNCTIONS.remove_where(|function| function.module.owner == self.owner);
        MODULES.remove_where(|module| module.owner == self.owner);
        memory::free_all(self.owner);
    }
}

/// Gives access to the calling thread's stack of current contexts.
pub fn with_stack<T>(action: impl FnOnce(&mut Vec<Handle>) -> T) -> T {
    STACK.with_borrow_mut(|stack| action(stack))
}
