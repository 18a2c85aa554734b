//! How the ranks reach each other, which follows from the launcher and from where they are.

use std::sync::Arc;

use alcoll_control::{Connector, TransportStartup};
use alcoll_core::{Result, Settings, bail};
use alcoll_launch::{Identity, Launcher};
use alcoll_mpi::MpiStartup;
use alcoll_plugin::Family;
use alcoll_shm::LocalStartup;
use alcoll_tcp::TcpStartup;

use crate::frontend::Frontend;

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
    /// With `comm`, it takes that rank and size.
    pub identity: &'a mut Identity,
    pub settings: &'a Settings,
}

pub enum Network {
    Shm(Arc<LocalStartup>),
    Mpi(Arc<MpiStartup>),
    Tcp(Arc<TcpStartup>),
}

impl Network {
    pub fn transport(&self) -> Arc<dyn TransportStartup> {
        match self {
            Self::Shm(startup) => startup.clone(),
            Self::Mpi(startup) => startup.clone(),
            Self::Tcp(startup) => startup.clone(),
        }
    }

    /// The data backend that comes with it, unless the transport itself has one.
    pub fn data(&self) -> Option<Arc<dyn Connector>> {
        match self {
            Self::Mpi(startup) => Some(startup.clone()),
            Self::Shm(_) | Self::Tcp(_) => None,
        }
    }
}

impl Site<'_> {
    fn family(&self) -> Option<Family> {
        match self.identity.launcher {
            Launcher::OpenMpi => Some(Family::OpenMpi),
            Launcher::Hydra => Some(Family::Mpich),
            _ => None,
        }
    }

    fn is_one_host(&self) -> bool {
        self.identity.local_size == self.identity.size
    }

    /// Whether the job spans hosts, and its launcher brings no MPI.
    pub fn needs_tcp(&self) -> Result<bool> {
        if self.is_one_host() || self.comm.is_some() || self.family().is_some() {
            return Ok(false);
        }
        // srun starts MPI only if told to, or if the site has set it up so.
        let variables = ["PMI_RANK", "PMIX_RANK", "PMI_FD", "PMI_CONTROL_PORT"];
        let has_pmi = variables
            .iter()
            .any(|name| std::env::var_os(name).is_some());
        Ok(!(self.identity.launcher == Launcher::Srun
            && has_pmi
            && Family::is_built(&self.frontend.catalog()?)))
    }

    /// `data` names the data backend, which must be the same on all ranks.
    pub fn automatic(&mut self, data: &str) -> Result<Network> {
        if self.needs_tcp()? {
            self.tcp(data)
        } else if self.is_one_host() && self.comm.is_none() {
            self.shm()
        } else {
            self.mpi()
        }
    }

    pub fn tcp(&self, data: &str) -> Result<Network> {
        let Identity { rank, size, .. } = *self.identity;
        if self.comm.is_some() {
            bail!(
                Value,
                "comm needs backend mpi. Leave ALCOLL_BACKEND and init's backend unset."
            );
        } else if size == 1 {
            return self.shm();
        }
        let rendezvous = (self.frontend).rendezvous(self.identity, self.settings.timeout)?;
        let startup = TcpStartup::new(rendezvous, rank, size, self.settings.check, data)?;
        Ok(Network::Tcp(Arc::new(startup)))
    }

    pub fn shm(&self) -> Result<Network> {
        let Identity {
            launcher,
            rank,
            size,
            local_size,
            ..
        } = *self.identity;
        if self.comm.is_some() {
            bail!(
                Value,
                "comm needs backend mpi. Leave ALCOLL_BACKEND and init's backend unset."
            );
        } else if !self.is_one_host() {
            bail!(
                Backend,
                "{launcher} put only {local_size} of the {size} ranks on this host, and backend shm reaches no other. Run all ranks on one host, or leave ALCOLL_BACKEND and init's backend unset."
            );
        }
        let watched = self.identity.clone();
        let startup = LocalStartup::new(&self.identity.job, rank, size, move |rank| {
            watched.has_exited(rank)
        });
        Ok(Network::Shm(Arc::new(startup)))
    }

    pub fn mpi(&mut self) -> Result<Network> {
        let Identity {
            launcher,
            rank,
            size,
            ..
        } = *self.identity;
        if self.family().is_none() && launcher != Launcher::Srun && size > 1 && self.comm.is_none()
        {
            bail!(
                Backend,
                "backend mpi cannot join ranks from {launcher}: MPI would take each for a world of one. Start the job with mpiexec or srun, or choose backend shm."
            );
        }
        let (rank, size) = self
            .comm
            .map_or((rank, size), |comm| (comm.rank, comm.size));
        (self.identity.rank, self.identity.size) = (rank, size);
        let (catalog, handle) = (self.frontend.catalog()?, self.comm.map(|comm| comm.handle));
        let startup = MpiStartup::new(&catalog, self.family(), rank, size, handle)?;
        Ok(Network::Mpi(Arc::new(startup)))
    }
}
