//! This rank's links, which all communicators of a world share. Each is made when first needed.
//!
//! Whoever polls reads and writes the sockets.

mod dialer;
mod link;
mod liveness;
mod mux;
mod transport;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use alcoll_core::{Buffer, Error, ErrorKind, Process, Result, Unshared, link_timeout, lock};
use mio::net::TcpListener;
use mio::{Events, Interest, Poll, Token};

use crate::handshake::Key;
use dialer::Dialer;
pub use dialer::is_shortage;
use link::Link;
pub use liveness::keep_alive;
pub use mux::{Direction, LEAD, Stream};
pub use transport::MeshTransport;

/// How long a waiter keeps polling. A nap would add to every round trip that is any longer.
pub const YIELDING: Duration = Duration::from_millis(5);

/// More segments than a socket holds.
const LAST_READS: usize = 64;

/// A handle on the links.
#[derive(Clone)]
pub struct Mesh(Arc<Shared>);

struct Shared {
    process: Process,
    size: usize,
    links: Mutex<Links>,
}

pub struct Links {
    /// Until the links are closed.
    dialer: Option<Dialer>,
    poll: Poll,
    events: Events,
    addresses: Arc<[SocketAddr]>,
    limit: Duration,
    by_rank: BTreeMap<usize, Link>,
    /// The ranks whose links can go on without an event.
    active: BTreeSet<usize>,
    /// Those with bytes for the control plane.
    senders: Vec<usize>,
    /// Whether a thread is sending what has been left behind.
    is_parting: bool,
}

/// The error for a system call on a socket.
pub fn refused(what: &str, error: &io::Error) -> Error {
    Error::new(
        ErrorKind::Backend,
        format!("cannot {what}: {error}. If that is a limit, raise it (ulimit -n)."),
    )
}

impl Mesh {
    pub fn new(
        listener: Unshared<TcpListener>,
        rank: usize,
        key: Key,
        addresses: Vec<SocketAddr>,
    ) -> io::Result<Self> {
        let (addresses, limit) = (
            Arc::from(addresses),
            link_timeout().map_err(io::Error::other)?,
        );
        let links = Links {
            dialer: Some(Dialer::start(
                listener,
                rank,
                key,
                Arc::clone(&addresses),
                limit,
            )?),
            poll: Poll::new()?,
            events: Events::with_capacity(256),
            addresses,
            limit,
            by_rank: BTreeMap::new(),
            active: BTreeSet::new(),
            senders: Vec::new(),
            is_parting: false,
        };
        Ok(Self(Arc::new(Shared {
            process: Process::current(),
            size: links.addresses.len(),
            links: links.into(),
        })))
    }

    /// The number of ranks in the world.
    pub(crate) fn size(&self) -> usize {
        self.0.size
    }

    #[inline]
    pub(crate) fn links(&self) -> MutexGuard<'_, Links> {
        lock(&self.0.links)
    }

    /// For a destructor. A forked child may find the lock taken for good, and never polls.
    pub(crate) fn links_if_ours(&self) -> Option<MutexGuard<'_, Links>> {
        self.0.process.is_current().then(|| self.links())
    }
}

impl Links {
    /// The link to a rank, which is dialled if there is none.
    #[inline]
    pub fn to(&mut self, rank: usize) -> &mut Link {
        self.by_rank.entry(rank).or_insert_with(|| {
            self.dialer.iter().for_each(|dialer| dialer.dial(rank));
            Link::default()
        })
    }

    /// Queues a send or a receive, and gives the count of `done` at which it ends.
    ///
    /// # Safety
    /// The memory must stay valid until then, or until the stream is abandoned.
    pub unsafe fn post(
        &mut self,
        rank: usize,
        stream: Stream,
        direction: Direction,
        data: &Buffer,
    ) -> u64 {
        self.active.insert(rank);
        // SAFETY: passed on from the caller.
        unsafe { self.to(rank).mux.post(stream, direction, data) }
    }

    /// For streams that nobody will use again.
    pub fn forget(&mut self, ids: impl Iterator<Item = u64> + Clone) {
        for link in self.by_rank.values_mut() {
            ids.clone().for_each(|id| link.mux.forget(id));
        }
    }

    /// Takes over the connections that have been made.
    fn adopt(&mut self) -> Result<()> {
        let Some((outcomes, fault)) = self.dialer.as_ref().and_then(Dialer::news) else {
            return Ok(());
        };
        for (rank, outcome) in outcomes {
            let interest = Interest::READABLE | Interest::WRITABLE;
            let watched = outcome.and_then(|mut socket| {
                let registry = self.poll.registry();
                (registry.register(&mut *socket, Token(rank), interest)).map(|()| socket)
            });
            self.by_rank.entry(rank).or_default().connect(watched);
        }
        fault.map_or(Ok(()), Err)
    }

    /// Reads and writes each socket that is ready, by about a segment. Tells whether any can go on.
    pub fn pump(&mut self) -> Result<bool> {
        let adopted = self.adopt();
        match self.poll.poll(&mut self.events, Some(Duration::ZERO)) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                return Err(refused("poll the sockets", &error));
            }
            _ => (),
        }
        for event in &self.events {
            let rank = event.token().0;
            self.by_rank.entry(rank).or_default().wake(event);
            self.active.insert(rank);
        }
        self.active.retain(|&rank| {
            let link = self.by_rank.entry(rank).or_default();
            let had_mail = !link.mux.inbox.is_empty();
            let is_active = link.pump();
            self.senders
                .extend((!had_mail && !link.mux.inbox.is_empty()).then_some(rank));
            is_active
        });
        adopted.map(|()| !self.active.is_empty())
    }

    /// Makes no more links. Gives the ranks of hosts that have not answered.
    pub fn stop_listening(&mut self) -> Vec<usize> {
        // The end of a link may be behind data.
        for _ in 0..LAST_READS {
            if !self.pump().unwrap_or(false) {
                break;
            }
        }
        self.dialer = None;
        let cut = self.by_rank.iter().filter(|(_, link)| link.is_unanswered());
        let hosts: BTreeSet<_> = cut.map(|(&rank, _)| self.addresses[rank].ip()).collect();
        let ranks = 0..self.addresses.len();
        ranks
            .filter(|&it| hosts.contains(&self.addresses[it].ip()))
            .collect()
    }

    pub fn hang_up(&mut self) {
        self.dialer = None;
        (self.by_rank.values_mut()).for_each(|link| link.end(io::ErrorKind::NotConnected.into()));
    }

    /// Completes "rank 3 ...", if a rank that this one has a link to is beyond reach.
    pub fn loss(&mut self, rank: usize) -> Option<String> {
        (self.by_rank.get_mut(&rank)?).loss(self.addresses[rank], self.limit)
    }
}
