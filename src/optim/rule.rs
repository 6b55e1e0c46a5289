//! What an optimiser does to one parameter.

use crate::error::Result;
use crate::graph::Tensor;

/// An update formula. Implement it to add an optimiser; [`Optimizer`](super::Optimizer) does the rest.
///
/// ```
/// use pergrad::optim::{Optimizer, Rule, Update};
/// use pergrad::{Device, Error, ErrorKind, Result, Store, Tensor};
///
/// /// Gradient descent with each entry of the gradient clipped to this size.
/// struct Clipped(f64);
///
/// impl Rule for Clipped {
///     fn slots(&self) -> &[&'static str] {
///         &[]
///     }
///
///     fn apply<'g>(&self, update: &Update<'g>, _: &mut [Tensor<'g>]) -> Tensor<'g> {
///         let rate = update.rate.cast(update.value.dtype());
///         update.value - rate * update.gradient.clip(-self.0, self.0)
///     }
///
///     fn validate(&self) -> Result<()> {
///         match self.0 > 0.0 {
///             true => Ok(()),
///             false => Err(Error::new(ErrorKind::InvalidArgument, "the size must be positive")),
///         }
///     }
/// }
///
/// let mut store = Store::new(Device::Cpu)?;
/// let w = store.variable("w", [0f32, 0.0])?;
/// let refusal = Optimizer::with(Clipped(-1.0), 0.1).build(&mut store, [w]).unwrap_err();
/// assert_eq!(refusal.to_string(), "the size must be positive");
/// # Ok::<(), Error>(())
/// ```
pub trait Rule: Send + Sync + 'static {
    /// The names of the tensors that it keeps for each parameter. They start as zeros.
    fn slots(&self) -> &[&'static str];

    /// Returns the parameter's new value, and replaces each of `slots` with its own.
    fn apply<'g>(&self, update: &Update<'g>, slots: &mut [Tensor<'g>]) -> Tensor<'g>;

    /// Refuses settings that make no sense.
    fn validate(&self) -> Result<()> {
        Ok(())
    }
}

/// What a [`Rule`] is given for one parameter.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Update<'g> {
    /// The parameter's value, in at least 32 bits. The slots have this type too.
    pub value: Tensor<'g>,
    /// Its gradient, after any accumulation and clipping.
    pub gradient: Tensor<'g>,
    /// The learning rate: an `f64` scalar.
    pub rate: Tensor<'g>,
    /// The number of this update of the parameter, counting from 1: an `f64` scalar. Updates that
    /// were made while it was frozen do not count.
    pub step: Tensor<'g>,
    /// Every parameter's step, and the position of this one's.
    pub(super) steps: (Tensor<'g>, usize),
}

impl<'g> Update<'g> {
    /// An elementwise formula of [`step`](Self::step). Built on all the parameters' steps, it is the
    /// same for each, and so is computed once.
    pub(super) fn of_step(&self, formula: impl FnOnce(Tensor<'g>) -> Tensor<'g>) -> Tensor<'g> {
        let (all, position) = self.steps;
        formula(all).at(0, position)
    }

    /// The gradient with an L2 penalty's added.
    pub(super) fn decayed_gradient(&self, weight_decay: f64) -> Tensor<'g> {
        if weight_decay == 0.0 { self.gradient } else { self.gradient + weight_decay * self.value }
    }
}
