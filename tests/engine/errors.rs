//! Mistakes in building a graph: each gives an error that says what, where and how to mend it.

use pergrad::nn::Linear;
use pergrad::{
    Array, DType, Device, ErrorKind, Graph, INFER, Init, Program, Result, Sliding, Store, Tensor,
};

use crate::common::{assert_fails, random};

type Mistake = for<'g> fn(&'g Graph, Tensor<'g>) -> Tensor<'g>;

fn run(mistake: Mistake) -> Result<[Array; 1]> {
    // Whatever follows a mistake must neither panic nor hide it.
    let mut program = Program::new(|g, [x]| {
        let y = mistake(g, x);
        let [_, _, _] = y.dims();
        [y.matmul(y).softmax(2).reshape([y.shape()[3], y.dim(5)]).grad(x)]
    });
    program.run(&mut Store::new(Device::Cpu)?, random(&[2, 3], 0))
}

#[test]
fn every_mistake_names_its_op_and_line() {
    use ErrorKind::{DType as Type, InvalidArgument, Shape};
    let cases: &[(Mistake, ErrorKind, &str)] = &[
        (|_, x| x.matmul(x), Shape, "cannot multiply f32[2, 3] by f32[2, 3]"),
        (|_, x| x.t().linear(x, None), Shape, "expected [.., 3] for the weight f32[2, 3]"),
        (|_, x| x.linear(x, Some(x.slice(1, ..1))), Shape, "expected a bias [2], got f32[2, 1]"),
        (|_, x| x.matmul(x.sum()), Shape, "use `*` for scalars"),
        (|_, x| x + x.cast(DType::F64), Type, "f32[2, 3] and f64[2, 3]"),
        (|_, x| x.cast(DType::I64) * 0.5, Type, "i64 cannot hold the scalar 0.5"),
        (|_, x| x.gt(0.0).sum() / 6.0, Type, "would truncate the integers i64[]"),
        (|_, x| 1.0 / x.cast(DType::U8), Type, "or use `div_trunc`"),
        (|_, x| x.div_trunc(2.0), Type, "expected integers, got f32[2, 3]"),
        (|_, x| x.cast(DType::I64).exp(), Type, "`exp` is not defined for i64[2, 3]"),
        (|_, x| x.select(x, x), Type, "must be boolean"),
        (|_, x| x.reshape([4, INFER]), Shape, "cannot reshape f32[2, 3] to [4, INFER]"),
        (|_, x| x.reshape([1 << 40, 1 << 40]), Shape, "more elements than any device"),
        (|_, x| x.broadcast_to([1 << 60, 2, 3]), Shape, "more elements than any device"),
        (|_, x| x.pad(0, usize::MAX, 1, 0.0), Shape, "more elements than any device"),
        (|_, x| x.permute([0, 0]), Shape, "named twice"),
        (|_, x| x.sum_over(2), Shape, "f32[2, 3] has no axis 2"),
        (|_, x| x.softmax(-3), Shape, "has no axis -3"),
        (|_, x| x.slice(1, 2..5), Shape, "2..5 is outside axis 1"),
        (|_, x| x.slice_by(1, .., 0), InvalidArgument, "step"),
        (|_, x| x.slice(0, ..0).max(), Shape, "no largest"),
        (|_, x| x.chunks::<2>(1)[0], Shape, "2 equal parts"),
        (|g, x| g.concat([x, x.t()], 0), Shape, "cannot join f32[2, 3] and f32[3, 2]"),
        (|g, _| g.concat([], 0), Shape, "nothing to join"),
        (|_, x| x.take(0, x), Type, "must be an integer"),
        (|g, x| x.cross_entropy(g.arange(3)), Shape, "labels i64[3] do not fit"),
        (|_, x| x.squared_error(x.at(0, 0)), Shape, "differ in shape"),
        (|_, x| x.conv(x, &Sliding::new()), Shape, "[batch, channels, spatial..]"),
        (|_, x| x.unsqueeze(0).max_pool(4, &Sliding::new()), Shape, "a window of 4 does not fit"),
        (|_, x| x.unsqueeze(0).avg_pool(2, &Sliding::new().stride(0)), InvalidArgument, "stride"),
        (
            |_, x| {
                let (x, far) = (x.reshape([1, 1, 1, 2, 3]), 1 << 24);
                x.conv(x, &Sliding::new().padding(far).stride(far))
            },
            Shape,
            "with its padding",
        ),
        (|_, x| x.layer_norm(-1e-5), InvalidArgument, "epsilon must be at least 0"),
        (|_, x| x.rms_norm(f64::NAN), InvalidArgument, "epsilon must be at least 0"),
        (|_, x| x.huber_loss(x, f64::INFINITY), InvalidArgument, "positive and finite"),
        (|_, x| x.dropout(1.5), InvalidArgument, "from 0 to 1"),
        (|g, x| g.cond(x.any(), || [x, x], || [x, x.t()])[0], Shape, "f32[2, 3] and f32[3, 2]"),
        (|g, x| g.cond(x.gt(0.0), || x, || x), Type, "expected one boolean"),
        (
            |g, x| g.custom_gradient([x], |[y]| [x * y], |_, _, dy| dy)[0].grad(x),
            ErrorKind::NotDifferentiable,
            "one of its arguments",
        ),
        (
            |g, x| g.custom_gradient([x], |y| y, |_, _, [dy]| [dy.sum()])[0].grad(x),
            Shape,
            "the rule gave f32[]",
        ),
    ];
    for &(mistake, kind, phrase) in cases {
        assert_fails(run(mistake), kind, &[phrase, "at tests/engine/errors.rs:"]);
    }
}

#[test]
fn a_conflict_names_both_places_and_the_edge_to_add() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let head = Linear::without_bias(&mut store, "head", 3, 1)?;
    let line = line!();
    let mut program = Program::new(|g, [x]| {
        let write = head.weight.assign_sub(x);
        [g.scope("model", || head.forward(x)).after([write])]
    });
    let error = assert_fails(program.run(&mut store, random(&[1, 3], 0)), ErrorKind::Conflict, &[]);
    let expected = format!(
        "`head.weight` is read and written with no order between the two
  read     at tests/engine/errors.rs:{}:35 (forward in model/head)
  written  at tests/engine/errors.rs:{}:33 (assign_sub)
help: for the new value, build the read inside `g.after([write], || ..)`;
      for the old one, build the write inside `g.after([read], || ..)`",
        line + 3,
        line + 2,
    );
    assert_eq!((error.to_string(), format!("{error:?}")), (expected.clone(), expected));
    Ok(())
}

#[test]
fn stores_and_programs_refuse_what_does_not_belong() -> Result<()> {
    let (mut store, mut other) = (Store::new(Device::Cpu)?, Store::new(Device::Cpu)?);
    let w = store.variable("w", [1f32, 2.0])?;
    assert_fails(store.variable("w", 0f32), ErrorKind::InvalidArgument, &["already has", "`w`"]);
    for init in [Init::Constant(f64::NAN), Init::Uniform(-1.0), Init::Normal(f64::INFINITY)] {
        assert_fails(store.parameter("v", &[2], init), ErrorKind::InvalidArgument, &["`v` cannot"]);
    }
    assert_fails(other.get(w), ErrorKind::InvalidArgument, &["another store"]);

    let mut program = Program::new(|_, [x]| [w.assign(x).done()]);
    assert_fails(
        program.run(&mut other, [0f32; 2]),
        ErrorKind::InvalidArgument,
        &["another store"],
    );
    assert_fails(
        program.run(&mut store, ()),
        ErrorKind::InvalidArgument,
        &["takes 1 inputs, got 0"],
    );
    assert_fails(
        program.run(&mut store, [0f32; 3]),
        ErrorKind::Shape,
        &["`w` is f32[2], not f32[3]"],
    );
    assert_fails(program.run(&mut store, [0f64; 2]), ErrorKind::DType, &["not f64[2]"]);
    assert_fails(store.get(w)?.as_slice::<f64>(), ErrorKind::DType, &["cannot read f32[2] as f64"]);
    assert_fails("gpu".parse::<Device>(), ErrorKind::InvalidArgument, &["cuda:N"]);
    Ok(())
}

#[test]
fn a_result_too_large_for_memory_is_an_error() -> Result<()> {
    let mut program = Program::new(|_, [x]| [x.broadcast_to([1 << 42]).exp()]);
    let result = program.run(&mut Store::new(Device::Cpu)?, 1f32);
    assert_fails(result, ErrorKind::OutOfMemory, &["16.0 TiB"]);
    Ok(())
}
