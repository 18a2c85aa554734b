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
mod run;
pub mod tuning;
mod watchdog;

pub use hosts::{HostError, Hosts, MAX_RANKS, RankMap, Scheduler};
pub use identity::{EnvError, Identity, Launcher, first_slurm_node, identify, job_identifiers};
pub use placement::{Bind, Layout, PlacementOptions, Share, Topology};
pub use preflight::preflight;
pub use run::{Placement, Plan, run, ssh};
pub use watchdog::start_watchdog;
