//! The training examples that are worth an exact score, for each query.

use std::ops::Range;

use super::ranking::{Extremes, Listing};
use crate::array::Array;
use crate::error::Result;
use crate::extract::{Journal, Settings};
use crate::runtime::{Device, Store};

const ENTRY: &str = "candidates";

/// Fills the places that a query has no candidate for. It sorts last.
const EMPTY: i64 = i64::MAX;

/// Few queries share a candidate in a large training set, so a pass for many would mostly score pairs
/// that nobody asked for. With fewer than this, its fixed costs would outweigh that.
const QUERIES_IN_A_SPARSE_PASS: usize = 32;

pub(super) struct Candidates {
    /// `[queries, places]`, with each row in rising order.
    lists: Array,
    places: usize,
    /// The examples that this shard scores.
    share: Range<usize>,
}

impl Candidates {
    pub fn bytes(queries: usize, listing: Listing) -> usize {
        queries.saturating_mul(listing.places() * size_of::<i64>())
    }

    /// Those that `rank` lists, unless an earlier job saved its own. Other blocks could round a close
    /// call the other way, and the passes that were saved would then be of other examples.
    pub fn choose(
        journal: &Journal<'_>,
        queries: usize,
        listing: Listing,
        rank: impl FnOnce(&mut dyn FnMut(usize, Extremes) -> Result<()>) -> Result<()>,
    ) -> Result<Self> {
        let places = listing.places();
        let mut store = Store::new(Device::Cpu)?;
        let saved = store.state(ENTRY, vec![EMPTY; queries * places])?;
        if journal.restore(ENTRY, &mut store, &[saved])?.is_none() {
            let mut lists = vec![EMPTY; queries * places];
            rank(&mut |query, extremes| {
                let list = &mut lists[query * places..][..places];
                for (place, kept) in list.iter_mut().zip(extremes.kept()) {
                    *place = kept.index as i64;
                }
                list.sort_unstable();
                Ok(())
            })?;
            store.set(saved, lists)?;
            journal.save(ENTRY, Settings::default(), &store, &[saved])?;
        }
        Ok(Self { lists: store.get(saved)?, places, share: 0..EMPTY as usize })
    }

    pub fn within(self, share: Range<usize>) -> Self {
        Self { share, ..self }
    }

    /// The candidates of any of these queries, in rising order.
    pub fn of(&self, queries: Range<usize>) -> Vec<usize> {
        let listed = self.lists_of(queries).iter().map(|&example| example as usize);
        let mut examples: Vec<_> = listed.filter(|example| self.share.contains(example)).collect();
        examples.sort_unstable();
        examples.dedup();
        examples
    }

    pub fn has(&self, query: usize, example: usize) -> bool {
        self.lists_of(query..query + 1).binary_search(&(example as i64)).is_ok()
    }

    /// The most queries that should share a pass, if they have this many candidates between them all.
    pub fn queries_in_a_pass(&self, examples: usize) -> usize {
        let is_sparse = 2 * QUERIES_IN_A_SPARSE_PASS * self.places < examples;
        if is_sparse { QUERIES_IN_A_SPARSE_PASS } else { usize::MAX }
    }

    fn lists_of(&self, queries: Range<usize>) -> &[i64] {
        let all = self.lists.as_slice().expect("they are i64");
        &all[queries.start * self.places..queries.end * self.places]
    }
}
