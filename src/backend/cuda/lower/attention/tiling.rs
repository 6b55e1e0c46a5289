//! Chooses the largest tiles whose sums fit the registers, and whose operands fit shared memory.

use crate::array::DType;
use crate::backend::cuda::limits::{Limits, WARP};
use crate::error::{Bytes, Result, error};
use crate::plan::Attention;

/// The rows of a tensor core's product.
const SLAB_ROWS: usize = 16;

/// What a kernel keeps in registers besides sums and scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Overhead {
    Least,
    /// A mask for each key, or columns of padding.
    Some,
    /// A mask for each score, dropout's hashes, or rows that are not aligned.
    Much,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pass {
    Forward,
    QueryGradient,
    KeyGradient { for_keys: bool, for_values: bool },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    /// Of each warp.
    pub slabs: usize,
    pub warps: usize,
    /// The positions of one streamed tile, and how many such tiles are held.
    pub streamed: usize,
    pub stages: usize,
}

impl Tiling {
    pub fn kept(self) -> usize {
        self.warps * self.slabs * SLAB_ROWS
    }

    pub fn threads(self) -> usize {
        self.warps * WARP
    }
}

/// What the choice depends on. The batch is not part of it, so a new batch size compiles nothing.
pub(super) struct Sizes {
    dtype: DType,
    /// Both padded.
    pub width: usize,
    pub value_width: usize,
    queries: usize,
    keys: usize,
    pub on_tensor_cores: bool,
    overhead: Overhead,
    shared_bytes: usize,
}

impl Sizes {
    pub fn new(step: &Attention, dtype: DType, limits: Limits, overhead: Overhead) -> Self {
        let on_tensor_cores = limits.tensor_cores && dtype.size() == 2;
        Self {
            dtype,
            width: step.width.next_multiple_of(SLAB_ROWS),
            value_width: step.value_width.next_multiple_of(SLAB_ROWS),
            queries: step.queries,
            keys: step.keys,
            on_tensor_cores,
            overhead,
            shared_bytes: limits.shared_bytes,
        }
    }

    /// One pass for both gradients if their sums fit the registers together.
    pub fn key_passes(&self) -> Vec<Pass> {
        let pass = |for_keys, for_values| Pass::KeyGradient { for_keys, for_values };
        if self.fits_registers(pass(true, true), 1, SLAB_ROWS) {
            return vec![pass(true, true)];
        }
        vec![pass(true, false), pass(false, true)]
    }

    /// The positions on the side that blocks keep.
    pub fn kept_positions(&self, pass: Pass) -> usize {
        match pass {
            Pass::Forward | Pass::QueryGradient => self.queries,
            Pass::KeyGradient { .. } => self.keys,
        }
    }

    pub fn tiling(&self, pass: Pass) -> Result<Tiling> {
        // Two slabs halve the reads of the streamed tile, but a short side would leave warps idle.
        let most_slabs = if self.kept_positions(pass) > 4 * SLAB_ROWS { 2 } else { 1 };
        let lengths = self.lengths();
        let mut choices = Vec::new();
        for (warps, stages) in [(4, 2), (4, 1), (2, 1), (1, 1)] {
            // The shortest streamed tile comes last, as it has the most barriers.
            for lengths in [&lengths[..2], &lengths[2..]] {
                for slabs in (1..=most_slabs).rev() {
                    choices.extend(lengths.iter().map(|&streamed| Tiling {
                        slabs,
                        warps,
                        streamed,
                        stages,
                    }));
                }
            }
        }
        let fits = |tiling: &Tiling| {
            self.fits_registers(pass, tiling.slabs, tiling.streamed)
                && self.shared_bytes_for(pass, *tiling) <= self.shared_bytes
        };
        choices.into_iter().find(fits).ok_or_else(|| {
            let (dtype, width) = (self.dtype, self.width.max(self.value_width));
            let shared = Bytes(self.shared_bytes);
            error!(
                Device,
                "attention in {dtype} of width {width} needs over {shared} of shared memory"
            )
            .help("use narrower heads, a 16-bit type, or the CPU")
        })
    }

    /// The lengths that a streamed tile can have.
    fn lengths(&self) -> [usize; 3] {
        if self.on_tensor_cores { [64, 32, 16] } else { [32, 16, 8] }
    }

    /// Of a thread's 255 registers, those that sums and scores can take before the assembler spills.
    fn registers(&self, pass: Pass) -> usize {
        if !self.on_tensor_cores {
            return if self.overhead == Overhead::Least { 128 } else { 96 };
        }
        let is_key_gradient = matches!(pass, Pass::KeyGradient { .. });
        match self.overhead {
            Overhead::Least if is_key_gradient && self.width.max(self.value_width) <= 128 => 192,
            Overhead::Least => 168,
            Overhead::Some => 160,
            Overhead::Much => 112,
        }
    }

    /// The most scores that a warp may have for each row of a slab. The assembler loads all their
    /// masks and summaries before it uses the first.
    fn most_scores(&self, pass: Pass) -> usize {
        match (self.overhead, pass) {
            (Overhead::Much, _) => 32,
            (_, Pass::KeyGradient { .. }) => 64,
            (_, Pass::Forward | Pass::QueryGradient) => 128,
        }
    }

    /// The least tile always counts as fitting one gradient's sums, which cannot be made smaller.
    fn fits_registers(&self, pass: Pass, slabs: usize, streamed: usize) -> bool {
        let columns = match pass {
            Pass::Forward => self.value_width + streamed,
            Pass::QueryGradient => self.width + 2 * streamed,
            Pass::KeyGradient { for_keys, for_values } => {
                let for_keys = if for_keys { self.width + streamed } else { 0 };
                let for_values = if for_values { self.value_width } else { 0 };
                for_keys + for_values + streamed
            }
        };
        // A slab gives each thread half as many numbers as it has columns.
        let needed = slabs * columns / 2 * self.dtype.widened().size() / 4;
        let is_for_both = pass == Pass::KeyGradient { for_keys: true, for_values: true };
        let is_least = slabs == 1 && streamed == self.lengths()[2] && !is_for_both;
        is_least || needed <= self.registers(pass) && slabs * streamed <= self.most_scores(pass)
    }

    /// The size of the kernel's `Shared`.
    pub fn shared_bytes_for(&self, pass: Pass, tiling: Tiling) -> usize {
        let row = |width: usize| width * self.dtype.size() + 16;
        let both = row(self.width) + row(self.value_width);
        let (kept, streamed) = match pass {
            Pass::Forward => (row(self.width), both),
            Pass::QueryGradient => (both, both),
            Pass::KeyGradient { .. } => (both, both + 4 * self.dtype.widened().size()),
        };
        tiling.kept() * kept + tiling.stages * tiling.streamed * streamed
    }
}
