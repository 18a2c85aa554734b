//! How the ranks reach each other, which follows from the launcher and from where they are.

use std::net::IpAddr;
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;

use alcoll_control::{Connector, Monitor, TransportStartup};
use alcoll_core::{Result, Settings, bail};
use alcoll_launch::interfaces::{self, Outlets};
use alcoll_launch::{Identity, Launcher};
use alcoll_mpi::MpiStartup;
use alcoll_plugin::{Family, dynamic};
use alcoll_shm::LocalStartup;
use alcoll_tcp::{Address, Keepalive, TcpStartup};

use super::interface;
use crate::frontend::Frontend;
use crate::meeting::{Found, Search, Ways, local_startup};

/// An MPI communicator of the program's own, whose ranks are to be the world.
#[derive(Clone, Copy)]
pub struct MpiComm {
    /// Its Fortran handle.
    pub handle: i32,
    /// This process's number in it.
    pub rank: usize,
    /// The number of its ranks.
    pub size: usize,
}

/// What is known about a job before its ranks meet.
pub struct Site<'a> {
    pub frontend: &'a dyn Frontend,
    pub comm: Option<MpiComm>,
    /// From `init`, in place of `MASTER_ADDR` and `MASTER_PORT`.
    pub address: Option<&'a Address>,
    /// With `comm`, it takes that rank and size. Ranks that meet here correct its local ones.
    pub identity: &'a mut Identity,
    pub settings: &'a Settings,
}

pub enum Network {
    Shm(Arc<LocalStartup>),
    Mpi(Arc<MpiStartup>),
    /// With this host's address, and the port at which the ranks have met.
    Tcp(Arc<TcpStartup>, IpAddr, u16),
}

impl Network {
    pub fn transport(&self) -> Arc<dyn TransportStartup> {
        match self {
            Self::Shm(startup) => startup.clone(),
            Self::Mpi(startup) => startup.clone(),
            Self::Tcp(startup, ..) => startup.clone(),
        }
    }

    /// For ranks on several hosts: what notices a lost one, if the transport does not.
    pub fn monitor(&self) -> Option<Arc<dyn Monitor>> {
        let own = || interfaces::address_of(&Outlets::detect().best?).ok();
        matches!(self, Self::Mpi(_)).then(|| Arc::new(Keepalive::new(own())) as _)
    }

    /// The data backend that comes with it, unless the transport itself has one.
    pub fn data(&self) -> Option<Arc<dyn Connector>> {
        match self {
            Self::Mpi(startup) => Some(startup.clone()),
            Self::Shm(_) | Self::Tcp(..) => None,
        }
    }
}

impl Site<'_> {
    fn family(&self) -> Option<Family> {
        match self.identity.launcher {
            Launcher::OpenMpi => Some(Family::OpenMpi),
            Launcher::Hydra => Some(Family::Mpich),
            Launcher::Pmi if std::env::var_os("PMIX_RANK").is_none() => Some(Family::Mpich),
            _ => None,
        }
    }

    fn is_one_host(&self) -> bool {
        self.identity.local_size == self.identity.size
    }

    /// Whether the launcher can start an MPI.
    pub(super) fn brings_mpi(&self) -> Result<bool> {
        let has = |name| std::env::var_os(name).is_some();
        // srun starts MPI only if told to, or if the site has set it up so.
        let has_pmi = ["PMIX_RANK", "PMI_FD", "PMI_PORT", "PMI_CONTROL_PORT"]
            .into_iter()
            .any(has);
        Ok(match self.identity.launcher {
            Launcher::OpenMpi | Launcher::Hydra => true,
            Launcher::Srun if has_pmi || has("PMI_RANK") => {
                Family::is_built(&self.frontend.catalog()?)
            }
            Launcher::Pmi if has_pmi => {
                let catalog = self.frontend.catalog()?;
                let family = Family::choose(&catalog, self.family());
                let socket = std::env::var("PMI_FD").map(|it| format!("/proc/self/fd/{it}"));
                let is_open =
                    |path| std::fs::metadata(path).is_ok_and(|it| it.file_type().is_socket());
                // Only an MPI that links Cray's PMI library can use Cray's port.
                let speaks_cray =
                    || dynamic::find_loaded("libpmi.so.0").is_some() || !has("MASTER_ADDR");
                family.and_then(|it| catalog.load(it.plugin())).is_ok()
                    && (socket.is_ok_and(is_open)
                        || has("PMI_PORT")
                        || has("PMIX_RANK")
                        || (has("PMI_CONTROL_PORT") && speaks_cray()))
            }
            _ => false,
        })
    }

    fn refuse_comm(&self) -> Result<()> {
        if self.comm.is_some() {
            bail!(
                Value,
                "comm needs backend mpi. Leave ALCOLL_BACKEND and init's backend unset."
            );
        }
        Ok(())
    }

    /// `data` names the data backend, which must be the same on all ranks.
    pub fn automatic(&mut self, data: &str) -> Result<Network> {
        if self.comm.is_none() && self.identity.is_placed() && self.is_one_host() {
            self.shm()
        } else if self.comm.is_some() || self.brings_mpi()? {
            self.mpi()
        } else {
            self.search(Ways::Either, data)
        }
    }

    /// Waits for all ranks, and takes their word for where they are.
    fn search(&mut self, ways: Ways, data: &str) -> Result<Network> {
        let Self {
            frontend,
            address,
            settings,
            ..
        } = *self;
        let found = Search {
            frontend,
            identity: self.identity,
            settings,
            address,
            data,
        }
        .run(ways)?;
        let Identity { rank, size, .. } = *self.identity;
        let (local, network) = match found {
            Found::OneHost(startup) => ((rank, size), Network::Shm(startup)),
            Found::Tcp(met) if met.place.local_size == size && ways == Ways::Either => {
                let name = format!("met {:?}", met.place.nonce);
                let startup = LocalStartup::new(&name, rank, size, |_| false);
                ((rank, size), Network::Shm(Arc::new(startup)))
            }
            Found::Tcp(met) => {
                if met.place.local_size < size {
                    interface::pass_on(frontend, rank, met.own)?;
                }
                let local = (met.place.local_rank, met.place.local_size);
                let startup = TcpStartup::new(met.listener, rank, met.key, met.addresses);
                (local, Network::Tcp(Arc::new(startup), met.own, met.port))
            }
        };
        // A launcher that has counted right may number a host's ranks as it likes.
        if local.1 != self.identity.local_size {
            (self.identity.local_rank, self.identity.local_size) = local;
        }
        Ok(network)
    }

    pub fn tcp(&mut self) -> Result<Network> {
        self.refuse_comm()?;
        match self.identity.size {
            1 => self.shm(),
            _ => self.search(Ways::Tcp, "tcp"),
        }
    }

    pub fn shm(&mut self) -> Result<Network> {
        let Identity {
            launcher,
            size,
            local_size,
            ..
        } = *self.identity;
        self.refuse_comm()?;
        if !self.is_one_host() {
            bail!(
                Backend,
                "{launcher} put only {local_size} of the {size} ranks on this host, and backend shm reaches no other. Run all ranks on one host, or leave ALCOLL_BACKEND and init's backend unset."
            );
        } else if !self.identity.is_placed() {
            return self.search(Ways::Shm, "shm");
        }
        Ok(Network::Shm(local_startup(self.identity)))
    }

    pub fn mpi(&mut self) -> Result<Network> {
        let Identity {
            launcher,
            rank,
            size,
            ..
        } = *self.identity;
        let may_have_pmi = matches!(launcher, Launcher::Srun | Launcher::Pmi);
        if self.family().is_none() && !may_have_pmi && size > 1 && self.comm.is_none() {
            bail!(
                Backend,
                "backend mpi cannot join ranks from {launcher}: MPI would take each for a world of one. Start the job with mpiexec or srun, or choose backend shm."
            );
        }
        let (rank, size) = self
            .comm
            .map_or((rank, size), |comm| (comm.rank, comm.size));
        (self.identity.rank, self.identity.size) = (rank, size);
        // As UCX loads, it would replace what the program does at SIGHUP by a debug switch.
        interface::set_default(self.frontend, "UCX_DEBUG_SIGNO", "0")?;
        let (catalog, handle) = (self.frontend.catalog()?, self.comm.map(|comm| comm.handle));
        let startup = MpiStartup::new(&catalog, self.family(), rank, size, handle)?;
        if !(self.identity.is_placed() && self.is_one_host()) {
            // With a communicator, MPI has started and has read its settings.
            let family = (self.comm.is_none()).then(|| Family::choose(&catalog, self.family()));
            let open_mpi = family.transpose()?.filter(|&it| it == Family::OpenMpi);
            let plugin = open_mpi.map(|it| catalog.load(it.plugin())).transpose()?;
            interface::avoid_bridges(self.frontend, plugin.map(|it| &*it.libraries[0]))?;
        }
        Ok(Network::Mpi(Arc::new(startup)))
    }
}
