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
use std::{env, fmt, io};

pub use error::EnvError;
pub(crate) use launchers::{JOB_VARIABLE, alcoll_run_job};

use crate::ticket::Ticket;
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
    /// One that sets the PMI variables, as Cray PALS and Flux do, and may use several hosts.
    Pmi,
    /// Slurm's `srun`.
    Srun,
    /// Anything else that sets `RANK` and `WORLD_SIZE`.
    ByHand,
    /// The program itself, which has told `init` its rank.
    Init,
    /// The survivors of an earlier world.
    Regroup,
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
            Self::Pmi => "PMI_RANK and PMI_SIZE",
            Self::Init => "the arguments of init",
            Self::Regroup => "a regroup",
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
    /// For a rank that has been told its place, and that rank 0 is at `address`.
    pub fn told(rank: usize, size: usize, address: &str) -> Self {
        let job = format!("init {address}{}", job_identifiers(Launcher::Init));
        launchers::identity(Launcher::Init, (rank, size), (rank, size), job)
    }

    /// Whether the launcher knows which ranks share this host. If not, `local_rank` and
    /// `local_size` are a guess until the ranks have met.
    pub fn is_placed(&self) -> bool {
        self.size == 1
            || !matches!(
                self.launcher,
                Launcher::ByHand | Launcher::Pmi | Launcher::Init
            )
    }

    /// Whether the launcher has seen `rank` end. False when unknown: only `alcoll run` tells.
    pub fn has_exited(&self, rank: usize) -> bool {
        (self.supervised_job()).is_some_and(|job| exit_mark::is_set(&job, rank))
    }

    /// Tells the launcher that this rank lost a peer. Only `alcoll run` listens, and it goes by the
    /// order in which ranks end if it does not hear.
    pub fn report_lost_peer(&self) {
        if let Ok(Some(ticket)) = own_ticket() {
            let _ = peer_loss::report(&ticket.host_job, ticket.terms.process as usize);
        } else if let Some(job) = self.supervised_job() {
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

/// This process's ticket, if it is a rank of an elastic job.
pub(crate) fn own_ticket() -> io::Result<Option<Ticket>> {
    Ok(Ticket::inherited()?.filter(|ticket| {
        identify().is_ok_and(|identity| {
            (identity.supervised_job()).is_some_and(|job| ticket.is_for(&job, identity.rank))
        })
    }))
}

/// The ids that schedulers and `launcher` have given this job, which are the same on all its hosts.
pub fn job_identifiers(launcher: Launcher) -> String {
    launchers::identifiers(&environment::ThisProcess::default(), launcher)
}

/// The first host of this Slurm step.
pub fn first_slurm_node() -> Option<String> {
    slurm::first_node(&environment::ThisProcess::default())
}

/// Reads this process's identity from its environment.
pub fn identify() -> Result<Identity, EnvError> {
    nesting::identify(&environment::ThisProcess::default())
}
