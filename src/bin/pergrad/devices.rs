//! `pergrad devices`, and the flags that choose one.

use std::io::Write;
use std::num::NonZeroU16;

use pergrad::{Device, Store, StoreOptions};

use crate::console::tell;
use crate::failure::Result;

#[derive(clap::Args)]
#[group(id = "devices")]
pub struct Flags {
    /// auto, cpu, cuda or cuda:N; auto takes a GPU if there is one, and cuda never falls back
    #[arg(long, default_value = "auto", value_parser = choice, help_heading = "Device")]
    device: Choice,

    /// CPU threads [default: all]
    #[arg(long, value_name = "N", help_heading = "Device")]
    threads: Option<NonZeroU16>,
}

#[derive(Clone, Copy)]
enum Choice {
    /// Settled only once warnings can be shown.
    Auto,
    AnyGpu,
    Named(Device),
}

fn choice(text: &str) -> pergrad::Result<Choice> {
    Ok(match text.to_ascii_lowercase().as_str() {
        "auto" => Choice::Auto,
        "cuda" => Choice::AnyGpu,
        _ => Choice::Named(text.parse()?),
    })
}

impl Flags {
    pub fn threads(&self) -> Option<usize> {
        self.threads.map(|threads| threads.get().into())
    }

    /// Says which device is taken. Unless one was named, a machine's processes take its GPUs in turn.
    pub fn choose(&self, local_rank: usize) -> Result<Device> {
        let device = match self.device {
            Choice::Named(device) => device,
            Choice::Auto if Device::auto() == Device::Cpu => Device::Cpu,
            Choice::Auto | Choice::AnyGpu => Device::Cuda(local_rank % Device::gpus()?.len()),
        };
        match self.threads {
            Some(threads) if device == Device::Cpu => {
                tell(format_args!("using cpu (--threads {threads})"));
            }
            threads => {
                tell(format_args!("using {device} ({})", device.description()?));
                if threads.is_some() {
                    tracing::warn!("--threads has no effect on a GPU");
                }
            }
        }
        Ok(device)
    }

    pub fn open(&self, mut options: StoreOptions) -> Result<Store> {
        if let Some(threads) = self.threads() {
            options = options.threads(threads);
        }
        Ok(Store::with_options(self.choose(0)?, options)?)
    }
}

pub fn list(out: &mut impl Write) -> Result {
    let gpus = Device::gpus();
    for device in [Device::Cpu].iter().chain(gpus.iter().flatten()) {
        writeln!(out, "{device:<8}{}", device.description()?)?;
    }
    if let Err(reason) = gpus {
        writeln!(
            out,
            "{:<8}unavailable: {}",
            "cuda",
            reason.to_string().replace('\n', "\n        ")
        )?;
    }
    Ok(())
}
