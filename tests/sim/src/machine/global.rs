//! Checks and counts a launch's accesses to global memory.
//!
//! Blocks run in turn, so to find two that conflict it is enough to know, for each byte, whether
//! the running block has touched it and whether an earlier one has.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Outcome;
use super::pattern::{Place, Pointers, Request};
use super::program::Intent;
use super::registers::{Registers, WARP, first_lane, lanes_of};
use crate::counters::Traffic;
use crate::error::{Error, Result, ensure, error};
use crate::memory::{self, Allocation, Kind, Owner, SECTOR_BYTES, Sector, sector_masks};

/// The size of one multiprocessor's L1 cache. A launch fetches each part of an allocation that is
/// no larger just once, and any other each time that it is read.
const CACHE_BYTES: usize = 256 << 10;

pub struct Global {
    owner: Owner,
    /// The allocations met so far, which spares the address space's lock.
    known: Vec<Arc<Allocation>>,
    blocks: Blocks,
}

/// What is known about the order of a launch's blocks.
struct Blocks {
    /// Their serial numbers, which no other launch shares.
    serials: Range<u64>,
    running: u64,
    /// Blocks can only pass data by a fence in the writer and polling in the reader.
    running_has_fenced: bool,
    running_has_polled: bool,
    earlier_has_fenced: bool,
}

impl Global {
    pub fn new(owner: Owner, blocks: u64) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let first = NEXT.fetch_add(blocks, Relaxed);
        let blocks = Blocks {
            serials: first..first + blocks,
            running: first,
            running_has_fenced: false,
            running_has_polled: false,
            earlier_has_fenced: false,
        };
        Self { owner, known: Vec::new(), blocks }
    }

    pub fn finish_block(&mut self) {
        let blocks = &mut self.blocks;
        blocks.running += 1;
        blocks.earlier_has_fenced |= std::mem::take(&mut blocks.running_has_fenced);
        blocks.running_has_polled = false;
    }

    pub fn note_fence(&mut self) {
        self.blocks.running_has_fenced = true;
    }

    pub fn note_poll(&mut self) {
        self.blocks.running_has_polled = true;
    }

    #[inline(always)]
    pub fn locate<'a>(
        &mut self,
        registers: &Registers,
        request: &Request,
        intent: Intent,
        traffic: &mut Traffic,
        pointers: &'a mut Pointers,
    ) -> Outcome<Place<'a>> {
        // A range that is out of bounds takes the slow path, which finds the lane at fault.
        if let Some(span) = request.span()
            && let Ok(index) = self.find(request.start, span, intent)
        {
            let allocation = &*self.known[index];
            let masks = sector_masks(allocation.offset(request.start), span);
            self.blocks
                .touch(allocation, masks, intent, traffic)
                .map_err(|(address, error)| error.at(request.lane_at(registers, address)))?;
            return Ok(Place::regular(request, allocation.pointer(request.start)));
        }
        self.locate_scattered(registers, request, intent, traffic, pointers)?;
        Ok(Place::Scattered(pointers))
    }

    fn locate_scattered(
        &mut self,
        registers: &Registers,
        request: &Request,
        intent: Intent,
        traffic: &mut Traffic,
        pointers: &mut Pointers,
    ) -> Outcome {
        let addresses = request.addresses(registers);
        let lane_mask = u32::MAX >> (SECTOR_BYTES - request.bytes);
        let mut remaining = request.mask;
        // One round for each allocation, so nearly always one.
        while remaining != 0 {
            let first = first_lane(remaining);
            let index = self
                .find(addresses[first], request.bytes, intent)
                .map_err(|error| error.at(first))?;
            let allocation = &*self.known[index];
            let mut masks = [(0, 0); WARP];
            let (mut count, mut highest) = (0, 0);
            for lane in lanes_of(remaining) {
                if !allocation.contains(addresses[lane], request.bytes) {
                    continue;
                }
                remaining &= !(1 << lane);
                pointers[lane] = allocation.pointer(addresses[lane]);
                let offset = allocation.offset(addresses[lane]);
                let (sector, mask) = (offset / SECTOR_BYTES, lane_mask << (offset % SECTOR_BYTES));
                let seen = if sector > highest { &mut [] } else { &mut masks[..count] };
                if let Some((_, seen)) = seen.iter_mut().rfind(|(seen, _)| *seen == sector) {
                    *seen |= mask;
                } else {
                    masks[count] = (sector, mask);
                    count += 1;
                    highest = highest.max(sector);
                }
            }
            self.blocks
                .touch(allocation, masks[..count].iter().copied(), intent, traffic)
                .map_err(|(address, error)| error.at(request.lane_at(registers, address)))?;
        }
        Ok(())
    }

    /// The index in `known` of the allocation that holds a range.
    #[inline(always)]
    fn find(&mut self, address: u64, bytes: usize, intent: Intent) -> Result<usize> {
        let index = match self.known.iter().position(|known| known.contains(address, bytes)) {
            Some(index) => index,
            None => self.learn(address, bytes)?,
        };
        let is_legal = !intent.writes() || self.known[index].kind != Kind::Constant;
        ensure!(is_legal, IllegalAddress, "write to constant memory at {address:#x}");
        Ok(index)
    }

    #[cold]
    fn learn(&mut self, address: u64, bytes: usize) -> Result<usize> {
        self.known.push(memory::find_for(self.owner, address, bytes)?);
        Ok(self.known.len() - 1)
    }
}

impl Blocks {
    /// Records an access to some bytes of some sectors. An error comes with the address at fault.
    #[inline(always)]
    fn touch(
        &self,
        allocation: &Allocation,
        masks: impl Iterator<Item = (usize, u32)>,
        intent: Intent,
        traffic: &mut Traffic,
    ) -> Result<(), (u64, Error)> {
        let sectors = allocation.sectors();
        let must_be_written = intent.reads() && allocation.tracks_writes();
        let (mut count, mut bytes, mut distinct_count, mut distinct_bytes) = (0, 0, 0, 0);
        for (index, mask) in masks {
            let sector = &sectors[index];
            let (own, earlier) = self.history(sector);
            // Atomics conflict with plain writes only, so they are recorded as reads are.
            let (as_read, as_written) = (u64::from(mask), u64::from(mask) << 32);
            let (record, conflicts) = match intent {
                Intent::Write => (as_written, earlier & (as_read | as_written)),
                Intent::ReadCached => (as_read, (earlier | own) & as_written),
                _ => (as_read, earlier & as_written),
            };
            if conflicts != 0 {
                self.report_conflict(allocation, index, conflicts, earlier, intent)?;
            }
            let unwritten = sector.unwritten(mask);
            if must_be_written && unwritten != 0 {
                let error = allocation.never_written(index, unwritten);
                return Err((allocation.address_of(index, unwritten), error));
            }
            if intent.writes() {
                sector.initialize(mask);
            }
            sector.block.store(self.running, Relaxed);
            sector.by_block.store(own | record, Relaxed);
            sector.by_earlier_blocks.store(earlier, Relaxed);
            count += 1;
            bytes += u64::from(mask.count_ones());
            let read_before = (own | earlier) as u32;
            distinct_count += u64::from(read_before == 0);
            distinct_bytes += u64::from((mask & !read_before).count_ones());
        }
        if intent.reads() {
            traffic.sectors_read += count;
            traffic.bytes_read += bytes;
            traffic.distinct_bytes_read += distinct_bytes;
            let is_cached = allocation.bytes <= CACHE_BYTES;
            traffic.sectors_fetched += if is_cached { distinct_count } else { count };
            traffic.bytes_fetched += if is_cached { distinct_bytes } else { bytes };
        }
        if intent.writes() {
            traffic.sectors_written += count;
            traffic.bytes_written += bytes;
        }
        Ok(())
    }

    /// What the running block and the earlier blocks of this launch have done to a sector.
    #[inline(always)]
    fn history(&self, sector: &Sector) -> (u64, u64) {
        let block = sector.block.load(Relaxed);
        let (last, earlier) =
            (sector.by_block.load(Relaxed), sector.by_earlier_blocks.load(Relaxed));
        if block == self.running {
            (last, earlier)
        } else if self.serials.contains(&block) {
            (0, last | earlier)
        } else {
            (0, 0)
        }
    }

    /// Fails unless a fence and a poll have put the conflicting accesses in order.
    #[cold]
    fn report_conflict(
        &self,
        allocation: &Allocation,
        sector: usize,
        conflicts: u64,
        earlier: u64,
        intent: Intent,
    ) -> Result<(), (u64, Error)> {
        let is_ordered = self.earlier_has_fenced && self.running_has_polled;
        if is_ordered && intent != Intent::ReadCached {
            return Ok(());
        }
        let written = (conflicts >> 32) as u32;
        let mask = if written != 0 { written } else { conflicts as u32 };
        let place = allocation.describe(sector, mask);
        let error = if conflicts & earlier == 0 || is_ordered {
            error!(
                LaunchFailed,
                "{place} is read through the read-only cache, but this launch wrote it"
            )
        } else if written == 0 {
            error!(
                LaunchFailed,
                "race: this block writes {place}, which another block reads or updates"
            )
        } else if intent.writes() {
            error!(LaunchFailed, "race: two blocks write {place}")
        } else {
            error!(LaunchFailed, "race: this block reads {place}, which another block writes")
        };
        Err((allocation.address_of(sector, mask), error))
    }
}
