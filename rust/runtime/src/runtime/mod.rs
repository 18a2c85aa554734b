//! The one owner of the job's state, and who may change it.
//!
//! No lock here is held across a call of the front end. Python takes `state` only with the GIL, so
//! `fork`, which needs the GIL, cannot copy it locked. A framework's threads lock only a [`Slot`].

mod elastic;
mod leave;
mod mark;
mod regroup;
mod start;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Duration;

use alcoll_core::{Error, ErrorKind, Process, Result, bail, lock};
use alcoll_launch::{Identity, Launcher, Supervision};
use alcoll_tcp::Address;

use crate::frontend::{Frontend, pause};
use crate::job::{Job, Options, Seat};
use crate::registry::Ending;
use mark::place;

/// A process's part in one job after another. A program has one.
pub struct Runtime {
    made_in: Process,
    slots: OnceLock<Box<Slot>>,
    state: Mutex<State>,
    /// Whether the user has been told of a lost peer since the last start-up.
    lost_a_peer: AtomicBool,
    /// How the program is known to end, once it has begun to.
    ending: OnceLock<Ending>,
    /// That of the latest world.
    epoch: AtomicU64,
    supervision: OnceLock<Option<Supervision>>,
}

#[derive(Default)]
struct State {
    joining: Option<(Process, ThreadId)>,
    /// An identity that counts in place of the launcher's.
    adopted: Option<Identity>,
    /// What the last regroup has made of this process, which counts next; with rank 0's address.
    regrouped: Option<(Identity, Option<Address>)>,
    /// What the program has said of its place, which counts next.
    seat: Option<Seat>,
    /// The [`place`] of the last job's rank, and the local rank and size that it turned out to have.
    found: Option<(u64, usize, usize)>,
    /// The timeout of the last start-up that was tried, which also bounds the wait at exit.
    timeout: Option<Duration>,
    /// What a newcomer has asked for before it could join.
    deferred: Options,
    must_fail: bool,
    /// Whether a non-blocking call of an earlier job has failed, and the traces that those began.
    has_failed_requests: bool,
    traces: HashSet<PathBuf>,
}

/// One process's job. A forked child that joins one adds a slot of its own: its parent's may be
/// locked for good, and what is in it is not the child's to end.
struct Slot {
    owner: Process,
    job: Mutex<Option<Arc<Job>>>,
    /// The [`place`] that the launcher gave the job's rank, or 0 with no job.
    place: AtomicU64,
    next: OnceLock<Box<Slot>>,
}

impl Default for Runtime {
    fn default() -> Self {
        Self {
            made_in: Process::current(),
            slots: OnceLock::new(),
            state: Mutex::default(),
            lost_a_peer: false.into(),
            ending: OnceLock::new(),
            epoch: 0.into(),
            supervision: OnceLock::new(),
        }
    }
}

impl Runtime {
    /// This process's slot, or else that of the nearest ancestor that has joined a job.
    #[inline]
    fn last_slot(&self) -> Option<&Slot> {
        let mut slot = self.slots.get()?;
        while let Some(next) = slot.next.get() {
            slot = next;
        }
        Some(slot)
    }

    #[inline]
    fn own_slot(&self) -> Option<&Slot> {
        self.last_slot().filter(|slot| slot.owner.is_current())
    }

    /// Reads the job, if this process is in one. `read` runs under a lock, so it must be brief.
    #[inline]
    pub fn with_job<T>(&self, read: impl FnOnce(&Arc<Job>) -> T) -> Option<T> {
        lock(&self.own_slot()?.job).as_ref().map(read)
    }

    /// Whether this process was forked by a rank, and has joined no job of its own.
    pub fn is_child_of_rank(&self) -> bool {
        self.slots.get().is_some() && self.own_slot().is_none()
    }

    /// How many regroups have led to the latest world.
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Relaxed)
    }

    /// From the next start-up on, `identity` counts in place of the launcher's.
    pub fn adopt(&self, identity: Option<Identity>) {
        lock(&self.state).adopted = identity;
    }

    /// What the launcher says about this process. Joins nothing.
    pub fn identify(&self) -> Result<Identity> {
        let state = lock(&self.state);
        let told = |it: &Seat| Identity::told(it.rank, it.size, &it.address.to_string());
        let adopted = state
            .adopted
            .clone()
            .or_else(|| state.regrouped.as_ref().map(|it| it.0.clone()))
            .or_else(|| state.seat.as_ref().map(told));
        drop(state);
        (adopted.map_or_else(alcoll_launch::identify, Ok))
            .map_err(|error| Error::new(ErrorKind::Backend, error.to_string()))
    }

    /// Answers a question about this process's place. That joins the job only if it is a rank's
    /// first call: a worker, or one rank alone after a shutdown, would wait in vain.
    pub fn ask<T>(&self, frontend: &dyn Frontend, question: fn(&Identity) -> T) -> Result<T> {
        if let Some(answer) = self.with_job(|job| question(&job.identity)) {
            return Ok(answer);
        }
        let mut identity = self.identify()?;
        let has_tried = lock(&self.state).timeout.is_some();
        let is_first = !has_tried && !self.is_exiting() && self.made_in.is_current();
        if is_first && !self.is_worker(&identity) && !self.is_newcomer(frontend)? {
            return Ok(question(&self.join(frontend, Options::default())?.identity));
        }
        let place = place(&identity);
        let found = lock(&self.state).found.filter(|found| found.0 == place);
        if let Some((_, rank, size)) = found {
            (identity.local_rank, identity.local_size) = (rank, size);
        } else {
            mark::correct(&mut identity);
        }
        Ok(question(&identity))
    }

    /// For an error that is on its way to the user.
    pub fn note_raised(&self, error: &Error) {
        if matches!(error.kind(), ErrorKind::Peer | ErrorKind::PeerInterrupted) {
            self.lost_a_peer.store(true, Relaxed);
        }
    }

    /// Whether an ancestor of this process is the rank that `identity` names.
    fn is_worker(&self, identity: &Identity) -> bool {
        let place = place(identity);
        (self.last_slot()).is_some_and(|slot| slot.place.load(Relaxed) == place)
            || mark::is_anothers(place)
    }

    /// Joins the job and waits for all ranks. In a job already, this changes only the timeout.
    #[cold]
    pub fn join(&self, frontend: &dyn Frontend, options: Options) -> Result<Arc<Job>> {
        if let Some(job) = self.with_job(Arc::clone)
            && (options.comm.is_some() || options.backend.is_some_and(|it| !job.selection.fits(it)))
        {
            bail!(
                Unusable,
                "alcoll has started already, with another backend or communicator. Call init before any other function, or shutdown() first."
            );
        }
        let is_seated = |job: Arc<Job>| {
            job.identity.launcher == Launcher::Init && lock(&self.state).seat == options.seat
        };
        if options.seat.is_some() && self.with_job(Arc::clone).is_some_and(|job| !is_seated(job)) {
            bail!(
                Unusable,
                "alcoll has started already, with another rank, size or address. Call init before any other function, or shutdown() first."
            );
        }
        let job = self.exclusively(frontend, |_| true, || self.start(frontend, &options))?;
        if let Some(timeout) = options.timeout {
            job.world.set_timeout(timeout);
            lock(&self.state).timeout = Some(timeout);
        }
        Ok(job)
    }

    /// Of several threads, one starts a world and the others wait for it. They take any job that `serves`.
    fn exclusively(
        &self,
        frontend: &dyn Frontend,
        serves: impl Fn(&Arc<Job>) -> bool,
        start: impl FnOnce() -> Result<Arc<Job>>,
    ) -> Result<Arc<Job>> {
        let us = (Process::current(), thread::current().id());
        loop {
            let mut state = lock(&self.state);
            if let Some(job) = self.with_job(Arc::clone).filter(&serves) {
                return Ok(job);
            }
            match state.joining.filter(|(process, _)| process.is_current()) {
                None => break state.joining = Some(us),
                Some(joiner) if joiner == us => bail!(
                    Unusable,
                    "a signal handler called alcoll while this rank was still joining the job"
                ),
                Some(_) => drop(state),
            }
            pause(frontend, Duration::from_millis(1))?;
        }
        let job = start();
        lock(&self.state).joining = None;
        job
    }

    /// Makes it this process's job.
    fn install(&self, job: &Arc<Job>, place: u64) {
        self.lost_a_peer.store(false, Relaxed);
        let slot = self.own_slot().unwrap_or_else(|| {
            let vacant = self.last_slot().map_or(&self.slots, |slot| &slot.next);
            vacant.get_or_init(|| {
                Box::new(Slot {
                    owner: Process::current(),
                    job: Mutex::default(),
                    place: 0.into(),
                    next: OnceLock::new(),
                })
            })
        });
        let old = lock(&slot.job).replace(job.clone());
        slot.place.store(place, Relaxed);
        drop(old);
    }
}
