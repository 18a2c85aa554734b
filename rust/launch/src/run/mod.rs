//! `alcoll run`: starts ranks and supervises them, on this host or through [`ssh`] on several.
//!
//! It takes two processes, because one cannot clean up after its own SIGKILL:
//!
//! ```text
//! front           the process that the user started; passes signals on and waits
//! └─ supervisor   leads a new session; relays output; adopts and ends whatever ranks leave
//!    └─ ranks     in the supervisor's process group
//! ```
//!
//! Each of the two ends the job when the other dies. The separate session means that a signal from
//! the terminal, or to the front's process group, reaches ranks only through the supervisor, and so
//! only once. It also lets rank 0 read the terminal: job control applies only within the session
//! that the terminal controls.

mod descendants;
mod elastic;
mod front;
mod inbox;
mod labels;
mod lines;
mod local;
mod output;
mod plan;
mod ranks;
mod remains;
mod signals;
mod spawn;
pub mod ssh;
mod supervisor;
mod verdict;

use std::io;

pub use elastic::{Cooldown, Elasticity, Site};
pub use labels::Labels;
pub use plan::{Placement, Plan};

/// Runs a job on this host to its end and returns its exit status.
///
/// This is the body of a command: it forks and takes over signals, so the process should have no
/// other threads.
pub fn run(plan: &Plan, elasticity: Option<&Elasticity>) -> io::Result<u8> {
    front::run(front::Role::OneHost, |front| {
        let terms = elasticity.map(|it| it.terms(false)).transpose()?;
        let ranks = local::LocalRanks::new(plan.clone(), None, terms)?;
        let (name, is_here) = (plan.host.clone(), true);
        let first = [(Site { name, is_here }, Vec::from_iter(0..plan.size))];
        let policy = elasticity.map(|it| elastic::Policy::new(it.clone(), &first, None));
        supervisor::run(ranks, policy, output::Output::new()?, front)
    })
}
