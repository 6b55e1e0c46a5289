//! Asking for gradients.

use super::{GradientSource, GradientSources, differentiate};
use crate::error::{Error, Result, ensure, error};
use crate::graph::Tensor;

impl<'g> Tensor<'g> {
    /// The gradient of the sum of this tensor's elements. [`Backward`] has more options.
    ///
    /// A gradient uses the snapshots that this tensor used, and is ordered after them, so it can be
    /// assigned to the same variables. A source that this tensor does not depend on is an error.
    #[track_caller]
    pub fn grad<S: GradientSources<'g>>(self, sources: S) -> S::Gradients {
        Backward::of(self).grad(sources)
    }
}

/// One backward pass from one or more outputs, whose gradients add up.
#[derive(Clone, Debug)]
#[must_use]
pub struct Backward<'g> {
    outputs: Vec<(Tensor<'g>, Option<Tensor<'g>>)>,
    zeros_if_unconnected: bool,
}

impl<'g> Backward<'g> {
    /// Starts from the sum of `output`'s elements.
    pub fn of(output: Tensor<'g>) -> Self {
        Self { outputs: vec![(output, None)], zeros_if_unconnected: false }
    }

    /// Starts from `output`, whose own gradient is `seed`: a vector-Jacobian product.
    pub fn seeded(output: Tensor<'g>, seed: Tensor<'g>) -> Self {
        Self { outputs: vec![(output, Some(seed))], zeros_if_unconnected: false }
    }

    /// Adds another output.
    pub fn and(mut self, output: Tensor<'g>) -> Self {
        self.outputs.push((output, None));
        self
    }

    /// Adds another output, with its gradient.
    pub fn and_seeded(mut self, output: Tensor<'g>, seed: Tensor<'g>) -> Self {
        self.outputs.push((output, Some(seed)));
        self
    }

    /// Whether a source that no output depends on gets zeros. By default it is an error.
    pub fn zeros_if_unconnected(self, zeros_if_unconnected: bool) -> Self {
        Self { zeros_if_unconnected, ..self }
    }

    /// Builds the gradients. Each has the type and shape of its source.
    #[track_caller]
    pub fn grad<S: GradientSources<'g>>(self, sources: S) -> S::Gradients {
        let graph = self.outputs[0].0.graph;
        let sources = sources.list();
        let gradients = graph.try_op("grad", || {
            let outputs = graph.group(self.outputs.iter().map(|&(output, _)| output));
            let gradients = self.unordered(&sources)?;
            let ordered = gradients.into_iter().map(|gradient| gradient.after([outputs]));
            Ok(graph.unsealed(|| ordered.collect()))
        });
        S::pack(gradients.unwrap_or_else(|| vec![graph.poison(); sources.len()]))
    }

    /// The gradients, without their control edge on the outputs.
    pub(crate) fn unordered(&self, sources: &[GradientSource<'g>]) -> Result<Vec<Tensor<'g>>> {
        let graph = self.outputs[0].0.graph;
        let zeros = sources.iter().map(|source| source.zeros(graph)).collect::<Result<Vec<_>>>()?;
        let mut seeded = Vec::new();
        for &(output, seed) in &self.outputs {
            let seed = seed.unwrap_or_else(|| output.full_like(1.0));
            graph.expect_unsealed(&[output, seed])?;
            output.expect_same_dtype(seed)?;
            let fits = seed.shape() == output.shape();
            ensure!(fits, Shape, "{seed:?} cannot be the gradient of {output:?}");
            seeded.push((output, seed));
        }
        let mut gradients = Vec::new();
        for (index, gradient) in differentiate(graph, &seeded, sources).into_iter().enumerate() {
            gradients.push(match gradient {
                Some(gradient) => gradient,
                None if self.zeros_if_unconnected => zeros[index],
                None => return Err(unconnected(&sources[index].name(graph))),
            });
        }
        Ok(gradients)
    }
}

fn unconnected(source: &str) -> Error {
    error!(Unconnected, "no gradient reaches {source}").help(
        "it is unused, or used only through `stop_gradient`, a comparison, an integer or an assign;\n      \
         if that is intended, leave it out, or ask `Backward` for `zeros_if_unconnected(true)`",
    )
}
