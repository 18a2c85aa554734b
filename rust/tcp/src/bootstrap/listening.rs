//! Listening sockets, and the ports that they may have.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};

use alcoll_core::{Result, Unshared, bail, random};
use mio::net::TcpListener;
use socket2::{Domain, Socket, Type};

use super::Address;
use crate::mesh::{is_shortage, refused};

/// All ranks may dial at once. The system lowers this to its own limit.
const BACKLOG: i32 = 65535;

/// The ports that alcoll may choose from.
#[derive(Clone, Debug, Default)]
pub struct Ports(Option<RangeInclusive<u16>>);

impl Ports {
    /// Reads `ALCOLL_PORTS`.
    pub fn from_environment() -> Result<Self> {
        Self::parse(
            &std::env::var_os("ALCOLL_PORTS")
                .unwrap_or_default()
                .to_string_lossy(),
        )
    }

    pub(super) fn parse(text: &str) -> Result<Self> {
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        match (low.trim().parse(), high.trim().parse()) {
            _ if text.trim().is_empty() => Ok(Self(None)),
            (Ok(low @ 1..), Ok(high)) if low <= high => Ok(Self(Some(low..=high))),
            _ => bail!(
                Value,
                "ALCOLL_PORTS is {text:?}. Set it to a range of ports from 1 to 65535, such as 50000-50099."
            ),
        }
    }

    /// The port that follows from `seed`, for ranks that must agree on one without a word.
    pub fn derive(&self, seed: u64) -> u16 {
        // Below those that Linux gives to outgoing connections.
        let range = self.0.clone().unwrap_or(20000..=29999);
        range.start() + (seed % range.len() as u64) as u16
    }
}

/// A socket that listens, and never blocks.
pub struct Listener {
    socket: Unshared<TcpListener>,
    /// The port that it has.
    pub port: u16,
}

impl Listener {
    /// On `address`'s port. It is on every interface, unless `address` is loopback.
    pub fn at(address: &Address) -> Result<Self> {
        Self::open(address, address.port).or_else(|error| {
            if is_shortage(&error) {
                return Err(refused("listen", &error));
            }
            bail!(
                Backend,
                "rank 0 cannot listen at {address}: {error}. Give each job a free port of its own (MASTER_PORT)."
            )
        })
    }

    /// The same on any free one of `ports`, other than `address`'s.
    pub fn beside(address: &Address, ports: &Ports) -> Result<Self> {
        let Some(range) = &ports.0 else {
            return Self::open(address, 0).map_err(|error| refused("listen", &error));
        };
        // From a random one on, so that a host's ranks seldom try the same.
        let first = ports.derive(random());
        let all = (first..=*range.end()).chain(*range.start()..first);
        let mut reason = io::Error::from(ErrorKind::AddrInUse);
        for port in all.filter(|&port| port != address.port) {
            match Self::open(address, port) {
                Ok(listener) => return Ok(listener),
                Err(error) => reason = error,
            }
        }
        bail!(
            Backend,
            "cannot listen on any port of ALCOLL_PORTS={}-{}: {reason}. A host needs two for each of its ranks, and one more.",
            range.start(),
            range.end()
        )
    }

    fn open(address: &Address, port: u16) -> io::Result<Self> {
        let open = |ip: IpAddr| {
            Unshared::open(|| {
                let address = SocketAddr::new(ip, port);
                let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
                if ip == Ipv6Addr::UNSPECIFIED {
                    socket.set_only_v6(false)?;
                }
                socket.set_reuse_address(true)?;
                socket.set_nonblocking(true)?;
                socket.bind(&address.into())?;
                socket.listen(BACKLOG)?;
                io::Result::Ok(TcpListener::from_std(socket.into()))
            })
        };
        let socket = match address.loopback() {
            Some(ip) => open(ip),
            None => open(Ipv6Addr::UNSPECIFIED.into()).or_else(|error| match error.kind() {
                ErrorKind::AddrInUse => Err(error),
                _ => open(Ipv4Addr::UNSPECIFIED.into()),
            }),
        }?;
        let port = socket.local_addr()?.port();
        Ok(Self { socket, port })
    }

    pub(super) fn accept(&self) -> io::Result<Unshared<mio::net::TcpStream>> {
        Unshared::open(|| self.socket.accept().map(|(stream, _)| stream))
    }

    /// Another descriptor of the same socket, which keeps the port from one world to the next.
    pub fn duplicate(&self) -> Result<Self> {
        let socket = Unshared::open(|| {
            let copy = socket2::SockRef::from(&*self.socket).try_clone()?;
            io::Result::Ok(TcpListener::from_std(copy.into()))
        });
        let socket = socket.map_err(|error| refused("listen", &error))?;
        Ok(Self { socket, ..*self })
    }

    pub(crate) fn into_inner(self) -> Unshared<TcpListener> {
        self.socket
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
