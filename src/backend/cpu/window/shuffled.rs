//! Max pooling and its transpose in `f32` with AVX-512, whose shuffles can reach along a plane.
//!
//! A vector is a *run* of consecutive results. Each has a few terms: the taps of a window or, in the
//! transpose, the windows that hold an input. One term of a whole run is a *pick*: a load of the
//! sources, and a shuffle that a table gives. So planes are read and written where they lie.

use std::arch::x86_64::*;
use std::collections::HashMap;
use std::ops::Range;

use super::volumes;
use crate::array::DType;
use crate::backend::cpu::ahead::Ahead;
use crate::backend::cpu::pool::{Job, Work};
use crate::backend::cpu::schedule::Lowering;
use crate::backend::cpu::simd::InstructionSet;
use crate::plan::{MaxPool, Unpool};
use crate::primitive::Window;

const LANES: usize = 16;
/// This many planes share each reading of the table.
const PLANES: usize = 4;
/// With fewer lanes in use than this, on average, vectors do better to run across planes.
const LEAST_LANES: usize = 4;
/// The most terms in a plane, which keeps the table quick to build.
const MOST_TERMS: usize = 1 << 20;

/// For one axis: the source of each term of each result, where it has one.
type Links = Vec<Vec<Option<usize>>>;

/// The picks for one plane.
struct Table {
    runs: Vec<Run>,
    picks: Vec<Pick>,
    /// For each lane, how far its source lies after the pick's first.
    shuffles: Vec<[i32; LANES]>,
}

struct Run {
    first: usize,
    lanes: u16,
    picks: Range<usize>,
}

struct Pick {
    first: i32,
    /// The elements to load from `first` on, in two vectors. All are inside the plane.
    loaded: [u16; 2],
    /// The results that have this term.
    lanes: u16,
    shuffle: u32,
}

fn applies(dtype: DType, windows: &[Window]) -> bool {
    let [input, output, taps] = volumes(windows);
    dtype == DType::F32
        && InstructionSet::best() == InstructionSet::Avx512
        && input.max(output).saturating_mul(taps) <= MOST_TERMS
}

/// The taps of each window, last first.
fn taps(window: &Window) -> Links {
    let source = |output: usize, tap: usize| {
        let padded = output * window.stride + tap * window.dilation;
        padded.checked_sub(window.padding).filter(|&input| input < window.input)
    };
    let window_at = |output| (0..window.taps).rev().map(|tap| source(output, tap)).collect();
    (0..window.output).map(window_at).collect()
}

/// The windows that hold each input, in order.
fn holders(window: &Window) -> Links {
    let mut holders = vec![Vec::new(); window.input];
    for (output, inputs) in taps(window).into_iter().enumerate() {
        inputs.into_iter().flatten().for_each(|input| holders[input].push(Some(output)));
    }
    let most = holders.iter().map(Vec::len).max().unwrap_or(0);
    holders.iter_mut().for_each(|outputs| outputs.resize(most, None));
    holders
}

/// How many terms each result of a plane has, if any, and all their sources. Each axis is given as
/// its links and the extent of its sources.
fn sources(axes: &[(Links, usize)]) -> Option<(usize, Vec<Option<usize>>)> {
    axes.iter().try_fold((1, vec![Some(0)]), |(terms, outer), (links, extent)| {
        let own = links.first().filter(|sources| !sources.is_empty())?.len();
        let results = outer.chunks(terms).flat_map(|outer| links.iter().map(move |it| (outer, it)));
        let sources = results.flat_map(|(outer, inner)| {
            outer.iter().flat_map(move |&a| inner.iter().map(move |&b| Some(a? * extent + b?)))
        });
        Some((terms * own, sources.collect()))
    })
}

impl Table {
    /// The sources of a pick lie within `reach` elements. Absent if the table would not pay.
    fn new(axes: &[(Links, usize)], reach: usize) -> Option<Self> {
        let (terms, sources) = sources(axes)?;
        let results: Vec<_> = sources.chunks(terms).collect();
        let mut table = Self { runs: Vec::new(), picks: Vec::new(), shuffles: Vec::new() };
        let (mut known, mut first) = (HashMap::new(), 0);
        while first < results.len() {
            let run = &results[first..][..run_len(&results[first..], reach)];
            let start = table.picks.len();
            for term in 0..terms {
                table.push(run.iter().map(|sources| sources[term]), &mut known);
            }
            let lanes = low_bits(run.len()) as u16;
            table.runs.push(Run { first, lanes, picks: start..table.picks.len() });
            first += run.len();
        }
        (sources.iter().flatten().count() >= LEAST_LANES * table.picks.len()).then_some(table)
    }

    /// Adds the pick with this source for each lane, unless no lane has one.
    fn push(
        &mut self,
        sources: impl Iterator<Item = Option<usize>> + Clone,
        known: &mut HashMap<[i32; LANES], u32>,
    ) {
        let Some(first) = sources.clone().flatten().min() else { return };
        let (mut shuffle, mut lanes, mut loaded) = ([0; LANES], 0, 0);
        for (lane, source) in sources.enumerate().filter_map(|(lane, it)| Some((lane, it?))) {
            shuffle[lane] = (source - first) as i32;
            lanes |= 1 << lane;
            loaded |= low_bits(source - first + 1);
        }
        let shuffle = *known.entry(shuffle).or_insert_with(|| {
            self.shuffles.push(shuffle);
            self.shuffles.len() as u32 - 1
        });
        let loaded = [loaded as u16, (loaded >> LANES) as u16];
        self.picks.push(Pick { first: first as i32, loaded, lanes, shuffle });
    }

    fn work(&self, planes: usize) -> Work {
        let cycles = 4 * PLANES * (self.picks.len() + self.runs.len());
        Work { items: planes.div_ceil(PLANES), cycles, scratch_bytes: 0 }
    }

    /// The next item's planes, a part with each run: the processor cannot follow so many short ones.
    fn ahead<T>(&self, planes: [*mut T; PLANES], len: usize) -> Ahead {
        Ahead::in_parts(planes[0].wrapping_add(PLANES * len), PLANES * len, self.runs.len())
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn shuffle(&self, pick: &Pick) -> __m512i {
        // SAFETY: the array is as long as a vector.
        unsafe { _mm512_loadu_epi32(self.shuffles[pick.shuffle as usize].as_ptr()) }
    }

    /// Windows are searched backwards, so that the first wins ties.
    ///
    /// # Safety
    ///
    /// Each pointer must be to a whole plane, and nothing else may be using those that are written.
    #[target_feature(enable = "avx512f")]
    unsafe fn pool(
        &self,
        inputs: [*mut f32; PLANES],
        values: [*mut f32; PLANES],
        indices: Option<[*mut i32; PLANES]>,
        ahead: &[Ahead; 3],
    ) {
        for run in &self.runs {
            ahead.iter().for_each(Ahead::fetch);
            let mut maxima = [_mm512_set1_ps(f32::NEG_INFINITY); PLANES];
            let mut winners = [_mm512_set1_epi32(-1); PLANES];
            for pick in &self.picks[run.picks.clone()] {
                let shuffle = self.shuffle(pick);
                let sources = _mm512_add_epi32(shuffle, _mm512_set1_epi32(pick.first));
                for plane in 0..PLANES {
                    let from = inputs[plane].wrapping_add(pick.first as usize);
                    // SAFETY: the masks keep both loads inside the plane.
                    let (low, high) = unsafe {
                        (
                            _mm512_maskz_loadu_ps(pick.loaded[0], from),
                            _mm512_maskz_loadu_ps(pick.loaded[1], from.wrapping_add(LANES)),
                        )
                    };
                    let tap = _mm512_permutex2var_ps(low, shuffle, high);
                    let wins =
                        _mm512_mask_cmp_ps_mask::<_CMP_GE_OQ>(pick.lanes, tap, maxima[plane])
                            | _mm512_mask_cmp_ps_mask::<_CMP_UNORD_Q>(pick.lanes, tap, tap);
                    maxima[plane] = _mm512_mask_mov_ps(maxima[plane], wins, tap);
                    winners[plane] = _mm512_mask_mov_epi32(winners[plane], wins, sources);
                }
            }
            for plane in 0..PLANES {
                // SAFETY: the mask keeps each store inside the run.
                unsafe {
                    _mm512_mask_storeu_ps(values[plane].add(run.first), run.lanes, maxima[plane]);
                    if let Some(indices) = indices {
                        let to = indices[plane].add(run.first);
                        _mm512_mask_storeu_epi32(to, run.lanes, winners[plane]);
                    }
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`pool`](Self::pool).
    #[target_feature(enable = "avx512f")]
    unsafe fn unpool(
        &self,
        values: [*mut f32; PLANES],
        indices: [*mut i32; PLANES],
        results: [*mut f32; PLANES],
        ahead: &[Ahead; 3],
    ) {
        let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
        for run in &self.runs {
            ahead.iter().for_each(Ahead::fetch);
            let positions = _mm512_add_epi32(lanes, _mm512_set1_epi32(run.first as i32));
            let mut sums = [_mm512_setzero_ps(); PLANES];
            for pick in &self.picks[run.picks.clone()] {
                let (first, shuffle) = (pick.first as usize, self.shuffle(pick));
                for (plane, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the mask keeps both loads inside their planes.
                    let (terms, winners) = unsafe {
                        (
                            _mm512_maskz_loadu_ps(pick.loaded[0], values[plane].add(first)),
                            _mm512_maskz_loadu_epi32(pick.loaded[0], indices[plane].add(first)),
                        )
                    };
                    let winners = _mm512_permutexvar_epi32(shuffle, winners);
                    let won = _mm512_mask_cmpeq_epi32_mask(pick.lanes, winners, positions);
                    *sum =
                        _mm512_mask_add_ps(*sum, won, *sum, _mm512_permutexvar_ps(shuffle, terms));
                }
            }
            for (result, sum) in results.into_iter().zip(sums) {
                // SAFETY: the mask keeps the store inside the run.
                unsafe { _mm512_mask_storeu_ps(result.add(run.first), run.lanes, sum) };
            }
        }
    }
}

/// The planes of an item, among `count` that are `len` apart. A short item repeats its last.
fn planes_of<T>(item: usize, count: usize, first: *mut T, len: usize) -> [*mut T; PLANES] {
    std::array::from_fn(|plane| first.wrapping_add((item * PLANES + plane).min(count - 1) * len))
}

/// How many of these results fit in a vector, with the sources of each term within `reach`.
fn run_len(results: &[&[Option<usize>]], reach: usize) -> usize {
    let mut spans = vec![(usize::MAX, 0); results[0].len()];
    let mut fits = |sources: &[Option<usize>]| {
        sources.iter().zip(&mut spans).all(|(source, (first, last))| {
            source.is_none_or(|source| {
                (*first, *last) = (source.min(*first), source.max(*last));
                *last - *first < reach
            })
        })
    };
    results.iter().take(LANES).take_while(|sources| fits(sources)).count()
}

fn low_bits(count: usize) -> u64 {
    (1 << count) - 1
}

/// Lowers the step and returns true, if this way suits it.
pub(super) fn lower_max_pool(lowering: &mut Lowering, step: &MaxPool) -> bool {
    let MaxPool { planes, windows, input, values, indices } = *step;
    let [input_plane, output_plane, _] = volumes(&windows);
    let table = || Table::new(&windows.map(|it| (taps(&it), it.input)), 2 * LANES);
    let applies = applies(lowering.buffer(input.buffer).dtype, &windows);
    let Some(table) = applies.then(table).flatten() else { return false };
    lowering.push(table.work(planes), move |Job { items, memory, .. }| {
        for item in items {
            let inputs = planes_of(item, planes, memory.at(input, 0), input_plane);
            let values = planes_of(item, planes, memory.at(values, 0), output_plane);
            let indices = indices.map(|at| planes_of(item, planes, memory.at(at, 0), output_plane));
            let ahead = [
                table.ahead(inputs, input_plane),
                table.ahead(values, output_plane),
                indices.map(|planes| table.ahead(planes, output_plane)).unwrap_or_default(),
            ];
            // SAFETY: AVX-512 was detected, and only this job has these planes.
            unsafe { table.pool(inputs, values, indices, &ahead) };
        }
    });
    true
}

/// Lowers the step and returns true, if this way suits it.
pub(super) fn lower_unpool(lowering: &mut Lowering, step: &Unpool) -> bool {
    let Unpool { planes, windows, values, indices, result } = *step;
    let [input_plane, output_plane, _] = volumes(&windows);
    let table = || Table::new(&windows.map(|it| (holders(&it), it.output)), LANES);
    let applies = applies(lowering.buffer(values.buffer).dtype, &windows);
    let Some(table) = applies.then(table).flatten() else { return false };
    lowering.push(table.work(planes), move |Job { items, memory, .. }| {
        for item in items {
            let values = planes_of(item, planes, memory.at(values, 0), output_plane);
            let indices = planes_of(item, planes, memory.at(indices, 0), output_plane);
            let results = planes_of(item, planes, memory.at(result, 0), input_plane);
            let ahead = [
                table.ahead(values, output_plane),
                table.ahead(indices, output_plane),
                table.ahead(results, input_plane),
            ];
            // SAFETY: AVX-512 was detected, and only this job has these planes.
            unsafe { table.unpool(values, indices, results, &ahead) };
        }
    });
    true
}
