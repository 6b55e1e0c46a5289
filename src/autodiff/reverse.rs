//! The walk from outputs back to sources.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::accumulate::accumulate;
use super::rules::{carries_gradient, cotangent};
use super::{GradientSource, fused};
use crate::error::{Result, ensure, error};
use crate::graph::{
    Context, Fused, GradientRule, Graph, Node, NodeId, Op, Phase, Site, Tensor, Variable,
};

/// The gradient of each source, given outputs and their cotangents. `None` means unconnected.
pub(crate) fn differentiate<'g>(
    graph: &'g Graph,
    outputs: &[(Tensor<'g>, Tensor<'g>)],
    sources: &[GradientSource<'g>],
) -> Vec<Option<Tensor<'g>>> {
    let _span = tracing::debug_span!("differentiate", sources = sources.len()).entered();
    let Paths { active, starts } =
        Paths::new(graph, outputs.iter().map(|(output, _)| output.id), sources);
    let mut walk = Walk { graph, active, pending: BTreeMap::new(), totals: HashMap::new() };
    for &(output, seed) in outputs.iter().filter(|(output, _)| walk.active.contains(&output.id)) {
        walk.pending.entry(output.id).or_default().push(seed);
    }
    graph.unsealed(|| {
        while !graph.has_failed()
            && let Some((id, parts)) = walk.pending.pop_last()
        {
            let node = graph.node(id);
            // The gradient's nodes belong to the op that they differentiate, and to its branch.
            let inherit = |context: &mut Context| {
                context.site = Site { phase: Phase::Backward, ..node.site.clone() };
                context.guard = node.guard.or(context.guard);
            };
            graph.with(inherit, || graph.or_fail(walk.visit(id, &node, parts)));
        }
        starts.iter().map(|nodes| walk.gradient_of(nodes)).collect()
    })
}

/// Where a gradient could flow from some outputs to some sources.
pub(crate) struct Paths {
    /// The nodes on the way.
    pub active: HashSet<NodeId>,
    /// The nodes that each source stands for.
    starts: Vec<Vec<NodeId>>,
}

impl Paths {
    /// Looks no further than it must, so that many small gradients in a large graph stay cheap.
    pub fn new(
        graph: &Graph,
        outputs: impl Iterator<Item = NodeId>,
        sources: &[GradientSource<'_>],
    ) -> Self {
        let nodes = graph.nodes();
        let earliest = |source: &GradientSource<'_>| match source {
            GradientSource::Variable(_) => 0,
            GradientSource::Tensor(tensor) => tensor.id,
        };
        let first = sources.iter().map(earliest).min().unwrap_or(NodeId::MAX);
        let mut ancestors = Vec::new();
        let mut frontier: BTreeSet<_> = outputs.collect();
        while let Some(id) = frontier.pop_last().filter(|&id| id >= first) {
            ancestors.push(id);
            if carries_gradient(&nodes[id]) {
                frontier.extend(&nodes[id].inputs);
            }
        }
        ancestors.reverse();

        let mut reads: HashMap<Variable, Vec<NodeId>> = HashMap::new();
        for &id in &ancestors {
            if let Op::Read(variable) = nodes[id].op {
                reads.entry(variable).or_default().push(id);
            }
        }
        let stands_for = |source: &GradientSource<'_>| match source {
            GradientSource::Variable(variable) => reads.get(variable).cloned().unwrap_or_default(),
            GradientSource::Tensor(tensor) => vec![tensor.id],
        };
        let starts: Vec<_> = sources.iter().map(stands_for).collect();
        let mut active: HashSet<_> = starts.iter().flatten().copied().collect();
        for id in ancestors {
            let node = &nodes[id];
            if carries_gradient(node) && node.inputs.iter().any(|input| active.contains(input)) {
                active.insert(id);
            }
        }
        Self { active, starts }
    }
}

struct Walk<'g> {
    graph: &'g Graph,
    active: HashSet<NodeId>,
    /// The cotangents that have arrived at each node. An empty list is a connected zero.
    pending: BTreeMap<NodeId, Vec<Tensor<'g>>>,
    totals: HashMap<NodeId, Option<Tensor<'g>>>,
}

impl<'g> Walk<'g> {
    fn visit(&mut self, id: NodeId, node: &Node, parts: Vec<Tensor<'g>>) -> Result<()> {
        let y = self.graph.tensor(id);
        let dy = accumulate(parts);
        self.totals.insert(id, dy);
        if let Op::CustomGradient(rule) = &node.op {
            return self.apply_rule(y, rule);
        }
        if let Op::Fused(fused) = node.op {
            self.apply_fused_rule(y, fused);
            return Ok(());
        }
        let mut start = 0;
        for (position, &input) in node.inputs.iter().enumerate() {
            if self.active.contains(&input) && carries_gradient(node) {
                self.send(node, input, dy.and_then(|dy| cotangent(y, position, start, dy)));
            }
            if let Op::Concat { axis } = node.op {
                start += self.graph.tensor(input).extent(axis);
            }
        }
        if let Some(name) = node.op.callee()
            && y.results().any(|result| self.total(result).is_some())
        {
            return Err(error!(NotDifferentiable, "`{name}` has no gradient rule")
                .help("call it inside `custom_gradient`, or apply `stop_gradient` to its inputs"));
        }
        Ok(())
    }

    fn apply_fused_rule(&mut self, tuple: Tensor<'g>, op: Fused) {
        let node = tuple.node();
        let seeds: Vec<_> = tuple.results().map(|result| self.total(result)).collect();
        let is_wanted = |x: Tensor<'g>| self.active.contains(&x.id);
        let gradients = fused::cotangents(differentiate, op, tuple, &seeds, is_wanted);
        for (position, &input) in node.inputs.iter().enumerate() {
            if self.active.contains(&input) {
                self.send(&node, input, gradients.get(position).copied().flatten());
            }
        }
    }

    fn apply_rule(&mut self, tuple: Tensor<'g>, rule: &GradientRule) -> Result<()> {
        let (node, inputs) = (tuple.node(), tuple.inputs());
        let (arguments, computed) = inputs.split_at(rule.arguments);
        if computed.iter().any(|result| self.active.contains(&result.id)) {
            return Err(error!(
                NotDifferentiable,
                "a custom gradient would drop part of a gradient"
            )
            .help("pass every tensor and read that `forward` uses as one of its arguments"));
        }
        let results: Vec<_> = tuple.results().collect();
        let gradients = if results.iter().any(|&result| self.total(result).is_some()) {
            let seed = |&result: &Tensor<'g>| self.total(result).unwrap_or(result.full_like(0.0));
            let body = tuple.graph.rule_body(*rule);
            body(arguments, &results, &results.iter().map(seed).collect::<Vec<_>>())
        } else {
            vec![None; arguments.len()]
        };
        for (position, (x, dx)) in arguments.iter().zip(gradients).enumerate() {
            if !self.active.contains(&x.id) {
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

    /// The sum of the cotangents of a source's nodes. `None` if the walk reached none of them.
    fn gradient_of(&self, nodes: &[NodeId]) -> Option<Tensor<'g>> {
        let &first_reached = nodes.iter().find(|id| self.totals.contains_key(id))?;
        let here = self.graph.context().guard;
        let mut parts = Vec::new();
        for &id in nodes {
            if let Some(total) = self.total(self.graph.tensor(id)) {
                parts.push(self.leaving(self.graph.node(id).guard, here, total));
            }
        }
        Some(accumulate(parts).unwrap_or(self.graph.tensor(first_reached).full_like(0.0)))
    }
}
