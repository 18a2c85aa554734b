//! The connections on which letters arrive: the receiver's token, then a line of JSON for each.
//!
//! There is no handshake, since a letter must be left with a rank that is frozen.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use alcoll_core::Unshared;
use alcoll_tcp::{Key, is_shortage, keep_alive};
use socket2::{SockRef, Socket};

use crate::door::Door;
use crate::message::Letter;

const TOKEN: usize = 32;
/// Connections that have shown no token, of which the oldest gives way.
const STRANGERS: usize = 256;
/// More than a listener's queue holds, so that only a flood is cut short.
const ACCEPTS: usize = 1 << 16;

struct Connection {
    socket: Unshared<Socket>,
    bytes: Vec<u8>,
    is_member: bool,
}

pub struct Inbound {
    door: Door,
    key: Key,
    id: u64,
    silence: Duration,
    /// The oldest first.
    connections: Vec<Connection>,
}

impl Connection {
    /// Tells whether it stays open.
    fn read(&mut self, key: &Key, id: u64, letters: &mut Vec<Letter>) -> bool {
        if !self.is_member {
            let lacking = (TOKEN - self.bytes.len()) as u64;
            let read = (&*self.socket).take(lacking).read_to_end(&mut self.bytes);
            if self.bytes.len() < TOKEN {
                return read.is_err_and(|it| it.kind() == ErrorKind::WouldBlock);
            } else if !key.accepts(id, &std::mem::take(&mut self.bytes)) {
                // Whoever has dialled is looking for a process that had this port before.
                let _ = self.socket.send_with_flags(b"?", libc::MSG_NOSIGNAL);
                return false;
            }
            self.is_member = true;
        }
        let read = (&*self.socket).read_to_end(&mut self.bytes);
        let whole = self.bytes.iter().rposition(|&it| it == b'\n');
        let lines: Vec<_> = self.bytes.drain(..whole.map_or(0, |it| it + 1)).collect();
        letters.extend(
            serde_json::Deserializer::from_slice(&lines)
                .into_iter()
                .flatten(),
        );
        read.is_err_and(|it| it.kind() == ErrorKind::WouldBlock)
    }
}

impl Inbound {
    /// A sender whose host has been silent for `silence` is forgotten.
    pub fn new(door: Door, key: Key, id: u64, silence: Duration) -> Self {
        Self {
            door,
            key,
            id,
            silence,
            connections: Vec::new(),
        }
    }

    /// The connections, and then the door.
    pub fn watched(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let connections = self.connections.iter().map(|it| it.socket.as_fd());
        connections.chain([self.door.as_fd()])
    }

    /// Reads all that is waiting at the door, and on the connections that are ready.
    pub fn read(
        &mut self,
        is_ready: impl Fn(usize) -> bool,
        letters: &mut Vec<Letter>,
    ) -> io::Result<()> {
        let (key, id, mut index) = (&self.key, self.id, 0..);
        self.connections
            .retain_mut(|it| !index.next().is_some_and(&is_ready) || it.read(key, id, letters));
        for _ in 0..ACCEPTS {
            let flags = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
            let accept = || SockRef::from(&self.door).accept4(flags).map(|it| it.0);
            let socket = match Unshared::open(accept) {
                Ok(socket) => socket,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if is_shortage(&error) && !self.evict(0) => return Err(error),
                // Linux reports a failure of the new connection here.
                Err(_) => continue,
            };
            let mut connection = Connection {
                socket,
                bytes: Vec::new(),
                is_member: false,
            };
            if connection.read(&self.key, id, letters) {
                // A Unix socket needs none.
                let _ = keep_alive(&connection.socket, self.silence);
                self.connections.push(connection);
                self.evict(STRANGERS);
            }
        }
        Ok(())
    }

    /// Closes the oldest stranger, if there are more than `room`.
    fn evict(&mut self, room: usize) -> bool {
        let strangers =
            || (0..self.connections.len()).filter(|&it| !self.connections[it].is_member);
        let oldest = strangers().nth(room).and(strangers().next());
        oldest.map(|it| self.connections.remove(it)).is_some()
    }
}
