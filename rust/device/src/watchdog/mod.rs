//! A thread that sees device work through, since no caller waits for it.
//!
//! It ends a communicator whose work is stuck because of a lost rank, the library or a timeout.
//! It then keeps that work from giving anyone garbage: see [`failure`].

mod failure;
mod stalls;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use alcoll_core::{Communicator, Error, Process, Result, Stopwatch, bail, lock};

use crate::comm::{DeviceComm, PeerSet};
use crate::{fence::StreamFence, group::Group, op::DeviceOp};
use failure::{Alarm, Failure};

pub use failure::{ON_BLOCKED, TO_NOTICE, is_known};
pub use stalls::{blame, others};

const TICK: Duration = Duration::from_millis(20);
/// How long calls that nobody has waited for may stand still at shutdown, and how long a send may
/// outlast a receiver that has left.
pub const GRACE: Duration = Duration::from_secs(1);

type Inbox = Mutex<Vec<(Arc<Communicator>, Arc<DeviceOp>)>>;

pub struct Watchdog {
    thread: OnceLock<(Process, Thread)>,
    /// New calls wait here, so that making one never waits for a tick.
    inbox: Inbox,
    list: Mutex<Watchlist>,
}

pub struct Entry {
    /// Keeps this rank from leaving while its device works.
    _comm: Arc<Communicator>,
    op: Arc<DeviceOp>,
    /// Since when it has been first in its launch queue, with its host phases over.
    since: Option<Stopwatch>,
}

/// A communicator that has been used with a device.
#[derive(Default)]
pub struct Monitor {
    comm: Weak<Communicator>,
    device_comm: Weak<DeviceComm>,
    /// Whether its streams can wait for other ranks.
    runs_ahead: bool,
    /// Its calls that are not over, oldest first.
    pub entries: Vec<Entry>,
    /// Whether shutdown found it in good order.
    pub is_closing: bool,
    /// Since when a send has outlasted its receiver.
    orphaned_since: Option<Stopwatch>,
    pub failure: Failure,
}

pub struct Watchlist {
    pub monitors: Vec<Monitor>,
    fences: Vec<(Arc<StreamFence>, Option<Arc<Group>>)>,
    pub alarm: Alarm,
    on_release: Option<fn()>,
}

impl Watchdog {
    pub const fn new() -> Self {
        Self {
            thread: OnceLock::new(),
            inbox: Mutex::new(Vec::new()),
            list: Mutex::new(Watchlist {
                monitors: Vec::new(),
                fences: Vec::new(),
                alarm: Alarm::new(),
                on_release: None,
            }),
        }
    }

    pub fn is_running(&self) -> bool {
        self.thread.get().is_some_and(|(its, _)| its.is_current())
    }

    pub fn on_release(&self, hook: Option<fn()>) {
        // A forked child may find the list locked for good.
        if self.thread.get().is_none() || self.is_running() {
            self.list().on_release = hook;
        }
    }

    pub fn list(&self) -> MutexGuard<'_, Watchlist> {
        lock(&self.list)
    }

    /// The list after a tick on this thread.
    pub fn ticked(&self) -> MutexGuard<'_, Watchlist> {
        let mut list = self.list();
        list.tick(&self.inbox);
        list
    }

    /// The list, once the thread runs.
    fn started(&'static self) -> Result<MutexGuard<'static, Watchlist>> {
        let list = self.list();
        if self.thread.get().is_none() {
            let builder = thread::Builder::new().name("alcoll-watchdog".into());
            let thread = match builder.spawn(|| self.run()) {
                Ok(handle) => handle.thread().clone(),
                Err(error) => bail!(
                    Backend,
                    "cannot start the watchdog thread: {error}. Raise the limit on threads (ulimit -u)."
                ),
            };
            let _ = self.thread.set((Process::current(), thread));
        }
        Ok(list)
    }

    pub fn wake(&self) {
        self.thread.get().inspect(|(_, thread)| thread.unpark());
    }

    pub fn expect(
        &'static self,
        fence: &Arc<StreamFence>,
        group: Option<Arc<Group>>,
    ) -> Result<()> {
        self.started()?.fences.push((fence.clone(), group));
        self.wake();
        Ok(())
    }

    pub fn register(&'static self, comm: &Arc<Communicator>, its: &Arc<DeviceComm>) -> Result<()> {
        self.started()?.monitors.push(Monitor {
            comm: Arc::downgrade(comm),
            device_comm: Arc::downgrade(its),
            runs_ahead: its.accelerator.runs_ahead(),
            ..Monitor::default()
        });
        Ok(())
    }

    pub fn track(&self, comm: &Arc<Communicator>, op: &Arc<DeviceOp>) {
        lock(&self.inbox).push((comm.clone(), op.clone()));
        self.wake();
    }

    /// Whether a communicator is watched and passes `test`, with all its calls so far.
    pub fn finds(&self, comm: &Arc<Communicator>, test: fn(&Monitor) -> bool) -> bool {
        let mut list = self.list();
        list.admit(&self.inbox);
        let is_ours = |monitor: &&Monitor| monitor.comm.as_ptr() == Arc::as_ptr(comm);
        list.monitors.iter().filter(is_ours).any(test)
    }

    fn run(&self) {
        loop {
            // Sleeping is not parking, so calls in a row do not each pay for a wake-up.
            thread::sleep(TICK);
            if !std::panic::catch_unwind(|| self.list().tick(&self.inbox)).unwrap_or(true) {
                // A communicator with no call here can fail too, and its peers then wait for our
                // word.
                thread::park_timeout(GRACE);
            }
        }
    }
}

impl Monitor {
    pub fn peer_sets(&self) -> Vec<Arc<PeerSet>> {
        let device_comm = self.device_comm.upgrade();
        device_comm.map_or_else(Vec::new, |it| it.peer_sets())
    }

    pub fn ops(&self) -> impl Iterator<Item = &DeviceOp> {
        self.entries.iter().map(|entry| &*entry.op)
    }

    /// The communicator, unless it has failed.
    pub fn alive(&self) -> Option<Arc<Communicator>> {
        self.comm.upgrade().filter(|comm| comm.failure().is_none())
    }

    /// The communicator and its failure, if it has one.
    pub fn failed(&self) -> Option<(Arc<Communicator>, Error)> {
        let comm = self.comm.upgrade()?;
        comm.failure().cloned().map(|failure| (comm, failure))
    }

    fn open(&self) -> Option<(Arc<Communicator>, Arc<DeviceComm>)> {
        self.comm.upgrade().zip(self.device_comm.upgrade())
    }
}

impl Watchlist {
    fn admit(&mut self, inbox: &Inbox) {
        for (comm, op) in std::mem::take(&mut *lock(inbox)) {
            let key = Arc::as_ptr(&op.device_comm);
            let is_its = |it: &&mut Monitor| it.device_comm.as_ptr() == key;
            let monitor = self
                .monitors
                .iter_mut()
                .find(is_its)
                .expect("`register` comes first");
            monitor.entries.push(Entry {
                _comm: comm,
                op,
                since: None,
            });
        }
    }

    /// Tells whether there is anything to watch.
    fn tick(&mut self, inbox: &Inbox) -> bool {
        // Before the calls are admitted: one that comes later sees the failure and is not launched.
        let look = |it: &Monitor| it.open().map(|open| (open.0.failure().is_some(), open));
        let opened: Vec<_> = self.monitors.iter().map(look).collect();
        self.admit(inbox);
        let (mut has_released, mut is_busy) = (false, false);
        for (monitor, open) in self.monitors.iter_mut().zip(&opened) {
            let &Some((had_failed, (ref comm, ref device_comm))) = open else {
                continue;
            };
            let before = monitor.entries.len();
            monitor.entries.retain(|Entry { op, .. }| {
                let is_over = op.progress.is_over();
                if is_over && op.progress.error().is_some_and(|it| !it.is_harmless()) {
                    monitor.failure.note_lost_call(comm);
                }
                !is_over
            });
            has_released |= monitor.entries.len() < before;
            let peer_sets = device_comm.peer_sets();
            if had_failed {
                monitor.contain(comm, &peer_sets);
            } else if comm.failure().is_none()
                && let Err(error) = monitor.examine(comm, &peer_sets)
            {
                comm.end(error);
            }
            is_busy |= !monitor.entries.is_empty()
                || (comm.failure().is_some() && !had_failed)
                || peer_sets.iter().any(|peers| peers.is_captured());
        }
        let before = self.fences.len();
        self.fences.retain(|(fence, _)| !fence.is_released());
        if has_released || self.fences.len() < before {
            self.on_release.inspect(|hook| hook());
        }
        is_busy |= self.alarm.watch(&mut self.monitors);
        drop(opened);
        self.monitors.retain(|monitor| monitor.open().is_some());
        is_busy || !self.fences.is_empty()
    }
}
