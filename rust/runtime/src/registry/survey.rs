//! Bare links between the ranks, for a tool that tests the network before a job relies on it.

use std::net::IpAddr;
use std::task::Poll;

use alcoll_control::{Transport, TransportStartup};
use alcoll_core::{PollContext, Result, Settings};
use alcoll_launch::Identity;
use alcoll_tcp::TcpStartup;

use super::network::Site;
use crate::frontend::Frontend;
use crate::meeting::{Found, Search, Ways};

/// What a rank has once all have met over TCP. So far it has needed hardly any host but rank 0's.
pub struct Survey {
    /// No link is made before it is used.
    pub links: Box<dyn Transport>,
    /// This rank's number on its host.
    pub local_rank: usize,
    /// This host's address on the way to the others.
    pub address: IpAddr,
}

impl Survey {
    /// Waits for all ranks, and joins no job. `None` if they are on one host, or if only MPI can
    /// bring them together.
    pub fn open(frontend: &dyn Frontend, mut identity: Identity) -> Result<Option<Self>> {
        if identity.is_placed() && identity.local_size == identity.size {
            return Ok(None);
        }
        let settings = &Settings::from_environment(0)?;
        let site = Site {
            frontend,
            comm: None,
            address: None,
            identity: &mut identity,
            settings,
        };
        // `alcoll run` sets them. Without, a job that MPI would start could fail here.
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        let has_venue = ["MASTER_ADDR", "MASTER_PORT", "ALCOLL_SECRET"].map(is_set) == [true; 3];
        if site.brings_mpi()? && !has_venue {
            return Ok(None);
        }
        let search = Search {
            frontend,
            identity: &identity,
            settings,
            address: None,
            data: "survey",
        };
        let met = match search.run(Ways::Either)? {
            Found::Tcp(met) if met.place.local_size < identity.size => met,
            _ => return Ok(None),
        };
        let (local_rank, address) = (met.place.local_rank, met.own);
        let startup = TcpStartup::new(met.listener, met.rank, met.key, met.addresses);
        let (mut connecting, cx) = (startup.connect(), PollContext::new(false));
        loop {
            if let Poll::Ready(links) = cx.poll(&mut connecting) {
                return Ok(Some(Self {
                    links: links?,
                    local_rank,
                    address,
                }));
            }
        }
    }
}
