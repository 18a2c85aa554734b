//! All that the extension module remembers between calls.
//!
//! The locks here are taken with the GIL held and never across Python code, so `fork`, which
//! needs the GIL, cannot copy one that is locked.

pub mod held;
pub mod orphans;
pub mod tracing;

use std::sync::atomic::AtomicUsize;
use std::sync::{LazyLock, Mutex};

use alcoll_core::Error;
use alcoll_runtime::Runtime;

/// A static, since CPython passes nothing of ours to `Py_AtExit`'s hook, to a method of the table
/// or to a handle's destructor.
pub static STATE: LazyLock<State> = LazyLock::new(State::default);

/// Keeps threads from asking for the GIL of an interpreter that is ending, which would kill them.
#[derive(Default)]
pub struct CensusGate {
    /// The thread that runs the exit handlers, once it does. It alone may still ask.
    pub exiting: AtomicUsize,
    pub inside: AtomicUsize,
}

#[derive(Default)]
pub struct State {
    pub runtime: Runtime,
    pub census: CensusGate,
    /// How many `Rescue` blocks the main thread is in, and the failure that it is to get. The device's
    /// watchdog locks this too.
    pub rescues: Mutex<(usize, Option<Error>)>,
    held: held::Held,
    orphans: orphans::Orphans,
    tracing: tracing::Tracing,
}
