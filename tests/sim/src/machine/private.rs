//! Memory that threads do not share: their stacks, and the kernel's read-only parameters.

use std::ops::Range;

use super::Outcome;
use super::pattern::{Place, Pointers, Request, Shape};
use super::registers::{Lanes, Mask, Registers, WARP, first_lane, lanes_of};
use crate::error::error;

/// No aligned access is wider, so none spans two chunks.
const CHUNK: usize = 32;

/// The local memory of a warp. Lanes are interleaved, so that it can grow at its end.
#[derive(Default)]
pub struct Stacks {
    chunks: Vec<Lanes<[u8; CHUNK]>>,
}

impl Stacks {
    /// Frames start at multiples of this.
    pub const ALIGNMENT: usize = CHUNK;

    pub fn reserve(&mut self, bytes: usize) {
        if self.chunks.len() * CHUNK < bytes {
            self.chunks.resize(bytes.div_ceil(CHUNK), [[0; CHUNK]; WARP]);
        }
    }

    pub fn byte(&self, lane: usize, address: usize) -> Option<u8> {
        Some(self.chunks.get(address / CHUNK)?[lane][address % CHUNK])
    }

    /// Copies between places in two frames, as a call and a return do.
    pub fn copy(
        &mut self,
        mask: Mask,
        from: (usize, &[Range<usize>]),
        to: (usize, &[Range<usize>]),
    ) {
        for (source, target) in from.1.iter().zip(to.1) {
            for (source, target) in source.clone().zip(target.clone()) {
                let (source, target) = (from.0 + source, to.0 + target);
                for lane in lanes_of(mask) {
                    let byte = self.chunks[source / CHUNK][lane][source % CHUNK];
                    self.chunks[target / CHUNK][lane][target % CHUNK] = byte;
                }
            }
        }
    }

    /// `top` is the end of the running function's frame.
    pub fn locate<'a>(
        &mut self,
        registers: &Registers,
        request: &Request,
        top: usize,
        pointers: &'a mut Pointers,
    ) -> Outcome<Place<'a>> {
        let addresses = request.addresses(registers);
        let origin = self.chunks.as_mut_ptr().cast::<u8>();
        for lane in lanes_of(request.mask) {
            let address = within(addresses[lane], request, top, "local", lane)?;
            pointers[lane] =
                origin.wrapping_add((address / CHUNK * WARP + lane) * CHUNK + address % CHUNK);
        }
        Ok(Place::Scattered(pointers))
    }
}

/// The place must only be read.
#[inline(always)]
pub fn locate_parameter<'a>(
    parameters: &[u8],
    registers: &Registers,
    request: &Request,
    pointers: &'a mut Pointers,
) -> Outcome<Place<'a>> {
    let pointer = |address, lane| {
        let offset = within(address, request, parameters.len(), "parameter", lane)?;
        Outcome::Ok(parameters[offset..].as_ptr().cast_mut())
    };
    if request.shape == Shape::Uniform {
        return Ok(Place::Uniform(pointer(request.start, first_lane(request.mask))?));
    }
    let addresses = request.addresses(registers);
    for lane in lanes_of(request.mask) {
        pointers[lane] = pointer(addresses[lane], lane)?;
    }
    Ok(Place::Scattered(pointers))
}

#[inline(always)]
fn within(
    address: u64,
    request: &Request,
    size: usize,
    space: &str,
    lane: usize,
) -> Outcome<usize> {
    // The high half only says which window a generic address is in.
    let (address, bytes) = (address as u32 as usize, request.bytes);
    if address + bytes <= size {
        return Ok(address);
    }
    let error = error!(
        IllegalAddress,
        "out of bounds: {bytes} bytes at {space} address {address:#x}, of {size}"
    );
    Err(error.at(lane))
}
