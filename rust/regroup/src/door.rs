//! Where a process listens for as long as it is in the job.
//!
//! The system accepts connections and keeps what they bring, even while the process is busy or frozen,
//! and refuses them once it has ended. So a connection tells the living from the dead.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use alcoll_core::{Result, Unshared, random};
use alcoll_tcp::{Listener, refused};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::view::Member;

/// All ranks may dial at once. The system lowers this to its own limit.
const BACKLOG: i32 = 65535;

/// What the other members know of a process.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// The same for the processes of one host.
    pub host: u64,
    /// Where its door is.
    pub endpoint: Endpoint,
}

/// See [`Card`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Endpoint {
    /// An abstract Unix socket, in a job that stays in shared memory.
    Unix(u64),
    /// Two ports of its host.
    Tcp {
        /// The door's.
        door: SocketAddr,
        /// Where its worlds listen.
        data_port: u16,
    },
}

impl Card {
    /// `None` for the card of another version.
    pub fn read(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    /// The member that has this card.
    pub fn of(self, id: u64) -> Member {
        let card = serde_json::to_string(&self).expect("a card has no map");
        let card = card.into();
        Member { id, card }
    }
}

impl Endpoint {
    pub(crate) fn address(self) -> SockAddr {
        match self {
            Self::Unix(name) => {
                SockAddr::unix(format!("\0alcoll/door/{name:016x}")).expect("a short name")
            }
            Self::Tcp { door, .. } => door.into(),
        }
    }
}

/// It never blocks, and a forked child does not keep it.
pub(crate) fn open_socket(domain: Domain) -> io::Result<Unshared<Socket>> {
    Unshared::open(|| Socket::new(domain, Type::STREAM.nonblocking(), None))
}

/// A listener.
pub enum Door {
    /// See [`Endpoint::Unix`].
    Unix(Unshared<Socket>),
    /// See [`Endpoint::Tcp`].
    Tcp(Listener),
}

impl Door {
    /// One for this host alone.
    pub fn local() -> Result<(Self, Endpoint)> {
        let endpoint = Endpoint::Unix(random());
        let open = || {
            let socket = open_socket(Domain::UNIX)?;
            socket.bind(&endpoint.address())?;
            socket.listen(BACKLOG).map(|()| socket)
        };
        let socket = open().map_err(|error| refused("listen on a Unix socket", &error))?;
        Ok((Self::Unix(socket), endpoint))
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Unix(socket) => socket.as_fd(),
            Self::Tcp(listener) => listener.as_fd(),
        }
    }
}
