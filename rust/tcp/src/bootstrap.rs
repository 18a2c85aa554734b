//! How ranks learn each other's addresses: each tells rank 0 its own, and gets all of them back.
//!
//! Anyone may connect to rank 0 meanwhile. It reads one hello of fixed size from each, and answers
//! with the addresses only if that names its job.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use alcoll_control::{Transport, TransportStartup, words};
use alcoll_core::{
    Error, ErrorKind, Result, Stopwatch, Unshared, Work, bail, lock, mix_text, poll, random,
};
use mio::net::TcpListener;

use crate::handshake::Key;
use crate::link::Link;
use crate::mesh::{Mesh, refused};

#[cfg(test)]
mod fuzz;

const MAGIC: u64 = u64::from_le_bytes(*b"alcoll\0\x01");
/// The magic, the job, its settings, the rank and the rank's port.
const HELLO: usize = 5 * 8;
/// The magic, the verdict and the secret; then an entry for each rank, or the text of a failure.
const REPLY: usize = 4 * 8;
const ENTRY: usize = 16 + 2;
const TEXT: usize = 2048;
const WELCOME: u64 = 0;
const OTHER_JOB: u64 = 1;
const FAILED: u64 = 2;
const TIMED_OUT: u64 = 3;

/// Connections that have not said hello, of which the oldest gives way.
const STRANGERS: usize = 256;
/// How long an address may be unreachable, since a host's network can be just coming up. One that
/// refuses is tried until the timeout: rank 0 may be late.
const UNREACHABLE: Duration = Duration::from_secs(5);
const REDIAL: Duration = Duration::from_millis(50);

/// Where rank 0 waits for the others.
pub struct Rendezvous {
    /// How the user knows it, for messages.
    pub name: String,
    /// All of its addresses.
    pub addresses: Vec<SocketAddr>,
    /// Text that the job's ranks share, and no other job's that might come here.
    pub key: String,
    /// On rank 0, the socket.
    pub listener: Option<std::net::TcpListener>,
}

/// Start-up for ranks on several hosts without MPI.
pub struct TcpStartup {
    name: String,
    addresses: Vec<SocketAddr>,
    job: u64,
    settings: u64,
    rank: usize,
    size: usize,
    door: Mutex<Option<Unshared<TcpListener>>>,
    /// The ranks that rank 0 has met, with their addresses.
    guests: Mutex<Vec<Option<(Link, SocketAddr)>>>,
}

fn reply(verdict: u64, secret: [u64; 2]) -> Vec<u8> {
    [MAGIC, verdict, secret[0], secret[1]]
        .map(u64::to_le_bytes)
        .concat()
}

fn turn_away(mut link: Link, verdict: u64, text: &str) {
    link.outgoing.extend(
        reply(verdict, [0; 2])
            .into_iter()
            .chain(text.bytes().take(TEXT)),
    );
    let _ = link.flush();
}

impl TcpStartup {
    /// `settings` is text that must be the same on all ranks.
    pub fn new(
        rendezvous: Rendezvous,
        rank: usize,
        size: usize,
        checks: bool,
        settings: &str,
    ) -> Result<Self> {
        let door = rendezvous.listener.map(|listener| {
            listener
                .set_nonblocking(true)
                .map(|()| Unshared::new(TcpListener::from_std(listener)))
        });
        Ok(Self {
            name: rendezvous.name,
            addresses: rendezvous.addresses,
            job: mix_text(size as u64, &rendezvous.key),
            settings: mix_text(mix_text(checks.into(), env!("CARGO_PKG_VERSION")), settings),
            rank,
            size,
            door: door
                .transpose()
                .map_err(|error| refused("listen", &error))?
                .into(),
            guests: Mutex::default(),
        })
    }

    async fn start(&self) -> Result<Box<dyn Transport>> {
        let any = |ip: IpAddr| TcpListener::bind(SocketAddr::new(ip, 0));
        // The first takes IPv4 too.
        let listener =
            any(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| any(Ipv4Addr::UNSPECIFIED.into()));
        let (port, listener) = listener
            .and_then(|listener| Ok((listener.local_addr()?.port(), Unshared::new(listener))))
            .map_err(|error| refused("listen", &error))?;
        let (secret, addresses) = if self.rank == 0 {
            self.host(port).await?
        } else {
            self.visit(port).await?
        };
        let key = Key::new(secret.map(u64::to_le_bytes).as_flattened(), "");
        let mesh = Mesh::new(listener, self.rank, key, addresses)
            .map_err(|error| refused("watch sockets", &error))?;
        Ok(Box::new(mesh))
    }

    /// Rank 0's part.
    async fn host(&self, port: u16) -> Result<([u64; 2], Vec<SocketAddr>)> {
        let door = lock(&self.door).take().expect("rank 0 has the listener");
        *lock(&self.guests) = (0..self.size).map(|_| None).collect();
        let mut strangers = VecDeque::new();
        poll::until(|cx| {
            let guests = &mut *lock(&self.guests);
            let missing = |guests: &[Option<_>]| {
                (1..self.size)
                    .filter(|&rank| guests[rank].is_none())
                    .collect::<Vec<_>>()
            };
            if let Err(error) = self.receive_guests(&door, &mut strangers, guests) {
                return Some(Err(error));
            } else if cx.is_audit() {
                cx.awaits(missing(guests));
                let mut gone = guests.iter_mut().map(|guest| {
                    guest
                        .as_mut()
                        .is_some_and(|(link, _)| link.fill(HELLO + 1).is_err())
                });
                if let Some(rank) = gone.position(|is_gone| is_gone) {
                    return Some(Err(Error::new(
                        ErrorKind::Peer,
                        format!("rank {rank} went away at start-up. Look at its output."),
                    )));
                }
            }
            missing(guests).is_empty().then_some(Ok(()))
        })
        .await?;
        drop((door, strangers));

        let secret = [random(), random()];
        let guests: Vec<_> = std::mem::take(&mut *lock(&self.guests))
            .into_iter()
            .flatten()
            .collect();
        let own = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), port);
        let addresses: Vec<_> = [own]
            .into_iter()
            .chain(guests.iter().map(|(_, address)| *address))
            .collect();
        let mut answer = reply(WELCOME, secret);
        for address in &addresses {
            let ip = match address.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            answer.extend(ip.octets().into_iter().chain(address.port().to_le_bytes()));
        }
        // One at a time, since a copy for each would grow with the square of the ranks.
        for (rank, (mut link, _)) in (1..).zip(guests) {
            link.outgoing.extend(&answer);
            poll::until(|cx| {
                cx.is_audit().then(|| cx.awaits([rank]));
                // The first collective finds a rank that has gone.
                (link.flush().is_err() || link.outgoing.is_empty()).then_some(())
            })
            .await;
        }
        Ok((secret, addresses))
    }

    fn receive_guests(
        &self,
        door: &TcpListener,
        strangers: &mut VecDeque<(Link, IpAddr)>,
        guests: &mut [Option<(Link, SocketAddr)>],
    ) -> Result<()> {
        for _ in 0..STRANGERS / 4 {
            match Link::accept(door) {
                Ok(stranger) => strangers.push_back(stranger),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => (),
                Err(error) => return Err(refused("accept a connection", &error)),
            }
        }
        for (mut link, ip) in std::mem::take(strangers) {
            if link.fill(HELLO).is_err() {
                continue;
            }
            let Some([magic, job, settings, rank, port]) = words(&link.incoming) else {
                strangers.push_back((link, ip));
                continue;
            };
            let place = guests
                .get_mut(rank as usize)
                .filter(|_| rank > 0 && job == self.job);
            match place {
                _ if magic != MAGIC => (),
                None => turn_away(link, OTHER_JOB, ""),
                Some(Some(_)) => turn_away(
                    link,
                    FAILED,
                    &format!(
                        "another process is rank {rank} already. Give each its own RANK, and each job its own MASTER_PORT."
                    ),
                ),
                Some(place) => {
                    *place = Some((link, SocketAddr::new(ip, port as u16)));
                    if settings != self.settings {
                        bail!(
                            Backend,
                            "ranks 0 and {rank} differ in ALCOLL_CHECK, in their version of alcoll, or in whether oneCCL loads. Make those the same on every host."
                        );
                    }
                }
            }
        }
        strangers.drain(..strangers.len().saturating_sub(STRANGERS));
        Ok(())
    }

    /// Connects to the first of rank 0's addresses that answers.
    async fn dial(&self) -> Result<(Link, IpAddr)> {
        let mut attempts: Vec<(SocketAddr, Option<Link>)> = self
            .addresses
            .iter()
            .map(|&address| (address, None))
            .collect();
        let (mut dialled_at, mut silence, mut reason) =
            (None::<Instant>, Stopwatch::start(), "no answer".to_owned());
        poll::until(|cx| {
            cx.is_audit().then(|| cx.awaits([0]));
            let is_due = dialled_at.is_none_or(|at| at.elapsed() >= REDIAL);
            for (address, attempt) in &mut attempts {
                let mut advance = || {
                    if attempt.is_none() && is_due {
                        dialled_at = Some(Instant::now());
                        *attempt = Some(Link::dial(*address)?);
                    }
                    attempt.as_mut().map_or(Ok(()), Link::flush)
                };
                match advance() {
                    Ok(()) => (),
                    Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => (silence, *attempt) = (Stopwatch::start(), None),
                    Err(error) => (reason, *attempt) = (error.to_string(), None),
                }
                // Dialling a free port of this host can connect the socket to itself.
                let is_own = |link: &mut Link| link.stream.local_addr().is_ok_and(|own| own == *address);
                attempt.take_if(is_own);
                if let Some(link) = attempt.take_if(|link| link.is_connected) {
                    return Some(Ok((link, address.ip())));
                }
            }
            // A busy listener drops connections for a while, which looks like silence.
            let limit = if reason == "no answer" { 3 * UNREACHABLE } else { UNREACHABLE };
            (silence.elapsed() >= limit).then(|| {
                let addresses: Vec<_> = self.addresses.iter().map(SocketAddr::to_string).collect();
                let text = format!("rank {} cannot reach rank 0 at {} ({}): {reason}. Check the address, and that no firewall is in the way.", self.rank, self.name, addresses.join(", "));
                Err(Error::new(ErrorKind::Backend, text))
            })
        })
        .await
    }

    /// The other ranks' part.
    async fn visit(&self, port: u16) -> Result<([u64; 2], Vec<SocketAddr>)> {
        let (mut link, first) = self.dial().await?;
        link.outgoing.extend(
            [
                MAGIC,
                self.job,
                self.settings,
                self.rank as u64,
                port.into(),
            ]
            .map(u64::to_le_bytes)
            .as_flattened(),
        );
        let whole = REPLY + (self.size * ENTRY).max(TEXT);
        poll::until(|cx| {
            cx.is_audit().then(|| cx.awaits([0]));
            let has_ended = link.flush().and(link.fill(whole)).is_err();
            let is_foreign = words(&link.incoming).is_some_and(|[magic]| magic != MAGIC);
            (has_ended || is_foreign || link.incoming.len() == whole).then_some(())
        })
        .await;
        self.read_reply(&link.incoming, first)
    }

    /// The secret and the addresses in what rank 0 sent from `first`.
    fn read_reply(&self, reply: &[u8], first: IpAddr) -> Result<([u64; 2], Vec<SocketAddr>)> {
        let (name, rest) = (&self.name, reply.get(REPLY..).unwrap_or_default());
        match words(reply) {
            Some([MAGIC, WELCOME, high, low]) if rest.len() == self.size * ENTRY => {
                let address = |entry: &[u8; ENTRY]| {
                    let ip = IpAddr::from(*entry.first_chunk::<16>().expect("in the entry"))
                        .to_canonical();
                    // What rank 0 saw as its own host is the address that this rank dialled.
                    SocketAddr::new(
                        if ip.is_loopback() { first } else { ip },
                        u16::from_le_bytes([entry[16], entry[17]]),
                    )
                };
                Ok((
                    [high, low],
                    rest.as_chunks().0.iter().map(address).collect(),
                ))
            }
            Some([MAGIC, OTHER_JOB, ..]) => bail!(
                Backend,
                "another job, or one of another size, is starting at {name}. Give each job its own MASTER_PORT, and all its ranks one WORLD_SIZE."
            ),
            Some([MAGIC, TIMED_OUT, ..]) => bail!(Timeout, "{}", String::from_utf8_lossy(rest)),
            Some([MAGIC, FAILED, ..]) => bail!(Peer, "{}", String::from_utf8_lossy(rest)),
            _ => bail!(
                Peer,
                "rank 0 went away at start-up, or another program listens at {name}. Look at its output, or choose another MASTER_PORT."
            ),
        }
    }
}

impl TransportStartup for TcpStartup {
    fn connect(&self) -> Work<'_, Box<dyn Transport>> {
        Box::pin(self.start())
    }

    fn abandon(&self, failure: &Error) {
        let verdict = if failure.kind() == ErrorKind::Timeout {
            TIMED_OUT
        } else {
            FAILED
        };
        let text = failure.relayed_by(0, &[]).to_string();
        std::mem::take(&mut *lock(&self.guests))
            .into_iter()
            .flatten()
            .for_each(|(link, _)| turn_away(link, verdict, &text));
    }
}
