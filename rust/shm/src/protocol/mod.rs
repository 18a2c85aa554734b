//! The lock-free protocols in shared memory. They take their atomics from this module, so that
//! `tests/loom.rs` can compile the same files against loom's and check every interleaving.

pub mod bell;
pub mod ring;
pub mod steps;
pub mod tree;

use std::sync::atomic::{AtomicU32, AtomicU64, fence};
