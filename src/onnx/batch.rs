//! Where a model's batch is, and how to run it on one example.

use std::collections::HashMap;

use super::file::{Extent, Port};
use super::independence::Layout;
use super::model::Model;
use super::one_row::first_example;
use super::owners::Place;
use crate::array::DType;
use crate::error::{Result, ensure, error};
use crate::graph::{Graph, Tensor};

#[derive(Clone, Debug)]
pub struct Batching {
    /// Each input's batch axis. An input with none is given whole with each example.
    pub axes: Vec<Option<usize>>,
    /// The batch size, if the file allows only one.
    pub fixed: Option<usize>,
}

/// What one example gives to one input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ExampleInput {
    pub name: String,
    pub dtype: DType,
    /// Without the batch axis. `None` is any extent.
    pub shape: Vec<Option<usize>>,
}

impl Batching {
    /// The batch is the axis that is named so, and otherwise the first.
    pub fn new(inputs: &[Port]) -> Self {
        let named = inputs.iter().find_map(|port| Some((port, named_axis(port)?)));
        let first = || Some((inputs.iter().find(|port| !port.extents().is_empty())?, 0));
        match named.or_else(first) {
            Some((port, axis)) => Self::following(inputs, port, axis),
            None => Self { axes: vec![None; inputs.len()], fixed: Some(1) },
        }
    }

    /// Finds in each input the axis that goes with one axis of `model`.
    pub fn following(inputs: &[Port], model: &Port, axis: usize) -> Self {
        let batch = &model.extents()[axis];
        let own_axis = |port: &Port| {
            let extents = port.extents();
            let at = |axis: usize| (extents.get(axis) == Some(batch)).then_some(axis);
            let same = at(axis).or_else(|| (0..extents.len()).find_map(at));
            // The older exporter makes up a name for each axis of each input.
            let first = extents.first().filter(|first| match first {
                Extent::Fixed(extent) => *extent == 1,
                symbolic => !model.extents().contains(symbolic),
            });
            named_axis(port).or(same).or(first.map(|_| 0))
        };
        let axes: Vec<_> = inputs.iter().map(own_axis).collect();
        let fixed =
            inputs.iter().zip(&axes).find_map(|(port, &axis)| port.extents()[axis?].fixed());
        Self { axes, fixed }
    }

    pub fn size_of(&self, inputs: &[Tensor<'_>]) -> Option<usize> {
        inputs.iter().zip(&self.axes).find_map(|(x, &axis)| Some(x.extent(axis?)))
    }

    /// The shape of an input for `size` examples of this shape.
    pub fn batched(&self, position: usize, example: &[usize], size: usize) -> Vec<usize> {
        let mut shape = example.to_vec();
        if let Some(axis) = self.axes[position] {
            shape.insert(axis.min(shape.len()), size);
        }
        shape
    }
}

fn named_axis(port: &Port) -> Option<usize> {
    port.extents().iter().position(|extent| {
        let Extent::Symbolic(name) = extent else { return false };
        // An old exporter's made-up names begin with the input's own, which may be `batch`.
        let name = name.to_lowercase();
        name.contains("batch") && !name.contains("_dynamic_axes_") || matches!(&*name, "b" | "bs")
    })
}

impl Model {
    pub(crate) fn example_inputs(&self) -> Vec<ExampleInput> {
        let describe = |(port, &batch): (&Port, &Option<usize>)| {
            let own = port.extents().iter().enumerate().filter(|&(axis, _)| Some(axis) != batch);
            ExampleInput {
                name: port.name.clone(),
                dtype: self.precision.outside(port.dtype),
                shape: own.map(|(_, extent)| extent.fixed()).collect(),
            }
        };
        self.inputs.iter().zip(&self.batching.axes).map(describe).collect()
    }

    /// The outputs for one example, whatever batch the file has and wherever it has it.
    ///
    /// Inputs and outputs are `[1, ..]`, but a loss may be a scalar.
    #[track_caller]
    pub(crate) fn forward_example<'g>(&self, inputs: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
        self.as_op(inputs, |g| {
            let single = inputs.iter().all(|x| x.rank() > 0 && x.extent(0) == 1);
            ensure!(single, Shape, "expected one example, got {inputs:?}");
            let example: Vec<_> = inputs.iter().map(|x| x.squeeze(0)).collect();
            let batch_first = |(y, place): (Tensor<'g>, Option<Place>)| match place {
                Some(Place { axis, .. }) if y.extent(axis) == 1 => y.move_axis(axis, 0),
                _ if y.rank() == 0 => y,
                _ => y.unsqueeze(0),
            };
            Ok(self.trace_example(g, &example)?.into_iter().map(batch_first).collect())
        })
    }

    /// A batch of another size than the file's, as one example vectorised.
    pub(super) fn forward_each<'g>(
        &self,
        g: &'g Graph,
        inputs: &[Tensor<'g>],
    ) -> Result<Vec<Tensor<'g>>> {
        let size = self.batching.size_of(inputs).unwrap_or(1);
        let stacked = |(x, axis): (&Tensor<'g>, &Option<usize>)| match *axis {
            Some(axis) if axis < x.rank() => x.move_axis(axis, 0),
            _ => x.broadcast_to([vec![size], x.shape()].concat()),
        };
        let batch: Vec<_> = inputs.iter().zip(&self.batching.axes).map(stacked).collect();
        let mut places = Vec::new();
        let outputs = g.vectorized(&batch, |example| {
            let outputs;
            (outputs, places) = self.trace_example(g, example)?.into_iter().unzip();
            Ok(outputs)
        })?;
        let in_place = |(y, place): (Tensor<'g>, Option<Place>)| {
            let Some(Place { axis, inner }) = place else { return y };
            let mut shape = y.shape();
            shape.splice(axis + 1..=axis + 1, [y.extent(axis + 1) / inner, inner]);
            y.reshape(shape).move_axis(0, axis + 1).merge_axes(axis, axis + 3)
        };
        Ok(outputs.into_iter().zip(places).map(in_place).collect())
    }

    /// The outputs of a batch of one in the file's layout, and where the batch is in each.
    fn trace_example<'g>(
        &self,
        g: &'g Graph,
        example: &[Tensor<'g>],
    ) -> Result<Vec<(Tensor<'g>, Option<Place>)>> {
        let shapes: Vec<_> = example.iter().map(|x| x.shape()).collect();
        let size = self.batching.fixed.unwrap_or(1);
        let copies = |(position, x): (usize, &Tensor<'g>)| {
            let [one, all] =
                [1, size].map(|size| self.batching.batched(position, &x.shape(), size));
            x.reshape(one).broadcast_to(all)
        };
        let outputs = self.trace(g, &example.iter().enumerate().map(copies).collect::<Vec<_>>())?;
        let survey = self.survey(g.variables(), &shapes, &HashMap::new())?;

        let own = |(position, (y, layout)): (usize, (Tensor<'g>, Layout))| match layout {
            Layout::Interacting(error)
                if size > 1 || position == 0 && survey.guessed.is_empty() =>
            {
                Err(error)
            }
            Layout::Apart(place, _) if size > 1 => Ok((first_example(y, place, size), Some(place))),
            // A model that squeezes its output has lost the batch axis here.
            Layout::Apart(place, shape) if shape.iter().product::<usize>() == y.numel() => {
                Ok((y.reshape(shape), Some(place)))
            }
            _ if size > 1 => {
                let name = &self.document.graph.outputs[position].name;
                Err(error!(
                    Shape,
                    "the file fixes a batch of {size}, and `{name}` has no row for each example"
                )
                .help(
                    "export with a batch of one, or with a dynamic batch (`dynamic_shapes`, or \
                         `dynamic_axes` with `dynamo=False`)",
                ))
            }
            _ => {
                let likely = self.batching.axes[0].into_iter().chain(0..y.rank());
                let mut likely = likely.filter(|&axis| axis < y.rank() && y.extent(axis) == 1);
                Ok((y, likely.next().map(|axis| Place { axis, inner: 1 })))
            }
        };
        outputs.into_iter().zip(survey.layouts.iter().cloned()).enumerate().map(own).collect()
    }
}
