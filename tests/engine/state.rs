//! Writes in place, failed runs, random state, and the user's own code.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ndarray::array;
use pergrad::{Array, DType, ErrorKind, Kernel, Program, Result, Tensor, check_gradients};

use crate::common::{Target, assert_fails, assert_values, difference, on_every_device, random};

fn a_write_may_read_its_variable_in_another_order(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let start = random(&[70, 70], 0);
    let w = store.variable("w", &start)?;
    let mut program = Program::new(|g, []| {
        let old = g.read(w);
        [w.assign(old.t() + old.flip(0) + old.at(0, 0) - old.mean()).done()]
    });
    program.run(&mut store, ())?;
    let old = start.view::<f32>()?;
    let flipped = old.slice(ndarray::s![..;-1, ..]);
    let expected = &old.t() + &flipped + old.slice(ndarray::s![0, ..]) - old.mean().unwrap();
    assert_eq!(difference(&store.get(w)?, &expected.into(), 1e-6), None);
    Ok(())
}

fn a_fetched_read_does_not_see_a_later_write(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let v = store.variable("v", [0f32; 5])?;
    let mut program = Program::new(|g, []| {
        let before = g.read(v);
        let write = g.after([before], || v.assign(before.full_like(1.0)));
        [before, g.after([write], || g.read(v))]
    });
    let [before, after] = program.run(&mut store, ())?;
    assert_values(&before, [0.0; 5]);
    assert_values(&after, [1.0; 5]);
    Ok(())
}

fn a_value_set_between_runs_is_what_a_compiled_program_reads(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let w = store.variable("w", array![[0f32, 0.0], [0.0, 0.0]])?;
    let mut count = Program::new(|g, []| [w.assign(g.read(w) + 1.0).value()]);
    count.run(&mut store, ())?;
    store.set(w, array![[1f32, 2.0], [3.0, 4.0]].t())?;
    assert_fails(store.set(w, [0f32; 4]), ErrorKind::Shape, &["`w` is f32[2, 2], not f32[4]"]);
    let doubles = Array::zeros(DType::F64, store.shape(w)?)?;
    assert_fails(store.set(w, doubles), ErrorKind::DType, &["not f64[2, 2]"]);
    assert_fails(on.store()?.set(w, 0f32), ErrorKind::InvalidArgument, &["another store"]);
    assert_values(&count.run(&mut store, ())?[0], [2.0, 4.0, 3.0, 5.0]);
    assert_eq!(store.dtype(w)?, DType::F32);
    Ok(())
}

fn a_bad_index_fails_the_run_and_changes_nothing(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let (table, runs) = (store.variable("table", [10f32, 20.0, 30.0])?, store.state("runs", 0i64)?);
    let mut program = Program::new(|g, [indices]| {
        let picked = g.read(table).take(0, indices).sum();
        [picked.after([runs.assign(g.read(runs) + 1.0), table.assign_sub(picked.grad(table))])]
    });
    for (indices, phrase) in [
        ([0i64, 3], "index 3 is outside 0..3"),
        ([-1, 0], "index -1"),
        ([0, i64::MAX], "or beyond"),
    ] {
        assert_fails(
            program.run(&mut store, indices),
            ErrorKind::OutOfRange,
            &[phrase, "state.rs", "(take)"],
        );
        assert_values(&store.get(table)?, [10.0, 20.0, 30.0]);
        assert_values(&store.get(runs)?, [0.0]);
    }
    assert_values(&program.run(&mut store, [2i64, 2])?[0], [60.0]);
    assert_values(&store.get(table)?, [10.0, 20.0, 28.0]);
    Ok(())
}

fn a_bad_label_fails_a_step_that_never_fetches_its_loss(on: Target) -> Result<()> {
    let mut program =
        Program::new(|_, [logits, labels]| [logits.cross_entropy(labels).grad(logits)]);
    let result = program.run(&mut on.store()?, (random(&[2, 10], 0), [3u8, 10]));
    assert_fails(result, ErrorKind::OutOfRange, &["label 10 is outside 0..10"]);
    Ok(())
}

fn a_branch_not_taken_checks_no_index_and_calls_no_host(on: Target) -> Result<()> {
    let calls = Arc::new(AtomicUsize::new(0));
    let mut program = Program::new(|g, [table, index]| {
        let calls = Arc::clone(&calls);
        let counted = move |[x]: [&Array; 1]| {
            calls.fetch_add(1, Ordering::Relaxed);
            Ok([x.clone()])
        };
        let look_up =
            || g.host("count", [table.take(0, index)], [(DType::F32, vec![])], counted)[0];
        [g.cond(index.lt(2.0), look_up, || table.sum())]
    });
    let mut store = on.store()?;
    assert_values(&program.run(&mut store, ([1f32, 2.0], 7i64))?[0], [3.0]);
    assert_eq!(calls.load(Ordering::Relaxed), 0);
    assert_values(&program.run(&mut store, ([1f32, 2.0], 1i64))?[0], [2.0]);
    assert_eq!(calls.load(Ordering::Relaxed), 1);
    Ok(())
}

fn a_branch_may_give_several_tensors(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let (w, taken) = (store.variable("w", 2f32)?, store.state("taken", 0i64)?);
    let mut program = Program::new(|g, [x]| {
        let each = g.per_example([w], [x], |[x]| {
            let root = || [(x * g.read(w)).sqrt(), g.ones(DType::I64, [1])];
            let [y, side] = g.cond(x.gt(0.0), root, || [x * g.read(w), g.zeros(DType::I64, [1])]);
            y * (side + 1.0).cast(DType::F32)
        });
        // Only the second result is used, and it too waits for the assign.
        let count = || [taken.assign_add(g.ones(DType::I64, [])).value(), g.arange(2)];
        let [_, pair] = g.cond(x.sum().gt(0.0), count, || [g.read(taken), -g.arange(2)]);
        [each.losses(), each.dense(w), pair]
    });
    let [losses, gradients, pair] = program.run(&mut store, [8f32, -3.0])?;
    assert_values(&losses, [8.0, -6.0]);
    assert_values(&gradients, [2.0, -3.0]);
    assert_values(&pair, [0.0, 1.0]);
    assert_values(&program.run(&mut store, [2f32, -3.0])?[2], [0.0, -1.0]);
    assert_values(&store.get(taken)?, [1.0]);
    Ok(())
}

fn both_branches_may_write_one_variable(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let v = store.variable("v", 6i64)?;
    let mut collatz = Program::new(|g, []| {
        let n = g.read(v);
        let halve = || v.assign(g.read(v).div_trunc(2.0)).value();
        [g.after([n], || {
            g.cond((n % 2.0).eq(0.0), halve, || v.assign(3.0 * g.read(v) + 1.0).value())
        })]
    });
    for expected in [3, 10, 5, 16] {
        assert_eq!(collatz.run(&mut store, ())?[0].item::<i64>()?, expected);
    }
    Ok(())
}

fn a_host_function_that_panics_or_misreports_fails_the_run(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let v = store.variable("v", 1f32)?;
    let mut program = Program::new(|g, [mode]| {
        let [value] =
            g.host("moody", [mode], [(DType::F32, vec![])], |[mode]| match mode.item::<i64>()? {
                0 => panic!("on purpose"),
                1 => Ok([[1f32, 2.0].into()]),
                _ => Ok([5f32.into()]),
            });
        [v.assign(value).done()]
    });
    assert_fails(
        program.run(&mut store, 0i64),
        ErrorKind::Host,
        &["`moody` panicked: on purpose", "state.rs"],
    );
    assert_fails(
        program.run(&mut store, 1i64),
        ErrorKind::Host,
        &["returned (f32[2]) but declared (f32[])"],
    );
    assert_values(&store.get(v)?, [1.0]);
    program.run(&mut store, 2i64)?;
    assert_values(&store.get(v)?, [5.0]);
    Ok(())
}

fn cube(x: Tensor<'_>) -> Tensor<'_> {
    let (g, len) = (x.graph(), x.numel());
    let source = format!(
        r#"extern "C" __global__ void cube(const double* x, double* y) {{
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i < {len}) y[i] = x[i] * x[i] * x[i];
        }}"#
    );
    let kernel =
        Kernel::new("cube", source).grid([len.div_ceil(32) as u32, 1, 1]).block([32, 1, 1]);
    let forward = |x| {
        g.kernel(kernel, x, [(DType::F64, vec![1, len])], |[x]| {
            Ok([x.view::<f64>()?.powi(3).into()])
        })
    };
    g.custom_gradient([x], forward, |[x], _, [dy]| [3.0 * x * x * dy])[0]
}

fn a_users_kernel_runs_and_differentiates(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let w = store.variable("w", [2f64, -1.0])?;
    let mut program = Program::new(|g, [x]| {
        let each = g.per_example([w], [x], |[x]| cube(x * g.read(w)).sum());
        [each.losses(), each.dense(w)]
    });
    let [losses, gradients] = program.run(&mut store, array![[1f64, 2.0], [0.5, 3.0]])?;
    assert_values(&losses, [0.0, -26.0]);
    assert_values(&gradients, [12.0, 24.0, 1.5, 81.0]);
    let report = check_gradients(&mut store, &[w], &[array![[0.3f64, 0.7]].into()], |g, x| {
        cube(x[0] * g.read(w))
    })?;
    assert!(report.passed(), "{report}");
    Ok(())
}

fn draws_depend_on_seed_and_step_but_not_on_the_device(on: Target) -> Result<()> {
    let draws = |on: Target, seed| -> Result<[Array; 2]> {
        let mut store = on.with(|options| options.seed(seed)).store()?;
        let mut program = Program::new(|g, []| [g.uniform(DType::F32, [64])]);
        let ([first], [second]) = (program.run(&mut store, ())?, program.run(&mut store, ())?);
        Ok([first, second])
    };
    let [first, second] = draws(on, 1)?;
    assert_ne!(first, second);
    assert_ne!(first, draws(on, 2)?[0]);
    assert_eq!([first, second], draws(Target::cpu(), 1)?);
    Ok(())
}

fn draws_have_the_right_moments(on: Target) -> Result<()> {
    let mut program = Program::new(|g, []| {
        let (uniform, normal) = (g.uniform(DType::F32, [40_000]), g.normal(DType::F32, [40_000]));
        [
            uniform.mean(),
            12.0 * uniform.variance(),
            normal.mean(),
            normal.variance(),
            normal.pow(4.0).mean() / 3.0,
        ]
    });
    for (actual, expected) in
        program.run(&mut on.store()?, ())?.iter().zip([0.5, 1.0, 0.0, 1.0, 1.0])
    {
        assert!((actual.item::<f32>()? - expected).abs() < 0.05, "{actual}, expected {expected}");
    }
    Ok(())
}

fn the_backward_pass_sees_the_same_dropout(on: Target) -> Result<()> {
    let mut program = Program::new(|_, [ones]| {
        let dropped = ones.dropout(0.25);
        [dropped, dropped.grad(ones)]
    });
    let [dropped, gradient] = program.run(&mut on.store()?, [1f32; 2000])?;
    assert_eq!(dropped, gradient);
    let kept = dropped.to_vec::<f32>().into_iter().filter(|&x| x != 0.0).collect::<Vec<_>>();
    assert!((1400..1600).contains(&kept.len()) && kept.iter().all(|&x| x == 4.0 / 3.0));
    Ok(())
}

fn programs_and_stores_drop_in_any_order(on: Target) -> Result<()> {
    let mut double = Program::new(|_, [x]| [2.0 * x.softmax(0).sum() * x]);
    let mut store = on.store()?;
    assert_values(&double.run(&mut store, [1f32, 2.0])?[0], [2.0, 4.0]);
    drop(store);
    let mut store = on.store()?;
    assert_values(&double.run(&mut store, [3f32, 4.0])?[0], [6.0, 8.0]);
    drop(double);
    let v = store.variable("v", [5f32; 1000])?;
    assert_values(&store.get(v)?, [5.0; 1000]);
    Ok(())
}

on_every_device!(
    a_write_may_read_its_variable_in_another_order,
    a_fetched_read_does_not_see_a_later_write,
    a_value_set_between_runs_is_what_a_compiled_program_reads,
    a_bad_index_fails_the_run_and_changes_nothing,
    a_bad_label_fails_a_step_that_never_fetches_its_loss,
    a_branch_not_taken_checks_no_index_and_calls_no_host,
    a_branch_may_give_several_tensors,
    both_branches_may_write_one_variable,
    a_host_function_that_panics_or_misreports_fails_the_run,
    a_users_kernel_runs_and_differentiates,
    draws_depend_on_seed_and_step_but_not_on_the_device,
    draws_have_the_right_moments,
    the_backward_pass_sees_the_same_dropout,
    programs_and_stores_drop_in_any_order,
);
