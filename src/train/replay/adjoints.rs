//! The derivatives of some queries' losses by a run's state, and how a step takes them back.
//!
//! A step adds up `sums = Σ weight[i] ∇loss[i]`, and then updates the state from those. Going back, the
//! update gives the adjoint `a` of the sums. One more reverse pass, from the sums with `a` as their
//! cotangent, then gives both the Hessian's product with `a`, for the parameters, and `∇loss[i] · a`, for
//! each example's weight.

use std::collections::BTreeMap;
use std::iter;

use super::timeline::{Checkpoint, Timeline};
use crate::array::{Array, DType};
use crate::autodiff::{GradientSource, differentiate};
use crate::error::Result;
use crate::graph::{Effect, Graph, Op, Tensor, Variable};
use crate::optim::Optimizer;
use crate::runtime::{Program, Store};
use crate::train::descent::PLANS;
use crate::train::network::Network;

/// One query's.
#[derive(Clone)]
pub(super) struct Adjoints {
    /// For each float in the state.
    pub of_state: BTreeMap<Variable, Variable>,
    /// For each parameter's sum of gradients. These last only for a step.
    of_sums: Vec<Variable>,
}

impl Adjoints {
    pub fn new(store: &mut Store, timeline: &Timeline<'_>, query: usize) -> Result<Self> {
        let like = |store: &mut Store, variable: Variable, kind: &str| {
            let name = format!("pergrad.adjoint.{query}.{kind}.{}", store.name(variable)?);
            store.scratch(&name, &store.ty(variable)?.clone())
        };
        let mut of_state = BTreeMap::new();
        for &variable in &timeline.state {
            if store.dtype(variable)?.is_float() {
                of_state.insert(variable, like(store, variable, "state")?);
            }
        }
        let sums = timeline.optimizer.parameters().iter().map(|&it| like(store, it, "sum"));
        Ok(Self { of_state, of_sums: sums.collect::<Result<_>>()? })
    }
}

/// Takes the adjoints of several queries back through a step. They share what does not depend on them.
pub(super) struct Pullback<'a> {
    /// Takes a step's divisor, the state before it, and its sums.
    update: Program<'a, Vec<Array>>,
    /// Takes a micro-batch's draws, weights and rows. Gives each query's derivatives by the weights.
    pub gradient: Program<'a, Vec<Array>>,
    state_len: usize,
}

impl<'a> Pullback<'a> {
    pub fn new(network: &'a Network, timeline: &Timeline<'_>, queries: &[Adjoints]) -> Self {
        let (optimizer, state) = (timeline.optimizer.clone(), timeline.state.clone());
        let own = queries.to_vec();
        let update = Program::dynamic(move |g, inputs| {
            let (before, sums) = inputs[1..].split_at(state.len());
            let before = state.iter().copied().zip(before.iter().copied()).collect();
            vec![g.group(through_update(&optimizer, inputs[0], &before, sums, &own)).done()]
        });
        let (statistics, own) = (timeline.statistics.clone(), queries.to_vec());
        let gradient = Program::dynamic(move |g, inputs| {
            vec![through_gradient(g, network, &statistics, inputs, &own)]
        });
        Self { update, gradient: gradient.keeping(PLANS), state_len: timeline.state.len() }
    }

    /// Goes back through the update that led from `before` to `after`, and sets the store's parameters to
    /// those before it. The learning rate must be that step's.
    pub fn undo_update(
        &mut self,
        store: &mut Store,
        before: &Checkpoint,
        after: &Checkpoint,
    ) -> Result<()> {
        let mut inputs = vec![store.upload(after.divisor)?];
        inputs.extend_from_slice(&before.values[..self.state_len]);
        inputs.extend_from_slice(&after.values[self.state_len..]);
        self.update.run(store, inputs).map(drop)
    }
}

/// What [`Pullback::gradient`] takes. The rows' `weights` go to each of their tokens, if those have their own.
pub(super) fn feeds(
    draws: Array,
    mut weights: Array,
    batch: Vec<Array>,
    by_token: bool,
) -> Result<Vec<Array>> {
    if by_token {
        let shape = batch[batch.len() - 1].shape();
        let rows = weights.as_slice::<f32>()?.iter();
        let each: Vec<_> = rows.flat_map(|&weight| iter::repeat_n(weight, shape[1])).collect();
        weights = Array::new(shape, &each)?;
    }
    Ok([draws, weights].into_iter().chain(batch).collect())
}

fn through_update<'g>(
    optimizer: &Optimizer,
    divisor: Tensor<'g>,
    before: &BTreeMap<Variable, Tensor<'g>>,
    sums: &[Tensor<'g>],
    queries: &[Adjoints],
) -> Vec<Effect<'g>> {
    let g = divisor.graph();
    let means: Vec<_> = sums.iter().map(|&sum| sum / divisor.cast(sum.dtype())).collect();
    let changes = optimizer.changes(g, &means, |variable| before[&variable]);
    let sources = changes.iter().map(|change| change.old).chain(sums.iter().copied());
    let sources: Vec<_> = sources.map(GradientSource::from).collect();

    let mut writes = Vec::new();
    for adjoints in queries {
        let variables: Vec<_> = changes.iter().map(|it| adjoints.of_state[&it.variable]).collect();
        let seeds = changes.iter().zip(&variables).map(|(it, &adjoint)| (it.new, g.read(adjoint)));
        let seeds: Vec<_> = seeds.collect();
        let mut pulled = differentiate(g, &seeds, &sources).into_iter();
        for ((&variable, &(_, later)), earlier) in variables.iter().zip(&seeds).zip(&mut pulled) {
            let earlier = earlier.unwrap_or(later.full_like(0.0));
            // With no weight decay, a parameter's adjoint passes through as it is.
            if earlier.id != later.id {
                writes.push(variable.assign(earlier.after([later])));
            }
        }
        for ((&variable, sum), pulled) in adjoints.of_sums.iter().zip(sums).zip(pulled) {
            writes.push(variable.assign(pulled.unwrap_or(sum.full_like(0.0))));
        }
    }
    writes.extend(optimizer.parameters().iter().map(|it| it.assign(before[it])));
    writes
}

fn through_gradient<'g>(
    g: &'g Graph,
    network: &Network,
    statistics: &[Variable],
    inputs: &[Tensor<'g>],
    queries: &[Adjoints],
) -> Tensor<'g> {
    let (draws, weights, batch) = (inputs[0], inputs[1], &inputs[2..]);
    let losses = network.weighted_losses(g, batch, draws, weights);
    let tracked = assigned_values(g, statistics);
    let parameters = &network.parameters;
    let mut sources: Vec<_> = parameters.iter().map(|&it| GradientSource::from(it)).collect();
    // Only what led up to these sums is ever computed, and not they themselves.
    let sums = differentiate(g, &[(losses, losses.full_like(1.0))], &sources);
    sources.extend(tracked.iter().map(|&(statistic, _)| GradientSource::from(statistic)));
    sources.push(weights.into());

    let mut writes = vec![losses.into()];
    let mut by_weights = Vec::new();
    for adjoints in queries {
        let of_sums = sums.iter().zip(&adjoints.of_sums);
        let mut seeds: Vec<_> =
            of_sums.filter_map(|(&sum, &it)| Some((sum?, g.read(it)))).collect();
        let of_statistics = tracked.iter().map(|(it, new)| (*new, g.read(adjoints.of_state[it])));
        let of_statistics: Vec<_> = of_statistics.collect();
        seeds.extend(&of_statistics);

        let mut pulled = differentiate(g, &seeds, &sources).into_iter();
        for (parameter, product) in parameters.iter().zip(&mut pulled) {
            let adjoint = adjoints.of_state[parameter];
            writes.extend(product.map(|product| adjoint.assign(g.read(adjoint) + product)));
        }
        for (((statistic, _), &(_, later)), earlier) in
            tracked.iter().zip(&of_statistics).zip(&mut pulled)
        {
            let earlier = earlier.unwrap_or(later.full_like(0.0));
            writes.push(adjoints.of_state[statistic].assign(earlier.after([later])));
        }
        by_weights.push(pulled.next().flatten().unwrap_or(weights.full_like(0.0)));
    }
    g.stack(by_weights, 0).cast(DType::F32).after(writes)
}

/// What the graph so far assigns to any of these variables. No gradient passes through an assign itself.
fn assigned_values<'g>(g: &'g Graph, variables: &[Variable]) -> Vec<(Variable, Tensor<'g>)> {
    let assigned = |tensor: Tensor<'g>| {
        let Op::Assign(variable, _) = tensor.node().op else { return None };
        variables.contains(&variable).then(|| (variable, tensor.inputs()[0]))
    };
    g.built_since(0).filter_map(assigned).collect()
}
