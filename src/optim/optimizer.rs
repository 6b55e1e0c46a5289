//! What all optimisers share: state, accumulation, clipping, masks and the assigns.

use std::borrow::Borrow;

use super::buckets::summed_in_buckets;
use super::finite::check_finite;
use super::{OptimizerOptions, Rule, Schedule, Update};
use crate::array::{DType, TensorType};
use crate::error::{Result, ensure, error};
use crate::graph::{Effect, Graph, Tensor, Variable};
use crate::runtime::Store;

/// Updates parameters from their gradients.
///
/// A gradient that is not finite fails the run with [`ErrorKind::NotFinite`](crate::ErrorKind::NotFinite),
/// and changes nothing. A 16-bit parameter is updated in an `f32` master copy, so small steps add up.
///
/// In a store with a [process group](crate::StoreOptions::process_group), it steps by the mean of the
/// ranks' gradients.
///
/// ```
/// use pergrad::optim::{Optimizer, Sgd};
/// use pergrad::{Device, Program, Store};
///
/// let mut store = Store::new(Device::Cpu)?;
/// let w = store.variable("w", 3.0f32)?;
/// let optimizer = Optimizer::with(Sgd::new(), 0.25).build(&mut store, [w])?;
/// let mut step = Program::new(|g, []| {
///     let loss = g.read(w).square();
///     [loss.after([optimizer.minimize(loss)])]
/// });
/// step.run(&mut store, ())?;
/// assert_eq!(store.get(w)?.item::<f32>()?, 1.5);
/// # Ok::<(), pergrad::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Optimizer {
    options: OptimizerOptions,
    parameters: Vec<Variable>,
    states: Vec<State>,
    /// How many times gradients have been given.
    calls: Variable,
    /// For each parameter, how many updates were made while it was frozen.
    skipped: Variable,
}

#[derive(Clone, Debug)]
struct State {
    slots: Vec<Variable>,
    /// The sum of the gradients since the last update, if they accumulate.
    sum: Option<Variable>,
    /// The parameter in `f32`, if it has 16 bits.
    master: Option<Variable>,
}

/// One step of an [`Optimizer`], with figures to log. Those that no output needs cost nothing.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Step<'g> {
    /// The assigns, which an output must wait for.
    pub done: Effect<'g>,
    /// The rate that this step uses, outside any [group](OptimizerOptions::group): an `f64` scalar.
    pub learning_rate: Tensor<'g>,
    /// The joint norm of the gradients before clipping: an `f64` scalar. While they
    /// [accumulate](OptimizerOptions::accumulate), it is that of the part of their mean so far.
    pub gradient_norm: Tensor<'g>,
}

impl OptimizerOptions {
    /// Adds the optimiser's state for `parameters` to the store.
    pub fn build(
        self,
        store: &mut Store,
        parameters: impl IntoIterator<Item: Borrow<Variable>>,
    ) -> Result<Optimizer> {
        let parameters: Vec<_> = parameters.into_iter().map(|item| *item.borrow()).collect();
        self.validate(store, &parameters)?;
        let calls = format!("{}.step", self.name);
        if store.find(&calls).is_some() {
            let error =
                error!(InvalidArgument, "the store already has an optimiser `{}`", self.name);
            return Err(error.help("give each of the others its own with `name`"));
        }
        let calls = store.training_state(&calls, 0i64)?;
        let none_yet = vec![0i64; parameters.len()];
        let skipped = store.training_state(&format!("{}.skipped", self.name), none_yet)?;
        let state = |&parameter: &Variable| {
            let name = store.name(parameter)?.to_owned();
            let dtype = store.thawed_dtype(parameter)?;
            let ty = TensorType::new(dtype.widened(), store.shape(parameter)?);
            let prefix = format!("{}.{name}", self.name);
            let mut slot = |slot: &str| store.training_zeros(&format!("{prefix}.{slot}"), &ty);
            let names = self.groups[self.group_of(parameter)].rule.slots();
            let slots = names.iter().map(|name| slot(name)).collect::<Result<_>>()?;
            let mut state = State { slots, sum: None, master: None };
            if self.accumulate > 1 {
                state.sum = Some(slot("gradient_sum")?);
            }
            if dtype != ty.dtype {
                state.master = Some(store.master_copy(&format!("{prefix}.master"), &ty)?);
            }
            Ok(state)
        };
        let states = parameters.iter().map(state).collect::<Result<_>>()?;
        Ok(Optimizer { options: self, parameters, states, calls, skipped })
    }
}

impl Optimizer {
    /// Starts an optimiser with an update rule and a learning rate. Finish with `build`.
    pub fn with(rule: impl Rule, rate: impl Into<Schedule>) -> OptimizerOptions {
        OptimizerOptions::new(rule, rate.into())
    }

    /// The parameters, in the order that [`apply`](Self::apply) takes their gradients.
    pub fn parameters(&self) -> &[Variable] {
        &self.parameters
    }

    /// Its own state.
    #[cfg(feature = "extract")]
    pub(crate) fn variables(&self) -> Vec<Variable> {
        let mut variables = vec![self.calls, self.skipped];
        for State { slots, sum, master } in &self.states {
            variables.extend(slots.iter().chain(sum).chain(master));
        }
        variables
    }

    /// How many steps it has taken, those before a checkpoint too. Each run of
    /// [`minimize`](Self::minimize) or [`apply`](Self::apply) counts, even one that only accumulates.
    pub fn steps(&self, store: &Store) -> Result<usize> {
        let steps = store.get(self.calls)?.item::<i64>()?;
        let negative = |_| error!(Format, "`{}.step` is {steps}, not a count", self.options.name);
        steps.try_into().map_err(negative)
    }

    /// One step down the gradient of the sum of `loss`.
    #[track_caller]
    pub fn minimize<'g>(&self, loss: Tensor<'g>) -> Effect<'g> {
        self.descend("minimize", loss).done
    }

    /// As [`minimize`](Self::minimize), and also gives the learning rate and the gradient's norm.
    #[track_caller]
    pub fn step<'g>(&self, loss: Tensor<'g>) -> Step<'g> {
        self.descend("step", loss)
    }

    #[track_caller]
    fn descend<'g>(&self, name: &'static str, loss: Tensor<'g>) -> Step<'g> {
        let graph = loss.graph;
        graph.mark_collective();
        let step = graph.try_op(name, || {
            let trainable = self.trainable(graph)?;
            let parameters: Vec<_> =
                trainable.iter().map(|&index| self.parameters[index]).collect();
            let gradients = self.averaged(graph, &trainable, loss.grad(parameters))?;
            Ok(self.step_with(graph, &trainable, gradients))
        });
        step.unwrap_or_else(|| {
            let failed = graph.poison();
            Step { done: failed.into(), learning_rate: failed, gradient_norm: failed }
        })
    }

    /// One step with the given gradients, one for each of [`parameters`](Self::parameters).
    #[track_caller]
    pub fn apply<'g>(&self, graph: &'g Graph, gradients: &[Tensor<'g>]) -> Effect<'g> {
        graph.mark_collective();
        let step = graph.op("apply", || {
            let (count, expected) = (gradients.len(), self.parameters.len());
            ensure!(
                count == expected,
                InvalidArgument,
                "got {count} gradients for {expected} parameters"
            );
            for (&parameter, gradient) in self.parameters.iter().zip(gradients) {
                let info = graph.variables().get(parameter)?;
                let fits = gradient.shape() == info.ty.shape && gradient.dtype().is_float();
                ensure!(
                    fits,
                    Shape,
                    "`{}` is {}, but its gradient is {gradient:?}",
                    info.name,
                    info.ty
                );
            }
            let trainable = self.trainable(graph)?;
            let gradients = trainable.iter().map(|&index| gradients[index]).collect();
            let gradients = self.averaged(graph, &trainable, gradients)?;
            Ok(self.step_with(graph, &trainable, gradients).done.done())
        });
        step.into()
    }

    /// As [`apply`](Self::apply) with its figures, for parameters of which none is frozen.
    #[cfg_attr(not(feature = "extract"), expect(dead_code))]
    pub(crate) fn step_along<'g>(&self, graph: &'g Graph, gradients: Vec<Tensor<'g>>) -> Step<'g> {
        self.step_with(graph, &Vec::from_iter(0..self.parameters.len()), gradients)
    }

    /// As [`apply`](Self::apply), for gradients that every rank has alike.
    #[track_caller]
    pub(crate) fn apply_common<'g>(
        &self,
        graph: &'g Graph,
        gradients: &[Tensor<'g>],
    ) -> Effect<'g> {
        let step = graph.op("apply", || {
            let trainable = self.trainable(graph)?;
            let gradients = trainable.iter().map(|&index| gradients[index]).collect();
            Ok(self.step_with(graph, &trainable, gradients).done.done())
        });
        step.into()
    }

    /// The mean over the ranks of the gradients of the parameters at the positions `chosen`.
    fn averaged<'g>(
        &self,
        graph: &'g Graph,
        chosen: &[usize],
        mut gradients: Vec<Tensor<'g>>,
    ) -> Result<Vec<Tensor<'g>>> {
        if graph.ranks() == 1 {
            return Ok(gradients);
        }
        for (&index, gradient) in chosen.iter().zip(&mut gradients) {
            let dtype = graph.variables().get(self.parameters[index])?.ty.dtype;
            *gradient = gradient.cast(dtype.widened());
        }
        let sums = summed_in_buckets(graph, gradients);
        Ok(sums.into_iter().map(|sum| sum / graph.ranks() as f64).collect())
    }

    /// The positions of the parameters that are not frozen.
    fn trainable(&self, graph: &Graph) -> Result<Vec<usize>> {
        let mut positions = Vec::new();
        for (index, &parameter) in self.parameters.iter().enumerate() {
            if graph.variables().get(parameter)?.trainable {
                positions.push(index);
            }
        }
        if positions.is_empty() {
            return Err(error!(
                InvalidArgument,
                "every one of the optimiser's parameters is frozen"
            )
            .help("thaw some with `Store::set_trainable`"));
        }
        Ok(positions)
    }

    /// Updates the parameters at the positions `chosen`, each of which has one of `gradients`.
    fn step_with<'g>(
        &self,
        g: &'g Graph,
        chosen: &[usize],
        gradients: Vec<Tensor<'g>>,
    ) -> Step<'g> {
        let options = &self.options;
        let calls = g.read(self.calls);
        let period = options.accumulate as f64;
        let due = (options.accumulate > 1).then(|| ((calls + 1.0) % period).eq(0.0));
        let mut effects = vec![self.calls.assign(calls + 1.0)];

        let mut pending = Vec::new();
        for (&index, gradient) in chosen.iter().zip(gradients) {
            let parameter = self.parameters[index];
            let value = g.read(parameter);
            let mask = options.masks.get(&parameter).map(|&mask| g.read(mask));
            let mut gradient = gradient.cast(value.dtype().widened());
            let is_clipped = options.clip_norm.is_some();
            effects.push(check_finite(parameter, gradient, mask, is_clipped));
            if let Some((sum, due)) = self.states[index].sum.zip(due) {
                let total = g.read(sum) + gradient;
                effects.push(sum.assign(due.select(0.0, total)));
                gradient = total / period;
            }
            pending.push(Pending { index, value, gradient, mask });
        }
        let gradient_norm = self.clip(g, &mut pending);

        let skipped = g.read(self.skipped);
        effects.extend(self.count_skipped(skipped, chosen, due));
        let clock = self.clock(calls.div_trunc(period), skipped);
        for pending in pending {
            let allowed = match (due, pending.mask) {
                (Some(due), Some(mask)) => Some(due & mask),
                (due, mask) => due.or(mask),
            };
            for Change { variable, old, new } in self.update(pending, &clock, |it| g.read(it)) {
                let new = allowed.map_or(new, |allowed| allowed.select(new, old));
                // A rule need not use what it replaces, so the order of read and write is made explicit.
                effects.push(variable.assign(new.after([old])));
            }
        }
        Step { done: g.group(effects), learning_rate: clock.rates[0], gradient_norm }
    }

    /// What [`step_along`](Self::step_along) would do to the parameters and their slots, if `read` gave
    /// each variable's value. It assigns nothing, and so can be differentiated.
    #[cfg(feature = "extract")]
    pub(crate) fn changes<'g>(
        &self,
        g: &'g Graph,
        gradients: &[Tensor<'g>],
        read: impl Fn(Variable) -> Tensor<'g>,
    ) -> Vec<Change<'g>> {
        debug_assert!(self.options.accumulate == 1 && self.options.masks.is_empty());
        let mut pending = Vec::new();
        for (index, (&parameter, &gradient)) in self.parameters.iter().zip(gradients).enumerate() {
            pending.push(Pending { index, value: read(parameter), gradient, mask: None });
        }
        let _norm = self.clip(g, &mut pending);
        let clock = self.clock(read(self.calls), read(self.skipped));
        pending.into_iter().flat_map(|pending| self.update(pending, &clock, &read)).collect()
    }

    /// Scales the gradients down to any bound, and returns their norm before that.
    fn clip<'g>(&self, g: &'g Graph, pending: &mut [Pending<'g>]) -> Tensor<'g> {
        let norm = joint_norm(g, pending);
        if let Some(bound) = self.options.clip_norm {
            let scale = (bound / (norm + 1e-6)).minimum(1.0);
            for Pending { gradient, .. } in pending {
                *gradient *= scale.cast(gradient.dtype());
            }
        }
        norm
    }

    fn clock<'g>(&self, updates: Tensor<'g>, skipped: Tensor<'g>) -> Clock<'g> {
        let groups = self.options.groups.iter();
        let rates = groups.map(|group| group.schedule.rate(updates.cast(DType::F64))).collect();
        Clock { rates, steps: (updates - skipped + 1.0).cast(DType::F64) }
    }

    /// Applies the rule to one parameter, and returns the changes to it and to its state.
    fn update<'g>(
        &self,
        Pending { index, value: stored, gradient, .. }: Pending<'g>,
        &Clock { ref rates, steps }: &Clock<'g>,
        read: impl Fn(Variable) -> Tensor<'g>,
    ) -> Vec<Change<'g>> {
        let state = &self.states[index];
        let master = state.master.map(|variable| (variable, read(variable)));
        let value = match master {
            // An entry that is not its master's rounding is new, or has been set or loaded since.
            Some((_, master)) => {
                master.cast(stored.dtype()).eq(stored).select(master, stored.widen())
            }
            None => stored.widen(),
        };
        let old_slots: Vec<_> = state.slots.iter().map(|&slot| read(slot)).collect();
        let mut slots = old_slots.clone();
        let step = steps.at(0, index);
        let group = self.options.group_of(self.parameters[index]);
        let update = Update { value, gradient, rate: rates[group], step, steps: (steps, index) };
        let new = self.options.groups[group].rule.apply(&update, &mut slots);

        let mut changes = Vec::new();
        for ((&variable, old), new) in state.slots.iter().zip(old_slots).zip(slots) {
            changes.push(Change { variable, old, new });
        }
        if let Some((variable, old)) = master {
            changes.push(Change { variable, old, new: new.cast(old.dtype()) });
        }
        let variable = self.parameters[index];
        changes.push(Change { variable, old: stored, new: new.cast(stored.dtype()) });
        changes
    }

    /// Counting what is skipped, and not what is done, costs nothing while no parameter is frozen.
    fn count_skipped<'g>(
        &self,
        skipped: Tensor<'g>,
        chosen: &[usize],
        due: Option<Tensor<'g>>,
    ) -> Option<Effect<'g>> {
        if chosen.len() == self.parameters.len() {
            return None;
        }
        let mut frozen = vec![1i64; self.parameters.len()];
        for &index in chosen {
            frozen[index] = 0;
        }
        let next = skipped + skipped.graph.constant(frozen);
        Some(self.skipped.assign(due.map_or(next, |due| due.select(next, skipped))))
    }
}

/// A parameter that is about to be updated.
struct Pending<'g> {
    /// Its position among the optimiser's parameters.
    index: usize,
    value: Tensor<'g>,
    gradient: Tensor<'g>,
    mask: Option<Tensor<'g>>,
}

/// How far training has come, as the rules see it.
struct Clock<'g> {
    /// Each group's learning rate.
    rates: Vec<Tensor<'g>>,
    /// The number of each parameter's update, counting from 1.
    steps: Tensor<'g>,
}

/// A variable's value before and after an update.
pub(crate) struct Change<'g> {
    pub variable: Variable,
    pub old: Tensor<'g>,
    pub new: Tensor<'g>,
}

/// The gradient, with zeros at the entries that are not updated.
fn unmasked<'g>(gradient: Tensor<'g>, mask: Option<Tensor<'g>>) -> Tensor<'g> {
    mask.map_or(gradient, |mask| mask.select(gradient, 0.0))
}

fn joint_norm<'g>(graph: &'g Graph, pending: &[Pending<'g>]) -> Tensor<'g> {
    // In `f64`, as a square that overflowed would scale every gradient to zero.
    let squares = pending
        .iter()
        .map(|each| unmasked(each.gradient, each.mask).cast(DType::F64).square().sum());
    let total = squares.reduce(|total, square| total + square);
    total.unwrap_or_else(|| graph.zeros(DType::F64, [])).sqrt()
}
