//! Host functions and conditionals.

use pergrad::{Array, DType, Effect, ErrorKind, Graph, Program, Result, Tensor, Variable};

use crate::common::{Target, assert_fails, assert_values, in_own_process, on_every_device};
use crate::{assert_scalars, run};

fn on_host<'g>(name: &str, x: Tensor<'g>, function: fn(f32) -> f32) -> Tensor<'g> {
    x.graph().host(name, [x], [(DType::F32, vec![])], move |[x]| Ok([function(x.item()?).into()]))
        [0]
}

/// A host function that returns its second argument.
fn h<'g>(a: Tensor<'g>, b: Tensor<'g>) -> Tensor<'g> {
    a.graph().host("h", [a, b], [(DType::F32, vec![])], |[_, b]| Ok([b.clone()]))[0]
}

/// What a program that stores its input can build on.
#[derive(Clone, Copy)]
struct Stored<'g> {
    g: &'g Graph,
    s: Variable,
    put: Effect<'g>,
    /// The input, after `put`.
    x: Tensor<'g>,
}

/// Feeds 2, 4 and 6 to a program that assigns its input to `s`, and returns the last output of each run.
fn feed_three<const O: usize>(
    on: Target,
    body: impl for<'g> Fn(Stored<'g>) -> [Tensor<'g>; O] + Sync,
) -> Result<Vec<f32>> {
    let mut store = on.store()?;
    let s = store.variable("s", 0f32)?;
    let mut program = Program::new(|g, [x]| {
        let put = s.assign(x);
        body(Stored { g, s, put, x: g.after([put], || x.stop_gradient()) })
    });
    [2f32, 4.0, 6.0].iter().map(|x| program.run(&mut store, x)?[O - 1].item()).collect()
}

fn b22_an_ordered_argument_does_not_order_a_read_beside_it(on: Target) -> Result<()> {
    let result = feed_three(on, |Stored { g, s, x, .. }| [h(x, g.read(s))]);
    assert_fails(result, ErrorKind::Conflict, &["`s`"]);
    Ok(())
}

fn b23_an_ordered_input_is_always_current(on: Target) -> Result<()> {
    assert_eq!(feed_three(on, |Stored { x, .. }| [h(x, x)])?, [2.0, 4.0, 6.0]);
    assert_eq!(feed_three(on, |Stored { x, .. }| [x])?, [2.0, 4.0, 6.0]);
    Ok(())
}

fn b24_reading_a_variable_does_not_run_its_assign(on: Target) -> Result<()> {
    let result = feed_three(on, |Stored { g, s, .. }| [g.read(s).stop_gradient()]);
    assert_fails(result, ErrorKind::DanglingAssign, &["`s`"]);
    Ok(())
}

fn b25_fetching_both_does_not_order_them(on: Target) -> Result<()> {
    let result = feed_three(on, |Stored { g, s, x, .. }| [x, g.read(s).stop_gradient()]);
    assert_fails(result, ErrorKind::Conflict, &["`s`"]);
    Ok(())
}

fn b26_stop_gradient_does_not_order_a_read(on: Target) -> Result<()> {
    let result = feed_three(on, |Stored { g, s, x, .. }| [h(x, g.read(s).stop_gradient())]);
    assert_fails(result, ErrorKind::Conflict, &["`s`"]);
    Ok(())
}

fn b27_an_edge_to_the_read_settles_it(on: Target) -> Result<()> {
    fn fresh(Stored { g, s, put, .. }: Stored<'_>) -> Tensor<'_> {
        g.after([put], || g.read(s))
    }
    assert_eq!(feed_three(on, |it| [h(it.x, fresh(it))])?, [2.0, 4.0, 6.0]);
    assert_eq!(feed_three(on, |it| [it.x, fresh(it).stop_gradient()])?, [2.0, 4.0, 6.0]);
    assert_eq!(feed_three(on, |it| [h(it.x, fresh(it).stop_gradient())])?, [2.0, 4.0, 6.0]);
    Ok(())
}

fn b28_a_host_result_does_not_alias_the_variable(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let s = store.variable("s", 1f32)?;
    let results = run(&mut store, |g| {
        let r = on_host("identity", g.read(s), |s| s);
        let write = g.after([r], || s.assign_add(r.full_like(1.0)));
        [g.after([write], || 1.5 * r)]
    })?;
    assert_scalars(results, [1.5]);
    assert_values(&store.get(s)?, [2.0]);
    Ok(())
}

fn b29_a_host_function_cannot_reach_the_store(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let s = store.variable("s", 1f32)?;
    let results = run(&mut store, |g| {
        g.host("add", [g.read(s)], [(DType::F32, vec![])], |[s]| {
            // The argument is borrowed immutably, so only a copy can change.
            let mut own = s.view::<f32>()?.to_owned();
            own += 10.0;
            Ok([Array::from(own)])
        })
    })?;
    assert_scalars(results, [11.0]);
    assert_values(&store.get(s)?, [1.0]);
    Ok(())
}

fn b30_a_host_function_with_no_rule_refuses_a_gradient(on: Target) -> Result<()> {
    let mut program = Program::new(|_, [x]| [(on_host("square", x, |x| x * x) + x).grad(x)]);
    let result = program.run(&mut on.store()?, 2f32);
    assert_fails(result, ErrorKind::NotDifferentiable, &["`square`", "custom_gradient"]);
    Ok(())
}

fn b31_a_host_function_takes_a_rule(on: Target) -> Result<()> {
    let mut program = Program::new(|g, [x]| {
        [2.0, 0.0].map(|slope| {
            let square = |[x]: [_; 1]| [on_host("square", x, |x| x * x)];
            let [y] = g.custom_gradient([x], square, move |[x], _, [dy]| [slope * x * dy]);
            (y + x).grad(x)
        })
    });
    assert_scalars(program.run(&mut on.store()?, 2f32)?, [5.0, 1.0]);
    Ok(())
}

/// What `scene` prints under the label `shown`.
fn printed(on: Target, scene: fn(Target) -> Result<()>) -> Result<Vec<String>> {
    let text = in_own_process(|| scene(on))?;
    Ok(text.lines().filter(|line| line.starts_with("shown: ")).map(str::to_owned).collect())
}

fn b32_only_the_branch_taken_prints(on: Target) -> Result<()> {
    let lines = printed(on, |on| {
        let mut program = Program::new(|g, [one]| {
            [g.cond(one.gt(2.0), || one.print("shown"), || (3.0 * one).print("shown"))]
        });
        assert_scalars(program.run(&mut on.store()?, 1f32)?, [3.0]);
        Ok(())
    })?;
    assert_eq!(lines, ["shown: 3"]);
    Ok(())
}

fn b33_an_assign_in_the_branch_not_taken_does_not_happen(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let c = store.variable("c", 0f32)?;
    let mut program = Program::new(|g, [x]| {
        [g.cond(x.gt(2.0), || c.assign_add(x.full_like(1.0)).value(), || -x)]
    });
    assert_scalars(program.run(&mut store, 1f32)?, [-1.0]);
    assert_values(&store.get(c)?, [0.0]);
    assert_scalars(program.run(&mut store, 3f32)?, [1.0]);
    assert_values(&store.get(c)?, [1.0]);
    Ok(())
}

fn b34_effects_built_outside_the_branches_always_happen(on: Target) -> Result<()> {
    let lines = printed(on, |on| {
        let mut store = on.store()?;
        let c = store.variable("c", 0f32)?;
        let mut program = Program::new(|g, [one]| {
            let (a, b, count) = (one.print("shown"), (3.0 * one).print("shown"), c.assign_add(one));
            [g.cond(one.gt(2.0), || a.after([count]), || b)]
        });
        assert_scalars(program.run(&mut store, 1f32)?, [3.0]);
        assert_values(&store.get(c)?, [1.0]);
        Ok(())
    })?;
    assert_eq!(lines, ["shown: 1", "shown: 3"]);
    Ok(())
}

fn b35_no_nan_leaks_from_the_branch_not_taken(on: Target) -> Result<()> {
    let mut program = Program::new(|g, [x]| [g.cond(x.gt(0.0), || x.log(), || -x).grad(x)]);
    assert_scalars(program.run(&mut on.store()?, 0f32)?, [-1.0]);
    assert_scalars(program.run(&mut on.store()?, 4f32)?, [0.25]);
    Ok(())
}

on_every_device!(
    b22_an_ordered_argument_does_not_order_a_read_beside_it,
    b23_an_ordered_input_is_always_current,
    b24_reading_a_variable_does_not_run_its_assign,
    b25_fetching_both_does_not_order_them,
    b26_stop_gradient_does_not_order_a_read,
    b27_an_edge_to_the_read_settles_it,
    b28_a_host_result_does_not_alias_the_variable,
    b29_a_host_function_cannot_reach_the_store,
    b30_a_host_function_with_no_rule_refuses_a_gradient,
    b31_a_host_function_takes_a_rule,
    b32_only_the_branch_taken_prints,
    b33_an_assign_in_the_branch_not_taken_does_not_happen,
    b34_effects_built_outside_the_branches_always_happen,
    b35_no_nan_leaks_from_the_branch_not_taken,
);
