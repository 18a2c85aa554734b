//! Runs a [`Node`] over sockets, on a thread that starts only when there is something to do.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use alcoll_core::{Error, ErrorKind, Interrupt, Process, Result, Stopwatch, bail, lock};
use alcoll_tcp::{Key, refused};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::door::Door;
use crate::election::Link;
use crate::inbound::Inbound;
use crate::node::Node;
use crate::outbound::{HASTE, Outbound};
use crate::view::Member;

/// How often time is passed on during a regroup, and how often calls look at the door before one.
const TICK: Duration = Duration::from_millis(20);
/// How long a lack of descriptors may last. The caller may just have raised the limit.
const FAULT: Duration = Duration::from_secs(1);
/// How long the last letters may take to leave.
const PARTING: Duration = Duration::from_millis(500);

/// A process's part in all regroups. It counts as dead once it is [closed](Self::close).
pub struct Agent {
    process: Process,
    shared: Arc<Shared>,
    /// In milliseconds of the system's clock.
    next_look: AtomicU64,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    /// The epochs below this are known to be over.
    over: AtomicU64,
}

struct State {
    node: Node,
    /// A job that is suspended as a whole must not lose its ranks as it resumes.
    clock: Stopwatch,
    thread: Thread,
    /// This process's own trouble with its sockets, for as long as it lasts.
    fault: Option<Error>,
}

enum Thread {
    Unstarted(Box<Sockets>),
    Running(JoinHandle<()>, Arc<OwnedFd>),
    Closed,
}

struct Sockets {
    inbound: Inbound,
    outbound: Outbound,
}

impl Agent {
    /// Members prove to each other that they have `key`. A host may be silent for `silence`.
    pub fn new(own: Member, door: Door, key: Key, silence: Duration) -> Self {
        let sockets = Sockets {
            inbound: Inbound::new(door, key.clone(), own.id, silence),
            outbound: Outbound::new(key, silence),
        };
        let state = State {
            node: Node::new(own),
            clock: Stopwatch::start(),
            thread: Thread::Unstarted(sockets.into()),
            fault: None,
        };
        Self {
            process: Process::current(),
            shared: Arc::new(Shared {
                state: state.into(),
                changed: Condvar::new(),
                over: 0.into(),
            }),
            next_look: 0.into(),
        }
    }

    /// Uses the node, with the time. What it has to send leaves once the agent is [started](Self::start).
    pub fn with<T>(&self, use_it: impl FnOnce(&mut Node, Duration) -> T) -> T {
        let state = &mut *lock(&self.shared.state);
        let result = use_it(&mut state.node, state.clock.elapsed());
        self.shared.publish(&state.node);
        if let Thread::Running(_, waker) = &state.thread {
            wake(waker);
        }
        result
    }

    /// Whether this epoch is known to be over. It starts the agent if anyone is at the door.
    #[inline]
    pub fn is_over(&self, epoch: u64) -> bool {
        // rustix would find the clock through the kernel's own table, and crash under valgrind.
        // SAFETY: all zeroes are a valid time, which the call overwrites.
        let time = unsafe {
            let mut time = std::mem::zeroed();
            libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time);
            time
        };
        let millis = time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000;
        if millis >= self.next_look.load(Relaxed) {
            self.look(millis);
        }
        self.shared.over.load(SeqCst) > epoch
    }

    #[cold]
    fn look(&self, millis: u64) {
        (self.next_look).store(millis + TICK.as_millis() as u64, Relaxed);
        let is_called = match &lock(&self.shared.state).thread {
            Thread::Unstarted(sockets) => {
                let watched = sockets.inbound.watched();
                let mut watched =
                    Vec::from_iter(watched.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
                poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
            }
            _ => return self.next_look.store(u64::MAX, Relaxed),
        };
        if is_called {
            // A regroup tries again, and can raise the error.
            let _ = self.start();
        }
    }

    /// Starts the thread, unless it has been started.
    pub fn start(&self) -> Result<()> {
        let mut state = lock(&self.shared.state);
        if !matches!(state.thread, Thread::Unstarted(_)) {
            return Ok(());
        }
        let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let waker = Arc::new(waker.map_err(|it| refused("make an event", &it.into()))?);
        // The sockets must stay here if there is to be no thread.
        let (give, take) = std::sync::mpsc::channel::<Box<Sockets>>();
        let (shared, woken) = (self.shared.clone(), waker.clone());
        let run = move || take.into_iter().for_each(|it| it.serve(&shared, &woken));
        let handle = match thread::Builder::new()
            .name("alcoll-regroup".into())
            .spawn(run)
        {
            Ok(handle) => handle,
            Err(error) => bail!(
                Backend,
                "cannot start a thread for the regroup: {error}. Raise the limit on threads (ulimit -u)."
            ),
        };
        let running = Thread::Running(handle, waker);
        if let Thread::Unstarted(sockets) = std::mem::replace(&mut state.thread, running) {
            let _ = give.send(sockets);
        }
        Ok(())
    }

    /// Waits until `look` finds something in the node.
    pub fn wait<T>(
        &self,
        interrupt: Interrupt<'_>,
        mut look: impl FnMut(&mut Node, Duration) -> Option<T>,
    ) -> Result<T> {
        self.start()?;
        let mut faultless_at = Instant::now();
        loop {
            let mut state = lock(&self.shared.state);
            let now = state.clock.elapsed();
            if matches!(state.thread, Thread::Closed) {
                bail!(Regroup, "this rank has left the job.");
            } else if let Some(found) = look(&mut state.node, now) {
                return Ok(found);
            }
            match &state.fault {
                Some(fault) if faultless_at.elapsed() >= FAULT => return Err(fault.clone()),
                Some(_) => (),
                None => faultless_at = Instant::now(),
            }
            drop(
                (self.shared.changed.wait_timeout(state, TICK))
                    .unwrap_or_else(PoisonError::into_inner),
            );
            // A signal handler that forks returns here in the child too.
            if interrupt() || !self.process.is_current() {
                bail!(
                    Regroup,
                    "this rank was interrupted in a regroup, and has left the job."
                );
            }
        }
    }

    /// Stops listening, after the last letters have left.
    pub fn close(&self) {
        if !self.process.is_current() {
            return;
        }
        let thread = std::mem::replace(&mut lock(&self.shared.state).thread, Thread::Closed);
        if let Thread::Running(handle, waker) = thread {
            wake(&waker);
            let _ = handle.join();
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // The thread and the sockets are those of the process that this one was forked from.
            return std::mem::forget(self.shared.clone());
        }
        self.close();
    }
}

fn wake(waker: &OwnedFd) {
    // Adding to an eventfd cannot fail.
    let _ = rustix::io::write(waker, &1u64.to_ne_bytes());
}

impl Shared {
    fn publish(&self, node: &Node) {
        if let Some(seat) = node.seat() {
            let is_over = node.summons().is_some() || node.exit().is_some();
            self.over
                .store(seat.view.epoch + u64::from(is_over), SeqCst);
        }
    }
}

impl Sockets {
    fn serve(mut self: Box<Self>, shared: &Shared, waker: &OwnedFd) {
        let served = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let mut ready = Vec::new();
            while let Some(pause) = self.step(shared, &ready) {
                ready = self.pause(waker, pause);
            }
            let started = Instant::now();
            while !self.outbound.is_empty() && started.elapsed() < PARTING {
                let now = lock(&shared.state).clock.elapsed();
                let _ = self.outbound.advance(now, None, &mut Vec::new());
                thread::sleep(HASTE);
            }
        }));
        if let Err(panic) = served {
            let error = Error::new(ErrorKind::Backend, alcoll_core::panic_text(&*panic));
            lock(&shared.state).fault = Some(error);
        }
    }

    /// Tells for each inbound connection whether it is ready.
    fn pause(&self, waker: &OwnedFd, limit: Option<Duration>) -> Vec<bool> {
        let inbound = self.inbound.watched();
        let mut watched =
            Vec::from_iter(inbound.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
        watched.extend(self.outbound.watched());
        watched.push(PollFd::new(waker, PollFlags::IN));
        // Only a signal can make it fail.
        let _ = poll(
            &mut watched,
            limit.and_then(|it| it.try_into().ok()).as_ref(),
        );
        let _ = rustix::io::read(waker, &mut [0; 8]);
        watched.iter().map(|it| !it.revents().is_empty()).collect()
    }

    /// Gives the longest that the next pause may take, or nothing at the end.
    fn step(&mut self, shared: &Shared, ready: &[bool]) -> Option<Option<Duration>> {
        let epoch_of = |state: &MutexGuard<'_, State>| state.node.seat().map(|it| it.view.epoch);
        let (now, epoch, is_watching) = {
            let mut state = lock(&shared.state);
            (
                state.clock.elapsed(),
                epoch_of(&state),
                state.node.is_watching(),
            )
        };
        let (mut links, mut letters) = (Vec::new(), Vec::new());
        let sent = self
            .outbound
            .advance(now, epoch.filter(|_| is_watching), &mut links);
        // All that a dead rank has left here must be read before its death counts.
        let has_deaths = links.iter().any(|(_, link)| *link == Link::Dead);
        let is_ready = |index| has_deaths || ready.get(index) != Some(&false);
        let read = self.inbound.read(is_ready, &mut letters);

        let mut state = lock(&shared.state);
        let now = state.clock.elapsed();
        letters
            .into_iter()
            .for_each(|it| state.node.receive(now, it));
        for (id, link) in links {
            let link = if read.is_err() && link == Link::Dead {
                Link::Unreachable
            } else {
                link
            };
            if epoch_of(&state) == epoch {
                state.node.link(id, link);
            }
        }
        state.node.advance(now);
        let parcels = state.node.take_parcels();
        let has_parcels = !parcels.is_empty();
        for parcel in parcels {
            if let Err(id) = self.outbound.send(now, parcel) {
                state.node.link(id, Link::Unreachable);
            }
        }
        let due = read.and(sent);
        state.fault = due
            .as_ref()
            .err()
            .map(|it| refused("connect the ranks for a regroup", it));
        shared.publish(&state.node);
        let has_moved = epoch_of(&state) != epoch;
        let has_ended = state.node.exit().is_some();
        if has_moved || has_ended {
            shared.changed.notify_all();
        }
        if has_ended || matches!(state.thread, Thread::Closed) {
            return None;
        }
        let tick = state.node.summons().map(|_| TICK);
        drop(state);
        Some(match due {
            // The door stays ready while there is no descriptor to accept with.
            Err(_) => Some(Duration::ZERO).inspect(|_| thread::sleep(TICK)),
            _ if has_parcels || has_moved => Some(Duration::ZERO),
            Ok(due) => due.or(tick),
        })
    }
}
