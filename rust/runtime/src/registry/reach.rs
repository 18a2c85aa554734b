//! Where a rank must listen for all worlds that its job may come to have.

use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};

use alcoll_core::Result;
use alcoll_launch::Terms;
use alcoll_launch::interfaces::{self, Outlets};
use alcoll_tcp::source_towards;

use super::network::Network;
use super::{Backends, Selection};
use crate::meeting::{chosen_address, variable};
use crate::membership::Reach;

/// The address at which hosts that are yet to come will most likely reach this one.
fn outside_address(port: u16) -> Result<Option<IpAddr>> {
    let towards_first = || {
        let first = (variable("MASTER_ADDR")?, port).to_socket_addrs().ok()?;
        first
            .filter_map(source_towards)
            .find(|it| !it.is_loopback())
    };
    let best = || interfaces::address_of(&Outlets::detect().best?).ok();
    Ok(chosen_address()?.or_else(towards_first).or_else(best))
}

/// For a rank of an elastic job that no connection has shown the way.
pub fn reach_without_meeting(terms: &Terms, backends: Backends) -> Result<Reach> {
    let reserved = variable("MASTER_PORT").and_then(|it| it.parse().ok());
    let reserved = reserved.unwrap_or(0);
    let own = match terms.spans_hosts {
        true => outside_address(reserved)?,
        false if backends.is_tcp() => None,
        false => return Ok(Reach::Local),
    };
    Ok(Reach::Tcp {
        own: own.unwrap_or(Ipv4Addr::LOCALHOST.into()),
        reserved,
        listener: None,
    })
}

impl Selection {
    /// For the first world, before it connects. `terms` are those of an elastic job.
    pub fn reach(&self, terms: Option<&Terms>) -> Result<Reach> {
        let may_spread = terms.is_some_and(|it| it.spans_hosts);
        match (&self.network, terms) {
            (&Network::Tcp(ref startup, own, reserved), _)
                if !(may_spread && own.is_loopback()) =>
            {
                Ok(Reach::Tcp {
                    own,
                    reserved,
                    listener: Some(startup.listener()?),
                })
            }
            (_, Some(terms)) => reach_without_meeting(terms, self.backends),
            (_, None) => Ok(Reach::Local),
        }
    }
}
