//! Keeps an eye on a call: warns when it stands still, and ends it at the timeout.

use std::future::Future;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::engine::{Client, Engine};
use crate::stall::{STILL_AUDITS, Stall};
use crate::{
    Error, ErrorKind, Level, PollContext, Result, Stopwatch, log, name_members, panic_text,
};

/// What a [`Watch`] says about its call.
pub(crate) trait Subject {
    fn rank(&self) -> usize;

    /// Each rank's number in the world; empty for the world itself.
    fn world_ranks(&self) -> &[usize] {
        &[]
    }

    /// A timeout that counts in place of the job's.
    fn own_timeout(&self) -> Option<Duration> {
        None
    }

    /// A number that changes whenever the wait is to count from zero again.
    fn renewals(&self) -> u32 {
        0
    }

    /// Completes "rank 0 waits for rank 1 ...".
    fn activity(&self) -> String;

    /// Lines that help to find out why a rank is late.
    fn hints(&self) -> String;

    /// What other ranks must do before it can end, if that is certain.
    fn stall(&self) -> Option<Stall> {
        None
    }
}

#[derive(Default)]
pub(crate) struct Watch {
    /// Runs from the first audit since the call last moved.
    standstill: Option<Stopwatch>,
    warnings: u32,
    audits: u32,
    renewals: u32,
    stall: Option<Arc<Stall>>,
}

impl Watch {
    /// Polls `work`. A timeout or a panic becomes its result.
    #[inline]
    pub fn poll<T>(
        &mut self,
        work: Pin<&mut impl Future<Output = Result<T>>>,
        context: &mut Context<'_>,
        engine: &Engine<impl Client>,
        subject: &impl Subject,
    ) -> Poll<Result<T>> {
        let poll = catch_unwind(AssertUnwindSafe(|| work.poll(context))).unwrap_or_else(|panic| {
            Poll::Ready(Err(Error::new(ErrorKind::Backend, panic_text(&*panic))))
        });
        if poll.is_pending() {
            let cx = PollContext::of(context);
            if cx.progressed() {
                *self = Self::default();
            } else if cx.is_audit() {
                self.audit(cx, engine, subject)?;
            }
        }
        poll
    }

    #[cold]
    fn audit(
        &mut self,
        cx: &PollContext,
        engine: &Engine<impl Client>,
        subject: &dyn Subject,
    ) -> Result<()> {
        engine.check_membership()?;
        let renewals = subject.renewals();
        if renewals != self.renewals {
            *self = Self {
                renewals,
                ..Self::default()
            };
        }
        let waited = self
            .standstill
            .get_or_insert_with(Stopwatch::start)
            .elapsed();
        let (timeout, setting) = match subject.own_timeout() {
            Some(timeout) => (timeout, "the group's timeout"),
            None => (engine.timeout(), "ALCOLL_TIMEOUT"),
        };
        let state = |waited: Duration| {
            let awaited = cx.awaited();
            let whom = if awaited.is_empty() {
                cx.obstacle().to_owned()
            } else {
                name_members(&awaited, subject.world_ranks())
            };
            format!(
                "{} waited {} s for {whom} {}",
                name_members(&[subject.rank()], subject.world_ranks()),
                waited.as_secs_f64(),
                subject.activity()
            )
        };
        if waited >= timeout {
            if let Some(observer) = &engine.observer {
                let in_world = |&rank: &usize| *subject.world_ranks().get(rank).unwrap_or(&rank);
                observer.note_overdue(cx.awaited().iter().map(in_world).collect());
            }
            let message = format!(
                "{}\n{}Check that every rank makes this call, or raise {setting} if it is only slow.",
                state(timeout),
                subject.hints()
            );
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        self.audits = self.audits.saturating_add(1);
        if self.audits == STILL_AUDITS {
            self.stall = subject.stall().map(Arc::new);
        }
        cx.stall.set(self.stall.clone());
        let warn_at = engine.warn_after.saturating_mul(1 << self.warnings.min(30));
        if waited >= warn_at {
            self.warnings += 1;
            log(Level::Warn, || {
                format!(
                    "warning: {}. It gives up at {} s ({setting}).",
                    state(warn_at),
                    timeout.as_secs_f64()
                )
            });
            engine.trace.flush();
        }
        Ok(())
    }
}
