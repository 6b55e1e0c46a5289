//! Epsilon, against published values, other accountants and closed forms.

use pergrad::privacy::Accountant::{Pld, Rdp};
use pergrad::privacy::Phase;
use pergrad::{ErrorKind, Result};

use crate::common::assert_fails;

/// From the test suites of Opacus and of TensorFlow Privacy.
#[test]
fn published_values() -> Result<()> {
    for (noise, rate, steps, delta, expected) in [
        (1.5, 0.04, 2250, 1e-5, 7.3291),
        (1.3, 0.0025, 6000, 1e-5, 0.7242),
        (1.0, 0.001, 30_000, 1e-7, 1.4155),
    ] {
        let epsilon = Rdp.epsilon(&[Phase::new(noise, rate, steps)?], delta)?;
        assert!((epsilon - expected).abs() < 5e-5, "{epsilon}, not {expected}");
    }
    // Opacus gives 6.777 as an upper bound, at most 0.02 above the truth.
    let epsilon = Pld.epsilon(&[Phase::new(1.5, 0.04, 2249)?], 1e-5)?;
    assert!((6.757..6.777).contains(&epsilon), "{epsilon}");
    Ok(())
}

/// `tests/fixtures/privacy.py` made the table.
#[test]
fn other_accountants_agree() -> Result<()> {
    let table = std::fs::read_to_string(crate::fixture("privacy.tsv")).unwrap();
    assert!(table.lines().count() > 1, "the table has no rows");
    for line in table.lines().skip(1) {
        let row: Vec<f64> = line.split('\t').map(|cell| cell.parse().unwrap()).collect();
        let (&[rdp, opacus_rdp, pld, delta], phases) = row.split_first_chunk().unwrap();
        let phases =
            phases.chunks(3).map(|phase| Phase::new(phase[0], phase[1], phase[2] as usize));
        let phases: Vec<_> = phases.collect::<Result<_>>()?;

        // At fractional orders `dp-accounting` only bounds the divergence, which Opacus computes.
        let ours = Rdp.epsilon(&phases, delta)?;
        assert!((ours / opacus_rdp - 1.0).abs() < 1e-5 && ours < 1.000_01 * rdp, "{ours}: {line}");
        assert!(rdp > 15.0 || ours > 0.99 * rdp, "{ours}: {line}");
        let ours = Pld.epsilon(&phases, delta)?;
        assert!((ours - pld).abs() <= 0.003 * pld, "{ours}: {line}");
    }
    Ok(())
}

/// Without sampling, the steps are one Gaussian mechanism, whose delta has a closed form.
#[test]
fn pld_is_pessimistic_and_tight() -> Result<()> {
    let above = |x: f64| libm::erfc(x / std::f64::consts::SQRT_2) / 2.0;
    for (noise, steps) in [(0.2, 1), (1.0, 1), (30.0, 1), (2.0, 50), (300.0, 100_000)] {
        let shift = (steps as f64).sqrt() / noise;
        let true_delta = |epsilon: f64| {
            above(epsilon / shift - shift / 2.0)
                - epsilon.exp() * above(epsilon / shift + shift / 2.0)
        };
        for delta in [1e-3, 1e-6, 1e-12, 1e-18] {
            let epsilon = Pld.epsilon(&[Phase::new(noise, 1.0, steps)?], delta)?;
            let (safe, tight) = (true_delta(epsilon) <= delta, true_delta(0.998 * epsilon) > delta);
            assert!(safe && tight, "noise {noise}, {steps} steps, delta {delta}: {epsilon}");
        }
    }
    Ok(())
}

#[test]
fn phases_compose_in_any_order() -> Result<()> {
    let (half, other) = (Phase::new(1.0, 0.01, 250)?, Phase::new(2.0, 0.05, 300)?);
    for accountant in [Rdp, Pld] {
        let joined = accountant.epsilon(&[other, Phase::new(1.0, 0.01, 500)?], 1e-6)?;
        assert!((accountant.epsilon(&[half, other, half], 1e-6)? - joined).abs() < 1e-9);
        assert_eq!(accountant.epsilon(&[], 1e-6)?, 0.0);
        assert_eq!(accountant.epsilon(&[Phase::new(1.0, 0.01, 0)?], 1e-6)?, 0.0);
    }
    Ok(())
}

#[test]
fn extreme_settings_give_a_finite_bound() -> Result<()> {
    for (noise, rate, steps, delta) in [
        (1e-6, 1e-6, 100_000, 1e-5),
        (1e-6, 1.0, 1, 1e-100),
        (0.3, 1e-6, 100_000, 1e-9),
        (0.01, 1e-300, 1, 1e-100),
        (1e6, 1e-300, 100, 1e-100),
        (1e6, 1.0, 100, 1e-100),
        (1.0, 0.01, usize::MAX, 1e-5),
        (1.0, 0.01, 1000, 0.999),
    ] {
        let phases = [Phase::new(noise, rate, steps)?];
        let (tight, loose) = (Pld.epsilon(&phases, delta)?, Rdp.epsilon(&phases, delta)?);
        assert!(0.0 <= tight && tight <= loose && loose.is_finite(), "{phases:?}");
    }
    // With a chance above delta the example is sampled, and then little noise cannot hide it.
    assert!(Pld.epsilon(&[Phase::new(0.01, 1e-4, 1)?], 1e-5)? > 0.5 / (0.01 * 0.01));
    Ok(())
}

#[test]
fn calibrated_noise_is_the_least_that_meets_the_target() -> Result<()> {
    let earlier = [Phase::new(2.0, 0.05, 10)?];
    for (accountant, target, spent) in [(Rdp, 0.1, &[][..]), (Rdp, 90.0, &[]), (Pld, 2.0, &earlier)]
    {
        let noise = accountant.noise_for(target, 1e-5, 0.02, 200, spent)?;
        let epsilon =
            |noise| accountant.epsilon(&[spent, &[Phase::new(noise, 0.02, 200)?]].concat(), 1e-5);
        assert!(epsilon(noise)? <= target && epsilon(0.999 * noise)? > target, "{noise}");
    }
    Ok(())
}

#[test]
fn impossible_settings_are_refused() {
    let refused = |result: Result<()>, phrase| {
        assert_fails(result, ErrorKind::InvalidArgument, &[phrase]);
    };
    for bad in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        refused(Phase::new(bad, 0.1, 1).map(drop), "noise multiplier");
        refused(Phase::new(1.0, bad, 1).map(drop), "sample rate");
        refused(Pld.epsilon(&[], bad).map(drop), "delta");
        refused(Pld.noise_for(bad, 1e-5, 0.1, 1, &[]).map(drop), "epsilon");
    }
    refused(Phase::new(1.0, 1.01, 1).map(drop), "sample rate");
    refused(Pld.epsilon(&[], 1.0).map(drop), "delta");
    refused(Pld.noise_for(1.0, 1e-5, 0.1, 0, &[]).map(drop), "at least one step");
    refused(Rdp.noise_for(1e-4, 1e-9, 1.0, 100, &[]).map(drop), "no amount of noise");
    refused(Pld.noise_for(1.0, 0.5, 0.01, 1, &[]).map(drop), "needs no noise");
}
