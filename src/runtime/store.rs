//! The variable store.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use super::init::Init;
use super::ledger::Ledger;
use super::{Device, StoreOptions};
use crate::array::{Array, DType, Scalar, TensorType};
use crate::backend::cuda::Limits;
use crate::backend::{Absent, Backend};
use crate::error::{Result, ensure, error};
use crate::graph::{Variable, VariableInfo, Variables};
use crate::primitive::Stream;

/// The name of the variable that holds the seed and step of random ops.
const RANDOM_STATE: &str = "pergrad.random";

/// Named buffers on one device.
///
/// A program changes them only through its assign ops. Between runs, [`set`](Self::set) and
/// [`load`](Self::load) do.
pub struct Store {
    device: Device,
    pub(super) options: StoreOptions,
    pub(super) variables: Arc<Variables>,
    by_name: HashMap<String, Variable>,
    /// The variables that describe a training run, and not its model.
    training_state: HashSet<Variable>,
    /// Those of them that no file ever holds.
    scratch: HashSet<Variable>,
    pub(super) ledger: Ledger,
    /// The names of the optimisers' `f32` copies of 16-bit parameters, which a checkpoint may lack.
    pub(super) master_copies: HashSet<String>,
    /// The weights that were imported in fewer bits than the parameter type has, each with that type.
    pub(super) narrow: HashMap<Variable, DType>,
    /// Counts changes that could make a program's closure build a different graph.
    pub(crate) revision: usize,
    pub(super) plan_memory: PlanMemory,
    pub(super) backend: Box<dyn Backend>,
    has_data: bool,
}

impl Store {
    /// An empty store with the default [`StoreOptions`].
    pub fn new(device: Device) -> Result<Self> {
        Self::with_options(device, StoreOptions::new())
    }

    /// An empty store.
    pub fn with_options(device: Device, options: StoreOptions) -> Result<Self> {
        Self::open(device, options, true)
    }

    /// An empty store whose variables will have types and shapes, but no values. It takes no memory
    /// for them and needs no GPU, so it can tell what a model would cost on hardware that is not here.
    ///
    /// [`Program::plan`](crate::Program::plan) works on it, and takes any GPU to be an H100. Running a
    /// program or reading a variable is an error.
    ///
    /// ```
    /// # use pergrad::{Array, DType, Device, Program, Store, StoreOptions, nn::Linear};
    /// let mut store = Store::without_data(Device::Cuda(0), StoreOptions::new())?;
    /// let layer = Linear::without_bias(&mut store, "layer", 1 << 17, 1 << 17)?;
    /// let mut program = Program::new(|_, [x]| [layer.forward(x)]);
    /// let plan = program.plan(&store, Array::zeros(DType::F32, &[8, 1 << 17])?)?;
    /// assert_eq!(plan.variable_bytes() >> 30, 64);
    /// # Ok::<(), pergrad::Error>(())
    /// ```
    pub fn without_data(device: Device, options: StoreOptions) -> Result<Self> {
        Self::open(device, options, false)
    }

    fn open(device: Device, options: StoreOptions, has_data: bool) -> Result<Self> {
        let dtype = options.parameter_dtype;
        ensure!(dtype.is_float(), DType, "parameters must be floats, not {dtype}");
        ensure!(
            options.backend.threads != Some(0),
            InvalidArgument,
            "at least one thread is needed"
        );
        let backend = match device {
            Device::Cpu | Device::Cuda(_) if has_data => device.open(options.backend)?,
            Device::Cpu => Box::new(Absent { gpu: None }),
            Device::Cuda(_) => Box::new(Absent { gpu: Some(Limits::H100) }),
        };
        let mut store = Self {
            device,
            variables: Arc::new(Variables::new()),
            by_name: HashMap::new(),
            training_state: HashSet::new(),
            scratch: HashSet::new(),
            ledger: Ledger::new(),
            master_copies: HashSet::new(),
            narrow: HashMap::new(),
            revision: 0,
            plan_memory: PlanMemory::default(),
            backend,
            has_data,
            options,
        };
        store.join_ranks()?;
        store.training_state(RANDOM_STATE, [store.options.seed as i64, 0])?;
        Ok(store)
    }

    /// The device that holds the variables.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The type of the parameters that layers create, from [`StoreOptions::parameter_dtype`].
    pub fn parameter_dtype(&self) -> DType {
        self.options.parameter_dtype
    }

    /// Adds a variable with a starting value. One of floats is trainable.
    pub fn variable(&mut self, name: &str, value: impl Into<Array>) -> Result<Variable> {
        let value = value.into();
        self.add(name, &value, value.dtype().is_float())
    }

    /// Adds a variable that is not trainable, such as a counter or a running mean.
    pub fn state(&mut self, name: &str, value: impl Into<Array>) -> Result<Variable> {
        self.add(name, &value.into(), false)
    }

    /// As [`state`](Self::state), for what a checkpoint needs but a file of weights does not.
    pub(crate) fn training_state(
        &mut self,
        name: &str,
        value: impl Into<Array>,
    ) -> Result<Variable> {
        let variable = self.state(name, value)?;
        self.training_state.insert(variable);
        Ok(variable)
    }

    /// Adds a trainable variable of the store's parameter type.
    pub fn parameter(&mut self, name: &str, shape: &[usize], init: Init) -> Result<Variable> {
        if self.has_data {
            let value = self.initial_value(name, shape, init)?;
            return self.add(name, &value, true);
        }
        init.validate(name)?;
        let ty = TensorType::new(self.parameter_dtype(), shape).checked()?;
        self.add_bytes(name, ty, &[], true)
    }

    /// As [`training_state`](Self::training_state), starting from zeros.
    pub(crate) fn training_zeros(&mut self, name: &str, ty: &TensorType) -> Result<Variable> {
        if self.has_data {
            return self.training_state(name, Array::zeros(ty.dtype, &ty.shape)?);
        }
        self.add_bytes(name, ty.clone(), &[], false)
    }

    /// As [`training_zeros`](Self::training_zeros), for what is neither saved nor loaded.
    pub(crate) fn scratch(&mut self, name: &str, ty: &TensorType) -> Result<Variable> {
        let variable = self.training_zeros(name, ty)?;
        self.scratch.insert(variable);
        Ok(variable)
    }

    pub(crate) fn is_scratch(&self, variable: Variable) -> bool {
        self.scratch.contains(&variable)
    }

    /// As [`training_zeros`](Self::training_zeros), for an optimiser's copy of a 16-bit parameter.
    /// A checkpoint may lack it, as the optimiser then starts it from the parameter.
    pub(crate) fn master_copy(&mut self, name: &str, ty: &TensorType) -> Result<Variable> {
        let variable = self.training_zeros(name, ty)?;
        self.master_copies.insert(name.to_owned());
        Ok(variable)
    }

    /// What [`parameter`](Self::parameter) starts from.
    pub(crate) fn initial_value(&self, name: &str, shape: &[usize], init: Init) -> Result<Array> {
        init.validate(name)?;
        let mut value = Array::zeros(self.parameter_dtype(), shape)?;
        let stream = Stream::new(self.options.seed).named(name);
        value.fill_with(|position| {
            Scalar::Float(match init {
                Init::Constant(value) => value,
                Init::Uniform(bound) => bound * (2.0 * stream.uniform(position as u64) - 1.0),
                Init::Normal(deviation) => deviation * stream.normal(position as u64),
            })
        });
        Ok(value)
    }

    /// A copy of a variable's value.
    pub fn get(&self, variable: Variable) -> Result<Array> {
        let ty = self.ty(variable)?;
        let mut value = Array::zeros(ty.dtype, &ty.shape)?;
        self.backend.read_variable(variable.index, value.bytes_mut())?;
        Ok(value)
    }

    /// Frees the arena, and every variable after the first `count`. Those must be plain
    /// [states](Self::state), and are not to be used again.
    #[cfg_attr(not(feature = "extract"), expect(dead_code))]
    pub(crate) fn truncate(&mut self, count: usize) -> Result<()> {
        self.by_name.retain(|_, variable| variable.index < count);
        Arc::make_mut(&mut self.variables).truncate(count);
        self.revision += 1;
        self.plan_memory.arena_bytes = 0;
        self.backend.truncate(count)
    }

    /// The variable of this name, if there is one.
    pub fn find(&self, name: &str) -> Option<Variable> {
        self.by_name.get(name).copied()
    }

    /// A variable's name.
    pub fn name(&self, variable: Variable) -> Result<&str> {
        Ok(&self.variables.get(variable)?.name)
    }

    /// A variable's shape.
    pub fn shape(&self, variable: Variable) -> Result<&[usize]> {
        Ok(&self.ty(variable)?.shape)
    }

    /// A variable's element type.
    pub fn dtype(&self, variable: Variable) -> Result<DType> {
        Ok(self.ty(variable)?.dtype)
    }

    /// The trainable variables, oldest first.
    pub fn parameters(&self) -> Vec<Variable> {
        self.variables
            .iter()
            .filter(|(_, info)| info.trainable)
            .map(|(variable, _)| variable)
            .collect()
    }

    pub(crate) fn allows_tf32(&self) -> bool {
        self.options.backend.tf32
    }

    /// The bytes that all the variables take.
    pub(crate) fn bytes(&self) -> usize {
        self.variables.iter().map(|(_, info)| info.ty.bytes()).sum()
    }

    /// The bytes that the device could still allocate, if it can tell.
    pub(crate) fn free_memory(&self) -> Option<usize> {
        self.backend.free_memory()
    }

    #[cfg_attr(not(feature = "onnx"), expect(dead_code))]
    pub(crate) fn variables(&self) -> &Variables {
        &self.variables
    }

    pub(crate) fn ty(&self, variable: Variable) -> Result<&TensorType> {
        Ok(&self.variables.get(variable)?.ty)
    }

    pub(super) fn is_weight(&self, variable: Variable) -> bool {
        !self.training_state.contains(&variable)
    }

    /// The `[seed, step]` that random ops are keyed by.
    pub(crate) fn random_state(&self) -> Variable {
        self.variables.random_state()
    }

    fn add(&mut self, name: &str, value: &Array, trainable: bool) -> Result<Variable> {
        self.add_bytes(name, value.ty().clone(), value.bytes(), trainable)
    }

    /// A store without data ignores `bytes`.
    fn add_bytes(
        &mut self,
        name: &str,
        ty: TensorType,
        bytes: &[u8],
        trainable: bool,
    ) -> Result<Variable> {
        if self.by_name.contains_key(name) {
            return Err(error!(InvalidArgument, "the store already has a variable named `{name}`")
                .help("give each layer its own name; to share a weight, copy its `Variable`"));
        }
        self.backend.add_variable(bytes)?;
        let info = VariableInfo { name: name.to_owned(), ty, trainable };
        let variable = Arc::make_mut(&mut self.variables).push(info);
        self.by_name.insert(name.to_owned(), variable);
        Ok(variable)
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Store on {} ", self.device)?;
        let entries = self.variables.iter().map(|(_, info)| (&info.name, info.ty.to_string()));
        f.debug_map().entries(entries).finish()
    }
}

/// What a store knows of the memory for its plans, besides its options.
#[derive(Default)]
pub(super) struct PlanMemory {
    /// The largest arena so far. It is no longer free, but every plan shares it.
    pub arena_bytes: usize,
    /// What a plan should stay within, variables aside.
    pub target: Option<usize>,
}
