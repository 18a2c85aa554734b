//! Calls on device memory.
//!
//! A call has two halves. Its *host phase* takes the call's turn on the host backend: it compares
//! the call across ranks, and on the host-transfer route moves the data. The *launch* then puts
//! work on a stream. On CUDA the caller launches every collective itself, so launches keep program
//! order.
//!
//! A thread that waits for a stream can hold up every other thread's calls into the driver. So
//! host phases and the watchdog, which streams wait for in turn, never call the driver: they and
//! the streams signal each other through pinned words.

// The layers, lowest first. No module names a higher layer.

// A device's runtime.
mod driver;
mod fence;
mod heartbeat;
mod wait;

// Routes, and the work that each puts on a stream.
mod control_message;
mod group;
mod library;
mod pair;
mod route;
mod rows;
mod transfer;

// The state of communicators and calls.
mod comm;
mod op;
mod progress;
mod request;

// The watchdog, and the state of the process, which owns it.
mod state;
mod watchdog;

// Launching, and the entry points.
mod batching;
mod call;
mod launch;
mod shutdown;

pub use alcoll_plugin::vendor_comm::prepare_for_exit;
pub use batching::agree_on_batches;
pub use call::{prepare, prepare_batch};
pub use comm::{bound_device, uses_nccl};
pub use driver::{Accelerator, Stream};
pub use fence::StreamFence;
pub use group::Group;
pub use launch::{Allocator, Caller, Calls, Launch, Prepared, Scratch, StreamMode};
pub use request::Request;
pub use route::BackendPreference;
pub use shutdown::{Hold, LeaveReason, await_calls, close, drain, needs_shutdown};
pub use state::{is_idle, on_blocked, on_release};
