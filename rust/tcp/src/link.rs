//! A connection that never blocks, with what is yet to be sent and what is yet to be understood.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};

use alcoll_core::Unshared;
use mio::net::{TcpListener, TcpStream};

pub struct Link {
    /// A forked child that kept it would hide this rank's death from its peers.
    pub stream: Unshared<TcpStream>,
    pub incoming: Vec<u8>,
    pub outgoing: VecDeque<u8>,
    pub is_connected: bool,
}

fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

impl Link {
    pub fn dial(address: SocketAddr) -> io::Result<Self> {
        Unshared::open(|| TcpStream::connect(address)).map(Self::new)
    }

    /// With where it comes from.
    pub fn accept(listener: &TcpListener) -> io::Result<(Self, IpAddr)> {
        let mut ip = None;
        let accept = || {
            listener
                .accept()
                .map(|(stream, from)| (ip = Some(from.ip()), stream).1)
        };
        let link = Self::new(Unshared::open(accept)?);
        Ok((link, ip.expect("set with the stream").to_canonical()))
    }

    pub fn new(stream: Unshared<TcpStream>) -> Self {
        // Without it a step is only slower.
        let _ = stream.set_nodelay(true);
        Self {
            stream,
            incoming: Vec::new(),
            outgoing: VecDeque::new(),
            is_connected: false,
        }
    }

    /// Sends what the socket takes.
    pub fn flush(&mut self) -> io::Result<()> {
        let socket = &mut *self.stream;
        if !self.is_connected {
            socket.take_error()?.map_or(Ok(()), Err)?;
            self.is_connected = socket.peer_addr().is_ok();
        }
        while self.is_connected && !self.outgoing.is_empty() {
            let Some(sent) = unless_blocked(socket.write(self.outgoing.as_slices().0))? else {
                break;
            };
            self.outgoing.drain(..sent);
        }
        Ok(())
    }

    /// Takes in what has arrived, until `limit` bytes are waiting. The end of the stream is an error.
    pub fn fill(&mut self, limit: usize) -> io::Result<()> {
        let mut chunk = [0; 16 << 10];
        while self.incoming.len() < limit {
            let room = chunk.len().min(limit - self.incoming.len());
            match unless_blocked(self.stream.read(&mut chunk[..room]))? {
                None => break,
                Some(0) => {
                    return Err(io::Error::new(
                        ErrorKind::UnexpectedEof,
                        "the connection was closed",
                    ));
                }
                Some(len) => self.incoming.extend(&chunk[..len]),
            }
        }
        Ok(())
    }
}
