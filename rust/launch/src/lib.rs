//! Launcher environments and the local launcher.

mod exit_mark;
mod identity;
mod procfs;

pub use identity::{EnvError, Identity, Launcher, identify};
