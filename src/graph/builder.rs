//! The graph under construction, and the handle to one of its values. Each refers to the other.

use std::cell::{Cell, OnceCell, Ref, RefCell};
use std::collections::HashSet;
use std::fmt;
use std::panic::Location;
use std::rc::Rc;
use std::sync::Arc;

use super::{GradientRule, Node, NodeId, Op, Phase, Site, Update, Variables};
use crate::array::{Array, DType, Scalar, TensorType};
use crate::error::{Error, Result, error};
use crate::primitive::{Binary, Rates};

/// The graph that a [`Program`](crate::Program)'s closure builds.
///
/// Ops return tensors, never `Result`. The first mistake is recorded with its source location,
/// later ops do nothing, and running the program returns that error.
pub struct Graph {
    variables: Arc<Variables>,
    rates: Rates,
    nodes: RefCell<Vec<Rc<Node>>>,
    rules: RefCell<Vec<Rc<RuleBody>>>,
    context: RefCell<Context>,
    error: OnceCell<Error>,
    random_state: OnceCell<NodeId>,
    serial: Cell<usize>,
    notes: RefCell<Vec<String>>,
    /// The nodes of the `cond` branches that have ended.
    sealed: RefCell<HashSet<NodeId>>,
    /// The results of [`Tensor::shared`].
    shared: RefCell<HashSet<NodeId>>,
    /// The size of the store's process group.
    ranks: Cell<usize>,
    /// The rank whose random draws this graph makes.
    drawing_rank: Cell<usize>,
    is_collective: Cell<bool>,
    shared_batch: Cell<Option<SharedBatch>>,
}

/// This rank's rows of a batch that was dealt out to the ranks in turn.
#[derive(Clone, Copy)]
pub(crate) struct SharedBatch {
    pub rows: usize,
    /// A scalar: 1, or 0 if the rows are only padding.
    pub weight: NodeId,
    /// A scalar: the examples of all the ranks.
    pub examples: NodeId,
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("nodes", &self.nodes.borrow().len())
            .field("error", &self.error.get())
            .finish_non_exhaustive()
    }
}

/// What each new node inherits.
#[derive(Clone, Debug)]
pub(crate) struct Context {
    pub site: Site,
    /// Whether an op is being built, so that `site` stays that of the user's own call.
    pub inside_op: bool,
    pub after: Option<NodeId>,
    pub guard: Option<NodeId>,
    /// The example's position in the batch, inside a per-example closure.
    pub example: Option<NodeId>,
    /// Whether the code that is building takes care of guards, and so may use sealed nodes.
    pub unsealed: bool,
}

/// Maps a function's arguments, its results and their cotangents to the arguments' cotangents.
pub(crate) type RuleBody =
    dyn for<'g> Fn(&[Tensor<'g>], &[Tensor<'g>], &[Tensor<'g>]) -> Vec<Option<Tensor<'g>>>;

/// A finished graph.
pub(crate) struct Trace {
    pub variables: Arc<Variables>,
    /// Those of the device that the graph was traced for.
    pub rates: Rates,
    pub nodes: Vec<Rc<Node>>,
    pub inputs: Vec<TensorType>,
    pub outputs: Vec<NodeId>,
    /// An assign that runs although no output waits for it: the step of the random state.
    pub random_step: Option<NodeId>,
    /// Choices made while tracing, for a printed plan to show.
    pub notes: Vec<String>,
}

impl Trace {
    pub fn roots(&self) -> impl Iterator<Item = NodeId> {
        self.outputs.iter().copied().chain(self.random_step)
    }
}

/// The node that every op returns after a mistake. Its many axes let `shape()[i]` answer 1.
const POISON: NodeId = 0;
const POISON_SHAPE: [usize; 8] = [1; 8];

impl Graph {
    /// Builds the graph of `body` for inputs of the given types.
    pub(crate) fn trace(
        variables: Arc<Variables>,
        rates: Rates,
        inputs: &[TensorType],
        location: &'static Location<'static>,
        body: impl for<'g> FnOnce(&'g Graph, &[Tensor<'g>]) -> Vec<Tensor<'g>>,
    ) -> Result<Trace> {
        let site = Site { op: "program", location, scope: None, phase: Phase::Forward };
        let context = Context {
            site,
            inside_op: false,
            after: None,
            guard: None,
            example: None,
            unsealed: false,
        };
        let graph = Self {
            variables,
            rates,
            nodes: RefCell::default(),
            rules: RefCell::default(),
            context: RefCell::new(context),
            error: OnceCell::new(),
            random_state: OnceCell::new(),
            serial: Cell::new(0),
            notes: RefCell::default(),
            sealed: RefCell::default(),
            shared: RefCell::default(),
            ranks: Cell::new(1),
            drawing_rank: Cell::new(0),
            is_collective: Cell::new(false),
            shared_batch: Cell::new(None),
        };
        let _poison = graph.push(Op::Placeholder, &[], TensorType::new(DType::F32, POISON_SHAPE));
        let feed = |(i, ty): (usize, &TensorType)| graph.push(Op::Input(i), &[], ty.clone());
        let tensors: Vec<_> = inputs.iter().enumerate().map(feed).collect();
        let outputs = body(&graph, &tensors);
        graph.or_fail(graph.expect_unsealed(&outputs));
        let outputs = outputs.iter().map(|output| output.id).collect();
        let mut notes = graph.notes.take();
        let mut seen = HashSet::new();
        notes.retain(|note| seen.insert(note.clone()));
        let random_step = graph.advance_random_state();
        match graph.error.into_inner() {
            Some(error) => Err(error),
            None => Ok(Trace {
                variables: graph.variables,
                rates,
                nodes: graph.nodes.into_inner(),
                inputs: inputs.to_vec(),
                outputs,
                random_step,
                notes,
            }),
        }
    }

    /// Gives the ops built inside a layer path, which errors and exported graphs show.
    pub fn scope<T>(&self, name: &str, build: impl FnOnce() -> T) -> T {
        let path = match &self.context.borrow().site.scope {
            Some(outer) => format!("{outer}/{name}"),
            None => name.to_owned(),
        };
        self.with(|context| context.site.scope = Some(path.into()), build)
    }

    pub(crate) fn variables(&self) -> &Variables {
        &self.variables
    }

    pub(crate) fn rates(&self) -> Rates {
        self.rates
    }

    pub(crate) fn ranks(&self) -> usize {
        self.ranks.get()
    }

    pub(crate) fn set_ranks(&self, ranks: usize) {
        self.ranks.set(ranks);
    }

    pub(crate) fn drawing_rank(&self) -> usize {
        self.drawing_rank.get()
    }

    pub(crate) fn draw_as_rank(&self, rank: usize) {
        self.drawing_rank.set(rank);
    }

    pub(crate) fn shared_batch(&self) -> Option<SharedBatch> {
        self.shared_batch.get()
    }

    #[cfg(feature = "extract")]
    pub(crate) fn set_shared_batch(&self, batch: SharedBatch) {
        self.shared_batch.set(Some(batch));
    }

    /// Notes that the other ranks will wait for this program. Call it even if the graph has failed,
    /// as they must then be told.
    pub(crate) fn mark_collective(&self) {
        self.is_collective.set(true);
    }

    pub(crate) fn is_collective(&self) -> bool {
        self.is_collective.get()
    }

    /// Appends a node. The caller has checked that `ty` is what `op` gives for these inputs.
    pub(crate) fn push(&self, op: Op, inputs: &[Tensor<'_>], ty: TensorType) -> Tensor<'_> {
        // Waiting for something in a branch does not use its value.
        let used = if op == Op::Group { &[] } else { inputs };
        match self.expect_unsealed(used).and_then(|()| ty.checked()) {
            Ok(ty) if !self.has_failed() => {
                let Context { site, after, guard, example, .. } = self.context();
                let inputs = inputs.iter().map(|input| input.id).collect();
                let mut nodes = self.nodes.borrow_mut();
                nodes.push(Rc::new(Node { op, inputs, ty, after, guard, example, site }));
                self.tensor(nodes.len() - 1)
            }
            Ok(_) => self.poison(),
            Err(error) => self.fail(error),
        }
    }

    /// Appends a node with several results, and an [`Op::Output`] for each.
    pub(crate) fn push_tuple(
        &self,
        op: Op,
        inputs: &[Tensor<'_>],
        results: &[TensorType],
    ) -> (Tensor<'_>, Vec<Tensor<'_>>) {
        let tuple = self.push(op, inputs, TensorType::new(DType::Bool, []));
        let project =
            |(i, ty): (usize, &TensorType)| self.push(Op::Output(i), &[tuple], ty.clone());
        (tuple, results.iter().enumerate().map(project).collect())
    }

    /// Keeps the gradient of a function of so many arguments, for an [`Op::CustomGradient`].
    pub(crate) fn add_rule(&self, arguments: usize, body: Rc<RuleBody>) -> GradientRule {
        let mut rules = self.rules.borrow_mut();
        rules.push(body);
        GradientRule { arguments, index: rules.len() - 1 }
    }

    pub(crate) fn rule_body(&self, rule: GradientRule) -> Rc<RuleBody> {
        Rc::clone(&self.rules.borrow()[rule.index])
    }

    /// Builds one op of the public API: its nodes, and its error, get the caller's location.
    #[track_caller]
    pub(crate) fn op<'g>(
        &'g self,
        name: &'static str,
        build: impl FnOnce() -> Result<Tensor<'g>>,
    ) -> Tensor<'g> {
        let start = self.nodes().len();
        let is_nested = self.context.borrow().inside_op;
        // An op that has nothing to do for this shape still gives the user a new tensor, so that its
        // gradient and its control edges are what they would be for any other shape.
        let fresh = |result: Tensor<'g>| {
            if is_nested || result.id >= start {
                return result;
            }
            self.push(Op::Identity, &[result], result.node().ty.clone())
        };
        self.try_op(name, || build().map(fresh)).unwrap_or_else(|| self.poison())
    }

    /// As [`op`](Self::op), for any result. `None` means that the graph has failed.
    #[track_caller]
    pub(crate) fn try_op<T>(
        &self,
        name: &'static str,
        build: impl FnOnce() -> Result<T>,
    ) -> Option<T> {
        if self.has_failed() {
            return None;
        }
        let result = self.op_at(name, Location::caller(), || self.or_fail(build()));
        if self.has_failed() { None } else { result }
    }

    /// Puts what `build` builds down to this call of the user's, unless it is part of another op.
    pub(crate) fn op_at<T>(
        &self,
        op: &'static str,
        location: &'static Location<'static>,
        build: impl FnOnce() -> T,
    ) -> T {
        let enter = |context: &mut Context| {
            if !context.inside_op {
                context.site.op = op;
                context.site.location = location;
                context.inside_op = true;
            }
        };
        self.with(enter, build)
    }

    /// Runs a closure of the user's from within an op, so that its calls get their own locations.
    pub(crate) fn call_back<T>(&self, closure: impl FnOnce() -> T) -> T {
        self.with(|context| context.inside_op = false, closure)
    }

    /// Runs `build` in a changed context.
    pub(crate) fn with<T>(
        &self,
        change: impl FnOnce(&mut Context),
        build: impl FnOnce() -> T,
    ) -> T {
        let outer = self.context();
        change(&mut self.context.borrow_mut());
        let result = build();
        self.context.replace(outer);
        result
    }

    /// Ends the branch with this guard, which began when the graph had `start` nodes.
    pub(crate) fn seal(&self, start: NodeId, guard: NodeId) {
        let own = self.built_since(start).filter(|tensor| tensor.node().guard == Some(guard));
        self.sealed.borrow_mut().extend(own.map(|tensor| tensor.id));
    }

    /// Lets `build` use the nodes of branches that have ended.
    pub(crate) fn unsealed<T>(&self, build: impl FnOnce() -> T) -> T {
        self.with(|context| context.unsealed = true, build)
    }

    /// Where its branch is not taken, a tensor has no gradient and may not have the right value.
    pub(crate) fn expect_unsealed(&self, tensors: &[Tensor<'_>]) -> Result<()> {
        let sealed = self.sealed.borrow();
        if sealed.is_empty() || self.context.borrow().unsealed {
            return Ok(());
        }
        match tensors.iter().find(|tensor| sealed.contains(&tensor.id)) {
            Some(tensor) => Err(error!(
                InvalidArgument,
                "a {tensor:?} is used outside the branch of `cond` that built it"
            )
            .detail(format_args!("built at {}", tensor.node().site))
            .help("return it from the branch, or build it before the `cond`")),
            None => Ok(()),
        }
    }

    /// Records the user's word that every example uses all of this node.
    pub(crate) fn mark_shared(&self, id: NodeId) {
        self.shared.borrow_mut().insert(id);
    }

    pub(crate) fn is_shared(&self, id: NodeId) -> bool {
        self.shared.borrow().contains(&id)
    }

    pub(crate) fn context(&self) -> Context {
        self.context.borrow().clone()
    }

    /// Records the mistake, unless there was an earlier one.
    pub(crate) fn fail(&self, error: Error) -> Tensor<'_> {
        self.error.get_or_init(|| error.detail(format_args!("at {}", self.context.borrow().site)));
        self.poison()
    }

    /// The value, or else `None` once the mistake has been recorded.
    pub(crate) fn or_fail<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.fail(error)).ok()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.error.get().is_some()
    }

    pub(crate) fn poison(&self) -> Tensor<'_> {
        self.tensor(POISON)
    }

    pub(crate) fn tensor(&self, id: NodeId) -> Tensor<'_> {
        Tensor { graph: self, id }
    }

    pub(crate) fn node(&self, id: NodeId) -> Rc<Node> {
        Rc::clone(&self.nodes.borrow()[id])
    }

    /// Nothing can be built while this is held.
    pub(crate) fn nodes(&self) -> Ref<'_, Vec<Rc<Node>>> {
        self.nodes.borrow()
    }

    /// The tensors built since the graph had `start` nodes.
    pub(crate) fn built_since(&self, start: NodeId) -> impl Iterator<Item = Tensor<'_>> {
        (start..self.nodes().len()).map(|id| self.tensor(id))
    }

    /// Counts the random draws, so that each has a stream of its own.
    pub(crate) fn next_serial(&self) -> usize {
        self.serial.replace(self.serial.get() + 1)
    }

    pub(crate) fn note(&self, line: String) {
        self.notes.borrow_mut().push(line);
    }

    /// The store's `[seed, step]`. A program that asks for it advances the step on each run.
    pub(crate) fn random_state(&self) -> Tensor<'_> {
        self.tensor(*self.random_state.get_or_init(|| {
            let unordered = |context: &mut Context| {
                (context.after, context.guard, context.example) = (None, None, None);
            };
            let state = self.variables.random_state();
            let ty = TensorType::new(DType::I64, [2]);
            self.with(unordered, || self.push(Op::Read(state), &[], ty).id)
        }))
    }

    fn advance_random_state(&self) -> Option<NodeId> {
        let state = self.tensor(*self.random_state.get()?);
        let ty = &state.node().ty;
        let one_step = Array::from_scalars(ty.clone(), [0, 1].into_iter().map(Scalar::Int));
        let one_step = self.push(Op::Constant(Arc::new(one_step)), &[], ty.clone());
        let next = self.push(Op::Binary(Binary::Add), &[state, one_step], ty.clone());
        let assign = Op::Assign(self.variables.random_state(), Update::Replace);
        Some(self.push(assign, &[next], ty.clone()).id)
    }
}

/// An immutable value in a [`Graph`], of a known type and shape.
///
/// Binary ops broadcast as in NumPy, and take an `f64` in place of either tensor. Such a scalar
/// adopts the tensor's type; tensors of different types never mix without a [`cast`](Self::cast).
/// A negative axis counts from the end.
///
/// `/` is for floats, and [`div_trunc`](Self::div_trunc) for integers. A `u8` or `i32` result that does
/// not fit its type fails the run, as does an integer divisor of 0; `i64` wraps. `%` has the sign of its
/// left side, as in Rust. `&`, `|` and `^` take booleans or integers, and `!` booleans.
#[derive(Clone, Copy)]
#[must_use = "a tensor that no output uses is never computed"]
pub struct Tensor<'g> {
    pub(crate) graph: &'g Graph,
    pub(crate) id: NodeId,
}

impl Tensor<'_> {
    pub(crate) fn node(self) -> Rc<Node> {
        self.graph.node(self.id)
    }
}

/// Shows the type and shape, such as `f32[32, 10]`. There is no value until the program runs.
impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.node().ty, f)
    }
}
