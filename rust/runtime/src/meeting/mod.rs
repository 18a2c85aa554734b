//! Finds out where the ranks are, when neither MPI nor the launcher can be relied on for that.
//!
//! Ranks that may all be on this host try both ways at once. If all turn up in shared memory, the
//! job needs no port, name or secret file. Otherwise they meet over TCP, which tells each its host.

mod venue;
mod wait;

use std::net::IpAddr;
use std::sync::Arc;

use alcoll_core::{MAX_LOCAL_RANKS, Result, Settings, bail, mix_text};
use alcoll_launch::{Identity, Launcher, MAX_RANKS, interfaces};
use alcoll_shm::LocalStartup;
use alcoll_tcp::{Address, Meeting, Met, Ports, Rendezvous, Secret};

use crate::frontend::{Frontend, block};
use venue::Venue;
pub use venue::variable;
use wait::Attendance;

/// How the ranks have met.
pub enum Found {
    OneHost(Arc<LocalStartup>),
    Tcp(Met),
}

/// Which ways to meet a job's backend leaves.
#[derive(Clone, Copy, PartialEq)]
pub enum Ways {
    Shm,
    Tcp,
    Either,
}

/// One rank's search for the others.
pub struct Search<'a> {
    pub frontend: &'a dyn Frontend,
    pub identity: &'a Identity,
    pub settings: &'a Settings,
    /// From `init`, in place of `MASTER_ADDR` and `MASTER_PORT`.
    pub address: Option<&'a Address>,
    /// The backend for host tensors, which must be the same on all ranks.
    pub data: &'a str,
}

/// The name of a job's meeting in shared memory. A launcher's own is unique without the secret.
fn local_name(identity: &Identity) -> String {
    let secret = Secret::from_environment().filter(|_| !identity.is_placed());
    let label = secret.map(|secret| format!(" {:08x}", secret.label()));
    identity.job.clone() + &label.unwrap_or_default()
}

/// For ranks that are taken to be all on this host.
pub fn local_startup(identity: &Identity) -> Arc<LocalStartup> {
    let (name, watched) = (local_name(identity), identity.clone());
    let has_exited = move |rank| watched.has_exited(rank);
    Arc::new(LocalStartup::new(
        &name,
        identity.rank,
        identity.size,
        has_exited,
    ))
}

/// The address of `ALCOLL_INTERFACE`.
pub fn chosen_address() -> Result<Option<IpAddr>> {
    let name = venue::variable("ALCOLL_INTERFACE");
    name.map(|name| {
        interfaces::address_of(&name).or_else(|known| {
            bail!(
                Value,
                "ALCOLL_INTERFACE is {name:?}, but this host has only {known}. Name one of those."
            )
        })
    })
    .transpose()
}

impl Search<'_> {
    /// Waits for all ranks.
    pub fn run(&self, ways: Ways) -> Result<Found> {
        let Identity {
            size,
            local_size,
            launcher,
            ..
        } = *self.identity;
        let may_be_one_host = ways == Ways::Shm
            || (ways == Ways::Either && local_size == size && size <= MAX_LOCAL_RANKS);
        let local = may_be_one_host.then(|| local_startup(self.identity));
        let ports = Ports::from_environment()?;
        let venue = match ways {
            Ways::Shm => Err("Backend shm reaches no other host.".to_owned()),
            _ => Venue::find(self, &ports, may_be_one_host)?,
        };
        let (mut meeting, mut remark) = (None, String::new());
        match venue {
            Err(reason) => remark = reason,
            Ok(venue) => {
                let is_loopback = venue.address.loopback().is_some();
                if is_loopback && ways == Ways::Either && local_size == size && !may_be_one_host {
                    // Too many for one host, and no other can join. Its start-up says so.
                    return Ok(Found::OneHost(local_startup(self.identity)));
                } else if is_loopback && !(self.identity.is_placed() && local_size == size) {
                    remark = format!(
                        "{} is loopback, so only ranks on this host can join. For several hosts, give every rank an address of rank 0's host that all can reach.",
                        venue.name()
                    );
                }
                // torch and others use a loopback MASTER_PORT of their own accord.
                if !is_loopback || !may_be_one_host || launcher == Launcher::Init {
                    meeting = Some(self.open(venue, ports, may_be_one_host)?);
                }
            }
        }
        let attendance = Attendance {
            identity: self.identity.clone(),
            local,
            meeting,
            remark,
            expects_other_hosts: local_size < size,
            timeout: self.settings.timeout,
        };
        block(self.frontend, |interrupt| attendance.wait(interrupt))?
    }

    fn open(&self, venue: Venue, ports: Ports, may_be_one_host: bool) -> Result<Meeting> {
        let Identity { rank, size, .. } = *self.identity;
        if size > MAX_RANKS {
            bail!(
                Value,
                "a job over TCP takes at most {MAX_RANKS} ranks, not {size}"
            );
        }
        let own = chosen_address()?.filter(|_| venue.address.loopback().is_none());
        let (job, checks) = (venue.job(), self.settings.check.into());
        let (address, secret, listener) = venue.enter(self, &ports, may_be_one_host)?;
        let rendezvous = Rendezvous {
            address,
            secret,
            job,
            settings: mix_text(mix_text(checks, env!("CARGO_PKG_VERSION")), self.data),
            rank,
            size,
            host: alcoll_algos::host_label(),
            ports,
            own,
            is_port_reused: self.identity.launcher == Launcher::Regroup,
            rival: may_be_one_host.then(|| mix_text(0, &local_name(self.identity))),
        };
        Meeting::new(rendezvous, listener)
    }
}
