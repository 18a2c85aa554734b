//! Rank 0's address as the user gives it, and what it resolves to.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How often a name is looked up while it is wanted. A pod's appears late, and can move.
const LOOK_AGAIN: Duration = Duration::from_millis(500);
/// The most bytes that DNS allows in a name.
const LONGEST_NAME: usize = 253;

/// A host and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    host: String,
    /// 0 for one that is yet to be chosen.
    pub port: u16,
}

impl Address {
    /// `host` is a name or an IP address, with or without brackets. `None` if it can be neither.
    pub fn new(host: &str, port: u16) -> Option<Self> {
        let host = host.trim();
        let bare = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        let host = bare.unwrap_or(host);
        let is_name = |text: &str| {
            let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
            (1..=LONGEST_NAME).contains(&text.len()) && text.bytes().all(is_allowed)
        };
        let is_v6 = |text: &str| text.parse::<Ipv6Addr>().is_ok();
        let is_valid = match host.split_once('%') {
            Some((ip, zone)) => is_v6(ip) && is_name(zone),
            None => is_v6(host) || is_name(host),
        };
        let host = host.to_owned();
        is_valid.then_some(Self { host, port })
    }

    /// Reads `host:port`, in which an IPv6 address has brackets.
    pub fn parse(text: &str) -> Option<Self> {
        let (host, port) = text.trim().rsplit_once(':')?;
        let port = port.parse().ok().filter(|&port| port > 0)?;
        Self::new(host, port).filter(|_| host.starts_with('[') || !host.contains(':'))
    }

    /// The name or IP address.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The loopback address that the user has named, if any. No resolver is asked: a host's own
    /// name often stands for 127.0.1.1 there, and for its real address everywhere else.
    pub fn loopback(&self) -> Option<IpAddr> {
        let name = self.host.trim_end_matches('.').to_ascii_lowercase();
        match name.as_str() {
            "localhost" | "localhost.localdomain" | "localhost4" => {
                Some(Ipv4Addr::LOCALHOST.into())
            }
            "ip6-localhost" | "ip6-loopback" | "localhost6" => Some(Ipv6Addr::LOCALHOST.into()),
            _ if name.ends_with(".localhost") => Some(Ipv4Addr::LOCALHOST.into()),
            _ => {
                (name.parse().ok().map(|ip: IpAddr| ip.to_canonical())).filter(IpAddr::is_loopback)
            }
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(out, "[{}]:{}", self.host, self.port),
            false => write!(out, "{}:{}", self.host, self.port),
        }
    }
}

/// This host's address on the route to `peer`. Nothing is sent.
pub fn source_towards(mut peer: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr = match peer {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    peer.set_port(peer.port().max(1));
    let probe = UdpSocket::bind((any, 0)).ok()?;
    probe.connect(peer).ok()?;
    Some(probe.local_addr().ok()?.ip().to_canonical())
}

/// One of the addresses of a name.
#[derive(Clone, Copy)]
pub struct Target {
    pub address: SocketAddr,
    /// Whether it is this host's.
    pub is_here: bool,
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        let is_own = |own: IpAddr| own.is_loopback() || own == address.ip().to_canonical();
        let is_here = source_towards(address).is_some_and(is_own);
        Self { address, is_here }
    }
}

type Found = Result<Vec<Target>, String>;

/// Resolves a name again and again, on a thread, since a resolver can block for many seconds.
pub struct Lookup {
    address: Address,
    asking: Option<JoinHandle<Found>>,
    /// When to ask next. Never for an IP address.
    due: Option<Instant>,
    /// The last addresses that there were, or else why there are none.
    pub found: Option<Found>,
}

impl Lookup {
    pub fn new(address: &Address) -> Self {
        let ip = address.loopback().or_else(|| address.host.parse().ok());
        Self {
            address: address.clone(),
            asking: None,
            due: ip.is_none().then(Instant::now),
            found: ip.map(|ip| Ok(vec![SocketAddr::new(ip, address.port).into()])),
        }
    }

    pub fn step(&mut self) {
        let answer = if let Some(thread) = self.asking.take_if(|it| it.is_finished()) {
            (thread.join()).unwrap_or_else(|_| Err("the lookup panicked".to_owned()))
        } else if self.due.take_if(|due| *due <= Instant::now()).is_some() {
            let Address { host, port } = self.address.clone();
            let ask = move || match (host, port).to_socket_addrs() {
                Ok(all) => Ok(all.map(Target::from).collect()),
                Err(error) => Err(error.to_string()),
            };
            match thread::Builder::new()
                .name("alcoll-lookup".into())
                .spawn(ask)
            {
                Ok(thread) => return self.asking = Some(thread),
                Err(error) => Err(format!("cannot start a thread: {error}")),
            }
        } else {
            return;
        };
        self.due = Some(Instant::now() + LOOK_AGAIN);
        if answer.is_ok() || self.targets().is_empty() {
            self.found = Some(answer);
        }
    }

    pub fn targets(&self) -> &[Target] {
        match &self.found {
            Some(Ok(targets)) => targets,
            _ => &[],
        }
    }

    /// Whether the name has an address that is not this host's.
    pub fn is_elsewhere(&self) -> bool {
        self.targets().iter().any(|target| !target.is_here)
    }
}
