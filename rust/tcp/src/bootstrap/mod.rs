//! How the ranks of a job find each other over TCP.
//!
//! 1. Each rank dials rank 0, proves the secret, and tells its port and its host.
//! 2. Once all have come, rank 0 stops listening, and gives each its place on its host and the
//!    address of its parent in a tree.
//! 3. Each fetches all addresses from its parent, serves its children, and tells rank 0.
//! 4. Rank 0 lets all go on. Until then it passes any rank's failure to the others.
//!
//! So rank 0 exchanges four short messages with each rank, and no rank sends the table more than
//! [`FAN_OUT`](tree::FAN_OUT) times. Nothing here blocks.

mod address;
mod connection;
mod dialler;
mod door;
#[cfg(test)]
mod fuzz;
mod guest;
mod host;
mod listening;
mod message;
mod secret;
#[cfg(test)]
mod tests;
mod tree;

use std::net::{IpAddr, SocketAddr};

use alcoll_core::{Error, Result};

pub use address::{Address, source_towards};
pub use host::make_room;
pub use listening::{Listener, Ports};
pub use secret::Secret;

use crate::handshake::Key;
use guest::Guest;
use host::Host;

/// What a rank brings to the meeting.
pub struct Rendezvous {
    /// Where rank 0 waits for the others.
    pub address: Address,
    /// What a rank must prove that it has.
    pub secret: Secret,
    /// Text that the job's ranks share, and no other job's that might come here.
    pub job: String,
    /// A hash of what must be the same on all hosts.
    pub settings: u64,
    /// This process's number in the job.
    pub rank: usize,
    /// The number of ranks there.
    pub size: usize,
    /// The same on the ranks of one host.
    pub host: u64,
    /// Where this rank may listen.
    pub ports: Ports,
    /// This rank's address for its links, in place of the one that reaches rank 0.
    pub own: Option<IpAddr>,
    /// Whether rank 0's last world may still be listening at the address.
    pub is_port_reused: bool,
    /// Names a meeting on this host that the rank attends meanwhile. If all ranks are in that
    /// one, this one never ends. Since that may be all that the job needs, what goes wrong on this
    /// host alone, such as a port in use, is then only an [obstacle](Wait::obstacle).
    pub rival: Option<u64>,
}

impl Rendezvous {
    fn key(&self) -> Key {
        self.secret.key(&self.identifiers())
    }

    fn identifiers(&self) -> String {
        format!("size {}{}", self.size, self.job)
    }
}

/// Why a meeting has not ended.
pub struct Wait {
    /// The ranks that this one waits for.
    pub ranks: Vec<usize>,
    /// Sentences that say where, and what has been seen there.
    pub state: String,
    /// Whether that looks like more than a late rank.
    pub obstacle: bool,
}

/// What has become of the [rival](Rendezvous::rival) meeting.
#[derive(Clone, Copy, PartialEq)]
pub enum Rival {
    /// It may be the job's, so its failure is the job's.
    Counts,
    /// Rank 0 may be on another host, and is the one to tell all ranks of a failure.
    Doubtful,
    /// All ranks have come to this one.
    Lost,
}

/// Where the ranks have turned out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Place {
    /// This rank's number on its host.
    pub local_rank: usize,
    /// The number of ranks there.
    pub local_size: usize,
    /// The same on all ranks, and new at each start-up. It is no secret.
    pub nonce: [u8; 32],
}

/// A meeting that has ended.
pub struct Met {
    /// Where this rank is.
    pub place: Place,
    /// This host's address on the way to the other hosts.
    pub own: IpAddr,
    /// The port at which the ranks have met, and may meet again.
    pub port: u16,
    /// Where the rank listens.
    pub listener: Listener,
    /// This process's number in the job.
    pub rank: usize,
    /// What the ranks of this start-up share.
    pub key: Key,
    /// Where this rank reaches each one.
    pub addresses: Vec<SocketAddr>,
}

enum Role {
    Host(Box<Host>),
    Guest(Box<Guest>),
}

/// One rank's part in the meeting.
pub struct Meeting(Role);

impl Meeting {
    /// On rank 0, `listener` is the socket at the address if that is open already.
    pub fn new(rendezvous: Rendezvous, listener: Option<Listener>) -> Result<Self> {
        Ok(Self(match rendezvous.rank {
            0 => Role::Host(Box::new(Host::new(rendezvous, listener)?)),
            _ => Role::Guest(Box::new(Guest::new(rendezvous))),
        }))
    }

    /// Does what can be done now. It is not to be called again once it has given anything.
    /// `rival_has_rank_0` is whether rank 0 has been seen in the rival meeting.
    pub fn step(&mut self, rival_has_rank_0: bool) -> Result<Option<Met>> {
        match &mut self.0 {
            Role::Host(host) => host.step(),
            Role::Guest(guest) => guest.step(rival_has_rank_0),
        }
    }

    /// For warnings and the timeout.
    pub fn wait(&self) -> Wait {
        match &self.0 {
            Role::Host(host) => host.wait(),
            Role::Guest(guest) => guest.wait(),
        }
    }

    /// No rank ends this meeting before the rival has lost on all.
    pub fn rival(&self) -> Rival {
        match &self.0 {
            Role::Host(host) => host.rival(),
            Role::Guest(guest) => guest.rival(),
        }
    }

    /// Tells those met so far why this rank gives up. Gives a better account of that, if rank 0 has one.
    pub fn abandon(self, failure: &Error) -> Option<Error> {
        match self.0 {
            Role::Host(host) => host.abandon(failure),
            Role::Guest(guest) => return guest.abandon(failure),
        }
        None
    }
}
