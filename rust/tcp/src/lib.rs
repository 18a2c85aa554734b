//! A transport over TCP, for ranks on several hosts without MPI.
//!
//! It has no thread. Whoever polls it reads and writes the sockets.

mod bootstrap;
mod handshake;
mod link;
mod mesh;

pub use bootstrap::{Rendezvous, TcpStartup};
pub use handshake::{Handshake, Key, Refusal};
