//! Which rank of which job this process is, according to whatever launcher started it.

mod environment;
mod error;
mod launchers;
mod nesting;
mod slurm;
#[cfg(test)]
mod tests;
mod unread;

use std::sync::LazyLock;
use std::{env, fmt};

pub use error::EnvError;
pub(crate) use launchers::{JOB_VARIABLE, alcoll_run_job};

use crate::{exit_mark, peer_loss};

/// The random id of a job that `alcoll run` starts through ssh. Its ranks count as started by hand.
pub(crate) const HOSTS_JOB_VARIABLE: &str = "ALCOLL_RUN_ID";

/// What started the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    /// `alcoll run`.
    AlcollRun,
    /// PyTorch's `torchrun`.
    Torchrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// The `mpiexec` of MPICH or Intel MPI, or another launcher that sets their PMI variables.
    Hydra,
    /// Slurm's `srun`.
    Srun,
    /// Anything else that sets `RANK` and `WORLD_SIZE`.
    ByHand,
    /// No launcher: a world of one.
    Alone,
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::AlcollRun => "alcoll run",
            Self::Torchrun => "torchrun",
            Self::OpenMpi => "Open MPI's mpirun",
            Self::Hydra => "Hydra's mpiexec",
            Self::Srun => "srun",
            Self::ByHand => "RANK and WORLD_SIZE",
            Self::Alone => "no launcher",
        })
    }
}

/// A process's place in its job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The innermost launcher.
    pub launcher: Launcher,
    /// Less than `size`.
    pub rank: usize,
    /// The number of ranks in the job.
    pub size: usize,
    /// Less than `local_size`.
    pub local_rank: usize,
    /// The number of ranks on this host: at most `size`.
    pub local_size: usize,
    /// Text of any length that a job's ranks on one host share, and no other job running there.
    /// Only jobs started by hand with one size and no `MASTER_PORT` cannot be told apart.
    pub job: String,
}

impl Identity {
    /// Whether the launcher has seen `rank` end. False when unknown: only `alcoll run` tells.
    pub fn has_exited(&self, rank: usize) -> bool {
        (self.supervised_job()).is_some_and(|job| exit_mark::is_set(&job, rank))
    }

    /// Tells the launcher that this rank lost a peer. Only `alcoll run` listens, and it goes by the
    /// order in which ranks end if it does not hear.
    pub fn report_lost_peer(&self) {
        if let Some(job) = self.supervised_job() {
            let _ = peer_loss::report(&job, self.rank);
        }
    }

    /// The key by which `alcoll run` knows this job, if it started the ranks itself.
    fn supervised_job(&self) -> Option<String> {
        static ID: LazyLock<Option<String>> = LazyLock::new(|| env::var(HOSTS_JOB_VARIABLE).ok());
        match self.launcher {
            Launcher::AlcollRun => Some(self.job.clone()),
            Launcher::ByHand => Some(alcoll_run_job(ID.as_ref()?, self.size)),
            _ => None,
        }
    }
}

/// Reads this process's identity from its environment.
pub fn identify() -> Result<Identity, EnvError> {
    nesting::identify(&environment::ThisProcess::default())
}
