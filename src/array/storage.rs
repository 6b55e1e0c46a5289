//! The bytes of an array, and their way back to the store that made them.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

const CACHE_LINE: usize = 64;
/// The allocator itself reuses smaller blocks well.
const LEAST_RECYCLED: usize = 64 << 10;

/// Bytes that are aligned for every element type, and start on a cache line if they are many.
#[derive(Default)]
pub(super) struct Storage {
    /// Aligned by hand: the allocator zeroes lazily only at its default alignment.
    words: Vec<u64>,
    range: Range<usize>,
    home: Weak<Mutex<FreeList>>,
}

impl Storage {
    pub fn zeroed(len: usize) -> Option<Self> {
        bytemuck::try_zeroed_vec(Self::words_for(len)).ok().map(|words| Self::within(words, len))
    }

    /// For what is not much larger than something that is in memory already.
    pub fn zeroed_or_abort(len: usize) -> Self {
        Self::within(vec![0; Self::words_for(len)], len)
    }

    pub fn copy_of(bytes: &[u8]) -> Self {
        let mut storage = Self::zeroed_or_abort(bytes.len());
        storage.bytes_mut().copy_from_slice(bytes);
        storage
    }

    fn words_for(len: usize) -> usize {
        len.div_ceil(8) + if len < LEAST_RECYCLED { 0 } else { CACHE_LINE / 8 }
    }

    fn within(words: Vec<u64>, len: usize) -> Self {
        let skip = words.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        let start = if len < LEAST_RECYCLED { 0 } else { skip };
        Self { words, range: start..start + len, home: Weak::new() }
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[self.range.clone()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[self.range.clone()]
    }
}

impl Clone for Storage {
    fn clone(&self) -> Self {
        Self::copy_of(self.bytes())
    }
}

impl PartialEq for Storage {
    fn eq(&self, other: &Self) -> bool {
        self.bytes() == other.bytes()
    }
}

impl Eq for Storage {}

impl Hash for Storage {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bytes().hash(state);
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let Some(home) = std::mem::take(&mut self.home).upgrade() else { return };
        let mut list = lock(&home);
        if let Some(place) = list.wanted.iter().position(|&len| len == self.range.len()) {
            list.wanted.swap_remove(place);
            list.spares.push(std::mem::take(self));
        }
    }
}

/// Keeps the memory of dropped results for the next run, as fresh pages cost more than most results.
///
/// It holds at most one run's worth: what the latest run asked for.
#[derive(Default)]
pub(crate) struct Recycler(Arc<Mutex<FreeList>>);

#[derive(Default)]
struct FreeList {
    spares: Vec<Storage>,
    /// The sizes that there is still a place for.
    wanted: Vec<usize>,
}

fn lock(list: &Mutex<FreeList>) -> MutexGuard<'_, FreeList> {
    list.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Recycler {
    /// A spare for each size, where there is one. All other spares are freed.
    pub(super) fn take(&self, lens: impl Iterator<Item = usize> + Clone) -> Vec<Option<Storage>> {
        let wanted = lens.clone().filter(|&len| len >= LEAST_RECYCLED).collect();
        let empty = FreeList { spares: Vec::new(), wanted };
        let FreeList { mut spares, .. } = std::mem::replace(&mut *lock(&self.0), empty);
        let spare = |len| {
            let place = spares.iter().position(|spare| spare.range.len() == len)?;
            Some(spares.swap_remove(place))
        };
        lens.map(spare).collect()
    }

    /// Has the storage come back here when it is dropped.
    pub(super) fn adopt(&self, storage: &mut Storage) {
        if storage.range.len() >= LEAST_RECYCLED {
            storage.home = Arc::downgrade(&self.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{LEAST_RECYCLED, Recycler, lock};
    use crate::array::{Array, DType, TensorType};

    fn results(recycler: &Recycler, lens: &[usize]) -> Vec<Array> {
        let types: Vec<_> = lens.iter().map(|&len| TensorType::new(DType::U8, [len])).collect();
        Array::recycled(&types, recycler, |bytes| bytes[0] = 7).unwrap()
    }

    #[test]
    fn only_dropped_results_are_reused() {
        let recycler = Recycler::default();
        let lens = [LEAST_RECYCLED; 2];
        let mut first = results(&recycler, &lens);
        first[0].bytes_mut()[0] = 1;
        first[1].bytes_mut()[0] = 2;
        first.pop();
        let second = results(&recycler, &lens);
        assert_eq!([&first[0], &second[0], &second[1]].map(|it| it.bytes()[0]), [1, 2, 7]);
    }

    #[test]
    fn no_more_is_kept_than_the_latest_run_gave() {
        let recycler = Recycler::default();
        let large = LEAST_RECYCLED;
        let spares = || lock(&recycler.0).spares.len();
        drop([(); 5].map(|()| results(&recycler, &[large, 2 * large, 8])));
        assert_eq!(spares(), 2);
        drop(results(&recycler, &[8]));
        assert_eq!(spares(), 0);
        let survivors = results(&recycler, &[large]);
        drop(recycler);
        assert_eq!(survivors[0].bytes()[0], 7);
    }
}
