//! A hypernetwork that carries state in a variable, through a host function.
//!
//! Examples arrive one at a time from the line `y = context * x`. The context is hidden: a signal
//! only says when it flips. Ordinary Rust code keeps track of it, and from that state one network
//! makes the weight of another.
//!
//!     cargo run --example hypernetwork

use pergrad::nn::Linear;
use pergrad::optim::{Optimizer, Sgd};
use pergrad::{DType, Device, Program, Result, Store};

fn main() -> Result<()> {
    run(Store::new(Device::auto())?)
}

pub(crate) fn run(mut store: Store) -> Result<()> {
    let state = store.state("state", [1.0f32, 0.0])?;
    let hypernetwork = Linear::new(&mut store, "hypernetwork", 2, 1)?;
    let parameters = store.parameters();
    let optimizer = Optimizer::with(Sgd::new(), 0.1).build(&mut store, parameters)?;

    let mut step = Program::new(|g, [x, y, flip]| {
        // The write depends on the read by way of the host function, so the two are in order.
        let outputs = [(DType::F32, vec![2])];
        let [next] = g.host("track", [g.read(state), flip], outputs, |[state, flip]| {
            let mut next = state.to_vec::<f32>();
            next.rotate_left(flip.item::<bool>()?.into());
            Ok([next.into()])
        });
        let carry = state.assign(next);

        // The edge makes this read see the state of this run, and not that of the last one.
        let weight = hypernetwork.forward(g.after([carry], || g.read(state)));
        let loss = (weight.squeeze(0) * x).squared_error(y);
        [loss.after([optimizer.minimize(loss)])]
    });

    let (mut context, mut losses) = (2.0f32, Vec::new());
    for time in 1..=60u8 {
        let (x, flip) = (1.0 + 0.5 * f32::from(time).sin(), time % 3 == 0);
        context *= if flip { -1.0 } else { 1.0 };
        let [loss] = step.run(&mut store, (x, context * x, flip))?;
        losses.push(loss.item::<f32>()?);
    }
    let [first, last] = [&losses[..6], &losses[54..]].map(|some| some.iter().sum::<f32>() / 6.0);
    println!("the loss fell from {first:.2} to {last:.1e}; the state is {}", store.get(state)?);
    assert!(first > 1.0 && last < 1e-3);
    Ok(())
}
