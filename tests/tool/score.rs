//! `pergrad score`, against formulas on full gradients and saved projections.

use ndarray::{Array2, Axis, Ix2};
use pergrad::{Array, DType};

use crate::common::{difference, random};
use crate::extract::Expected;
use crate::scratch::Scratch;

pub const FILES: &str = "model.onnx data.safetensors --loss cross-entropy";

/// Runs `pergrad score` and returns the rows of numbers under the header.
pub fn score(scratch: &Scratch, arguments: &str, phrases: &[&str]) -> Vec<Vec<f64>> {
    let device = if arguments.contains("--device") { "" } else { "--device cpu" };
    scratch.expect(&format!("score {arguments} {device} -o out.csv"), 0, phrases);
    let text = String::from_utf8(scratch.bytes("out.csv")).unwrap();
    let (header, rows) = text.split_once('\n').unwrap();
    assert_eq!(
        header,
        if arguments.contains("--self") { "index,score" } else { "query,rank,index,score" }
    );
    let rows: Vec<Vec<f64>> = rows
        .lines()
        .map(|line| line.split(',').map(|cell| cell.parse().unwrap()).collect())
        .collect();
    assert!(rows.iter().flatten().all(|value| value.is_finite()), "{text}");
    rows
}

pub fn matrix(array: &Array) -> Array2<f64> {
    let rows = array.shape()[0];
    Array2::from_shape_vec((rows, array.len() / rows), array.to_vec()).unwrap()
}

/// Checks that the rows list each query's `top` highest positive and lowest negative of `expected`, in order.
#[track_caller]
pub fn assert_extremes(rows: &[Vec<f64>], expected: &Array2<f64>, top: usize) {
    let mut rows = rows.iter();
    for (query, scores) in expected.rows().into_iter().enumerate() {
        let mut order: Vec<_> = (0..scores.len()).collect();
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let (helpful, others) = order.split_at(order.partition_point(|&at| scores[at] > 0.0));
        let helpful = helpful.iter().take(top);
        let harmful = (1..).map(|rank| -rank).zip(others.iter().rev().take(top));
        let scale = scores.iter().fold(0.0, |scale, score| score.abs().max(scale));
        for (rank, &index) in (1..).zip(helpful).chain(harmful) {
            let row = rows.next().unwrap();
            assert_eq!(row[..3], [query as f64, f64::from(rank), index as f64]);
            assert!(
                (row[3] - scores[index]).abs() < 1e-4 * scale,
                "{row:?}, not {}",
                scores[index]
            );
        }
    }
    assert_eq!(rows.next(), None);
}

/// `(P' P / N + damping)^-1`, by Gauss-Jordan elimination.
pub fn preconditioner(projections: &Array2<f64>, share: f64) -> Array2<f64> {
    let moment = projections.t().dot(projections) / projections.nrows() as f64;
    let identity = Array2::eye(moment.nrows());
    let damped = &moment + share * moment.diag().mean().unwrap() * &identity;
    let mut both = ndarray::concatenate![Axis(1), damped, identity];
    for pivot in 0..moment.nrows() {
        let row = &both.row(pivot) / both[[pivot, pivot]];
        both -= &(&both.column(pivot).insert_axis(Axis(1)) * &row);
        both.row_mut(pivot).assign(&row);
    }
    both.slice_move(ndarray::s![.., moment.nrows()..])
}

fn dot_products_and_cosines_are_exact(device: &str) {
    let scratch = Scratch::with_case("tied_embedding");
    let gram = Expected::new(scratch.load("expected.safetensors")).gram();
    let norms = gram.diag().sqrt().insert_axis(Axis(1));
    let query = format!("{FILES} --query data.safetensors --batch-size 4 --device {device}");
    assert_extremes(&score(&scratch, &format!("{query} --method dot --top 2"), &[]), &gram, 2);
    let cosines = score(&scratch, &format!("{query} --method cosine --top 4"), &[]);
    assert_extremes(&cosines, &(&gram / &norms.dot(&norms.t())), 4);

    let own = score(&scratch, &format!("{FILES} --self --method dot --device {device}"), &[]);
    let expected: Vec<_> = own.iter().map(|row| gram[[row[0] as usize; 2]]).collect();
    assert!(expected.len() == 6 && expected.is_sorted_by(|a, b| a > b));
    let actual: Vec<_> = own.iter().map(|row| row[1]).collect();
    assert_eq!(difference(&actual.into(), &expected.into(), 1e-4), None);
}

/// With more examples than dimensions, and with fewer.
fn preconditioned_scores_follow_their_formula(device: &str, examples: &[usize]) {
    for &count in examples {
        let scratch = Scratch::with_examples(count);
        let labels = Array::from([2i64, 0, 1]);
        scratch.save("queries.safetensors", [("x", &random(&[3, 12], 1)), ("target", &labels)]);
        let flags = "--projection-dim 21 --seed 5 --exclude *.bias --normalize 0.5,2";
        let [training, queries] = ["data", "queries"].map(|name| {
            let files = FILES.replace("data", name);
            let line =
                format!("extract {files} {flags} --what projection --device cpu -o {name}.index");
            scratch.expect(&line, 0, &[]);
            matrix(&scratch.load(&format!("{name}.index"))["projection"])
        });
        let inverse = preconditioner(&training, 0.02);
        let own = (training.dot(&inverse) * &training).sum_axis(Axis(1));
        let products = queries.dot(&training.t());

        for files in [format!("{FILES} {flags}"), "model.onnx data.index".to_owned()] {
            let job = format!("{files} --device {device} --damping 0.02");
            let rows = score(&scratch, &format!("{job} --query queries.safetensors --top 3"), &[]);
            assert_extremes(&rows, &queries.dot(&inverse).dot(&training.t()), 3);
            let mut rows = score(&scratch, &format!("{job} --self"), &[]);
            assert!(rows.is_sorted_by(|a, b| a[1] >= b[1]));
            rows.sort_by(|a, b| a[0].total_cmp(&b[0]));
            let actual: Vec<_> = rows.iter().map(|row| row[1]).collect();
            assert_eq!(difference(&actual.into(), &(&own).into(), 1e-4), None);
        }
        let saved = format!("model.onnx data.index --query queries.safetensors --device {device}");
        assert_extremes(&score(&scratch, &format!("{saved} --method dot"), &[]), &products, 10);
        let [rows, columns] = [&queries, &training].map(|all| all.pow2().sum_axis(Axis(1)).sqrt());
        let cosines = products / rows.insert_axis(Axis(1)) / columns;
        assert_extremes(
            &score(&scratch, &format!("{saved} --method cosine --top 1"), &[]),
            &cosines,
            1,
        );
    }
}

/// With 32 MiB for the process, 1 MiB holds the second moment of 150 dimensions only in panels.
fn a_second_moment_in_panels_gives_the_same_scores(device: &str) {
    let scratch = Scratch::with_examples(12);
    let flags = "--what projection --projection-dim 150 --params layers.5.* --device cpu";
    scratch.expect(&format!("extract {FILES} {flags} -o index"), 0, &[]);
    let rows = matrix(&scratch.load("index")["projection"]);
    let expected = rows.dot(&preconditioner(&rows, 0.1)).dot(&rows.t());
    let job = format!("model.onnx index --query data.safetensors --top 3 --device {device}");
    assert_extremes(&score(&scratch, &format!("{job} --memory 33M"), &[]), &expected, 3);
    let refused = format!("score {job} --memory 32800K -o out.csv");
    scratch.expect(&refused, 1, &["150 dimensions", "lower --projection-dim"]);
}

#[test]
fn scores_are_right() {
    a_second_moment_in_panels_gives_the_same_scores("cpu");
    dot_products_and_cosines_are_exact("cpu");
    preconditioned_scores_follow_their_formula("cpu", &[1_100, 5]);
}

#[test]
#[ignore = "needs a GPU or the simulator: run scripts/test"]
fn scores_are_right_on_cuda() {
    a_second_moment_in_panels_gives_the_same_scores("cuda");
    dot_products_and_cosines_are_exact("cuda");
    preconditioned_scores_follow_their_formula("cuda", &[40]);
}

/// The mean of `p' inverse(F) p` is the trace of the identity, less a little for the damping.
#[test]
fn scores_of_50_000_examples_keep_their_scale() {
    let job = format!("{FILES} --self --params layers.0.weight --projection-dim 8 --damping 1e-6");
    let rows = score(&Scratch::with_examples(50_000), &job, &[]);
    let mean = rows.iter().map(|row| row[1]).sum::<f64>() / 50_000.0;
    assert!((7.99..=8.0).contains(&mean) && rows.len() == 50_000, "{mean}");
}

#[test]
fn an_example_that_is_not_finite_is_named_and_changes_no_score() {
    let scratch = Scratch::with_examples(9);
    let data = scratch.load("data.safetensors");
    let mut x = data["x"].view::<f32>().unwrap().into_dimensionality::<Ix2>().unwrap().to_owned();
    x[[8, 3]] = f32::NAN;
    scratch.save("data.safetensors", [("x", &x.into()), ("target", &data["target"])]);
    for flags in [
        "--self --projection-dim 16",
        "--self --method dot",
        "--query data.safetensors --projection-dim 16",
        "--query data.safetensors --method cosine",
    ] {
        let [with, without] = [("", &["not finite", "[8]"][..]), ("--limit 8", &[])]
            .map(|(limit, phrases)| score(&scratch, &format!("{FILES} {flags} {limit}"), phrases));
        assert_eq!(with.len(), if flags.contains("--self") { 8 } else { 64 });
        assert_eq!(
            difference(&with.concat().into(), &without.concat().into(), 1e-5),
            None,
            "{flags}"
        );
    }
}

#[test]
fn a_saved_projection_knows_its_target_and_which_losses_are_not_finite() {
    let scratch = Scratch::with_examples(3);
    let (data, decoy) = (scratch.load("data.safetensors"), Array::from([1i64, 2, 0]));
    scratch
        .save("data.safetensors", [("x", &data["x"]), ("y", &data["target"]), ("label", &decoy)]);
    let flags = "--target y --what projection --projection-dim 8 --device cpu";
    scratch.expect(&format!("extract {FILES} {flags} -o index"), 0, &[]);
    let rows = matrix(&scratch.load("index")["projection"]);
    let query = "model.onnx index --query data.safetensors --method dot";
    assert_extremes(&score(&scratch, query, &[]), &rows.dot(&rows.t()), 10);

    // A target whose logit is masked with -inf has such a loss, and a finite gradient.
    let mut loss = scratch.load("index")["loss"].to_vec::<f32>();
    let stored = |loss: &[f32]| {
        let bytes = bytemuck::cast_slice(loss).to_vec();
        [format!("{:08x}", crc32fast::hash(&bytes)).into_bytes(), bytes]
    };
    let before = stored(&loss);
    loss[1] = f32::INFINITY;
    let mut bytes = scratch.bytes("index");
    for (old, new) in before.iter().zip(stored(&loss)) {
        let at = bytes.windows(old.len()).position(|it| it == old).unwrap();
        bytes[at..at + old.len()].copy_from_slice(&new);
    }
    std::fs::write(scratch.path("index"), bytes).unwrap();
    assert_eq!(score(&scratch, "model.onnx index --self", &["have no score: [1]"]).len(), 2);
}

/// Texts are batched by length, so shards and scores meet them in another order than the dataset's.
#[test]
fn texts_keep_their_order_through_shards_and_scores() {
    let long = "the cat sat on the mat and ran";
    let scratch =
        Scratch::with_texts("gpt2", &["a dog", long, "on it", "the cat sat on the mat and sat"]);
    let (files, flags) = (". texts.jsonl --params ln_f.*", "--projection-dim 8 --device cpu");
    for shard in 0..2 {
        let line = format!("extract {files} {flags} --what projection,grads --shard {shard}/2");
        scratch.expect(&format!("{line} -o s{shard}"), 0, &[]);
    }
    scratch.expect("merge s1 s0 -o index", 0, &[]);
    let (index, query) = (scratch.load("index"), "--query texts.jsonl");
    let rows = matrix(&index["projection"]);
    let exact = score(&scratch, &format!("{files} {query} --method dot"), &[]);
    assert_extremes(&exact, &Expected::new(index).gram(), 10);
    let expected = rows.dot(&preconditioner(&rows, 0.1)).dot(&rows.t());
    assert_extremes(&score(&scratch, &format!(". index {query}"), &[]), &expected, 10);
}

/// For one class, the gradients of the last bias have the same signs, so all their products are positive.
#[test]
fn no_helpful_example_is_listed_as_harmful() {
    let scratch = Scratch::with_examples(5);
    let data = scratch.load("data.safetensors");
    scratch.save("data.safetensors", [("x", &data["x"]), ("target", &Array::from([1i64; 5]))]);
    let job = format!("{FILES} --params layers.5.bias --query data.safetensors --method dot");
    let rows = score(&scratch, &format!("{job} --top 2"), &[]);
    assert_eq!(rows.len(), 5 * 2);
    assert!(rows.iter().all(|row| row[1] > 0.0 && row[3] > 0.0), "{rows:?}");
}

#[test]
fn gradients_of_zero_score_zero() {
    let scratch = Scratch::with_case("tied_embedding");
    let ignored = Array::new(&[2, 7], &[-100i64; 14]).unwrap();
    scratch.save(
        "data.safetensors",
        [("x", &Array::zeros(DType::I64, &[2, 7]).unwrap()), ("target", &ignored)],
    );
    for flags in ["--self --projection-dim 4", "--self --method dot"] {
        let rows = score(&scratch, &format!("{FILES} {flags}"), &[]);
        assert!(!rows.is_empty() && rows.iter().all(|row| row.last() == Some(&0.0)), "{rows:?}");
    }
}

#[test]
fn mistakes_are_named_and_leave_no_file() {
    let scratch = Scratch::with_examples(4);
    for (name, flags) in
        [("index", "--what projection"), ("norms", ""), ("shard", "--what projection --shard 0/2")]
    {
        scratch.expect(&format!("extract {FILES} --device cpu {flags} -o {name}"), 0, &[]);
    }
    scratch.save("unlabelled", [("x", &random(&[2, 12], 0))]);
    std::fs::copy(crate::fixture("onnx/cases/lora/model.onnx"), scratch.path("lora.onnx")).unwrap();
    for (arguments, status, phrase) in [
        (format!("{FILES} --query unlabelled"), 1, "`--query-labels FILE`"),
        ("lora.onnx index --self".to_owned(), 1, "the model's files differ"),
        (FILES.to_owned(), 2, "--self"),
        (format!("{FILES} --self --query data.safetensors"), 2, "cannot be used with"),
        (format!("{FILES} --self --method cosine"), 2, "cosine with itself"),
        (format!("{FILES} --self --damping 0"), 2, "--damping"),
        (format!("{FILES} --query data.safetensors --top 0"), 2, "--top"),
        (format!("{FILES} --query absent.csv"), 1, "absent.csv"),
        ("model.onnx norms --self".to_owned(), 1, "no projection"),
        ("model.onnx shard --self".to_owned(), 1, "one shard"),
        ("model.onnx index --self --seed 1".to_owned(), 1, "--seed 0"),
        ("model.onnx index --self --params *.bias".to_owned(), 1, "parameters differ"),
        ("model.onnx index --self --normalize 0,2".to_owned(), 1, "`normalize` is not set there"),
    ] {
        scratch.expect(&format!("score {arguments} --device cpu -o out.csv"), status, &[phrase]);
        assert_eq!(scratch.list("out"), [""; 0]);
    }
}

#[test]
fn a_query_whose_squared_norm_underflows_has_scores() {
    let scratch = Scratch::with_case("linear_regression");
    // The output is the bias either way, so the weight's gradient is in proportion to the input.
    let inputs = Array::new(&[2, 5], &[[1e-12f32; 5], [1e-26; 5]].concat()).unwrap();
    let targets = Array::new(&[2, 1], &[3f32; 2]).unwrap();
    scratch.save("queries.safetensors", [("x", &inputs), ("target", &targets)]);
    let job = "model.onnx data.safetensors --loss mse --params *weight --query queries.safetensors";
    for (method, ratio) in [("ekfac", 1e14), ("dot", 1e14), ("cosine", 1.0)] {
        let rows = score(&scratch, &format!("{job} --method {method}"), &[]);
        assert_eq!(rows.len(), 16, "{method}");
        for (plain, faint) in rows[..8].iter().zip(&rows[8..]) {
            assert!((faint[3] / plain[3] * ratio - 1.0).abs() < 1e-3, "{plain:?}, {faint:?}");
        }
    }
}

#[test]
fn confident_examples_have_their_cosines() {
    let scratch = Scratch::with_case("linear_regression");
    // The logits are -56, -58, -34 and -76, and each gradient is its input times their exponential.
    let rows = [[0f32, 100.0], [75.0, 100.0], [0.0, 60.0], [0.0, 135.0]];
    let inputs = Array::new(&[4, 5], &rows.map(|[a, b]| [0.0, 0.0, 0.0, a, b]).concat()).unwrap();
    let targets = Array::new(&[4, 1], &[0f32; 4]).unwrap();
    scratch.save("sure.safetensors", [("x", &inputs), ("target", &targets)]);
    let job = "model.onnx sure.safetensors --loss bce --params *weight --query sure.safetensors";
    let rows = score(&scratch, &format!("{job} --method cosine"), &[]);
    assert_eq!(rows.len(), 16);
    for row in rows {
        let cosine = if (row[0] == 1.0) == (row[2] == 1.0) { 1.0 } else { 0.8 };
        assert!((row[3] - cosine).abs() < 1e-5, "{row:?}");
    }
}
