//! What is known about a tensor before any value is.

use std::fmt;

use super::DType;
use crate::error::{Result, error};

/// An element type and a shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TensorType {
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl TensorType {
    /// Far more than any memory holds, and small enough that sums of sizes cannot overflow.
    const MAX_ELEMENTS: usize = 1 << 44;

    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// Refuses a shape so large that arithmetic on its size could overflow.
    pub fn checked(self) -> Result<Self> {
        let size = self.shape.iter().try_fold(1usize, |size, &n| size.checked_mul(n.max(1)));
        match size {
            Some(size) if size <= Self::MAX_ELEMENTS => Ok(self),
            _ => Err(error!(Shape, "{self} has more elements than any device can hold")),
        }
    }

    /// One element of this type.
    pub fn scalar(&self) -> Self {
        Self::new(self.dtype, [])
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
