//! Routines, and the threads that run them.

use std::ops::Range;

use rayon::{Scope, ThreadPool, ThreadPoolBuilder};

use super::memory::{Block, Memory};
use super::team::Team;
use crate::error::{Result, error};

/// Routines with less work to share than this are over before another thread could wake.
const WAKING_CYCLES: usize = 100_000;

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

/// Some of a routine's items, which no other job has.
pub(super) struct Job<'a> {
    pub items: Range<usize>,
    pub memory: &'a Memory,
    pub scratch: &'a mut [u8],
}

/// Threads, and scratch for each.
pub(super) struct Pool {
    /// The threads that help the caller's. Absent for rayon's global pool, and if there are none.
    own: Option<ThreadPool>,
    scratch: Vec<Block>,
}

impl Pool {
    pub fn new(threads: Option<usize>) -> Result<Self> {
        let start = |threads: usize| {
            let builder = ThreadPoolBuilder::new().thread_name(|index| format!("pergrad-{index}"));
            let pool = builder.num_threads(threads - 1).build();
            pool.map_err(|cause| error!(Device, "cannot start {threads} threads: {cause}"))
        };
        let own = threads.filter(|&threads| threads != 1).map(start).transpose()?;
        let count = match &own {
            Some(pool) => pool.current_num_threads() + 1,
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
        let team = Team::new(routines, memory, self.threads());
        let helpers = if team.shared_cycles() < WAKING_CYCLES { 0 } else { team.size() - 1 };
        let (own, others) = self.scratch.split_first_mut().expect("there is at least one thread");
        let others = &mut others[..helpers];
        match &self.own {
            _ if others.is_empty() => team.lead(own.bytes_mut()),
            Some(pool) => pool.in_place_scope(|scope| run_in(scope, &team, own, others)),
            None => rayon::in_place_scope(|scope| run_in(scope, &team, own, others)),
        }
    }
}

fn run_in<'a>(scope: &Scope<'a>, team: &'a Team, own: &mut Block, others: &'a mut [Block]) {
    for (member, scratch) in (1..).zip(others) {
        scope.spawn(move |_| team.help(member, scratch.bytes_mut()));
    }
    team.lead(own.bytes_mut());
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
