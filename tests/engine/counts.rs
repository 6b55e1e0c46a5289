//! Launches and memory traffic on CUDA, as the simulator counts them.

use pergrad::{DType, Device, Result, Store};
use pergrad_sim_counters::Counters;

use crate::traffic::{self, Counts, Moved, Traffic};
use crate::workload::{TASKS, WORKLOADS, Workload};

/// The cases that miss a target: the most bytes, and the least use of sectors, that each may have.
const EXCEPTIONS: &[(&str, f64, f64)] = &[
    ("transpose, f32[9000, 12]", 1.1, 0.8),
    ("transpose, f32[1500, 333]", 1.1, 0.8),
    ("softmax, f32[1500, 333]", 1.1, 0.89),
    ("layer norm backward, f32[1500, 333]", 1.1, 0.8),
    ("cross-entropy, f32[1500, 333]", 1.1, 0.89),
    ("cross-entropy and gradient, f32[1500, 333]", 1.1, 0.89),
    ("transpose, f32[24, 32003]", 1.1, 0.8),
    ("softmax backward, f32[24, 32003]", 1.21, 0.9),
    ("layer norm backward, f32[24, 32003]", 1.38, 0.9),
];

#[test]
#[ignore = "needs the simulator: run scripts/test"]
fn memory_bound_programs_move_little_more_than_they_must() -> Result<()> {
    let (counters, mut misses) = (Counters::open().unwrap(), Vec::new());
    let matrices = [
        ([9_000, 12], DType::F32),
        ([1_500, 333], DType::F32),
        ([1_024, 1_024], DType::BF16),
        ([256, 8_192], DType::F32),
        ([24, 32_003], DType::F32),
    ];
    for (shape, dtype) in matrices {
        for traffic in traffic::measure(&counters, shape, dtype)? {
            let Traffic { name, least_bytes, counts } = traffic;
            let Counts { cached: Moved { bytes, sector_use }, raw, bank_conflicts, .. } = counts;
            let excess = bytes as f64 / least_bytes as f64;
            let exception = EXCEPTIONS.iter().find(|(case, ..)| *case == name);
            let &(_, most, least_use) = exception.unwrap_or(&("", 1.1, 0.9));
            if excess > most || sector_use < least_use {
                misses.push(format!(
                    "{name}: {excess:.3} times the least bytes, {sector_use:.3} of sectors \
                     ({} bytes and {:.3} with no cache), {bank_conflicts} conflicts",
                    raw.bytes, raw.sector_use
                ));
            }
        }
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
    Ok(())
}

#[test]
#[ignore = "needs the simulator: run scripts/test"]
fn a_warm_adam_step_is_one_graph_of_at_most_25_launches() -> Result<()> {
    let counters = Counters::open().unwrap();
    let launches = traffic::adam_step(&counters, "mlp")?.launches;
    assert!(launches <= 25, "{launches} launches");
    let names =
        ["graph_launches", "synchronizations", "allocations", "host_allocations", "module_loads"];
    assert_eq!(names.map(|name| counters.get(name)), [1, 1, 0, 0, 0], "{names:?}");
    Ok(())
}

#[test]
fn only_full_gradients_of_the_workloads_need_much_more_memory_than_a_step() -> Result<()> {
    for name in WORKLOADS {
        let mut store = Store::new(Device::Cpu)?;
        let workload = Workload::new(name, &mut store, 1)?;
        let peaks = TASKS
            .map(|task| workload.program(task).plan(&store, &workload.batch).unwrap().peak_bytes());
        let [step, norms, clipped, _full] = peaks;
        assert!(norms.max(clipped) < 2 * step, "{name}: {peaks:?}");
    }
    Ok(())
}
