//! Collectives that are built from a backend's parts: portable schedules over its messages, and
//! stages within and between hosts.

mod executor;
mod hierarchy;
pub mod schedule;
mod window;

pub use executor::Executor;
pub use hierarchy::{AbortOnDrop, ClusterStartup, LocalStarter, host_label};
pub use window::{Carrier, Reduction};
