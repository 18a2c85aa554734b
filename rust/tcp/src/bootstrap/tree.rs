//! The tree down which the table of addresses goes.

use std::net::{SocketAddr, SocketAddrV6};
use std::ops::Range;

use alcoll_core::Result;

use super::connection::Connection;
use super::door::Door;
use super::message::{Entry, Message};
use super::{Listener, Place};
use crate::handshake::Key;

pub const FAN_OUT: usize = 4;

pub fn parent(rank: usize) -> usize {
    (rank - 1) / FAN_OUT
}

fn children(rank: usize) -> Range<u64> {
    let first = (rank * FAN_OUT + 1) as u64;
    first..first + FAN_OUT as u64
}

/// The keys of the tree and of the links, which share a listener and must not pass for each other.
pub fn keys(job: &Key, place: &Place) -> (Key, Key) {
    let links = job.derive(&place.nonce);
    (links.derive(b"tree"), links)
}

/// The entry's address for a rank that reaches rank 0's host at `first`.
pub fn locate(Entry(ip, port): Entry, first: SocketAddr) -> SocketAddr {
    match (SocketAddr::new(ip.unwrap_or(first.ip()), port), first) {
        // A link-local address means nothing without the interface.
        (SocketAddr::V6(it), SocketAddr::V6(first)) => {
            SocketAddrV6::new(*it.ip(), port, 0, first.scope_id()).into()
        }
        (address, _) => address,
    }
}

/// Gives the table to each of a rank's children that asks.
pub struct Branch {
    door: Door,
    unserved: Vec<u64>,
    frame: Vec<u8>,
    served: Vec<Connection>,
}

impl Branch {
    pub fn new(key: Key, rank: usize, table: &[Entry]) -> Self {
        Self {
            door: Door::new(key, FAN_OUT),
            unserved: children(rank)
                .filter(|&child| child < table.len() as u64)
                .collect(),
            frame: Message::Table(table.to_vec()).frame(),
            served: Vec::new(),
        }
    }

    pub fn step(&mut self, listener: &Listener) -> Result<()> {
        // Once the last child has the table, the job may start, and a caller may want a link.
        if !self.unserved.is_empty() {
            for (mut connection, claim) in self.door.step(listener)? {
                if let Some(index) = claim
                    .ok()
                    .and_then(|[child, _]| self.unserved.iter().position(|&it| it == child))
                {
                    self.unserved.swap_remove(index);
                    connection.send(&self.frame);
                    self.served.push(connection);
                }
            }
        }
        self.served.retain_mut(|connection| !connection.flush());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::{Address, Ports};

    #[test]
    fn a_rank_with_no_child_left_leaves_its_callers_to_the_links() {
        let address = Address::new("127.0.0.1", 0).unwrap();
        let listener = Listener::beside(&address, &Ports::default()).unwrap();
        let _caller = std::net::TcpStream::connect(("127.0.0.1", listener.port)).unwrap();
        let table = [Entry(None, 1); 3];
        Branch::new(Key::new(b"secret", "job"), 1, &table)
            .step(&listener)
            .unwrap();
        assert!(listener.accept().is_ok());
    }
}
