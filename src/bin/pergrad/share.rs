//! The flags that take a part of a job: a shard, or what an earlier run left undone.

use std::path::{Path, PathBuf};

use pergrad::extract::{Job, Rank, Shard};

use crate::failure::Result;
use crate::job;

#[derive(clap::Args)]
#[group(id = "share")]
pub struct Flags {
    /// Take share I of N, from 0; auto takes it, a GPU and a file name from Slurm, torchrun or MPI
    #[arg(long, value_name = "I/N|auto", value_parser = share)]
    shard: Option<Share>,

    /// Carry on from where an earlier run stopped
    #[arg(long)]
    pub resume: bool,
}

#[derive(Clone, Copy)]
enum Share {
    Given(Shard),
    Auto(Rank),
}

fn share(text: &str) -> pergrad::Result<Share> {
    match text {
        "auto" => Rank::from_environment().map(Share::Auto),
        _ => text.parse().map(Share::Given),
    }
}

impl Flags {
    pub fn shard(&self) -> Option<Shard> {
        match self.shard? {
            Share::Given(shard) | Share::Auto(Rank { shard, .. }) => Some(shard),
        }
    }

    /// The file that this process writes, given `-o`.
    pub fn output(&self, path: &Path) -> PathBuf {
        match self.shard {
            Some(Share::Auto(rank)) => rank.shard.file_name(path),
            Some(Share::Given(_)) | None => path.to_owned(),
        }
    }

    /// The job that `flags` describe, with this process's GPU and its share of the machine's memory.
    pub fn job(&self, flags: &job::Flags) -> Result<Job> {
        match self.shard {
            Some(Share::Auto(rank)) => {
                Ok(flags.job(rank.local)?.processes_on_machine(rank.local_size))
            }
            Some(Share::Given(_)) | None => flags.job(0),
        }
    }
}
