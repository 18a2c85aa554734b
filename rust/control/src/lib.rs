//! The control plane: all that ranks must settle before data moves, written once.
//!
//! | Question | Module |
//! |---|---|
//! | Did all ranks make the same call, and with which sizes? | `agreement` |
//! | What is the result of a call so small that its data came along? | `inline` |
//! | Who is late, has left or is lost? | `membership` |
//! | Which receive takes this message? | `matcher` |
//! | How does its data travel, if the data backend has no messages? | `carrier` |
//! | What do blocked ranks wait for? | `bulletins` |
//! | Is anything of a closed communicator still on its way? | `closing` |
//!
//! It runs over a [`Transport`], which carries bytes between two ranks, and hands calls that are
//! known to be right to [`Collectives`], which move the tensors. No rank is special, and a call or a
//! closing costs each rank O(log N) frames. There is no thread: whoever polls reads the transport.

mod agreement;
mod backend;
mod bulletins;
mod carrier;
mod closing;
mod collectives;
mod frame;
mod group;
mod inline;
mod matcher;
mod member;
mod membership;
mod messages;
mod notes;
mod plane;
mod transport;

pub use backend::{ControlStartup, decline};
pub use collectives::{Bodies, Collectives, Connector, Exchange, Transfer};
pub use frame::words;
pub use matcher::Unexpected;

pub use transport::{Lingering, Monitor, Transport, TransportProperties, TransportStartup};
