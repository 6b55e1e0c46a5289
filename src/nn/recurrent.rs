//! Recurrent layers, which unroll over time when they are traced.

use std::array::from_fn;
use std::marker::PhantomData;

use super::{Linear, fan_in_uniform, try_layer};
use crate::error::{Result, ensure};
use crate::graph::{Tensor, Variable};
use crate::runtime::Store;

/// PyTorch's `LSTM` with `batch_first=True`.
///
/// ```
/// # use pergrad::{Device, Program, Store, nn::Lstm};
/// # let mut store = Store::new(Device::Cpu)?;
/// let lstm = Lstm::with_layers(2).bidirectional(true).build(&mut store, "lstm", 3, 8)?;
/// let mut program = Program::new(|_, [x]| {
///     let (outputs, [hidden, _cell]) = lstm.forward(x, None);
///     [outputs, hidden]
/// });
/// let [outputs, hidden] = program.run(&mut store, &ndarray::Array3::<f32>::ones([1, 5, 3]))?;
/// assert_eq!([outputs.shape(), hidden.shape()], [[1, 5, 16], [4, 1, 8]]);
/// # Ok::<(), pergrad::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lstm(Stack);

/// PyTorch's `GRU` with `batch_first=True`. It is built and called as an [`Lstm`] is.
#[derive(Clone, Debug)]
pub struct Gru(Stack);

/// The settings of an [`Lstm`] or a [`Gru`]. By default it runs forwards only, and has biases.
#[derive(Clone, Debug)]
#[must_use]
pub struct RecurrentOptions<Layer> {
    layers: usize,
    directions: usize,
    bias: bool,
    layer: PhantomData<Layer>,
}

impl Lstm {
    /// One layer. Adds `{name}.weight_ih_l0`, `{name}.weight_hh_l0`, `{name}.bias_ih_l0` and
    /// `{name}.bias_hh_l0`.
    pub fn new(store: &mut Store, name: &str, inputs: usize, hidden: usize) -> Result<Self> {
        Self::with_layers(1).build(store, name, inputs, hidden)
    }

    /// Starts a stack of layers, each of which reads the outputs of the one before.
    pub fn with_layers(layers: usize) -> RecurrentOptions<Self> {
        RecurrentOptions::new(layers)
    }

    /// Its variables, in PyTorch's order.
    pub fn parameters(&self) -> Vec<Variable> {
        self.0.parameters()
    }

    /// Maps `[batch, time, inputs]` to `[batch, time, directions * hidden]` and the final state.
    ///
    /// A state is the hidden and the cell values, each `[layers * directions, batch, hidden]`.
    /// It starts as `initial`, or as zeros.
    #[track_caller]
    pub fn forward<'g>(
        &self,
        x: Tensor<'g>,
        initial: Option<[Tensor<'g>; 2]>,
    ) -> (Tensor<'g>, [Tensor<'g>; 2]) {
        self.0.forward(x, None, initial, lstm_step)
    }

    /// As [`forward`](Self::forward), for sequences that are padded at the end, with their
    /// `lengths` as integers `[batch]`.
    ///
    /// As with PyTorch's packed sequences, each gives what it would alone, in both directions, and
    /// its outputs at the padding are zeros.
    #[track_caller]
    pub fn forward_padded<'g>(
        &self,
        x: Tensor<'g>,
        lengths: Tensor<'g>,
        initial: Option<[Tensor<'g>; 2]>,
    ) -> (Tensor<'g>, [Tensor<'g>; 2]) {
        self.0.forward(x, Some(lengths), initial, lstm_step)
    }
}

fn lstm_step<'g>(
    from_input: Tensor<'g>,
    from_hidden: Tensor<'g>,
    [_, cell]: [Tensor<'g>; 2],
) -> [Tensor<'g>; 2] {
    let [input_gate, forget_gate, candidate, output_gate] = (from_input + from_hidden).chunks(1);
    let cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh();
    [output_gate.sigmoid() * cell.tanh(), cell]
}

impl Gru {
    /// One layer, whose variables are named as in [`Lstm::new`].
    pub fn new(store: &mut Store, name: &str, inputs: usize, hidden: usize) -> Result<Self> {
        Self::with_layers(1).build(store, name, inputs, hidden)
    }

    /// Starts a stack of layers, each of which reads the outputs of the one before.
    pub fn with_layers(layers: usize) -> RecurrentOptions<Self> {
        RecurrentOptions::new(layers)
    }

    /// Its variables, in PyTorch's order.
    pub fn parameters(&self) -> Vec<Variable> {
        self.0.parameters()
    }

    /// Maps `[batch, time, inputs]` to `[batch, time, directions * hidden]` and the final state.
    ///
    /// A state is `[layers * directions, batch, hidden]`. It starts as `initial`, or as zeros.
    #[track_caller]
    pub fn forward<'g>(
        &self,
        x: Tensor<'g>,
        initial: Option<Tensor<'g>>,
    ) -> (Tensor<'g>, Tensor<'g>) {
        let (outputs, [last]) = self.0.forward(x, None, initial.map(|hidden| [hidden]), gru_step);
        (outputs, last)
    }

    /// As [`forward`](Self::forward), with the `lengths` of [`Lstm::forward_padded`].
    #[track_caller]
    pub fn forward_padded<'g>(
        &self,
        x: Tensor<'g>,
        lengths: Tensor<'g>,
        initial: Option<Tensor<'g>>,
    ) -> (Tensor<'g>, Tensor<'g>) {
        let initial = initial.map(|hidden| [hidden]);
        let (outputs, [last]) = self.0.forward(x, Some(lengths), initial, gru_step);
        (outputs, last)
    }
}

fn gru_step<'g>(
    from_input: Tensor<'g>,
    from_hidden: Tensor<'g>,
    [hidden]: [Tensor<'g>; 1],
) -> [Tensor<'g>; 1] {
    let [input_reset, input_update, input_candidate] = from_input.chunks(1);
    let [hidden_reset, hidden_update, hidden_candidate] = from_hidden.chunks(1);
    let reset = (input_reset + hidden_reset).sigmoid();
    let candidate = (input_candidate + reset * hidden_candidate).tanh();
    [candidate + (input_update + hidden_update).sigmoid() * (hidden - candidate)]
}

impl RecurrentOptions<Lstm> {
    /// Adds the variables of [`Lstm::new`] for each layer, from `_l0` on.
    pub fn build(
        &self,
        store: &mut Store,
        name: &str,
        inputs: usize,
        hidden: usize,
    ) -> Result<Lstm> {
        self.stack(store, name, inputs, hidden, 4).map(Lstm)
    }
}

impl RecurrentOptions<Gru> {
    /// Adds the variables of [`Gru::new`] for each layer, from `_l0` on.
    pub fn build(
        &self,
        store: &mut Store,
        name: &str,
        inputs: usize,
        hidden: usize,
    ) -> Result<Gru> {
        self.stack(store, name, inputs, hidden, 3).map(Gru)
    }
}

impl<Layer> RecurrentOptions<Layer> {
    fn new(layers: usize) -> Self {
        Self { layers, directions: 1, bias: true, layer: PhantomData }
    }

    /// Whether each layer also runs backwards in time, with variables whose names end in `_reverse`.
    pub fn bidirectional(self, bidirectional: bool) -> Self {
        Self { directions: 1 + usize::from(bidirectional), ..self }
    }

    /// Whether it has biases.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    fn stack(
        &self,
        store: &mut Store,
        name: &str,
        inputs: usize,
        hidden: usize,
        gates: usize,
    ) -> Result<Stack> {
        let Self { layers, directions, bias, .. } = *self;
        ensure!(
            layers > 0 && hidden > 0,
            InvalidArgument,
            "`{name}` needs at least one layer and one hidden value, got {layers} and {hidden}"
        );
        let rows = hidden.saturating_mul(gates);
        let mut cells = Vec::new();
        for layer in 0..layers {
            let columns = if layer == 0 { inputs } else { directions * hidden };
            for suffix in &["", "_reverse"][..directions] {
                let mut add = |role: &str, shape: &[usize]| {
                    let name = format!("{name}.{role}_l{layer}{suffix}");
                    store.parameter(&name, shape, fan_in_uniform(hidden))
                };
                let weights =
                    [add("weight_ih", &[rows, columns])?, add("weight_hh", &[rows, hidden])?];
                let mut add_bias = |role| bias.then(|| add(role, &[rows])).transpose();
                cells.push(Cell {
                    input: Linear::from_variables(weights[0], add_bias("bias_ih")?),
                    hidden: Linear::from_variables(weights[1], add_bias("bias_hh")?),
                });
            }
        }
        Ok(Stack { cells, directions, inputs, hidden })
    }
}

/// The weights of one layer in one direction.
#[derive(Clone, Copy, Debug)]
struct Cell {
    input: Linear,
    hidden: Linear,
}

/// The next state, from the projections of the input and of the hidden values, and the state.
/// A state's first part is its hidden values.
type Step<'g, const N: usize> = fn(Tensor<'g>, Tensor<'g>, [Tensor<'g>; N]) -> [Tensor<'g>; N];

#[derive(Clone, Debug)]
struct Stack {
    /// By layer, and then by direction.
    cells: Vec<Cell>,
    directions: usize,
    inputs: usize,
    hidden: usize,
}

impl Stack {
    fn parameters(&self) -> Vec<Variable> {
        let variables = |&Cell { input, hidden }: &Cell| {
            [input.weight, hidden.weight].into_iter().chain(input.bias).chain(hidden.bias)
        };
        self.cells.iter().flat_map(variables).collect()
    }

    #[track_caller]
    fn forward<'g, const N: usize>(
        &self,
        x: Tensor<'g>,
        lengths: Option<Tensor<'g>>,
        initial: Option<[Tensor<'g>; N]>,
        step: Step<'g, N>,
    ) -> (Tensor<'g>, [Tensor<'g>; N]) {
        let graph = x.graph;
        let results = try_layer(self.cells[0].input.weight, x, || {
            let initial = self.initial_state(x, initial)?;
            // Time goes first, so that each step's slice is contiguous.
            let mut sequence = x.transpose(0, 1);
            let mut finals = Vec::new();
            let is_real = lengths.map(|lengths| real_steps(x, lengths)).transpose()?;
            if let Some(is_real) = is_real {
                // Padding may hold anything, and NaN there would reach the weights' gradients.
                sequence = is_real.select(sequence, 0.0);
            }
            for layer in self.cells.chunks(self.directions) {
                let mut outputs = Vec::new();
                for (direction, cell) in layer.iter().enumerate() {
                    let state = initial.map(|part| part.at(0, finals.len()));
                    let (output, last) =
                        cell.unroll(sequence, is_real, state, direction == 1, step)?;
                    outputs.push(output);
                    finals.push(last);
                }
                sequence = graph.concat(outputs, -1);
            }
            let stacked = |part: usize| graph.stack(finals.iter().map(|state| state[part]), 0);
            Ok((sequence.transpose(0, 1), from_fn(stacked)))
        });
        results.unwrap_or((graph.poison(), [graph.poison(); N]))
    }

    /// Checks the arguments of [`forward`](Self::forward).
    fn initial_state<'g, const N: usize>(
        &self,
        x: Tensor<'g>,
        given: Option<[Tensor<'g>; N]>,
    ) -> Result<[Tensor<'g>; N]> {
        x.expect_float()?;
        ensure!(
            x.rank() == 3 && x.extent(1) > 0 && x.extent(2) == self.inputs,
            Shape,
            "expected [batch, time, {}] with at least one time step, got {x:?}",
            self.inputs
        );
        let shape = [self.cells.len(), x.extent(0), self.hidden];
        let state = given.unwrap_or_else(|| [x.graph.zeros(x.dtype(), shape); N]);
        for part in state {
            x.expect_same_dtype(part)?;
            ensure!(
                part.shape() == shape,
                Shape,
                "expected a state [layers * directions, batch, hidden] of {shape:?}, got {part:?}"
            );
        }
        Ok(state)
    }
}

/// Which steps of `x` are not padding: `[time, batch, 1]`.
fn real_steps<'g>(x: Tensor<'g>, lengths: Tensor<'g>) -> Result<Tensor<'g>> {
    let [batch, time, _] = x.dims();
    ensure!(lengths.shape() == [batch], Shape, "expected lengths [{batch}], got {lengths:?}");
    let lengths = lengths.checked(time + 1, "length")?;
    Ok(x.graph.arange(time).unsqueeze(1).lt(lengths).unsqueeze(2))
}

impl Cell {
    /// Runs over `[time, batch, inputs]`, and returns `[time, batch, hidden]` and the last state.
    fn unroll<'g, const N: usize>(
        &self,
        sequence: Tensor<'g>,
        is_real: Option<Tensor<'g>>,
        mut state: [Tensor<'g>; N],
        backwards: bool,
        step: Step<'g, N>,
    ) -> Result<(Tensor<'g>, [Tensor<'g>; N])> {
        // Only the hidden values' product has to wait for the step before.
        let projected = self.input.project(sequence)?;
        let mut outputs = vec![state[0]; sequence.extent(0)];
        for count in 0..outputs.len() {
            let time = if backwards { outputs.len() - 1 - count } else { count };
            let next = step(projected.at(0, time), self.hidden.project(state[0])?, state);
            state = match is_real {
                Some(is_real) => {
                    from_fn(|part| is_real.at(0, time).select(next[part], state[part]))
                }
                None => next,
            };
            outputs[time] = state[0];
        }
        let outputs = sequence.graph.stack(outputs, 0);
        Ok((is_real.map_or(outputs, |is_real| is_real.select(outputs, 0.0)), state))
    }
}
