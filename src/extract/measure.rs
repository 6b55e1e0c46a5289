//! Computes what was asked for from each batch, and keeps totals on the device.

use super::layout::Contents;
use super::objective::Objective;
use super::{Output, Request};
use crate::array::{Array, DType};
use crate::data::Examples;
use crate::error::Result;
use crate::graph::{Graph, Tensor, Variable};
use crate::per_example::PerExample;
use crate::runtime::{Fit, Footprint, Program, Store};

/// Adding up to this many batches in `f32` errs by about 1e-6. More are added in `f64`.
const MAX_F32_TERMS: usize = 1024;

/// The outputs that have a row for each example, in the order of a [`Measure`]'s results.
const ROWS: [Output; 5] =
    [Output::Grads, Output::Norms, Output::ParamNorms, Output::Projection, Output::Gram];
const TOTALS: [Output; 3] = [Output::Sum, Output::ClippedSum, Output::SecondMoment];

/// The tensors of a file of `rows` examples: first those with a row for each, and then the totals.
pub(super) fn contents(
    request: &Request,
    objective: &Objective,
    store: &Store,
    rows: usize,
) -> Result<Contents> {
    let mut contents = vec![("loss".to_owned(), vec![rows])];
    for output in asked(request, &ROWS).chain(asked(request, &TOTALS)) {
        let name = output.tensor_name();
        let whole = match output {
            Output::Norms => Some(vec![rows]),
            Output::Projection => Some(vec![rows, request.projection().dimensions]),
            Output::Gram => Some(vec![rows, rows]),
            _ => None,
        };
        if let Some(shape) = whole {
            contents.push((name.to_owned(), shape));
            continue;
        }
        for &parameter in &objective.parameters {
            let shape = match output {
                Output::Grads => [&[rows], store.shape(parameter)?].concat(),
                Output::ParamNorms => vec![rows],
                _ => store.shape(parameter)?.to_vec(),
            };
            contents.push((format!("{name}/{}", store.name(parameter)?), shape));
        }
    }
    Ok(contents)
}

fn asked(request: &Request, among: &[Output]) -> impl Iterator<Item = Output> {
    among.iter().copied().filter(|&output| request.has(output))
}

/// Sums over the examples so far.
pub(super) struct Totals {
    pub variables: Vec<Variable>,
    /// The tensor of each in the file.
    pub names: Vec<String>,
    dtype: DType,
}

impl Totals {
    /// Zeros, of a type that can take the sum of this many batches.
    pub fn new(store: &mut Store, contents: &Contents, batches: usize) -> Result<Self> {
        let dtype = Self::dtype(batches);
        let mut variables = Vec::new();
        let mut names = Vec::new();
        for (name, shape) in Self::among(contents) {
            variables.push(store.state(&format!("pergrad.{name}"), Array::zeros(dtype, shape)?)?);
            names.push(name.clone());
        }
        Ok(Self { variables, names, dtype })
    }

    /// The bytes for up to this many batches, with the copy of one total that is being saved.
    pub fn needs(contents: &Contents, batches: usize) -> usize {
        let lens = || Self::among(contents).map(|(_, shape)| shape.iter().product::<usize>());
        (lens().sum::<usize>() + lens().max().unwrap_or(0)) * Self::dtype(batches).size()
    }

    fn among(contents: &Contents) -> impl Iterator<Item = &(String, Vec<usize>)> {
        contents.iter().filter(|(name, _)| Output::total_named(name).is_some())
    }

    fn dtype(batches: usize) -> DType {
        if batches <= MAX_F32_TERMS { DType::F32 } else { DType::F64 }
    }
}

/// The programs of an extraction.
pub(super) struct Measure<'a> {
    examples: &'a Examples,
    /// Takes a batch, and whether to add it to the totals even if it is not finite. Gives the rows, and
    /// then whether all was finite.
    outputs: Program<'a, Vec<Array>>,
    /// Gives whether each example is finite.
    diagnosis: Program<'a, Vec<Array>>,
    has_totals: bool,
}

impl<'a> Measure<'a> {
    pub fn new(
        objective: &'a Objective,
        examples: &'a Examples,
        request: &'a Request,
        totals: &'a Totals,
    ) -> Self {
        let outputs = Program::dynamic(move |g, inputs| {
            let (&forced, batch) = inputs.split_last().expect("there is a flag");
            let Results { mut rows, sums, finite } = Results::new(g, objective, request, batch);
            let additions = totals.variables.iter().zip(sums).map(|(total, sum)| {
                total.assign_add((finite | forced).select(sum, 0.0).cast(totals.dtype))
            });
            rows.push(finite.after(additions));
            rows
        });
        let diagnosis = Program::dynamic(move |g, batch| {
            let gradients = objective.gradients(g, batch);
            vec![gradients.losses().is_finite() & gradients.norms().is_finite()]
        });
        Self { examples, outputs, diagnosis, has_totals: !totals.variables.is_empty() }
    }

    /// Adds the `batch` of these examples to the totals. Returns its rows, and the examples that were
    /// left out for not being finite.
    pub fn run(
        &mut self,
        store: &mut Store,
        indices: &[usize],
        mut batch: Vec<Array>,
    ) -> Result<(Vec<Array>, Vec<usize>)> {
        let (rows, is_finite) = self.run_whole(store, &mut batch, false)?;
        if is_finite {
            return Ok((rows, Vec::new()));
        }
        // This is rare, so the usual run is spared the cost of finding and masking single examples.
        let finite = self.diagnosis.run(store, &batch)?[0].to_vec::<bool>();
        let mut rest = Vec::new();
        let mut left_out = Vec::new();
        for (&example, is_finite) in indices.iter().zip(finite) {
            if !is_finite {
                left_out.push(example);
            } else if self.has_totals {
                rest.push(example);
            }
        }
        // In powers of two, so that few shapes are compiled.
        while let Some(bits) = rest.len().checked_ilog2() {
            let part = rest.split_off(rest.len() - (1 << bits));
            self.run_whole(store, &mut self.examples.batch(&part)?, true)?;
        }
        Ok((rows, left_out))
    }

    fn run_whole(
        &mut self,
        store: &mut Store,
        batch: &mut Vec<Array>,
        forced: bool,
    ) -> Result<(Vec<Array>, bool)> {
        batch.push(forced.into());
        let outcome = self.outputs.run(store, &*batch);
        batch.pop();
        let mut rows = outcome?;
        let is_finite = rows.pop().expect("there is a flag").item()?;
        Ok((rows, is_finite))
    }
}

/// The memory that a [`Measure`] needs for a batch like this.
pub(super) fn footprint(
    objective: &Objective,
    request: &Request,
    store: &Store,
    batch: &[Array],
    fit: Fit,
) -> Result<Footprint> {
    let mut row_bytes = 0;
    let Footprint { peak, .. } = Program::dynamic(|g, batch| {
        let Results { rows, sums, finite } = Results::new(g, objective, request, batch);
        row_bytes = rows.iter().map(|x| x.ty().bytes()).sum();
        [rows, sums, vec![finite]].concat()
    })
    .footprint(store, batch, fit)?;
    // The sums stay on the device.
    let input_bytes: usize = batch.iter().map(|array| array.bytes().len()).sum();
    Ok(Footprint { peak, transfers: input_bytes + row_bytes })
}

/// What a batch gives, in the order of [`contents`].
struct Results<'g> {
    rows: Vec<Tensor<'g>>,
    sums: Vec<Tensor<'g>>,
    /// False if any example's loss or gradient is not finite.
    finite: Tensor<'g>,
}

impl<'g> Results<'g> {
    fn new(g: &'g Graph, objective: &Objective, request: &Request, batch: &[Tensor<'g>]) -> Self {
        let gradients = objective.gradients(g, batch);
        let build = |among| -> Vec<_> {
            asked(request, among).flat_map(|output| tensors(output, &gradients, request)).collect()
        };
        // Norms go first, as a sum is cheaper for knowing which form they took.
        let has_norms = [Output::Grads, Output::Norms, Output::ParamNorms, Output::ClippedSum];
        let norms = asked(request, &has_norms).next().map(|_| vec![gradients.norms()]);
        let rows = build(&ROWS);
        let sums = build(&TOTALS);
        let witnesses = norms.unwrap_or_else(|| [rows.as_slice(), &sums].concat());
        let losses = gradients.losses().cast(DType::F32);
        // Zero times any finite number is zero. That takes fewer ops than a test of each one.
        let probe = |x: Tensor<'g>| (x * 0.0).sum().is_finite();
        let finite = witnesses.iter().fold(probe(losses), |all, &x| all & probe(x));
        Self { rows: [vec![losses], rows].concat(), sums, finite }
    }
}

fn tensors<'g>(output: Output, gradients: &PerExample<'g>, request: &Request) -> Vec<Tensor<'g>> {
    let count = gradients.losses().numel() as f64;
    match output {
        Output::Grads => gradients.parameters().iter().map(|&each| gradients.dense(each)).collect(),
        Output::Norms => vec![gradients.norms()],
        Output::ParamNorms => gradients.parameter_norms(),
        Output::Sum => gradients.sum(),
        Output::ClippedSum => gradients.clipped_sum(request.clip.expect("it was validated")),
        Output::SecondMoment => {
            gradients.second_moment().iter().map(|&mean| mean * count).collect()
        }
        Output::Gram => vec![gradients.gram()],
        Output::Projection => vec![request.projection().of(gradients)],
    }
}
