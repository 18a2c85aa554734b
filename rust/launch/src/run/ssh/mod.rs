//! Ranks on several hosts, with nothing between them but the standard streams of `ssh`.
//!
//! ```text
//! front
//! └─ supervisor        decides for the whole job, and merges the hosts' output
//!    └─ ssh            one for each other host; on this host the agent is a plain child
//!       └─ front
//!          └─ agent    does what a supervisor does to its own ranks, but on orders
//!             └─ ranks
//! ```
//!
//! No rank starts until every agent is ready. An agent kills its ranks when its link closes or falls
//! silent, and the supervisor then takes that host for lost. Neither end ever blocks, and output
//! moves only against credit, so a slow reader delays no heartbeat and no signal.

mod agent;
mod connection;
mod discovery;
mod link;
mod master;
mod message;
mod remote;
mod stdin;

use std::ffi::OsString;
use std::io;
use std::time::Duration;

pub use agent::Agent;
pub use discovery::{Discover, listing};

use super::elastic::Policy;
use super::front::{self, Role};
use super::output::Output;
use super::{Elasticity, Site, supervisor};

/// For a login and the start of Python, perhaps from a slow file server.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// A job on several hosts.
#[derive(Clone, Debug)]
pub struct Job {
    /// Each with its ranks in ascending order, in the order of their first ranks.
    pub hosts: Vec<(Site, Vec<usize>)>,
    /// Starts an agent on this host.
    pub agent: Vec<OsString>,
    /// ssh and its options. A host's name and `remote_command` follow.
    pub ssh: Vec<OsString>,
    /// Starts an agent, as a login shell reads it.
    pub remote_command: OsString,
    /// What a remote command reads from its stdin before it becomes the agent.
    pub preamble: Vec<u8>,
    /// What every agent is to run, in the caller's own encoding: see [`Agent::description`].
    pub description: Vec<u8>,
    /// The first and last port for `MASTER_PORT`, if not every port will do.
    pub ports: Option<(u16, u16)>,
    /// How long a link may be silent.
    pub timeout: Duration,
    /// How long a login and the start of an agent may take, if not the default.
    pub start_timeout: Option<Duration>,
    /// `None` if the first loss ends the job.
    pub elasticity: Option<Elasticity>,
    /// For an elastic job: every host that it may use, with its slots.
    pub listing: Vec<(Site, usize)>,
    /// For an elastic job: how to keep that list up to date.
    pub discover: Option<Discover>,
}

/// Runs the job to its end and returns its exit status. Like [`crate::run`], it forks and takes
/// over signals.
pub fn run(job: &Job) -> io::Result<u8> {
    front::run(Role::SeveralHosts, |front| {
        let mut output = Output::new()?;
        let ranks = remote::RemoteRanks::new(job, &mut output)?;
        let policy =
            (job.elasticity.clone()).map(|it| Policy::new(it, &job.hosts, Some(&job.listing)));
        supervisor::run(ranks, policy, output, front)
    })
}
