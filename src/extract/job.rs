//! A model, its data, and where to run them.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::Loss;
use super::named::named;
use crate::backend::cpu::share_of_host_memory;
use crate::data::Source;
use crate::error::{Result, ensure};
use crate::runtime::{Device, Store, StoreOptions};

named! {
    /// The type in which matrix products and convolutions run. Results are `f32` either way.
    pub enum Precision {
        /// Single precision.
        F32 = "f32",
        /// Meant for GPUs, and keeps about two digits.
        BF16 = "bf16",
    }
}

/// A model and a dataset in files, with the loss and the parameters to take gradients for.
#[derive(Clone)]
#[must_use]
pub struct Job {
    pub(crate) model: PathBuf,
    pub(crate) data: Source,
    pub(super) loss: Option<Loss>,
    pub(super) included: Vec<String>,
    pub(super) excluded: Vec<String>,
    pub(super) as_stored: bool,
    pub(super) class_axis: Option<isize>,
    pub(super) max_length: Option<usize>,
    pub(super) precision: Precision,
    pub(crate) batch_size: Option<usize>,
    pub(crate) memory: Option<usize>,
    /// This process's bytes of a machine that others share.
    pub(super) host_share: Option<usize>,
    pub(crate) device: Option<Device>,
    pub(crate) threads: Option<usize>,
    observer: Arc<dyn Fn(usize, usize) + Send + Sync>,
}

impl Job {
    /// `model` is an ONNX file, a Hugging Face folder, or a name on the Hugging Face hub.
    pub fn new(model: impl Into<PathBuf>, data: Source) -> Self {
        Self {
            model: model.into(),
            data,
            loss: None,
            included: Vec::new(),
            excluded: Vec::new(),
            as_stored: false,
            class_axis: None,
            max_length: None,
            precision: Precision::F32,
            batch_size: None,
            memory: None,
            host_share: None,
            device: None,
            threads: None,
            observer: Arc::new(|_, _| ()),
        }
    }

    /// The loss of an example. An ONNX model needs one; a Hugging Face model has its own.
    pub fn loss(self, loss: Loss) -> Self {
        Self { loss: Some(loss), ..self }
    }

    /// Takes only the parameters whose names match this glob, or that of another call.
    pub fn params(mut self, glob: impl Into<String>) -> Self {
        self.included.push(glob.into());
        self
    }

    /// Leaves out the parameters whose names match this glob.
    pub fn exclude(mut self, glob: impl Into<String>) -> Self {
        self.excluded.push(glob.into());
        self
    }

    /// Takes an ONNX file as it is, although its export folded, split, merged or dropped parameters.
    /// The gradients are then those of the stored weights, and not the original model's.
    pub fn as_stored(self, as_stored: bool) -> Self {
        Self { as_stored, ..self }
    }

    /// The axis of the classes in an ONNX model's output, where the batch is 0 and the last is -1.
    /// By default the model and the targets show it, and a job in which they do not is refused.
    pub fn class_axis(self, axis: isize) -> Self {
        Self { class_axis: Some(axis), ..self }
    }

    /// Cuts texts to this many tokens. The default is the most that the model takes.
    pub fn max_length(self, tokens: usize) -> Self {
        Self { max_length: Some(tokens), ..self }
    }

    /// The default is [`Precision::F32`].
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// By default it is chosen to fit in memory. It changes results only by rounding.
    pub fn batch_size(self, examples: usize) -> Self {
        Self { batch_size: Some(examples), ..self }
    }

    /// The most memory to use on the device, the model included. The default is most of what is free.
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Says that so many processes, this one included, extract or score on this machine at once. Each
    /// then keeps to an equal share of the memory that is free now, unless [`memory`](Self::memory) is given.
    pub fn processes_on_machine(self, processes: usize) -> Self {
        // A later look would count against this process what the others have taken of their own shares.
        let host_share = if processes > 1 { share_of_host_memory(processes) } else { None };
        Self { host_share, ..self }
    }

    /// The default is [`Device::auto`].
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// How many threads the CPU computes with. The default is all.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Calls `observer` now and then with the number of examples done, and their total.
    pub fn on_progress(self, observer: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { observer: Arc::new(observer), ..self }
    }

    /// Refuses settings that no model or data could make right. Running a job does this first.
    pub fn validate(&self) -> Result<()> {
        let counts = [
            ("--batch-size", self.batch_size),
            ("--threads", self.threads),
            ("--max-length", self.max_length),
        ];
        for (name, count) in counts {
            ensure!(count != Some(0), InvalidArgument, "{name} must be at least 1");
        }
        ensure!(self.class_axis != Some(0), InvalidArgument, "--class-axis cannot be 0, the batch");
        self.data.check()
    }

    pub(crate) fn open_store(&self) -> Result<Store> {
        self.open_seeded_store(0)
    }

    pub(crate) fn open_seeded_store(&self, seed: u64) -> Result<Store> {
        Store::with_options(self.device.unwrap_or_else(Device::auto), self.options().seed(seed))
    }

    pub(crate) fn options(&self) -> StoreOptions {
        match self.threads {
            Some(threads) => StoreOptions::new().threads(threads),
            None => StoreOptions::new(),
        }
    }

    pub(crate) fn report_progress(&self, done: usize, total: usize) {
        (self.observer)(done, total);
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("model", &self.model)
            .field("data", &self.data)
            .field("loss", &self.loss)
            .finish_non_exhaustive()
    }
}
