//! Turns sources into loaded functions: once a process, and by way of the disk cache.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use super::api::{Device, Function, Nvrtc, Target};
use super::cache::Cache;
use super::source::Source;
use crate::error::{ErrorKind, Result};

/// NVRTC recurses over expressions, and expects the stack of a main thread.
const COMPILER_STACK_BYTES: usize = 16 << 20;

/// Locked while its kernel compiles, so that other threads wait and do not repeat the work.
type Slot = Mutex<Option<Arc<Function>>>;

/// Every kernel that has been loaded on one GPU.
pub(super) struct Kernels {
    device: &'static Device,
    target: Target,
    cache: Option<Cache>,
    slots: Mutex<HashMap<Source, Arc<Slot>>>,
}

impl Kernels {
    pub fn of(device: &'static Device) -> Result<Arc<Self>> {
        static ALL: Mutex<BTreeMap<usize, Arc<Kernels>>> = Mutex::new(BTreeMap::new());
        let mut all = lock(&ALL);
        if let Some(kernels) = all.get(&device.ordinal) {
            return Ok(Arc::clone(kernels));
        }
        let kernels = Arc::new(Self::new(device)?);
        all.insert(device.ordinal, Arc::clone(&kernels));
        Ok(kernels)
    }

    /// Settles on the best target for which the driver accepts an empty kernel.
    fn new(device: &'static Device) -> Result<Self> {
        let probe = Source::new("probe", "KERNEL(1) probe() {}".to_owned(), &[]);
        let attempt = |target| {
            let cache = Cache::from_environment();
            let slots = Mutex::default();
            let kernels = Self { device, target, cache, slots };
            kernels.get(&probe).map(|_| kernels)
        };
        let targets = Nvrtc::get()?.targets(device.properties.architecture)?;
        let (&last, better) = targets.split_last().expect("PTX is always a target");
        for &target in better {
            match attempt(target) {
                Err(refusal) if refusal.kind() == ErrorKind::Device => {
                    tracing::debug!(%refusal, ?target, "trying the next target");
                }
                settled => return settled,
            }
        }
        attempt(last)
    }

    /// Compiles in parallel those of `sources` that are new. Errors wait for [`get`](Self::get).
    pub fn prepare<'a>(&self, sources: impl Iterator<Item = &'a Source>) {
        let distinct: HashSet<&Source> = sources.collect();
        let slots = lock(&self.slots);
        let new: Vec<&Source> = distinct.into_iter().filter(|s| !slots.contains_key(s)).collect();
        drop(slots);

        let next = AtomicUsize::new(0);
        let span = tracing::Span::current();
        let work = || {
            let _span = span.enter();
            while let Some(source) = new.get(next.fetch_add(1, Ordering::Relaxed)) {
                let _ = self.get(source);
            }
        };
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        thread::scope(|scope| {
            for _ in 0..cores.min(new.len()) {
                // With no thread to be had, `get` compiles on the caller's.
                let builder = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
                let _ = builder.spawn_scoped(scope, work);
            }
        });
    }

    pub fn get(&self, source: &Source) -> Result<Arc<Function>> {
        let slot = Arc::clone(lock(&self.slots).entry(source.clone()).or_default());
        let mut slot = lock(&slot);
        if let Some(function) = &*slot {
            return Ok(Arc::clone(function));
        }
        let function = Function::load(self.device, &self.image(source)?, &source.entry)?;
        Ok(Arc::clone(slot.insert(Arc::new(function))))
    }

    fn image(&self, source: &Source) -> Result<Vec<u8>> {
        let nvrtc = Nvrtc::get()?;
        let key = source.cache_key(nvrtc, self.target);
        if let Some(image) = self.cache.as_ref().and_then(|cache| cache.get(&key)) {
            return Ok(image);
        }
        let _span = tracing::debug_span!("nvrtc", kernel = source.entry).entered();
        tracing::trace!("\n{}", source.code);
        let options = source.options(nvrtc, self.target);
        let (image, _) = nvrtc.compile(&source.entry, &source.text(), &options, self.target)?;
        if let Some(cache) = &self.cache {
            cache.put(&key, &image);
        }
        Ok(image)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
