//! Seeded random numbers on the host, from the same hash as on devices.

use std::f64::consts::TAU;

use super::Binary;

/// A sequence of random numbers that can be read at any position. Not for secrets.
///
/// Stored results depend on these exact values, so they must never change.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream(i64);

impl Stream {
    pub fn new(seed: u64) -> Self {
        Self(seed as i64).numbered(0)
    }

    /// An independent stream for each name.
    pub fn named(self, name: &str) -> Self {
        name.bytes()
            .fold(self.numbered(name.len() as u64), |stream, byte| stream.numbered(byte.into()))
    }

    /// An independent stream for each number.
    pub fn numbered(self, number: u64) -> Self {
        Self(self.bits(number) as i64)
    }

    /// What [`Binary::Hash`] takes to give this stream on a device.
    pub fn key(self) -> i64 {
        self.0
    }

    pub fn bits(self, position: u64) -> u64 {
        Binary::Hash.apply_to_integers(self.0, position as i64) as u64
    }

    /// In `[0, 1)`.
    pub fn uniform(self, position: u64) -> f64 {
        (self.bits(position) >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn normal(self, position: u64) -> f64 {
        let radius = (-2.0 * (1.0 - self.uniform(2 * position)).ln()).sqrt();
        radius * (TAU * self.uniform(2 * position + 1)).cos()
    }

    /// `0..len` in a random order.
    pub fn permutation(self, len: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..len).collect();
        order.sort_by_cached_key(|&index| self.bits(index as u64));
        order
    }
}
