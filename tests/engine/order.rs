//! The order check on random graphs, against reachability worked out the slow way.

use pergrad::{Device, Effect, ErrorKind, Program, Result, Store};

/// One access, and the earlier ones that it waits for.
struct Access {
    variable: usize,
    is_write: bool,
    after: Vec<usize>,
}

/// Mostly in order, so that a conflict, if there is one, hangs on a single edge.
fn accesses(seed: u64, count: usize, variables: usize) -> Vec<Access> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let access = |i: usize| {
        let previous = i.checked_sub(1).filter(|_| rng.usize(..count) > 1);
        let after = previous.into_iter().chain(rng.choice(i.saturating_sub(9)..i)).collect();
        Access { variable: rng.usize(..variables), is_write: rng.bool(), after }
    };
    (0..count).map(access).collect()
}

fn has_conflict(accesses: &[Access]) -> bool {
    let mut waits_for: Vec<Vec<bool>> = Vec::new();
    for access in accesses {
        let mut own = vec![false; accesses.len()];
        for &earlier in &access.after {
            own[earlier] = true;
            own.iter_mut().zip(&waits_for[earlier]).for_each(|(own, more)| *own |= more);
        }
        waits_for.push(own);
    }
    accesses.iter().enumerate().any(|(i, a)| {
        let clashes = |b: &Access| a.variable == b.variable && (a.is_write || b.is_write);
        (0..i).any(|j| clashes(&accesses[j]) && !waits_for[i][j])
    })
}

#[test]
fn exactly_the_unordered_graphs_are_refused() -> Result<()> {
    let mut verdicts = [0, 0];
    // The large graphs have more writes and groups than one sweep follows.
    let sizes = [(12, 3); 150].into_iter().chain([(1_500, 20); 12]);
    for (seed, (count, variables)) in sizes.enumerate() {
        let accesses = accesses(seed as u64, count, variables);
        let mut store = Store::new(Device::Cpu)?;
        let variables = (0..variables).map(|i| store.state(&i.to_string(), 0f32));
        let variables = variables.collect::<Result<Vec<_>>>()?;
        let mut program = Program::new(|g, [x]| {
            let mut built: Vec<Effect<'_>> = Vec::new();
            for Access { variable, is_write, after } in &accesses {
                let variable = variables[*variable];
                let build = || if *is_write { variable.assign(x) } else { g.read(variable).into() };
                built.push(g.after(after.iter().map(|&earlier| built[earlier]), build));
            }
            [g.group(built).done()]
        });
        let expected = has_conflict(&accesses).then_some(ErrorKind::Conflict);
        assert_eq!(
            program.plan(&store, 0f32).err().map(|error| error.kind()),
            expected,
            "seed {seed}"
        );
        verdicts[usize::from(expected.is_some())] += 1;
    }
    assert!(verdicts.iter().all(|&count| count > 30), "{verdicts:?}");
    Ok(())
}
