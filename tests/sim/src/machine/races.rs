//! Finds races on a block's shared memory.
//!
//! Each granule remembers its last writer and two readers, with the time of each access. Time
//! advances at every synchronisation, and two accesses race unless one lies between them.

use super::program::Intent;
use super::registers::{ALL, Lanes, Mask, WARP, lanes_of};

/// An access: its time, whether it was atomic, and its thread.
#[derive(Clone, Copy, Default)]
pub struct Stamp(u64);

impl Stamp {
    /// The time of an asynchronous copy's write until its thread has waited for it.
    const IN_FLIGHT: u64 = u64::MAX >> 16;
    // On a write: other threads, of this warp or of another, stored the same value unordered.
    const WITH_OTHER_LANES: u64 = 1 << 14;
    const WITH_OTHER_WARPS: u64 = 1 << 13;

    pub fn in_flight(thread: usize) -> Self {
        Self::new(Self::IN_FLIGHT, false, thread)
    }
    fn new(time: u64, atomic: bool, thread: usize) -> Self {
        Self(time << 16 | u64::from(atomic) << 15 | thread as u64)
    }
    fn time(self) -> u64 {
        self.0 >> 16
    }
    fn is_atomic(self) -> bool {
        self.0 >> 15 & 1 != 0
    }
    fn thread(self) -> usize {
        self.0 as usize & 0x3ff
    }
    fn warp(self) -> usize {
        self.thread() / WARP
    }
    fn other_writers(self) -> u64 {
        self.0 & (Self::WITH_OTHER_LANES | Self::WITH_OTHER_WARPS)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Granule {
    pub write: Stamp,
    read: Stamp,
    /// A read that is concurrent with `read`, by another warp if there was one.
    rival_read: Stamp,
}

/// When threads last synchronised.
#[derive(Default)]
pub struct Clocks {
    now: u64,
    block_start: u64,
    barrier: u64,
    warps: Vec<WarpClocks>,
}

#[derive(Clone, Default)]
struct WarpClocks {
    /// The last `__syncwarp` of all lanes.
    whole: u64,
    /// For partial ones: lane `i` has seen what lane `j` did before `partial[i][j]`.
    partial: Vec<Lanes<u64>>,
    fence: u64,
    poll: u64,
}

impl Clocks {
    pub fn new(warps: usize) -> Self {
        Self { warps: vec![WarpClocks::default(); warps], ..Self::default() }
    }

    /// An access that a thread makes now.
    #[inline(always)]
    pub fn stamp(&self, intent: Intent, thread: usize) -> Stamp {
        Stamp::new(self.now, intent.is_atomic(), thread)
    }

    pub fn start_block(&mut self) {
        self.note_barrier();
        self.block_start = self.now;
    }

    pub fn note_barrier(&mut self) {
        self.barrier = self.tick();
    }

    pub fn note_fence(&mut self, warp: usize) {
        self.warps[warp].fence = self.tick();
    }

    pub fn note_poll(&mut self, warp: usize) {
        self.warps[warp].poll = self.tick();
    }

    pub fn note_warp_barrier(&mut self, warp: usize, lanes: Mask) {
        let now = self.tick();
        let clocks = &mut self.warps[warp];
        if lanes == ALL {
            clocks.whole = now;
            return;
        }
        // Vector clocks: each member learns all that any other member had seen.
        clocks.partial.resize(WARP, [0; WARP]);
        let mut seen = [0; WARP];
        for member in lanes_of(lanes) {
            seen = std::array::from_fn(|lane| seen[lane].max(clocks.partial[member][lane]));
            seen[member] = now;
        }
        lanes_of(lanes).for_each(|member| clocks.partial[member] = seen);
    }

    fn tick(&mut self) -> u64 {
        self.now += 1;
        self.now
    }

    #[inline(always)]
    fn precedes(&self, earlier: Stamp, later: Stamp) -> bool {
        earlier.time() < self.barrier
            || earlier.thread() == later.thread() && earlier.other_writers() == 0
            || self.precedes_without_barrier(earlier, later)
    }

    fn precedes_without_barrier(&self, earlier: Stamp, later: Stamp) -> bool {
        let (from, to) = (&self.warps[earlier.warp()], &self.warps[later.warp()]);
        if earlier.other_writers() != 0 {
            let is_one_warp = earlier.other_writers() == Stamp::WITH_OTHER_LANES
                && earlier.warp() == later.warp();
            return is_one_warp && earlier.time() < to.whole;
        }
        let partial = to.partial.get(later.thread() % WARP);
        let synchronized = to.whole.max(partial.map_or(0, |seen| seen[earlier.thread() % WARP]));
        (earlier.warp() == later.warp() && earlier.time() < synchronized)
            || (earlier.time() < from.fence && earlier.time() < to.poll)
    }

    #[inline(always)]
    fn races(&self, earlier: Stamp, later: Stamp) -> bool {
        !(earlier.is_atomic() && later.is_atomic() || self.precedes(earlier, later))
    }

    /// Records an access that is legal and the first since the last barrier, as most
    /// are. Returns whether it was such a one.
    #[inline(always)]
    pub fn touch_first(&self, granule: &mut Granule, access: Stamp, intent: Intent) -> bool {
        let is_first = granule.write.0.max(granule.read.0) < Stamp::new(self.barrier, false, 0).0;
        match intent {
            Intent::Write if is_first => granule.write = access,
            Intent::Read if is_first && granule.write.time() >= self.block_start => {
                granule.read = access
            }
            _ => return false,
        }
        true
    }

    /// Records an access to a granule.
    #[inline(always)]
    pub fn touch(
        &self,
        granule: &mut Granule,
        access: Stamp,
        intent: Intent,
    ) -> Result<(), Hazard> {
        if granule.write.time() == Stamp::IN_FLIGHT {
            return Err(Hazard::InFlight(granule.write.thread()));
        }
        if intent.reads() && granule.write.time() < self.block_start {
            return Err(Hazard::Unwritten);
        }
        if self.races(granule.write, access) {
            return Err(Hazard::Race(granule.write.thread(), "wrote"));
        }
        if intent.writes() {
            for read in [granule.read, granule.rival_read] {
                if self.races(read, access) {
                    return Err(Hazard::Race(read.thread(), "read"));
                }
            }
            granule.write = access;
        } else {
            let rival = granule.rival_read;
            let keeps_rival = rival.time() >= self.barrier && rival.warp() != access.warp();
            if !keeps_rival && granule.read.thread() != access.thread() {
                granule.rival_read = granule.read;
            }
            granule.read = access;
        }
        Ok(())
    }

    /// Records a store of the very bytes that a granule holds. It need not be ordered after the
    /// last store, as either order leaves the same bytes, but what follows must come after both.
    pub fn touch_again(&self, granule: &mut Granule, access: Stamp) -> Result<(), Hazard> {
        let last = granule.write;
        if last.time() == Stamp::IN_FLIGHT || last.is_atomic() || self.precedes(last, access) {
            return self.touch(granule, access, Intent::Write);
        }
        granule.write = Stamp::default();
        self.touch(granule, access, Intent::Write)?;
        let is_one_warp = last.warp() == access.warp();
        let other_writers =
            if is_one_warp { Stamp::WITH_OTHER_LANES } else { Stamp::WITH_OTHER_WARPS };
        granule.write.0 |= last.other_writers() | other_writers;
        Ok(())
    }
}

pub enum Hazard {
    OutOfBounds,
    Unwritten,
    InFlight(usize),
    Race(usize, &'static str),
}
