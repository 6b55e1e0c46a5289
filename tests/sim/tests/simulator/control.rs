//! Legal programs give the right values and raise no alarm.

use std::sync::LazyLock;

use crate::harness::{Gpu, Module, compile, isolate};

/// Runs a test on optimised code and on debug code, which is full of generic addresses and calls.
fn each_build(test: impl Fn(&Gpu, &Module)) {
    static BUILDS: LazyLock<[String; 2]> = LazyLock::new(|| {
        ["-lineinfo", "-G"].map(|option| compile(include_str!("kernels/control.cu"), &[option]))
    });
    let gpu = Gpu::new();
    BUILDS.iter().for_each(|ptx| test(&gpu, &gpu.load(ptx).unwrap()));
}

#[test]
#[ignore = "needs scripts/simulate"]
fn loops_diverge_and_threads_exit_early() {
    let steps = |start: u64| {
        let next = |&value: &u64| {
            (value != 1).then(|| if value % 2 == 1 { 3 * value + 1 } else { value / 2 })
        };
        std::iter::successors(Some(start), next).skip(1).take(100).count() as u32
    };
    each_build(|gpu, module| {
        let out = gpu.allocate::<u32>(301);
        module.run("collatz", 5, 70, &[&out, &301]).unwrap();
        assert_eq!(gpu.download(&out), Vec::from_iter((1..=301).map(steps)));
    });
}

#[test]
#[ignore = "needs scripts/simulate"]
fn grids_and_blocks_have_three_dimensions() {
    each_build(|gpu, module| {
        let out = gpu.allocate::<u32>(24 * 105);
        module.enqueue("coordinates", [2, 3, 4], [3, 5, 7], 0, &[&out]).unwrap();
        assert_eq!(
            gpu.download(&out),
            Vec::from_iter((0..24 * 105).map(|i| i / 105 * 100 + i % 105 % 32))
        );
    });
}

#[test]
#[ignore = "needs scripts/simulate"]
fn warp_primitives_exchange_values() {
    each_build(|gpu, module| {
        let out = gpu.allocate::<[u32; 13]>(32);
        module.run("warp_primitives", 1, 32, &[&out]).unwrap();
        for (lane, actual) in (0..).zip(gpu.download(&out)) {
            let expected = [
                (lane / 8 * 8 + 5) * 3,
                if lane % 16 >= 3 { lane - 3 } else { lane } * 3,
                if lane % 16 < 13 { lane + 3 } else { lane } * 3,
                (lane ^ 9) * 3,
                0x1111_1111,
                6,
                0xff << (lane / 8 * 8),
                if lane < 16 { 120 } else { 376 },
                -24i32 as u32,
                11,
                1,
                u32::MAX - 1,
                if lane % 2 == 1 { lane - 1 } else { (lane + 1) * 3 },
            ];
            assert_eq!(actual, expected, "lane {lane}");
        }
    });
}

#[test]
#[ignore = "needs scripts/simulate"]
fn barriers_and_fences_order_accesses() {
    each_build(|gpu, module| {
        let (x, sums) = (gpu.upload(&Vec::from_iter(0..5000)), gpu.allocate::<i32>(7));
        for _ in 0..2 {
            module.enqueue("grid_sum", [7, 1, 1], [128, 1, 1], 512, &[&x, &5000, &sums]).unwrap();
            assert_eq!(gpu.download(&sums)[0], (0..5000).sum());
        }
        let out = gpu.allocate::<u8>(64);
        module.run("half_warps", 4, 32, &[&out]).unwrap();
        assert_eq!(gpu.download(&out), Vec::from_iter((0..64).map(|i| (31 - i / 2) ^ 1)));
    });
}

#[test]
#[ignore = "needs scripts/simulate"]
fn atomics_combine_all_blocks() {
    each_build(|gpu, module| {
        let (words, wide) = (gpu.upload(&[0; 7]), gpu.upload(&[0u64]));
        let (single, twice) = (gpu.upload(&[0f32]), gpu.upload(&[0f64]));
        module.run("atomics", 5, 40, &[&words, &wide, &single, &twice]).unwrap();
        assert_eq!(gpu.download(&words), [200, -199, 199, 0xfffff, 200, 400, -200]);
        assert_eq!(gpu.download(&wide), [200 << 33]);
        assert_eq!((gpu.download(&single)[0], gpu.download(&twice)[0]), (100.0, 50.0));
    });
}

#[test]
#[ignore = "needs scripts/simulate"]
fn spinning_threads_let_others_run() {
    each_build(|gpu, module| {
        let (lock, total, out) = (gpu.upload(&[0]), gpu.upload(&[0]), gpu.allocate::<i32>(64));
        module.run("spin_lock", 2, 40, &[&lock, &total]).unwrap();
        assert_eq!(gpu.download(&total), [80]);
        module.run("wait_for_later_warp", 1, 64, &[&lock, &out]).unwrap();
        assert_eq!(gpu.download(&out), [7; 64]);
    });
}

#[test]
#[ignore = "needs scripts/simulate"]
fn calls_pass_structs_and_reach_every_kind_of_memory() {
    #[repr(C)]
    struct Recipe([i8; 3], f64, i16, u64);
    const FIBONACCI: [i32; 11] = [0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55];
    const PRIMES: [i32; 4] = [2, 3, 5, 7];
    each_build(|gpu, module| {
        let out = gpu.allocate::<[i32; 5]>(32);
        module.run("calls", 1, 32, &[&Recipe([-1, 2, -3], 2.0, -300, out.address)]).unwrap();
        for (index, actual) in gpu.download(&out).into_iter().enumerate() {
            let lane = index as i32;
            let square = |i: i32| i * i + lane;
            let expected = [
                [FIBONACCI[index / 3], -(lane / 3)][index % 2],
                [-602, -596, -606][index % 3],
                [-6, -10][index % 2],
                [square(lane), 31 - lane, PRIMES[index % 4], PRIMES[index % 4]][index / 10],
                [-5, 8, lane * lane, PRIMES[index / 8], 99, square(lane / 2), 99, 99][index % 8],
            ];
            assert_eq!(actual, expected, "lane {lane}");
        }
    });
}

#[test]
#[ignore = "needs scripts/simulate"]
fn vectors_are_loaded_and_stored() {
    each_build(|gpu, module| {
        let x = Vec::from_iter((0..50u8).map(|i| [i.into(), 2.0, f32::from(i) / 2.0, 1f32]));
        let small = Vec::from_iter((0..50i8).map(|i| [-i, -128, 3, 2 * i]));
        let (y, sums) = (gpu.allocate::<[f64; 2]>(50), gpu.allocate::<i64>(50));
        module
            .run("vectors", 1, 64, &[&gpu.upload(&x), &gpu.upload(&small), &y, &sums, &50])
            .unwrap();
        assert_eq!(
            gpu.download(&y),
            Vec::from_iter((0..50).map(|i| [f64::from(i + 1), f64::from(i)]))
        );
        assert_eq!(gpu.download(&sums), Vec::from_iter((0..50).rev().map(|i| i - 125)));
    });
}

#[test]
#[ignore = "needs scripts/simulate"]
fn offsets_beyond_32_bits_are_cheap_and_right() {
    each_build(|gpu, module| {
        let stride = (1usize << 31) + 1;
        let (bytes, out) = (gpu.allocate::<u8>(2 * stride + 1), gpu.allocate::<u8>(3));
        module.run("far_apart", 1, 3, &[&bytes, &stride, &out]).unwrap();
        assert_eq!(gpu.download(&out), [3, 2, 1]);
    });
}

#[test]
#[ignore = "needs scripts/simulate"]
fn kernels_print() {
    if let Some(output) = isolate(&[]) {
        return assert!(output.contains("1:  2.50 -7 text 100%"), "{output}");
    }
    let gpu = Gpu::new();
    let module = gpu.build(
        r#"KERNEL say() { printf("%d: %5.2f %lld %s 100%%\n", threadIdx.x, 2.5f, -7ll, "text"); }"#,
    );
    module.run("say", 1, 2, &[]).unwrap();
}
