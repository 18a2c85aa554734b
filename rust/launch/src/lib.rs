//! Launcher environments and `alcoll run`.

mod exit_mark;
#[cfg(test)]
mod fuzz;
mod hosts;
mod identity;
pub mod interfaces;
mod peer_loss;
mod placement;
mod preflight;
mod procfs;
mod random;
mod run;
mod supervision;
mod ticket;
pub mod tuning;
mod watchdog;

pub use hosts::{HostError, Hosts, MAX_RANKS, RankMap, Scheduler};
pub use identity::{EnvError, Identity, Launcher, first_slurm_node, identify, job_identifiers};
pub use placement::{Bind, Layout, PlacementOptions, Share, Topology};
pub use preflight::preflight;
pub use run::{Cooldown, Elasticity, Labels, Placement, Plan, Site, run, ssh};
pub use supervision::{Notices, Supervision};
pub use ticket::Terms;
pub use watchdog::start_watchdog;

/// The secret of `alcoll run`'s ranks on one host. As `ALCOLL_SECRET`, it would also reach a job on
/// several hosts that a rank starts, and differ from host to host.
pub const SECRET_VARIABLE: &str = "_ALCOLL_RUN_SECRET";
