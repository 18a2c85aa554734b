//! The connection to one rank, from before it is made until after it has ended.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use alcoll_core::Unshared;
use mio::event::Event;
use mio::net::TcpStream;

use super::liveness::Silence;
use super::mux::Mux;

/// A dial that has failed may have crossed a connection that has the rank's goodbye.
const LAST_WORDS: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Link {
    pub mux: Mux,
    /// A forked child that kept it would hide this rank's death from its peers.
    socket: Option<(Unshared<TcpStream>, Silence)>,
    is_readable: bool,
    is_writable: bool,
    /// Whether the end of the stream, or an error, is behind what is left to read.
    is_ending: bool,
    /// What a failed write has taken from the socket.
    error: Option<io::Error>,
    /// How much of the wire is known to have left this host.
    sent: u64,
    was_reached: bool,
    /// Since when and why nothing more is written.
    broken: Option<(Instant, io::Error)>,
}

/// The bytes in one of the system's queues for a socket.
fn queued(socket: &TcpStream, request: libc::Ioctl) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: both requests that come here fill an int, and leave it alone if they fail.
    unsafe { libc::ioctl(socket.as_raw_fd(), request, &mut bytes) };
    bytes as u64
}

impl Link {
    pub fn connect(&mut self, outcome: io::Result<Unshared<TcpStream>>) {
        match outcome {
            Ok(socket) => {
                (self.socket, self.was_reached) =
                    (Some((socket, Silence::new())), self.broken.is_none())
            }
            Err(error) => self.end(error),
        }
    }

    pub fn end(&mut self, error: io::Error) {
        self.sent();
        self.socket = None;
        let reason = self.error.take().unwrap_or(error);
        self.broken.get_or_insert((Instant::now(), reason));
    }

    pub fn wake(&mut self, event: &Event) {
        self.is_ending |= event.is_read_closed() || event.is_error();
        self.is_readable |= event.is_readable();
        self.is_writable |= event.is_writable();
    }

    /// Sends bytes of the control plane. Tells whether it can go on without an event.
    pub fn write(&mut self, bytes: &[u8]) -> bool {
        if self.broken.is_none() {
            self.mux.push(bytes);
            self.flush();
        }
        self.is_active()
    }

    /// Whether bytes are waiting that a later poll could send.
    pub fn has_queued(&self) -> bool {
        self.broken.is_none() && self.mux.has_output()
    }

    /// The same, or whether the other host has yet to acknowledge any.
    pub fn is_delivering(&self) -> bool {
        self.has_queued()
            || (self.socket.iter()).any(|(socket, _)| queued(socket, libc::TIOCOUTQ) > 0)
    }

    fn may_write(&self) -> bool {
        self.is_writable && self.has_queued() && !self.is_ending
    }

    fn flush(&mut self) {
        if self.may_write()
            && let Some((socket, _)) = &mut self.socket
        {
            match self.mux.write(&mut **socket) {
                Ok(has_room) => self.is_writable = has_room,
                Err(error) => (self.error, self.is_ending) = (Some(error), true),
            }
        }
    }

    fn may_read(&self) -> bool {
        self.is_readable || self.is_ending || self.mux.has_staged()
    }

    fn is_active(&self) -> bool {
        self.socket.is_some() && (self.may_read() || self.may_write())
    }

    /// Writes and reads. Tells whether it can go on without an event.
    pub fn pump(&mut self) -> bool {
        self.flush();
        if self.may_read()
            && let Some((socket, _)) = &mut self.socket
        {
            match self.mux.read(&mut **socket) {
                Ok(has_more) => self.is_readable = has_more,
                Err(error) => self.end(error),
            }
        }
        self.is_active()
    }

    /// How much of the wire has left this host. A reset discards what the system still holds.
    pub fn sent(&mut self) -> u64 {
        if let Some((socket, _)) = self
            .socket
            .as_ref()
            .filter(|_| self.sent < self.mux.written())
        {
            self.sent = self
                .mux
                .written()
                .saturating_sub(queued(socket, libc::SIOCOUTQNSD as _));
        }
        self.sent
    }

    /// See [`Transport::backlog`](alcoll_control::Transport::backlog).
    pub fn backlog(&mut self) -> usize {
        let sent = self.sent();
        match self.broken {
            Some(_) => usize::MAX,
            None => self.mux.backlog(sent),
        }
    }

    /// Whether it has ended, or was never made, because the other host did not answer.
    pub fn is_unanswered(&self) -> bool {
        use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        let reason = self.broken.as_ref().map(|(_, reason)| reason.kind());
        matches!(
            reason,
            Some(TimedOut | HostUnreachable | NetworkUnreachable)
        )
    }

    /// The same for one that was made.
    pub fn is_cut(&self) -> bool {
        self.was_reached && self.is_unanswered()
    }

    /// Completes "rank 3 ...", if the rank is beyond reach.
    pub fn loss(&mut self, address: SocketAddr, limit: Duration) -> Option<String> {
        let silence = (self.socket.as_mut()).map(|(socket, silence)| silence.measure(&**socket));
        if silence.is_some_and(|silence| silence > limit) {
            self.end(io::ErrorKind::TimedOut.into());
        }
        let (_, reason) =
            (self.broken.as_ref()).filter(|(since, _)| since.elapsed() >= LAST_WORDS)?;
        Some(match (self.was_reached, self.is_cut()) {
            (false, _) => format!(
                "cannot be reached at {address} ({reason}). It has ended, or a firewall is in the way."
            ),
            (_, true) => format!(
                "is cut off: nothing has come from {} for {} s. That host or the network is down. Raise ALCOLL_LINK_TIMEOUT if such a pause is normal there.",
                address.ip(),
                limit.as_secs_f64()
            ),
            _ => format!(
                "died, or its link to {address} broke ({reason}). Look at its output, and for the out-of-memory killer in dmesg."
            ),
        })
    }
}
