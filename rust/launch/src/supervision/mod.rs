//! What a rank of an elastic job and `alcoll run` tell each other.
//!
//! Each process gets a [`Ticket`] in its environment, which passes through wrapper scripts as a
//! descriptor would not. With it, the process connects to the supervisor or agent of its host.

mod channel;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{env, io, process};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use crate::identify;
use channel::Channel;

pub(crate) const TICKET_VARIABLE: &str = "_ALCOLL_SUPERVISION";

/// Room for the members, or the cards, of the largest job.
const LARGEST: usize = 1 << 30;

/// What holds for one process of an elastic job, for as long as it runs.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// Unique in the job: a first rank's rank, and from the first size upwards for the others.
    pub process: u64,
    /// Whether it was started into a running job.
    pub is_newcomer: bool,
    /// `--min-ranks`.
    pub min_ranks: usize,
    /// Whether ranks are on several hosts, or may be later.
    pub spans_hosts: bool,
    /// Random, and the same for all processes of the job. It is on no command line.
    pub secret: String,
}

/// What the launcher has last told a process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notices {
    /// The processes that have offered a card, still run, and are in no reported world; ascending.
    pub waiting: Vec<(u64, String)>,
    /// Whether this process is to leave at the next commit.
    pub is_retiring: bool,
    /// If the first world could not start, the processes that are to start one; ascending.
    pub founders: Vec<(u64, String)>,
}

#[derive(Serialize, Deserialize)]
struct Ticket {
    /// An abstract name.
    address: String,
    /// Every user can connect to such a name.
    password: String,
    /// Whom it is for. The ranks of a job that this process starts inherit it, but are others.
    job: String,
    rank: usize,
    terms: Terms,
}

#[derive(Serialize, Deserialize)]
enum Statement {
    Hello { process: u64, password: String },
    Offer(String),
    World { epoch: u64, members: Vec<u64> },
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Notices(Notices),
}

/// A rank's connection to `alcoll run`. No method blocks.
pub struct Supervision {
    /// What the launcher settled when it started this process.
    pub terms: Terms,
    /// A forked child shares the socket, and must not take the rank's notices from it.
    owner: u32,
    state: Mutex<(Channel<Statement>, Notices)>,
}

impl Supervision {
    /// `None` outside an elastic job.
    pub fn connect() -> io::Result<Option<Self>> {
        let Some(text) = env::var_os(TICKET_VARIABLE).filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        let ticket: Ticket = serde_json::from_slice(text.as_encoded_bytes()).map_err(|_| {
            io::Error::other(format!(
                "{TICKET_VARIABLE} is not as this version's alcoll run sets it\n\
                 Start the job with the alcoll that the ranks import."
            ))
        })?;
        let is_ours = identify().is_ok_and(|identity| {
            identity.rank == ticket.rank && identity.supervised_job().as_ref() == Some(&ticket.job)
        });
        is_ours.then(|| Self::with(ticket)).transpose()
    }

    fn with(ticket: Ticket) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        let address = SocketAddrUnix::new_abstract_name(ticket.address.as_bytes())?;
        net::connect(&socket, &address).map_err(|error| {
            io::Error::other(format!(
                "cannot reach alcoll run, which started this rank: {error}\n\
                 A rank of an elastic job must stay in its launcher's network namespace."
            ))
        })?;
        let mut channel = Channel::new(socket);
        channel.send(&Statement::Hello {
            process: ticket.terms.process,
            password: ticket.password,
        });
        Ok(Self {
            terms: ticket.terms,
            owner: process::id(),
            state: Mutex::new((channel, Notices::default())),
        })
    }

    /// Says that this process waits to be admitted. `card` is under 512 bytes, and is passed on.
    pub fn offer(&self, card: &str) {
        self.send(&Statement::Offer(card.to_owned()));
    }

    /// Says that a world has been agreed on. `members` are its processes in rank order.
    pub fn report(&self, epoch: u64, members: &[u64]) {
        let members = members.to_vec();
        self.send(&Statement::World { epoch, members });
    }

    /// The latest that have come. A forked child gets none.
    pub fn notices(&self) -> Notices {
        let Some(mut state) = self.lock() else {
            return Notices::default();
        };
        let (channel, notices) = &mut *state;
        channel.flush();
        while let Some(Reply::Notices(latest)) = channel.receive(LARGEST) {
            *notices = latest;
        }
        notices.clone()
    }

    fn send(&self, statement: &Statement) {
        if let Some(mut state) = self.lock() {
            state.0.send(statement);
        }
    }

    fn lock(&self) -> Option<MutexGuard<'_, (Channel<Statement>, Notices)>> {
        let lock = || self.state.lock().unwrap_or_else(PoisonError::into_inner);
        (process::id() == self.owner).then(lock)
    }
}
