//! Damaged files, and files that ask for too much.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::exports::Case;
use super::*;
use crate::DType;

fn external(location: &str, offset: &str) -> proto::Model {
    let entry = |(key, value): (&str, &str)| proto::Entry { key: key.into(), value: value.into() };
    let external = [("location", location), ("offset", offset)].map(entry).into();
    let weight = proto::Tensor { is_external: true, external, ..floats("w", &[1], &[]) };
    model(&[1], vec![weight], vec![node("Mul", "x w", "y")])
}

fn write_weights(path: &Path) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, bytemuck::cast_slice(&[2f32, 3.0])).unwrap();
}

#[test]
fn external_data_stays_inside_the_models_folder() -> Result<()> {
    let root = tempfile::tempdir().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("outside"));
    write_weights(&folder.join("weights/w"));
    write_weights(&outside);
    let file = open_in(&folder, &external("./weights/w", "4"))?;
    assert_eq!(run_file(&file, &[5f32].into())?.item::<f32>()?, 15.0);
    assert!(file.paths().len() == 2 && file.paths()[1].ends_with("weights/w"));

    let mut escapes = vec!["../outside", "weights/../../outside", outside.to_str().unwrap()];
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
        std::os::unix::fs::symlink(root.path(), folder.join("up")).unwrap();
        escapes.extend(["link", "up/outside"]);
    }
    let with = |location, offset| open_in(&folder, &external(location, offset));
    for location in escapes {
        assert_refused(
            with(location, "0"),
            ErrorKind::Format,
            &["outside the model's folder", "`w`"],
        );
    }
    assert_refused(with("weights/w", "5"), ErrorKind::Format, &["has 8 bytes", "cut short"]);
    assert_refused(with("weights/w", "-1"), ErrorKind::Format, &["offset"]);
    assert_refused(with("weights", "0"), ErrorKind::Io, &["is not a file"]);
    assert_refused(with("gone", "0"), ErrorKind::Io, &["gone", "copy it with the model"]);
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_snapshot_of_the_hub_cache_may_link_to_its_blobs() -> Result<()> {
    let root = tempfile::tempdir().unwrap();
    let (blobs, snapshot) = (root.path().join("blobs"), root.path().join("snapshots/main/onnx"));
    write_weights(&blobs.join("b"));
    std::fs::write(blobs.join("a"), external("data", "0").encode_to_vec()).unwrap();
    std::fs::create_dir_all(&snapshot).unwrap();
    for (name, blob) in [("model.onnx", "a"), ("data", "b")] {
        std::os::unix::fs::symlink(Path::new("../../../blobs").join(blob), snapshot.join(name))
            .unwrap();
    }
    let file = File::open(snapshot.join("model.onnx"))?;
    assert_eq!(run_file(&file, &[5f32].into())?.item::<f32>()?, 10.0);
    Ok(())
}

#[test]
fn other_files_are_told_from_models() {
    let folder = tempfile::tempdir().unwrap();
    let whole = std::fs::read("tests/fixtures/onnx/cases/lstm/model.onnx").unwrap();
    let cases: [(&[u8], &str); 8] = [
        (b"", "it is empty"),
        (&whole[..whole.len() / 2], "cut short"),
        (b"PK\x03\x04 archive", "PyTorch checkpoint"),
        (b"PK\x03\x04 x.npy", "the model comes first"),
        (b"{\"model_type\": \"gpt2\"}", "name its folder"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (&[0x42, 0].repeat((1 << 22) + 1), "more than 4194304 fields"),
    ];
    for (bytes, phrase) in cases {
        std::fs::write(folder.path().join("m.onnx"), bytes).unwrap();
        assert_refused(
            File::open(folder.path().join("m.onnx")),
            ErrorKind::Format,
            &["m.onnx", phrase],
        );
    }
}

#[test]
fn a_file_that_asks_for_too_much_does_not_open() {
    let refused =
        |model: &proto::Model, phrase| assert_refused(open(model), ErrorKind::Format, &[phrase]);
    let storing = |dims: &[i64]| model(&[1], vec![floats("y", dims, &[0.0])], vec![]);
    refused(&storing(&[1 << 30]), "needs 1073741824 values, but has 1");
    refused(&storing(&[1 << 40, 1 << 40]), "above the limit");
    refused(&storing(&[-1]), "negative extent");
    refused(&storing(&[1; 17]), "17 axes");

    let nest =
        |inner, _| node("If", "x", "y").with_graph("then_branch", subgraph("", vec![inner], "y"));
    refused(
        &model(&[1], vec![], vec![(0..30).fold(node("Relu", "x", "y"), nest)]),
        "more than 24 deep",
    );

    let mut calling = model(&[1], vec![], vec![node("F0", "x", "y")]);
    calling.functions = vec![function("F0", vec![node("F0", "in", "out")])];
    refused(&calling, "more than 24 deep");
    let level = |i| function(&format!("F{i}"), vec![node(&format!("F{}", i + 1), "in", "out"); 40]);
    calling.functions = (0..10).map(level).collect();
    refused(&calling, "more than 1048576 nodes");

    refused(&model(&[1], vec![], vec![node("Relu", "y", "y")]), "which nothing before it gives");
}

#[test]
fn a_graph_that_asks_for_too_much_does_not_trace() {
    let with = |values: &[i64], nodes| {
        run(&model(&[1], vec![ints("n", &[values.len() as i64], values)], nodes), &[1], &[0.0])
    };
    let expand = || node("Expand", "x n", "y");
    assert_refused(
        with(&[1 << 20, 1 << 20], vec![expand()]),
        ErrorKind::Shape,
        &["above the limit"],
    );
    let huge_shape = vec![node("Expand", "n n", "s"), node("Reshape", "x s", "y")];
    assert_refused(with(&[1 << 30], huge_shape), ErrorKind::Format, &["too large to work out"]);
    let split = vec![node("Expand", "x n", "h"), node("SplitToSequence", "h", "y")];
    assert_refused(with(&[1 << 30], split), ErrorKind::Shape, &["a sequence of 1073741824"]);
    let resize = vec![node("Resize", "x - - n", "y")];
    assert_refused(with(&[1 << 30], resize), ErrorKind::Shape, &["a table of"]);
    let endless = node("Loop", "n - x", "y").with_graph("body", subgraph("i go a", vec![], "go a"));
    assert_refused(
        with(&[i64::MAX], vec![endless]),
        ErrorKind::Format,
        &["the Loop node", "more than"],
    );
}

/// Changes one thing in a way that keeps the file well-formed, so that the change reaches the operators.
fn mutate(model: &mut proto::Model, random: &mut fastrand::Rng) {
    const NUMBERS: [i64; 12] = [0, 1, -1, 2, -2, 3, 7, 300, 1 << 33, i64::MAX, i64::MIN, -100];
    let Some(graph) = model.graph.as_mut().filter(|graph| !graph.nodes.is_empty()) else { return };
    let number = NUMBERS[random.usize(..NUMBERS.len())];
    let donor = graph.nodes[random.usize(..graph.nodes.len())].clone();
    let position = random.usize(..graph.nodes.len());
    let earlier = graph.nodes[..position].iter().flat_map(|node| node.outputs.clone());
    let given = graph.inputs.iter().map(|it| it.name.clone());
    let stored = graph.initializers.iter().map(|it| it.name.clone());
    let known: Vec<_> = earlier.chain(given).chain(stored).chain([String::new()]).collect();
    let node = &mut graph.nodes[position];
    let (name, choice) = (known[random.usize(..known.len())].clone(), random.usize(..8));
    let mut one_of = |len: usize| random.usize(..len.max(1));
    let (input, attribute) = (one_of(node.inputs.len()), one_of(node.attributes.len()));
    match (choice, node.inputs.get_mut(input), node.attributes.get_mut(attribute)) {
        (0, ..) => (node.operator, node.attributes) = (donor.operator, donor.attributes),
        (1 | 2, Some(input), _) => *input = name,
        (3, Some(input), _) => {
            let dims = [&[][..], &[0], &[1], &[2], &[4], &[2, 2], &[1, 0, 2]][one_of(7)];
            let values: Vec<_> =
                (0..dims.iter().product()).map(|_| NUMBERS[one_of(NUMBERS.len())]).collect();
            *input = format!("made{}", graph.initializers.len());
            let as_floats: Vec<_> = values.iter().map(|&value| value as f32).collect();
            graph.initializers.push(if one_of(3) == 0 {
                floats(input, dims, &as_floats)
            } else {
                ints(input, dims, &values)
            });
        }
        (4 | 5, _, Some(attribute)) => {
            (attribute.int, attribute.float) = (number, number as f32);
            let at = one_of(attribute.ints.len() + 1);
            attribute.ints.resize(attribute.ints.len().max(at + 1), 1);
            attribute.ints[at] = number;
        }
        (6, _, Some(_)) => drop(node.attributes.remove(attribute)),
        _ => {
            let at = one_of(graph.inputs.len());
            let ty = graph
                .inputs
                .get_mut(at)
                .and_then(|it| it.ty.as_mut()?.tensor.as_mut()?.shape.as_mut());
            let Some(proto::Shape { dims }) = ty else { return };
            let (at, dim) = (
                one_of(dims.len() + 1),
                proto::Dimension { value: Some(number), name: String::new() },
            );
            dims.splice(at..dims.len().min(at + one_of(2)), (one_of(4) > 0).then_some(dim));
        }
    }
}

/// Opens a file and traces all that the tool would. Returns whether that got through.
fn try_everything(path: &Path) -> bool {
    let attempt = || {
        let mut store = Store::new(Device::Cpu)?;
        let model = Model::new(&mut store, &File::open(path)?)?;
        let inputs = model.slots();
        let shape_of =
            |it: &crate::data::Slot| it.shape.iter().map(|n| n.unwrap_or(5)).collect::<Vec<_>>();
        let batched =
            |(at, it)| model.batching.batched(at, &shape_of(it), model.batching.fixed.unwrap_or(2));
        let shapes: Vec<_> = inputs.iter().enumerate().map(batched).collect();
        // Inputs that take no memory, however large they are. The integers stay known.
        let mut program = Program::dynamic(|g, seed| {
            let made_up = |dtype: DType, shape: &[usize]| match dtype.is_float() {
                true => seed[0].cast(dtype).broadcast_to(shape),
                false => g.ones(dtype, shape),
            };
            let whole: Vec<_> =
                inputs.iter().zip(&shapes).map(|(it, shape)| made_up(it.dtype, shape)).collect();
            let y = model.forward(&whole);
            let one: Vec<_> =
                inputs.iter().map(|it| made_up(it.dtype, &shape_of(it)).unsqueeze(0)).collect();
            [y, vec![model.forward_example(&one)]].concat()
        });
        program.to_dot(&store, 1f32)
    };
    attempt().is_ok()
}

/// `PERGRAD_TEST_FILES=N` tries more seeds.
#[test]
fn mutated_files_never_panic() -> Result<()> {
    let read = |case: Case| std::fs::read(case.path()).unwrap();
    let mut seeds: Vec<_> =
        Case::all()?.into_iter().map(read).filter(|it| it.len() < 30_000).collect();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let packed = std::fs::File::open("tests/fixtures/onnx/node_tests.safetensors.gz").unwrap();
    std::io::copy(
        &mut flate2::read::GzDecoder::new(packed),
        &mut std::fs::File::create(&path).unwrap(),
    )
    .unwrap();
    let tests = crate::data::load_safetensors(&path)?.into_iter();
    let tests = tests.filter(|(name, _)| name.ends_with("/model") && !name.contains("expanded"));
    let exports = seeds.len();
    seeds.extend(tests.map(|(_, bytes)| bytes.to_vec::<u8>()));

    let count = std::env::var("PERGRAD_TEST_FILES").map_or(1500, |count| count.parse().unwrap());
    let (mut traced, mut panics) = (0, Vec::new());
    for seed in 0..count {
        let mut random = fastrand::Rng::with_seed(seed);
        let among = if random.u8(..8) == 0 { exports } else { seeds.len() };
        let mut bytes = seeds[random.usize(..among)].clone();
        if random.u8(..5) == 0 {
            let at = random.usize(..bytes.len());
            bytes.splice(at..=at, (0..[1, 1, 1, 0, 2][random.usize(..5)]).map(|_| random.u8(..)));
        } else {
            let mut model = proto::Model::decode(&bytes[..]).unwrap();
            (0..random.usize(1..4)).for_each(|_| mutate(&mut model, &mut random));
            bytes = model.encode_to_vec();
        }
        std::fs::write(&path, bytes).unwrap();
        match catch_unwind(AssertUnwindSafe(|| try_everything(&path))) {
            Ok(through) => traced += u64::from(through),
            Err(_) => panics.push(seed),
        }
    }
    assert!(panics.is_empty(), "seeds {panics:?} panicked");
    assert!(traced > count / 20, "only {traced} of {count} files were traced");
    Ok(())
}
