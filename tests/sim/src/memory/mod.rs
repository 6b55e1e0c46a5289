//! The unified address space of all devices and of pinned host memory.
//!
//! Device addresses are invented, never reused and far apart, so a stray access cannot land in a
//! neighbour, and one through a stale pointer is always recognised.

mod allocation;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use allocation::{Allocation, Kind, Owner, SECTOR_BYTES, Sector, sector_masks};

use crate::device;
use crate::error::{Error, Result, ensure, error};
use crate::sync::Lock;

/// Far above any host address.
const FIRST_ADDRESS: u64 = 1 << 60;
/// The least distance between allocations: more than a 32-bit index into 8-byte elements spans.
const SPACING: u64 = 1 << 36;
/// All that the driver promises, so all that an allocation gets.
pub const ALIGNMENT: u64 = 256;

struct AddressSpace {
    live: BTreeMap<u64, Arc<Allocation>>,
    /// The sizes of freed device allocations, by address.
    freed: BTreeMap<u64, usize>,
    used_by_device: BTreeMap<usize, usize>,
    next: u64,
}

static SPACE: Lock<AddressSpace> = Lock::new(AddressSpace {
    live: BTreeMap::new(),
    freed: BTreeMap::new(),
    used_by_device: BTreeMap::new(),
    next: FIRST_ADDRESS,
});

pub fn allocate(owner: Owner, kind: Kind, bytes: usize) -> Result<Arc<Allocation>> {
    let capacity = device::settings()?.memory_bytes;
    let space = &mut *SPACE.lock();
    let allocation = Arc::new(if kind == Kind::Pinned {
        Allocation::new(owner, kind, None, bytes)?
    } else {
        let used = space.used_by_device.entry(owner.device).or_default();
        let free = capacity - *used;
        ensure!(bytes <= free, OutOfMemory, "{bytes} bytes are wanted and {free} are free");
        let allocation = Allocation::new(owner, kind, Some(space.next + ALIGNMENT), bytes)?;
        *used += bytes;
        space.next += (bytes as u64).next_multiple_of(SPACING) + SPACING;
        allocation
    });
    space.live.insert(allocation.address, allocation.clone());
    Ok(allocation)
}

/// The allocation of this kind that starts at `address`: what a call that frees must be given.
pub fn starting_at(address: u64, kind: Kind) -> Result<Arc<Allocation>> {
    let space = SPACE.lock();
    ensure!(!space.freed.contains_key(&address), InvalidValue, "{address:#x} is freed twice");
    let allocation = space.live.get(&address).filter(|allocation| allocation.kind == kind);
    allocation.cloned().ok_or_else(|| {
        error!(InvalidValue, "{address:#x} is not the start of an allocation of {kind:?} memory")
    })
}

/// Frees an allocation, and says whether it was still live.
pub fn free(address: u64) -> bool {
    let mut space = SPACE.lock();
    let Some(allocation) = space.live.remove(&address) else { return false };
    if allocation.kind != Kind::Pinned {
        space.freed.insert(address, allocation.bytes);
        *space.used_by_device.entry(allocation.owner.device).or_default() -= allocation.bytes;
    }
    true
}

pub fn free_all(owner: Owner) {
    let owned =
        |allocation: &Arc<Allocation>| (allocation.owner == owner).then_some(allocation.address);
    let addresses: Vec<_> = SPACE.lock().live.values().filter_map(owned).collect();
    for address in addresses {
        free(address);
    }
}

pub fn used_bytes(device: usize) -> usize {
    SPACE.lock().used_by_device.get(&device).copied().unwrap_or(0)
}

pub fn is_device_address(address: u64) -> bool {
    address >= FIRST_ADDRESS
}

/// The live allocation that holds the byte at `address`, if any.
pub fn containing(address: u64) -> Option<Arc<Allocation>> {
    let space = SPACE.lock();
    let (_, allocation) = space.live.range(..=address).next_back()?;
    allocation.contains(address, 1).then(|| allocation.clone())
}

/// The live allocation that holds all of a range.
pub fn find(address: u64, bytes: usize) -> Result<Arc<Allocation>> {
    let allocation = containing(address).filter(|allocation| allocation.contains(address, bytes));
    allocation.ok_or_else(|| explain_miss(address, bytes))
}

#[cold]
fn explain_miss(address: u64, bytes: usize) -> Error {
    let space = SPACE.lock();
    let reach = if is_device_address(address) { SPACING / 2 } else { 0 };
    let near = ..=address.saturating_add(reach);
    let live = space.live.range(near).next_back().map(|(&start, live)| (start, live.bytes, false));
    let freed = space.freed.range(near).next_back().map(|(&start, &size)| (start, size, true));
    let nearest =
        live.max(freed).filter(|&(start, size, _)| address <= start + size as u64 + reach);
    let reason = match nearest {
        Some((start, size, is_freed)) => {
            let problem = if is_freed { "use after free" } else { "out of bounds" };
            let offset = address.wrapping_sub(start) as i64;
            format!("{problem}: offset {offset} in the allocation of {size} bytes at {start:#x}")
        }
        None => "out of bounds: no allocation is near".into(),
    };
    error!(IllegalAddress, "{bytes} bytes at {address:#x}: {reason}")
}

/// As [`find`], for code that runs in a context and so cannot reach the memory of others.
pub fn find_for(owner: Owner, address: u64, bytes: usize) -> Result<Arc<Allocation>> {
    let allocation = find(address, bytes)?;
    let is_reachable = allocation.owner == owner || allocation.kind == Kind::Pinned;
    let device = allocation.owner.device;
    ensure!(
        is_reachable,
        IllegalAddress,
        "{address:#x} belongs to another context, on device {device}"
    );
    Ok(allocation)
}
