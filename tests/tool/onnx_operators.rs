//! The node tests of the `onnx` package. Each gives the right values, or is refused for a stated reason.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use pergrad::data::load_safetensors;
use pergrad::onnx::{File, Model};
use pergrad::{Array, DType, Device, Program, Result, Store};

use crate::common::fixture;

/// The refusals that `docs/onnx.md` states, by a phrase of each one's message.
const REASONS: [&str; 5] = [
    "the element type",
    "is not a tensor",
    "operators or types that are not supported",
    "the oldest supported is 11",
    "takes no inputs",
];

/// Its values count the positions by which `ceil_mode` overhangs. PyTorch and ONNX Runtime do not.
const DISPUTED: &str = "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True";

#[derive(Default)]
struct NodeTest {
    model: Vec<u8>,
    inputs: Vec<Array>,
    outputs: Vec<Array>,
}

fn node_tests(archive: &Path, scratch: &Path) -> Result<BTreeMap<String, NodeTest>> {
    let mut packed = flate2::read::GzDecoder::new(std::fs::File::open(archive).unwrap());
    let unpacked = scratch.join("tests.safetensors");
    std::io::copy(&mut packed, &mut std::fs::File::create(&unpacked).unwrap()).unwrap();
    let mut tests: BTreeMap<String, NodeTest> = BTreeMap::new();
    for (key, value) in load_safetensors(unpacked)? {
        let (name, role) = key.split_once('/').unwrap();
        let test = tests.entry(name.to_owned()).or_default();
        match role.split('/').next() {
            Some("input") => test.inputs.push(value),
            Some("output") => test.outputs.push(value),
            _ => test.model = value.to_vec(),
        }
    }
    Ok(tests)
}

/// The tests feed even shapes and axes, so inputs become constants until the model can be traced.
fn run(file: &File, inputs: &[Array]) -> Result<Vec<Array>> {
    let mut store = Store::new(Device::Cpu)?;
    let model = Model::new(&mut store, file)?;
    let mut with_fed = |fed: usize| {
        let mut program = Program::dynamic(|g, given| {
            let constants = inputs[fed..].iter().map(|input| g.constant(input));
            model.forward(&given.iter().copied().chain(constants).collect::<Vec<_>>())
        });
        program.run(&mut store, &inputs[..fed])
    };
    let mut fed = inputs.len();
    loop {
        match with_fed(fed) {
            Err(error) if fed > 0 && error.to_string().contains("an input or a parameter") => {
                fed -= 1
            }
            result => return result,
        }
    }
}

fn difference(actual: &Array, expected: &Array, is_narrow: bool) -> Option<String> {
    let kind = |dtype: DType| if dtype.is_float() { DType::F32 } else { dtype };
    if actual.shape() != expected.shape() || kind(actual.dtype()) != kind(expected.dtype()) {
        return Some(format!("{actual:?}, expected {expected:?}"));
    }
    if !actual.dtype().is_float() {
        return (actual != expected).then(|| format!("{actual:?}, expected {expected:?}"));
    }
    // 1e-3 is the tests' own tolerance. The expected values of 16-bit tests were rounded at each step, and ours are not.
    let (relative, absolute) = if is_narrow { (2e-2, 2e-2) } else { (1e-3, 2e-6) };
    let pairs = actual
        .cast(expected.dtype())
        .to_vec::<f64>()
        .into_iter()
        .zip(expected.cast(actual.dtype()).to_vec::<f64>());
    let close = |&(a, b): &(f64, f64)| {
        a == b
            || a.is_nan() && b.is_nan()
            || b.is_finite() && (a - b).abs() <= absolute + relative * b.abs()
    };
    let (at, (a, b)) = pairs.enumerate().find(|(_, pair)| !close(pair))?;
    Some(format!("element {at} is {a}, expected {b}"))
}

/// `PERGRAD_NODE_TESTS` names another archive, such as that of all tests.
#[test]
fn node_tests_pass_or_are_refused() -> Result<()> {
    let archive = std::env::var_os("PERGRAD_NODE_TESTS").map(PathBuf::from);
    let archive = archive.unwrap_or(fixture("onnx/node_tests.safetensors.gz"));
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("model.onnx");
    let (mut outcomes, mut wrong) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (name, test) in node_tests(&archive, scratch.path())? {
        std::fs::write(&path, &test.model).unwrap();
        let result = File::open(&path).and_then(|file| Ok((run(&file, &test.inputs)?, file)));
        let outcome = match result {
            Ok((outputs, _)) if name == DISPUTED => {
                assert!((outputs[0].to_vec::<f64>()[8] - 0.105_827_02).abs() < 1e-6);
                "as in ONNX Runtime"
            }
            Ok((outputs, file)) => {
                assert_eq!(outputs.len(), test.outputs.len(), "{name}");
                let mut ports = file.inputs().iter().chain(file.outputs());
                let is_narrow = ports.any(|port| matches!(port.dtype, DType::F16 | DType::BF16));
                let is_random = name.starts_with("bernoulli")
                    || name.starts_with("training_dropout") && !name.contains("zero_ratio");
                for (actual, expected) in outputs.iter().zip(&test.outputs) {
                    assert!(!is_random || actual.shape() == expected.shape(), "{name}");
                    let difference = difference(actual, expected, is_narrow).filter(|_| !is_random);
                    wrong.extend(difference.map(|difference| format!("{name}: {difference}")));
                }
                if is_random { "random" } else { "passed" }
            }
            Err(error) => {
                let reason = REASONS.into_iter().find(|reason| error.to_string().contains(reason));
                wrong.extend(reason.is_none().then(|| format!("{name}: {error}")));
                reason.unwrap_or("failed")
            }
        };
        outcomes.entry(outcome).or_default().push(name);
    }
    for (outcome, names) in &outcomes {
        println!("{outcome}: {}\n  {}", names.len(), names.join(" "));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(outcomes["passed"].len() >= 1000);
    Ok(())
}
