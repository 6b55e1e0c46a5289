//! The `pergrad` command. Results go to standard output, and everything else to standard error.

mod check;
mod columns;
mod console;
mod demo;
mod devices;
mod epsilon;
mod extract;
mod failure;
mod generate;
mod job;
mod report;
mod score;
mod share;
mod stages;
mod train;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use console::{Escaped, tell};
use failure::{AlreadyReported, Result, WrongUsage};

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
    /// Train on bundled handwritten digits, and find the labels that were changed
    Demo(demo::Arguments),
    /// List the devices, and say why CUDA is unavailable if it is
    Devices,
    /// Show a model's inputs, its parameters, and any operators that are not supported
    Inspect {
        /// An ONNX file, a Hugging Face folder, or a name on the hub
        model: PathBuf,
    },
    /// Write each example's gradient, or what is computed from them, to a safetensors file
    Extract(extract::Arguments),
    /// Check a model's gradients against finite differences, and this device against the CPU
    Check(job::Flags),
    /// Join the files of shards into one
    Merge(extract::MergeArguments),
    /// Rank training examples: those that look wrong, or those that mattered to some queries
    Score(score::Arguments),
    /// Draw a table of scores or a file of gradients as one HTML page
    Report(report::Arguments),
    /// Fine-tune a model or a LoRA adapter, with differential privacy if asked
    Train(Box<train::Arguments>),
    /// Continue a text with a language model
    Generate(generate::Arguments),
    /// Print the epsilon that a run of DP-SGD spends
    Epsilon(epsilon::Arguments),
    /// Print the script that gives a shell completions for this command
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let Arguments { command, verbose } = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        // It may quote a file's name that the shell put there.
        Err(mistake) if mistake.use_stderr() => {
            let text = mistake.to_string();
            match text.strip_prefix("error: ") {
                Some(error) => console::tell_error(error.trim_end()),
                None => tell(format_args!("{}", text.trim_end())),
            }
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    console::start(verbose);
    let outcome = run(command, &mut Escaped(io::stdout()));
    console::end_progress();
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // The reader has seen enough, as with `| head`.
    if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    if !error.is::<AlreadyReported>() {
        console::tell_error(&error);
    }
    if error.is::<WrongUsage>() { ExitCode::from(2) } else { ExitCode::FAILURE }
}

fn run(command: Command, out: &mut impl Write) -> Result {
    match command {
        Command::Demo(arguments) => demo::run(&arguments, out),
        Command::Devices => devices::list(out),
        Command::Inspect { model } => Ok(writeln!(out, "{}", pergrad::extract::inspect(model)?)?),
        Command::Train(arguments) => train::run(&arguments, out),
        Command::Generate(arguments) => generate::run(&arguments, out),
        Command::Extract(arguments) => extract::run(&arguments, out),
        Command::Check(flags) => check::run(&flags, out),
        Command::Merge(arguments) => extract::merge(&arguments, out),
        Command::Score(arguments) => score::run(&arguments, out),
        Command::Report(arguments) => report::run(&arguments, out),
        Command::Epsilon(arguments) => epsilon::run(&arguments, out),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "pergrad", &mut script);
            Ok(out.write_all(&script)?)
        }
    }
}
