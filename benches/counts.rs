//! Prints the simulator's counts for a warm run: `scripts/simulate cargo bench --bench counts`.
//!
//! Arguments such as `bf16:1500x333` or `gpt` replace the usual shapes and workloads, and `--each`
//! lists the kernels of each workload.
//! These are counts of launches and memory traffic. They are not timings.

#[path = "common/traffic.rs"]
mod traffic;
#[expect(dead_code, reason = "not every task is counted")]
#[path = "common/workload.rs"]
mod workload;

use pergrad::DType;
use pergrad_sim_counters::Counters;
use traffic::{COUNTED_TASKS, Counts, Moved};
use workload::{WORKLOADS, Workload};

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
        let mut store = traffic::store()?;
        let workload = Workload::new(name, &mut store, 1)?;
        for task in COUNTED_TASKS {
            let counts = traffic::task(&counters, &mut store, &workload, task)?;
            print(&format!("{name}, {task}"), &counts, None);
            if std::env::args().any(|argument| argument == "--each") {
                print_kernels(&serde_json::from_str(&counters.report())?);
            }
        }
    }
    Ok(())
}

/// Bytes that are fetched but not distinct are those that a kernel leaves to the card's caches.
fn print_kernels(report: &serde_json::Value) {
    let names = ["bytes_written", "bytes_fetched", "distinct_bytes_read", "sectors_fetched"];
    println!("    {:22}{:>8}{}", "", "blocks", names.map(|name| format!("{name:>21}")).concat());
    for launch in report["launches"].as_array().into_iter().flatten() {
        let counts = names.map(|name| format!("{:>21}", launch[name].to_string())).concat();
        let (kernel, blocks) = (launch["kernel"].as_str(), launch["grid"][0].to_string());
        println!("    {:22}{blocks:>8}{counts}", kernel.unwrap_or_default());
    }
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
