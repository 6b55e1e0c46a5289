//! pergrad's side of `scripts/compare`: `race WORKLOAD TASK DEVICE THREADS STEPS FOLDER`.
//!
//! It times one case on the weights and the batch in the folder, as `measure` in `peers.py` does,
//! and prints the same record. With `PERGRAD_PLAN` set, it also prints each step's median time.

#[path = "common/profile.rs"]
mod profile;
#[expect(dead_code, reason = "the batch comes from a file")]
#[path = "common/workload.rs"]
mod workload;

use std::error::Error;
use std::path::Path;
use std::time::Instant;
use std::{env, fs};

use pergrad::{Array, Program, Store, StoreOptions, WeightOptions};
use profile::Profile;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use workload::Workload;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [name, task, device, threads, steps, folder] = &arguments[..] else {
        return Err("this is run by scripts/compare".into());
    };
    let mut store =
        Store::with_options(device.parse()?, StoreOptions::new().threads(threads.parse()?))?;
    if task == "gemm" {
        return gemm(&mut store, name.parse()?);
    }
    let folder = Path::new(folder);
    let workload = Workload::with_batch(name, &mut store, read_batch(folder)?)?;
    store.load_weights(folder.join("weights.safetensors"), WeightOptions::new())?;
    let profile = env::var_os("PERGRAD_PLAN").map(|_| Profile::start());

    let (mut program, mut latest) = (workload.program(task), Vec::new());
    let mut timed = || -> Result<f64> {
        latest.clear();
        let start = Instant::now();
        latest = program.run(&mut store, &workload.batch)?;
        Ok(start.elapsed().as_secs_f64())
    };
    let (first, warm) = (timed()?, timed()?.min(timed()?));
    let steps = steps.parse::<usize>()?.max(200.min((0.5 / warm) as usize));
    let mut times = (0..steps).map(|_| timed()).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    let resident = peak_resident_bytes()?;

    let plan = program.plan(&store, &workload.batch)?;
    let weights = usize::try_from(fs::metadata(folder.join("weights.safetensors"))?.len())?;
    let peak = if device == "cpu" { resident } else { weights + plan.peak_bytes() };
    if let Some(profile) = profile {
        eprintln!("{}", profile.annotate(&plan.to_string()));
    }
    let record = json!({
        "status": "ok",
        "version": env!("CARGO_PKG_VERSION"),
        "hardware": store.device().description()?,
        "median_ms": 500.0 * (times[(steps - 1) / 2] + times[steps / 2]),
        "min_ms": 1e3 * times[0],
        "steps": steps,
        "first_s": first,
        "peak_mib": peak >> 20,
        "summary": summarise(task, &latest)?,
    });
    println!("{record}");
    Ok(())
}

/// Times a product of two square matrices.
fn gemm(store: &mut Store, side: usize) -> Result<()> {
    let mut square = |name| store.parameter(name, &[side, side], pergrad::Init::Uniform(1.0));
    let (a, b) = (square("a")?, square("b")?);
    let mut program = Program::new(|g, []| [g.read(a).matmul(g.read(b)).max()]);
    let mut least = f64::INFINITY;
    for _ in 0..15 {
        let start = Instant::now();
        program.run(store, ())?;
        least = least.min(start.elapsed().as_secs_f64());
    }
    println!("{}", json!({ "status": "ok", "min_ms": 1e3 * least }));
    Ok(())
}

fn read_batch(folder: &Path) -> Result<[Array; 2]> {
    let bytes = fs::read(folder.join("batch.safetensors"))?;
    let file = SafeTensors::deserialize(&bytes)?;
    let read = |name| -> Result<Array> {
        let tensor = file.tensor(name)?;
        let (shape, data) = (tensor.shape(), tensor.data());
        Ok(match tensor.dtype() {
            Dtype::I64 => Array::new::<i64>(shape, &bytemuck::pod_collect_to_vec(data))?,
            _ => Array::new::<f32>(shape, &bytemuck::pod_collect_to_vec(data))?,
        })
    };
    Ok([read("x")?, read("y")?])
}

/// Per-example norms, or the norm of each parameter's gradient for the summing tasks.
fn summarise(task: &str, outputs: &[Array]) -> Result<Vec<f64>> {
    let squares = |values: &[f32]| values.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>();
    let values = outputs.iter().map(Array::as_slice).collect::<pergrad::Result<Vec<&[f32]>>>()?;
    let squares: Vec<f64> = match task {
        "norms" | "grads" => {
            let batch = outputs[0].shape()[0];
            let example = |index| {
                let rows = values.iter().filter_map(|all| all.chunks(all.len() / batch).nth(index));
                rows.map(squares).sum()
            };
            (0..batch).map(example).collect()
        }
        _ => values.into_iter().map(squares).collect(),
    };
    Ok(squares.into_iter().map(f64::sqrt).collect())
}

fn peak_resident_bytes() -> Result<usize> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kib = line.and_then(|line| line.split_whitespace().next()).ok_or("no peak is reported")?;
    Ok(kib.parse::<usize>()? << 10)
}
