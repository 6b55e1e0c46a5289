//! The ranks of one machine, which meet in a temporary folder.
//!
//! For call `n`, rank `r` posts the file `n.r`: a line that describes the call, and then its operand.
//! It holds a lock on `alive.r`, which the system drops if it dies.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::{env, io, thread};

use super::POLL_INTERVAL;
use crate::error::{Error, Result, ensure, error};
use crate::memory::Owner;
use crate::sync::Table;

pub static COMMUNICATORS: Table<Communicator> = Table::new("communicator");

pub struct Communicator {
    pub owner: Owner,
    folder: PathBuf,
    rank: usize,
    size: usize,
    alive: File,
    /// The calls that have been enqueued, and those that have been posted. Joining is the first.
    enqueued: AtomicU64,
    posted: AtomicU64,
    has_lost_rank: AtomicBool,
    is_aborted: AtomicBool,
}

impl Communicator {
    /// Waits for every rank that has this name.
    pub fn join(name: &str, rank: usize, size: usize, owner: Owner) -> Result<Self> {
        let folder = env::temp_dir().join(format!("pergrad-sim-nccl-{name}"));
        fs::create_dir_all(&folder).map_err(system)?;
        let alive = File::create(folder.join(format!("alive.{rank}"))).map_err(system)?;
        ensure!(alive.try_lock().is_ok(), IllegalState, "two processes are rank {rank}");
        let communicator = Self {
            owner,
            folder,
            rank,
            size,
            alive,
            enqueued: AtomicU64::new(1),
            posted: AtomicU64::new(0),
            has_lost_rank: AtomicBool::new(false),
            is_aborted: AtomicBool::new(false),
        };
        let description = format!("a group of {size}");
        communicator.post(0, &description, &owner.device.to_ne_bytes())?;
        while !(0..size).all(|rank| communicator.message(0, rank).exists()) {
            thread::sleep(POLL_INTERVAL);
        }
        let devices = communicator.collect(0, &description)?;
        for (rank, device) in devices.iter().enumerate() {
            let first = devices.iter().position(|other| other == device).unwrap_or(rank);
            ensure!(first == rank, IllegalState, "ranks {first} and {rank} have the same GPU");
        }
        Ok(communicator)
    }

    pub fn next_number(&self) -> u64 {
        self.enqueued.fetch_add(1, Ordering::Relaxed)
    }

    pub fn post(&self, number: u64, description: &str, data: &[u8]) -> Result {
        let due = self.posted.fetch_add(1, Ordering::Relaxed);
        ensure!(
            number == due,
            LaunchFailed,
            "call {number} of a communicator runs before call {due}: order their streams"
        );
        // Renamed into place, so that no rank reads half of it.
        let draft = self.folder.join(format!("draft.{}", self.rank));
        fs::write(&draft, [description.as_bytes(), b"\n", data].concat()).map_err(system)?;
        fs::rename(draft, self.message(number, self.rank)).map_err(system)
    }

    /// Also notes a rank that never will.
    pub fn all_posted(&self, number: u64) -> bool {
        let mut all = true;
        for rank in 0..self.size {
            // Asked first, as a rank may post and then end.
            let is_alive = self.is_alive(rank);
            if !self.message(number, rank).exists() {
                self.has_lost_rank.fetch_or(!is_alive, Ordering::Relaxed);
                all = false;
            }
        }
        all
    }

    /// The operand of each rank, all of which must have described this call alike.
    pub fn collect(&self, number: u64, description: &str) -> Result<Vec<Vec<u8>>> {
        let mut operands = Vec::new();
        for rank in 0..self.size {
            let message = fs::read(self.message(number, rank)).map_err(system)?;
            let end = message.iter().position(|&byte| byte == b'\n').unwrap_or(0);
            let theirs = String::from_utf8_lossy(&message[..end]);
            ensure!(
                theirs == description,
                LaunchFailed,
                "call {number} is {description} on rank {}, but {theirs} on rank {rank}",
                self.rank
            );
            operands.push(message[end + 1..].to_vec());
        }
        // A rank that has posted this call has read the one before.
        if let Some(previous) = number.checked_sub(1) {
            fs::remove_file(self.message(previous, self.rank)).map_err(system)?;
        }
        Ok(operands)
    }

    pub fn has_lost_rank(&self) -> bool {
        self.has_lost_rank.load(Ordering::Relaxed)
    }

    pub fn is_aborted(&self) -> bool {
        self.is_aborted.load(Ordering::Relaxed)
    }

    /// The last rank to leave removes the folder.
    pub fn abort(&self) -> Result {
        self.is_aborted.store(true, Ordering::Relaxed);
        self.alive.unlock().map_err(system)?;
        if !(0..self.size).any(|rank| self.is_alive(rank)) {
            // Two ranks may both find that they are the last.
            let _ = fs::remove_dir_all(&self.folder);
        }
        Ok(())
    }

    fn is_alive(&self, rank: usize) -> bool {
        File::open(self.folder.join(format!("alive.{rank}")))
            .is_ok_and(|file| file.try_lock_shared().is_err())
    }

    fn message(&self, number: u64, rank: usize) -> PathBuf {
        self.folder.join(format!("{number}.{rank}"))
    }
}

fn system(cause: io::Error) -> Error {
    error!(Unknown, "the ranks' temporary folder failed: {cause}")
}
