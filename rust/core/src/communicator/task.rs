//! A call that has its turn, and the ways to see it through.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Engine, Job, Slot, Waiting};
use crate::lost::Excuse;
use crate::{
    Communicator, Error, ErrorKind, Interrupt, Outcome, PollContext, Result, Stall, Waited, lock,
};

/// A submitted call. It must be finished or detached, since later calls wait for it.
#[must_use]
pub struct Task<'a> {
    pub(crate) communicator: &'a Communicator,
    pub(super) job: Job,
}

/// A call that goes on by itself. Its tensors must stay valid until it [is done](Self::is_done).
pub struct Request {
    engine: Arc<Engine>,
    slot: Arc<Slot>,
}

impl Task<'_> {
    /// Polls it once, for a caller that schedules its own work. A result spends the task.
    pub fn poll(&mut self, cx: &PollContext) -> Option<Result<Outcome>> {
        self.communicator.engine.poll(&mut self.job, cx)
    }

    /// Gives a small call a few microseconds. If that gives its result, the task is spent.
    #[inline(always)]
    pub fn try_briefly(&mut self) -> Option<Result<Outcome>> {
        let result = self.communicator.engine.attempt_briefly(&mut self.job)?;
        Some(result.inspect_err(|error| self.communicator.note_raised(error)))
    }

    /// Blocks until the call has ended. An interrupt ends the communicator, because its peers
    /// may be anywhere in the call.
    pub fn finish(mut self, interrupt: Interrupt<'_>) -> Result<Outcome> {
        let engine = &self.communicator.engine;
        match engine.attempt(&mut self.job) {
            Some(result) => result,
            None => complete(
                self.communicator,
                &engine.queue.push(self.job, false),
                interrupt,
            ),
        }
        .inspect_err(|error| self.communicator.note_raised(error))
    }

    /// Blocks until both calls have ended, advancing them together. Gives the second's outcome.
    pub fn finish_with(self, second: Self, interrupt: Interrupt<'_>) -> Result<Outcome> {
        let (communicator, engine) = (self.communicator, &self.communicator.engine);
        let mut calls = [(self.job, None), (second.job, None)];
        engine.attempt_with(|cx| {
            for (job, result) in calls.iter_mut().filter(|(_, result)| result.is_none()) {
                // Each has its own context, or one's progress would hide that the other is blocked.
                let own = PollContext::default();
                *result = engine.poll(job, &own);
                own.progressed().then(|| cx.progress());
            }
            calls
                .iter()
                .all(|(_, result)| result.is_some())
                .then_some(())
        });
        let [first, second] =
            calls.map(|(job, result)| result.ok_or_else(|| engine.queue.push(job, false)));
        let second = second.unwrap_or_else(|slot| complete(communicator, &slot, interrupt));
        let second = second.inspect_err(|error| communicator.note_raised(error));
        let first = first.unwrap_or_else(|slot| complete(communicator, &slot, interrupt));
        let first = first.inspect_err(|error| communicator.note_raised(error));
        second.and_then(|outcome| first.map(|_| outcome))
    }

    /// Leaves the call to the progress thread. With `eager` it gets one poll here first, which
    /// is often all that a small call needs.
    pub fn detach(mut self, eager: bool) -> Request {
        let engine = self.communicator.engine.clone();
        let slot = match eager
            .then(|| engine.poll(&mut self.job, &PollContext::default()))
            .flatten()
        {
            Some(result) => engine.queue.finished(result),
            None => engine.detach(self.job),
        };
        Request { engine, slot }
    }

    /// Like [`detach`](Self::detach), but wakes no thread: the caller is about to wait.
    pub fn attend(mut self) -> Request {
        let engine = self.communicator.engine.clone();
        let slot = match engine.attempt_briefly(&mut self.job) {
            Some(result) => engine.queue.finished(result),
            None => engine.queue.push(self.job, true),
        };
        Request { engine, slot }
    }
}

/// Waits with no limit until the call has ended.
fn block(engine: &Engine, slot: &Slot, interrupt: Interrupt<'_>) -> Waited {
    let mut waiting = Waiting::new(engine);
    engine.wait(slot, None, &mut || {
        waiting.tick(slot.stall());
        interrupt()
    })
}

fn complete(
    communicator: &Communicator,
    slot: &Arc<Slot>,
    interrupt: Interrupt<'_>,
) -> Result<Outcome> {
    let engine = &communicator.engine;
    if block(engine, slot, interrupt) == Waited::Interrupted
        && engine.process.is_current()
        && !slot.is_done()
    {
        engine.queue.cancel(slot, communicator.interrupt());
    }
    take(engine, slot)
}

pub(super) fn take(engine: &Engine, slot: &Slot) -> Result<Outcome> {
    let result = engine.process.is_current().then(|| slot.take()).flatten();
    result.unwrap_or_else(|| {
        let text =
            "this call belongs to the process that this one was forked from. Wait for it there.";
        Err(Error::new(ErrorKind::Unusable, text))
    })
}

impl Request {
    /// Whether the call has ended. In a forked child nothing runs, so there it has.
    pub fn is_done(&self) -> bool {
        self.slot.is_done() || !self.engine.process.is_current()
    }

    /// Like [`is_done`](Self::is_done), but first advances the work if no thread does.
    pub fn test(&self) -> bool {
        self.engine.nudge();
        self.is_done()
    }

    /// Waits, helping all calls along. However the wait ends, the call goes on.
    pub fn wait(&self, limit: Option<Duration>, interrupt: Interrupt<'_>) -> Waited {
        match limit {
            None => block(&self.engine, &self.slot, interrupt),
            Some(_) => self.engine.wait(&self.slot, limit, interrupt),
        }
    }

    /// Begins a wait for it in which the caller does not advance it.
    pub fn waiting(&self) -> Waiting<'_> {
        Waiting::new(&self.engine)
    }

    /// The call, or the one ahead of it in its lane, if that has stood still for seconds.
    pub fn stall(&self) -> Option<Arc<Stall>> {
        self.slot.stall()
    }

    /// Like [`wait`](Self::wait), but also ends once the call has brought about `enough`.
    pub fn wait_for(&self, enough: impl Fn() -> bool, interrupt: Interrupt<'_>) -> Waited {
        self.engine
            .wait_until(|| self.slot.is_done() || enough(), None, interrupt)
    }

    /// The ranks that the call was last seen waiting for.
    pub fn awaited(&self) -> Vec<usize> {
        lock(&self.slot.awaited).clone()
    }

    /// Notes whether the user's last wait ended early. A shutdown does not wait for such a call.
    pub fn set_given_up(&self, is_given_up: bool) {
        self.slot.is_given_up.store(is_given_up, Relaxed);
    }

    /// Whether the job has shut down.
    pub fn has_outlived_job(&self) -> bool {
        self.engine.is_stopped()
    }

    /// Set once the user has got a failure of this job, which explains those of other calls.
    pub fn excuse(&self) -> &Excuse {
        &self.engine.is_failure_known
    }

    /// The result of a call that is done. It can be taken once.
    pub fn take(&self) -> Result<Outcome> {
        take(&self.engine, &self.slot)
    }
}
