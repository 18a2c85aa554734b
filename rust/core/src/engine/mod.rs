//! Who advances the work: the caller where it can, and a progress thread otherwise.
//!
//! A blocking call is polled on its caller's thread and touches no queue. If it stalls or takes
//! long it joins the non-blocking calls in the [`Queue`]. A thread that waits for a queued call
//! advances all of them, on every communicator, and the progress thread stands aside meanwhile
//! so that it does not compete for a core.

mod backoff;
pub(crate) mod lane;
pub(crate) mod queue;
pub(crate) mod trace;
pub(crate) mod waiters;
pub(crate) mod watch;

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::task::Poll;
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use crate::engine::backoff::Backoff;
use crate::engine::queue::{Job, Queue, Slot, Sweep, TICK};
use crate::engine::trace::Trace;
use crate::engine::waiters::Waiters;
use crate::lost::Excuse;
use crate::settings::DEFAULT_WARN_AFTER;
use crate::settings::pin_this_thread;
use crate::{Doorbell, Error, PollContext, Process, Result, SpinPolicy, Stopwatch, bail, lock};

/// Polls that a small call gets before its caller prepares for a real wait.
const BRIEF_POLLS: u32 = 16;

/// How long work that no peer counts on may stand still at shutdown before it is given up.
const LINGER: Duration = Duration::from_secs(1);

/// Asked at every tick of a wait whether a signal should end it.
pub type Interrupt<'a> = &'a mut (dyn FnMut() -> bool + Send);

/// How a wait ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waited {
    /// The call has ended.
    Done,
    /// The time was up first.
    Expired,
    /// The [`Interrupt`] said so.
    Interrupted,
}

/// Ties a world's calls to the job's membership, which outlasts the world. Nothing here may block.
pub trait Observer: Send + Sync {
    /// Fails once some rank has begun a regroup. It is asked wherever a call would not notice that
    /// the rank has left the world, so it must take only nanoseconds most of the time.
    fn check(&self) -> Result<()>;

    /// A call has waited for these ranks of the world until its timeout.
    fn note_overdue(&self, ranks: Vec<usize>);

    /// The program has got a timeout, of this rank's or of another's.
    fn note_timeout_raised(&self);
}

/// A number that no other running thread has.
#[inline(always)]
pub(crate) fn this_thread() -> usize {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_self() as usize }
}

/// A communicator, as far as the engine knows it.
pub(crate) trait Client: Send + Sync + 'static {
    /// What its calls give.
    type Outcome: Send;

    /// See [`Messages::relieve`](crate::Messages::relieve).
    fn relieve(&self) -> bool;
}

pub(crate) struct Engine<C: Client> {
    pub process: Process,
    pub queue: Queue<C::Outcome>,
    pub trace: Trace,
    /// How long a call may stand still before the first warning. The wait then doubles.
    pub warn_after: Duration,
    pub observer: Option<Arc<dyn Observer>>,
    /// Whether a regroup has put another world in this one's place.
    pub is_superseded: AtomicBool,
    pub stalled: Mutex<Waiters>,
    /// The first peer that this process lost, on any communicator.
    pub first_loss: OnceLock<Error>,
    /// The latest deadlock that this rank was in or behind.
    pub deadlock: Mutex<Option<Error>>,
    /// Whether a call has returned a loss to the user.
    pub is_loss_told: AtomicBool,
    pub told_at: Mutex<Option<Instant>>,
    /// Whether the user has got any error but a harmless one.
    pub is_failure_known: Excuse,
    /// The world's, which is the first communicator.
    pub size: OnceLock<usize>,
    /// The thread that joined the job.
    pub starter: usize,
    /// Absent during start-up. The world owns it, since a handle that is kept holds the engine.
    doorbell: OnceLock<(Weak<dyn Doorbell>, SpinPolicy)>,
    communicators: Mutex<Vec<Weak<C>>>,
    timeout_millis: AtomicU64,
    /// Threads that are advancing the queue while they wait.
    waiters: AtomicUsize,
    progress_cpu: Option<usize>,
    progress: Mutex<Option<JoinHandle<()>>>,
    progress_thread: OnceLock<Thread>,
    stopped: AtomicBool,
}

impl<C: Client> Engine<C> {
    pub fn new(timeout: Duration, progress_cpu: Option<usize>, trace: Trace) -> Self {
        let engine = Self {
            process: Process::current(),
            queue: Queue::new(),
            trace,
            warn_after: DEFAULT_WARN_AFTER,
            observer: None,
            is_superseded: false.into(),
            stalled: Mutex::default(),
            first_loss: OnceLock::new(),
            deadlock: Mutex::default(),
            is_loss_told: false.into(),
            told_at: Mutex::default(),
            is_failure_known: Excuse::default(),
            size: OnceLock::new(),
            starter: this_thread(),
            doorbell: OnceLock::new(),
            communicators: Mutex::default(),
            timeout_millis: 0.into(),
            waiters: 0.into(),
            progress_cpu,
            progress: Mutex::default(),
            progress_thread: OnceLock::new(),
            stopped: false.into(),
        };
        engine.set_timeout(timeout);
        engine
    }

    /// See [`Observer::check`].
    #[inline]
    pub fn check_membership(&self) -> Result<()> {
        self.observer.as_ref().map_or(Ok(()), |it| it.check())
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_millis.load(Relaxed))
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.timeout_millis
            .store(timeout.as_millis().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    pub fn set_doorbell(&self, doorbell: &Arc<dyn Doorbell>) {
        let spin_policy = doorbell.spin_policy();
        let _ = self.doorbell.set((Arc::downgrade(doorbell), spin_policy));
    }

    fn doorbell(&self) -> Option<Arc<dyn Doorbell>> {
        self.doorbell.get()?.0.upgrade()
    }

    pub fn register(&self, communicator: &Arc<C>) {
        let mut all = lock(&self.communicators);
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(communicator));
    }

    pub fn communicators(&self) -> Vec<Arc<C>> {
        lock(&self.communicators)
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(SeqCst)
    }

    #[inline]
    fn spin_policy(&self) -> SpinPolicy {
        self.doorbell
            .get()
            .map_or_else(SpinPolicy::default, |(_, spin_policy)| *spin_policy)
    }

    pub fn ring(&self) {
        self.doorbell().inspect(|doorbell| doorbell.ring());
    }

    /// Polls a job that is in no queue.
    #[inline(always)]
    pub fn poll(&self, job: &mut Job<C::Outcome>, cx: &PollContext) -> Option<Result<C::Outcome>> {
        let Poll::Ready(result) = cx.poll(&mut job.work) else {
            return None;
        };
        self.pass_turn();
        Some(result)
    }

    /// Follows a call that ended outside the queue, where another may be waiting for its lane.
    #[inline(always)]
    pub fn pass_turn(&self) {
        if !self.queue.is_empty() {
            self.ring();
        }
    }

    /// Polls for a few microseconds at most.
    #[inline(always)]
    pub fn attempt_briefly(&self, job: &mut Job<C::Outcome>) -> Option<Result<C::Outcome>> {
        let mut polls = if self.spin_policy().spin.is_zero() {
            1
        } else {
            BRIEF_POLLS
        };
        while polls > 0 {
            let cx = PollContext::default();
            if let Some(result) = self.poll(job, &cx) {
                return Some(result);
            }
            // A poll that moves may have copied a whole stride.
            polls = polls.saturating_sub(if cx.progressed() { BRIEF_POLLS / 4 } else { 1 });
        }
        None
    }

    /// Polls until it is time to sleep, to look for signals, or to help queued calls.
    pub fn attempt(&self, job: &mut Job<C::Outcome>) -> Option<Result<C::Outcome>> {
        self.attempt_with(|cx| self.poll(job, cx))
    }

    /// [`attempt`](Self::attempt) for any number of jobs, which `poll` polls.
    #[inline]
    pub fn attempt_with<T>(&self, mut poll: impl FnMut(&PollContext) -> Option<T>) -> Option<T> {
        let mut backoff = Backoff::new(self.spin_policy());
        let mut started = None;
        loop {
            let cx = PollContext::default();
            if let Some(result) = poll(&cx) {
                return Some(result);
            }
            let go_on = if cx.progressed() {
                backoff.reset();
                started.get_or_insert_with(Instant::now).elapsed() < TICK
            } else {
                backoff.snooze()
            };
            if !go_on || !self.queue.is_empty() {
                return None;
            }
        }
    }

    /// Hands a job to the progress thread.
    pub fn detach(&self, job: Job<C::Outcome>) -> Arc<Slot<C::Outcome>> {
        let slot = self.queue.push(job, true);
        self.rouse();
        slot
    }

    /// Advances the queue a little, where no progress thread does.
    pub fn nudge(&self) {
        if self.progress_thread.get().is_none() && self.process.is_current() {
            self.note(self.queue.try_sweep());
        }
    }

    /// Makes whoever is in charge of the queue look at it.
    fn rouse(&self) {
        if !self.queue.is_empty() {
            self.ring();
            self.progress_thread.get().inspect(|thread| thread.unpark());
        }
    }

    /// Advances the queue until `slot` is done.
    pub fn wait(
        &self,
        slot: &Slot<C::Outcome>,
        limit: Option<Duration>,
        interrupt: Interrupt<'_>,
    ) -> Waited {
        self.wait_until(|| slot.is_done(), limit, interrupt)
    }

    /// Advances the queue until a job brings about `done`.
    pub fn wait_until(
        &self,
        done: impl Fn() -> bool,
        limit: Option<Duration>,
        interrupt: Interrupt<'_>,
    ) -> Waited {
        let mut watch = limit.map(|_| Stopwatch::start());
        let mut left = || watch.as_mut().and_then(|watch| watch.left(limit));
        let mut backoff = Backoff::new(self.spin_policy());
        // A signal handler that forks returns here in the child too.
        while !done() && self.process.is_current() {
            let tick = Instant::now() + left().map_or(TICK, |left| left.min(TICK));
            self.waiters.fetch_add(1, SeqCst);
            self.drive(&mut backoff, tick, &done);
            self.waiters.fetch_sub(1, SeqCst);
            let expired = !done() && left().is_some_and(|left| left.is_zero());
            if expired {
                self.note(self.queue.sweep(true));
            }
            self.rouse();
            if done() {
                break;
            } else if interrupt() {
                return Waited::Interrupted;
            } else if expired {
                return Waited::Expired;
            }
        }
        Waited::Done
    }

    fn note(&self, sweep: Sweep) -> Sweep {
        if sweep.finished {
            self.ring();
        }
        sweep
    }

    /// Advances the queue until `enough` or `deadline`. Tells whether anything moved.
    fn drive(&self, backoff: &mut Backoff, deadline: Instant, enough: impl Fn() -> bool) -> bool {
        let mut moved = false;
        while !enough() {
            if self.note(self.queue.try_sweep()).progressed
                || (!backoff.snooze() && self.sleep(backoff, deadline, &enough))
            {
                backoff.reset();
                moved = true;
            }
            if Instant::now() >= deadline {
                break;
            }
        }
        moved
    }

    /// Sleeps, unless a last look finds progress, which it then reports.
    fn sleep(&self, backoff: &mut Backoff, deadline: Instant, enough: impl Fn() -> bool) -> bool {
        let armed = self.doorbell().map(|doorbell| (doorbell.arm(), doorbell));
        let sweep = self.note(self.queue.sweep(false));
        if sweep.progressed {
            return true;
        }
        let relieve = |any, communicator: &Arc<C>| communicator.relieve() || any;
        if enough() || self.communicators().iter().fold(false, relieve) {
            return false;
        }
        let limit = deadline.saturating_duration_since(Instant::now());
        let nap = (backoff.stalled() / 8)
            .clamp(Duration::from_micros(50), Duration::from_millis(5))
            .min(limit);
        match armed {
            Some((token, doorbell)) => {
                doorbell.sleep(token, if sweep.unsignalled { nap } else { limit })
            }
            None => thread::sleep(nap),
        }
        false
    }

    /// Starts the progress thread, unless it runs. This involves no other rank.
    pub fn start_progress(self: &Arc<Self>) -> Result<()> {
        let mut progress = lock(&self.progress);
        if progress.is_none() && !self.is_stopped() {
            let engine = self.clone();
            let builder = thread::Builder::new().name("alcoll-progress".into());
            // malloc gives a thread its arena at first use. If memory is short by then, each of the
            // thread's allocations takes a page, which no reserve could cover.
            let (started, has_started) = mpsc::channel();
            let run = move || {
                let _ = started.send(Box::new(0u8));
                engine.run_progress()
            };
            let handle = match builder.spawn(run) {
                Ok(handle) => handle,
                Err(error) => bail!(
                    Backend,
                    "cannot start the progress thread: {error}. Raise the limit on threads (ulimit -u)."
                ),
            };
            let _ = has_started.recv();
            let _ = self.progress_thread.set(handle.thread().clone());
            *progress = Some(handle);
        }
        Ok(())
    }

    fn run_progress(&self) {
        // The settings have tried this CPU; if it has gone since, running anywhere is the best.
        let _ = self.progress_cpu.map(pin_this_thread);
        let idle = || self.queue.is_empty() || self.waiters.load(SeqCst) > 0 || self.is_stopped();
        let mut backoff = Backoff::new(self.spin_policy());
        while !self.is_stopped() {
            if idle() {
                thread::park();
            } else {
                self.drive(&mut backoff, Instant::now() + TICK, idle);
            }
        }
    }

    /// Lets non-blocking calls finish for as long as they move.
    pub fn linger(&self, interrupt: Interrupt<'_>) {
        let mut backoff = Backoff::new(self.spin_policy());
        let mut standstill = Stopwatch::start();
        self.waiters.fetch_add(1, SeqCst);
        while self.queue.has_lingering() && standstill.elapsed() < LINGER && !interrupt() {
            if self.drive(&mut backoff, Instant::now() + TICK, || {
                !self.queue.has_lingering()
            }) {
                standstill = Stopwatch::start();
            }
        }
        self.waiters.fetch_sub(1, SeqCst);
    }

    /// Fails every communicator with `fail`, ends all queued calls and stops the thread.
    pub fn stop(&self, fail: impl Fn(&C)) {
        self.stopped.store(true, SeqCst);
        self.communicators()
            .iter()
            .for_each(|communicator| fail(communicator));
        self.ring();
        if let Some(handle) = lock(&self.progress).take() {
            handle.thread().unpark();
            let _ = handle.join();
        }
        while !self.queue.is_empty() {
            self.note(self.queue.sweep(false));
        }
    }
}
