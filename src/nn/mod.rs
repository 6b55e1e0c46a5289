//! Layers, with PyTorch's parameter names, layouts and initialisers.
//!
//! A layer is a few [`Variable`] handles and a `forward` method; a model is a struct of layers.
//! `Linear::new(&mut store, "head", 64, 10)` adds `head.weight` and `head.bias` to the store, and
//! [`Store::parameters`](crate::Store::parameters) lists all that a model added.
//!
//! A layer computes in its input's type and casts its parameters to match. So casting a model's input
//! to `BF16` trains it in mixed precision, with `f32` master weights.

mod conv;
mod layer_norm;
mod linear;

pub use conv::{Conv, ConvOptions};
pub use layer_norm::LayerNorm;
pub use linear::Linear;

use crate::error::Result;
use crate::graph::{Tensor, Variable};
use crate::runtime::Init;

/// Builds a layer's ops under its own name, which its weight's name begins with.
#[track_caller]
fn layer<'g>(
    weight: Variable,
    x: Tensor<'g>,
    build: impl FnOnce() -> Result<Tensor<'g>>,
) -> Tensor<'g> {
    let graph = x.graph;
    x.op("forward", || {
        let name = &graph.variables().get(weight)?.name;
        let name = name.rsplit_once('.').map_or(name.as_str(), |(layer, _)| layer);
        Ok(graph.scope(name, || build().unwrap_or_else(|error| graph.fail(error))))
    })
}

/// A parameter, in the type of the floats that it will meet.
fn read_like(parameter: Variable, x: Tensor<'_>) -> Tensor<'_> {
    let value = x.graph.read(parameter);
    if x.dtype().is_float() { value.cast(x.dtype()) } else { value }
}

/// PyTorch's default for weights and biases alike.
fn fan_in_uniform(fan_in: usize) -> Init {
    Init::Uniform((fan_in.max(1) as f64).powf(-0.5))
}
