//! The walk from outputs back to sources.

use std::collections::HashMap;

use super::Source;
use super::accumulate::accumulate;
use super::rules::{carries_gradient, cotangent};
use crate::error::{Result, ensure, error};
use crate::graph::{Context, GradientRule, Graph, Node, NodeId, Op, Tensor, Variable};

/// The gradient of each source, given outputs and their cotangents. `None` means unconnected.
pub(crate) fn differentiate<'g>(
    graph: &'g Graph,
    outputs: &[(Tensor<'g>, Tensor<'g>)],
    sources: &[Source<'g>],
) -> Vec<Option<Tensor<'g>>> {
    let _span = tracing::debug_span!("differentiate", sources = sources.len()).entered();
    let starts = source_nodes(graph, sources);
    let mut walk = Walk {
        graph,
        active: depending_on(graph, starts.iter().flatten().copied()),
        pending: HashMap::new(),
        totals: HashMap::new(),
    };
    for &(output, seed) in outputs.iter().filter(|(output, _)| walk.active[output.id]) {
        walk.pending.entry(output.id).or_default().push(seed);
    }
    for id in (0..walk.active.len()).rev() {
        if let Some(parts) = walk.pending.remove(&id).filter(|_| !graph.has_failed()) {
            let node = graph.node(id);
            // The gradient's nodes belong to the op that they differentiate, and to its branch.
            let inherit = |context: &mut Context| {
                context.site = node.site.clone();
                context.guard = node.guard.or(context.guard);
            };
            graph.with(inherit, || {
                walk.visit(id, &node, parts).map_err(|error| graph.fail(error)).ok()
            });
        }
    }
    starts.iter().map(|nodes| walk.gradient_of(nodes)).collect()
}

/// The nodes that each source stands for.
fn source_nodes(graph: &Graph, sources: &[Source<'_>]) -> Vec<Vec<NodeId>> {
    let mut reads: HashMap<Variable, Vec<NodeId>> = HashMap::new();
    for (id, node) in graph.nodes().iter().enumerate() {
        if let Op::Read(variable) = node.op {
            reads.entry(variable).or_default().push(id);
        }
    }
    let nodes = |source: &Source<'_>| match source {
        Source::Variable(variable) => reads.get(variable).cloned().unwrap_or_default(),
        Source::Tensor(tensor) => vec![tensor.id],
    };
    sources.iter().map(nodes).collect()
}

/// Marks the nodes that a gradient could flow through on its way to `starts`.
pub(crate) fn depending_on(graph: &Graph, starts: impl Iterator<Item = NodeId>) -> Vec<bool> {
    let nodes = graph.nodes();
    let mut active = vec![false; nodes.len()];
    starts.for_each(|id| active[id] = true);
    for (id, node) in nodes.iter().enumerate() {
        active[id] |= carries_gradient(node) && node.inputs.iter().any(|&input| active[input]);
    }
    active
}

struct Walk<'g> {
    graph: &'g Graph,
    active: Vec<bool>,
    /// The cotangents that have arrived at each node. An empty list is a connected zero.
    pending: HashMap<NodeId, Vec<Tensor<'g>>>,
    totals: HashMap<NodeId, Option<Tensor<'g>>>,
}

impl<'g> Walk<'g> {
    fn visit(&mut self, id: NodeId, node: &Node, parts: Vec<Tensor<'g>>) -> Result<()> {
        let (y, dy) = (self.graph.tensor(id), accumulate(parts));
        self.totals.insert(id, dy);
        if let Op::CustomGradient(rule) = &node.op {
            return self.apply_rule(y, rule);
        }
        for (position, &input) in node.inputs.iter().enumerate() {
            if self.active[input] && carries_gradient(node) {
                self.send(node, input, dy.and_then(|dy| cotangent(y, position, dy)));
            }
        }
        if node.op.is_call() && y.results().any(|result| self.total(result).is_some()) {
            let name = match &node.op {
                Op::Kernel(kernel) => &kernel.entry,
                Op::Host(function) => &function.name,
                _ => unreachable!("only these are calls"),
            };
            return Err(error!(NotDifferentiable, "`{name}` has no gradient rule")
                .help("call it inside `custom_gradient`, or apply `stop_gradient` to its inputs"));
        }
        Ok(())
    }

    fn apply_rule(&mut self, tuple: Tensor<'g>, rule: &GradientRule) -> Result<()> {
        let (node, inputs) = (tuple.node(), tuple.inputs());
        let (arguments, computed) = inputs.split_at(rule.arguments);
        if computed.iter().any(|result| self.active[result.id]) {
            return Err(error!(
                NotDifferentiable,
                "a custom gradient would drop part of a gradient"
            )
            .help("pass every tensor and read that `forward` uses as one of its arguments"));
        }
        let results: Vec<_> = tuple.results().collect();
        let gradients = if results.iter().any(|&result| self.total(result).is_some()) {
            let seed = |&result: &Tensor<'g>| self.total(result).unwrap_or(result.full_like(0.0));
            (rule.body)(arguments, &results, &results.iter().map(seed).collect::<Vec<_>>())
        } else {
            vec![None; arguments.len()]
        };
        for (position, (x, dx)) in arguments.iter().zip(gradients).enumerate() {
            if !self.active[x.id] {
                continue;
            }
            if let Some(dx) = dx {
                let fits = dx.ty() == x.ty();
                ensure!(
                    fits,
                    Shape,
                    "the rule gave {dx:?} for argument {position}, which is {x:?}"
                );
            }
            self.send(&node, x.id, dx.filter(|dx| !dx.is_zeros()));
        }
        Ok(())
    }

    fn total(&self, tensor: Tensor<'g>) -> Option<Tensor<'g>> {
        self.totals.get(&tensor.id).copied().flatten()
    }

    fn send(&mut self, from: &Node, to: NodeId, cotangent: Option<Tensor<'g>>) {
        let target = self.graph.node(to).guard;
        let cotangent = cotangent.map(|value| self.leaving(from.guard, target, value));
        self.pending.entry(to).or_default().extend(cotangent);
    }

    /// Zeroes a cotangent that leaves a branch which was not taken, where it may be NaN.
    fn leaving(&self, from: Option<NodeId>, to: Option<NodeId>, value: Tensor<'g>) -> Tensor<'g> {
        match from {
            Some(guard) if from != to => {
                let masked = || self.graph.tensor(guard).select(value, 0.0);
                self.graph.with(|context| context.guard = to, masked)
            }
            _ => value,
        }
    }

    fn gradient_of(&self, nodes: &[NodeId]) -> Option<Tensor<'g>> {
        let reached: Vec<_> = nodes.iter().filter(|id| self.totals.contains_key(id)).collect();
        let first = self.graph.tensor(**reached.first()?);
        let here = self.graph.context().guard;
        let part =
            |&&id: &&NodeId| Some(self.leaving(self.graph.node(id).guard, here, self.totals[&id]?));
        Some(accumulate(reached.iter().filter_map(part).collect()).unwrap_or(first.full_like(0.0)))
    }
}
