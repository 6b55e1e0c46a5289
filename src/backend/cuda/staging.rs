//! Asynchronous copies through a bounded buffer of pinned memory.

use super::api::{Pinned, Stream};
use crate::error::Result;

const MIN_BYTES: usize = 64 << 10;
/// A run that moves more than this synchronises each time that the buffer fills.
pub(super) const MAX_BYTES: usize = 64 << 20;
/// Large copies go in pieces, so that the host fills one while the GPU takes the one before.
const PIECE_BYTES: usize = 512 << 10;
/// Each piece starts on a cache line.
const PIECE_ALIGNMENT: usize = 64;

/// Hands out the buffer from front to back, and starts again when the stream is idle.
pub(super) struct Staging {
    pinned: Pinned,
    /// The bytes before this may be in use by queued copies.
    used: usize,
}

impl Staging {
    pub fn new(stream: &Stream) -> Result<Self> {
        Ok(Self { pinned: Pinned::new(stream.device, MIN_BYTES)?, used: 0 })
    }

    /// Grows, within the bound, to carry copies of these sizes with no synchronisation between.
    pub fn reserve(&mut self, stream: &Stream, sizes: impl Iterator<Item = usize>) -> Result<()> {
        let total: usize = sizes.map(|size| size.next_multiple_of(PIECE_ALIGNMENT)).sum();
        let bytes = total.min(MAX_BYTES).next_power_of_two();
        if bytes > self.pinned.len() {
            self.drain(stream, &mut Vec::new())?;
            self.pinned = Pinned::new(stream.device, bytes)?;
        }
        Ok(())
    }

    /// Queues a copy to the device. `bytes` is free again on return.
    pub fn upload(&mut self, stream: &Stream, mut address: u64, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(self.piece_bytes()) {
            let offset = self.claim(stream, piece.len(), &mut Vec::new())?;
            let staged = self.pinned.slice(offset, piece.len());
            staged.copy_from_slice(piece);
            // SAFETY: these bytes are not handed out again, or freed, before a synchronisation.
            unsafe { stream.upload(address, staged) }?;
            address += piece.len() as u64;
        }
        Ok(())
    }

    /// Waits for all queued work, and fills each slice from its device address.
    pub fn fetch(&mut self, stream: &Stream, copies: Vec<(u64, &mut [u8])>) -> Result<()> {
        let mut pending = Vec::new();
        for (mut address, bytes) in copies {
            for piece in bytes.chunks_mut(self.piece_bytes()) {
                let offset = self.claim(stream, piece.len(), &mut pending)?;
                // SAFETY: these bytes are not read, or freed, before a synchronisation.
                unsafe { stream.download(address, self.pinned.slice(offset, piece.len())) }?;
                address += piece.len() as u64;
                pending.push((offset, piece));
            }
        }
        self.drain(stream, &mut pending)
    }

    fn piece_bytes(&self) -> usize {
        PIECE_BYTES.min(self.pinned.len())
    }

    fn claim(&mut self, stream: &Stream, len: usize, pending: &mut Pending) -> Result<usize> {
        if self.used + len > self.pinned.len() {
            self.drain(stream, pending)?;
        }
        let offset = self.used;
        self.used += len.next_multiple_of(PIECE_ALIGNMENT);
        Ok(offset)
    }

    fn drain(&mut self, stream: &Stream, pending: &mut Pending) -> Result<()> {
        stream.synchronize()?;
        for (offset, piece) in pending.drain(..) {
            piece.copy_from_slice(self.pinned.slice(offset, piece.len()));
        }
        self.used = 0;
        Ok(())
    }
}

/// Queued downloads: where each lands in the buffer, and where it is to go from there.
type Pending<'a> = Vec<(usize, &'a mut [u8])>;
