//! Whole jobs in one thread: the control plane, the engine and the hierarchy of hosts, over a network
//! in memory whose delays and order of events come from a seed.

mod calls;
mod data;
mod job;
mod network;

mod agreement;
mod costs;
mod deadlocks;
mod faults;
mod messages;
