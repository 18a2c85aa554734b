//! A connection of the meeting: a handshake, then messages.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use alcoll_core::{Unshared, link_timeout};
use mio::net::TcpStream;
use socket2::{SockRef, TcpKeepalive};

use super::message::{Inbox, Message};
use crate::handshake::{Handshake, Key};

pub struct Connection {
    stream: Unshared<TcpStream>,
    handshake: Handshake,
    inbox: Inbox,
    outgoing: VecDeque<u8>,
    /// This end's address.
    pub own: SocketAddr,
    /// The other end's.
    pub peer: SocketAddr,
}

/// So that a host which is lost while ranks wait for each other shows as soon as it would later.
fn keepalive() -> TcpKeepalive {
    let seconds = link_timeout().map_or(0, |limit| limit.as_secs() / 4);
    let interval = Duration::from_secs(seconds.clamp(1, i16::MAX as u64));
    TcpKeepalive::new()
        .with_time(interval)
        .with_interval(interval)
        .with_retries(3)
}

impl Connection {
    pub fn dial(peer: SocketAddr, key: &Key, claim: [u64; 2]) -> io::Result<Self> {
        let stream = Unshared::open(|| TcpStream::connect(peer))?;
        let this = Self::new(stream, peer, Handshake::dialling(key, claim))?;
        // Dialling a free port of this host can connect the socket to itself.
        if this.own.port() == peer.port() && this.is_connected() && this.is_within_host() {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        Ok(this)
    }

    pub fn accepted(stream: Unshared<TcpStream>, key: &Key) -> io::Result<Self> {
        let peer = stream.peer_addr()?;
        Self::new(stream, peer, Handshake::accepting(key))
    }

    fn new(
        stream: Unshared<TcpStream>,
        peer: SocketAddr,
        handshake: Handshake,
    ) -> io::Result<Self> {
        // It works without these, only less promptly.
        let _ = stream.set_nodelay(true);
        let _ = SockRef::from(&*stream).set_tcp_keepalive(&keepalive());
        Ok(Self {
            own: stream.local_addr()?,
            peer,
            stream,
            handshake,
            inbox: Inbox::default(),
            outgoing: VecDeque::new(),
        })
    }

    pub fn is_connected(&self) -> bool {
        self.stream.peer_addr().is_ok()
    }

    pub fn peer_ip(&self) -> IpAddr {
        self.peer.ip().to_canonical()
    }

    pub fn own_ip(&self) -> IpAddr {
        self.own.ip().to_canonical()
    }

    pub fn is_within_host(&self) -> bool {
        self.own_ip().is_loopback() || self.own_ip() == self.peer_ip()
    }

    /// Gives the dialler's claim once both ends have proved the secret. Messages come only then.
    pub fn prove(&mut self) -> io::Result<Option<[u64; 2]>> {
        self.handshake.advance(&mut *self.stream)
    }

    /// What the socket does not take now goes with later calls. A failure shows in `receive`.
    pub fn send(&mut self, frame: &[u8]) {
        self.outgoing.extend(frame);
        self.flush();
    }

    /// Whether nothing is left to do.
    pub fn flush(&mut self) -> bool {
        while !self.outgoing.is_empty() {
            match self.stream.write(self.outgoing.as_slices().0) {
                Ok(sent) => drop(self.outgoing.drain(..sent)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(_) => self.outgoing.clear(),
            }
        }
        true
    }

    pub fn receive(&mut self, limit: usize) -> io::Result<Option<Message>> {
        self.flush();
        self.inbox.receive(&mut *self.stream, limit)
    }
}
