//! The connections on which letters leave, and what they show about their receivers.
//!
//! A member never writes back, and closes a connection only as it ends or to make room. So one that
//! ends is dialled again, and only a refusal counts as a death.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use alcoll_core::Unshared;
use alcoll_tcp::{Key, is_shortage, keep_alive};
use rustix::event::{PollFd, PollFlags};
use socket2::{SockAddr, Socket};

use crate::door::{Card, open_socket};
use crate::election::Link;
use crate::message::Message;
use crate::node::Parcel;

/// How long to wait before dialling again after an error that may pass.
const PAUSE: Duration = Duration::from_millis(10);
/// How often to look whether letters have arrived.
pub const HASTE: Duration = Duration::from_millis(2);
/// After this many connections have been closed, something else is taken to listen there.
const CLOSINGS: u32 = 20;

enum State {
    /// Until that time.
    Pausing(Duration),
    Dialling(Unshared<Socket>),
    Open(Unshared<Socket>),
}

struct Connection {
    address: SockAddr,
    state: State,
    /// Since when it has not been open.
    since: Duration,
    closings: u32,
    /// The token and each different letter, for the next connection.
    log: Vec<Vec<u8>>,
    unsent: VecDeque<u8>,
    has_notice: bool,
    was_open: bool,
}

pub struct Outbound {
    key: Key,
    /// How long an open connection may go unanswered. A dial gets a quarter of that, since a loss has
    /// taken the whole already.
    silence: Duration,
    /// By the letters' epoch and the receiver.
    connections: BTreeMap<(u64, u64), Connection>,
}

/// Whether a refusal has come by ICMP, and so from a firewall.
fn is_from_firewall(socket: &Socket) -> bool {
    let flags = libc::MSG_ERRQUEUE | libc::MSG_DONTWAIT;
    let is_tcp = socket.local_addr().is_ok_and(|it| !it.is_unix());
    is_tcp && socket.recv_with_flags(&mut [], flags).is_ok()
}

/// Has ICMP errors kept for [`is_from_firewall`].
fn keep_errors(socket: &Socket, address: &SockAddr) {
    let (level, name) = match address.is_ipv4() {
        true => (libc::IPPROTO_IP, libc::IP_RECVERR),
        false => (libc::IPPROTO_IPV6, libc::IPV6_RECVERR),
    };
    let on: libc::c_int = 1;
    let len = size_of_val(&on) as libc::socklen_t;
    // SAFETY: both options take an int, whose size is passed.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const on).cast(), len) };
}

/// Whether the other host has acknowledged all bytes. On one host they are there once written.
fn is_acknowledged(socket: &Socket, address: &SockAddr) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request fills an int, and leaves it alone if it fails.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    address.is_unix() || bytes == 0
}

impl Connection {
    fn is_delivered(&self) -> bool {
        matches!(&self.state, State::Open(socket)
            if self.unsent.is_empty() && is_acknowledged(socket, &self.address))
    }

    fn dial(&mut self, now: Duration, silence: Duration) -> io::Result<Option<Link>> {
        let socket = open_socket(self.address.domain())?;
        if !self.address.is_unix() {
            keep_errors(&socket, &self.address);
            // A sandbox may lack these. A lost host then shows when its rank is silent.
            let _ = (socket.set_tcp_nodelay(true), keep_alive(&socket, silence));
            let _ = socket.set_tcp_user_timeout(Some(silence.min(Duration::from_secs(1 << 20))));
        }
        self.unsent = self.log.concat().into();
        match socket.connect(&self.address) {
            Err(error) if is_shortage(&error) => Err(error),
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => {
                Ok(self.fail(now, &socket, &error))
            }
            _ => {
                self.state = State::Dialling(socket);
                Ok(None)
            }
        }
    }

    fn fail(&mut self, now: Duration, socket: &Socket, error: &io::Error) -> Option<Link> {
        self.state = State::Pausing(now + PAUSE);
        match error.kind() {
            ErrorKind::ConnectionRefused if !is_from_firewall(socket) => Some(Link::Dead),
            ErrorKind::TimedOut => Some(Link::Unreachable),
            _ => None,
        }
    }

    /// Gives what has become of the receiver, once that is final.
    fn advance(&mut self, now: Duration, silence: Duration) -> io::Result<Option<Link>> {
        if matches!(self.state, State::Pausing(until) if now >= until)
            && let Some(link) = self.dial(now, silence).inspect_err(|_| self.since = now)?
        {
            return Ok(Some(link));
        }
        self.state = match std::mem::replace(&mut self.state, State::Pausing(now)) {
            State::Dialling(socket) => match (socket.peer_addr(), socket.take_error()) {
                (_, Ok(Some(error)) | Err(error)) => return Ok(self.fail(now, &socket, &error)),
                // Dialling a free port of this host can connect the socket to itself.
                (Ok(peer), _) if socket.local_addr().is_ok_and(|own| own == peer) => {
                    return Ok(Some(Link::Dead));
                }
                (Ok(_), _) => State::Open(socket),
                (Err(_), _) => State::Dialling(socket),
            },
            state => state,
        };
        let State::Open(socket) = &self.state else {
            return Ok(None);
        };
        self.since = now;
        let mut exchange = || {
            while !self.unsent.is_empty() {
                let sent = socket.send_with_flags(self.unsent.as_slices().0, libc::MSG_NOSIGNAL)?;
                self.unsent.drain(..sent);
            }
            (&**socket).read(&mut [0])
        };
        use ErrorKind::{BrokenPipe, ConnectionReset, WouldBlock};
        Ok(match exchange().map_err(|it| it.kind()) {
            Err(WouldBlock) => None,
            // Another process has the port now.
            Ok(1..) => Some(Link::Dead),
            Ok(0) | Err(BrokenPipe | ConnectionReset) if self.closings < CLOSINGS => {
                self.state = State::Pausing(now + PAUSE * self.closings);
                self.closings += 1;
                None
            }
            _ => Some(Link::Unreachable),
        })
    }
}

impl Outbound {
    pub fn new(key: Key, silence: Duration) -> Self {
        Self {
            key,
            silence,
            connections: BTreeMap::new(),
        }
    }

    /// Queues a letter. It fails for a card of another version.
    pub fn send(&mut self, now: Duration, Parcel { to, letter }: Parcel) -> Result<(), u64> {
        let address = Card::read(&to.card).ok_or(to.id)?.endpoint.address();
        let connection =
            (self.connections.entry((letter.epoch, to.id))).or_insert_with(|| Connection {
                address,
                state: State::Pausing(now),
                since: now,
                closings: 0,
                log: vec![self.key.token(to.id).into()],
                unsent: VecDeque::new(),
                has_notice: false,
                was_open: false,
            });
        let mut line = serde_json::to_vec(&letter).expect("a letter has no map");
        line.push(b'\n');
        connection.unsent.extend(&line);
        connection.has_notice |= letter.message == Message::Exclude;
        if !connection.log.contains(&line) {
            connection.log.push(line);
        }
        Ok(())
    }

    /// What to wait for, with one entry for each connection that has a socket.
    pub fn watched(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.connections.values().filter_map(|it| {
            let (socket, flags) = match &it.state {
                State::Pausing(_) => return None,
                State::Open(socket) if it.unsent.is_empty() => (socket, PollFlags::IN),
                State::Open(socket) | State::Dialling(socket) => (socket, PollFlags::OUT),
            };
            Some(PollFd::from_borrowed_fd(socket.as_fd(), flags))
        })
    }

    /// Moves all connections on, and notes what becomes of those of `epoch`. The others are closed once
    /// their letters have arrived. Gives how soon this is due again, though there be no event.
    pub fn advance(
        &mut self,
        now: Duration,
        epoch: Option<u64>,
        links: &mut Vec<(u64, Link)>,
    ) -> io::Result<Option<Duration>> {
        let (silence, mut result, mut due) = (self.silence, Ok(()), None);
        self.connections.retain(|&(of, id), connection| {
            let is_current = Some(of) == epoch;
            let link = connection.advance(now, silence).unwrap_or_else(|error| {
                result = Err(error);
                None
            });
            let link =
                link.or((now - connection.since >= silence / 4).then_some(Link::Unreachable));
            if let Some(link) = link {
                links.extend(is_current.then_some((id, link)));
                return false;
            }
            if matches!(connection.state, State::Open(_))
                && !std::mem::replace(&mut connection.was_open, true)
            {
                links.extend(is_current.then_some((id, Link::Reached)));
            }
            let is_awaited = connection.has_notice || !is_current;
            if is_awaited && connection.is_delivered() {
                connection.has_notice = false;
                links.extend(is_current.then_some((id, Link::Notified)));
                return is_current;
            }
            due = match connection.state {
                State::Open(_) if is_awaited => Some(HASTE),
                State::Open(_) => due,
                _ => due.or(Some(PAUSE)),
            };
            true
        });
        result.map(|()| due)
    }

    /// Whether all connections are closed.
    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }
}
