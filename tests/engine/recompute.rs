//! Saving memory changes no result: recomputation not by a bit, and chunks only by rounding.

use pergrad::nn::{Embedding, LayerNorm, Linear, MultiheadAttention, RmsNorm};
use pergrad::optim::{Adam, Optimizer};
use pergrad::{
    Array, AttentionMask, DType, ErrorKind, Form, Graph, PlanSummary, Program, Result, Store,
    Tensor, Variable,
};

use crate::common::{
    Target, assert_fails, assert_values, difference, least_memory, on_every_device, random,
};

#[derive(Clone, Copy)]
struct Sizes {
    batch: usize,
    tokens: usize,
    width: usize,
    depth: usize,
    words: usize,
}

const DEEP: Sizes = Sizes { batch: 2, tokens: 24, width: 8, depth: 6, words: 13 };

struct Block {
    attention_norm: LayerNorm,
    attention: MultiheadAttention,
    norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(store: &mut Store, index: usize, width: usize) -> Result<Self> {
        let name = |part: &str| format!("{index}.{part}");
        Ok(Self {
            attention_norm: LayerNorm::new(store, &name("attention_norm"), width)?,
            attention: MultiheadAttention::new(store, &name("attention"), width, 1)?,
            norm: RmsNorm::new(store, &name("norm"), width)?,
            gate: Linear::new(store, &name("gate"), width, 3 * width)?,
            up: Linear::new(store, &name("up"), width, 3 * width)?,
            down: Linear::new(store, &name("down"), 3 * width, width)?,
        })
    }

    fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        let input = self.attention_norm.forward(x);
        let x = x + self.attention.forward(input, input, input, AttentionMask::causal());
        let input = self.norm.forward(x);
        let hidden = self.gate.forward(input).silu() * self.up.forward(input);
        x + self.down.forward(hidden).dropout(0.2)
    }
}

/// A language model with a tied head.
struct Model {
    sizes: Sizes,
    embedding: Embedding,
    blocks: Vec<Block>,
    head: Linear,
    parameters: Vec<Variable>,
    is_marked: bool,
}

impl Model {
    fn new(on: Target, sizes: Sizes) -> Result<(Store, Self)> {
        let mut store = on.store()?;
        let embedding = Embedding::new(&mut store, "embedding", sizes.words, sizes.width)?;
        let blocks = (0..sizes.depth).map(|index| Block::new(&mut store, index, sizes.width));
        let blocks = blocks.collect::<Result<_>>()?;
        let bias = store.parameter("bias", &[sizes.words], pergrad::Init::Uniform(0.5))?;
        let head = Linear::from_variables(embedding.weight, Some(bias));
        let parameters = store.parameters();
        Ok((store, Self { sizes, embedding, blocks, head, parameters, is_marked: false }))
    }

    fn loss<'g>(&self, [words, labels]: [Tensor<'g>; 2]) -> Tensor<'g> {
        let mut x = self.embedding.forward(words);
        for block in &self.blocks {
            x = match self.is_marked {
                true => x.graph().recompute(|| block.forward(x)),
                false => block.forward(x),
            };
        }
        self.head.forward(x).cross_entropy(labels).mean()
    }

    fn batch(&self) -> [Array; 2] {
        let Sizes { batch, tokens, words, .. } = self.sizes;
        let mut rng = fastrand::Rng::with_seed(5);
        [false, true].map(|are_labels| {
            let mut ids: Vec<_> = (0..batch * tokens).map(|_| rng.i64(0..words as i64)).collect();
            if are_labels {
                ids[1] = pergrad::IGNORED_LABEL;
            }
            Array::new(&[batch, tokens], &ids).unwrap()
        })
    }

    fn results<'g>(&self, g: &'g Graph, task: Task, batch: [Tensor<'g>; 2]) -> Vec<Tensor<'g>> {
        let each = |form| g.per_example(&self.parameters, batch, |one| self.loss(one)).prefer(form);
        match task {
            Task::Gradient => {
                let loss = self.loss(batch);
                [vec![loss], loss.grad(&self.parameters)].concat()
            }
            Task::Norms(form) => vec![each(form).norms()],
            Task::ClippedSum(form) => each(form).clipped_sum(0.1),
        }
    }

    fn run(&self, store: &mut Store, task: Task) -> Result<(Vec<Array>, PlanSummary)> {
        let mut program = Program::dynamic(|g, x| self.results(g, task, [x[0], x[1]]));
        let plan = program.plan(store, self.batch())?;
        Ok((program.run(store, self.batch())?, plan))
    }
}

#[derive(Clone, Copy, Debug)]
enum Task {
    Gradient,
    Norms(Form),
    ClippedSum(Form),
}

fn run(on: Target, sizes: Sizes, task: Task) -> Result<(Vec<Array>, PlanSummary)> {
    let (mut store, model) = Model::new(on, sizes)?;
    model.run(&mut store, task)
}

fn within(on: Target, bytes: usize) -> Target {
    on.with(|options| options.memory(bytes))
}

/// Tensors this small are fused across layers, which holds a clipped sum's factors together. Its
/// memory is bounded at real sizes instead, in `peaks.rs`.
fn saves(plan: &PlanSummary, plain: &PlanSummary, task: Task, factor: f64) -> bool {
    let factor = if matches!(task, Task::ClippedSum(_)) { 1.1 } else { factor };
    factor * (plan.peak_bytes() as f64) < plain.peak_bytes() as f64
}

/// A tolerance of zero asks for the same numbers.
#[track_caller]
fn assert_same(actual: &[Array], expected: &[Array], tolerance: f64, plan: &PlanSummary) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert_eq!(difference(actual, expected, tolerance), None, "result {index} of\n{plan}");
    }
}

fn a_budget_changes_no_bit(on: Target) -> Result<()> {
    let cases = [
        (DType::F32, Task::Gradient),
        (DType::BF16, Task::Gradient),
        (DType::F32, Task::Norms(Form::Dense)),
        (DType::F32, Task::ClippedSum(Form::Factored)),
    ];
    for (dtype, task) in cases {
        let on = on.with(|options| options.parameter_dtype(dtype));
        let (expected, roomy) = run(on, DEEP, task)?;
        assert!(!roomy.to_string().contains("recomputed"), "{roomy}");
        let least = least_memory(run(within(on, 0), DEEP, task));
        let (actual, tight) = run(within(on, least), DEEP, task)?;
        assert!(tight.to_string().contains("(recomputed)"), "{tight}");
        assert!(saves(&tight, &roomy, task, 2.0), "{task:?}: {tight}\n{roomy}");
        assert_same(&actual, &expected, 0.0, &tight);
    }
    Ok(())
}

/// The optimiser's writes are fused into the backward pass, so a late replay would see new weights.
fn training_under_a_budget_gives_the_same_weights(on: Target) -> Result<()> {
    let train = |on: Target| -> Result<_> {
        let (mut store, model) = Model::new(on, DEEP)?;
        let parameters = model.parameters.clone();
        let optimizer = Optimizer::with(Adam::new(), 0.01).build(&mut store, parameters)?;
        let mut step = Program::new(|_, batch| {
            let loss = model.loss(batch);
            [loss.after([optimizer.minimize(loss)])]
        });
        for _ in 0..2 {
            step.run(&mut store, model.batch())?;
        }
        let weights = model.parameters.iter().map(|&parameter| store.get(parameter));
        Ok((weights.collect::<Result<Vec<_>>>()?, step.plan(&store, model.batch())?))
    };
    let (weights, plan) = train(within(on, least_memory(train(within(on, 0)))))?;
    assert!(plan.to_string().contains("(recomputed)"), "{plan}");
    assert_same(&weights, &train(on)?.0, 0.0, &plan);
    Ok(())
}

fn marked_blocks_are_recomputed(on: Target) -> Result<()> {
    for task in [Task::Gradient, Task::Norms(Form::Dense)] {
        let (expected, plain) = run(on, DEEP, task)?;
        let (mut store, model) = Model::new(on, DEEP)?;
        let (actual, marked) = Model { is_marked: true, ..model }.run(&mut store, task)?;
        assert!(2 * marked.peak_bytes() < plain.peak_bytes(), "{marked}\n{plain}");
        let products = |plan: &PlanSummary| plan.to_string().matches("gemm").count();
        assert!(3 * products(&marked) <= 4 * products(&plain), "one more forward pass: {marked}");
        assert_same(&actual, &expected, 0.0, &marked);
    }
    Ok(())
}

fn a_host_function_in_a_marked_block_runs_once(on: Target) -> Result<()> {
    use std::sync::atomic::{AtomicUsize, Ordering};
    let calls = std::sync::Arc::new(AtomicUsize::new(0));
    let mut program = Program::new(|g, [x]| {
        let mut y = x;
        for _ in 0..6 {
            let calls = std::sync::Arc::clone(&calls);
            y = g.recompute(|| {
                let types = [(DType::F32, x.shape())];
                let [gate] = g.host("count", [y.stop_gradient()], types, move |[y]| {
                    calls.fetch_add(1, Ordering::Relaxed);
                    Ok([y.clone()])
                });
                (y.matmul(x).tanh() * gate).matmul(x)
            });
        }
        [y.grad(x)]
    });
    let mut store = on.store()?;
    assert!(program.plan(&store, random(&[8, 8], 0))?.to_string().contains("(recomputed)"));
    program.run(&mut store, random(&[8, 8], 0))?;
    assert_eq!(calls.load(Ordering::Relaxed), 6);
    Ok(())
}

fn a_head_in_chunks_gives_the_same_results(on: Target) -> Result<()> {
    let many = Sizes { batch: 7, tokens: 9, width: 4, depth: 1, words: 2003 };
    let long = Sizes { batch: 1, tokens: 67, ..many };
    let cases = [
        (many, Task::Gradient),
        (many, Task::Norms(Form::Factored)),
        (many, Task::ClippedSum(Form::Factored)),
        (long, Task::Norms(Form::Dense)),
        (Sizes { batch: 2, ..long }, Task::ClippedSum(Form::Dense)),
    ];
    for (sizes, task) in cases {
        let (expected, whole) = run(on, sizes, task)?;
        let least = least_memory(run(within(on, 0), sizes, task));
        let (actual, chunked) = run(within(on, least), sizes, task)?;
        assert!(chunked.to_string().contains("in chunks of"), "{task:?}: {chunked}");
        assert!(saves(&chunked, &whole, task, 1.5), "{task:?}: {chunked}\n{whole}");
        assert_same(&actual, &expected, 2e-5, &chunked);
    }
    Ok(())
}

fn a_widened_weight_is_not_kept(on: Target) -> Result<()> {
    const WIDTH: usize = 192;
    let run = |dtype: DType| -> Result<_> {
        let mut store = on.store()?;
        let weight = |index: u64| {
            let values = random(&[WIDTH, WIDTH], index).cast(DType::BF16).cast(dtype);
            store.state(&index.to_string(), values)
        };
        let weights = (0..16).map(weight).collect::<Result<Vec<_>>>()?;
        let mut program = Program::new(|g, [x]| {
            let mut y = x;
            for &weight in &weights {
                y = (0.1 * y).matmul(g.read(weight).cast(DType::F32)).tanh();
            }
            [y.grad(x)]
        });
        let x = random(&[2, WIDTH], 99);
        Ok((program.plan(&store, &x)?, program.run(&mut store, &x)?))
    };
    let (plan, actual) = run(DType::BF16)?;
    assert!(plan.peak_bytes() < 4 * WIDTH * WIDTH * size_of::<f32>(), "{plan}");
    assert_same(&actual, &run(DType::F32)?.1, 0.0, &plan);
    Ok(())
}

/// Under a budget, elementwise work moves to where it is used. It must not move past a write.
fn a_write_under_a_budget_sees_the_old_value_of_another_variable(on: Target) -> Result<()> {
    let step = |on: Target| -> Result<_> {
        let mut store = on.store()?;
        let weight = store.variable("weight", random(&[8, 8], 1))?;
        let previous = store.state("previous", random(&[4, 8], 2))?;
        let mut program = Program::new(|g, [x]| {
            let old = g.read(weight);
            let loss = (0..12).fold(x, |y, _| y.matmul(old).tanh().square().sin()).sum();
            let writes =
                [weight.assign(old - loss.grad(old)), previous.assign(2.0 * old.slice(0, ..4))];
            [loss.after(writes)]
        });
        program.run(&mut store, random(&[64, 8], 3))?;
        store.get(previous)
    };
    let previous = step(within(on, least_memory(step(within(on, 0)))))?;
    let doubled = random(&[8, 8], 1).to_vec::<f64>().into_iter().map(|x| 2.0 * x);
    assert_values(&previous, doubled.take(32).collect::<Vec<_>>());
    Ok(())
}

/// Attention writes its results straight into concatenations, which later steps may then read.
fn attention_into_concatenations_can_be_recomputed(on: Target) -> Result<()> {
    fn attend<'g>(q: Tensor<'g>, k: Tensor<'g>, v: Tensor<'g>) -> Tensor<'g> {
        q.attention(k, v, AttentionMask::causal())
    }
    /// The second piece is made from the first.
    fn stacked<'g>(x: Tensor<'g>) -> Tensor<'g> {
        let first = attend(x, x, x);
        x.graph().concat([first, attend(first, x, x)], 1)
    }
    /// One step writes pieces of two concatenations, of which one is a piece of the other.
    fn nested<'g>(x: Tensor<'g>) -> Tensor<'g> {
        let [q, k, v] = [x.sin(), x.cos(), x.tanh()];
        let gradients = attend(q, k, v).square().sum().grad([q, k]);
        let inner = x.graph().concat([gradients[0], x], 1);
        x.graph().concat([inner, gradients[1]], 1)
    }
    for build in [nested, stacked] {
        let run = |is_marked: bool| {
            let mut program = Program::new(|g, [x, w]| {
                let block = || {
                    let wide = build(x);
                    (wide, wide.matmul(wide.t()))
                };
                let (wide, y) = if is_marked { g.recompute(block) } else { block() };
                let y = (0..40).fold(y.tanh(), |y, _| y.matmul(w).tanh());
                [y.sum().grad(w).matmul(wide)]
            });
            program.run(&mut on.store()?, [random(&[8, 8], 0), random(&[8, 8], 1)])
        };
        assert_eq!(run(true)?, run(false)?);
    }
    Ok(())
}

on_every_device!(
    a_write_under_a_budget_sees_the_old_value_of_another_variable,
    attention_into_concatenations_can_be_recomputed,
    a_widened_weight_is_not_kept,
    a_budget_changes_no_bit,
    training_under_a_budget_gives_the_same_weights,
    marked_blocks_are_recomputed,
    a_host_function_in_a_marked_block_runs_once,
    a_head_in_chunks_gives_the_same_results,
);

#[test]
fn an_impossible_budget_is_refused_with_the_least_that_would_do() -> Result<()> {
    let attempt = |bytes| run(within(Target::cpu(), bytes), DEEP, Task::Gradient);
    let least = least_memory(attempt(1000));
    let phrases = ["StoreOptions::memory", "the variables take", "smaller batch"];
    assert_fails(attempt(least - 1), ErrorKind::OutOfMemory, &phrases);
    attempt(least).map(drop)
}

#[test]
fn a_looser_budget_recomputes_less() -> Result<()> {
    let attempt = |bytes| run(within(Target::cpu(), bytes), DEEP, Task::Gradient);
    let least = least_memory(attempt(0));
    let (expected, roomy) = run(Target::cpu(), DEEP, Task::Gradient)?;
    let mut steps = Vec::new();
    for bytes in [least, least + roomy.peak_bytes() / 3, 2 * roomy.peak_bytes()] {
        let (actual, plan) = attempt(bytes)?;
        assert_same(&actual, &expected, 0.0, &plan);
        steps.push(plan.steps());
    }
    assert!(steps[0] > steps[1] && steps[1] > steps[2] && steps[2] == roomy.steps(), "{steps:?}");
    Ok(())
}
