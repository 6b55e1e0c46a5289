//! Random projections whose dot products are unbiased, with no parameters-by-`K` matrix.
//!
//! A map depends only on the seed and on each parameter's name and shape, so results can be compared
//! across forms, batches, programs and devices. Users keep projections in files, so a map must never
//! change: another would need another name.

mod draws;
mod hadamard;
mod kronecker;

use std::fmt;
use std::str::FromStr;

use super::PerExample;
use crate::error::{Error, Result, ensure, error};
use crate::graph::Tensor;

/// The random linear map of a projection. Only projections with the same one can be compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ProjectionMap {
    /// `hadamard-sketch-2`: nearly as accurate as a Gaussian matrix, whatever the parameters' shapes.
    #[default]
    HadamardSketch2,
    /// `kronecker-sketch-1`: several times less accurate for large matrices. It is for comparing with
    /// projections that were stored with it.
    KroneckerSketch1,
}

impl ProjectionMap {
    const ALL: [Self; 2] = [Self::HadamardSketch2, Self::KroneckerSketch1];

    fn name(self) -> &'static str {
        match self {
            Self::HadamardSketch2 => "hadamard-sketch-2",
            Self::KroneckerSketch1 => "kronecker-sketch-1",
        }
    }
}

impl fmt::Display for ProjectionMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for ProjectionMap {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|map| map.name() == text).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            error!(InvalidArgument, "`{text}` is not one of {names}")
        })
    }
}

impl<'g> PerExample<'g> {
    /// A random projection of each example's gradient: `[B, dimensions]`.
    ///
    /// Dot products of projections with one `seed` are unbiased estimates of those of the gradients,
    /// across batches and runs too. Their error is about `1 / sqrt(dimensions)` of the two norms' product,
    /// and up to half as much again for a single large matrix.
    #[track_caller]
    pub fn project(&self, dimensions: usize, seed: u64) -> Tensor<'g> {
        self.project_with(ProjectionMap::default(), dimensions, seed)
    }

    /// As [`project`](Self::project), with a map that is the same in every release.
    #[track_caller]
    pub fn project_with(&self, map: ProjectionMap, dimensions: usize, seed: u64) -> Tensor<'g> {
        self.one("project", || {
            let sane = (1..=1 << 30).contains(&dimensions);
            ensure!(
                sane,
                InvalidArgument,
                "a projection has 1 to 2^30 dimensions, got {dimensions}"
            );
            Ok(match map {
                ProjectionMap::HadamardSketch2 => {
                    hadamard::project(&self.gradients, dimensions, seed)
                }
                ProjectionMap::KroneckerSketch1 => {
                    self.over_parameters(|_, each| kronecker::project(each, dimensions, seed))
                }
            })
        })
    }
}
