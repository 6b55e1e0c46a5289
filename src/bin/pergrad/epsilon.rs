//! `pergrad epsilon`: the privacy that a run of DP-SGD spends.

use std::io::Write;

use pergrad::privacy::{Accountant, Phase};

use crate::failure::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// The noise's standard deviation divided by the clipping bound
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    #[arg(value_parser = accepted(|noise| Phase::new(noise, 1.0, 1)))]
    noise: f64,

    /// The expected batch size divided by the number of examples
    #[arg(long, value_name = "Q", allow_hyphen_values = true)]
    #[arg(value_parser = accepted(|rate| Phase::new(1.0, rate, 1)))]
    sample_rate: f64,

    /// The number of steps: the epochs divided by the sample rate
    #[arg(long, value_name = "N")]
    steps: usize,

    /// Well below one over the number of examples, such as 1e-6
    #[arg(long, value_name = "D", allow_hyphen_values = true)]
    #[arg(value_parser = accepted(|delta| Accountant::Rdp.epsilon(&[], delta)))]
    delta: f64,

    /// How the steps' privacy is added up
    #[arg(long, default_value = "pld")]
    accountant: Method,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Method {
    /// Rényi differential privacy: the looser bound, which many papers report
    Rdp,
    /// Privacy loss distributions: nearly exact
    Pld,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result {
    let accountant = match arguments.accountant {
        Method::Rdp => Accountant::Rdp,
        Method::Pld => Accountant::Pld,
    };
    let training = Phase::new(arguments.noise, arguments.sample_rate, arguments.steps)?;
    Ok(writeln!(out, "{}", accountant.epsilon(&[training], arguments.delta)?)?)
}

/// Parses a number and asks the library about it, so that an impossible one is wrong usage.
fn accepted<T>(
    check: fn(f64) -> pergrad::Result<T>,
) -> impl Fn(&str) -> std::result::Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().map_err(|_| "expected a number, such as 0.01 or 1e-5")?;
        check(number).map(|_| number).map_err(|error| error.to_string())
    }
}
