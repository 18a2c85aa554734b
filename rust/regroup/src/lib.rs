//! How the survivors of a job agree on its next members, with no coordinator.
//!
//! [`Node`] is the protocol, as a pure state machine. [`Agent`] runs it over sockets of its own, since
//! a world's may be stuck behind data. Until a job has a failure, that is one idle listener a rank.

mod agent;
mod door;
mod election;
mod inbound;
mod message;
mod node;
mod outbound;
mod view;

pub use agent::Agent;
pub use door::{Card, Door, Endpoint};
pub use election::{Entry, Exit, Link};
pub use message::{Letter, Message, Minority, News, Proposal};
pub use node::{Node, Parcel, Seat};
pub use view::{Change, Member, View};
