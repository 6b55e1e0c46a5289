//! The counts of traffic, and the interpreter's speed.

use std::time::Instant;

use crate::harness::{Gpu, counter, report, reset_counters};

const SOURCE: &str = include_str!("kernels/traffic.cu");

#[test]
#[ignore = "needs scripts/simulate"]
fn sectors_show_how_well_accesses_coalesce() {
    let gpu = Gpu::new();
    let (module, x, y) = (gpu.build(SOURCE), gpu.upload(&[0f32; 1024]), gpu.allocate::<f32>(64));
    let names = [
        c"bytes_read",
        c"distinct_bytes_read",
        c"sectors_read",
        c"bytes_written",
        c"sectors_written",
    ];
    for (offset, stride, expected) in [
        (0, 1, [256, 256, 8, 256, 8]),
        (4, 1, [256, 256, 10, 256, 8]),
        (0, 2, [256, 256, 16, 256, 8]),
        (0, 16, [256, 256, 64, 256, 8]),
        (252, -1, [256, 256, 8, 256, 8]),
        (0, 0, [8, 4, 2, 256, 8]),
    ] {
        reset_counters();
        module.run("gather", 2, 32, &[&(x.address + offset), &y, &stride]).unwrap();
        assert_eq!(names.map(counter), expected, "offset {offset}, stride {stride}");
    }
    let report = report();
    assert!(report.starts_with(r#"{"kernel_launches": 1, "#), "{report}");
    assert!(
        report.contains(r#""launches": [{"kernel": "gather", "grid": [2, 1, 1], "#),
        "{report}"
    );
    assert_eq!(counter(c"nonsense"), u64::MAX);
}

#[test]
#[ignore = "needs scripts/simulate"]
fn only_an_allocation_that_fits_the_cache_is_fetched_once() {
    let gpu = Gpu::new();
    let (module, y) = (gpu.build(SOURCE), gpu.allocate::<f32>(64));
    for (len, offset, stride, expected) in [
        (65_536, 0, 0, [4, 1]),
        (65_537, 0, 0, [8, 2]),
        (65_536, 4, 1, [256, 9]),
        (65_537, 4, 1, [256, 10]),
        (65_536, 0, 16, [256, 64]),
    ] {
        let x = gpu.upload(&vec![0f32; len]);
        // Nothing stays in the cache from one launch to the next.
        for _ in 0..2 {
            reset_counters();
            module.run("gather", 2, 32, &[&(x.address + offset), &y, &stride]).unwrap();
            assert_eq!([c"bytes_fetched", c"sectors_fetched"].map(counter), expected, "{len}");
        }
    }
}

#[test]
#[ignore = "needs scripts/simulate"]
fn padding_removes_bank_conflicts() {
    let gpu = Gpu::new();
    let x = gpu.upload(&Vec::from_iter((0..4096u16).map(f32::from)));
    let (module, y) = (gpu.build(SOURCE), gpu.allocate::<f32>(4096));
    for (name, conflicts) in [("transpose_plain", 4 * 32 * 31), ("transpose_padded", 0)] {
        reset_counters();
        module.enqueue(name, [2, 2, 1], [32, 8, 1], 0, &[&x, &y, &64]).unwrap();
        assert_eq!(
            gpu.download(&y),
            Vec::from_iter((0..4096u16).map(|i| f32::from(i % 64 * 64 + i / 64)))
        );
        assert_eq!(counter(c"bank_conflicts"), conflicts);
    }
}

/// Prints the speed, with `--nocapture`. Machines vary too much to assert it.
#[test]
#[ignore = "needs scripts/simulate"]
fn speed() {
    const SIZE: u32 = 1024;
    let gpu = Gpu::new();
    let x = gpu.upload(&Vec::from_iter((0..SIZE * SIZE).map(|i| (i % 17) as f32)));
    let (module, y) = (gpu.build(SOURCE), gpu.allocate::<f32>((SIZE * SIZE) as usize));
    for (name, grid, block) in [
        ("elementwise", [SIZE * SIZE / 1024, 1, 1], [256, 1, 1]),
        ("softmax", [SIZE / 8, 1, 1], [256, 1, 1]),
        ("transpose_padded", [SIZE / 32, SIZE / 32, 1], [32, 8, 1]),
    ] {
        let time = |_| {
            reset_counters();
            let start = Instant::now();
            module.enqueue(name, grid, block, 0, &[&x, &y, &SIZE]).unwrap();
            gpu.synchronize().unwrap();
            start.elapsed()
        };
        let seconds = (0..30).map(time).min().unwrap().as_secs_f64();
        let rate = counter(c"warp_instructions") as f64 / seconds / 1e6;
        println!("{name}: {:.1} ms, {rate:.0} million warp instructions a second", seconds * 1e3);
        assert_eq!(counter(c"bytes_written"), u64::from(SIZE * SIZE * 4));
    }
}
