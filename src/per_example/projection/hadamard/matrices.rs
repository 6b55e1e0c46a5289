//! The sketch of large matrices: a sum of Kronecker sketches, one for each band.
//!
//! Each [side](super::side) gives a matrix for each band, with 32 and 64 rows for 2,048 dimensions. A
//! gradient `G` becomes the sum over bands of `A G B'`. One such product would lose most of each side,
//! but the bands keep it between them. For factors, the sum over bands and positions is one product.

use std::collections::HashMap;

use super::side::{Side, Sizes};
use crate::array::DType;
use crate::graph::{Graph, Tensor};
use crate::per_example::cost::count;
use crate::per_example::gradient::{Form, Gradient, total};
use crate::per_example::projection::draws::Draws;
use crate::per_example::terms::Factor;

/// Fewer would not fill a CPU's vectors, and so would save no time.
const LEAST_BANDS: usize = 16;
/// The most that a side may add to the variance of a cosine, in units of `1 / dimensions`.
const SIDE_VARIANCE: f64 = 1.125;

/// The sum of the sketches of the matrices so far.
pub(super) struct MatrixSketch<'g> {
    dimensions: usize,
    seed: u64,
    dtype: DType,
    /// A side depends on no parameter's name. So all layers share a few tables, and layers with one
    /// input transform it once.
    sides: HashMap<(&'static str, Sizes), Side<'g>>,
    /// `[B, dimensions]`, rounded up to a power of two.
    sum: Option<Tensor<'g>>,
}

impl<'g> MatrixSketch<'g> {
    pub fn new(dimensions: usize, seed: u64, dtype: DType) -> Self {
        Self { dimensions, seed, dtype, sides: HashMap::new(), sum: None }
    }

    pub fn add(&mut self, gradient: &Gradient<'g>, [rows, columns]: [usize; 2]) {
        let sizes = sizes(rows.min(columns), rows.max(columns), self.dimensions);
        let matrix = Matrix {
            gradient,
            shape: [rows, columns],
            sizes,
            shorter: self.side(gradient.graph(), "shorter", sizes[0]),
            longer: self.side(gradient.graph(), "longer", sizes[1]),
        };
        let sketch = matrix.sketch().flatten(1).cast(self.dtype);
        // These signs are all that keeps parameters of one shape apart.
        let draws = Draws::of_parameter(gradient, self.seed);
        let signed = sketch * draws.signs(draws.graph.arange(sketch.extent(1)), self.dtype);
        self.sum = Some(self.sum.map_or(signed, |sum| sum + signed));
    }

    /// `[B, dimensions]`, unless there was no matrix. Numbers past the dimensions wrap around.
    pub fn finish(self) -> Option<Tensor<'g>> {
        let (sum, dimensions) = (self.sum?, self.dimensions);
        let extra = sum.extent(1) - dimensions;
        if extra == 0 {
            return Some(sum);
        }
        let wrapped = sum.slice(1, dimensions..).pad(1, 0, dimensions - extra, 0.0);
        Some(sum.slice(1, ..dimensions) + wrapped)
    }

    fn side(&mut self, graph: &'g Graph, name: &'static str, sizes: Sizes) -> Side<'g> {
        let new = || Side::new(sizes, Draws::new(graph, self.seed).named(name), self.dtype);
        *self.sides.entry((name, sizes)).or_insert_with(new)
    }
}

/// Those of a matrix's shorter and longer side, with the fewest bands that are accurate enough.
fn sizes(shorter: usize, longer: usize, dimensions: usize) -> [Sizes; 2] {
    let results = dimensions.next_power_of_two();
    let down = 1 << (results.ilog2() / 2);
    let mut bands = LEAST_BANDS;
    loop {
        let sides = [(shorter, down), (longer, results / down)].map(|(width, outputs)| Sizes {
            width,
            outputs,
            bands,
        });
        if sides.iter().all(|side| side.variance() * dimensions as f64 <= SIDE_VARIANCE) {
            return sides;
        }
        bands *= 2;
    }
}

/// One parameter, and its sides.
struct Matrix<'a, 'g> {
    gradient: &'a Gradient<'g>,
    shape: [usize; 2],
    /// Those of the shorter side, and of the longer.
    sizes: [Sizes; 2],
    shorter: Side<'g>,
    longer: Side<'g>,
}

impl<'g> Matrix<'_, 'g> {
    /// `[B, the shorter side's outputs, the longer side's]`
    fn sketch(&self) -> Tensor<'g> {
        let gradient = self.gradient;
        let factors = self.factors();
        let factored = factors.as_deref().map(|factors| self.factored_cost(factors));
        let form = gradient.choose("projection", factored, self.dense_cost());
        let Some(factors) = factors.filter(|_| form == Form::Factored) else {
            return gradient.map_chunks(|dense| self.of_dense(dense));
        };
        let own = factors.into_iter().map(|term| self.of_term(term));
        let shared = gradient.shared().map(|shared| self.of_dense(shared.unsqueeze(0)));
        let sum = total(own.chain(shared)).unwrap_or(gradient.zeros([]));
        sum.broadcast_to([gradient.batch(), self.sizes[0].outputs, self.sizes[1].outputs])
    }

    fn is_tall(&self) -> bool {
        self.shape[0] > self.shape[1]
    }

    /// Each term's shorter and longer factor, if they are the matrix's sides.
    fn factors(&self) -> Option<Vec<[Factor<'g>; 2]>> {
        let mut terms = self.gradient.factors()?;
        if terms.iter().any(|[left, _]| left.width() != self.shape[0]) {
            return None;
        }
        if self.is_tall() {
            terms.iter_mut().for_each(|term| term.reverse());
        }
        Some(terms)
    }

    /// The shorter factor may be one example's, which then stands for all.
    fn of_term(&self, [shorter, longer]: [Factor<'g>; 2]) -> Tensor<'g> {
        let (left, right) = (self.shorter.transform(shorter), self.longer.transform(longer));
        let left = left.broadcast_to([right.extent(0), left.extent(1), left.extent(2)]);
        left.product(right.t(), true)
    }

    /// A matrix is itself a term, with the identity matrix as its shorter factor.
    fn of_dense(&self, dense: Tensor<'g>) -> Tensor<'g> {
        let matrices = dense.reshape([dense.extent(0), self.shape[0], self.shape[1]]);
        let wide = if self.is_tall() { matrices.t() } else { matrices };
        let rows = wide.extent(1);
        let identity = Factor::OneHot(dense.graph.arange(rows).unsqueeze(0), rows);
        self.of_term([identity, Factor::Dense(wide)])
    }

    fn factored_cost(&self, terms: &[[Factor<'g>; 2]]) -> f64 {
        let mut seconds = self.gradient.patch_cost();
        for term in terms {
            let positions = term[0].positions();
            seconds += self.joining_cost(positions);
            for (sizes, factor) in self.sizes.iter().zip(term) {
                if factor.is_dense() {
                    seconds += sizes.cost(self.gradient, positions);
                }
            }
        }
        seconds
    }

    fn dense_cost(&self) -> f64 {
        let [shorter, longer] = self.sizes;
        self.gradient.dense_cost()
            + longer.cost(self.gradient, shorter.width)
            + self.joining_cost(shorter.width)
    }

    /// The product of the two sides.
    fn joining_cost(&self, positions: usize) -> f64 {
        let [shorter, longer] = self.sizes;
        let multiplications = count([positions, shorter.bands, shorter.outputs, longer.outputs]);
        self.gradient.product(multiplications, 0.0, self.gradient.dtype())
    }
}
