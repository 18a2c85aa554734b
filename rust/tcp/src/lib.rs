//! A transport over TCP, and the data backend `tcp` on the same connections.

mod bootstrap;
mod collectives;
mod handshake;
mod keepalive;
mod mesh;
mod startup;

pub use bootstrap::{
    Address, Listener, Meeting, Met, Place, Ports, Rendezvous, Rival, Secret, Wait, make_room,
    source_towards,
};
pub use handshake::{Handshake, Key, Refusal};
pub use keepalive::Keepalive;
pub use mesh::{is_shortage, keep_alive, refused};
pub use startup::TcpStartup;
