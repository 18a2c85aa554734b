//! The one owner of what a process keeps about vendor libraries.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Mutex, Once};

use crate::plugin::Plugin;

/// The libraries make this process-wide: each is loaded once and for good, reads the environment
/// once, and has exit handlers.
pub static STATE: State = State {
    loaded: Mutex::new(Vec::new()),
    oneccl_job: Mutex::new(None),
    is_oneccl_shared: AtomicBool::new(false),
    oneccl_configured: Once::new(),
    closing: AtomicUsize::new(0),
    closer: AtomicU32::new(0),
    is_exiting: AtomicBool::new(false),
};

pub struct State {
    pub loaded: Mutex<Vec<&'static Plugin>>,
    pub oneccl_job: Mutex<Option<Job>>,
    /// Whether something else had loaded oneCCL before alcoll did.
    pub is_oneccl_shared: AtomicBool,
    pub oneccl_configured: Once,
    /// Communicators that threads of their own are freeing, and the process that has those threads.
    pub closing: AtomicUsize,
    pub closer: AtomicU32,
    pub is_exiting: AtomicBool,
}

/// This rank's place, as far as oneCCL wants to know it before it starts.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Job {
    pub is_one_host: bool,
    pub local_rank: usize,
    pub local_size: usize,
}
