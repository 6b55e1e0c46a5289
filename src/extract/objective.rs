//! A model in a store, with the loss and the parameters that a job takes gradients of.

use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::curvature::{self, with_drawn_gradient};
use super::loss::Criterion;
use super::model_files::ModelFiles;
use super::rescaling::divides_input;
use super::selection::select;
use super::{Job, Loss, Precision, onnx_parameters};
use crate::array::{DType, TensorType};
use crate::data::{Examples, Numbers, Source};
use crate::error::{Error, ErrorKind, Result, error};
use crate::graph::{Graph, Tensor, Variable};
use crate::per_example::PerExample;
use crate::primitive::Rates;
use crate::runtime::{Program, Store};
use crate::{onnx, pretrained};

pub(crate) struct Objective {
    /// Every file that decides what the model computes.
    pub paths: Vec<PathBuf>,
    pub model: Model,
    max_length: Option<usize>,
    pub loss: Loss,
    pub parameters: Vec<Variable>,
}

pub(crate) enum Model {
    Onnx(Box<onnx::Model>, Criterion),
    Pretrained(pretrained::Model, Box<pretrained::Checkpoint>),
}

impl Objective {
    pub fn open(job: &Job, store: &mut Store) -> Result<Self> {
        Self::new(ModelFiles::open(&job.model)?, job, store)
    }

    pub fn new(files: ModelFiles, job: &Job, store: &mut Store) -> Result<Self> {
        let has_classes =
            matches!(files, ModelFiles::Onnx(_)) && job.loss == Some(Loss::CrossEntropy);
        if job.class_axis.is_some() && !has_classes {
            tracing::warn!("--class-axis has no effect but on an ONNX model's cross-entropy");
        }
        match &files {
            ModelFiles::Onnx(file) => {
                file.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
                if job.max_length.is_some() {
                    tracing::warn!("--max-length has no effect on an ONNX model");
                }
            }
            ModelFiles::Pretrained(checkpoint)
                if job.data.normalize.is_some()
                    && checkpoint.head() != pretrained::Head::ImageClassifier =>
            {
                tracing::warn!("--normalize has no effect on text");
            }
            ModelFiles::Pretrained(_) => {}
        }
        Self::load(files, job, store)
    }

    /// The same model, in another store, with no warning repeated.
    pub fn again(self, job: &Job, store: &mut Store) -> Result<Self> {
        match self.model {
            Model::Onnx(_, settled) => {
                let mut objective = Self::load(ModelFiles::open(&job.model)?, job, store)?;
                if let Model::Onnx(_, criterion) = &mut objective.model {
                    *criterion = settled;
                }
                Ok(objective)
            }
            Model::Pretrained(_, checkpoint) => {
                Self::load(ModelFiles::Pretrained(checkpoint), job, store)
            }
        }
    }

    fn load(files: ModelFiles, job: &Job, store: &mut Store) -> Result<Self> {
        let paths = files.paths();
        let is_mixed = job.precision == Precision::BF16;
        let (model, loss) = match files {
            ModelFiles::Onnx(file) => {
                let mut file = file.as_stored(job.as_stored);
                let criterion = Criterion::new(job, &file)?;
                file.check_supported()?;
                let chosen = onnx_parameters::choose(job, &mut file)?;
                let mut model = onnx::Model::training(store, &file, &|name| chosen.contains(name))?;
                if is_mixed {
                    model = model.with_products_in(DType::BF16);
                }
                let loss = criterion.loss();
                (Model::Onnx(Box::new(criterion.adapt(model)), criterion), loss)
            }
            ModelFiles::Pretrained(checkpoint) => {
                let own = checkpoint.loss_name()?.parse()?;
                if let Some(other) = job.loss.filter(|&loss| loss != own) {
                    let class = checkpoint.architecture();
                    return Err(error!(
                        InvalidArgument,
                        "this {class} has the loss {own}, not {other}"
                    )
                    .help("leave out --loss; for another loss, export the model to ONNX"));
                }
                let chosen = select(job, &checkpoint.parameter_names())?;
                let is_chosen = |name: &str| chosen.contains(name);
                let mut model = pretrained::Model::training(store, &checkpoint, &is_chosen)?;
                if is_mixed {
                    model = model.with_products_in(DType::BF16);
                }
                (Model::Pretrained(model, checkpoint), own)
            }
        };
        let parameters = match &model {
            Model::Onnx(model, _) => model.parameters().to_vec(),
            Model::Pretrained(model, _) => model.parameters().to_vec(),
        };
        Ok(Self { paths, model, max_length: job.max_length, loss, parameters })
    }

    /// The same loss with the gradient that finite differences give, if the model's conventions may differ.
    pub(super) fn without_conventions(&self) -> Option<Self> {
        let Model::Onnx(model, criterion) = &self.model else { return None };
        Some(Self {
            paths: self.paths.clone(),
            model: Model::Onnx(Box::new(model.clone().without_conventions()), criterion.clone()),
            parameters: self.parameters.clone(),
            ..*self
        })
    }

    /// The `--class-axis` that the first dataset settled on, unless it is the last axis.
    pub fn inner_class_axis(&self) -> Option<isize> {
        let Model::Onnx(_, criterion) = &self.model else { return None };
        criterion.inner_axis()
    }

    /// Whether the loss undoes the model's final softmax or sigmoid.
    pub fn takes_probabilities(&self) -> bool {
        matches!(&self.model, Model::Onnx(_, criterion) if criterion.takes_probabilities())
    }

    /// The elements of a parameter that the loss uses, but that by convention get no gradient there.
    pub fn padding(&self, parameter: Variable, shape: &[usize]) -> Vec<usize> {
        let Model::Pretrained(model, _) = &self.model else { return Vec::new() };
        let own = model.embeddings.iter().filter(|embedding| embedding.weight == parameter);
        own.flat_map(|embedding| embedding.padding_elements(shape)).collect()
    }

    /// In the order of the outputs, if the model names them.
    pub fn class_names(&self) -> Option<Vec<String>> {
        match &self.model {
            Model::Pretrained(_, checkpoint) if self.loss != Loss::Mse => checkpoint.class_names(),
            _ => None,
        }
    }

    /// Opens a dataset for this model, and checks all of it.
    pub fn examples(&self, store: &mut Store, source: &Source) -> Result<Examples> {
        let _span = tracing::info_span!("open_data").entered();
        match &self.model {
            Model::Onnx(model, criterion) => self.numbers(model, criterion, store, source),
            Model::Pretrained(_, checkpoint) => checkpoint.examples(source, self.max_length),
        }
    }

    fn numbers(
        &self,
        model: &onnx::Model,
        criterion: &Criterion,
        store: &mut Store,
        source: &Source,
    ) -> Result<Examples> {
        let numbers = open_numbers(&criterion.labelled(source), model, &self.paths[0])?;
        let shapes: Vec<_> = numbers.input_types().into_iter().map(|ty| ty.shape).collect();
        model.check_independent(store, &shapes).map_err(Error::public)?;

        let batch_of_one =
            |ty: TensorType| TensorType::new(ty.dtype, [&[1], &ty.shape[..]].concat());
        let inputs: Vec<_> = numbers.input_types().into_iter().map(batch_of_one).collect();
        let mut output = None;
        let trace = Graph::trace(
            Arc::new(store.variables().clone()),
            Rates::CPU,
            &inputs,
            Location::caller(),
            |_, inputs| {
                output = Some(model.forward_example(inputs).ty());
                Vec::new()
            },
        )?;
        numbers.check_scales(|input| divides_input(&trace.nodes, input))?;
        let target = criterion.target(&output.expect("tracing calls its closure"), &numbers)?;
        numbers.with_target(target)
    }

    /// The loss of a batch of one.
    pub fn example_loss<'g>(&self, example: &[Tensor<'g>]) -> Tensor<'g> {
        match &self.model {
            Model::Onnx(model, criterion) => criterion.of_example(model, example),
            Model::Pretrained(model, _) => model.example_loss(example),
        }
    }

    pub fn gradients<'g>(&self, g: &'g Graph, batch: &[Tensor<'g>]) -> PerExample<'g> {
        g.per_example_dynamic(&self.parameters, batch, |example| self.example_loss(example))
    }

    /// The losses, with random gradients whose second moment is the [Fisher matrix](curvature).
    ///
    /// The batch is of examples [with keys](curvature::with_keys).
    pub fn drawn_gradients<'g>(&self, g: &'g Graph, batch: &[Tensor<'g>]) -> PerExample<'g> {
        g.per_example_dynamic(&self.parameters, batch, |example| {
            let (&key, example) = example.split_last().expect("there is a key");
            let drawn = |value, both| with_drawn_gradient(self.loss, value, both, key);
            match &self.model {
                // Nothing is known of its Hessian, which leaves the empirical Fisher matrix.
                _ if self.loss == Loss::Output => self.example_loss(example),
                Model::Onnx(model, criterion) => {
                    let (&target, inputs) = example.split_last().expect("there is a target");
                    let output = model.forward_example(inputs);
                    drawn(
                        criterion.of(output, Some(target)),
                        criterion.classes_last(output, target),
                    )
                }
                Model::Pretrained(model, _) => model.example_loss_by(example, |logits, target| {
                    drawn(model.loss_of_logits(logits, target), [logits, target])
                }),
            }
        })
    }

    /// Adds to the `error` of a batch which example caused it, where one did.
    pub fn blame(
        &self,
        error: Error,
        store: &mut Store,
        examples: &Examples,
        batch: &[usize],
    ) -> Error {
        if error.kind() != ErrorKind::OutOfRange {
            return error;
        }
        let mut loss = Program::dynamic(|_, example| vec![self.example_loss(example)]);
        let has_keys = examples.names().last().is_some_and(|name| name == curvature::KEYS);
        let failure = batch.iter().find_map(|&index| {
            let mut example = examples.batch(&[index]).ok()?;
            example.pop_if(|_| has_keys);
            let cause = loss.run(store, &example).err()?;
            Some(Error::new(cause.kind(), format!("example {index}, counting from 0: {cause}")))
        });
        failure.unwrap_or(error)
    }
}

/// Images are prepared as any `preprocessor_config.json` beside the model's `file` says.
fn open_numbers(source: &Source, model: &onnx::Model, file: &Path) -> Result<Numbers> {
    let Some(settings) = pretrained::preprocessor_beside(file) else {
        return Numbers::open(source, &model.slots());
    };
    let read = |channels| pretrained::read_preprocessor(&settings, None, channels);
    Numbers::open_with(source, &model.slots(), Some(&read))
}
