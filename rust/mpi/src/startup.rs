//! The world: private copies of MPI's own communicator, or of one that the user hands over.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use alcoll_control::{Collectives, Connector, Lingering, Transport, TransportStartup, decline};
use alcoll_core::{Error, Result, Work, bail, poll};
use alcoll_plugin::abi::{Handle, Ranks};
use alcoll_plugin::{Catalog, Family, Plugin, invoke};

use crate::collectives::Mpi;
use crate::library::Library;
use crate::transport::MpiTransport;

/// MPI belongs to the process, and so does a start-up that is stuck in it.
static STARTING: AtomicBool = AtomicBool::new(false);

/// A copy on its way from the thread that made it. If the wait for it was given up, the peers have it
/// all the same, and must hear that this rank is not in it.
struct Unclaimed {
    library: &'static Library,
    group: Handle,
    /// Absent once it is claimed, or if there is another way to tell the peers.
    ranks: Option<Ranks>,
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Some(Ranks { rank, size }) = self.ranks
            && let Ok(transport) = MpiTransport::new(self.library, self.group)
        {
            Library::linger(decline(Box::new(transport), rank as usize, size as usize));
        }
    }
}

/// Start-up through MPI.
pub struct MpiStartup {
    plugin: &'static Plugin,
    rank: usize,
    size: usize,
    foreign: Option<i32>,
    local: OnceLock<(usize, usize)>,
}

impl MpiStartup {
    /// Loads the MPI that suits the `launcher`. It must come up with this `rank` and `size`, in
    /// its world or in the communicator with the Fortran handle `foreign`.
    pub fn new(
        catalog: &Catalog,
        launcher: Option<Family>,
        rank: usize,
        size: usize,
        foreign: Option<i32>,
    ) -> Result<Self> {
        // An MPI that the user has started and handed over is right by that fact.
        let family = Family::choose(catalog, launcher.filter(|_| foreign.is_none()))?;
        let plugin = catalog.load(family.plugin())?;
        crate::fabric::provide(&plugin.libraries[0]);
        Ok(Self {
            plugin,
            rank,
            size,
            foreign,
            local: OnceLock::new(),
        })
    }

    /// Whether the world is a communicator that the user handed over.
    pub fn is_foreign(&self) -> bool {
        self.foreign.is_some()
    }

    /// The rank and size on this host, for a foreign communicator that has connected.
    pub fn local(&self) -> Option<(usize, usize)> {
        self.local.get().copied()
    }

    /// Copies the communicator. With the ranks in it, and those on this host if it is foreign.
    async fn adopt(
        &self,
        awaited: &[usize],
        is_first: bool,
    ) -> Result<(&'static Library, Handle, [Ranks; 2])> {
        // A thread that is still inside MPI would pair with the peers in place of a second attempt.
        if STARTING.swap(true, SeqCst) {
            bail!(
                Backend,
                "an earlier start-up of backend mpi did not finish, and cannot be repeated. Restart the job."
            );
        }
        let library = Library::get(self.plugin, awaited)
            .await
            .inspect_err(|_| STARTING.store(false, SeqCst))?;
        let (foreign, asks_local) = (self.foreign, self.is_foreign() && is_first);
        let adopt = library.blocking(awaited, move |plugin| {
            let (mut group, mut on_host, mut ranks) = (0, 0, [Ranks::default(); 2]);
            let handle = foreign
                .as_ref()
                .map_or(std::ptr::null(), std::ptr::from_ref);
            // SAFETY: MPI runs, each call fills its last argument, and no handle is used after its end.
            unsafe {
                invoke!(plugin, group_adopt(handle, &mut group))?;
                invoke!(plugin, group_ranks(group, &mut ranks[0]))?;
                if asks_local {
                    invoke!(plugin, group_local(group, &mut on_host))?;
                    invoke!(plugin, group_ranks(on_host, &mut ranks[1]))?;
                    invoke!(plugin, group_free(on_host))?;
                }
            }
            let unclaimed = Unclaimed {
                library,
                group,
                ranks: is_first.then_some(ranks[0]),
            };
            Ok((unclaimed, ranks))
        });
        let adopted = adopt.await;
        STARTING.store(false, SeqCst);
        let (mut unclaimed, ranks) = adopted?;
        unclaimed.ranks = None;
        Ok((library, unclaimed.group, ranks))
    }

    async fn start(&self) -> Result<Box<dyn Transport>> {
        let others: Vec<_> = (0..self.size).filter(|&rank| rank != self.rank).collect();
        // The peers may come only once they have heard that this rank has left the last world.
        let tidy = |_: &_| Ok(Library::running().map_or((), |library| _ = library.tidy()));
        let adopted = poll::audited(std::pin::pin!(self.adopt(&others, true)), tidy).await;
        let (library, group, [Ranks { rank, size }, local]) = adopted?;
        library.tidy();
        if self.is_foreign() {
            let _ = self.local.set((local.rank as usize, local.size as usize));
        }
        if (rank as usize, size as usize) != (self.rank, self.size) {
            bail!(
                Backend,
                "the launcher started this process as rank {} of {}, but {} sees rank {rank} of {size}: the two do not belong together. Use that library's mpiexec, set ALCOLL_MPI_HOME to the launcher's MPI, or give srun the right --mpi option.",
                self.rank,
                self.size,
                self.plugin.libraries[0].display(),
            );
        }
        Ok(Box::new(MpiTransport::new(library, group)?))
    }
}

impl TransportStartup for MpiStartup {
    fn connect(&self) -> Work<'_, Box<dyn Transport>> {
        Box::pin(self.start())
    }

    // There is no channel yet to tell the others through.
    fn abandon(&self, _: &Error) {
        Library::give_up();
    }

    fn linger(&self, plane: Arc<dyn Lingering>) {
        Library::linger(plane);
    }
}

impl Connector for MpiStartup {
    fn connect<'a>(
        &'a self,
        _: &'a [usize],
        rank: usize,
        _: &'a [&'a [u8]],
    ) -> Work<'a, Arc<dyn Collectives>> {
        Box::pin(async move {
            let (library, group, _) = self.adopt(&[], false).await?;
            Mpi::on(library, group, rank, self.size)
        })
    }
}
