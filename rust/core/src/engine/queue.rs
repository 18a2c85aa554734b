//! Calls that outlived their first attempt, where any thread can advance them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::{Error, PollContext, Result, Stall, Work, lock};

/// How often blocked work checks on its peers, its deadline and signals.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// A call in progress, with its lane and its number there.
pub(crate) struct Job<T> {
    pub lane: usize,
    pub number: u64,
    /// Whether other ranks count on it: it is a send or a collective, and carries its own data.
    pub is_owed: bool,
    pub work: Work<'static, T>,
}

/// Where a queued job's result arrives.
pub(crate) struct Slot<T> {
    done: AtomicBool,
    result: Mutex<Option<Result<T>>>,
    /// Whom the job's lane was blocked on at the last audit.
    pub awaited: Mutex<Vec<usize>>,
    /// The call at the front of its lane, if that stood still then.
    pub stall: Mutex<Option<Arc<Stall>>>,
    pub is_given_up: AtomicBool,
    /// Whether shutdown gives the job time to finish.
    lingers: bool,
}

impl<T> Slot<T> {
    fn new(result: Option<Result<T>>, lingers: bool) -> Arc<Self> {
        Arc::new(Self {
            done: result.is_some().into(),
            result: result.into(),
            awaited: Mutex::default(),
            stall: Mutex::default(),
            is_given_up: false.into(),
            lingers,
        })
    }

    /// Once true, the job no longer touches its tensors.
    pub fn is_done(&self) -> bool {
        self.done.load(SeqCst)
    }

    pub fn stall(&self) -> Option<Arc<Stall>> {
        lock(&self.stall).clone().filter(|_| !self.is_done())
    }

    pub fn take(&self) -> Option<Result<T>> {
        lock(&self.result).take()
    }
}

type Entry<T> = (Job<T>, Arc<Slot<T>>);

struct Active<T> {
    lanes: BTreeMap<usize, VecDeque<Entry<T>>>,
    next_audit: Instant,
}

/// What one pass over the queue found.
#[derive(Default)]
pub(crate) struct Sweep {
    pub progressed: bool,
    pub finished: bool,
    pub unsignalled: bool,
}

pub(crate) struct Queue<T> {
    /// New jobs wait here, so that submitting never waits for a poll.
    inbox: Mutex<Vec<Entry<T>>>,
    active: Mutex<Active<T>>,
    len: AtomicUsize,
    lingering: AtomicUsize,
    /// How many of the lingering jobs are owed.
    owed: AtomicUsize,
    /// Whether a non-blocking call has failed.
    pub has_failed: AtomicBool,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        let active = Mutex::new(Active {
            lanes: BTreeMap::new(),
            next_audit: Instant::now(),
        });
        Self {
            inbox: Mutex::default(),
            active,
            len: 0.into(),
            lingering: 0.into(),
            owed: 0.into(),
            has_failed: false.into(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len.load(SeqCst) == 0
    }

    pub fn has_lingering(&self) -> bool {
        self.lingering.load(SeqCst) > 0
    }

    pub fn has_owed(&self) -> bool {
        self.owed.load(SeqCst) > 0
    }

    /// Whether the user has stopped waiting for a job that is still here.
    pub fn has_given_up(&self) -> bool {
        let mut active = lock(&self.active);
        self.admit(&mut active);
        let mut entries = active.lanes.values().flatten();
        entries.any(|(_, slot)| slot.is_given_up.load(SeqCst))
    }

    /// The calls that stand still ahead of those that are owed, or are those.
    pub fn owed_stalls(&self) -> Vec<Arc<Stall>> {
        let owed = |jobs: &VecDeque<Entry<T>>| {
            let (_, slot) = jobs
                .iter()
                .find(|(job, slot)| job.is_owed && slot.lingers)?;
            slot.stall()
        };
        lock(&self.active).lanes.values().filter_map(owed).collect()
    }

    /// For a non-blocking call that has ended before it was queued.
    pub fn finished(&self, result: Result<T>) -> Arc<Slot<T>> {
        if result.is_err() {
            self.has_failed.store(true, SeqCst);
        }
        Slot::new(Some(result), false)
    }

    pub fn push(&self, job: Job<T>, lingers: bool) -> Arc<Slot<T>> {
        let slot = Slot::new(None, lingers);
        self.lingering.fetch_add(lingers.into(), SeqCst);
        if lingers && job.is_owed {
            self.owed.fetch_add(1, SeqCst);
        }
        self.len.fetch_add(1, SeqCst);
        lock(&self.inbox).push((job, slot.clone()));
        slot
    }

    /// Polls the first job of each lane, unless another thread is doing so.
    pub fn try_sweep(&self) -> Sweep {
        self.active
            .try_lock()
            .map_or_else(|_| Sweep::default(), |active| self.poll_all(active, false))
    }

    /// Polls the first job of each lane.
    pub fn sweep(&self, audit: bool) -> Sweep {
        self.poll_all(lock(&self.active), audit)
    }

    /// Ends a job with `error`, unless it has ended.
    pub fn cancel(&self, slot: &Arc<Slot<T>>, error: Error) {
        let mut active = lock(&self.active);
        self.admit(&mut active);
        for jobs in active.lanes.values_mut() {
            let position = jobs.iter().position(|entry| Arc::ptr_eq(&entry.1, slot));
            if let Some(entry) = position.and_then(|position| jobs.remove(position)) {
                return self.finish(entry, Err(error));
            }
        }
    }

    fn admit(&self, active: &mut Active<T>) {
        for entry in lock(&self.inbox).drain(..) {
            // A blocking call is queued only once it stalls, so it may come after later calls.
            let jobs = active.lanes.entry(entry.0.lane).or_default();
            jobs.insert(
                jobs.partition_point(|queued| queued.0.number < entry.0.number),
                entry,
            );
        }
    }

    fn poll_all(&self, mut active: MutexGuard<'_, Active<T>>, audit: bool) -> Sweep {
        self.admit(&mut active);
        let now = Instant::now();
        let audit = audit || now >= active.next_audit;
        if audit {
            active.next_audit = now + TICK;
        }
        let mut sweep = Sweep::default();
        active.lanes.retain(|_, jobs| {
            let Some((job, _)) = jobs.front_mut() else {
                return false;
            };
            let cx = PollContext::new(audit);
            if let Poll::Ready(result) = cx.poll(&mut job.work) {
                self.finish(jobs.pop_front().expect("just polled"), result);
                sweep.finished = true;
            } else if audit {
                let (awaited, stall) = (cx.awaited(), cx.take_stall());
                for (_, slot) in &*jobs {
                    lock(&slot.awaited).clone_from(&awaited);
                    lock(&slot.stall).clone_from(&stall);
                }
            }
            sweep.progressed |= cx.progressed() || sweep.finished;
            sweep.unsignalled |= cx.is_unsignalled();
            !jobs.is_empty()
        });
        sweep
    }

    fn finish(&self, (job, slot): Entry<T>, result: Result<T>) {
        if slot.lingers && result.is_err() {
            self.has_failed.store(true, SeqCst);
        }
        let was_owed = slot.lingers && job.is_owed;
        drop(job);
        if was_owed {
            self.owed.fetch_sub(1, SeqCst);
        }
        *lock(&slot.result) = Some(result);
        self.lingering.fetch_sub(slot.lingers.into(), SeqCst);
        self.len.fetch_sub(1, SeqCst);
        slot.done.store(true, SeqCst);
    }
}
