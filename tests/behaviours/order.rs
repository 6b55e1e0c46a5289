//! Variables, and the order of reads and writes.

use pergrad::{DType, Effect, ErrorKind, Graph, Program, Result, Store, Tensor, Variable};

use crate::common::{Target, assert_fails, assert_values, on_every_device};
use crate::{assert_scalars, run};

fn with_scalars<const N: usize>(
    on: Target,
    values: [(&str, f32); N],
) -> Result<(Store, [Variable; N])> {
    let mut store = on.store()?;
    let variables = values.map(|(name, value)| store.variable(name, value).unwrap());
    Ok((store, variables))
}

fn b01_reading_changes_nothing(on: Target) -> Result<()> {
    let (mut store, [v]) = with_scalars(on, [("v", 1.0)])?;
    for _ in 0..2 {
        assert_scalars(run(&mut store, |g| [g.read(v) + 1.0])?, [2.0]);
    }
    assert_values(&store.get(v)?, [1.0]);
    Ok(())
}

fn b02_repointing_a_handle_is_not_an_assign(on: Target) -> Result<()> {
    let (mut store, [first, b]) = with_scalars(on, [("a", 1.0), ("b", 2.0)])?;
    let mut a = first;
    assert_scalars(run(&mut store, |g| [g.read(a)])?, [1.0]);
    a = b;
    assert_scalars(run(&mut store, |g| [g.read(a), g.read(first)])?, [2.0, 1.0]);
    Ok(())
}

fn b03_an_assign_yields_its_value_and_lasts(on: Target) -> Result<()> {
    let (mut store, [a, b]) = with_scalars(on, [("a", 1.0), ("b", 2.0)])?;
    assert_scalars(run(&mut store, |g| [a.assign(g.read(b)).value()])?, [2.0]);
    assert_scalars(run(&mut store, |g| [g.read(a)])?, [2.0]);
    Ok(())
}

fn b04_an_assign_that_no_output_reaches_is_refused(on: Target) -> Result<()> {
    let (mut store, [v]) = with_scalars(on, [("v", 1.0)])?;
    let result = run(&mut store, |g| {
        let _forgotten = v.assign(g.read(v) + 1.0);
        [g.read(v)]
    });
    assert_fails(result, ErrorKind::DanglingAssign, &["`v`", "order.rs", "(assign)"]);
    Ok(())
}

fn b05_programs_see_each_others_writes(on: Target) -> Result<()> {
    let (mut store, [v]) = with_scalars(on, [("v", 1.0)])?;
    let mut read = Program::new(|g, []| [g.read(v)]);
    let mut increment = Program::new(|g, []| [v.assign(g.read(v) + 1.0).value()]);
    assert_scalars(read.run(&mut store, ())?, [1.0]);
    assert_scalars(increment.run(&mut store, ())?, [2.0]);
    assert_scalars(increment.run(&mut store, ())?, [3.0]);
    assert_scalars(read.run(&mut store, ())?, [3.0]);
    Ok(())
}

/// `assign` on a tensor does not compile: this resolves to the stand-in only while `Tensor` has none.
fn b06_only_variables_are_assignable(on: Target) -> Result<()> {
    trait StandIn: Sized {
        fn assign(self, _: Tensor<'_>) -> &'static str {
            "not assignable"
        }
    }
    impl StandIn for Tensor<'_> {}

    let mut program = Program::new(|_, [x]| {
        assert_eq!([x.assign(x), (x + 1.0).assign(x)], ["not assignable"; 2]);
        [x]
    });
    assert_scalars(program.run(&mut on.store()?, 1f32)?, [1.0]);
    Ok(())
}

fn b07_a_second_read_beside_a_write_conflicts(on: Target) -> Result<()> {
    let (mut store, [v]) = with_scalars(on, [("v", 1.0)])?;
    let result = run(&mut store, |g| [v.assign(g.read(v) + 1.0).value(), 10.0 * g.read(v)]);
    assert_fails(result, ErrorKind::Conflict, &["`v` is read and written", "g.after"]);
    Ok(())
}

fn b08_reads_around_a_write_are_not_merged(on: Target) -> Result<()> {
    let (mut store, [v]) = with_scalars(on, [("v", 1.0)])?;
    let results = run(&mut store, |g| {
        let before = 3.0 * g.read(v);
        let write = g.after([before], || v.assign(before.full_like(2.0)));
        [before, g.after([write], || 3.0 * g.read(v))]
    })?;
    assert_scalars(results, [3.0, 6.0]);
    Ok(())
}

/// The loss, and its gradients for `w` and `b`, with `w` at 0 and at 2.
const OLD: [f64; 3] = [3.717526, -3.739046, -1.613977];
const NEW: [f64; 3] = [3.770942, 3.739119, 1.591115];

#[derive(Clone, Copy)]
struct Line {
    w: Variable,
    b: Variable,
}

impl Line {
    fn new(on: Target) -> Result<(Store, Self)> {
        let (store, [w, b]) = with_scalars(on, [("w", 0.0), ("b", 0.0)])?;
        Ok((store, Self { w, b }))
    }

    fn out(self, w: Tensor<'_>) -> Tensor<'_> {
        w * w.graph().constant([1f32, 2.0, 3.0]) + w.graph().read(self.b)
    }

    fn set(self, g: &Graph) -> Effect<'_> {
        self.w.assign(g.constant(2f32))
    }

    fn loss_and_gradients(self, out: Tensor<'_>) -> [Tensor<'_>; 3] {
        let loss = (out - out.graph().constant([1f32, 2.1, 2.9])).norm();
        let [dw, db] = loss.grad([self.w, self.b]);
        [loss, dw, db]
    }
}

fn b09_with_no_assign_the_old_value_is_used(on: Target) -> Result<()> {
    let (mut store, line) = Line::new(on)?;
    assert_scalars(run(&mut store, |g| line.loss_and_gradients(line.out(g.read(line.w))))?, OLD);
    Ok(())
}

fn b10_an_edge_to_a_result_does_not_order_its_read(on: Target) -> Result<()> {
    let (mut store, line) = Line::new(on)?;
    let result =
        run(&mut store, |g| line.loss_and_gradients(line.out(g.read(line.w)).after([line.set(g)])));
    assert_fails(result, ErrorKind::Conflict, &["`w`", "(read)", "(assign)"]);
    Ok(())
}

fn b11_a_write_after_the_forward_pass_leaves_gradients_old(on: Target) -> Result<()> {
    let (mut store, line) = Line::new(on)?;
    let results = run(&mut store, |g| {
        let out = line.out(g.read(line.w));
        line.loss_and_gradients(out.after([g.after([out], || line.set(g))]))
    })?;
    assert_scalars(results, OLD);
    assert_values(&store.get(line.w)?, [2.0]);
    Ok(())
}

fn b12_a_snapshot_outlives_a_later_write(on: Target) -> Result<()> {
    let (mut store, line) = Line::new(on)?;
    let results = run(&mut store, |g| {
        let w = g.read(line.w);
        let set = g.after([w], || line.set(g));
        line.loss_and_gradients(g.after([set], || line.out(w)))
    })?;
    assert_scalars(results, OLD);
    assert_values(&store.get(line.w)?, [2.0]);
    Ok(())
}

fn b13_a_read_after_a_write_is_new(on: Target) -> Result<()> {
    let (mut store, line) = Line::new(on)?;
    let results = run(&mut store, |g| {
        line.loss_and_gradients(line.out(g.after([line.set(g)], || g.read(line.w))))
    })?;
    assert_scalars(results, NEW);
    Ok(())
}

fn b14_gradients_use_the_value_that_the_forward_pass_used(on: Target) -> Result<()> {
    let (mut store, [w, x]) = with_scalars(on, [("w", 3.0), ("x", 2.0)])?;
    let results = run(&mut store, |g| {
        let o = g.read(w) * g.read(w) * g.read(x);
        let write = g.after([o], || w.assign(o.full_like(5.0)));
        let [dw, dx] = g.after([write], || o * o / 2.0).grad([w, x]);
        [o, dw, dx]
    })?;
    assert_scalars(results, [18.0, 216.0, 162.0]);
    Ok(())
}

fn b15_gradients_never_mix_two_values_of_a_weight(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let w = store.variable("w", ndarray::array![[0.5f32]])?;
    let x = store.variable("x", ndarray::array![[1f32]])?;
    let results = run(&mut store, |g| {
        let o = g.read(w).matmul(g.read(x)).tanh();
        let write = g.after([o], || w.assign(g.read(w) + 1.0));
        let [dw, dx] = o.grad([w, x]);
        [o.after([write]), dw, dx]
    })?;
    assert_scalars(results, [0.462117, 0.786448, 0.393224]);
    Ok(())
}

fn b16_two_unordered_writes_conflict(on: Target) -> Result<()> {
    let (mut store, [v]) = with_scalars(on, [("v", 0.0)])?;
    let result = run(&mut store, |g| [1f32, 2.0].map(|value| v.assign(g.constant(value)).done()));
    assert_fails(result, ErrorKind::Conflict, &["`v` is written twice", "g.after([earlier]"]);
    Ok(())
}

fn b17_even_additions_need_an_order(on: Target) -> Result<()> {
    let (mut store, [v]) = with_scalars(on, [("v", 0.0)])?;
    let unordered =
        run(&mut store, |g| [1f32, 2.0].map(|value| v.assign_add(g.constant(value)).value()));
    assert_fails(unordered, ErrorKind::Conflict, &["(assign_add)"]);
    let ordered = run(&mut store, |g| {
        let first = v.assign_add(g.constant(1f32));
        [first.value(), g.after([first], || v.assign_add(g.constant(2f32))).value()]
    })?;
    assert_scalars(ordered, [1.0, 3.0]);
    Ok(())
}

fn b18_an_unordered_swap_conflicts(on: Target) -> Result<()> {
    let (mut store, [a, b]) = with_scalars(on, [("a", 1.0), ("b", 2.0)])?;
    let result = run(&mut store, |g| [a.assign(g.read(b)).done(), b.assign(g.read(a)).done()]);
    assert_fails(result, ErrorKind::Conflict, &["is read and written"]);
    Ok(())
}

fn b19_an_ordered_swap_swaps(on: Target) -> Result<()> {
    let (mut store, [a, b]) = with_scalars(on, [("a", 1.0), ("b", 2.0)])?;
    run(&mut store, |g| {
        let [old_a, old_b] = [g.read(a), g.read(b)];
        g.after([old_a, old_b], || [a.assign(old_b).done(), b.assign(old_a).done()])
    })?;
    assert_scalars([store.get(a)?, store.get(b)?], [2.0, 1.0]);
    Ok(())
}

fn b20_a_write_ends_the_gradient_path(on: Target) -> Result<()> {
    let (mut store, [u, w]) = with_scalars(on, [("u", 3.0), ("w", 0.0)])?;
    let result = run(&mut store, |g| [w.assign(2.0 * g.read(u)).value().square().grad(u)]);
    assert_fails(result, ErrorKind::Unconnected, &["`u`", "an assign"]);
    Ok(())
}

fn b21_a_failed_run_changes_no_variable(on: Target) -> Result<()> {
    let (mut store, [v]) = with_scalars(on, [("v", 1.0)])?;
    let result = run(&mut store, |g| {
        let write = v.assign(g.constant(2f32));
        let outputs = [(DType::F32, vec![])];
        g.after([write], || g.host("broken", [], outputs, |[]| Err("no luck".into())))
    });
    assert_fails(result, ErrorKind::Host, &["`broken` failed: no luck"]);
    assert_values(&store.get(v)?, [1.0]);
    Ok(())
}

on_every_device!(
    b01_reading_changes_nothing,
    b02_repointing_a_handle_is_not_an_assign,
    b03_an_assign_yields_its_value_and_lasts,
    b04_an_assign_that_no_output_reaches_is_refused,
    b05_programs_see_each_others_writes,
    b06_only_variables_are_assignable,
    b07_a_second_read_beside_a_write_conflicts,
    b08_reads_around_a_write_are_not_merged,
    b09_with_no_assign_the_old_value_is_used,
    b10_an_edge_to_a_result_does_not_order_its_read,
    b11_a_write_after_the_forward_pass_leaves_gradients_old,
    b12_a_snapshot_outlives_a_later_write,
    b13_a_read_after_a_write_is_new,
    b14_gradients_use_the_value_that_the_forward_pass_used,
    b15_gradients_never_mix_two_values_of_a_weight,
    b16_two_unordered_writes_conflict,
    b17_even_additions_need_an_order,
    b18_an_unordered_swap_conflicts,
    b19_an_ordered_swap_swaps,
    b20_a_write_ends_the_gradient_path,
    b21_a_failed_run_changes_no_variable,
);
