//! Per-example gradients, and work that is done once.

use ndarray::array;
use pergrad::optim::{Optimizer, Sgd};
use pergrad::{
    Array, Backward, DType, ErrorKind, Graph, PlanSummary, Program, Result, Tensor, Variable,
};

use crate::common::{Target, assert_fails, assert_values, on_every_device, random};
use crate::{assert_scalars, run};

/// A linear regression on three examples.
#[derive(Clone, Copy)]
struct Regression<'g> {
    g: &'g Graph,
    parameters: [Variable; 2],
    batch: [Tensor<'g>; 2],
}

impl<'g> Regression<'g> {
    fn losses_of(self, [x, y]: [Tensor<'g>; 2]) -> Tensor<'g> {
        let [w, b] = self.parameters.map(|parameter| self.g.read(parameter));
        (x.matmul(w) + b - y).square()
    }

    fn losses(self) -> Tensor<'g> {
        self.losses_of(self.batch)
    }

    fn per_example(self) -> pergrad::PerExample<'g> {
        self.g.per_example(self.parameters, self.batch, |one| self.losses_of(one))
    }
}

fn regression<const O: usize>(
    on: Target,
    body: impl for<'g> Fn(Regression<'g>) -> [Tensor<'g>; O] + Sync,
) -> Result<[Array; O]> {
    let mut store = on.store()?;
    let parameters = [store.variable("w", [1f32, -1.0])?, store.variable("b", 0.5f32)?];
    let batch = (array![[1f32, 2.0], [3.0, 4.0], [0.0, 1.0]], [0f32, 1.0, -1.0]);
    Program::new(|g, batch| body(Regression { g, parameters, batch })).run(&mut store, batch)
}

fn b70_the_gradient_of_a_vector_is_that_of_its_sum(on: Target) -> Result<()> {
    let [dw, db] = regression(on, |it| it.losses().grad(it.parameters))?;
    assert_values(&dw, [-10.0, -13.0]);
    assert_values(&db, [-3.0]);
    let [dw, db] = regression(on, |it| it.losses().mean().grad(it.parameters))?;
    assert_values(&dw, [-10.0 / 3.0, -13.0 / 3.0]);
    assert_values(&db, [-1.0]);
    Ok(())
}

fn b71_one_pass_gives_each_examples_gradient(on: Target) -> Result<()> {
    let [losses, dw, db] = regression(on, |it| {
        let (each, [w, b]) = (it.per_example(), it.parameters);
        [each.losses(), each.dense(w), each.dense(b)]
    })?;
    assert_values(&losses, [0.25, 2.25, 0.25]);
    assert_values(&dw, [-1.0, -2.0, -9.0, -12.0, 0.0, 1.0]);
    assert_values(&db, [-1.0, -3.0, 1.0]);
    assert_eq!((dw.shape(), db.shape()), (&[3, 2][..], &[3][..]));
    Ok(())
}

fn b72_norms_and_clipped_sums_cover_all_parameters(on: Target) -> Result<()> {
    let [squares, dw, db] = regression(on, |it| {
        let each = it.per_example();
        let sums = each.clipped_sum(2.0);
        [each.squared_norms(), sums[0], sums[1]]
    })?;
    assert_values(&squares, [6.0, 234.0, 2.0]);
    assert_values(&dw, [-1.993193, -2.201922]);
    assert_values(&db, [-0.208729]);
    Ok(())
}

fn b73_a_seed_gives_a_weighted_sum(on: Target) -> Result<()> {
    let [dw, db] = regression(on, |it| {
        Backward::seeded(it.losses(), it.g.constant([1f32, 0.0, 2.0])).grad(it.parameters)
    })?;
    assert_values(&dw, [-1.0, 0.0]);
    assert_values(&db, [1.0]);
    Ok(())
}

fn count(plan: &PlanSummary, word: &str) -> usize {
    plan.to_string().split(|c: char| !c.is_alphanumeric()).filter(|&other| other == word).count()
}

fn b74_equal_expressions_are_computed_once(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let mut program = Program::new(|_, [y, z]| [(y + z) * (y + z) * (z + y)]);
    assert_eq!(count(&program.plan(&store, (1f32, 2f32))?, "add"), 1);
    assert_scalars(program.run(&mut store, (1f32, 2f32))?, [27.0]);
    Ok(())
}

fn b75_a_step_and_a_separate_gradient_share_the_backward_pass(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let (start, x) = (random(&[3, 4], 0), random(&[5, 3], 1));
    let w = store.variable("w", &start)?;
    let optimizer = Optimizer::with(Sgd::new(), 1.0).build(&mut store, [w])?;
    let mut program = Program::new(|g, [x]| {
        let loss = x.matmul(g.read(w)).tanh().sum();
        [loss.grad(w).after([optimizer.minimize(loss)])]
    });
    assert_eq!(count(&program.plan(&store, &x)?, "gemm"), 2);
    let [gradient] = program.run(&mut store, &x)?;
    let step = &start.view::<f32>()? - &store.get(w)?.view::<f32>()?;
    assert_values(&gradient, Array::from(step).to_vec::<f64>());
    Ok(())
}

fn b76_random_draws_are_never_merged(on: Target) -> Result<()> {
    let [a, b] = run(&mut on.store()?, |g| [(); 2].map(|()| g.uniform(DType::F32, [8])))?;
    assert!(a.to_vec::<f32>().iter().zip(b.to_vec::<f32>()).all(|(&a, b)| a != b), "{a} {b}");
    Ok(())
}

fn embedding(g: &Graph, w: Variable) -> Tensor<'_> {
    g.read(w) * g.constant([1f32, 2.0, 3.0])
}

fn b77_nothing_is_cached_between_runs(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let w = store.variable("w", 2f32)?;
    let mut program = Program::new(|g, [entries]| {
        let sum = embedding(g, w).take(0, entries).sum();
        [sum, sum.grad(w)]
    });
    assert_scalars(program.run(&mut store, [0i64, 1])?, [6.0, 3.0]);
    assert_scalars(program.run(&mut store, [1i64, 2])?, [10.0, 5.0]);
    run(&mut store, |g| [w.assign(g.constant(1f32)).done()])?;
    assert_scalars(program.run(&mut store, [1i64, 2])?, [5.0, 5.0]);
    Ok(())
}

fn b78_a_variable_caches_a_value_and_cuts_its_gradient(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let (w, cache) = (store.variable("w", 2f32)?, store.state("cache", [0f32; 3])?);
    run(&mut store, |g| [cache.assign(embedding(g, w)).done()])?;
    let mut program = Program::new(|g, [entries]| [g.read(cache).take(0, entries).sum()]);
    assert_eq!(count(&program.plan(&store, [0i64, 1])?, "mul"), 0);
    assert_scalars(program.run(&mut store, [0i64, 1])?, [6.0]);
    assert_scalars(program.run(&mut store, [1i64, 2])?, [10.0]);
    assert_fails(run(&mut store, |g| [g.read(cache).grad(w)]), ErrorKind::Unconnected, &["`w`"]);
    Ok(())
}

on_every_device!(
    b70_the_gradient_of_a_vector_is_that_of_its_sum,
    b71_one_pass_gives_each_examples_gradient,
    b72_norms_and_clipped_sums_cover_all_parameters,
    b73_a_seed_gives_a_weighted_sum,
    b74_equal_expressions_are_computed_once,
    b75_a_step_and_a_separate_gradient_share_the_backward_pass,
    b76_random_draws_are_never_merged,
    b77_nothing_is_cached_between_runs,
    b78_a_variable_caches_a_value_and_cuts_its_gradient,
);
