//! Layers, with PyTorch's parameter names, layouts and initialisers.
//!
//! A layer is a few [`Variable`] handles and a `forward` method; a model is a struct of layers.
//! `Linear::new(&mut store, "head", 64, 10)` adds `head.weight` and `head.bias` to the store, and
//! [`Store::parameters`](crate::Store::parameters) lists all that a model added.
//!
//! A layer computes in its input's type and casts its parameters to match. So casting a model's input
//! to `BF16` trains it in mixed precision, with `f32` master weights.
//!
//! The batch is always the first axis. There is no hidden training mode: [`BatchNorm`] is told at each
//! call, and dropout happens only where it is asked for. What has no parameters, such as
//! [`dropout`](Tensor::dropout) or [`max_pool`](Tensor::max_pool), is a method of [`Tensor`].

mod attention;
mod batch_norm;
mod conv;
mod embedding;
mod linear;
mod lora;
mod normalization;
mod recurrent;

pub use attention::MultiheadAttention;
pub use batch_norm::BatchNorm;
pub use conv::{Conv, ConvOptions};
pub use embedding::Embedding;
pub use linear::Linear;
pub use lora::Lora;
pub use normalization::{GroupNorm, LayerNorm, RmsNorm};
pub use recurrent::{Gru, Lstm, RecurrentOptions};

use crate::error::{Result, ensure};
use crate::graph::{Tensor, Variable};
use crate::runtime::Init;

/// Builds a layer's ops under its own name, which its weight's name begins with.
#[track_caller]
fn layer<'g>(
    weight: Variable,
    x: Tensor<'g>,
    build: impl FnOnce() -> Result<Tensor<'g>>,
) -> Tensor<'g> {
    try_layer(weight, x, build).unwrap_or_else(|| x.graph.poison())
}

/// As [`layer`], for any result. `None` means that the graph has failed.
#[track_caller]
fn try_layer<T>(weight: Variable, x: Tensor<'_>, build: impl FnOnce() -> Result<T>) -> Option<T> {
    let graph = x.graph;
    graph.try_op("forward", || {
        let name = &graph.variables().get(weight)?.name;
        let name = name.rsplit_once('.').map_or(name.as_str(), |(layer, _)| layer);
        Ok(graph.scope(name, || graph.or_fail(build())))
    })?
}

/// A parameter, in the type of the floats that it will meet.
fn read_like(parameter: Variable, x: Tensor<'_>) -> Tensor<'_> {
    let value = x.graph.read(parameter);
    if x.dtype().is_float() { value.cast(x.dtype()) } else { value }
}

/// A vector, which must be as long as the last axis of `x`.
fn per_feature(vector: Variable, x: Tensor<'_>) -> Result<Tensor<'_>> {
    let values = read_like(vector, x);
    let width = values.numel();
    ensure!(x.shape().last() == Some(&width), Shape, "expected [.., {width}], got {x:?}");
    Ok(values)
}

/// A vector, which must be as long as axis 1 of `x`, shaped to broadcast along that axis.
fn per_channel(vector: Variable, x: Tensor<'_>) -> Result<Tensor<'_>> {
    let values = read_like(vector, x);
    let channels = values.numel();
    let fits = x.shape().get(1) == Some(&channels);
    ensure!(fits, Shape, "expected [batch, {channels}, ..], got {x:?}");
    Ok(values.reshape([vec![channels], vec![1; x.rank() - 2]].concat()))
}

/// PyTorch's default for weights and biases alike.
fn fan_in_uniform(fan_in: usize) -> Init {
    Init::Uniform((fan_in.max(1) as f64).powf(-0.5))
}
