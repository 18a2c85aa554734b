//! Which backend a job gets, and what that backend needs after start-up and at exit.

mod interface;
mod network;
mod one_host;
mod reach;
mod survey;

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use alcoll_algos::{ClusterStartup, host_label};
use alcoll_control::{Connector, ControlStartup};
use alcoll_core::{Result, Settings, Startup, World, bail};
use alcoll_device::BackendPreference::{self, Auto, Nccl, OneCcl, Transfer};
use alcoll_launch::{Identity, Launcher};
pub use alcoll_mpi::{Ending, finish, is_borrowed};
use alcoll_plugin::{Catalog, oneccl};
use alcoll_shm::LocalStartup;
use alcoll_tcp::TcpStartup;

use crate::frontend::Frontend;
use crate::meeting::local_startup;
use network::Network;
pub use network::{MpiComm, Site};
use one_host::ShmIfOneHost;
pub use reach::reach_without_meeting;
pub use survey::Survey;

const START_INSTEAD: &str =
    "start the job with alcoll run --min-ranks M, which keeps the other ranks running.";

/// The backends that a user can name.
const BACKENDS: &[Choice] = &[
    Choice::new("shm", Auto, Host::Network(|site| site.shm())),
    Choice::new("tcp", Auto, Host::Network(|site| site.tcp())),
    Choice::new("mpi", Auto, Host::Network(|site| site.mpi())),
    Choice::new("nccl", Nccl, Host::Automatic),
    Choice::new("oneccl", OneCcl, Host::Data(alcoll_oneccl::connector)),
    Choice::new("host-transfer", Transfer, Host::Automatic),
];

/// A backend that the user has named.
#[derive(Clone, Copy)]
pub struct Choice {
    name: &'static str,
    device: BackendPreference,
    host: Host,
}

/// What a backend means for host tensors.
#[derive(Clone, Copy)]
enum Host {
    /// Nothing: it is for devices.
    Automatic,
    /// It brings its own way to reach the ranks.
    Network(fn(&mut Site<'_>) -> Result<Network>),
    /// It only moves data, beside the transport that suits the job.
    Data(DataBackend),
}

type DataBackend = fn(&Catalog, usize) -> Result<Arc<dyn Connector>>;

impl Choice {
    const fn new(name: &'static str, device: BackendPreference, host: Host) -> Self {
        Self { name, device, host }
    }

    /// `None` leaves the choice to alcoll.
    pub fn parse(name: Option<&str>) -> Result<Option<Self>> {
        let Some(name) = name.map(str::to_lowercase).filter(|name| name != "auto") else {
            return Ok(None);
        };
        if let Some(choice) = BACKENDS.iter().find(|choice| choice.name == name) {
            return Ok(Some(*choice));
        }
        let mut names: Vec<_> = BACKENDS.iter().map(|choice| choice.name).collect();
        let last = names.pop().unwrap_or_default();
        bail!(
            Value,
            "unknown backend {name:?} in ALCOLL_BACKEND or init. Choose {} or {last}.",
            names.join(", ")
        )
    }
}

/// What the user has asked of the backends, which holds for all worlds of a job.
#[derive(Clone, Copy)]
pub struct Backends {
    choice: Choice,
    checks: bool,
}

impl Backends {
    pub fn new(
        frontend: &dyn Frontend,
        choice: Option<Choice>,
        settings: &Settings,
    ) -> Result<Self> {
        let choice = choice.unwrap_or(Choice::new("auto", Auto, Host::Automatic));
        // Host transfer serves any kind of device, so it is tried only on the first tensor.
        if choice.device == Nccl {
            for name in ["nccl", "cuda"] {
                frontend.catalog()?.load(name)?.devices().transpose()?;
            }
        }
        let checks = settings.check;
        Ok(Self { choice, checks })
    }

    /// Refuses those whose libraries cannot outlast a lost rank.
    pub fn check_regroups(&self) -> Result<()> {
        if let name @ ("mpi" | "oneccl") = self.choice.name {
            bail!(
                Regroup,
                "backend {name} cannot regroup, since its library does not outlast a lost rank. Leave ALCOLL_BACKEND and init's backend unset, and {START_INSTEAD}"
            );
        }
        Ok(())
    }

    fn is_tcp(&self) -> bool {
        self.choice.name == "tcp"
    }
}

/// The backends of one world.
pub struct Selection {
    backends: Backends,
    network: Network,
    /// In place of the network's own.
    data: Option<DataBackend>,
    /// This rank's number on its host and how many are there, as the launcher has said.
    stated: (usize, usize),
    /// The same as the ranks themselves have found.
    found: Arc<OnceLock<(usize, usize)>>,
}

impl Selection {
    /// Ranks that have to find out where they are wait for each other here.
    pub fn new(choice: Option<Choice>, mut site: Site<'_>) -> Result<Self> {
        let Site {
            frontend, settings, ..
        } = site;
        let stated = (site.identity.local_rank, site.identity.local_size);
        let backends = Backends::new(frontend, choice, settings)?;
        let choice = backends.choice;
        let (network, data) = match choice.host {
            Host::Network(network) => (network(&mut site)?, None),
            Host::Data(data) => (site.automatic(choice.name)?, Some(data)),
            Host::Automatic => (site.automatic("tcp")?, None),
        };
        Ok(Self {
            backends,
            network,
            data,
            stated,
            found: Arc::default(),
        })
    }

    /// For ranks that know each other from a regroup. `own` is this host's address.
    pub fn regrouped(
        frontend: &dyn Frontend,
        backends: Backends,
        identity: &Identity,
        own: Option<IpAddr>,
        tcp: impl FnOnce() -> Result<TcpStartup>,
    ) -> Result<Self> {
        let is_one_host = identity.local_size == identity.size;
        let network = match own {
            Some(own) if !is_one_host || (backends.is_tcp() && identity.size > 1) => {
                if !is_one_host {
                    interface::pass_on(frontend, identity.rank, own)?;
                }
                Network::Tcp(Arc::new(tcp()?), own, 0)
            }
            _ => Network::Shm(local_startup(identity)),
        };
        Ok(Self {
            backends,
            network,
            data: None,
            stated: (identity.local_rank, identity.local_size),
            found: Arc::default(),
        })
    }

    pub fn backends(&self) -> Backends {
        self.backends
    }

    /// Refuses a job that something else ends when it loses a rank.
    pub fn check_regroups(&self, launcher: Launcher) -> Result<()> {
        let is_mpi = matches!(self.network, Network::Mpi(_));
        if is_mpi || matches!(launcher, Launcher::OpenMpi | Launcher::Hydra) {
            bail!(
                Regroup,
                "a job under MPI cannot regroup, since MPI ends it when a rank is lost. Instead, {START_INSTEAD}"
            );
        }
        self.backends.check_regroups()
    }

    pub fn tcp(&self) -> Option<&TcpStartup> {
        match &self.network {
            Network::Tcp(startup, ..) => Some(startup),
            _ => None,
        }
    }

    /// The backend for tensors on a device.
    pub fn preference(&self) -> BackendPreference {
        self.backends.choice.device
    }

    /// Whether the job runs as if it had been started with `choice`.
    pub fn fits(&self, choice: Choice) -> bool {
        let network = (&self.network, choice.name);
        choice.name == self.backends.choice.name
            || matches!(network, (Network::Shm(_), "shm") | (Network::Mpi(_), "mpi"))
            || matches!((network, self.data), ((Network::Tcp(..), "tcp"), None))
    }

    pub fn startup(
        &self,
        frontend: &dyn Frontend,
        identity: &Identity,
    ) -> Result<Arc<dyn Startup>> {
        let Identity {
            rank,
            size,
            local_rank,
            local_size,
            ..
        } = *identity;
        // Only the ranks themselves can tell which of a foreign communicator's share a host.
        let (is_foreign, is_guess) = match &self.network {
            Network::Mpi(startup) => (startup.is_foreign(), !identity.is_placed()),
            _ => (false, false),
        };
        let is_one_host = local_size == size && !is_foreign && !is_guess;
        // SYCL tensors may bring in oneCCL later, whatever the backend.
        oneccl::describe_job(oneccl::Job {
            is_one_host,
            local_rank,
            local_size,
        });
        let data = self
            .data
            .map(|data| data(&frontend.catalog()?, size))
            .transpose()?;
        // In a world of one, nothing would leave the process.
        let data = data.filter(|_| size > 1).or_else(|| self.network.data());
        let flat: Arc<dyn Startup> = match (&self.network, data) {
            (Network::Shm(fused), None) => fused.clone(),
            (network, data) => Arc::new(ControlStartup {
                transport: network.transport(),
                data,
                monitor: (!is_one_host).then(|| network.monitor()).flatten(),
                rank,
                size,
                // On one host the check costs next to nothing.
                checks: self.backends.checks || matches!(network, Network::Shm(_)),
            }),
        };
        if is_one_host {
            return Ok(flat);
        }
        let found = self.found.clone();
        let cluster = Arc::new(ClusterStartup {
            flat,
            local: Box::new(LocalStartup::within),
            host: host_label(),
            found: Box::new(move |rank, size| _ = found.set((rank, size))),
            rank,
            size,
        });
        if !is_guess || is_foreign || self.data.is_some() || self.backends.choice.name == "mpi" {
            return Ok(cluster);
        }
        let (local, found) = (local_startup(identity), self.found.clone());
        Ok(Arc::new(ShmIfOneHost {
            cluster,
            local,
            found,
            size,
        }))
    }

    /// For when the ranks have met. Corrects what the launcher said.
    pub fn after_start(&self, world: &Arc<World>, identity: &mut Identity) {
        if let Network::Mpi(startup) = &self.network {
            alcoll_mpi::shut_down_before_finalize(Arc::downgrade(world));
            let local = (startup.local()).unwrap_or((identity.local_rank, identity.local_size));
            // MPICH takes a host that its list names twice for two hosts.
            let found = self
                .found
                .get()
                .filter(|(_, size)| *size > local.1 || !identity.is_placed());
            (identity.local_rank, identity.local_size) = *found.unwrap_or(&local);
        } else if identity.launcher == Launcher::Torchrun && self.stated.1 < identity.local_size {
            // Several agents on one host each number their own GPUs from 0.
            (identity.local_rank, identity.local_size) = self.stated;
        }
    }

    /// For when the process begins to end. Gives a way to ask which ranks have left the job and
    /// are still running, if the backend can tell.
    pub fn before_exit(&self) -> Option<Box<dyn Fn() -> Vec<usize>>> {
        let Network::Shm(startup) = &self.network else {
            return None;
        };
        // Our own lock must last as long as the process, for others to ask in the same way.
        let startup = &*Box::leak(Box::new(startup.clone()));
        Some(Box::new(|| startup.departing()))
    }
}
