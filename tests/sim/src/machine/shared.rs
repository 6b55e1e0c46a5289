//! A block's shared memory, with checks for bounds, unwritten bytes and races.
//!
//! Each variable has a slot of the address space to itself, so an overrun cannot land in the next
//! one.

use super::Outcome;
use super::pattern::{Payloads, Place, Pointers, Request, Shape};
use super::program::{Intent, Kernel, Program};
use super::races::{Clocks, Granule, Hazard, Stamp};
use super::registers::{
    ALL, Lanes, Mask, Registers, WARP, each_lane, first_lane, has_lane, lanes_of, mask_where,
};
use crate::counters::Traffic;
use crate::error::{Error, Result, error};

const SLOT_BITS: u32 = 20;
pub const MAX_SLOTS: usize = 1 << (31 - SLOT_BITS);
/// All `extern __shared__` arrays are this one.
pub const DYNAMIC_SLOT: usize = 0;
const BANKS: usize = 32;
const BANK_BYTES: usize = 4;

/// Mid-slot, so that a negative index is blamed on the right variable.
pub fn slot_address(slot: usize) -> u32 {
    (slot as u32) << SLOT_BITS | 1 << (SLOT_BITS - 1)
}

pub struct Shared<'a> {
    program: &'a Program,
    /// Where each slot's variable starts in `data`, and its size.
    slots: Vec<(usize, usize)>,
    data: Vec<u8>,
    granules: Vec<Granule>,
    granule_bits: u32,
    pub clocks: Clocks,
    /// The number of asynchronous copies that have started and not landed.
    in_flight: usize,
}

impl<'a> Shared<'a> {
    pub fn new(program: &'a Program, kernel: &Kernel, dynamic_bytes: usize, warps: usize) -> Self {
        let mut slots = vec![(0, 0); program.shared.len()];
        slots[DYNAMIC_SLOT].1 = dynamic_bytes;
        let mut end = dynamic_bytes;
        for &slot in kernel.shared_slots.iter().filter(|&&slot| slot != DYNAMIC_SLOT) {
            slots[slot] = (end.next_multiple_of(BANKS * BANK_BYTES), program.shared[slot].1);
            end = slots[slot].0 + slots[slot].1;
        }
        Self {
            program,
            slots,
            data: vec![0; end],
            granules: vec![Granule::default(); end.div_ceil(kernel.shared_granule)],
            granule_bits: kernel.shared_granule.ilog2(),
            clocks: Clocks::new(warps),
            in_flight: 0,
        }
    }

    pub fn start_block(&mut self) {
        // A block may end without waiting for its last copies.
        if std::mem::take(&mut self.in_flight) != 0 {
            self.granules.fill(Granule::default());
        }
        self.clocks.start_block();
    }

    /// Where the host keeps the bytes of a request that has passed [`Self::check`].
    #[inline(always)]
    pub fn place<'p>(
        &mut self,
        request: &Request,
        offsets: &Lanes<u32>,
        pointers: &'p mut Pointers,
    ) -> Place<'p> {
        let data = self.data.as_mut_ptr();
        let pointer = |lane: usize| data.wrapping_add(offsets[lane] as usize);
        if request.shape != Shape::Scattered {
            return Place::regular(request, pointer(first_lane(request.mask)));
        }
        (0..WARP).for_each(|lane| pointers[lane] = pointer(lane));
        Place::Scattered(pointers)
    }

    /// Checks the targets of asynchronous copies as writes, and reserves them until they land.
    pub fn start_copy(
        &mut self,
        registers: &Registers,
        request: &Request,
        warp: usize,
        traffic: &mut Traffic,
    ) -> Outcome<Lanes<u32>> {
        let offsets = self.check(registers, request, Intent::Write, warp, traffic, None)?;
        for lane in lanes_of(request.mask) {
            let write = Stamp::in_flight(warp * WARP + lane);
            self.set_writer(offsets[lane] as usize, request.bytes, write);
            self.in_flight += 1;
        }
        Ok(offsets)
    }

    /// Completes a copy, which from now on is like a store that `thread` has just made.
    pub fn land_copy(&mut self, offset: usize, data: &[u8], thread: usize) {
        self.data[offset..][..data.len()].copy_from_slice(data);
        self.set_writer(offset, data.len(), self.clocks.stamp(Intent::Write, thread));
        self.in_flight -= 1;
    }

    fn set_writer(&mut self, offset: usize, bytes: usize, write: Stamp) {
        let bits = self.granule_bits;
        for granule in &mut self.granules[offset >> bits..(offset + bytes) >> bits] {
            granule.write = write;
        }
    }

    /// Checks, records and counts a request. Returns its offsets in `data`. A plain store offers
    /// what it `stores`, which is only looked at if it seems to race.
    pub fn check(
        &mut self,
        registers: &Registers,
        request: &Request,
        intent: Intent,
        warp: usize,
        traffic: &mut Traffic,
        stores: Option<&dyn Fn() -> Payloads>,
    ) -> Outcome<Lanes<u32>> {
        let addresses = request.addresses(registers);
        let addresses = each_lane(|lane| addresses[lane] as u32);
        let outcome = self.offsets(&addresses, request).and_then(|offsets| {
            if let Err(hazard) = self.touch(&offsets, request, intent, warp) {
                let Some(stores) = stores else { return Err(hazard) };
                self.store_in_turn(&offsets, request, warp, &stores())?;
            }
            Ok(offsets)
        });
        let offsets = outcome.map_err(|(lane, hazard)| {
            self.explain(hazard, addresses[lane], request.bytes, intent).at(lane)
        })?;
        if request.shape == Shape::Scattered {
            traffic.bank_conflicts += bank_conflicts(&offsets, request);
        }
        Ok(offsets)
    }

    /// Where in `data` each lane's bytes are. An error comes with the lane at fault.
    #[inline(always)]
    fn offsets(
        &self,
        addresses: &Lanes<u32>,
        request: &Request,
    ) -> Result<Lanes<u32>, (usize, Hazard)> {
        let mut offsets = [0; WARP];
        let mut remaining = request.mask;
        // One round for each variable, so nearly always one.
        while remaining != 0 {
            let first = first_lane(remaining);
            let slot = (addresses[first] >> SLOT_BITS) as usize;
            let (start, size) = self.slots.get(slot).copied().unwrap_or_default();
            let within = each_lane(|lane| addresses[lane].wrapping_sub(slot_address(slot)));
            let limit = (size + 1).saturating_sub(request.bytes) as u32;
            let inside = mask_where(|lane| within[lane] < limit);
            if !has_lane(inside, first) {
                return Err((first, Hazard::OutOfBounds));
            }
            offsets = each_lane(|lane| {
                if within[lane] < limit { start as u32 + within[lane] } else { offsets[lane] }
            });
            remaining &= !inside;
        }
        Ok(offsets)
    }

    #[inline(always)]
    fn touch(
        &mut self,
        offsets: &Lanes<u32>,
        request: &Request,
        intent: Intent,
        warp: usize,
    ) -> Result<(), (usize, Hazard)> {
        let mut lanes = request.mask;
        if request.shape == Shape::Uniform && !intent.writes() {
            // Only two readers are remembered anyway.
            lanes = 1 << first_lane(lanes) | 1 << lanes.ilog2();
        }
        let (granules, clocks, bits) = (&mut self.granules[..], &self.clocks, self.granule_bits);
        for part in 0..request.bytes >> bits {
            for lane in lanes_of(lanes) {
                let granule = &mut granules[(offsets[lane] >> bits) as usize + part];
                let access = clocks.stamp(intent, warp * WARP + lane);
                if !clocks.touch_first(granule, access, intent) {
                    clocks.touch(granule, access, intent).map_err(|hazard| (lane, hazard))?;
                }
            }
        }
        Ok(())
    }

    /// Goes over a store again in the order of `touch`, this time with its bytes, to tell threads
    /// that race from threads that agree.
    #[cold]
    fn store_in_turn(
        &mut self,
        offsets: &Lanes<u32>,
        request: &Request,
        warp: usize,
        payloads: &Payloads,
    ) -> Result<(), (usize, Hazard)> {
        let size = 1 << self.granule_bits;
        for start in (0..request.bytes).step_by(size) {
            for lane in lanes_of(request.mask) {
                let offset = offsets[lane] as usize + start;
                let (old, new) =
                    (&mut self.data[offset..][..size], &payloads[lane][start..][..size]);
                let granule = &mut self.granules[offset / size];
                let access = self.clocks.stamp(Intent::Write, warp * WARP + lane);
                let outcome = if old == new {
                    self.clocks.touch_again(granule, access)
                } else {
                    self.clocks.touch(granule, access, Intent::Write)
                };
                outcome.map_err(|hazard| (lane, hazard))?;
                old.copy_from_slice(new);
            }
        }
        Ok(())
    }

    #[cold]
    fn explain(&self, hazard: Hazard, address: u32, bytes: usize, intent: Intent) -> Error {
        let slot = (address >> SLOT_BITS) as usize;
        let mut place = format!("{bytes} bytes at shared address {address:#x}");
        if let Some((name, _)) = self.program.shared.get(slot) {
            let (offset, size) =
                (address.wrapping_sub(slot_address(slot)) as i32, self.slots[slot].1);
            place += &format!(" (offset {offset} in `{name}`, which has {size} bytes)");
        }
        let verb = if intent.writes() { "writes" } else { "reads" };
        match hazard {
            Hazard::OutOfBounds => error!(IllegalAddress, "out of bounds: {place}"),
            Hazard::Unwritten => error!(LaunchFailed, "reads {place} that were never written"),
            Hazard::InFlight(other) => error!(
                LaunchFailed,
                "{verb} {place} while a copy to them by thread {other} of the block is in flight"
            ),
            Hazard::Race(other, did) => error!(
                LaunchFailed,
                "race: {verb} {place} that thread {other} of the block {did}, with no barrier"
            ),
        }
    }
}

/// The passes that a request needs beyond the least. A pass serves one word from each bank, to at
/// most 128 bytes' worth of lanes.
fn bank_conflicts(offsets: &Lanes<u32>, request: &Request) -> u64 {
    let words = each_lane(|lane| offsets[lane] / BANK_BYTES as u32);
    let bank_bit =
        |lane: usize| u32::from(has_lane(request.mask, lane)) << (words[lane] % BANKS as u32);
    let banks_used = (0..WARP).fold(0, |banks, lane| banks | bank_bit(lane));
    if banks_used.count_ones() == request.mask.count_ones() {
        return 0;
    }
    let group = WARP * BANK_BYTES / request.bytes.max(BANK_BYTES);
    let mut conflicts = 0;
    for first in (0..WARP).step_by(group) {
        let mut users: [Mask; BANKS] = [0; BANKS];
        let mut passes = 1;
        for lane in lanes_of(request.mask & (ALL >> (WARP - group)) << first) {
            let bank = &mut users[words[lane] as usize % BANKS];
            if !lanes_of(*bank).any(|user| words[user] == words[lane]) {
                *bank |= 1 << lane;
                passes = passes.max(bank.count_ones());
            }
        }
        conflicts += u64::from(passes - 1);
    }
    conflicts
}
