//! A closure that builds a graph, and the plans that it has been compiled to.

use std::collections::BTreeSet;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::inputs::Feed;
use super::{DeviceArray, Fit, Footprint, Inputs, PlanSummary, Store, dot};
use crate::array::{Array, TensorType};
use crate::backend::{Backend, Data, Executable, Outcome};
use crate::compile::{Checks, Compiled};
use crate::error::{Result, error};
use crate::graph::{Graph, Op, Tensor, Trace, Variable};

/// How many plans a program usually keeps. The least recently used one makes room.
const CACHED_PLANS: usize = 32;

type Body<'a> = dyn for<'g> FnMut(&'g Graph, &[Tensor<'g>]) -> Vec<Tensor<'g>> + Send + 'a;

/// One of a back end's two ways to run.
type Run<T> = fn(&mut (dyn Backend + 'static), &mut Executable, &[Data<'_>]) -> Result<Outcome<T>>;

/// A graph that is traced and compiled once for each set of input shapes, and run many times.
///
/// `Outputs` is what a run returns: an array of [`Array`]s, or a `Vec` for [`dynamic`](Self::dynamic).
pub struct Program<'a, Outputs> {
    body: Box<Body<'a>>,
    arity: Option<usize>,
    location: &'static Location<'static>,
    pack: fn(Vec<Array>) -> Outputs,
    /// Most recently used first.
    cache: Vec<Loaded>,
    capacity: usize,
    /// Whether the closure has been seen to ask for an all-reduce, so that other ranks wait for it.
    is_collective: bool,
}

struct Loaded {
    /// The store's identity and revision.
    store: (u64, usize),
    inputs: Vec<TensorType>,
    outputs: Vec<TensorType>,
    executable: Executable,
    checks: Checks,
    all_reduces: Vec<TensorType>,
}

impl<'a, const O: usize> Program<'a, [Array; O]> {
    /// A program whose graph `body` builds from its inputs.
    ///
    /// The closure runs only when tracing. Anything that changes from run to run must be an input or a
    /// variable.
    #[track_caller]
    pub fn new<const I: usize>(
        mut body: impl for<'g> FnMut(&'g Graph, [Tensor<'g>; I]) -> [Tensor<'g>; O] + Send + 'a,
    ) -> Self {
        Self::from_body(
            Box::new(move |g, inputs| body(g, std::array::from_fn(|i| inputs[i])).into()),
            Some(I),
            |outputs| outputs.try_into().expect("a plan has as many outputs as its graph"),
        )
    }

    /// As [`run`](Self::run), with results that stay on the store's device.
    pub fn run_on_device(
        &mut self,
        store: &mut Store,
        inputs: impl Inputs,
    ) -> Result<[DeviceArray; O]> {
        let outputs = self.run_resident(store, &inputs.feeds())?;
        Ok(outputs.try_into().expect("a plan has as many outputs as its graph"))
    }
}

impl<'a> Program<'a, Vec<Array>> {
    /// As [`new`](Self::new), for numbers of inputs and outputs that are known only at run time.
    #[track_caller]
    pub fn dynamic(
        body: impl for<'g> FnMut(&'g Graph, &[Tensor<'g>]) -> Vec<Tensor<'g>> + Send + 'a,
    ) -> Self {
        Self::from_body(Box::new(body), None, |outputs| outputs)
    }

    /// Makes room for at least so many plans.
    pub(crate) fn keeping(self, plans: usize) -> Self {
        Self { capacity: self.capacity.max(plans), ..self }
    }

    /// As [`run`](Self::run), with results that stay on the store's device.
    pub fn run_on_device(
        &mut self,
        store: &mut Store,
        inputs: impl Inputs,
    ) -> Result<Vec<DeviceArray>> {
        self.run_resident(store, &inputs.feeds())
    }
}

impl<'a, Outputs> Program<'a, Outputs> {
    #[track_caller]
    fn from_body(
        body: Box<Body<'a>>,
        arity: Option<usize>,
        pack: fn(Vec<Array>) -> Outputs,
    ) -> Self {
        Self {
            body,
            arity,
            location: Location::caller(),
            pack,
            cache: Vec::new(),
            capacity: CACHED_PLANS,
            is_collective: false,
        }
    }

    /// Runs the program, compiling it first if these input shapes are new.
    ///
    /// A run that fails changes no variable.
    pub fn run(&mut self, store: &mut Store, inputs: impl Inputs) -> Result<Outputs> {
        self.run_feeds(store, &inputs.feeds(), Backend::run).map(self.pack)
    }

    /// Compiles the program for these inputs without running it, and describes the result.
    pub fn plan(&mut self, store: &Store, inputs: impl Inputs) -> Result<PlanSummary> {
        let trace = self.trace(store, &inputs.feeds())?;
        Ok(PlanSummary::new(store.compile(&trace, Fit::Budget)?, &trace, store.backend.gpu()))
    }

    /// The memory that a run on these inputs would take.
    #[cfg_attr(not(feature = "extract"), expect(dead_code))]
    pub(crate) fn footprint(
        &mut self,
        store: &Store,
        inputs: impl Inputs,
        fit: Fit,
    ) -> Result<Footprint> {
        let trace = self.trace(store, &inputs.feeds())?;
        let Compiled { plan, peak_bytes, .. } = store.compile(&trace, fit)?;
        Ok(Footprint {
            peak: peak_bytes.saturating_add(store.backend.workspace_bytes(&plan)),
            transfers: trace.inputs.iter().chain(&plan.outputs).map(TensorType::bytes).sum(),
        })
    }

    /// The graph for these inputs in Graphviz's DOT language, with control edges dashed.
    ///
    /// Its order is not checked, so this also shows a graph that does not compile.
    pub fn to_dot(&mut self, store: &Store, inputs: impl Inputs) -> Result<String> {
        Ok(dot::render(&self.trace(store, &inputs.feeds())?))
    }

    /// The variables that a run on these inputs assigns to, the random state among them.
    pub(crate) fn written(
        &mut self,
        store: &Store,
        inputs: impl Inputs,
    ) -> Result<BTreeSet<Variable>> {
        let trace = self.trace(store, &inputs.feeds())?;
        let targets = trace.nodes.iter().filter_map(|node| {
            let Op::Assign(variable, _) = node.op else { return None };
            Some(variable)
        });
        Ok(targets.collect())
    }

    fn run_resident(&mut self, store: &mut Store, feeds: &[Feed<'_>]) -> Result<Vec<DeviceArray>> {
        let values = self.run_feeds(store, feeds, Backend::run_resident)?;
        let device = store.device();
        let types = self.cache[0].outputs.iter().cloned();
        Ok(types.zip(values).map(|(ty, value)| DeviceArray { ty, device, value }).collect())
    }

    /// Leaves the plan that it ran first in the cache.
    fn run_feeds<T>(
        &mut self,
        store: &mut Store,
        feeds: &[Feed<'_>],
        run: Run<T>,
    ) -> Result<Vec<T>> {
        let data = match self.prepare(store, feeds) {
            Ok(data) => data,
            Err(error) => {
                if self.is_collective
                    && let Some(member) = store.backend.member()
                {
                    member.refuse();
                }
                return Err(error);
            }
        };
        let _span = tracing::debug_span!("run", device = %store.device()).entered();
        let loaded = &mut self.cache[0];
        if !loaded.all_reduces.is_empty()
            && let Some(member) = store.backend.member()
        {
            member.open(&loaded.all_reduces)?;
        }
        let outcome = run(store.backend.as_mut(), &mut loaded.executable, &data);
        if let Some(member) = store.backend.member() {
            member.abandon();
        }
        match outcome? {
            Outcome::Finished(outputs) => Ok(outputs),
            Outcome::Faulted(fault) => Err(loaded.checks.explain(fault)),
        }
    }

    /// Puts the plan for these inputs first in the cache, and returns their data.
    fn prepare<'f>(&mut self, store: &mut Store, feeds: &'f [Feed<'_>]) -> Result<Vec<Data<'f>>> {
        let device = store.device();
        let data = feeds.iter().map(|feed| feed.data(device)).collect::<Result<Vec<_>>>()?;
        let identity = (store.variables.store_id(), store.revision);
        let fits = |loaded: &Loaded| {
            loaded.store == identity && loaded.inputs.iter().eq(feeds.iter().map(Feed::ty))
        };
        if let Some(position) = self.cache.iter().position(fits) {
            self.cache[..=position].rotate_right(1);
            return Ok(data);
        }
        let trace = self.trace(store, feeds)?;
        let Compiled { plan, checks, .. } = store.compile(&trace, Fit::Budget)?;
        let arena_bytes = plan.arena_bytes.max(store.plan_memory.arena_bytes);
        let outputs = plan.outputs.clone();
        let all_reduces = plan.all_reduces();
        self.cache.truncate(self.capacity - 1);
        let executable =
            tracing::info_span!("load").in_scope(|| store.backend.load(Arc::new(plan)))?;
        store.plan_memory.arena_bytes = arena_bytes;
        let inputs = trace.inputs;
        self.cache.insert(
            0,
            Loaded { store: identity, inputs, outputs, executable, checks, all_reduces },
        );
        Ok(data)
    }

    fn trace(&mut self, store: &Store, feeds: &[Feed<'_>]) -> Result<Trace> {
        let _span = tracing::info_span!("trace").entered();
        if let Some(arity) = self.arity.filter(|&arity| arity != feeds.len()) {
            return Err(error!(
                InvalidArgument,
                "the program takes {arity} inputs, got {}",
                feeds.len()
            )
            .detail(format_args!("at {}", self.location))
            .help("pass several inputs as a tuple, and none as `()`"));
        }
        let types: Vec<_> = feeds.iter().map(|feed| feed.ty().clone()).collect();
        let variables = Arc::clone(&store.variables);
        let rates = store.backend.rates();
        let place = store.place();
        Graph::trace(variables, rates, &types, self.location, |graph, inputs| {
            graph.set_ranks(place.size);
            graph.draw_as_rank(place.rank);
            let outputs = (self.body)(graph, inputs);
            self.is_collective |= graph.is_collective();
            outputs
        })
    }
}

impl<Outputs> fmt::Debug for Program<'_, Outputs> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Program at {} with {} plans", self.location, self.cache.len())
    }
}
