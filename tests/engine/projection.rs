//! Random projections: the map that users' files depend on, and its accuracy where sketches are weak.

use ndarray::{Array2, Array3, Axis, s};
use pergrad::data::load_safetensors;
use pergrad::nn::{Conv, Linear};
use pergrad::{Array, DType, Form, PerExample, Program, ProjectionMap, Result, Store};
use pergrad::{Tensor, Variable};

use crate::common::{Target, difference, fixture, on_every_device, random};

const DIMENSIONS: usize = 2048;
const EXAMPLES: usize = 16;

/// Gradients that are the sum over positions of `left[t] (x) right[t]`.
fn outer_products<'g>(weight: Variable, factors: [Tensor<'g>; 2]) -> PerExample<'g> {
    let g = factors[0].graph();
    g.per_example([weight], factors, |[left, right]| {
        (left.matmul(g.read(weight).flatten(1)) * right).sum()
    })
}

fn zeros(store: &mut Store, name: &str, shape: &[usize]) -> Result<Variable> {
    store.variable(name, Array::zeros(DType::F32, shape)?)
}

/// The fixture is from the map's definition, in NumPy. It has a case for each rule of the map's sizes.
fn the_map_never_changes(on: Target) -> Result<()> {
    let factor = |width: usize| {
        let entry = |index: usize| (index * index % 101 % 9) as f32 - 4.0;
        Array3::from_shape_fn((1, 2, width), |(_, position, at)| entry(position * width + at))
    };
    for (name, expected) in load_safetensors(fixture("projection.safetensors"))? {
        let shape: Vec<usize> = name.split('x').map(|extent| extent.parse().unwrap()).collect();
        let mut store = on.store()?;
        let weight = zeros(&mut store, &name, &shape)?;
        let (rows, columns) = (shape[0], shape[1..].iter().product());
        let is_small = rows * columns < 100_000;
        let forms = if is_small { &[Form::Factored, Form::Dense][..] } else { &[Form::Factored] };
        let mut program = Program::dynamic(|_, factors| {
            let project = |&form| {
                let each = outer_products(weight, [factors[0], factors[1]]).prefer(form);
                each.project_with(ProjectionMap::HadamardSketch2, expected.len(), 5).squeeze(0)
            };
            forms.iter().map(project).collect()
        });
        for actual in program.run(&mut store, (factor(rows), factor(columns)))? {
            assert_eq!(difference(&actual, &expected, 1e-5), None, "{name}");
        }
    }
    Ok(())
}

/// Lookups, a tied head and weight decay give every kind of term, and chunks split the batch.
fn a_table_is_projected_as_its_dense_gradient_is(on: Target) -> Result<()> {
    let ids = ndarray::array![[1i64, 299, 1], [0, 150, 151], [298, 7, 64]];
    for shape in [[300, 6], [6, 300]] {
        let mut store = on.store()?;
        let table = store.variable("table", random(&shape, 0))?;
        let mut program = Program::new(|g, [ids]| {
            let each = g.per_example([table], [ids], |[ids]| {
                let rows = if shape[0] == 300 { g.read(table) } else { g.read(table).t() };
                let logits = rows.take(0, ids).tanh().matmul(rows.t());
                logits.cross_entropy(ids).sum() + 0.1 * rows.square().sum()
            });
            let each = each.prefer(Form::Factored).chunk_elements(600);
            let given =
                g.per_example([table], [each.dense(table).stop_gradient()], |[gradient]| {
                    (gradient * g.read(table)).sum()
                });
            [each.project(64, 1), given.project(64, 1)]
        });
        assert!(program.plan(&store, &ids)?.to_string().contains("`table`: factored"));
        let [factored, dense] = program.run(&mut store, &ids)?;
        assert_eq!(difference(&factored, &dense, 1e-5), None);
    }
    Ok(())
}

/// Parameters share tables and products, which must not change what each one adds.
fn a_parameter_is_projected_alike_in_any_company(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let layers = [
        Linear::new(&mut store, "first", 40, 40)?,
        Linear::new(&mut store, "second", 40, 40)?,
        Linear::new(&mut store, "third", 40, 9)?,
    ];
    let parameters = store.parameters();
    let mut program = Program::new(|g, [x]| {
        let loss = |[x]: [_; 1]| layers.iter().fold(x, |x, layer| layer.forward(x).sin()).sum();
        let of = |parameters: &[Variable]| g.per_example(parameters, [x], loss);
        let alone = parameters.iter().map(|&parameter| of(&[parameter]).project(100, 2));
        [
            alone.reduce(|sum, part| sum + part).unwrap(),
            of(&parameters).project(100, 2),
            of(&parameters).chunk_elements(500).project(100, 2),
        ]
    });
    let [expected, together, in_chunks] = program.run(&mut store, random(&[3, 2, 40], 0))?;
    assert_eq!(difference(&together, &expected, 1e-5), None);
    assert_eq!(difference(&in_chunks, &expected, 1e-5), None);
    Ok(())
}

on_every_device!(
    the_map_never_changes,
    a_table_is_projected_as_its_dense_gradient_is,
    a_parameter_is_projected_alike_in_any_company,
);

/// The RMS error of the cosines between different examples.
fn cosine_error([estimate, exact]: [Array; 2]) -> f64 {
    let cosines = |gram: Array| {
        let gram = Array2::from_shape_vec((EXAMPLES, EXAMPLES), gram.to_vec::<f64>()).unwrap();
        let norms = gram.diag().sqrt();
        gram / &norms / norms.insert_axis(Axis(1))
    };
    let squares = (cosines(estimate) - cosines(exact)).pow2().sum();
    (squares / (EXAMPLES * (EXAMPLES - 1)) as f64).sqrt()
}

fn estimate_and_gram<'g>(each: &PerExample<'g>) -> [Tensor<'g>; 2] {
    let projections = each.project(DIMENSIONS, 0);
    [projections.matmul(projections.t()), each.gram()]
}

/// One position of each example.
fn noise(width: usize, seed: u64) -> Array3<f32> {
    let shape = [EXAMPLES, 1, width];
    Array3::from_shape_vec(shape, random(&shape, seed).to_vec()).unwrap()
}

/// Where examples share one factor, the other side's error is not averaged away.
fn alike(width: usize, seed: u64) -> Array3<f32> {
    0.1 * noise(width, seed) + noise(width, seed + 100).slice(s![..1, .., ..])
}

fn with_huge_features(mut values: Array3<f32>, step: usize) -> Array3<f32> {
    values.slice_mut(s![.., .., ..5 * step;step]).mapv_inplace(|value| 300.0 * value);
    values
}

#[test]
fn cosines_of_rank_one_gradients_are_nearly_as_good_as_a_gaussian_maps() -> Result<()> {
    let cases = [
        ("a huge matrix", noise(4500, 0), alike(2100, 1)),
        ("a small one", alike(130, 2), noise(130, 3)),
        ("a thin one", alike(8, 4), noise(4096, 5)),
        ("a vocabulary's first rows", with_huge_features(noise(50_257, 6), 1), alike(64, 7)),
        ("its scattered rows", with_huge_features(noise(50_257, 8), 4096), alike(64, 9)),
        ("huge features", alike(256, 10), with_huge_features(noise(784, 11), 64)),
        (
            "on both sides",
            with_huge_features(noise(768, 12), 1),
            with_huge_features(noise(768, 13), 1),
        ),
        ("the same huge rows in all", with_huge_features(alike(576, 14), 1), noise(1536, 15)),
        ("the same huge columns", noise(512, 16), with_huge_features(alike(2048, 17), 64)),
        ("those of a small matrix", noise(128, 18), with_huge_features(alike(128, 19), 1)),
        ("positive inputs", noise(300, 20), 0.1 * noise(1024, 21) + 1.0),
    ];
    for (case, left, right) in cases {
        let mut store = Target::cpu().store()?;
        let weight = zeros(&mut store, "weight", &[left.dim().2, right.dim().2])?;
        let mut program =
            Program::new(|_, factors| estimate_and_gram(&outer_products(weight, factors)));
        let error = cosine_error(program.run(&mut store, (left, right))?);
        assert!(error < 0.04, "{case}: {error}");
    }
    Ok(())
}

#[test]
fn so_are_those_of_convolutions_and_of_many_small_parameters() -> Result<()> {
    let mut store = Target::cpu().store()?;
    let conv = Conv::with_kernel([3, 3]).build(&mut store, "conv", 24, 80)?;
    let mut layers = Vec::new();
    for index in 0..12 {
        layers.push(Linear::new(&mut store, &format!("layer{index}"), 4, 4)?);
    }
    let small: Vec<_> = layers.iter().flat_map(|it| [it.weight, it.bias.unwrap()]).collect();
    for parameters in [vec![conv.weight], small] {
        let mut program = Program::new(|g, [x]| {
            estimate_and_gram(&g.per_example(&parameters, [x], |[x]| {
                let features = conv.forward(x + 0.5).relu();
                layers
                    .iter()
                    .map(|layer| layer.forward(features).sin().sum())
                    .reduce(|a, b| a + b)
                    .unwrap()
            }))
        });
        let error = cosine_error(program.run(&mut store, random(&[EXAMPLES, 24, 3, 6], 0))?);
        assert!(error < 0.04, "{} parameters: {error}", parameters.len());
    }
    Ok(())
}

/// They share their tables. Their gradients are equal in half of the examples, and opposite in the rest.
#[test]
fn matrices_of_one_shape_are_kept_apart() -> Result<()> {
    let mut store = Target::cpu().store()?;
    let weights = [zeros(&mut store, "a", &[130, 140])?, zeros(&mut store, "b", &[130, 140])?];
    let mut program = Program::new(|g, batch: [_; 3]| {
        estimate_and_gram(&g.per_example(weights, batch, |[left, right, sign]| {
            let [a, b] = weights.map(|weight| left.matmul(g.read(weight)));
            ((a + sign * b) * right).sum()
        }))
    });
    let signs = Array3::from_shape_fn((EXAMPLES, 1, 1), |(example, ..)| [1f32, -1.0][example % 2]);
    let error = cosine_error(program.run(&mut store, (alike(130, 0), alike(140, 1), signs))?);
    assert!(error < 0.04, "{error}");
    Ok(())
}
