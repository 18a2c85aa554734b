//! The shared-memory backend: ranks on one host, with no dependency.

mod backend;
mod cores;
mod direct;
mod doorbell;
#[cfg(test)]
mod fuzz;
mod group;
mod pacing;
mod protocol;
mod rendezvous;
mod segment;
mod socket;
mod startup;
mod transport;
mod tuner;

pub use startup::LocalStartup;
