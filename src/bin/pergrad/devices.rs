//! `pergrad devices`, and the flags that choose one.

use std::io::Write;
use std::num::NonZeroU16;

use pergrad::{Device, Options, Store};

use crate::{Result, tell};

#[derive(clap::Args)]
pub struct Flags {
    /// auto, cpu, cuda or cuda:N; auto takes a GPU if there is one, and cuda never falls back
    #[arg(long, default_value = "auto")]
    device: Device,

    /// CPU threads [default: all]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroU16>,
}

impl Flags {
    /// Opens a store on the chosen device, and says which that is.
    pub fn open(&self, mut options: Options) -> Result<Store> {
        if let Some(threads) = self.threads {
            options = options.threads(threads.get().into());
        }
        let store = Store::with_options(self.device, options)?;
        tell(format_args!("using {} ({})", self.device, self.device.description()?));
        if self.threads.is_some() && self.device != Device::Cpu {
            tell(format_args!("warning: --threads has no effect on a GPU"));
        }
        Ok(store)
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
