//! Every layer against PyTorch, with weights loaded from a real `state_dict`.

use std::collections::BTreeMap;

use pergrad::data::load_safetensors;
use pergrad::nn::{
    BatchNorm, Conv, Embedding, GroupNorm, Gru, LayerNorm, Linear, Lora, Lstm, MultiheadAttention,
    RmsNorm,
};
use pergrad::{
    Array, AttentionMask, Backward, DType, ErrorKind, Program, Result, Store, Tensor, Variable,
    WeightOptions,
};

use crate::common::{Target, assert_fails, assert_values, difference, on_every_device, random};
use crate::fixture;

type Forward = Box<dyn for<'g> Fn(&[Tensor<'g>]) -> Tensor<'g> + Sync>;

fn boxed(forward: impl for<'g> Fn(&[Tensor<'g>]) -> Tensor<'g> + Sync + 'static) -> Forward {
    Box::new(forward)
}

/// `name = layer => |layer, x| output`, for each case.
macro_rules! cases {
    ($($name:literal = $layer:expr => |$this:ident, $x:ident| $output:expr;)+) => {
        vec![$(($name, {
            let $this = $layer;
            boxed(move |$x| $output)
        })),+]
    };
}

/// Each has a twin in `tests/fixtures/layers.py`.
fn load_layers(store: &mut Store) -> Result<Vec<(&'static str, Forward)>> {
    let conv1d = Conv::with_kernel([3]).stride(2).padding(1).bias(false);
    let conv2d = Conv::with_kernel([3, 2]).stride([1, 2]).padding([1, 2]).dilation([2, 3]);
    let transposed =
        Conv::with_kernel([3, 3]).transposed(true).stride(2).padding(1).output_padding(1);
    let deep_gru = Gru::with_layers(2).bidirectional(true);
    let hasty = BatchNorm::new(store, "batch_norm_1d", 4)?.with_momentum(0.25);
    let mut cases = cases! {
        "linear" = Linear::new(store, "linear", 4, 3)? => |layer, x| layer.forward(x[0]);
        "embedding" = Embedding::new(store, "embedding", 5, 3)? => |layer, x| layer.forward(x[0]);
        "padded" = Embedding::with_padding(store, "padded", 5, 3, 1)?
            => |layer, x| layer.forward(x[0]);
        "conv1d" = conv1d.build(store, "conv1d", 2, 3)? => |layer, x| layer.forward(x[0]);
        "conv2d" = conv2d.groups(2).build(store, "conv2d", 4, 6)? => |layer, x| layer.forward(x[0]);
        "transposed" = transposed.groups(2).build(store, "transposed", 4, 2)?
            => |layer, x| layer.forward(x[0]);
        "layer_norm" = LayerNorm::new(store, "layer_norm", 5)? => |layer, x| layer.forward(x[0]);
        "rms_norm" = RmsNorm::new(store, "rms_norm", 5)? => |layer, x| layer.forward(x[0]);
        "group_norm" = GroupNorm::new(store, "group_norm", 2, 4)? => |layer, x| layer.forward(x[0]);
        "batch_norm_1d" = hasty => |layer, x| layer.forward(x[0], true);
        "batch_norm_2d" = BatchNorm::new(store, "batch_norm_2d", 2)?
            => |layer, x| layer.forward(x[0], true);
        "batch_norm_twice" = BatchNorm::new(store, "batch_norm_twice", 2)?
            => |layer, x| layer.forward(layer.forward(x[0], true).tanh(), true);
        "batch_norm_eval" = BatchNorm::new(store, "batch_norm_eval", 2)?
            => |layer, x| layer.forward(x[0], false);
        "causal" = MultiheadAttention::new(store, "causal", 6, 2)? => |layer, x| {
            let mask = AttentionMask::causal().allow(x[1].unsqueeze(1).unsqueeze(1));
            layer.forward(x[0], x[0], x[0], mask)
        };
        "cross" = MultiheadAttention::new(store, "cross", 6, 3)?
            => |layer, x| layer.forward(x[0], x[1], x[2], AttentionMask::none().bias(x[3]));
        "unbiased" = MultiheadAttention::without_bias(store, "unbiased", 4, 1)?
            => |layer, x| layer.forward(x[0], x[1], x[1], AttentionMask::none());
        "encoder" = encoder(store)? => |layer, x| layer(x);
        "lstm" = Lstm::new(store, "lstm", 2, 3)? => |layer, x| joined(layer.forward(x[0], None));
        "deep_lstm" = Lstm::with_layers(2).bidirectional(true).build(store, "deep_lstm", 2, 3)?
            => |layer, x| joined(layer.forward(x[0], Some([1, 2].map(|i| x[i].transpose(0, 1)))));
        "gru" = Gru::with_layers(1).bias(false).build(store, "gru", 2, 3)? => |layer, x| {
            let (y, last) = layer.forward(x[0], None);
            joined((y, [last]))
        };
        "deep_gru" = deep_gru.build(store, "deep_gru", 2, 3)? => |layer, x| {
            let (y, last) = layer.forward(x[0], Some(x[1].transpose(0, 1)));
            joined((y, [last]))
        };
    };
    let base = Linear::new(store, "lora", 4, 3)?;
    store.load_weights(fixture("layers_state.safetensors"), WeightOptions::new())?;

    let lora = Lora::new(store, "lora", base, 2, 3.0)?;
    let adapter = WeightOptions::new()
        .allow_missing(true)
        .rename(|name| name.replace("base_model.model.", ""));
    let loaded = store.load_weights(fixture("layers_adapter.safetensors"), adapter)?;
    assert_eq!(loaded, [lora.a.weight, lora.b.weight]);
    cases.push(("lora", boxed(move |x| lora.forward(x[0]))));
    Ok(cases)
}

/// PyTorch's `TransformerEncoderLayer`.
fn encoder(store: &mut Store) -> Result<Forward> {
    let attention = MultiheadAttention::new(store, "encoder.self_attn", 4, 2)?;
    let up = Linear::new(store, "encoder.linear1", 4, 6)?;
    let down = Linear::new(store, "encoder.linear2", 6, 4)?;
    let first = LayerNorm::new(store, "encoder.norm1", 4)?;
    let second = LayerNorm::new(store, "encoder.norm2", 4)?;
    Ok(boxed(move |x| {
        let x = first.forward(x[0] + attention.forward(x[0], x[0], x[0], AttentionMask::none()));
        second.forward(x + down.forward(up.forward(x).relu()))
    }))
}

/// A recurrent layer's outputs and final state, as one row an example.
fn joined<'g, const N: usize>((y, last): (Tensor<'g>, [Tensor<'g>; N])) -> Tensor<'g> {
    let parts = [y].into_iter().chain(last.map(|part| part.transpose(0, 1)));
    y.graph().concat(parts.map(|part| part.flatten(1)), 1)
}

/// What PyTorch recorded under `case`, by the rest of the name.
fn recorded(case: &str) -> Result<BTreeMap<String, Array>> {
    let own = |(key, array): (String, _)| {
        Some((key.strip_prefix(case)?.strip_prefix('/')?.into(), array))
    };
    let all = load_safetensors(fixture("layers.safetensors"))?;
    let arrays: BTreeMap<_, _> = all.into_iter().filter_map(own).collect();
    assert!(!arrays.is_empty(), "the fixture has nothing under `{case}`");
    Ok(arrays)
}

/// Takes the output's gradient, and then the inputs.
fn take_inputs(arrays: &mut BTreeMap<String, Array>, dtype: DType) -> Vec<Array> {
    let keys = ["dy".to_owned()].into_iter().chain((0..).map(|i| format!("x{i}")));
    let inputs = keys.map_while(|key| arrays.remove(&key));
    inputs.map(|x| if x.dtype().is_float() { x.cast(dtype) } else { x }).collect()
}

fn parameters_of(store: &Store, case: &str) -> Vec<Variable> {
    let is_own =
        |&variable: &Variable| store.name(variable).unwrap().split('.').next() == Some(case);
    store.parameters().into_iter().filter(is_own).collect()
}

fn match_pytorch(on: Target, weights: DType, inputs: DType, tolerance: f64) -> Result<()> {
    let mut store = on.with(|options| options.parameter_dtype(weights)).store()?;
    let mut failures = Vec::new();
    for (case, forward) in load_layers(&mut store)? {
        let mut expected = recorded(case)?;
        let (inputs, parameters) =
            (take_inputs(&mut expected, inputs), parameters_of(&store, case));
        let floats: Vec<_> = (1..inputs.len()).filter(|&i| inputs[i].dtype().is_float()).collect();
        let results = Program::dynamic(|_, x| {
            let y = forward(&x[1..]).cast(x[0].dtype());
            let sources = floats.iter().map(|&i| pergrad::GradientSource::from(x[i]));
            let sources: Vec<_> = sources.chain(parameters.iter().map(|&p| p.into())).collect();
            [vec![y], Backward::seeded(y, x[0]).grad(sources)].concat()
        })
        .run(&mut store, &inputs)?;

        let mut keys = vec!["y".to_owned()];
        keys.extend(floats.iter().map(|i| format!("dx{}", i - 1)));
        keys.extend(parameters.iter().map(|&parameter| store.name(parameter).unwrap().to_owned()));
        let mut actual: BTreeMap<_, _> = keys.into_iter().zip(results).collect();
        expected.remove("norms");
        for (key, expected) in expected {
            // What is not a result is a running statistic.
            let actual =
                actual.remove(&key).map_or_else(|| store.get(store.find(&key).unwrap()), Ok)?;
            let difference = difference(&actual, &expected, tolerance);
            failures.extend(difference.map(|text| format!("{case}, {key}: {text}")));
        }
        assert!(actual.is_empty(), "PyTorch has no {:?}", actual.keys());
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn outputs_gradients_and_statistics_match_pytorch(on: Target) -> Result<()> {
    match_pytorch(on, DType::F32, DType::F32, 5e-5)
}

#[test]
fn f64_matches_pytorch_to_rounding() -> Result<()> {
    match_pytorch(Target::cpu(), DType::F64, DType::F64, 1e-12)
}

#[test]
fn mixed_precision_is_near_pytorch() -> Result<()> {
    match_pytorch(Target::cpu(), DType::F32, DType::BF16, 0.1)
}

fn per_example_norms_match_pytorch(on: Target) -> Result<()> {
    let mut store = on.store()?;
    for (case, forward) in load_layers(&mut store)? {
        let mut expected = recorded(case)?;
        let inputs = take_inputs(&mut expected, DType::F32);
        let parameters = parameters_of(&store, case);
        let norms = Program::dynamic(|g, batch| {
            vec![
                g.per_example_dynamic(&parameters, batch, |x| (forward(&x[1..]) * x[0]).sum())
                    .norms(),
            ]
        })
        .run(&mut store, &inputs);
        match expected.get("norms") {
            Some(expected) => assert_eq!(difference(&norms?[0], expected, 1e-5), None, "{case}"),
            None => {
                assert_fails(norms, ErrorKind::ExamplesInteract, &["BatchNorm", case, "GroupNorm"]);
            }
        }
    }
    Ok(())
}

/// With one key, each head's weight is 1, so dropout leaves the head's value doubled or zero.
fn attention_drops_weights_only_when_asked(on: Target) -> Result<()> {
    let mut store = on.store()?;
    let attention = MultiheadAttention::without_bias(&mut store, "attention", 2, 1)?;
    let [plain, dropped] = Program::new(|_, [x]| {
        [attention, attention.with_dropout(0.5)]
            .map(|layer| layer.forward(x, x, x, AttentionMask::none()))
    })
    .run(&mut store, random(&[200, 1, 2], 1))?;
    let ratios = &dropped.view::<f32>()? / &plain.view::<f32>()?;
    assert!(ratios.iter().all(|&ratio| ratio == 0.0 || ratio == 2.0), "{ratios}");
    assert!((0.8..1.2).contains(&ratios.mean().unwrap()), "{ratios}");
    Ok(())
}

/// Long causal attention skips blocks of keys, which the weights by themselves never do.
fn long_causal_attention_equals_its_weights_times_the_values(on: Target) -> Result<()> {
    let inputs = [&[1, 262, 2][..], &[262, 2], &[262, 1], &[262], &[262, 1]];
    let inputs = [0, 1, 2, 3, 4].map(|index| random(inputs[index], index as u64));
    let results = Program::dynamic(|_, x| {
        let mask = AttentionMask::causal().bias(x[3]).allow(x[4].gt(-0.9));
        let mixed =
            [x[0].attention(x[1], x[2], mask), x[0].attention_weights(x[1], mask).matmul(x[2])];
        mixed
            .into_iter()
            .flat_map(|y| [y].into_iter().chain(y.sin().sum().grad([x[0], x[1], x[2], x[3]])))
            .collect()
    })
    .run(&mut on.store()?, &inputs)?;
    for (blocked, whole) in results.iter().zip(&results[5..]) {
        assert_eq!(difference(blocked, whole, 1e-5), None);
    }
    Ok(())
}

on_every_device!(
    long_causal_attention_equals_its_weights_times_the_values,
    outputs_gradients_and_statistics_match_pytorch,
    per_example_norms_match_pytorch,
    attention_drops_weights_only_when_asked,
    padded_sequences_give_what_they_would_alone,
);

#[test]
fn initial_values_are_spread_as_pytorchs_are() -> Result<()> {
    let store = &mut Target::cpu().store()?;
    Linear::new(store, "linear", 100, 400)?;
    Embedding::new(store, "embedding", 50, 20)?;
    Conv::with_kernel([3, 3]).groups(2).build(store, "conv", 8, 400)?;
    Conv::with_kernel([3, 3]).groups(2).transposed(true).build(store, "transposed", 8, 400)?;
    LayerNorm::new(store, "layer_norm", 4)?;
    RmsNorm::new(store, "rms_norm", 4)?;
    GroupNorm::new(store, "group_norm", 2, 4)?;
    BatchNorm::new(store, "batch_norm", 4)?;
    MultiheadAttention::new(store, "attention", 32, 2)?;
    Lstm::new(store, "lstm", 10, 100)?;
    Gru::new(store, "gru", 10, 100)?;
    for (name, expected) in recorded("fresh")? {
        let values = store.get(store.find(&name).expect(&name))?.to_vec::<f64>();
        let root_mean_square =
            (values.iter().map(|x| x * x).sum::<f64>() / values.len() as f64).sqrt();
        let largest = values.iter().fold(0.0, |largest, x| x.abs().max(largest));
        // The largest of a normal sample varies much more than its spread does.
        let checks = [(root_mean_square, 0.1), (largest, 0.3)];
        for ((actual, tolerance), expected) in checks.into_iter().zip(expected.to_vec::<f64>()) {
            assert!(
                (actual - expected).abs() <= tolerance * expected,
                "{name}: {actual}, {expected}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_padding_row_starts_as_zeros_and_keeps_gradients_factored() -> Result<()> {
    let mut store = Target::cpu().store()?;
    let embedding = Embedding::with_padding(&mut store, "embedding", 5000, 8, 300)?;
    let table = store.get(embedding.weight)?;
    let zeros = table.as_slice::<f32>()?.iter().enumerate().filter(|(_, x)| **x == 0.0);
    assert!(zeros.map(|(position, _)| position).eq(300 * 8..301 * 8));

    let mut norms = Program::new(|g, [ids]| {
        [g.per_example([embedding.weight], [ids], |[ids]| embedding.forward(ids).sum()).norms()]
    });
    let ids = ndarray::array![[300i32, 1, 1, 2], [300, 300, 300, 300]];
    assert_values(&norms.run(&mut store, &ids)?[0], [(8.0f64 * (4.0 + 1.0)).sqrt(), 0.0]);
    assert!(norms.plan(&store, &ids)?.peak_bytes() < table.len(), "{:?}", norms.plan(&store, &ids));
    assert_fails(
        norms.run(&mut store, &ndarray::array![[5000i32]]),
        ErrorKind::OutOfRange,
        &["5000"],
    );
    Ok(())
}

/// The rows and columns of `x` have mean 0 and variance 9, so an epsilon of 16 divides them by 5.
#[test]
fn each_norm_takes_its_epsilon() -> Result<()> {
    let store = &mut Target::cpu().store()?;
    let layer = LayerNorm::without_bias(store, "layer", 2)?.with_epsilon(16.0);
    assert_eq!(store.parameters(), [layer.weight]);
    let rms = RmsNorm::new(store, "rms", 2)?.with_epsilon(16.0);
    let group = GroupNorm::new(store, "group", 1, 2)?.with_epsilon(16.0);
    let batch = BatchNorm::new(store, "batch", 2)?.with_epsilon(16.0);
    let x = ndarray::array![[3f32, -3.0], [-3.0, 3.0]];
    let mut program = Program::new(|_, [x]| {
        [layer.forward(x), rms.forward(x), group.forward(x), batch.forward(x, true)]
    });
    for result in program.run(store, &x)? {
        assert_values(&result, [0.6, -0.6, -0.6, 0.6]);
    }
    let negative =
        Program::new(|_, [x]| [batch.with_epsilon(-1.0).forward(x, false)]).run(store, &x);
    assert_fails(negative, ErrorKind::InvalidArgument, &["epsilon", "in batch"]);
    Ok(())
}

#[test]
fn lora_starts_as_its_base_and_drops_only_from_the_correction() -> Result<()> {
    let mut store = Target::cpu().store()?;
    let base = Linear::new(&mut store, "query", 4, 3)?;
    let lora = Lora::new(&mut store, "query", base, 2, 4.0)?;
    let [plain, adapted, kept, dropped] = Program::new(|_, [x]| {
        let [kept, dropped] = [lora, lora.with_dropout(1.0)].map(|layer| layer.forward(x));
        [
            base.forward(x),
            dropped,
            kept.grad(lora.b.weight).norm(),
            dropped.grad(lora.b.weight).norm(),
        ]
    })
    .run(&mut store, random(&[2, 4], 1))?;
    assert_eq!(adapted, plain);
    assert!(kept.item::<f32>()? > 0.0 && dropped.item::<f32>()? == 0.0);
    Ok(())
}

#[test]
fn a_recurrent_layer_projects_its_inputs_once_and_lists_its_variables() -> Result<()> {
    let mut store = Target::cpu().store()?;
    let lstm = Lstm::new(&mut store, "lstm", 7, 3)?;
    assert_eq!(lstm.parameters(), store.parameters());
    let plan =
        Program::new(|_, [x]| [lstm.forward(x, None).0]).plan(&store, random(&[2, 5, 7], 1))?;
    assert_eq!(plan.to_string().matches("[7, 12]").count(), 1, "{plan}");
    Ok(())
}

#[test]
fn an_input_of_the_wrong_width_never_broadcasts() -> Result<()> {
    for (width, given) in [(1, 3), (3, 1), (2, 3)] {
        let store = &mut Target::cpu().store()?;
        let base = Linear::new(store, "lora", width, 2)?;
        let cases = cases! {
            "linear" = Linear::new(store, "linear", width, 2)? => |layer, x| layer.forward(x[0]);
            "lora" = Lora::new(store, "lora", base, 1, 1.0)? => |layer, x| layer.forward(x[0]);
            "conv" = Conv::with_kernel([1]).build(store, "conv", width, 2)?
                => |layer, x| layer.forward(x[0]);
            "layer" = LayerNorm::new(store, "layer", width)? => |layer, x| layer.forward(x[0]);
            "rms" = RmsNorm::new(store, "rms", width)? => |layer, x| layer.forward(x[0]);
            "group" = GroupNorm::new(store, "group", 1, width)? => |layer, x| layer.forward(x[0]);
            "train" = BatchNorm::new(store, "train", width)?
                => |layer, x| layer.forward(x[0], true);
            "eval" = BatchNorm::new(store, "eval", width)? => |layer, x| layer.forward(x[0], false);
            "attention" = MultiheadAttention::new(store, "attention", width, 1)?
                => |layer, x| layer.forward(x[0], x[0], x[0], AttentionMask::none());
            "lstm" = Lstm::new(store, "lstm", width, 2)? => |layer, x| layer.forward(x[0], None).0;
            "gru" = Gru::new(store, "gru", width, 2)? => |layer, x| layer.forward(x[0], None).0;
        };
        for (name, forward) in cases {
            let mut run = |x: Array| Program::dynamic(|_, x| vec![forward(x)]).run(store, &x);
            let place = [&format!("forward in {name})"), "layers.rs"];
            assert_fails(run(random(&[2, given, given], 1)), ErrorKind::Shape, &place);
            assert_fails(run(1.0f32.into()), ErrorKind::Shape, &place);
            let integers = Array::zeros(DType::I64, &[2, width, width])?;
            assert_fails(run(integers), ErrorKind::DType, &place);
        }
    }
    Ok(())
}

#[test]
fn other_wrong_arguments_are_errors() -> Result<()> {
    let store = &mut Target::cpu().store()?;
    let attention = MultiheadAttention::new(store, "attention", 2, 1)?;
    let (gru, norm) = (Gru::new(store, "gru", 2, 4)?, BatchNorm::new(store, "norm", 3)?);
    let cases = cases! {
        "keys and values" = attention
            => |layer, x| layer.forward(x[0], x[0], x[0].slice(1, 1..), AttentionMask::none());
        "[2, positions, 2]" = attention => |layer, x| {
            layer.forward(x[0], x[0].slice(0, 1..), x[0].slice(0, 1..), AttentionMask::none())
        };
        "of [1, 2, 4]" = gru.clone() => |layer, x| layer.forward(x[0], Some(x[0])).1;
        "at least one time step" = gru => |layer, x| layer.forward(x[0].slice(1, ..0), None).1;
        "at least two values" = norm => |layer, x| layer.forward(x[0].at(2, 0).slice(0, ..1), true);
    };
    for (phrase, forward) in cases {
        let result = Program::dynamic(|_, x| vec![forward(x)]).run(store, random(&[2, 3, 2], 1));
        assert_fails(result, ErrorKind::Shape, &[phrase]);
    }

    let base = Linear::new(store, "base", 2, 2)?;
    let invalid = ErrorKind::InvalidArgument;
    assert_fails(Embedding::with_padding(store, "bad", 3, 2, 3), invalid, &["`bad`", "0..3"]);
    assert_fails(GroupNorm::new(store, "bad", 3, 4), invalid, &["`bad`", "3 groups"]);
    assert_fails(MultiheadAttention::new(store, "bad", 4, 0), invalid, &["`bad`", "0 heads"]);
    assert_fails(Lstm::with_layers(0).build(store, "bad", 2, 2), invalid, &["`bad`", "one layer"]);
    assert_fails(Lora::new(store, "bad", base, 0, 1.0), invalid, &["`bad`", "rank"]);
    assert_fails(Gru::new(store, "bad", 2, usize::MAX), ErrorKind::Shape, &["more elements"]);
    Ok(())
}

/// Each sequence, cut to its length and run alone, is the reference. The padding is NaN.
fn padded_sequences_give_what_they_would_alone(on: Target) -> Result<()> {
    const LENGTHS: [usize; 3] = [2, 4, 1];
    let mut store = on.store()?;
    let lstm = Lstm::with_layers(2).bidirectional(true).build(&mut store, "lstm", 3, 2)?;
    let gru = Gru::with_layers(1).bidirectional(true).build(&mut store, "gru", 4, 2)?;
    let parameters = store.parameters();
    let mut program = Program::new(|g, [x, lengths]| {
        let is_padding = g.arange(4).ge(lengths.unsqueeze(1)).unsqueeze(2);
        let (outputs, [_, cell]) =
            lstm.forward_padded(is_padding.select(f64::NAN, x), lengths, None);
        let (outputs, hidden) = gru.forward_padded(outputs, lengths, None);
        let together = [outputs, g.concat([cell, hidden], 0)];

        let alone = [0, 1, 2].map(|row| {
            let own = x.slice(0, row..=row).slice(1, ..LENGTHS[row]);
            let (outputs, [_, cell]) = lstm.forward(own, None);
            let (outputs, hidden) = gru.forward(outputs, None);
            [outputs.pad(1, 0, 4 - LENGTHS[row], 0.0), g.concat([cell, hidden], 0)]
        });
        let alone = [0, 1].map(|part| g.concat(alone.map(|row| row[part]), part as isize));

        [together, alone].map(|[outputs, states]| {
            let gradients = (outputs.sin().sum() + states.sin().sum()).grad(&parameters);
            let all = [outputs, states].into_iter().chain(gradients);
            g.concat(all.map(|tensor| tensor.flatten(0)), 0)
        })
    });
    let x = random(&[3, 4, 3], 0);
    let [together, alone] = program.run(&mut store, (&x, LENGTHS.map(|length| length as i64)))?;
    assert_eq!(difference(&together, &alone, 1e-5), None);
    assert_fails(
        program.run(&mut store, (&x, [2i64, 5, 1])),
        ErrorKind::OutOfRange,
        &["length", "5"],
    );
    Ok(())
}
