//! Keeps the work of a failed communicator from giving anyone garbage.
//!
//! Aborting NCCL makes kernels leave their waits, here and on other ranks, and whatever is queued
//! behind them runs. So the streams stay stuck until no rank can be misled:
//!
//! - Calls that no stream waits for are *freed* once their ranks have all got the error.
//! - All others are freed by a shutdown of the whole job, since garbage could pass from one
//!   communicator to the next.
//!
//! A program that does neither is most likely waiting for its stream, so the process is ended.

use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use alcoll_core::{Communicator, Error, Scope, Stopwatch};

use super::stalls::others;
use super::{Monitor, Watchlist};
use crate::comm::PeerSet;
use crate::heartbeat::GraphHeartbeat;
use crate::op::DeviceOp;
use crate::route::Route;

/// How long the program has to come upon a failure, then to shut down, and how long a shutdown then
/// waits for other ranks that take both.
pub const TO_NOTICE: Duration = Duration::from_secs(4);
const TO_SHUT_DOWN: Duration = Duration::from_secs(10);
const TO_RENDEZVOUS: Duration = Duration::from_secs(20);

/// How long it has before a regroup may begin without it.
const TO_RESCUE: Duration = Duration::from_millis(200);

/// See [`on_blocked`](crate::on_blocked).
pub static ON_BLOCKED: OnceLock<fn(&Error)> = OnceLock::new();

/// Why the process is ended when each of those has passed.
const UNNOTICED: &str =
    "no call could raise that in time, and the program must not go on without the result.";
const NO_SHUTDOWN: &str = "its device is still stuck. To go on after such an error, call alcoll.shutdown() or alcoll.regroup() on every rank before anything waits for the device.";
const NO_RENDEZVOUS: &str = "not every rank has shut down since, so its device cannot be freed.";

/// What has been done about a communicator's failure.
#[derive(Default)]
pub struct Failure {
    /// Present if a call has failed in the background, until the user has got an error.
    pub untold: Option<Arc<Communicator>>,
    has_let_go: bool,
    pub is_freed: bool,
    /// At the shutdown of a failed job, the graphs to block once the queued replays have run out.
    pub graphs: Vec<&'static GraphHeartbeat>,
}

impl Failure {
    pub fn note_lost_call(&mut self, comm: &Arc<Communicator>) {
        if !comm.is_told() {
            self.untold = Some(comm.clone());
        }
    }
}

/// Whether the user has got this failure, or just now another one, which most likely has its cause.
pub fn is_known(comm: &Communicator) -> bool {
    let is_recent = |told: Instant| told.elapsed() < TO_SHUT_DOWN;
    comm.is_told() || comm.last_told().is_some_and(is_recent)
}

/// Whether a call has work on a stream or in the library that may wait for other ranks.
fn is_waiting(op: &DeviceOp) -> bool {
    op.progress.is_in_library.load(SeqCst)
        || (op.progress.is_running() && !matches!(op.route(), Some(Route::Alone)))
}

fn is_replaying(peers: &Arc<PeerSet>) -> bool {
    peers.heartbeat.get().is_some_and(|it| it.is_inside())
}

impl Monitor {
    /// Whether it has work on a stream that may wait for other ranks.
    pub fn is_at_work(&self) -> bool {
        self.runs_ahead && (self.ops().any(is_waiting) || self.peer_sets().iter().any(is_replaying))
    }

    /// The communicator, and its failure that may keep such work from ending.
    pub fn stuck(&self) -> Option<(Arc<Communicator>, Error)> {
        self.failed().filter(|_| self.is_at_work())
    }

    /// Whether the user's streams may have work behind a call.
    pub fn has_consumers(&self, peer_sets: &[Arc<PeerSet>]) -> bool {
        let is_consumed = |op: &DeviceOp| !op.progress.is_released() && op.has_consumers();
        self.ops().any(is_consumed) || peer_sets.iter().any(|peers| peers.is_captured())
    }

    /// Fails the calls that are not over. This comes before any rank may make them pass for ended.
    pub fn poison(&self, failure: &Error) {
        for op in self.ops() {
            let _ = op.progress.poisoned.set(failure.clone());
        }
    }

    /// For each tick after the communicator has failed.
    pub fn contain(&mut self, comm: &Arc<Communicator>, peer_sets: &[Arc<PeerSet>]) {
        let failure = comm.failure().expect("it has failed");
        let is_quiet = self.is_closing && self.entries.is_empty();
        if self.failure.is_freed || is_quiet || !self.runs_ahead {
            return self.free(failure, peer_sets, !is_quiet);
        }
        if self.has_consumers(peer_sets) || !(self.entries.is_empty() || comm.is_told()) {
            return;
        }
        let backend = comm.backend();
        if !std::mem::replace(&mut self.failure.has_let_go, true) {
            self.poison(failure);
            backend.peers().let_go(Scope::Communicator);
        }
        // A launch that is under way may yet leave a kernel.
        let unreleased = self.ops().filter(|op| !op.progress.is_released());
        let mut ranks = unreleased
            .filter(|op| op.vendor().is_some())
            .flat_map(|op| others(comm, op.peers.peer));
        if ranks.all(|rank| backend.peers().has_let_go(rank, Scope::Communicator)) {
            drop(ranks);
            self.free(failure, peer_sets, true);
        }
    }

    /// Lets the streams run on, and frees the library's communicators.
    pub fn free(&mut self, failure: &Error, peer_sets: &[Arc<PeerSet>], abort: bool) {
        self.failure.is_freed = true;
        self.poison(failure);
        for op in self.ops() {
            op.progress.gate.iter().for_each(|gate| gate.raise());
            op.queue.ring.get().inspect(|ring| ring.unblock());
        }
        let vendors = peer_sets.iter().flat_map(|peers| peers.vendors());
        vendors.for_each(|vendor| vendor.close(abort));
    }
}

impl Watchlist {
    /// The stuck communicators that have not been freed, with their failures.
    pub fn stuck(&self) -> impl Iterator<Item = (Arc<Communicator>, Error)> {
        let held = self.monitors.iter().filter(|it| !it.failure.is_freed);
        held.filter_map(Monitor::stuck)
    }

    pub fn stuck_on(&self) -> Option<Error> {
        self.stuck().next().map(|(_, failure)| failure)
    }

    /// For when no work of a world's failed communicators can mislead any rank.
    pub fn free_failed(&mut self, world: &Communicator) {
        for monitor in self.monitors.iter_mut().filter(|it| !it.is_closing) {
            if let Some((comm, device_comm)) = monitor.open()
                && comm.has_world_of(world)
                && let Some(failure) = comm.failure().filter(|_| !monitor.failure.is_freed)
            {
                monitor.free(failure, &device_comm.peer_sets(), true);
            }
        }
    }
}

/// Ends a process that cannot go on.
pub struct Alarm {
    /// Since when work has been stuck or a failure unknown to the user, and since when it is known.
    since: Option<Stopwatch>,
    told_since: Option<Stopwatch>,
    /// Since when a shutdown has been waiting for the other ranks.
    pub rendezvous_since: Option<Stopwatch>,
    /// How many regroups are waiting for them, with limits of their own.
    pub holds: usize,
    /// Those of the graphs whose communicators some rank may have aborted, with the cause.
    pub blocked: Vec<(&'static GraphHeartbeat, Error)>,
}

impl Alarm {
    pub const fn new() -> Self {
        Self {
            since: None,
            told_since: None,
            rendezvous_since: None,
            holds: 0,
            blocked: Vec::new(),
        }
    }

    /// Tells whether there is anything to watch.
    pub fn watch(&mut self, monitors: &mut [Monitor]) -> bool {
        if let Some((_, failure)) = self.blocked.iter().find(|(it, _)| it.is_inside()) {
            end_process(
                failure,
                "a graph of that communicator was replayed after the shutdown. Capture it again.",
            );
        }
        let (mut cause, mut is_told) = (None, false);
        for monitor in monitors.iter_mut().filter(|monitor| !monitor.is_closing) {
            let Some(comm) = monitor.comm.upgrade() else {
                continue;
            };
            let stuck = monitor.stuck().map(|(_, failure)| failure);
            monitor.failure.untold.take_if(|_| comm.is_told());
            // On SYCL nothing is queued behind a call that was lost.
            let is_urgent = monitor.failure.untold.is_some() && monitor.runs_ahead;
            let lost = comm.failure().filter(|_| is_urgent);
            is_told |= stuck.is_some() && is_known(&comm);
            cause = cause.or(stuck).or(lost.cloned());
        }
        let is_watching = cause.is_some();
        if self.holds > 0 {
            (cause, is_told) = (None, false);
        }
        let running = |watch: Option<Stopwatch>| watch.unwrap_or_else(Stopwatch::start);
        self.since = cause.as_ref().map(|_| running(self.since));
        self.told_since = is_told.then(|| running(self.told_since));
        let elapsed = |watch: &mut Option<Stopwatch>| watch.as_mut().map(Stopwatch::elapsed);
        let (since, told) = (elapsed(&mut self.since), elapsed(&mut self.told_since));
        let rendezvous = elapsed(&mut self.rendezvous_since);
        if let (Some(cause), Some(since)) = (&cause, since) {
            let (waited, limit, reason) = match (rendezvous, told) {
                (Some(waited), _) => (waited, TO_RENDEZVOUS, NO_RENDEZVOUS),
                (_, Some(waited)) => (waited, TO_SHUT_DOWN, NO_SHUTDOWN),
                _ => (since, TO_NOTICE, UNNOTICED),
            };
            if limit == TO_NOTICE && (TO_RESCUE..limit).contains(&waited) {
                ON_BLOCKED.get().inspect(|hook| hook(cause));
            } else if waited >= limit {
                end_process(cause, reason);
            }
        }
        is_watching || !self.blocked.is_empty()
    }
}

/// No exit handler runs: one could wait for the device, or store what it has.
fn end_process(cause: &Error, reason: &str) -> ! {
    let text = format!("alcoll: {cause}\nalcoll ends this process, because {reason}\n");
    let _ = std::io::stderr().write_all(text.as_bytes());
    // SAFETY: it takes no pointer, and does not return.
    unsafe { libc::_exit(1) }
}
