//! Collectives inside frameworks' graphs. They run on the framework's threads, with no Python.

mod call;
mod descriptor;
mod job;
mod signal;
pub mod tensorflow;
pub mod xla;

pub use call::{Memory, Results, guard};
pub use descriptor::{Descriptor, Place, portable_algorithms};
pub use job::{attach, place_of};
pub use signal::watch_interrupts;
