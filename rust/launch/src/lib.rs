//! Launcher environments and the local launcher.

mod exit_mark;
mod identity;
mod procfs;
mod run;

pub use identity::{EnvError, Identity, Launcher, identify};
pub use run::{Placement, Plan, run};
