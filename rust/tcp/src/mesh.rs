//! This rank's links, which all communicators of a world share. Each is made when first needed.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use alcoll_control::{Transport, TransportProperties};
use alcoll_core::{Error, ErrorKind, Result, Unshared};
use mio::net::TcpListener;
use mio::{Events, Interest, Poll, Token};

use crate::handshake::{Handshake, Key};
use crate::link::Link;

const LISTENER: Token = Token(0);
/// Connections that have not greeted, of which the oldest gives way.
const STRANGERS: usize = 256;
/// How long a connection may take.
const DIAL: Duration = Duration::from_secs(20);
/// A rank whose link has closed may have said goodbye on another that is yet to be read.
const LAST_WORDS: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Peer {
    /// The open links. All bytes go on the first, so that they stay in order.
    links: Vec<Token>,
    /// When and why a link broke.
    broken: Option<(Instant, String)>,
    was_reached: bool,
}

pub struct Mesh {
    poll: Poll,
    events: Option<Events>,
    listener: Unshared<TcpListener>,
    rank: usize,
    key: Key,
    addresses: Vec<SocketAddr>,
    links: HashMap<Token, (Link, Option<usize>)>,
    handshakes: HashMap<Token, Handshake>,
    strangers: VecDeque<Token>,
    last_token: usize,
    peers: HashMap<usize, Peer>,
    /// What waits for a descriptor, by receiver, and whether a connection does. The fault is this
    /// rank's own, so no peer counts as lost for it.
    undialled: HashMap<usize, Vec<u8>>,
    has_unaccepted: bool,
}

pub fn refused(what: &str, error: &io::Error) -> Error {
    Error::new(
        ErrorKind::Backend,
        format!("cannot {what}: {error}. If that is a limit, raise it (ulimit -n)."),
    )
}

impl Mesh {
    pub fn new(
        mut listener: Unshared<TcpListener>,
        rank: usize,
        key: Key,
        addresses: Vec<SocketAddr>,
    ) -> io::Result<Self> {
        let poll = Poll::new()?;
        poll.registry()
            .register(&mut *listener, LISTENER, Interest::READABLE)?;
        let (links, strangers, peers) = Default::default();
        Ok(Self {
            poll,
            events: None,
            listener,
            rank,
            key,
            handshakes: HashMap::new(),
            addresses,
            links,
            strangers,
            last_token: 0,
            peers,
            undialled: HashMap::new(),
            has_unaccepted: false,
        })
    }

    fn add(&mut self, mut link: Link, peer: Option<usize>) -> io::Result<Token> {
        self.last_token += 1;
        let token = Token(self.last_token);
        self.poll.registry().register(
            &mut *link.stream,
            token,
            Interest::READABLE | Interest::WRITABLE,
        )?;
        let handshake = match peer {
            Some(to) => Handshake::dialling(&self.key, [self.rank as u64, to as u64]),
            None => Handshake::accepting(&self.key),
        };
        self.handshakes
            .retain(|token, _| self.links.contains_key(token));
        self.handshakes.insert(token, handshake);
        self.links.insert(token, (link, peer));
        Ok(token)
    }

    fn dial(&mut self, to: usize) -> io::Result<Token> {
        self.add(Link::dial(self.addresses[to])?, Some(to))
    }

    fn accept(&mut self, deliver: &mut dyn FnMut(usize, &[u8])) -> Result<()> {
        loop {
            let token =
                match Link::accept(&self.listener).and_then(|(link, _)| self.add(link, None)) {
                    Ok(token) => token,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                    Err(error) => return Err(refused("accept a connection", &error)),
                };
            self.serve(token, deliver);
            self.strangers.push_back(token);
            self.strangers
                .retain(|token| matches!(self.links.get(token), Some((_, None))));
            if self.strangers.len() > STRANGERS {
                self.strangers
                    .pop_front()
                    .map(|oldest| self.links.remove(&oldest));
            }
        }
    }

    fn serve(&mut self, token: Token, deliver: &mut dyn FnMut(usize, &[u8])) {
        if let Err(error) = self
            .admit(token)
            .and_then(|from| from.map_or(Ok(()), |from| self.converse(token, from, deliver)))
        {
            self.close(token, &error);
        }
    }

    /// The rank at the other end, once that is known. A stranger gets to send only a greeting.
    fn admit(&mut self, token: Token) -> io::Result<Option<usize>> {
        let Some((link, peer)) = self.links.get_mut(&token) else {
            return Ok(None);
        };
        if let Some(handshake) = self.handshakes.get_mut(&token) {
            let Some([from, to]) = handshake.advance(&mut *link.stream)? else {
                return Ok(None);
            };
            self.handshakes.remove(&token);
            if peer.is_none() {
                if to != self.rank as u64 || from >= self.addresses.len() as u64 {
                    return Err(io::ErrorKind::PermissionDenied.into());
                }
                let peer = self.peers.entry(*peer.insert(from as usize)).or_default();
                peer.links.push(token);
            }
        }
        Ok(*peer)
    }

    fn converse(
        &mut self,
        token: Token,
        from: usize,
        deliver: &mut dyn FnMut(usize, &[u8]),
    ) -> io::Result<()> {
        let link = &mut self.links.get_mut(&token).expect("just admitted").0;
        let (flushed, filled) = (link.flush(), link.fill(usize::MAX));
        self.peers.entry(from).or_default().was_reached |= link.is_connected;
        deliver(from, &std::mem::take(&mut link.incoming));
        flushed.and(filled)
    }

    fn close(&mut self, token: Token, reason: &io::Error) {
        if let Some((_, Some(rank))) = self.links.remove(&token) {
            let peer = self.peers.entry(rank).or_default();
            peer.links.retain(|&open| open != token);
            peer.broken
                .get_or_insert_with(|| (Instant::now(), reason.to_string()));
        }
    }
}

impl Transport for Mesh {
    fn properties(&self) -> TransportProperties {
        TransportProperties::default()
    }

    fn write(&mut self, to: usize, bytes: &[u8]) {
        if let Some(waiting) = self.undialled.get_mut(&to) {
            return waiting.extend(bytes);
        }
        let peer = self.peers.entry(to).or_default();
        let token = match peer.links.first() {
            _ if peer.broken.is_some() => return,
            Some(&token) => token,
            None => match self.dial(to) {
                Ok(token) => {
                    self.peers.entry(to).or_default().links.push(token);
                    token
                }
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    return drop(self.undialled.insert(to, bytes.to_vec()));
                }
                Err(error) => {
                    return self.peers.entry(to).or_default().broken =
                        Some((Instant::now(), error.to_string()));
                }
            },
        };
        let link = &mut self
            .links
            .get_mut(&token)
            .expect("a peer's links are open")
            .0;
        link.outgoing.extend(bytes);
        // A failure comes again as an event, after what is left to read.
        if link.is_connected {
            let _ = link.flush();
        }
    }

    fn backlog(&mut self, to: usize) -> usize {
        match self.peers.get(&to) {
            Some(peer) if peer.broken.is_some() => usize::MAX,
            _ if self.undialled.contains_key(&to) => usize::MAX,
            peer => (peer.and_then(|peer| peer.links.first()))
                .map_or(0, |first| self.links[first].0.backlog()),
        }
    }

    fn loss(&mut self, rank: usize) -> Option<String> {
        let first = *self.peers.get(&rank)?.links.first().unwrap_or(&LISTENER);
        if self
            .links
            .get_mut(&first)
            .is_some_and(|(link, _)| !link.is_connected && link.age.elapsed() > DIAL)
        {
            self.close(first, &io::ErrorKind::TimedOut.into());
        }
        let Peer {
            broken,
            was_reached,
            ..
        } = &self.peers[&rank];
        let (_, reason) = broken
            .as_ref()
            .filter(|(since, _)| since.elapsed() >= LAST_WORDS)?;
        let address = self.addresses[rank];
        Some(if *was_reached {
            format!(
                "died, or its link to {address} broke ({reason}). Look at its output, and for the out-of-memory killer in dmesg."
            )
        } else {
            format!(
                "cannot be reached at {address} ({reason}). It has ended, or a firewall is in the way."
            )
        })
    }

    fn poll(&mut self, deliver: &mut dyn FnMut(usize, &[u8])) -> Result<bool> {
        let mut events = self
            .events
            .take()
            .unwrap_or_else(|| Events::with_capacity(1024));
        match self.poll.poll(&mut events, Some(Duration::ZERO)) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                return Err(refused("poll the sockets", &error));
            }
            _ => (),
        }
        for event in &events {
            match event.token() {
                LISTENER => self.has_unaccepted = true,
                token => self.serve(token, deliver),
            }
        }
        self.events = Some(events);
        if self.has_unaccepted {
            self.accept(deliver)?;
            self.has_unaccepted = false;
        }
        for (to, bytes) in std::mem::take(&mut self.undialled) {
            self.write(to, &bytes);
        }
        match self.undialled.is_empty() {
            true => Ok(false),
            false => Err(refused(
                "open a connection",
                &io::Error::from_raw_os_error(libc::EMFILE),
            )),
        }
    }
}
