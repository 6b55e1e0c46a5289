//! The `pergrad` command. Results go to standard output, and everything else to standard error.

mod demo;
mod devices;
mod epsilon;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::format::FmtSpan;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Exact per-example gradients, on an NVIDIA GPU or the CPU.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    /// Time compilation; given twice, each pass and run; three times, each step
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Train on bundled handwritten digits, and find the changed labels by their gradient norms
    Demo(demo::Arguments),
    /// List the devices, and say why CUDA is unavailable if it is
    Devices,
    /// Print the epsilon that a run of DP-SGD spends
    Epsilon(epsilon::Arguments),
}

fn main() -> ExitCode {
    let Arguments { command, verbose } = Arguments::parse();
    let levels = [LevelFilter::WARN, LevelFilter::INFO, LevelFilter::DEBUG, LevelFilter::TRACE];
    tracing_subscriber::fmt()
        .with_max_level(levels[usize::from(verbose.min(3))])
        .with_span_events(FmtSpan::CLOSE)
        .with_writer(io::stderr)
        .init();

    let out = &mut io::stdout();
    let outcome = match command {
        Command::Demo(arguments) => demo::run(&arguments, out),
        Command::Devices => devices::list(out),
        Command::Epsilon(arguments) => epsilon::run(&arguments, out),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen enough, as with `| head`.
        Err(error)
            if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            tell(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}

/// Writes a line of progress. Unlike `eprintln!`, it does not panic if nobody is listening.
fn tell(line: std::fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{line}");
}
