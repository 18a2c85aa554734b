//! A transport over TCP, and the data backend `tcp` on the same connections.

mod bootstrap;
mod collectives;
mod handshake;
mod link;
mod mesh;

pub use bootstrap::{Rendezvous, TcpStartup};
pub use handshake::{Handshake, Key, Refusal};
