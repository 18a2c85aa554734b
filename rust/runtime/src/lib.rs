//! A process's part in a job: its identity, start-up, shutdown and exit. Knows no Python.
//!
//! A program owns one [`Runtime`], which joins a [`Job`]. `examples/allreduce.rs` shows how.

mod frontend;
mod job;
mod meeting;
mod membership;
mod registry;
mod runtime;

pub use alcoll_core::{Error, Op, Result};
pub use alcoll_tcp::Address;
pub use frontend::{Frontend, Standalone};
pub use job::{Change, Job, Options, Scalar, Seat};
pub use registry::{Choice, Ending, MpiComm, Survey};
pub use runtime::Runtime;
