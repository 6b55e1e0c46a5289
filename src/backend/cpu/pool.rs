//! Shares the items of routines among threads.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::memory::{Block, Memory};
use crate::error::{Result, error};

/// The least work, in cycles, that a thread claims at once.
const CLAIM_CYCLES: usize = 8_000;
/// Less work than this is over before a second thread could be of use.
const PARALLEL_CYCLES: usize = 40_000;

const SCRATCH: &str = "a thread's scratch";

/// A loop whose items may run in any order, or at once: no two write the same element.
pub(super) struct Routine {
    /// The step that this is part of, as its index in the plan and its kind.
    pub step: (usize, &'static str),
    pub work: Work,
    pub writes_variable: bool,
    pub body: Box<dyn Fn(Job) + Send + Sync>,
}

/// The size of a routine.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub items: usize,
    /// A rough cost of one item. It steers the sharing, and never changes a result.
    pub cycles: usize,
    pub scratch_bytes: usize,
}

impl Work {
    fn is_parallel(&self) -> bool {
        self.items > 1 && self.items.saturating_mul(self.cycles) >= PARALLEL_CYCLES
    }
}

/// Some of a routine's items, which no other job has.
pub(super) struct Job<'a> {
    pub items: Range<usize>,
    pub memory: &'a Memory,
    pub scratch: &'a mut [u8],
}

/// Threads, and scratch for each.
pub(super) struct Pool {
    /// Absent for rayon's global pool, and for one thread, which is the caller's.
    own: Option<ThreadPool>,
    scratch: Vec<Block>,
}

impl Pool {
    pub fn new(threads: Option<usize>) -> Result<Self> {
        let start = |threads| {
            let builder = ThreadPoolBuilder::new().thread_name(|index| format!("pergrad-{index}"));
            let pool = builder.num_threads(threads).build();
            pool.map_err(|cause| error!(Device, "cannot start {threads} threads: {cause}"))
        };
        let own = threads.filter(|&threads| threads != 1).map(start).transpose()?;
        let count = match &own {
            Some(pool) => pool.current_num_threads(),
            None => threads.unwrap_or_else(rayon::current_num_threads),
        };
        let scratch = (0..count).map(|_| Block::zeroed(0, SCRATCH)).collect::<Result<_>>()?;
        Ok(Self { own, scratch })
    }

    pub fn threads(&self) -> usize {
        self.scratch.len()
    }

    pub fn reserve_scratch(&mut self, bytes: usize) -> Result<()> {
        self.scratch.iter_mut().try_for_each(|block| block.grow(bytes, SCRATCH))
    }

    /// Runs the routines in order, stopping short of any write to a variable if a check has failed.
    pub fn run(&mut self, routines: &[Routine], memory: &Memory) {
        let parallel = self.threads() > 1 && routines.iter().any(|it| it.work.is_parallel());
        let parent = tracing::Span::current();
        let mut run_all = || {
            let _parent = parent.enter();
            for parts in routines.chunk_by(|a, b| a.step.0 == b.step.0) {
                if parts[0].writes_variable && memory.fault().is_some() {
                    return;
                }
                let (index, kind) = parts[0].step;
                let _span = tracing::trace_span!("step", index, kind).entered();
                parts.iter().for_each(|routine| share(routine, memory, &mut self.scratch));
            }
        };
        // Entering a pool puts the caller to sleep; a fork from inside is only a push to a queue.
        match &self.own {
            _ if !parallel => run_all(),
            Some(pool) => pool.install(run_all),
            None => rayon::scope(|_| run_all()),
        }
    }
}

fn share(routine: &Routine, memory: &Memory, scratch: &mut [Block]) {
    let Work { items, cycles, .. } = routine.work;
    if scratch.len() == 1 || !routine.work.is_parallel() {
        return (routine.body)(Job { items: 0..items, memory, scratch: scratch[0].bytes_mut() });
    }
    let least = CLAIM_CYCLES.div_ceil(cycles.max(1));
    let threads = scratch.len().min(items.div_ceil(least));
    // Claims shrink with what is left: long runs of memory at first, and an even finish.
    let end = |start: usize| items.min(start + least.max((items - start) / (2 * threads)));
    let next = AtomicUsize::new(0);
    fork(&mut scratch[..threads], &|scratch| {
        let advance = |start| (start < items).then(|| end(start));
        while let Ok(start) = next.fetch_update(Relaxed, Relaxed, advance) {
            (routine.body)(Job { items: start..end(start), memory, scratch });
        }
    });
}

/// Calls `worker` once with each block, on as many threads as are free.
fn fork(scratch: &mut [Block], worker: &(dyn Fn(&mut [u8]) + Sync)) {
    if let [block] = scratch {
        return worker(block.bytes_mut());
    }
    let (left, right) = scratch.split_at_mut(scratch.len() / 2);
    rayon::join(|| fork(left, worker), || fork(right, worker));
}

/// Part `index` of `0..len`, cut into `parts` whose lengths differ by at most one.
pub(super) fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}

/// Block `index` of `0..len`, cut into blocks of `size`; the last may be short.
pub(super) fn block(len: usize, size: usize, index: usize) -> Range<usize> {
    index * size..len.min((index + 1) * size)
}

/// Every [`block`], in order.
pub(super) fn blocks(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.div_ceil(size)).map(move |index| block(len, size, index))
}

/// The block size that cuts `len` into as few blocks as `limit` allows, and the most even ones.
pub(super) fn even_size(len: usize, limit: usize) -> usize {
    len.div_ceil(len.div_ceil(limit.max(1)))
}

/// The coordinates of an item in a row-major grid.
pub(super) fn coordinates<const N: usize>(mut item: usize, grid: [usize; N]) -> [usize; N] {
    let mut coordinates = [0; N];
    for axis in (0..N).rev() {
        (item, coordinates[axis]) = (item / grid[axis], item % grid[axis]);
    }
    coordinates
}
