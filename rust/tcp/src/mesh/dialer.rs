//! The thread that makes connections, so that a rank gets one to a peer that is busy.
//!
//! Two ranks may dial each other at once. They keep one connection, so that acknowledgements ride on
//! replies: the lower rank follows the first handshake that ends with a byte, and closes any other.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use alcoll_core::{Error, Stopwatch, Unshared, lock};
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token, Waker};

use super::liveness::keep_alive;
use super::refused;
use crate::handshake::{Handshake, Key};

const LISTENER: Token = Token(0);
const WAKER: Token = Token(1);
/// Connections that have proved nothing, of which the oldest gives way.
const STRANGERS: usize = 256;
/// How often unfinished work is looked at, and how long a rank waits before it dials again.
const TICK: Duration = Duration::from_millis(50);

/// The connection to a rank, or why there will be none.
pub type Outcome = (usize, io::Result<Unshared<TcpStream>>);

#[derive(Default)]
struct Mailbox {
    wanted: Vec<usize>,
    outcomes: Vec<Outcome>,
    /// This rank's own trouble, for as long as it lasts. No peer counts as lost for it.
    fault: Option<Error>,
    is_closed: bool,
}

#[derive(Default)]
struct Shared {
    mailbox: Mutex<Mailbox>,
    has_news: AtomicBool,
}

pub struct Dialer {
    shared: Arc<Shared>,
    waker: Waker,
    thread: Option<JoinHandle<()>>,
}

impl Dialer {
    /// An address that does not answer is given up after `limit`.
    pub fn start(
        mut listener: Unshared<TcpListener>,
        rank: usize,
        key: Key,
        addresses: Arc<[SocketAddr]>,
        limit: Duration,
    ) -> io::Result<Self> {
        let (poll, shared) = (Poll::new()?, Arc::<Shared>::default());
        (poll.registry()).register(&mut *listener, LISTENER, Interest::READABLE)?;
        let waker = Waker::new(poll.registry(), WAKER)?;
        let worker = Worker {
            shared: shared.clone(),
            poll,
            listener,
            rank,
            key,
            addresses,
            limit,
            attempts: BTreeMap::new(),
            last_token: WAKER,
            dials: HashMap::new(),
            linked: HashSet::new(),
        };
        let builder = thread::Builder::new().name("alcoll-dialer".into());
        Ok(Self {
            shared,
            waker,
            thread: Some(builder.spawn(|| worker.run())?),
        })
    }

    /// Asks for an outcome about this rank. Another rank's dialling gives one too.
    pub fn dial(&self, rank: usize) {
        lock(&self.shared.mailbox).wanted.push(rank);
        // Adding to an eventfd cannot fail.
        let _ = self.waker.wake();
    }

    /// The outcomes since the last look, and the present fault.
    #[inline]
    pub fn news(&self) -> Option<(Vec<Outcome>, Option<Error>)> {
        self.shared.has_news.load(SeqCst).then(|| {
            let mut mailbox = lock(&self.shared.mailbox);
            self.shared.has_news.store(mailbox.fault.is_some(), SeqCst);
            (std::mem::take(&mut mailbox.outcomes), mailbox.fault.clone())
        })
    }
}

impl Drop for Dialer {
    fn drop(&mut self) {
        lock(&self.shared.mailbox).is_closed = true;
        if self.waker.wake().is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}

/// A connection that is not a link yet.
struct Attempt {
    stream: Unshared<TcpStream>,
    handshake: Handshake,
    /// Whom this rank has dialled, and who has proved to be at the other end.
    to: Option<usize>,
    peer: Option<usize>,
}

/// A rank that is wanted.
struct Dial {
    attempt: Option<Token>,
    due: Instant,
    /// Since it last held a connection open. One that does so is there, if only suspended.
    unanswered: Stopwatch,
    reason: io::Error,
}

struct Worker {
    shared: Arc<Shared>,
    poll: Poll,
    listener: Unshared<TcpListener>,
    rank: usize,
    key: Key,
    addresses: Arc<[SocketAddr]>,
    limit: Duration,
    /// The oldest first.
    attempts: BTreeMap<Token, Attempt>,
    last_token: Token,
    dials: HashMap<usize, Dial>,
    linked: HashSet<usize>,
}

/// Whether this process lacks descriptors or memory.
pub fn is_shortage(error: &io::Error) -> bool {
    let shortages = [
        libc::EMFILE,
        libc::ENFILE,
        libc::ENOBUFS,
        libc::ENOMEM,
        libc::ENOSPC,
    ];
    error
        .raw_os_error()
        .is_some_and(|it| shortages.contains(&it))
}

impl Worker {
    fn run(mut self) {
        let (mut events, mut is_busy) = (Events::with_capacity(256), false);
        loop {
            // Only a signal can make it fail.
            let _ = self.poll.poll(&mut events, is_busy.then_some(TICK));
            let mut mailbox = lock(&self.shared.mailbox);
            if mailbox.is_closed {
                return;
            }
            for rank in mailbox
                .wanted
                .drain(..)
                .filter(|it| !self.linked.contains(it))
            {
                let dial = Dial {
                    attempt: None,
                    due: Instant::now(),
                    unanswered: Stopwatch::start(),
                    reason: ErrorKind::TimedOut.into(),
                };
                self.dials.insert(rank, dial);
            }
            drop(mailbox);
            events.iter().for_each(|event| self.advance(event.token()));
            let accepted = self.accept();
            let dialled = self.dial().map_err(|it| refused("open a connection", &it));
            is_busy = !self.dials.is_empty() || accepted.is_err();
            let mut mailbox = lock(&self.shared.mailbox);
            mailbox.fault = accepted.and(dialled).err();
            (self.shared.has_news).fetch_or(mailbox.fault.is_some(), SeqCst);
        }
    }

    fn report(&mut self, rank: usize, outcome: io::Result<Unshared<TcpStream>>) {
        let attempt = self.dials.remove(&rank).and_then(|dial| dial.attempt);
        attempt.map(|token| self.attempts.remove(&token));
        let mut mailbox = lock(&self.shared.mailbox);
        mailbox.outcomes.push((rank, outcome));
        self.shared.has_news.store(true, SeqCst);
    }

    fn add(&mut self, mut stream: Unshared<TcpStream>, to: Option<usize>) -> io::Result<Token> {
        self.last_token.0 += 1;
        let interest = Interest::READABLE | Interest::WRITABLE;
        (self.poll.registry()).register(&mut *stream, self.last_token, interest)?;
        // A sandbox may lack either, and a link still works without.
        let _ = (stream.set_nodelay(true), keep_alive(&stream, self.limit));
        let handshake = match to {
            Some(to) => Handshake::dialling(&self.key, [self.rank as u64, to as u64]),
            None => Handshake::accepting(&self.key),
        };
        let attempt = Attempt {
            stream,
            handshake,
            to,
            peer: None,
        };
        self.attempts.insert(self.last_token, attempt);
        Ok(self.last_token)
    }

    fn strangers(&self) -> impl Iterator<Item = Token> {
        let unproved = self
            .attempts
            .iter()
            .filter(|(_, it)| it.to.or(it.peer).is_none());
        unproved.map(|(&token, _)| token)
    }

    fn evict(&mut self) -> bool {
        let oldest = self.strangers().next();
        oldest
            .and_then(|token| self.attempts.remove(&token))
            .is_some()
    }

    fn accept(&mut self) -> Result<(), Error> {
        // A flood must not hold up the handshakes.
        for _ in 0..STRANGERS / 4 {
            let stream = Unshared::open(|| self.listener.accept().map(|(stream, _)| stream));
            match stream.and_then(|stream| self.add(stream, None)) {
                Ok(_) if self.strangers().count() > STRANGERS => drop(self.evict()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) if is_shortage(&error) && !self.is_called() => return Ok(()),
                Err(error) if is_shortage(&error) && !self.evict() => {
                    return Err(refused("accept a connection", &error));
                }
                _ => (),
            }
        }
        // This makes an event of those that are left.
        (self
            .poll
            .registry()
            .reregister(&mut *self.listener, LISTENER, Interest::READABLE))
        .map_err(|error| refused("accept a connection", &error))
    }

    /// Whether a connection is waiting. `accept` wants a descriptor before it looks.
    fn is_called(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let mut watched = [PollFd::new(&self.listener, PollFlags::IN)];
        poll(&mut watched, Some(&Timespec::default())) != Ok(0)
    }

    /// Begins the dials that are due, and ends those that have had their time.
    fn dial(&mut self) -> io::Result<()> {
        let mut result = Ok(());
        for rank in self.dials.keys().copied().collect::<Vec<_>>() {
            let dial = self.dials.get_mut(&rank).expect("just listed");
            let attempt = dial.attempt.and_then(|token| self.attempts.get(&token));
            if attempt.is_some_and(|attempt| attempt.stream.peer_addr().is_ok()) {
                // Its time stands still.
                dial.unanswered.skip();
            } else if dial.unanswered.elapsed() >= self.limit {
                let reason = std::mem::replace(&mut dial.reason, ErrorKind::Other.into());
                self.report(rank, Err(reason));
            } else if attempt.is_none() && Instant::now() >= dial.due {
                let stream = Unshared::open(|| TcpStream::connect(self.addresses[rank]));
                match stream.and_then(|stream| self.add(stream, Some(rank))) {
                    Ok(token) => self.dials.get_mut(&rank).expect("as above").attempt = Some(token),
                    Err(error) if is_shortage(&error) => {
                        self.dials
                            .get_mut(&rank)
                            .expect("as above")
                            .unanswered
                            .skip();
                        self.evict();
                        result = Err(error);
                    }
                    Err(error) => self.fail(rank, error),
                }
            }
        }
        result
    }

    /// A rank that is there may close a connection: for another between the two, or to make room.
    fn fail(&mut self, rank: usize, error: io::Error) {
        use ErrorKind::{ConnectionRefused, InvalidData, PermissionDenied, TimedOut};
        let Some(dial) = self.dials.get_mut(&rank) else {
            return;
        };
        if matches!(
            error.kind(),
            ConnectionRefused | InvalidData | PermissionDenied | TimedOut
        ) {
            return self.report(rank, Err(error));
        }
        (dial.attempt, dial.due, dial.reason) = (None, Instant::now() + TICK, error);
    }

    fn advance(&mut self, token: Token) {
        let Some(mut attempt) = self.attempts.remove(&token) else {
            return;
        };
        match self.shake_hands(&mut attempt) {
            Ok(None) => drop(self.attempts.insert(token, attempt)),
            Ok(Some(peer)) => {
                // Or this thread would wake at every message.
                let _ = self.poll.registry().deregister(&mut *attempt.stream);
                self.linked.insert(peer);
                self.report(peer, Ok(attempt.stream));
            }
            Err(error) => attempt
                .to
                .into_iter()
                .zip([error])
                .for_each(|(to, it)| self.fail(to, it)),
        }
    }

    /// Gives the rank at the other end, once both have agreed to keep the connection.
    fn shake_hands(&self, attempt: &mut Attempt) -> io::Result<Option<usize>> {
        let stream = &mut *attempt.stream;
        let peer = match attempt.peer {
            Some(peer) => peer,
            None => {
                let Some(claim) = attempt.handshake.advance(stream)? else {
                    return Ok(None);
                };
                let [from, to] = claim.map(|rank| rank as usize);
                let is_for_us = to == self.rank && from != to && from < self.addresses.len();
                let peer = attempt.to.or(is_for_us.then_some(from));
                *attempt
                    .peer
                    .insert(peer.ok_or(ErrorKind::PermissionDenied)?)
            }
        };
        let kept = match self.rank < peer {
            _ if self.linked.contains(&peer) => Err(ErrorKind::AlreadyExists.into()),
            true => stream.write_all(&[1]),
            false => stream.read_exact(&mut [0]),
        };
        match kept {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            kept => kept.map(|()| Some(peer)),
        }
    }
}
