//! Idle links beside a transport that cannot tell when a host is lost, as MPI cannot.
//!
//! The job must not need them, since nothing says that TCP gets from host to host. So only a link that
//! was made, and has then gone silent, is a loss.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Mutex, OnceLock};

use alcoll_control::Monitor;
use alcoll_core::{Level, lock, log};

use crate::bootstrap::{Address, Listener, Ports};
use crate::handshake::{Key, NONCE, nonce};
use crate::mesh::Mesh;

/// An address and a port. Rank 0's is followed by the links' secret.
const ENTRY: usize = 16 + 2;

/// Finds lost hosts by the system's keepalive.
pub struct Keepalive {
    own: Option<IpAddr>,
    listener: Mutex<Option<Listener>>,
    /// With whether each rank is on another host, and listens.
    started: OnceLock<(Mesh, Vec<bool>)>,
}

impl Keepalive {
    /// `own` is the address at which other hosts are most likely to reach this one.
    pub fn new(own: Option<IpAddr>) -> Self {
        let (listener, started) = Default::default();
        Self {
            own,
            listener,
            started,
        }
    }
}

fn do_without(reason: impl std::fmt::Display) {
    log(Level::Info, || {
        format!("a lost host will show only at ALCOLL_TIMEOUT: {reason}")
    });
}

fn address_in(note: &[u8]) -> Option<SocketAddr> {
    let (ip, rest) = note.split_first_chunk::<16>()?;
    let port = u16::from_le_bytes(*rest.first_chunk()?);
    (port != 0).then(|| SocketAddr::new(Ipv6Addr::from(*ip).to_canonical(), port))
}

impl Monitor for Keepalive {
    fn introduce(&self, rank: usize) -> Vec<u8> {
        let listen = |ip: IpAddr| {
            let address = Address::new(&ip.to_string(), 0)?;
            let listener = Ports::from_environment().and_then(|it| Listener::beside(&address, &it));
            Some((
                ip,
                lock(&self.listener)
                    .insert(listener.map_err(do_without).ok()?)
                    .port,
            ))
        };
        let (ip, port) = (self.own.and_then(listen)).unwrap_or((Ipv4Addr::UNSPECIFIED.into(), 0));
        let ip = match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let secret = nonce().into_iter().flatten().filter(|_| rank == 0);
        (ip.octets()
            .into_iter()
            .chain(port.to_le_bytes())
            .chain(secret))
        .collect()
    }

    fn start(&self, rank: usize, notes: &[&[u8]]) {
        let all: Vec<_> = notes.iter().map(|note| address_in(note)).collect();
        let is_remote = |it: &Option<SocketAddr>| it.is_some_and(|it| Some(it.ip()) != self.own);
        let remote: Vec<_> = all.iter().map(is_remote).collect();
        let listener = lock(&self.listener)
            .take()
            .filter(|_| remote.contains(&true));
        let (Some(listener), Some(secret)) = (listener, notes[0].get(ENTRY..ENTRY + NONCE)) else {
            return;
        };
        let nowhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        let addresses = all.iter().map(|it| it.unwrap_or(nowhere)).collect();
        match Mesh::new(listener.into_inner(), rank, Key::new(secret, ""), addresses) {
            Ok(mesh) => drop(self.started.set((mesh, remote))),
            Err(error) => do_without(error),
        }
    }

    fn watch(&self, rank: usize) {
        if let Some((mesh, _)) = self.started.get().filter(|(_, remote)| remote[rank]) {
            mesh.links().to(rank);
        }
    }

    fn loss(&self, rank: usize) -> Option<String> {
        let (mesh, _) = self.started.get().filter(|(_, remote)| remote[rank])?;
        let links = &mut *mesh.links();
        // Without descriptors there are only fewer links.
        let _ = links.pump();
        links.to(rank);
        links.loss(rank).filter(|_| links.to(rank).is_cut())
    }
}
