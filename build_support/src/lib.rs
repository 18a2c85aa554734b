//! Finds CUDA, NCCL, oneAPI and MPI, decides what to build against them, and says why.
//!
//! [`Settings::read`] and [`probe()`] see the machine only through a [`Host`]. [`plan()`] is a
//! pure function of what they return. [`compile()`] carries a plan out and checks each plugin
//! with [`verify()`]. [`build_script`] does all of that for cargo.
//!
//! ```no_run
//! use alcoll_build::{RealHost, Settings, plan, probe};
//!
//! let host = RealHost::new();
//! let settings = Settings::read(&host)?;
//! let plan = plan(&probe(&host, &settings), &settings)?;
//! println!("{plan}");
//! # Ok::<(), alcoll_build::Failure>(())
//! ```

mod compile;
mod explain;
mod failure;
pub mod host;
pub mod plan;
mod planner;
pub mod probe;
mod remedy;
pub mod settings;
mod verify;
mod version;

pub use compile::{PLAN_FILE, build, build_script, compile};
pub use failure::Failure;
pub use host::{Host, RealHost};
pub use plan::Plan;
pub use planner::plan;
pub use probe::{Facts, probe};
pub use settings::Settings;
pub use verify::verify;
pub use version::Version;
