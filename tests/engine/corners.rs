//! Programs in which two features meet, and a wrong answer would be easy to miss.

use ndarray::array;
use pergrad::{
    Array, DType, Device, ErrorKind, Form, Graph, Kernel, Program, Result, Sliding, Store, Tensor,
    check_gradients,
};

use crate::common::{assert_fails, assert_values, random};

type Body = for<'g> fn(&'g Graph, Tensor<'g>) -> Tensor<'g>;

fn run(x: impl Into<Array>, body: Body) -> Result<Array> {
    let [y] = Program::new(|g, [x]| [body(g, x)]).run(&mut Store::new(Device::Cpu)?, x.into())?;
    Ok(y)
}

/// For other shapes each of these ops makes a new tensor, so it must here too.
#[test]
fn an_op_that_changes_nothing_has_a_gradient_of_its_own() -> Result<()> {
    let idle: [Body; 7] = [
        |_, x| x.slice(0, ..1),
        |_, x| x.chunks::<1>(0)[0],
        |_, x| x.sum_over(pergrad::Keep(0)),
        |_, x| x.broadcast_to([1, 2]),
        |_, x| x.cast(DType::F32),
        |_, x| x.dropout(0.0),
        |g, x| g.concat([x], 0),
    ];
    for op in idle {
        let mut program = Program::new(|g, [x]| {
            let y = op(g, x);
            (2.0 * y + 10.0 * x).grad([y, x])
        });
        let [dy, dx] = program.run(&mut Store::new(Device::Cpu)?, array![[1f32, 1.0]])?;
        assert_values(&dy, [2.0; 2]);
        assert_values(&dx, [12.0; 2]);
    }
    Ok(())
}

#[test]
fn an_op_that_changes_nothing_still_waits() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let v = store.variable("v", [0f32; 2])?;
    Program::new(|g, [x]| [g.after([v.assign(x)], || x.flatten(0))])
        .run(&mut store, [1f32, 2.0])?;
    assert_values(&store.get(v)?, [1.0, 2.0]);
    Ok(())
}

/// Outside its branch a tensor would have no gradient, and a lookup the wrong value.
#[test]
fn a_tensor_may_not_leave_its_branch() {
    fn leaked<'g>(g: &'g Graph, x: Tensor<'g>) -> Tensor<'g> {
        let mut inner = x;
        let branch = || {
            inner = 3.0 * x;
            inner
        };
        let _ = g.cond(x.lt(0.0), branch, || x);
        inner
    }
    let uses: [Body; 4] = [
        leaked,
        |g, x| leaked(g, x).grad(x),
        |g, x| (leaked(g, x) + x).grad(x),
        |g, x| {
            let inner = leaked(g, x);
            g.cond(x.gt(0.0), || inner, || x).grad(x)
        },
    ];
    for body in uses {
        let phrases = ["outside the branch", "built at tests/engine/corners.rs"];
        assert_fails(run(1f32, body), ErrorKind::InvalidArgument, &phrases);
    }
}

#[test]
fn nested_branches_have_second_derivatives() -> Result<()> {
    let curvature: Body = |g, x| {
        let inner = || g.cond(x.gt(1.0), || (x - 1.0).log(), || x.sqrt());
        g.cond(x.gt(0.0), inner, || x * x * x).grad(x).grad(x)
    };
    for (x, expected) in [(3f32, -0.25), (0.25, -2.0), (-1.0, -6.0)] {
        assert_values(&run(x, curvature)?, [expected]);
    }
    Ok(())
}

#[test]
fn norms_first_asked_for_in_a_branch_keep_their_gradient() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let w = store.variable("w", [3f32])?;
    let mut program = Program::new(|g, [x]| {
        let each = g.per_example([w], [x], |[x]| 0.5 * (x * g.read(w)).square().sum());
        let unused = g.cond(x.sum().lt(0.0), || each.squared_norms().sum(), || x.sum());
        [unused, each.squared_norms().grad(w)]
    });
    // The squared norm is x^4 w^2.
    assert_values(&program.run(&mut store, [1f32, 2.0])?[1], [2.0 * 17.0 * 3.0]);
    Ok(())
}

#[test]
fn the_batch_may_choose_the_branch_that_takes_its_gradients() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let table = store.variable("table", [1f32, 2.0, 3.0])?;
    let mut program = Program::new(|g, [ids]| {
        let loss = |[id]: [_; 1]| g.read(table).take(0, id).square().sum();
        let norms = || g.per_example([table], [ids], loss).norms();
        [g.cond(ids.lt(3.0).all(), norms, || g.zeros(DType::F32, [2]))]
    });
    assert_values(&program.run(&mut store, [2i64, 0])?[0], [6.0, 2.0]);
    assert_values(&program.run(&mut store, [7i64, 0])?[0], [0.0, 0.0]);
    Ok(())
}

#[test]
fn a_rearranged_batch_is_still_the_batch() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let w = store.variable("w", 1f32)?;
    let arrangements: [Body; 3] =
        [|_, x| x.t(), |_, x| x.reshape([6, 1]) / 255.0, |_, x| x.t().tanh().cast(DType::F32)];
    for arrange in arrangements {
        let mut program = Program::new(|g, [x]| {
            let mean = x.mean();
            [g.per_example([w], [arrange(g, x)], |[x]| ((x - mean) * g.read(w)).sum()).norms()]
        });
        let result = program.run(&mut store, random(&[2, 3], 0));
        assert_fails(result, ErrorKind::ExamplesInteract, &["(mean)"]);
    }
    Ok(())
}

/// A scale for each feature is not the batch, even when there are as many examples as features.
#[test]
fn an_input_that_every_example_shares_may_be_captured() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let w = store.variable("w", 1f32)?;
    let mut program = Program::new(|g, [x, scale]| {
        [g.per_example([w], [x * scale], |[x]| (x * scale * g.read(w)).sum()).norms()]
    });
    let [norms] = program.run(&mut store, (array![[1f32, 0.0], [1.0, 1.0]], [2f32, 3.0]))?;
    assert_values(&norms, [4.0, 13.0]);
    Ok(())
}

#[test]
fn a_bound_that_is_not_a_positive_number_never_lets_a_gradient_through() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let w = store.variable("w", 1f32)?;
    let mut program = Program::new(|g, [x, bound]| {
        [g.per_example([w], [x], |[x]| x * g.read(w)).clipped_sum(bound)[0]]
    });
    for (bound, expected) in [(2f32, 3.0), (0.0, 0.0), (f32::NAN, f64::NAN), (-1.0, f64::NAN)] {
        assert_values(&program.run(&mut store, ([100f32, 1.0, 0.0], bound))?[0], [expected]);
    }
    let result = program.run(&mut store, ([1f32, 2.0], array![[1f32], [1.0]]));
    assert_fails(result, ErrorKind::Shape, &["one bound"]);
    Ok(())
}

#[test]
fn chunking_changes_no_later_draw() -> Result<()> {
    let draw = |form, elements| {
        let mut store = Store::new(Device::Cpu)?;
        let w = store.variable("w", random(&[4, 4], 0))?;
        let mut program = Program::new(|g, [x]| {
            let each = g.per_example([w], [x], |[x]| x.matmul(g.read(w)).sum());
            [each.prefer(form).chunk_elements(elements).norms(), g.uniform(DType::F32, [4])]
        });
        program.run(&mut store, random(&[8, 4], 0)).map(|[_, draw]| draw)
    };
    assert_eq!(draw(Form::Dense, 1)?, draw(Form::Factored, 1 << 20)?);
    Ok(())
}

#[test]
fn a_host_function_in_a_rule_works_in_chunks() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let w = store.variable("w", Array::zeros(DType::F32, &[2, 2])?)?;
    let mut program = Program::new(|g, [x]| {
        let each = g.per_example([w], [x], |[x]| {
            let forward = |[x, w]: [_; 2]| [Tensor::matmul(x, w)];
            let [y] = g.custom_gradient([x, g.read(w)], forward, |[x, w], _, [dy]| {
                let g = x.graph();
                let [dy] = g.host("copy", [dy], [(DType::F32, dy.shape())], |[x]| Ok([x.clone()]));
                let dw = x.t().matmul(dy);
                let log = || g.host("log", [x], [(DType::F32, x.shape())], |[x]| Ok([x.clone()]));
                let positive = || {
                    let [_] = log();
                    let [_] =
                        g.host("log", [dw], [(DType::F32, dw.shape())], |[x]| Ok([x.clone()]));
                    dw
                };
                [dy.matmul(w.t()), g.cond(x.sum().gt(0.0), positive, || -dw)]
            });
            y.sum()
        });
        [each.chunk_elements(1).sum()[0]]
    });
    let [sum] = program.run(&mut store, array![[1f32, 2.0], [-3.0, -4.0], [5.0, 6.0]])?;
    assert_values(&sum, [9.0, 9.0, 12.0, 12.0]);
    Ok(())
}

#[test]
fn a_gradient_check_undoes_the_assigns_of_its_function() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let calls = store.state("calls", 1f64)?;
    let report = check_gradients(&mut store, &[], &[[0.5f64].into()], |g, x| {
        x[0].sin() * calls.assign(g.read(calls) + 1.0).value()
    })?;
    assert!(report.passed(), "{report}");
    assert_values(&store.get(calls)?, [1.0]);
    Ok(())
}

#[test]
fn a_mistake_leaves_other_tensors_their_shapes() {
    let result = run(random(&[4, 3], 0), |_, x| {
        let wrong = x.matmul(x);
        let [rows, _] = x.dims();
        wrong + x.slice(0, ..rows - 2).slice(1, ..x.dim(1) - 2)
    });
    assert_fails(result, ErrorKind::Shape, &["cannot multiply"]);
}

#[test]
fn a_kernel_that_could_never_run_is_refused() {
    let result = run(1f32, |g, x| {
        let [] = g.kernel(Kernel::new("idle", ""), [x], [], |_| Ok([]));
        x
    });
    assert_fails(result, ErrorKind::InvalidArgument, &["`idle` needs an output"]);
}

#[test]
fn a_scalar_flattens_and_an_empty_part_has_a_gradient() -> Result<()> {
    assert_eq!(run(2f32, |_, x| x.flatten(0))?, [2f32].into());
    let join: Body = |g, x| g.concat([x.slice(0, ..0), g.ones(DType::F32, [1])], 0).grad(x);
    assert_values(&run([1f32, 2.0], join)?, [0.0; 2]);
    Ok(())
}

#[test]
fn compound_operators_change_only_their_own_handle() -> Result<()> {
    let result = run(3f32, |g, x| {
        let mut y = x;
        y *= x;
        y += 1.0;
        y /= 2.0;
        y -= x;
        let [dx] = y.grad(&[x]);
        g.stack([x, y, dx], 0)
    });
    assert_values(&result?, [3.0, 2.0, 2.0]);
    Ok(())
}

#[test]
fn long_windows_have_the_right_gradient() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let x = random(&[2, 47, 2], 0).cast(DType::F64);
    let report = check_gradients(&mut store, &[], &[x], |_, x| x[0].windows(1, 40, 3).sin())?;
    assert!(report.passed(), "{report}");
    Ok(())
}

/// These take minutes if each gradient visits the whole graph, or each two steps make a cross term.
#[test]
fn long_loops_trace_in_linear_time() -> Result<()> {
    let descend: Body = |_, x| (0..5000).fold(x, |x, _| x - 1e-4 * x.square().grad(x));
    assert_values(&run(1f64, descend)?, [(1.0 - 2e-4f64).powi(5000)]);

    let mut store = Store::new(Device::Cpu)?;
    let w = store.variable("w", array![[[1f32]]])?;
    let mut program = Program::new(|g, [x]| {
        let step = |x, _| Tensor::conv(x, g.read(w), &Sliding::new());
        let each = g.per_example([w], [x], |[x]| (0..1000).fold(x, step).sum());
        [each.prefer(Form::Factored).norms()]
    });
    assert_values(&program.run(&mut store, array![[[1f32]], [[-2.0]]])?[0], [1000.0, 2000.0]);
    Ok(())
}

/// The positions cancel to 1, which is lost in the rounding of their products.
#[test]
fn cancellation_cannot_carry_a_gradient_past_its_bound() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let w = store.variable("w", array![[1f32]])?;
    let mut program = Program::new(|g, [x]| {
        let each = g.per_example([w], [x], |[x]| x.matmul(g.read(w)).sum()).prefer(Form::Factored);
        [each.clipped_sum(0.25)[0], each.clipped_sum_per_parameter(&[0.25])[0]]
    });
    for sum in program.run(&mut store, array![[[16384f32], [-16383.0]]])? {
        assert!(sum.item::<f32>()?.abs() <= 0.25, "{sum}");
    }
    for sum in program.run(&mut store, array![[[3f32], [-1.0]]])? {
        assert_values(&sum, [0.25]);
    }
    Ok(())
}

/// In 16 bits `1024 + 2 - 1024` is 0, so what is summed must be what was measured.
#[test]
fn half_precision_cannot_carry_a_gradient_past_its_bound() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let w = store.variable("w", Array::zeros(DType::F32, &[64, 64])?)?;
    let mut program = Program::new(|g, [x]| {
        let each = g.per_example([w], [x.cast(DType::BF16)], |[x]| {
            let w = g.read(w).cast(DType::BF16);
            let part = |range| x.slice(1, range).matmul(w).sum();
            part(0..46) + part(46..47) + part(47..48)
        });
        [each.chunk_elements(1).clipped_sum(1.0)[0].norm()]
    });
    let x = ndarray::Array3::from_shape_fn((2, 48, 64), |index| match index {
        (0, 0, _) => -1024f32,
        (0, 46, _) => 2.0,
        (0, 47, _) => 1024.0,
        _ => 0.0,
    });
    let [norm] = program.run(&mut store, x)?;
    assert!(norm.item::<f32>()? <= 1.0001, "{norm}");
    Ok(())
}

/// Each group's loss is the sum of its members' squared gradient norms, `x^4 w^2`.
#[test]
fn per_example_closures_nest() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let w = store.variable("w", array![[3f32]])?;
    let mut program = Program::new(|g, [x]| {
        let groups = g.per_example([w], [x], |[group]| {
            let members = g.per_example([w], [group.squeeze(0)], |[x]| {
                let y = x.matmul(g.read(w));
                g.custom_gradient([y], |[y]| [0.5 * y * y], |[y], _, [dy]| [y * dy])[0]
            });
            members.squared_norms().sum() + members.losses().sum()
        });
        [groups.losses(), groups.norms()]
    });
    let [losses, norms] = program.run(&mut store, array![[[1f32], [2.0]], [[0.0], [-1.0]]])?;
    assert_values(&losses, [17.0 * 9.0 + 5.0 * 4.5, 9.0 + 4.5]);
    assert_values(&norms, [17.0 * 6.0 + 5.0 * 3.0, 6.0 + 3.0]);
    Ok(())
}

/// A branch that all examples share, on either side of the closure's boundary.
#[test]
fn a_shared_branch_guards_per_example_gradients() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let w = store.variable("w", array![[2f32, 0.0], [0.0, 2.0]])?;
    for form in [Form::Factored, Form::Dense] {
        let mut program = Program::new(|g, [x, t]| {
            let outer = g.cond(t.gt(0.0), || g.read(w) * t.sqrt(), || g.read(w));
            let each = g.per_example([w], [x], |[x]| {
                g.cond(t.gt(0.0), || x.matmul(outer.t()) * t.sqrt(), || x.matmul(g.read(w))).sum()
            });
            let each = each.prefer(form).chunk_elements(1);
            [g.cond(t.gt(0.0), || each.squared_norms(), || -each.squared_norms()), each.norms()]
        });
        for (t, scale) in [(4f32, 16.0), (-1.0, -1.0)] {
            let [squares, _] = program.run(&mut store, (array![[3f32, 4.0], [1.0, 0.0]], t))?;
            assert_values(&squares, [50.0 * scale, 2.0 * scale]);
        }
    }
    Ok(())
}
