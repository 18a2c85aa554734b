//! What every backend and front end of alcoll shares. Names no backend and knows no Python.
//!
//! A front end describes a [`Call`], which a [`Communicator`] checks, orders and lowers to a
//! [`Backend`]. The result is a [`Task`] to finish on the spot or leave to the progress thread.

mod backend;
mod call;
mod communicator;
mod deadlock;
mod engine;
mod error;
mod lower;
mod memory;
pub mod poll;
mod process;
mod settings;
mod stall;
mod tensor;

pub use alcoll_kernels::copy::{BEYOND_CACHE, Stores};
pub use alcoll_kernels::{DType, Op, reduce};
pub use backend::*;
pub use call::{
    Algorithm, Call, CallSignature, Extras, Kind, NOTE_LIMIT, Received, Recipe, Staging, TAG_LIMIT,
    Tensors, check_overlaps, mix_text, share,
};
pub use communicator::{
    Attempt, Census, Communicator, HostPhase, Outcome, Prepared, Request, Task, Turn, Waiting,
    World, set_census,
};
pub use engine::lane::{Lane, Ticket};
pub use engine::waiters::Thread;
pub use engine::{Interrupt, Observer, Waited};
pub use error::{Error, ErrorKind, Result, name_members, name_ranks, panic_text};
pub use lower::{Counts, Endpoint, Schedules, bytes_of};
pub use memory::{Block, Buffer, Piece, Reserve, STRIDE, prefer_huge_pages};
pub use poll::{PollContext, Work};
pub use process::{
    Level, Process, Stopwatch, Unshared, cpu_quota, lock, log, lost, quarantine, random, spare,
};
pub use settings::{Settings, link_timeout, timeout_from_seconds};
pub use stall::Stall;
pub use tensor::{Device, Element, Encoding, Layout, Shape, Tensor};

/// The most ranks on one host.
pub const MAX_LOCAL_RANKS: usize = 1024;
