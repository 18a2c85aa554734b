//! A transport over TCP, and the data backend `tcp` on the same connections.

mod bootstrap;
mod collectives;
mod handshake;
mod keepalive;
mod mesh;

pub use bootstrap::{
    Address, Listener, Meeting, Met, Place, Ports, Rendezvous, Rival, Secret, TcpStartup, Wait,
    source_towards,
};
pub use handshake::{Handshake, Key, Refusal};
pub use keepalive::Keepalive;
