//! A long run holds no more memory than a short one.

use pergrad::nn::Linear;
use pergrad::optim::{Adam, Optimizer};
use pergrad::{Program, Result};

use crate::common::{Target, in_own_process, on_every_device, random};

fn resident_kib() -> i64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

/// How many KiB the process grows by from the end of `warm_up` steps to the end of `steps` more.
fn growth(on: Target, warm_up: usize, steps: usize, batch: fn(usize) -> usize) -> Result<i64> {
    let printed = in_own_process(|| {
        let mut store = on.store()?;
        let (layer, parameters) = (Linear::new(&mut store, "layer", 4, 2)?, store.parameters());
        let optimizer = Optimizer::with(Adam::new(), 1e-3).build(&mut store, parameters)?;
        let mut program = Program::new(|_, [x]| {
            let loss = layer.forward(x).square().mean();
            [loss.after([optimizer.minimize(loss)])]
        });
        let mut train = |mut range: std::ops::Range<usize>| {
            range.try_for_each(|step| {
                program.run(&mut store, random(&[batch(step), 4], 0)).map(drop)
            })?;
            Ok::<_, pergrad::Error>(resident_kib())
        };
        let before = train(0..warm_up)?;
        println!("{}", train(warm_up..warm_up + steps)? - before);
        Ok(())
    })?;
    Ok(printed.lines().last().unwrap().parse().unwrap())
}

fn memory_is_flat_over_10_000_steps(on: Target) -> Result<()> {
    // The simulator keeps a record of its latest 4,096 launches, which the warm-up fills.
    let kib = growth(on, 1_000, 10_000, |_| 2)?;
    assert!(kib < 300, "grew by {kib} KiB");
    Ok(())
}

/// 48 shapes in turn are more than a program keeps plans for, so each step compiles a new one.
fn memory_is_flat_over_many_shapes(on: Target) -> Result<()> {
    let kib = growth(on, 480, 480, |step| 4 * (9 + step % 48))?;
    assert!(kib < 1000, "grew by {kib} KiB");
    Ok(())
}

on_every_device!(memory_is_flat_over_10_000_steps, memory_is_flat_over_many_shapes);
