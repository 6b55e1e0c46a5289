//! Finding this process's share of the examples under a cluster's launcher.

use super::Shard;
use crate::backend::collective::launcher::{self, Place};
use crate::error::{Result, error};

/// This process's place among those that torchrun, MPI or Slurm started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rank {
    /// Its share of the examples.
    pub shard: Shard,
    /// Its number among the processes on its machine, which chooses its GPU.
    pub local: usize,
}

impl Rank {
    /// Reads the launcher's environment variables. Each job of a Slurm array gets shards of its own.
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let number = |name: &str| launcher::number(&variable, name);
        let launcher = Place::find(&variable)?;
        let array = number("SLURM_ARRAY_TASK_ID")?;
        if launcher.is_none() && array.is_none() {
            return Err(error!(InvalidArgument, "no rank from Slurm, torchrun or MPI was found")
                .help("start pergrad with srun, torchrun or mpirun, or pass --shard I/N"));
        }
        let place = launcher.unwrap_or(Place::ALONE);
        let mut shard = Shard::new(place.rank, place.size)?;
        if let Some(id) = array {
            let offset = id.saturating_sub(number("SLURM_ARRAY_TASK_MIN")?.unwrap_or(0));
            let job = offset / number("SLURM_ARRAY_TASK_STEP")?.unwrap_or(1).max(1);
            let jobs = number("SLURM_ARRAY_TASK_COUNT")?.unwrap_or(1);
            shard = Shard::new(job * shard.count + shard.index, jobs * shard.count)?;
        }
        Ok(Self { shard, local: place.local })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(environment: &str) -> Result<(String, usize)> {
        let pairs: Vec<_> =
            environment.split(' ').filter_map(|pair| pair.split_once('=')).collect();
        let variable = |name: &str| Some(pairs.iter().find(|pair| pair.0 == name)?.1.to_owned());
        Rank::from_variables(variable).map(|rank| (rank.shard.to_string(), rank.local))
    }

    #[test]
    fn the_innermost_launcher_gives_the_rank() {
        let slurm = "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_LOCALID=0";
        let array = "SLURM_ARRAY_TASK_ID=3 SLURM_ARRAY_TASK_MIN=1 SLURM_ARRAY_TASK_COUNT=4";
        for (environment, shard, local) in [
            (slurm.to_owned(), "1/2", 0),
            (format!("{slurm} RANK=11 WORLD_SIZE=16 LOCAL_RANK=3"), "11/16", 3),
            (format!("{slurm} OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3"), "2/3", 0),
            (format!("{slurm} SLURM_STEP_NUM_TASKS=5"), "1/5", 0),
            ("PMI_RANK=5 PMI_SIZE=8".to_owned(), "5/8", 5),
            (array.to_owned(), "2/4", 0),
            (format!("{array} {slurm}"), "5/8", 0),
        ] {
            assert_eq!(rank(&environment), Ok((shard.to_owned(), local)), "{environment}");
        }
        for (environment, phrase) in [
            ("RANK=0", "no rank"),
            ("RANK=x WORLD_SIZE=2", "RANK is `x`"),
            ("RANK=2 WORLD_SIZE=2", "from 0 to 1"),
        ] {
            assert!(rank(environment).unwrap_err().to_string().contains(phrase), "{environment}");
        }
    }
}
