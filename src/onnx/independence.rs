//! The check that no example's result depends on another example.
//!
//! Per-example gradients are traced on a batch of one, which would hide any such dependence. So the model
//! is also traced on a batch of several, and each element's owner is followed to the outputs.

use std::collections::HashMap;

use super::fold::{Values, collected};
use super::model::Model;
use super::owners::{Owner, Owners, Place, Tracker};
use crate::array::{Array, Scalar, TensorType};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::graph::{NodeId, Op, Tensor, Variables, reachable};
use crate::runtime::{Program, Store};

/// The examples in the batch that is followed, unless the file fixes another number.
pub const PROBE_BATCH: usize = 3;
/// Confirms a finding that may be due to some other axis having that extent.
const SECOND_PROBE_BATCH: usize = 5;

/// How an output of a batch holds its examples.
#[derive(Clone, Debug)]
pub enum Layout {
    /// With the shape that the output has for one example.
    Apart(Place, Vec<usize>),
    /// It is the same whatever the examples are, or nothing is known of it.
    Unknown,
    /// One number, the sum or mean of one for each example.
    Pooled,
    Interacting(Error),
}

/// What is known of one node.
#[derive(Clone)]
struct Finding {
    owners: Owners,
    /// The first node on the way here that combined examples.
    mixed_at: Option<NodeId>,
    /// The node that put the examples out of order, if they are.
    moved_at: Option<NodeId>,
}

/// The result of following a batch through a model.
pub struct Survey {
    pub layouts: Vec<Layout>,
    /// The indices that only a run can give. Until they are known, the layouts may be wrong.
    pub guessed: Vec<NodeId>,
}

impl Model {
    /// Refuses a model whose first output, for one example, depends on the other examples.
    ///
    /// `shapes` are those of one example of each input, without the batch axis. The output may be the
    /// sum or the mean of the examples' losses.
    pub(crate) fn check_independent(&self, store: &mut Store, shapes: &[Vec<usize>]) -> Result<()> {
        self.check_count(shapes.len())?;
        let (baked, mut observed) = (self.baked_batch(store.variables(), shapes)?, HashMap::new());
        loop {
            let survey = self.survey(store.variables(), shapes, baked, &observed)?;
            if survey.guessed.is_empty() {
                return match &survey.layouts[0] {
                    Layout::Interacting(error) => Err(error.clone()),
                    _ => Ok(()),
                };
            }
            let types = self.input_types(shapes, baked.unwrap_or(PROBE_BATCH))?;
            let values = self.observe(store, &types, &survey.guessed)?;
            observed.extend(survey.guessed.into_iter().zip(values));
        }
    }

    /// Traces a batch in a graph of its own, and finds how each output holds the examples.
    pub(super) fn survey(
        &self,
        variables: &Variables,
        shapes: &[Vec<usize>],
        baked: Option<usize>,
        observed: &HashMap<NodeId, Values>,
    ) -> Result<Survey> {
        let of_size = |size: usize| {
            let most = usize::from(u16::MAX);
            ensure!(size <= most, Shape, "the file's batch of {size} is above the limit of {most}");
            let (mut tracker, mut survey) = (Tracker::default(), None);
            tracker.observed.clone_from(observed);
            let traced = self.rehearse(variables, shapes, size, |inputs, outputs| {
                survey = Some(self.follow(inputs, outputs, size, baked == Some(1), tracker));
            });
            // A file that is fixed to one example is followed as far as it takes several.
            match survey {
                Some(survey) if traced.is_ok() || baked == Some(1) => survey,
                _ => Err(traced.expect_err("a trace that began calls its closure")),
            }
        };
        let survey = of_size(baked.filter(|&baked| baked > 1).unwrap_or(PROBE_BATCH))?;
        match survey.layouts[0] {
            Layout::Interacting(_) if baked == Some(1) => of_size(SECOND_PROBE_BATCH),
            _ => Ok(survey),
        }
    }

    /// `outputs` is `None` if the trace failed part of the way.
    fn follow<'g>(
        &self,
        inputs: &[Tensor<'g>],
        outputs: Option<Vec<Tensor<'g>>>,
        size: usize,
        is_for_one: bool,
        mut tracker: Tracker,
    ) -> Result<Survey> {
        let g = inputs[0].graph;
        let count = g.nodes().len();
        let live = match &outputs {
            Some(outputs) => reachable(&g.nodes(), outputs.iter().map(|output| output.id)),
            None => vec![true; count],
        };
        let mut findings: HashMap<NodeId, Finding> = HashMap::new();
        for (input, axis) in inputs.iter().zip(&self.batching.axes) {
            let rank = input.rank();
            let owners =
                axis.map_or(Owners::nobody(rank), |axis| Owners::of_batch(rank, axis, size));
            findings.insert(input.id, Finding { owners, mixed_at: None, moved_at: None });
        }
        for tensor in (0..count).filter(|&id| live[id]).map(|id| g.tensor(id)) {
            if !findings.contains_key(&tensor.id) {
                let finding = find(tensor, &findings, &mut tracker, size);
                let located = |error: Error| error.detail(format_args!("in {}", place_of(tensor)));
                findings.insert(tensor.id, finding.map_err(located)?);
            }
        }

        let layouts = match outputs {
            Some(outputs) if !is_for_one => {
                outputs.iter().map(|&y| self.layout(y, &findings[&y.id], size)).collect()
            }
            outputs => {
                let mut layouts = vec![Layout::Unknown; self.document.graph.outputs.len()];
                let last = outputs.map_or(0..count, |outputs| outputs[0].id..outputs[0].id + 1);
                let mixed =
                    last.map(|id| &findings[&id]).filter(|it| it.owners.contains(Owner::Mixed));
                let mut culprits = mixed.filter_map(|it| it.mixed_at).map(|id| g.tensor(id));
                if let Some(culprit) = culprits.find(|&it| self.combines_the_batch_alone(it, size))
                {
                    layouts[0] = Layout::Interacting(self.interaction(Some(culprit), None));
                }
                tracker.guessed.clear();
                layouts
            }
        };
        tracker.guessed.sort_unstable();
        tracker.guessed.dedup();
        Ok(Survey { layouts, guessed: tracker.guessed })
    }

    /// A file that is fixed to one example may mix a larger batch only because its shapes are fixed too.
    /// But a reduction or a product over the batch axis and nothing else is the model's own doing.
    fn combines_the_batch_alone(&self, culprit: Tensor<'_>, size: usize) -> bool {
        let squeezes_all = |node: &super::proto::Node| {
            node.is("Squeeze") && node.inputs.len() == 1 && node.attributes.is_empty()
        };
        let x = culprit.inputs()[0];
        let over_batch = match culprit.node().op {
            Op::Reduce(_, axis) => {
                x.extent(axis) == size || place_of(culprit).contains("BatchNormalization")
            }
            Op::MatMul { .. } => {
                x.extent(x.rank() - 2) == size && culprit.extent(x.rank() - 1) == size
            }
            _ => false,
        };
        over_batch && !self.document.graph.nodes.iter().any(squeezes_all)
    }

    fn layout(&self, y: Tensor<'_>, finding: &Finding, size: usize) -> Layout {
        let Finding { owners, mixed_at, moved_at } = finding;
        if owners.is_nobody() {
            return Layout::Unknown;
        }
        if owners.contains(Owner::Pooled) && y.numel() == 1 {
            return Layout::Pooled;
        }
        match owners.place(size) {
            Some(place) => {
                Layout::Apart(place, y.shape_with(place.axis, y.extent(place.axis) / size))
            }
            None => {
                let [mixed_at, moved_at] =
                    [mixed_at, moved_at].map(|it| it.map(|id| y.graph.tensor(id)));
                Layout::Interacting(self.interaction(mixed_at, moved_at))
            }
        }
    }

    fn interaction(&self, mixed_at: Option<Tensor<'_>>, moved_at: Option<Tensor<'_>>) -> Error {
        let mut error = error!(
            ExamplesInteract,
            "the examples of a batch interact in this model, so none has a gradient of its own"
        );
        let places = [(moved_at, "they change places"), (mixed_at, "they first mix")];
        for (tensor, what) in places.into_iter().filter_map(|(at, what)| Some((at?, what))) {
            error = error.detail(format_args!("{what} in {}", place_of(tensor)));
        }
        if mixed_at.is_some_and(|tensor| place_of(tensor).contains("BatchNormalization")) {
            return error.help(
                "BatchNorm in training mode takes its statistics over the batch: call `model.eval()` \
                 before exporting, or use GroupNorm",
            );
        }
        let (port, axis) = (&self.inputs[0], self.batching.axes[0].unwrap_or(0));
        error.help(format_args!(
            "take that step out of the model; or, if the batch is not axis {axis} of `{}`, {port}, \
             name the right axis `batch` in `dynamic_shapes` or `dynamic_axes`",
            port.name
        ))
    }

    /// The values that some index tensors have in a run on made-up examples.
    fn observe(
        &self,
        store: &mut Store,
        types: &[TensorType],
        wanted: &[NodeId],
    ) -> Result<Vec<Values>> {
        // Tracing repeats itself exactly, so the nodes have the same ids.
        let mut program = Program::dynamic(|g, inputs| {
            g.try_op("forward", || self.trace(g, inputs));
            wanted.iter().map(|&id| g.tensor(id)).collect()
        });

        // Ones make a mask that hides nothing, and zeros fit a table of any size.
        let mut run = |integer: i64| {
            let made_up = |ty: &TensorType| {
                let mut array = Array::zeros(ty.dtype, &ty.shape)?;
                array.fill_with(|position| match ty.dtype.is_float() {
                    true => Scalar::Float(0.5 + 0.5 * (position as f64).sin()),
                    false => Scalar::Int(integer),
                });
                Ok(array)
            };
            program.run(store, &types.iter().map(made_up).collect::<Result<Vec<_>>>()?[..])
        };
        let arrays = match run(1) {
            Err(error) if error.kind() == ErrorKind::OutOfRange => run(0),
            result => result,
        };
        let arrays =
            arrays.map_err(|error| error.detail("while checking that examples do not interact"))?;
        let values = |array: &Array| Some(collected(array.shape(), array.scalars())?.into_shared());
        Ok(arrays.iter().filter_map(values).collect())
    }
}

fn find(
    tensor: Tensor<'_>,
    findings: &HashMap<NodeId, Finding>,
    tracker: &mut Tracker,
    size: usize,
) -> Result<Finding> {
    let node = tensor.node();
    if let Op::Output(index) = node.op {
        let tuple = tensor.graph.node(node.inputs[0]);
        if let Op::CustomGradient(rule) = &tuple.op {
            return Ok(findings[&tuple.inputs[rule.arguments + index]].clone());
        }
    }
    let inputs = if node.op.is_tuple() { &[] } else { &node.inputs[..] };
    let inputs: Vec<_> = inputs.iter().map(|input| &findings[input]).collect();
    let owners = tracker.owners(tensor, &inputs.iter().map(|it| &it.owners).collect::<Vec<_>>())?;
    let earliest = |at: fn(&Finding) -> Option<NodeId>| inputs.iter().filter_map(|it| at(it)).min();
    let (mut mixed_at, mut moved_at) = (None, None);
    if owners.contains(Owner::Mixed) || owners.contains(Owner::Pooled) {
        (mixed_at, moved_at) =
            (earliest(|it| it.mixed_at).or(Some(tensor.id)), earliest(|it| it.moved_at));
    } else if !owners.is_nobody() && owners.place(size).is_none() {
        let moves =
            matches!(node.op, Op::Slice { .. } | Op::Concat { .. } | Op::Gather | Op::ScatterAdd);
        moved_at = earliest(|it| it.moved_at).or(moves.then_some(tensor.id));
    }
    Ok(Finding { owners, mixed_at, moved_at })
}

/// The ONNX node that built a tensor.
fn place_of(tensor: Tensor<'_>) -> String {
    tensor.node().site.scope.as_deref().unwrap_or("the model").to_owned()
}
