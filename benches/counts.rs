//! Prints the simulator's counts for a warm run: `scripts/simulate cargo bench --bench counts`.
//!
//! Arguments such as `bf16:1500x333` or `gpt` replace the usual shapes and workloads.
//! These are counts of launches and memory traffic. They are not timings.

#[path = "common/traffic.rs"]
mod traffic;
#[path = "common/workload.rs"]
mod workload;

use pergrad::DType;
use pergrad_sim_counters::Counters;
use traffic::{Counts, Moved};
use workload::{TASKS, WORKLOADS, Workload};

const MATRICES: [([usize; 2], DType); 7] = [
    ([65_536, 10], DType::F32),
    ([8_192, 100], DType::F32),
    ([4_096, 768], DType::F32),
    ([4_096, 768], DType::BF16),
    ([1_001, 1_001], DType::F32),
    ([512, 8_192], DType::F32),
    ([64, 50_257], DType::F32),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = std::env::args().skip(1).filter(|argument| !argument.starts_with('-'));
    let (mut workloads, matrices): (Vec<_>, Vec<_>) =
        arguments.partition(|text| WORKLOADS.contains(&text.as_str()));
    let mut matrices = matrices
        .iter()
        .map(|text| {
            parse(text)
                .ok_or(format!("`{text}` is not a workload, or a matrix such as bf16:1500x333"))
        })
        .collect::<Result<Vec<_>, _>>()?;
    if workloads.is_empty() && matrices.is_empty() {
        (workloads, matrices) = (WORKLOADS.map(String::from).into(), MATRICES.into());
    }
    let counters = Counters::open()?;

    let heading = format!("{:>13}{:>9}{:>9}", "bytes", "/ least", "sectors");
    println!("{:57}{:>31}{:>31}", "", "small tensors read once", "every load counted");
    println!("{:48}{:>9}{heading}{heading}{:>11}", "", "launches", "conflicts");
    for (shape, dtype) in matrices {
        for traffic in traffic::measure(&counters, shape, dtype)? {
            print(&traffic.name, &traffic.counts, Some(traffic.least_bytes));
        }
    }
    for name in &workloads {
        let counts = traffic::adam_step(&counters, name)?;
        print(&format!("{name}, training step with Adam"), &counts, None);
        let mut store = traffic::store()?;
        let workload = Workload::new(name, &mut store, 1)?;
        for task in TASKS.into_iter().filter(|&task| task != "grads") {
            let mut program = workload.program(task);
            let (counts, _) = Counts::of(&counters, || program.run(&mut store, &workload.batch))?;
            print(&format!("{name}, {task}"), &counts, None);
        }
    }
    Ok(())
}

fn parse(text: &str) -> Option<([usize; 2], DType)> {
    let (name, shape) = text.split_once(':')?;
    let (rows, columns) = shape.split_once('x')?;
    let floats = [DType::F32, DType::F64, DType::BF16, DType::F16];
    let dtype = floats.into_iter().find(|dtype| dtype.to_string() == name)?;
    Some(([rows.parse().ok()?, columns.parse().ok()?], dtype))
}

fn print(name: &str, counts: &Counts, least_bytes: Option<usize>) {
    let Counts { launches, cached, raw, bank_conflicts } = counts;
    let [cached, raw] = [cached, raw].map(|&Moved { bytes, sector_use }| {
        let excess = least_bytes.map(|least| format!("{:.3}", bytes as f64 / least as f64));
        format!("{bytes:>13}{:>9}{:>8.1}%", excess.unwrap_or_default(), 100.0 * sector_use)
    });
    println!("{name:<48}{launches:>9}{cached}{raw}{bank_conflicts:>11}");
}
