//! The status word: 64 bits that hold the least fault of a run, as `checked` in the prelude
//! writes it. The check is the high half, and the index, biased to order as unsigned, the low.

use crate::plan::Fault;

/// No fault. The word keeps this value from run to run, and is reset only after a fault.
pub(super) const CLEAR: [u8; 8] = [0xff; 8];

pub(super) fn decode(word: [u8; 8]) -> Option<Fault> {
    let bits = u64::from_le_bytes(word);
    (word != CLEAR).then_some(Fault { check: (bits >> 32) as u32, index: bits as i32 ^ i32::MIN })
}
