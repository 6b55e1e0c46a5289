//! Order comes from edges alone: a read and a write of one variable need a path between them.
//!
//!     cargo run --example order_and_assigns

use pergrad::{Device, ErrorKind, Program, Result, Store};

fn main() -> Result<()> {
    run(Store::new(Device::auto())?)
}

pub(crate) fn run(mut store: Store) -> Result<()> {
    let (a, b) = (store.variable("a", 1.0f32)?, store.variable("b", 2.0f32)?);

    // Nothing says whether this read comes before the write or after it, so it does not compile.
    let mut racy = Program::new(|g, [x]| [a.assign(x).done(), g.read(a)]);
    let error = racy.run(&mut store, 5.0f32).unwrap_err();
    println!("{error}\n");
    assert_eq!(error.kind(), ErrorKind::Conflict);

    // Control edges settle it. A read is a snapshot, which the later write does not change.
    let mut ordered = Program::new(|g, [x]| {
        let before = g.read(a);
        let write = g.after([before], || a.assign(x));
        [before, g.after([write], || g.read(a))]
    });
    let [before, after] = ordered.run(&mut store, 5.0f32)?;
    println!("a was {before}, and is {after}");
    assert_eq!([before.item::<f32>()?, after.item()?], [1.0, 5.0]);

    // So a swap needs no third variable: both reads, then both writes.
    let mut swap = Program::new(|g, []| {
        let (old_a, old_b) = (g.read(a), g.read(b));
        [g.after([old_a, old_b], || g.group([a.assign(old_b), b.assign(old_a)])).done()]
    });
    swap.run(&mut store, ())?;
    let swapped = [store.get(a)?.item::<f32>()?, store.get(b)?.item()?];
    println!("after a swap, a and b are {swapped:?}");
    assert_eq!(swapped, [2.0, 5.0]);
    Ok(())
}
