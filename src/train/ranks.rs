//! What the processes of a run tell one another, gradients aside.
//!
//! Every rank must make the same calls in the same order. In a run of one process they cost nothing.

use std::fs;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::array::{Array, Element};
use crate::backend::collective::ProcessGroup;
use crate::backend::collective::launcher::Place;
use crate::error::{Error, ErrorKind, Result, error};
use crate::extract::{Budget, Job, Settings, Wording};
use crate::graph::Variable;
use crate::runtime::{Device, Program, Store};

/// The most 64-bit words in one all-reduce of [`Ranks::gather`].
const CHUNK_WORDS: usize = 1 << 19;

const OF_MICRO_BATCHES: Wording = Wording {
    batch: "micro-batch",
    for_one: "train fewer parameters with --lora-rank or --params, or lower --max-length",
    for_several: "give a smaller --micro-batch-size",
};

/// A store with this rank's GPU, or its part of the cores, unless the job names them.
pub(super) fn open_store(job: &Job, seed: u64, group: Option<&ProcessGroup>) -> Result<Store> {
    let Some(group) = group.filter(|group| group.size() > 1) else {
        return job.open_seeded_store(seed);
    };
    let device = match job.device {
        Some(device) => device,
        None if Device::auto() == Device::Cpu => Device::Cpu,
        None => Device::Cuda(group.local_rank() % Device::gpus()?.len()),
    };
    let mut options = job.options().seed(seed).process_group(group.clone());
    if device == Device::Cpu && job.threads.is_none() {
        options = options.threads(group.threads()?);
    }
    Store::with_options(device, options)
}

pub(super) struct Ranks {
    pub place: Place,
    sum: Program<'static, [Array; 1]>,
}

impl Ranks {
    pub fn new(store: &Store) -> Self {
        Self { place: store.place(), sum: Program::new(|_, [own]| [own.all_reduce()]) }
    }

    pub fn is_first(&self) -> bool {
        self.place.rank == 0
    }

    /// Returns once every rank has come here.
    pub fn meet(&mut self, store: &mut Store) -> Result<()> {
        self.sum(store, &mut [0i64])
    }

    /// Replaces each value with its sum over the ranks.
    pub fn sum<T: Element>(&mut self, store: &mut Store, values: &mut [T]) -> Result<()> {
        if self.place.size > 1 {
            let [sums] = self.sum.run(store, Array::new(&[values.len()], values)?)?;
            values.copy_from_slice(sums.as_slice()?);
        }
        Ok(())
    }

    /// Every rank's value, in their order.
    pub fn all<T: Serialize + DeserializeOwned>(
        &mut self,
        store: &mut Store,
        own: T,
    ) -> Result<Vec<T>> {
        if self.place.size == 1 {
            return Ok(vec![own]);
        }
        self.gather(store, &encode(&own))?.iter().map(|bytes| decode(bytes)).collect()
    }

    /// The least of the ranks' values.
    pub fn least(&mut self, store: &mut Store, own: usize) -> Result<usize> {
        Ok(self.all(store, own)?.into_iter().min().unwrap_or(own))
    }

    /// The memory for this rank's micro-batches. It waits for every rank to have loaded its model,
    /// and those of one machine share what is then free there.
    pub fn budget(&mut self, job: &Job, store: &mut Store) -> Result<Budget> {
        let own = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let machines = self.all(store, own.clone())?;
        let processes = machines.iter().filter(|&machine| *machine == own).count();
        Ok(Budget::shared(job, store, processes).worded(OF_MICRO_BATCHES))
    }

    /// Rank 0's value. The others' are ignored.
    pub fn of_first<T: Serialize + DeserializeOwned>(
        &mut self,
        store: &mut Store,
        own: T,
    ) -> Result<T> {
        if !self.is_first() {
            return decode(&self.gather(store, &[])?[0]);
        }
        self.gather(store, &encode(&own))?;
        Ok(own)
    }

    /// Gives every rank the values that rank 0 has, so that they need share no disk.
    pub fn copy_from_first(&mut self, store: &mut Store, variables: &[Variable]) -> Result<()> {
        if self.place.size == 1 {
            return Ok(());
        }
        for &variable in variables {
            if self.is_first() {
                let value = store.get(variable)?;
                self.gather(store, value.bytes())?;
            } else {
                let ty = store.ty(variable)?.clone();
                let value = Array::from_bytes(ty, &self.gather(store, &[])?[0]);
                store.set(variable, value)?;
            }
        }
        Ok(())
    }

    /// Fails on a rank whose settings are not rank 0's.
    pub fn expect_same(&mut self, store: &mut Store, own: &Settings) -> Result<()> {
        let first = Settings(self.of_first(store, own.0.clone())?);
        own.expect_same(&first, || {
            error!(InvalidArgument, "this rank's run is not the same as rank 0's")
                .help("give every rank the same model, the whole of the data, and the same flags")
        })
    }

    /// Stops the other ranks after this one's `error`, and finds the first that had a cause of its own.
    ///
    /// Rank 0 gets that cause to report. All others get [`ErrorKind::OtherRank`].
    pub fn explain(&mut self, store: &mut Store, error: Error) -> Error {
        if self.place.size == 1 || error.kind() == ErrorKind::ProcessGroup {
            return error;
        }
        let own = (error.kind() != ErrorKind::OtherRank).then(|| error.to_string());
        // This fails whatever the others do next, so they all come here too.
        let _ = store.agree(Err(error.clone()));
        let causes = loop {
            match self.all(store, own.clone()) {
                // That rank has only now come to the line above.
                Err(refusal) if refusal.kind() == ErrorKind::OtherRank => {}
                Err(_) => return error,
                Ok(causes) => break causes,
            }
        };
        match causes.iter().enumerate().find_map(|(rank, cause)| Some((rank, cause.as_ref()?))) {
            Some((rank, cause)) if rank > 0 || !self.is_first() => {
                error!(OtherRank, "on rank {rank}: {cause}")
            }
            _ => error,
        }
    }

    /// Every rank's bytes. Each puts its own where all others have zeros, so their sum is exact.
    fn gather(&mut self, store: &mut Store, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let Place { rank, size, .. } = self.place;
        let mut bounds = vec![0i64; size + 1];
        bounds[rank + 1..].fill(own.len() as i64);
        self.sum(store, &mut bounds)?;
        let range = |rank: usize| bounds[rank] as usize..bounds[rank + 1] as usize;

        // Few sizes are compiled.
        let len = (bounds[size] as usize).div_ceil(size_of::<i64>());
        let chunk = len.next_power_of_two().min(CHUNK_WORDS);
        let mut words = vec![0i64; len.next_multiple_of(chunk)];
        bytemuck::cast_slice_mut::<_, u8>(&mut words)[range(rank)].copy_from_slice(own);
        for chunk in words.chunks_mut(chunk) {
            self.sum(store, chunk)?;
        }
        let bytes: &[u8] = bytemuck::cast_slice(&words);
        Ok((0..size).map(|rank| bytes[range(rank)].to_vec()).collect())
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("its keys are text")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|_| {
        error!(InvalidArgument, "another rank's message cannot be read")
            .help("run the same release of pergrad on every machine")
    })
}
