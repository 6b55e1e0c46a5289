//! How well a replay's scores predicted what training again did.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The most that a smooth run misses by, and the most for which its scores are still a guide.
const SMOOTH_MISS: f64 = 0.25;
const USABLE_MISS: f64 = 0.5;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Roughness {
    /// How many examples the run was repeated without.
    pub(super) dropped: usize,
    /// The queries' median error, as a share of the predicted change in their loss.
    pub(super) miss: f64,
}

impl Roughness {
    pub fn is_smooth(self) -> bool {
        self.miss <= SMOOTH_MISS
    }

    pub fn is_usable(self) -> bool {
        self.miss <= USABLE_MISS
    }
}

impl fmt::Display for Roughness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.is_smooth() {
            "the run looks smooth"
        } else if self.is_usable() {
            "these scores are only a guide"
        } else {
            "the run is too rough for these scores to mean much"
        };
        write!(
            f,
            "{verdict}: trained again without {} of its examples, the queries' losses missed the \
             predicted change by {:.0}%",
            self.dropped,
            100.0 * self.miss
        )
    }
}
