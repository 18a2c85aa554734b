//! What a rank of an elastic job and `alcoll run` tell each other.
//!
//! Each process gets a [`Ticket`] in its environment, which passes through wrapper scripts as a
//! descriptor would not. With it, the process connects to the supervisor or agent of its host.

mod channel;
mod listener;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, process};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use crate::identity::own_ticket;
use crate::ticket::{Terms, Ticket};
use channel::Channel;
pub(crate) use listener::{Heard, Listener};

/// Room for the members, or the cards, of the largest job.
const LARGEST: usize = 1 << 30;

/// What the launcher has last told a process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notices {
    /// The processes that have offered a card, still run, and are in no reported world; ascending.
    pub waiting: Vec<(u64, String)>,
    /// Whether this process is to leave at the next commit.
    pub is_retiring: bool,
    /// If the first world could not start, the first ranks that are left to start one; ascending.
    pub founders: Vec<(u64, String)>,
}

/// The part of the notices that is the same for all processes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Bulletin {
    pub waiting: Vec<(u64, String)>,
    pub founders: Vec<(u64, String)>,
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
    state: Mutex<State>,
}

struct State {
    channel: Channel<Statement>,
    notices: Notices,
    /// Of the last report. Notices that were sent before it arrived still have them waiting.
    members: HashSet<u64>,
}

impl Supervision {
    /// `None` outside an elastic job.
    pub fn connect() -> io::Result<Option<Self>> {
        own_ticket()?.map(Self::with).transpose()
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
            state: Mutex::new(State {
                channel,
                notices: Notices::default(),
                members: HashSet::new(),
            }),
        })
    }

    /// Says that this process waits to be admitted. `card` is under 512 bytes, and is passed on.
    pub fn offer(&self, card: &str) {
        if let Some(mut state) = self.lock() {
            state.channel.send(&Statement::Offer(card.to_owned()));
        }
    }

    /// Says that a world has been agreed on. `members` are its processes in rank order.
    pub fn report(&self, epoch: u64, members: &[u64]) {
        if let Some(mut state) = self.lock() {
            state.members = members.iter().copied().collect();
            let members = members.to_vec();
            state.channel.send(&Statement::World { epoch, members });
        }
    }

    /// The latest that have come. A forked child gets none.
    pub fn notices(&self) -> Notices {
        let Some(mut state) = self.lock() else {
            return Notices::default();
        };
        let State {
            channel,
            notices,
            members,
        } = &mut *state;
        channel.flush();
        while let Some(Reply::Notices(latest)) = channel.receive(LARGEST) {
            *notices = latest;
        }
        (notices.waiting).retain(|(process, _)| !members.contains(process));
        notices.clone()
    }

    fn lock(&self) -> Option<MutexGuard<'_, State>> {
        let lock = || self.state.lock().unwrap_or_else(PoisonError::into_inner);
        (process::id() == self.owner).then(lock)
    }
}
