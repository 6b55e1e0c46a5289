//! Choosing a batch size that fits in memory.

use super::layout::Contents;
use super::{Job, Output};
use crate::array::Array;
use crate::backend::cpu::{host_memory, share_of_host_memory};
use crate::error::{Bytes, Error, Result, error};
use crate::runtime::{Device, Fit, Footprint, Store};

/// The program itself, and its buffers for files.
const OVERHEAD: usize = 32 << 20;

/// The most pinned memory that copies to and from a GPU pass through.
const STAGING: usize = 64 << 20;

/// A batch of this many bytes keeps a CPU busy, however small the model.
const LEAST_USEFUL: usize = 32 << 20;

/// Past this many examples, a small model's batch outgrows a CPU's caches.
const CACHED_SIZE: usize = 256;

/// The memory that a job's batches may take.
pub(crate) struct Budget {
    /// What the model and the process hold whatever the batch.
    held: usize,
    /// The most that the device has beside that.
    room: usize,
    limit: Limit,
    /// What a GPU's host has for batches in transit. On the CPU they take from `room`.
    host_room: usize,
    given_size: Option<usize>,
    /// Past these, a larger batch is no faster.
    useful_bytes: usize,
    useful_size: usize,
    wording: Wording,
}

/// What sets a budget's room.
#[derive(Clone, Copy, PartialEq)]
enum Limit {
    MemoryFlag,
    FreeMemory,
    ShareOfFreeMemory,
}

/// How a command speaks of a batch that does not fit.
#[derive(Clone, Copy)]
pub(crate) struct Wording {
    pub batch: &'static str,
    /// What to do if even one example does not fit, other than find more memory.
    pub for_one: &'static str,
    pub for_several: &'static str,
}

const OF_EXTRACTION: Wording = Wording {
    batch: "batch",
    for_one: "choose fewer --params or outputs, or lower --max-length",
    for_several: "lower --batch-size, or leave it out to have it chosen",
};

impl Budget {
    pub fn new(job: &Job, store: &Store) -> Self {
        let budget = Self::alone(job, store);
        if job.host_share.is_none() {
            return budget;
        }
        let share = most_of(job.host_share);
        match store.device() {
            Device::Cuda(_) => budget.with_host_share(store.device(), share),
            Device::Cpu if job.memory.is_some() => budget,
            Device::Cpu => {
                // The share was measured before the model was loaded.
                let beside_model = share.saturating_sub(budget.held);
                budget.with_host_share(Device::Cpu, beside_model)
            }
        }
    }

    /// For one of so many `processes` on a machine, which have all loaded their models.
    pub fn shared(job: &Job, store: &Store, processes: usize) -> Self {
        let budget = Self::alone(job, store);
        if processes == 1 {
            return budget;
        }
        budget.with_host_share(store.device(), most_of(share_of_host_memory(processes)))
    }

    fn with_host_share(self, device: Device, share: usize) -> Self {
        match device {
            Device::Cuda(_) => Self { host_room: self.host_room.min(share), ..self },
            Device::Cpu if share < self.room => {
                Self { room: share, limit: Limit::ShareOfFreeMemory, ..self }
            }
            Device::Cpu => self,
        }
    }

    fn alone(job: &Job, store: &Store) -> Self {
        // The share of the model stands for a tokenizer, and for a library's workspace.
        let held = OVERHEAD + store.bytes() + store.bytes() / 4;
        let free = most_of(store.free_memory());
        let mut budget = Self {
            held,
            room: free,
            limit: Limit::FreeMemory,
            host_room: usize::MAX,
            given_size: job.batch_size,
            useful_bytes: 512 << 20,
            useful_size: 1024,
            wording: OF_EXTRACTION,
        };
        if store.device() != Device::Cpu {
            budget.host_room = most_of(host_memory());
            budget.useful_bytes = 16 << 30;
            budget.useful_size = 2048;
        }
        let allowed = job.memory.map_or(usize::MAX, |bytes| bytes.saturating_sub(held));
        if allowed < budget.room {
            budget.room = allowed;
            budget.limit = Limit::MemoryFlag;
        }
        budget
    }

    pub fn worded(self, wording: Wording) -> Self {
        Self { wording, ..self }
    }

    /// What is left once the job keeps `bytes` for other things.
    pub fn reserving(self, bytes: usize) -> Self {
        let held = self.held.saturating_add(bytes);
        Self { held, room: self.room.saturating_sub(bytes), ..self }
    }

    /// Keeps a CPU's batches in proportion to the variables, which each batch reads once.
    pub fn in_proportion_to(self, store: &Store) -> Self {
        match store.device() {
            Device::Cpu => {
                let useful_bytes = (store.bytes() / 2).clamp(LEAST_USEFUL, self.useful_bytes);
                Self { useful_bytes, ..self }
            }
            Device::Cuda(_) => self,
        }
    }

    /// Keeps a CPU's batches small, for a job that does no more work for having more of them.
    pub fn within_caches(self, device: Device) -> Self {
        match device {
            Device::Cpu => Self { useful_size: CACHED_SIZE, ..self },
            Device::Cuda(_) => self,
        }
    }

    /// The bytes that fit whether they are on the device or on the host.
    pub fn room(&self) -> usize {
        self.room.min(self.host_room)
    }

    /// Fails unless there is [room](Self::room) for the bytes that `what` needs.
    pub fn expect_room(&self, what: &str, needed: usize) -> Result<()> {
        if needed > self.room {
            return Err(self.too_much_for_device(what, needed));
        }
        if needed > self.host_room {
            return Err(self.too_much_for_host(what, needed));
        }
        Ok(())
    }

    /// Has the store recompute where a plan would not fit, with `beside` bytes in use for other things.
    pub fn impose(&self, store: &mut Store, beside: usize) {
        store.aim_plans_at(self.target().saturating_sub(beside));
    }

    /// A little is left for the next batch, which is read while a plan that was made to fit runs.
    fn target(&self) -> usize {
        self.room - self.room / 64
    }

    /// The size for batches out of `count` examples, given the footprint of a batch of any size.
    ///
    /// A smaller batch costs less time than recomputing does, so only the least batch may need that.
    pub fn batch_size(
        &self,
        count: usize,
        mut footprint: impl FnMut(usize, Fit) -> Result<Footprint>,
    ) -> Result<usize> {
        let least = self.given_size.unwrap_or(1).min(count);
        let batch = format!("a {} of {least}", self.wording.batch);
        let base = footprint(least, Fit::Unlimited)?;
        if on_host(base) > self.host_room {
            let error = self.too_much_for_host(&batch, on_host(base));
            return Err(error.help(self.advice(least, Limit::FreeMemory)));
        }
        if on_device(base) > self.target() {
            let needed = on_device(footprint(least, Fit::Budget)?);
            if needed > self.room {
                let error = self.too_much_for_device(&format!("with the model, {batch}"), needed);
                return Err(error.help(self.advice(least, self.limit)));
            }
            return Ok(least);
        }
        if self.given_size.is_some() || count == 1 {
            return Ok(least);
        }

        // Estimate from what a second example adds, and then go down until the plan really fits.
        let target = self.target().min(on_device(base).saturating_add(self.useful_bytes));
        let each = on_device(footprint(2, Fit::Unlimited)?).saturating_sub(on_device(base)).max(1);
        let for_device = 1 + (target - on_device(base)) / each;
        let for_host = (self.host_room / (2 * base.transfers).max(1)).max(1);
        let useful = (self.useful_bytes / each).clamp(1, self.useful_size);
        let estimate = for_device.min(for_host).min(useful);
        let mut size = if estimate >= count { count } else { rounded(estimate) };
        while size > 1 {
            let needs = footprint(size, Fit::Unlimited)?;
            if on_device(needs) <= target && on_host(needs) <= self.host_room {
                break;
            }
            size = rounded(size - 1);
        }
        Ok(size)
    }

    fn advice(&self, size: usize, limit: Limit) -> String {
        if size > 1 {
            return self.wording.for_several.to_owned();
        }
        let for_more_room = match limit {
            Limit::MemoryFlag => "raise --memory",
            Limit::FreeMemory => "free some memory",
            Limit::ShareOfFreeMemory => "start fewer ranks on each machine",
        };
        format!("{for_more_room}, {}", self.wording.for_one)
    }

    fn too_much_for_device(&self, what: &str, needed: usize) -> Error {
        let total = Bytes(needed.saturating_add(self.held));
        let room = Bytes(self.room.saturating_add(self.held));
        let limit = match self.limit {
            Limit::MemoryFlag => "--memory allows".to_owned(),
            Limit::FreeMemory => format!("the {room} that the device has free"),
            Limit::ShareOfFreeMemory => format!("this rank's {room} of its machine's free memory"),
        };
        error!(OutOfMemory, "{what} needs {total}, more than {limit}")
    }

    fn too_much_for_host(&self, what: &str, needed: usize) -> Error {
        let (needed, free) = (Bytes(needed), Bytes(self.host_room));
        error!(OutOfMemory, "{what} needs {needed} on the GPU's host, which has {free} free")
    }
}

fn most_of(free: Option<usize>) -> usize {
    free.map_or(usize::MAX, |free| free - free / 8)
}

/// While one batch runs, the next is read and the rows of the last are written.
fn on_device(footprint: Footprint) -> usize {
    footprint.peak.saturating_add(footprint.transfers)
}

/// A GPU's host holds the running batch's inputs and rows too, and stages their copies.
fn on_host(footprint: Footprint) -> usize {
    let two_batches = footprint.transfers.saturating_mul(2);
    two_batches.saturating_add(two_batches.min(STAGING))
}

/// The bytes of the least batch's rows, which are written while the next batch runs.
pub(super) fn rows_in_transit(job: &Job, contents: &Contents) -> usize {
    let rows = contents.iter().filter(|(name, _)| Output::total_named(name).is_none());
    let elements: usize = rows.map(|(_, shape)| shape[1..].iter().product::<usize>()).sum();
    let examples = job.batch_size.unwrap_or(1).min(contents[0].1[0]);
    examples.saturating_mul(elements * size_of::<f32>())
}

/// A model's weights pass into the store one at a time, and an ONNX file is parsed whole before that.
pub(crate) fn warn_if_loading_exceeded_memory(job: &Job, store: &Store) {
    let largest = store.variables().iter().map(|(_, info)| info.ty.bytes()).max().unwrap_or(0);
    let file_bytes = job.model.metadata().map_or(0, |metadata| metadata.len() as usize);
    let peak = file_bytes.max(store.bytes() + largest);
    if store.device() == Device::Cpu && job.memory.is_some_and(|limit| peak > limit) {
        tracing::warn!(
            "loading the model takes {} for a moment, more than --memory allows",
            Bytes(peak)
        );
    }
}

/// Down to 1, 2, 3, 4, 6, 8, 12, ..., so that a small change in free memory seldom changes the size.
fn rounded(size: usize) -> usize {
    let dropped = size.ilog2().saturating_sub(1);
    size >> dropped << dropped
}

/// A batch of `size` examples shaped like those of `batch`, for planning. Its pages are never touched.
pub(crate) fn resized(batch: &[Array], size: usize) -> Result<Vec<Array>> {
    let zeros = |like: &Array| Array::zeros(like.dtype(), &[&[size], &like.shape()[1..]].concat());
    batch.iter().map(zeros).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The batch for gradients of 40 MiB each, on a GPU of 80 GiB whose host has this many MiB.
    fn batch_of_gradients(host: usize) -> Result<usize> {
        let budget = Budget {
            held: 0,
            room: 80 << 30,
            limit: Limit::FreeMemory,
            host_room: host << 20,
            given_size: None,
            useful_bytes: 16 << 30,
            useful_size: 2048,
            wording: OF_EXTRACTION,
        };
        let rows = |size: usize| size * (40 << 20);
        budget
            .batch_size(10_000, |size, _| Ok(Footprint { peak: rows(size), transfers: rows(size) }))
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn ranks_on_one_machine_share_its_free_memory() -> Result<()> {
        let job = Job::new("model.onnx", crate::data::Source::new("data.npz"));
        let store = Store::new(Device::Cpu)?;
        let whole = Budget::new(&job, &store).room();
        let shared = Budget::shared(&job, &store, 100);
        // What is free changes a little from one look to the next.
        assert!((whole / 150..whole / 70).contains(&shared.room()));

        let tenth = |_, _| Ok(Footprint { peak: whole / 10, transfers: 0 });
        let refusal = shared.batch_size(8, tenth).unwrap_err().to_string();
        assert!(refusal.contains("this rank's") && refusal.contains("fewer ranks"), "{refusal}");
        Ok(())
    }

    #[test]
    fn a_batch_on_a_gpu_fits_its_host_too() -> Result<()> {
        // 16 GiB are useful, at 80 MiB an example.
        assert_eq!(batch_of_gradients(100_000)?, 192);
        // Two batches of 12 and the staging take 1,024 MiB.
        assert_eq!(batch_of_gradients(1024)?, 12);
        assert_eq!(batch_of_gradients(1023)?, 8);
        let refusal = batch_of_gradients(100).unwrap_err().to_string();
        assert!(refusal.contains("needs 144.0 MiB on the GPU's host"), "{refusal}");
        Ok(())
    }
}
