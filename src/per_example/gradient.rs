//! One parameter's per-example gradients, and the choice between their two forms.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use super::dense::Examples;
use super::terms::{Factor, Term, Terms};
use crate::array::DType;
use crate::graph::{Graph, NodeId, Tensor, Variable};

/// How a parameter's per-example gradients are held while something is computed from them.
/// The results agree to rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// As a layer's inputs and output gradients, whose product is never formed.
    Factored,
    /// In full, for a bounded number of examples at a time.
    Dense,
}

/// Writing an element and reading it back costs about as much as this many multiplications.
pub(super) const MEMORY_COST: usize = 16;

pub(super) struct Gradient<'g> {
    pub variable: Variable,
    /// In the graph of one example.
    pub one: Tensor<'g>,
    pub terms: Option<Terms<'g>>,
    pub examples: Rc<RefCell<Examples<'g>>>,
    /// The predicate of the `cond` branch that the gradients were taken in.
    pub guard: Option<NodeId>,
    pub preferred: Option<Form>,
    /// Set once something has asked.
    pub norms: OnceCell<Norms<'g>>,
}

/// The squared norms of one parameter's gradients: `[B]`.
#[derive(Clone, Copy)]
pub(super) struct Norms<'g> {
    pub squared: Tensor<'g>,
    /// `squared` and all that rounding could have hidden where parts cancel: what clipping goes by.
    pub ceiling: Tensor<'g>,
    pub form: Form,
}

impl<'g> Gradient<'g> {
    pub fn graph(&self) -> &'g Graph {
        self.one.graph
    }

    pub fn batch(&self) -> usize {
        self.examples.borrow().vectorizer.batch
    }

    pub fn chunk_elements(&self) -> usize {
        self.examples.borrow().chunk_elements
    }

    /// The type that everything is computed in.
    pub fn dtype(&self) -> DType {
        self.one.dtype().widened()
    }

    pub fn zeros(&self, shape: impl AsRef<[usize]>) -> Tensor<'g> {
        self.graph().zeros(self.dtype(), shape)
    }

    pub fn ranges(&self) -> Vec<Range<usize>> {
        self.examples.borrow().ranges(self.one)
    }

    /// `[examples, elements]`
    pub fn dense(&self, range: Range<usize>) -> Tensor<'g> {
        self.examples.borrow_mut().dense(self.one, range)
    }

    /// Applies `each` to every chunk of dense gradients, and joins the results along the batch.
    pub fn map_chunks(&self, each: impl Fn(Tensor<'g>) -> Tensor<'g>) -> Tensor<'g> {
        self.graph().concat(self.ranges().into_iter().map(|range| each(self.dense(range))), 0)
    }

    /// Adds up `each` of every chunk of dense gradients, in the parameter's shape.
    pub fn sum_chunks(&self, each: impl Fn(Tensor<'g>, Range<usize>) -> Tensor<'g>) -> Tensor<'g> {
        let parts = self.ranges().into_iter().map(|range| each(self.dense(range.clone()), range));
        total(parts).expect("there is at least one range").reshape(self.one.shape())
    }

    pub fn factors(&self) -> Option<Vec<[Factor<'g>; 2]>> {
        self.terms.as_ref()?.factors()
    }

    pub fn shared(&self) -> Option<Tensor<'g>> {
        self.terms.as_ref()?.shared
    }

    /// The multiplications in one example's outer products.
    pub fn product_cost(&self) -> usize {
        let cost = |term: &Term<'g>| match term {
            Term::Outer(left, right) => left.positions() * left.work() * right.work(),
            Term::Conv { shape, .. } => shape
                .windows
                .iter()
                .fold(shape.images * self.one.numel(), |cost, window| cost * window.output),
        };
        self.terms.iter().flat_map(|terms| &terms.terms).map(cost).sum()
    }

    /// The cost of forming one example's dense gradient, and reading it.
    pub fn dense_cost(&self) -> usize {
        self.product_cost() + MEMORY_COST * self.one.numel()
    }

    /// Picks a form for `purpose`, and notes it for the plan. Costs are multiplications an example;
    /// a factored form that does not exist has none.
    pub fn choose(&self, purpose: &str, factored: Option<usize>, dense: usize) -> Form {
        let (form, cost) = match (factored, self.preferred) {
            (Some(cost), Some(Form::Factored)) => (Form::Factored, cost),
            (Some(cost), None) if cost <= dense => (Form::Factored, cost),
            _ => (Form::Dense, dense),
        };
        let how = match (form, self.ranges().len()) {
            (Form::Factored, _) => "factored".to_owned(),
            (Form::Dense, 1) => "dense".to_owned(),
            (Form::Dense, chunks) => format!("dense in {chunks} chunks"),
        };
        let name = self.graph().variables().name(self.variable);
        self.graph().note(format!("{purpose} of `{name}`: {how}, cost {cost} an example"));
        form
    }
}

pub(super) fn total<'g>(parts: impl IntoIterator<Item = Tensor<'g>>) -> Option<Tensor<'g>> {
    parts.into_iter().reduce(|sum, part| sum + part)
}
