//! Times the workloads of `peers.py`: `cargo bench --bench workloads -- mlp/norms`.
//!
//! `PERGRAD_DEVICE` chooses the device, `PERGRAD_SCALE` multiplies the batch, and `PERGRAD_PLAN`, if set,
//! prints each plan.

mod common;

use std::env;
use std::time::Duration;

use common::{TASKS, WORKLOADS, Workload};
use criterion::{Criterion, SamplingMode};
use pergrad::{Device, Store};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device: Device = env::var("PERGRAD_DEVICE").unwrap_or("auto".into()).parse()?;
    let scale = env::var("PERGRAD_SCALE").map_or(Ok(1), |scale| scale.parse())?;
    eprintln!("using {device} ({})", device.description()?);

    let mut criterion = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_secs(1))
        .measurement_time(Duration::from_secs(3))
        .configure_from_args();
    for name in WORKLOADS {
        let mut store = Store::new(device)?;
        let workload = Workload::new(name, &mut store, scale)?;
        let mut group = criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat);
        for task in TASKS {
            let mut program = workload.program(task);
            if env::var_os("PERGRAD_PLAN").is_some() {
                eprintln!("{name}/{task}\n{}\n", program.plan(&store, &workload.batch)?);
            }
            group.bench_function(task, |bencher| {
                bencher
                    .iter(|| program.run(&mut store, &workload.batch).expect("the workload runs"));
            });
        }
    }
    criterion.final_summary();
    Ok(())
}
