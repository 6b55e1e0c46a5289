//! One allocation: its bytes, and a shadow that records what has happened to each of them.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::ALIGNMENT;
use crate::error::{Error, Result, error};

/// The unit in which a GPU fetches global memory.
pub const SECTOR_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Device,
    /// A module's `.global` variable.
    Variable,
    /// A module's `.const` variable.
    Constant,
    Pinned,
}

/// Identifies a context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner {
    pub device: usize,
    pub context: u64,
}

/// The shadow of one sector, in masks of one bit per byte.
///
/// The fields are atomic only because launches on two host threads may share an input.
pub struct Sector {
    initialized: AtomicU32,
    /// The serial number of the last block that touched the sector.
    pub block: AtomicU64,
    /// The bytes which that block read (low half) and wrote (high half).
    pub by_block: AtomicU64,
    /// The same for all earlier blocks of its launch.
    pub by_earlier_blocks: AtomicU64,
}

impl Sector {
    /// Those of the bytes in `mask` that have never been written.
    #[inline(always)]
    pub fn unwritten(&self, mask: u32) -> u32 {
        mask & !self.initialized.load(Relaxed)
    }

    #[inline(always)]
    pub fn initialize(&self, mask: u32) {
        if mask == u32::MAX {
            self.initialized.store(mask, Relaxed);
        } else if self.unwritten(mask) != 0 {
            self.initialized.fetch_or(mask, Relaxed);
        }
    }
}

/// The index and the byte mask of each sector that a range of offsets touches.
#[inline(always)]
pub fn sector_masks(offset: usize, bytes: usize) -> impl Iterator<Item = (usize, u32)> {
    let end = offset + bytes;
    let first = offset / SECTOR_BYTES;
    let limit = if bytes == 0 { first } else { end.div_ceil(SECTOR_BYTES) };
    (first..limit).map(move |index| {
        let start = index * SECTOR_BYTES;
        let (before, after) =
            (offset.saturating_sub(start), (start + SECTOR_BYTES).saturating_sub(end));
        (index, u32::MAX << before & u32::MAX >> after)
    })
}

/// Zeroed host memory. Its pages cost nothing until touched, so huge, sparsely used tensors fit.
struct Pages {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: `Pages` owns its memory and only hands out raw pointers to it.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    fn new(bytes: usize) -> Result<Self> {
        let refused = || error!(OutOfMemory, "the host cannot provide {bytes} bytes");
        // With any larger alignment the allocator would clear the pages itself.
        let layout = Layout::from_size_align(bytes.max(1), 16).map_err(|_| refused())?;
        // SAFETY: the layout's size is not zero.
        let start =
            NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) }).ok_or_else(refused)?;
        Ok(Self { start, layout })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this block with this layout.
        unsafe { std::alloc::dealloc(self.start.as_ptr(), self.layout) }
    }
}

pub struct Allocation {
    pub owner: Owner,
    pub kind: Kind,
    pub address: u64,
    pub bytes: usize,
    data: Pages,
    padding: usize,
    shadow: Pages,
}

impl Allocation {
    /// Without an `address`, the allocation is at its host address.
    pub fn new(owner: Owner, kind: Kind, address: Option<u64>, bytes: usize) -> Result<Self> {
        let data = Pages::new(bytes.saturating_add(ALIGNMENT as usize))?;
        let shadow = Pages::new(bytes.div_ceil(SECTOR_BYTES) * size_of::<Sector>())?;
        let padding = data.start.align_offset(ALIGNMENT as usize);
        let address = address.unwrap_or((data.start.as_ptr().expose_provenance() + padding) as u64);
        Ok(Self { owner, kind, address, bytes, data, padding, shadow })
    }

    #[inline(always)]
    pub fn contains(&self, address: u64, bytes: usize) -> bool {
        let offset = address.wrapping_sub(self.address) as usize;
        offset <= self.bytes && bytes <= self.bytes - offset
    }

    #[inline(always)]
    pub fn offset(&self, address: u64) -> usize {
        (address - self.address) as usize
    }

    /// Where the host keeps the byte at `address`.
    #[inline(always)]
    pub fn pointer(&self, address: u64) -> *mut u8 {
        self.data.start.as_ptr().wrapping_add(self.padding + self.offset(address))
    }

    #[inline(always)]
    pub fn sectors(&self) -> &[Sector] {
        let count = self.bytes.div_ceil(SECTOR_BYTES);
        // SAFETY: `new` made room for `count` sectors, suitably aligned, and zeros are a valid one.
        unsafe { std::slice::from_raw_parts(self.shadow.start.as_ptr().cast(), count) }
    }

    /// The host's writes cannot be seen, so its memory always counts as written.
    #[inline(always)]
    pub fn tracks_writes(&self) -> bool {
        self.kind != Kind::Pinned
    }

    pub fn mark_written(&self, address: u64, bytes: usize) {
        let sectors = self.sectors();
        for (index, mask) in sector_masks(self.offset(address), bytes) {
            sectors[index].initialize(mask);
        }
    }

    pub fn require_written(&self, address: u64, bytes: usize) -> Result {
        let sectors = self.sectors();
        for (index, mask) in sector_masks(self.offset(address), bytes) {
            let unwritten = sectors[index].unwritten(mask);
            if unwritten != 0 && self.tracks_writes() {
                return Err(self.never_written(index, unwritten));
            }
        }
        Ok(())
    }

    #[cold]
    pub fn never_written(&self, sector: usize, mask: u32) -> Error {
        error!(LaunchFailed, "{} was never written", self.describe(sector, mask))
    }

    /// The address of the first byte of `mask` in a sector.
    pub fn address_of(&self, sector: usize, mask: u32) -> u64 {
        self.address + (sector * SECTOR_BYTES) as u64 + u64::from(mask.trailing_zeros())
    }

    pub fn describe(&self, sector: usize, mask: u32) -> String {
        let address = self.address_of(sector, mask);
        let (offset, bytes) = (self.offset(address), self.bytes);
        format!("{address:#x} (offset {offset} in an allocation of {bytes} bytes)")
    }

    /// Gives a range the same written and unwritten bytes as the range it was copied from.
    pub fn copy_shadow(&self, address: u64, source: &Self, source_address: u64, bytes: usize) {
        if source.require_written(source_address, bytes).is_ok() {
            return self.mark_written(address, bytes);
        }
        let bit = |offset: usize| (offset / SECTOR_BYTES, 1 << (offset % SECTOR_BYTES));
        for byte in 0..bytes {
            let (from, from_mask) = bit(source.offset(source_address) + byte);
            let (to, to_mask) = bit(self.offset(address) + byte);
            if source.sectors()[from].unwritten(from_mask) == 0 {
                self.sectors()[to].initialize(to_mask);
            } else {
                self.sectors()[to].initialized.fetch_and(!to_mask, Relaxed);
            }
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) {
        assert!(self.contains(address, data.len()));
        // SAFETY: the range is inside this allocation, which no slice borrows.
        unsafe { self.pointer(address).copy_from(data.as_ptr(), data.len()) };
        self.mark_written(address, data.len());
    }
}
