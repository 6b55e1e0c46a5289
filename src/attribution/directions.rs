//! Queries' gradients, preconditioned or not, as variables that training examples are scored against.

use std::ops::Range;

use super::factors::{Damped, Inverse};
use super::parts;
use super::stage::stage;
use super::work::Work;
use crate::array::{Array, DType};
use crate::data::Examples;
use crate::error::Result;
use crate::extract::{Loaded, Pass, overlap};
use crate::graph::{Graph, Tensor, Variable};
use crate::per_example::{Layer, PerExample};
use crate::runtime::Program;

/// How a layer's directions are held.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    /// `[queries, groups, rows, columns]`
    Dense,
    /// The same in the eigenbases, into which each training example is then rotated.
    Rotated,
    /// `[queries, rows]` and `[queries, columns]`, for a layer that is used once and not preconditioned.
    RankOne,
}

impl Form {
    /// Those of one query's variables.
    fn shapes(self, layer: &Layer) -> Vec<Vec<usize>> {
        match self {
            Self::Dense | Self::Rotated => vec![layer.shape().to_vec()],
            Self::RankOne => layer.widths().map(|width| vec![width]).to_vec(),
        }
    }

    pub fn elements(self, layer: &Layer) -> usize {
        self.shapes(layer).iter().map(|shape| shape.iter().product::<usize>()).sum()
    }
}

/// What turns queries into directions.
pub(super) struct Recipe<'a> {
    pub queries: &'a Examples,
    pub layers: &'a [Layer],
    pub forms: Vec<Form>,
    /// The name of each parameter.
    pub names: &'a [String],
    pub preconditioner: Option<&'a Damped>,
    /// For cosines, what each query's gradient is divided by.
    pub norms: Option<&'a [f64]>,
}

/// Those of some queries, for some layers.
pub(super) struct Directions<'a> {
    recipe: &'a Recipe<'a>,
    queries: Range<usize>,
    layers: Range<usize>,
    /// For each of the layers.
    variables: Vec<Vec<Variable>>,
}

impl<'a> Recipe<'a> {
    /// The memory that a layer takes while it has directions for this many queries.
    pub fn bytes(&self, layer: usize, queries: usize) -> usize {
        let each = self.forms[layer].elements(&self.layers[layer]);
        let factors = self.preconditioner.map_or(0, |it| it.factors.layout.elements(layer));
        // One query's gradient, its copy in another basis, and the two results that are in transit.
        parts::bytes(queries * each + factors, 4 * each)
    }

    pub fn load(
        &self,
        loaded: &mut Loaded<'_>,
        layers: Range<usize>,
    ) -> Result<Option<Inverse<'a>>> {
        self.preconditioner.map(|damped| damped.load(loaded, layers)).transpose()
    }
}

impl<'a> Directions<'a> {
    /// Makes room for them.
    pub fn zeros(
        loaded: &mut Loaded<'_>,
        recipe: &'a Recipe<'a>,
        queries: Range<usize>,
        layers: Range<usize>,
    ) -> Result<Self> {
        let mut variables = Vec::new();
        for index in layers.clone() {
            let layer = &recipe.layers[index];
            let mut own = Vec::new();
            for (shape, kind) in recipe.forms[index].shapes(layer).iter().zip(["queries", "inputs"])
            {
                let name = format!("{kind}/{}", recipe.names[layer.weight]);
                own.push(parts::zeros(loaded, &name, &[&[queries.len()], &shape[..]].concat())?);
            }
            variables.push(own);
        }
        Ok(Self { recipe, queries, layers, variables })
    }

    /// Computes those of the `layers` whose `inverse` is loaded. The `purpose` names the pass.
    pub fn fill(
        &self,
        work: &mut Work<'_>,
        purpose: &str,
        layers: Range<usize>,
        inverse: Option<&Inverse<'_>>,
    ) -> Result<()> {
        let _stage = stage("preparing the queries");
        let Work { loaded, journal, .. } = work;
        let Loaded { job, objective, .. } = *loaded;
        let examples = self.recipe.queries;
        let mut program = Program::dynamic(|g, batch| {
            let gradients = objective.gradients(g, batch);
            layers.clone().flat_map(|layer| self.of_batch(&gradients, layer, inverse)).collect()
        });
        let name = &format!("{purpose}-{}-{}", self.queries.start, layers.start);
        let indices = &Vec::from_iter(self.queries.clone());
        let pass = Pass { name, examples, indices, sums: &[] };
        // A part may have room for fewer directions in transit than `--batch-size`.
        let mut fitted = job.clone();
        fitted.batch_size = None;
        let reserved = loaded.reserved;
        let batches = Loaded { job: &fitted, objective, store: &mut *loaded.store, reserved }
            .batches_of(journal, &pass, &mut program)?;
        let device = loaded.store.device();
        let read = (0..batches.len()).map(|batch| Ok((batch, examples.batch(batches.get(batch))?)));
        let compute = |(batch, arrays): (usize, Vec<Array>)| {
            let queries = batches.get(batch);
            let rows = Vec::from_iter(queries.iter().map(|it| it - self.queries.start));
            let mut results = program.run(loaded.store, &arrays)?.into_iter();
            for variables in layers.clone().map(|layer| self.variables_of(layer)) {
                let mut factors = Vec::from_iter(results.by_ref().take(variables.len()));
                if let Some(norms) = self.recipe.norms {
                    for (row, &query) in queries.iter().enumerate() {
                        divide(&mut factors, row, norms[query]);
                    }
                }
                for (&variable, values) in variables.iter().zip(&factors) {
                    loaded.store.set_rows(variable, &rows, values)?;
                }
            }
            job.report_progress(batches.before(batch + 1).len(), self.queries.len());
            Ok(())
        };
        overlap(device, read, compute, Ok)
    }

    fn of_batch<'g>(
        &self,
        gradients: &PerExample<'g>,
        layer: usize,
        inverse: Option<&Inverse<'_>>,
    ) -> Vec<Tensor<'g>> {
        let form = self.recipe.forms[layer];
        let Some(inverse) = inverse else {
            let matrices = gradients.matrices(&self.recipe.layers[layer], Default::default());
            return match form {
                Form::RankOne => matrices.rank_one().expect("no query has more positions").into(),
                Form::Dense | Form::Rotated => vec![matrices.map(|chunk| chunk)],
            };
        };
        let matrices = inverse.bases.rotate(gradients, layer);
        let scales = inverse.scales(gradients.losses().graph(), layer);
        vec![matrices.map(|chunk| match form {
            Form::Rotated => chunk * scales,
            Form::Dense | Form::RankOne => matrices.unrotated(chunk * scales),
        })]
    }

    /// `[B, queries]`: what these layers add to the scores of a batch.
    pub fn products<'g>(
        &self,
        gradients: &PerExample<'g>,
        inverse: Option<&Inverse<'_>>,
    ) -> Tensor<'g> {
        let g = gradients.losses().graph();
        let of_layer = |layer: usize| {
            let read = |index: usize| g.read(self.variables_of(layer)[index]);
            let plain = || gradients.matrices(&self.recipe.layers[layer], Default::default());
            match (self.recipe.forms[layer], inverse) {
                (Form::RankOne, _) => plain().products_with_rank_one([read(0), read(1)]),
                (Form::Rotated, Some(it)) => it.bases.rotate(gradients, layer).products(read(0)),
                (Form::Dense | Form::Rotated, _) => plain().products(read(0)),
            }
        };
        // Last layer first, as the backward pass reaches them.
        self.layers.clone().rev().map(of_layer).reduce(|a, b| a + b).expect("a part has a layer")
    }

    /// One query's dense directions as a tensor for each parameter, given its `[1]` position.
    pub fn by_parameter<'g>(&self, g: &'g Graph, position: Tensor<'g>) -> Vec<Tensor<'g>> {
        // A parameter with no elements is in no layer.
        let mut tensors = vec![g.zeros(DType::F32, [0]); self.recipe.names.len()];
        for layer in self.layers.clone() {
            let matrices = g.read(self.variables_of(layer)[0]).take(0, position).squeeze(0);
            for (parameter, tensor) in self.recipe.layers[layer].split(matrices) {
                tensors[parameter] = tensor;
            }
        }
        tensors
    }

    fn variables_of(&self, layer: usize) -> &[Variable] {
        &self.variables[layer - self.layers.start]
    }
}

/// Divides one query's gradient for a layer, which is the product of that `row` of the `factors`.
///
/// Either factor of a confident query may be faint. Neither is afterwards, so a product with a faint
/// training gradient stays in range.
fn divide(factors: &mut [Array], row: usize, norm: f64) {
    let mut divisor = norm;
    for (position, factor) in factors.iter_mut().enumerate().rev() {
        let width = factor.len() / factor.shape()[0];
        let values =
            &mut bytemuck::cast_slice_mut::<_, f32>(factor.bytes_mut())[row * width..][..width];
        let own = match position {
            0 => divisor,
            _ => values.iter().fold(f32::MIN_POSITIVE, |most, it| it.abs().max(most)).into(),
        };
        values.iter_mut().for_each(|value| *value = (f64::from(*value) / own) as f32);
        divisor /= own;
    }
}
