//! The first communicator: ranks meet, then learn how they share the cores and whether they may
//! read each other's memory.

use std::sync::Arc;

use alcoll_control::{Transport, TransportStartup};
use alcoll_core::{Backend, Error, ErrorKind, Level, Result, Startup, Work, log, random};

use crate::backend::Shm;
use crate::cores::{Allowance, Fit};
use crate::direct::Trial;
use crate::group::Group;
use crate::rendezvous::Rendezvous;
use crate::segment::Segment;
use crate::segment::roster::State;
use crate::transport::Rings;

/// Start-up for ranks that all run on this host.
pub struct LocalStartup {
    rendezvous: Rendezvous,
    has_exited: Box<dyn Fn(usize) -> bool + Send + Sync>,
    /// Each rank's number in the world.
    names: Vec<usize>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Introduction {
    allowance: Allowance,
    trial: Trial,
}

impl LocalStartup {
    /// `job` is the same on these ranks and on no others. `has_exited` tells of a rank that its
    /// launcher has seen end.
    pub fn new(
        job: &str,
        rank: usize,
        size: usize,
        has_exited: impl Fn(usize) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self {
            rendezvous: Rendezvous::new(job, rank, size),
            has_exited: Box::new(has_exited),
            names: (0..size).collect(),
        }
    }

    /// For one host of several: `key` is shared by its ranks alone.
    pub fn within(key: &str, world_ranks: &[usize], rank: usize) -> Arc<dyn Startup> {
        Arc::new(Self {
            names: world_ranks.to_vec(),
            ..Self::new(key, rank, world_ranks.len(), |_| false)
        })
    }

    /// The ranks that have shut down, and whose processes still hold the world's memory.
    pub fn departing(&self) -> Vec<usize> {
        let Some(segment) = self.rendezvous.segment.get() else {
            return Vec::new();
        };
        (0..segment.size())
            .filter(|&rank| segment.state(rank) == State::Left && segment.is_locked(rank))
            .collect()
    }

    /// Only waits for all ranks, which `connect` then need not.
    pub fn gather(&self) -> Work<'_> {
        Box::pin(async { self.meet().await.map(drop) })
    }

    /// Whether all ranks have come.
    pub fn has_gathered(&self) -> bool {
        self.rendezvous.completed().is_some()
    }

    async fn meet(&self) -> Result<Arc<Segment>> {
        let lost = |rank| {
            let text = || {
                format!(
                    "rank {rank} exited without joining the job. Look at its output; every rank must join."
                )
            };
            (self.has_exited)(rank).then(|| Error::new(ErrorKind::Peer, text()))
        };
        let segment = self.rendezvous.attend(&lost, |rank| rank).await?;
        let _ = segment.world_ranks.set(self.names.clone());
        Ok(segment)
    }

    async fn start(&self) -> Result<Box<dyn Backend>> {
        let segment = self.meet().await?;
        let size = segment.size();
        let group = Group::new(
            segment.clone(),
            self.rendezvous.rank,
            Arc::clone(&segment),
            (0..size).collect(),
        );

        let secret = Box::new(random());
        let ours = Introduction {
            allowance: Allowance::of_this_thread(),
            trial: Trial::of(&secret),
        };
        // SAFETY: `stage` gives that many bytes, aligned to a cache line.
        unsafe {
            group
                .stage(size_of::<Introduction>())
                .cast::<Introduction>()
                .write(ours)
        };
        group.sync().await?;
        // SAFETY: every rank has staged one, and any bits make an introduction.
        let read = |rank| unsafe { group.payload(rank).as_ptr().cast::<Introduction>().read() };
        let (allowances, trials): (Vec<_>, Vec<_>) = (0..size)
            .map(read)
            .map(|rank| (rank.allowance, rank.trial))
            .unzip();
        group.post(group.others().all(|rank| trials[rank].succeeds()).into());
        group.wait().await?;

        let direct = group.common_word() != 0;
        let fit = Fit::of(&allowances);
        if group.rank == 0 {
            let reads = if direct {
                "allowed"
            } else {
                "denied, so large messages are copied twice"
            };
            log(Level::Info, || {
                format!("shm: {fit}; direct reads are {reads}")
            });
        }
        Ok(Box::new(Shm::new(
            group,
            fit,
            trials.iter().map(|trial| trial.pid).collect(),
            direct,
        )))
    }
}

impl Startup for LocalStartup {
    fn connect(&self) -> Work<'_, Box<dyn Backend>> {
        Box::pin(self.start())
    }

    fn abandon(&self, failure: &Error) {
        self.rendezvous
            .segment
            .get()
            .inspect(|segment| segment.leave(self.rendezvous.rank, Some(failure)));
    }
}

impl TransportStartup for LocalStartup {
    fn connect(&self) -> Work<'_, Box<dyn Transport>> {
        Box::pin(async { Ok(Box::new(Rings::new(self.meet().await?, self.rendezvous.rank)?) as _) })
    }

    fn abandon(&self, failure: &Error) {
        Startup::abandon(self, failure);
    }
}
