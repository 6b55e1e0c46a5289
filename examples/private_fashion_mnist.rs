//! Trains a CNN on Fashion-MNIST with differential privacy, and prints epsilon as it goes.
//!
//! The model and settings are those of Tramèr and Boneh, "Differentially Private Learning Needs Better
//! Features (or Much More Data)", 2021, who report 86.0%.
//!
//!     cargo run --release --example private_fashion_mnist -- [FOLDER] [--device auto|cpu|cuda[:N]]

mod common;

use std::process::ExitCode;

use common::{FashionMnist, Result, accuracy, progress_bar};
use indicatif::ProgressIterator;
use pergrad::nn::{Conv, Linear};
use pergrad::optim::{Optimizer, Sgd};
use pergrad::privacy::PrivateOptimizer;
use pergrad::{DType, Device, Sliding, Store, Tensor};

const EPOCHS: usize = 40;
const BATCH: usize = 2048;
const DELTA: f64 = 1e-5;

struct Cnn {
    convolutions: [Conv; 2],
    hidden: Linear,
    head: Linear,
}

impl Cnn {
    fn new(store: &mut Store) -> pergrad::Result<Self> {
        Ok(Self {
            convolutions: [
                Conv::with_kernel([8, 8]).stride(2).padding(2).build(store, "conv1", 1, 16)?,
                Conv::with_kernel([4, 4]).stride(2).build(store, "conv2", 16, 32)?,
            ],
            hidden: Linear::new(store, "hidden", 32 * 4 * 4, 32)?,
            head: Linear::new(store, "head", 32, 10)?,
        })
    }

    fn forward<'g>(&self, pixels: Tensor<'g>) -> Tensor<'g> {
        // A fixed scale: the data's own mean and deviation would not be private.
        let mut x = pixels.cast(DType::F32) / 255.0;
        for conv in &self.convolutions {
            x = conv.forward(x).tanh().max_pool(2, &Sliding::new().stride(1));
        }
        self.head.forward(self.hidden.forward(x.flatten(1)).tanh())
    }
}

fn main() -> ExitCode {
    common::run(train)
}

fn train(device: Device, data: FashionMnist) -> Result {
    let mut store = Store::new(device)?;
    let model = Cnn::new(&mut store)?;
    let parameters = store.parameters();
    let optimizer = Optimizer::with(Sgd::new().momentum(0.9), 4.0).build(&mut store, parameters)?;
    let mut private = PrivateOptimizer::around(optimizer)
        .expected_batch_size(BATCH)
        .micro_batch_size(128)
        .clip_norm(0.1)
        .noise(2.15)
        .build(&mut store, &data.train, |_, [x, y]| model.forward(x).cross_entropy(y).sum())?;

    // Batches are sampled independently, so an epoch is only as many examples as the dataset has.
    let steps = data.train.len() / BATCH;
    for epoch in 1..=EPOCHS {
        for _ in (0..steps).progress_with(progress_bar(steps, format!("epoch {epoch}"))?) {
            private.step(&mut store)?;
        }
        let percent = 100.0 * accuracy(&mut store, &data.test, |x| model.forward(x))?;
        let epsilon = private.epsilon(&store, DELTA)?;
        println!(
            "epoch {epoch}: test accuracy {percent:.2}%, epsilon {epsilon:.3} at delta {DELTA:e}"
        );
    }
    Ok(())
}
