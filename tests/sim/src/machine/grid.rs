//! Runs a launch: its blocks in turn, and each block's warps from barrier to barrier.

use std::sync::Arc;

use super::global::Global;
use super::pattern::Pointers;
use super::program::{Instruction, Kernel, Program, Special};
use super::registers::{ALL, Lanes, WARP, each_lane, first_lane};
use super::shared::Shared;
use super::warp::Warp;
use crate::counters::{LaunchRecord, Traffic};
use crate::device::MULTIPROCESSORS;
use crate::error::{Error, Result, error};
use crate::memory::Owner;
use crate::sync::Lock;

/// Warps kept from earlier launches, as their registers are costly to allocate.
static SPARE_WARPS: Lock<Vec<Vec<Warp>>> = Lock::new(Vec::new());

/// A launch whose dimensions have been validated.
pub struct Launch {
    pub owner: Owner,
    pub program: Arc<Program>,
    pub kernel: usize,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: u32,
    pub parameters: Vec<u8>,
}

impl Launch {
    pub fn run(&self) -> Result<LaunchRecord> {
        let mut block = Block::new(self);
        let mut spare = SPARE_WARPS.lock().pop().unwrap_or_default();
        let mut running = Vec::new();
        for index in 0..volume(self.grid) {
            block.index = coordinates(index, self.grid);
            block.run(&mut running, &mut spare)?;
        }
        SPARE_WARPS.lock().push(spare);
        let kernel = block.kernel.name.clone();
        Ok(LaunchRecord { kernel, grid: self.grid, block: self.block, traffic: block.traffic })
    }
}

fn volume(size: [u32; 3]) -> u64 {
    size.into_iter().map(u64::from).product()
}

fn coordinates(index: u64, size: [u32; 3]) -> [u32; 3] {
    let (width, height) = (u64::from(size[0]), u64::from(size[1]));
    [index % width, index / width % height, index / width / height].map(|value| value as u32)
}

/// All that the warps of the running block share.
pub struct Block<'a> {
    pub launch: &'a Launch,
    pub program: &'a Program,
    pub kernel: &'a Kernel,
    pub global: Global,
    pub shared: Shared<'a>,
    pub traffic: Traffic,
    /// Scratch space for scattered accesses.
    pub pointers: Pointers,
    index: [u32; 3],
    threads: usize,
    /// `threadIdx`, by warp and axis.
    thread_indices: Vec<[Lanes<u32>; 3]>,
}

impl<'a> Block<'a> {
    fn new(launch: &'a Launch) -> Self {
        let program = &*launch.program;
        let kernel = &program.kernels[launch.kernel];
        let threads = volume(launch.block) as usize;
        let warps = threads.div_ceil(WARP);
        let mut thread_indices = vec![[[0; WARP]; 3]; warps];
        for thread in 0..threads {
            let index = coordinates(thread as u64, launch.block);
            for axis in 0..3 {
                thread_indices[thread / WARP][axis][thread % WARP] = index[axis];
            }
        }
        Self {
            launch,
            program,
            kernel,
            global: Global::new(launch.owner, volume(launch.grid)),
            shared: Shared::new(program, kernel, launch.dynamic_shared_bytes as usize, warps),
            traffic: Traffic::default(),
            pointers: [std::ptr::null_mut(); WARP],
            index: [0; 3],
            threads,
            thread_indices,
        }
    }

    fn run(&mut self, running: &mut Vec<Warp>, spare: &mut Vec<Warp>) -> Result {
        self.shared.start_block();
        let mut wants_turn = false;
        for index in 0..self.thread_indices.len() {
            let mut warp = spare.pop().unwrap_or_default();
            warp.start(self, index, ALL >> (WARP * (index + 1)).saturating_sub(self.threads));
            wants_turn |= warp.run(self)?;
            // The next warp inherits a finished one's registers while they are still in the cache.
            if warp.live == 0 { spare.push(warp) } else { running.push(warp) }
        }
        while running.iter().any(|warp| warp.live != 0) {
            if !std::mem::take(&mut wants_turn) {
                self.pass_barrier(running)?;
            }
            for warp in running.iter_mut() {
                wants_turn |= warp.run(self)?;
            }
        }
        spare.append(running);
        self.global.finish_block();
        Ok(())
    }

    /// Every thread has now exited or is at a barrier, which must be the same one for all.
    fn pass_barrier(&mut self, warps: &mut [Warp]) -> Result {
        let program = self.program;
        let arrivals = || {
            warps
                .iter()
                .flat_map(|warp| warp.arrivals(program).map(|arrival| (warp.index, arrival)))
        };
        let (first_warp, first) = arrivals().next().expect("a live thread is at a barrier");
        let (mut arrived, mut votes) = (0, 0);
        let mut elsewhere = None;
        for (_, arrival) in arrivals() {
            let may_differ =
                !first.barrier.aligned && first.barrier.number == arrival.barrier.number;
            if may_differ || std::ptr::eq(first.instruction, arrival.instruction) {
                arrived += arrival.lanes.count_ones();
                votes += arrival.votes;
            } else {
                elsewhere = Some(arrival.instruction.line);
            }
        }
        let threads = self.threads as u32;
        if arrived < threads {
            let others = match elsewhere {
                Some(line) => format!("others wait at the one on PTX line {line}"),
                None => "the others have exited".into(),
            };
            let error = error!(
                LaunchFailed,
                "only {arrived} of {threads} threads reach this barrier; {others}"
            );
            return Err(self.blame(error, first_warp, first_lane(first.lanes), first.instruction));
        }
        self.shared.clocks.note_barrier();
        warps.iter_mut().for_each(|warp| warp.pass_barrier(program, votes, threads));
        Ok(())
    }

    pub fn note_fence(&mut self, warp: usize) {
        self.global.note_fence();
        self.shared.clocks.note_fence(warp);
    }

    pub fn note_poll(&mut self, warp: usize) {
        self.global.note_poll();
        self.shared.clocks.note_poll(warp);
    }

    #[inline(always)]
    pub fn special(&self, special: Special, warp: usize, stack_base: usize) -> Lanes<u32> {
        let uniform = match special {
            Special::Thread(axis) => return self.thread_indices[warp][axis],
            Special::Lane => return each_lane(|lane| lane as u32),
            Special::LaneMask([below, own, above]) => {
                let part = |included: bool, mask: u32| if included { mask } else { 0 };
                return each_lane(|lane| {
                    part(below, (1 << lane) - 1) | part(own, 1 << lane) | part(above, !1 << lane)
                });
            }
            Special::BlockSize(axis) => self.launch.block[axis],
            Special::Block(axis) => self.index[axis],
            Special::GridSize(axis) => self.launch.grid[axis],
            Special::Warp => warp as u32,
            Special::Multiprocessor => self.index[0] % MULTIPROCESSORS,
            Special::DynamicSharedBytes => self.launch.dynamic_shared_bytes,
            Special::Parameter(offset) => {
                let word = self.launch.parameters[offset..].first_chunk();
                u32::from_le_bytes(*word.expect("the decoder has checked the offset"))
            }
            Special::Frame => stack_base as u32,
        };
        [uniform; WARP]
    }

    /// Adds the kernel, the thread and the instruction to an error.
    #[cold]
    pub fn blame(
        &self,
        error: Error,
        warp: usize,
        lane: usize,
        instruction: &Instruction,
    ) -> Error {
        let thread = self.thread_indices[warp].map(|axis| axis[lane]);
        let (name, block, line) = (&self.kernel.name, self.index, instruction.line);
        let text = self.program.source.lines().nth(line as usize - 1).unwrap_or_default();
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let mut error =
            error.within(format_args!("kernel `{name}`, block {block:?}, thread {thread:?}"));
        error.message += &format!("\n  at PTX line {line}: {text}");
        error
    }
}
