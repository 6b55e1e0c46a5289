//! What the compiler saves: steps, memory and repeated work.

use std::sync::{Arc, Mutex};

use pergrad::{DType, Device, Graph, PlanSummary, Program, Result, Store, Tensor};
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::common::{assert_values, random};

fn plan<const O: usize>(
    shape: &[usize],
    body: impl for<'g> Fn(&'g Graph, Tensor<'g>) -> [Tensor<'g>; O] + Sync,
) -> Result<PlanSummary> {
    Program::new(|g, [x]| body(g, x)).plan(&Store::new(Device::Cpu)?, random(shape, 0))
}

#[test]
fn composites_and_their_gradients_are_one_step() -> Result<()> {
    type Composite = for<'g> fn(Tensor<'g>) -> Tensor<'g>;
    let composites: [Composite; 5] = [
        |x| x.gelu().tanh() * x,
        |x| x.softmax(-1),
        |x| x.layer_norm(1e-5),
        |x| x.rms_norm(1e-5),
        |x| x.cross_entropy(x.graph().arange(6)),
    ];
    for composite in composites {
        let plan = plan(&[6, 10], |_, x| {
            let y = composite(x);
            [y, y.square().grad(x)]
        })?;
        assert_eq!(plan.steps(), 1, "{plan}");
    }
    Ok(())
}

#[test]
fn small_reductions_over_like_axes_share_a_step() -> Result<()> {
    let plan = plan(&[8, 8], |_, x| {
        let first = x.matmul(x);
        let (early, second) = (first.sum_over(0), first.matmul(x));
        [early, second.max_over(0)]
    })?;
    assert_eq!(plan.steps(), 3, "{plan}");
    Ok(())
}

#[test]
fn dead_code_goes_and_constants_fold() -> Result<()> {
    let plan = plan(&[4, 4], |g, x| {
        let _unused = x.matmul(x);
        [x * (g.constant([1f32, 2.0, 3.0, 4.0]).exp().flip(0) + g.ones(DType::F32, []).sin())]
    })?;
    assert_eq!(plan.steps(), 1, "{plan}");
    assert!(plan.to_string().contains("{mul}"), "{plan}");
    Ok(())
}

#[test]
fn transposes_and_heads_reach_a_product_without_a_copy() -> Result<()> {
    let plan = plan(&[2, 8, 12], |_, x| {
        let heads = x.reshape([2, 8, 3, 4]).transpose(1, 2);
        [heads.matmul(heads.t()).matmul(heads).transpose(1, 2).flatten(2)]
    })?;
    assert_eq!(plan.steps(), 2, "{plan}");
    Ok(())
}

#[test]
fn a_long_chain_reuses_two_buffers() -> Result<()> {
    let plan = plan(&[64, 64], |_, x| [(0..50).fold(x, |y, _| y.matmul(x).tanh())])?;
    assert_eq!(
        plan.peak_bytes(),
        (2 + 2) * 64 * 64 * 4,
        "an input, an output and two more\n{plan}"
    );
    Ok(())
}

#[test]
fn a_graph_of_100_000_nodes_compiles_and_runs() -> Result<()> {
    const STEPS: usize = 12_500;
    let mut store = Store::new(Device::Cpu)?;
    let counters =
        (0..50).map(|i| store.state(&i.to_string(), 0f32)).collect::<Result<Vec<_>>>()?;
    let mut program = Program::new(|g, [x]| {
        let (mut y, mut last) = (x, g.group([x]));
        for step in 0..STEPS {
            y = (y + x).abs();
            last = g.after([last], || counters[step % 50].assign_add(y.full_like(1.0)));
        }
        [y.after([last]), y.grad(x)]
    });
    let [y, dx] = program.run(&mut store, 1f32)?;
    assert_values(&y, [STEPS as f64 + 1.0]);
    assert_values(&dx, [STEPS as f64 + 1.0]);
    assert_values(&store.get(counters[7])?, [STEPS as f64 / 50.0]);
    Ok(())
}

#[derive(Clone, Default)]
struct Spans(Arc<Mutex<Vec<&'static str>>>);

impl<S: tracing::Subscriber> Layer<S> for Spans {
    fn on_new_span(&self, span: &Attributes<'_>, _: &Id, _: Context<'_, S>) {
        if *span.metadata().level() <= tracing::Level::DEBUG {
            self.0.lock().unwrap().push(span.metadata().name());
        }
    }
}

#[test]
fn only_a_new_shape_is_traced_and_compiled() -> Result<()> {
    let spans = Spans::default();
    // With a second subscriber alive, other threads cannot mark these spans as wanted by nobody.
    let _other = tracing::Dispatch::new(tracing_subscriber::registry());
    let _default =
        tracing::subscriber::set_default(tracing_subscriber::registry().with(spans.clone()));
    let (mut store, mut program) = (Store::new(Device::Cpu)?, Program::new(|_, [x]| [x.exp()]));
    let mut spans_of = |len| {
        program.run(&mut store, random(&[len], 0)).unwrap();
        std::mem::take(&mut *spans.0.lock().unwrap())
    };
    let cold = spans_of(3);
    for pass in
        ["trace", "compile", "check_order", "simplify", "fuse", "plan_memory", "load", "run"]
    {
        assert!(cold.contains(&pass), "no {pass} in {cold:?}");
    }
    assert_eq!(spans_of(4), cold);
    assert_eq!([spans_of(3), spans_of(4)], [["run"], ["run"]]);
    (5..100).for_each(|len| drop(spans_of(len)));
    assert_eq!(spans_of(3), cold, "the cache of plans is bounded");
    Ok(())
}

#[test]
fn a_drawn_graph_shows_its_control_edges() -> Result<()> {
    let mut store = Store::new(Device::Cpu)?;
    let v = store.variable("a \"quoted\" name", 1f32)?;
    let dot = Program::new(|g, [x]| [g.after([v.assign(x)], || g.read(v))]).to_dot(&store, 0f32)?;
    let expected = [
        r#"n2 [label="assign a \"quoted\" name\nf32[]""#,
        "n1 -> n2;",
        "n2 -> n3 [style=dashed, color=red];",
        "n3 -> n4 [style=dashed, color=red];",
        "n4 -> out0;",
    ];
    assert!(dot.starts_with("digraph") && expected.iter().all(|line| dot.contains(line)), "{dot}");
    Ok(())
}
