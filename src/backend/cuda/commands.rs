//! The kernel launches and cuBLAS calls that a plan is lowered to.

use super::api::{Dimensions, FusedProduct, Product};
use super::rows::RowKernel;
use super::source::Source;
use crate::error::Error;
use crate::plan::{BufferId, Call, Collective, Region};
use crate::primitive::HostFunction;

pub(super) enum Command {
    Launch(Launch),
    Product(Product<Argument>),
    /// A product with its epilogue, and what to run if cuBLASLt has no algorithm for it.
    FusedProduct(Box<FusedProduct>, Vec<Command>),
    Host(Call<HostFunction>),
    Collective(Collective),
}

impl Command {
    pub fn launch(&self) -> Option<&Launch> {
        match self {
            Self::Launch(launch) => Some(launch),
            Self::Product(_) | Self::FusedProduct(..) | Self::Host(_) | Self::Collective(_) => None,
        }
    }
}

pub(super) struct Launch {
    pub source: Source,
    pub dimensions: Dimensions,
    pub arguments: Vec<Argument>,
    /// Where the user built the kernel, if it is theirs.
    pub site: Option<String>,
}

impl Launch {
    /// Adds to an error about this kernel where it came from.
    pub fn locate(&self, error: Error) -> Error {
        match &self.site {
            Some(site) => error.detail(format_args!("at {site}")),
            None => error,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Argument {
    /// A number, in as many of the low bytes as its parameter has.
    Bits(u64),
    Pointer(Region),
    /// A pointer to the status word.
    Status,
    /// A pointer to this entry of [`Lowering::listed`](super::lowering::Lowering::listed).
    /// The later entries follow it.
    List(usize),
}

impl Argument {
    pub fn pointer_or_null(region: Option<Region>) -> Self {
        region.map_or(Self::Bits(0), Self::Pointer)
    }
}

impl From<usize> for Argument {
    fn from(number: usize) -> Self {
        Self::Bits(number as u64)
    }
}

impl From<Region> for Argument {
    fn from(region: Region) -> Self {
        Self::Pointer(region)
    }
}

/// A one-dimensional launch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grid {
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

/// What is known of the launch of a row kernel, so that it can be joined with others.
pub(super) struct RowLaunch {
    pub kernel: RowKernel,
    pub reads: Vec<BufferId>,
    pub writes: Vec<BufferId>,
    pub has_check: bool,
}
