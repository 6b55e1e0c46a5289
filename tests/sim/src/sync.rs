//! Locks that outlive a panic, and the tables that turn C handles into objects.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::{Result, error};

/// A mutex that ignores poisoning: a panic fails the call that met it, not all later ones.
#[derive(Default)]
pub struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// An opaque pointer to C. Handles are never reused, so a stale one is always recognised.
pub type Handle = usize;

/// The live objects of one kind.
pub struct Table<T> {
    kind: &'static str,
    objects: Lock<BTreeMap<Handle, Arc<T>>>,
}

impl<T> Table<T> {
    pub const fn new(kind: &'static str) -> Self {
        Self { kind, objects: Lock::new(BTreeMap::new()) }
    }

    pub fn insert(&self, object: impl Into<Arc<T>>) -> Handle {
        // Small values name the default streams.
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(0x10, Ordering::Relaxed);
        self.objects.lock().insert(handle, object.into());
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<Arc<T>> {
        let object = self.objects.lock().get(&handle).cloned();
        object.ok_or_else(|| error!(InvalidHandle, "{handle:#x} is not a live {}", self.kind))
    }

    pub fn remove(&self, handle: Handle) -> Result<Arc<T>> {
        let object = self.get(handle)?;
        self.objects.lock().remove(&handle);
        Ok(object)
    }

    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        self.objects.lock().values().filter(|object| wanted(object)).cloned().collect()
    }

    pub fn remove_where(&self, unwanted: impl Fn(&T) -> bool) {
        self.objects.lock().retain(|_, object| !unwanted(object));
    }
}

pub type ThreadId = usize;

/// Unlike the standard library's, this still works while a thread is ending.
pub fn thread_id() -> ThreadId {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static ID: ThreadId = NEXT.fetch_add(1, Ordering::Relaxed));
    ID.with(|id| *id)
}

/// Turns a panic, which must not cross into C, into an error.
pub fn catch_panic<T>(action: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(action))
        .unwrap_or_else(|_| Err(error!(Unknown, "the simulator panicked, which is a bug in it")))
}
