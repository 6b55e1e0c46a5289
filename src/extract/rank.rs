//! Finding this process's share of the examples under a cluster's launcher.

use super::Shard;
use crate::backend::collective::launcher::{self, Place};
use crate::error::{Result, error};

/// The variables that hold the number of processes on this machine, the innermost launcher's first.
const LOCAL_SIZES: [&str; 4] = [
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
];

/// This process's place among those that torchrun, MPI or Slurm started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rank {
    /// Its share of the examples.
    pub shard: Shard,
    /// Its number among the processes on its machine, which chooses its GPU.
    pub local: usize,
    /// How many processes are on its machine, for [`Job::processes_on_machine`](super::Job::processes_on_machine).
    pub local_size: usize,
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
        Ok(Self { shard, local: place.local, local_size: local_size(place, number)? })
    }
}

/// The number of processes on this machine, or 1 if the launcher does not tell.
fn local_size(place: Place, number: impl Fn(&str) -> Result<Option<usize>>) -> Result<usize> {
    for name in LOCAL_SIZES {
        if let Some(size) = number(name)? {
            return Ok(size.max(1));
        }
    }
    // srun spreads its tasks evenly by default.
    let machines = number("SLURM_STEP_NUM_NODES")?;
    Ok(machines.map_or(1, |machines| place.size.div_ceil(machines.max(1))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found_in(environment: &str) -> Result<Rank> {
        let pairs: Vec<_> =
            environment.split(' ').filter_map(|pair| pair.split_once('=')).collect();
        let variable = |name: &str| Some(pairs.iter().find(|pair| pair.0 == name)?.1.to_owned());
        Rank::from_variables(variable)
    }

    fn rank(environment: &str) -> Result<(String, usize)> {
        found_in(environment).map(|rank| (rank.shard.to_string(), rank.local))
    }

    #[test]
    fn the_launcher_tells_how_many_share_the_machine() -> Result<()> {
        let srun = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_NUM_NODES=2";
        for (environment, expected) in [
            (srun.to_owned(), 4),
            (format!("{srun} RANK=11 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8"), 8),
            ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALNRANKS=2".to_owned(), 2),
            ("PMI_RANK=5 PMI_SIZE=8".to_owned(), 1),
            ("SLURM_ARRAY_TASK_ID=3 SLURM_ARRAY_TASK_COUNT=4".to_owned(), 1),
        ] {
            assert_eq!(found_in(&environment)?.local_size, expected, "{environment}");
        }
        Ok(())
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
