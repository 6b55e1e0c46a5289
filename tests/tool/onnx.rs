//! Exports of PyTorch models, against PyTorch's own gradients.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pergrad::data::load_safetensors;
use pergrad::onnx::{File, Model};
use pergrad::{Array, Device, Program, Result, Store, Tensor};
use serde_json::Value;

use crate::common::fixture;

/// A folder with a model, its data, and what PyTorch gives in `f64`, one example at a time.
pub struct Case {
    pub folder: PathBuf,
    pub about: Value,
}

impl Case {
    pub fn named(name: &str) -> Self {
        Self::at(fixture("onnx/cases").join(name))
    }

    pub fn at(folder: PathBuf) -> Self {
        let about = serde_json::from_slice(&std::fs::read(folder.join("case.json")).unwrap());
        Self { folder, about: about.unwrap() }
    }

    pub fn all() -> Vec<Self> {
        let folders = std::fs::read_dir(fixture("onnx/cases")).unwrap();
        folders.map(|folder| Self::at(folder.unwrap().path())).collect()
    }

    pub fn file(&self) -> Result<File> {
        File::open(self.folder.join("model.onnx"))
    }

    pub fn tensors(&self, name: &str) -> Result<BTreeMap<String, Array>> {
        load_safetensors(self.folder.join(name).with_extension("safetensors"))
    }

    /// The model's inputs, and then the target if there is one.
    pub fn batch(&self) -> Result<Vec<Array>> {
        let (mut data, file) = (self.tensors("data")?, self.file()?);
        let names = file.inputs().iter().map(|input| input.name.as_str()).chain(["target"]);
        Ok(names.filter_map(|name| data.remove(name)).collect())
    }

    /// The sum of the losses of a batch.
    pub fn loss<'g>(&self, model: &Model, batch: &[Tensor<'g>]) -> Tensor<'g> {
        if self.about["loss"] == "output" {
            return model.forward(batch)[0].sum();
        }
        let (&target, inputs) = batch.split_last().unwrap();
        let y = model.forward(inputs)[0];
        let errors = match self.about["loss"].as_str().unwrap() {
            "cross-entropy" => return y.cross_entropy(target).sum(),
            "mse" => y.squared_error(target.cast(y.dtype())),
            _ => y.binary_cross_entropy_with_logits(target.cast(y.dtype())),
        };
        errors.mean() * y.dim(0) as f64
    }

    /// Checks each example's loss, norm and gradients, to `tolerance` of its norm.
    pub fn check_gradients(&self, store: &mut Store, tolerance: f64) -> Result<()> {
        let model = Model::new(store, &self.file()?)?;
        let mut program = Program::dynamic(|g, batch| {
            let each =
                g.per_example_dynamic(model.parameters(), batch, |one| self.loss(&model, one));
            let dense = model.parameters().iter().map(|&parameter| each.dense(parameter));
            [each.losses(), each.norms()].into_iter().chain(dense).collect()
        });
        let results = program.run(store, &self.batch()?[..])?;

        let expected = self.tensors("expected")?;
        let gradients =
            model.parameters().iter().map(|&it| format!("grad/{}", store.name(it).unwrap()));
        let norms = expected["norm"].to_vec::<f64>();
        for (name, actual) in
            ["loss".into(), "norm".into()].into_iter().chain(gradients).zip(results)
        {
            assert_eq!(actual.shape(), expected[&name].shape(), "{name} of {:?}", self.folder);
            let (actual, expected) = (actual.to_vec::<f64>(), expected[&name].to_vec::<f64>());
            for (position, (actual, wanted)) in actual.iter().zip(&expected).enumerate() {
                let norm = norms[position / (expected.len() / norms.len())];
                let scale = if name == "loss" { wanted.abs().max(1.0) } else { norm };
                let close = (actual - wanted).abs() <= tolerance * scale;
                assert!(close, "{name} of {:?} at {position}: {actual}, not {wanted}", self.folder);
            }
        }
        Ok(())
    }
}

#[test]
fn every_case_gives_pytorchs_gradients() -> Result<()> {
    let mut cases = Case::all();
    cases.retain(|case| case.about["refuse"].is_null());
    assert!(cases.len() >= 23);
    cases.iter().try_for_each(|case| case.check_gradients(&mut Store::new(Device::Cpu)?, 1e-4))
}

#[test]
fn parameters_are_pytorchs_in_the_files_order() -> Result<()> {
    for case in Case::all() {
        let mut store = Store::new(Device::Cpu)?;
        let model = Model::new(&mut store, &case.file()?)?;
        let names: Vec<_> = model.parameters().iter().map(|&it| store.name(it).unwrap()).collect();
        assert_eq!(Value::from(names), case.about["params"], "{:?}", case.folder);
        assert_eq!(store.parameters(), model.parameters());
    }
    Ok(())
}
