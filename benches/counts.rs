//! Prints the simulator's counts for a warm run: `scripts/simulate cargo bench --bench counts`.
//!
//! These are counts of launches and memory traffic. They are not timings.

#[path = "common/traffic.rs"]
mod traffic;
#[path = "common/workload.rs"]
mod workload;

use pergrad::{DType, Device, Store};
use pergrad_sim_counters::Counters;
use traffic::Counts;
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
    let counters = Counters::open()?;
    println!(
        "{:<48}{:>9}{:>13}{:>9}{:>9}{:>11}",
        "", "launches", "bytes", "/ least", "sectors", "conflicts"
    );
    for (shape, dtype) in MATRICES {
        for traffic in traffic::measure(&counters, shape, dtype)? {
            print(&traffic.name, &traffic.counts, &format!("{:.3}", traffic.excess()));
        }
    }
    for name in WORKLOADS {
        print(
            &format!("{name}, training step with Adam"),
            &traffic::adam_step(&counters, name)?,
            "",
        );
        let mut store = Store::new(Device::Cuda(0))?;
        let workload = Workload::new(name, &mut store, 1)?;
        for task in TASKS.into_iter().filter(|&task| task != "grads") {
            let mut program = workload.program(task);
            let (counts, _) = Counts::of(&counters, || program.run(&mut store, &workload.batch))?;
            print(&format!("{name}, {task}"), &counts, "");
        }
    }
    Ok(())
}

fn print(name: &str, counts: &Counts, excess: &str) {
    let Counts { launches, bytes, sector_use, bank_conflicts } = counts;
    let percent = 100.0 * sector_use;
    println!("{name:<48}{launches:>9}{bytes:>13}{excess:>9}{percent:>8.1}%{bank_conflicts:>11}");
}
