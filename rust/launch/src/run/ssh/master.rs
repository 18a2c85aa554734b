//! Choosing `MASTER_ADDR` and `MASTER_PORT`, on rank 0's host. Nothing is sent to any address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::fd::OwnedFd;
use std::{env, io};

use super::message::{MasterQuery, Ready};
use crate::random::random_id;
use crate::run::plan::reserve_port;

/// This host's answer, and a socket that keeps the port free until it is dropped.
pub(super) fn answer(query: Option<&MasterQuery>) -> io::Result<(Ready, Option<OwnedFd>)> {
    let mut ready = Ready {
        client: ssh_address(0),
        ..Ready::default()
    };
    let Some(query) = query else {
        return Ok((ready, None));
    };
    let own = |name| env::var(name).ok().filter(|value| !value.is_empty());
    ready.address = own("MASTER_ADDR").or_else(|| address(query));
    ready.port = own("MASTER_PORT");
    if ready.port.is_some() {
        return Ok((ready, None));
    }
    let (socket, port) = query.ports.map_or_else(|| reserve_port(0), reserve_among)?;
    ready.port = Some(port.to_string());
    Ok((ready, Some(socket)))
}

/// The list may call this host `localhost`, by an alias that only ssh knows, or by a name that
/// /etc/hosts gives to 127.0.1.1.
fn address(query: &MasterQuery) -> Option<String> {
    if query.peers.is_empty() {
        return Some(Ipv4Addr::LOCALHOST.to_string());
    }
    if resolve(&query.name).is_some() {
        return Some(query.name.clone());
    }
    let mut peers = query.peers.iter().filter_map(|peer| resolve(peer));
    let routed = peers.find_map(|peer| source_towards(peer).ok());
    routed.map(|it| it.to_string()).or_else(|| ssh_address(2))
}

/// `None` for a name that is unknown, or that stands for loopback.
fn resolve(name: &str) -> Option<SocketAddr> {
    // Any port does.
    let addresses: Vec<_> = (name, 9).to_socket_addrs().ok()?.collect();
    let is_loopback = addresses.iter().any(|it| it.ip().is_loopback());
    addresses.first().copied().filter(|_| !is_loopback)
}

/// Connecting a datagram socket only looks up the route.
fn source_towards(peer: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr = match peer {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

/// sshd gives the client's address and port, and then the server's.
fn ssh_address(field: usize) -> Option<String> {
    let connection = env::var("SSH_CONNECTION").ok()?;
    let address: IpAddr = connection.split(' ').nth(field)?.parse().ok()?;
    (!address.is_loopback()).then(|| address.to_string())
}

/// From a random one on, so that jobs which start together do not want the same.
fn reserve_among((first, last): (u16, u16)) -> io::Result<(OwnedFd, u16)> {
    let mut ports: Vec<u16> = (first..=last).collect();
    let random = usize::from_str_radix(&random_id()?[..4], 16).map_err(io::Error::other)?;
    let start = random.checked_rem(ports.len()).unwrap_or(0);
    ports.rotate_left(start);
    let free = ports.into_iter().find_map(|port| reserve_port(port).ok());
    free.ok_or_else(|| {
        io::Error::other(format!(
            "no port of ALCOLL_PORTS={first}-{last} is free for MASTER_PORT\nWiden the range."
        ))
    })
}
