//! How work in progress talks to whoever drives it.
//!
//! Backends write their algorithms as `async` code, which the compiler turns into steppable state
//! machines. Nothing here uses wake-ups: the engine polls, and a [`PollContext`] rides in the waker.

use std::cell::{Cell, RefCell};
use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, RawWaker, RawWakerVTable, Waker};

use crate::{Result, Stall};

/// Steppable work. One poll never blocks and does a bounded amount; dropping it stops it.
pub type Work<'a, T = ()> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// One poll of one call.
#[derive(Default)]
pub struct PollContext {
    audit: bool,
    progressed: Cell<bool>,
    unsignalled: Cell<bool>,
    awaited: RefCell<Vec<usize>>,
    obstacle: Cell<Option<&'static str>>,
    pub(crate) stall: Cell<Option<Arc<Stall>>>,
}

static CARRIER: RawWakerVTable = RawWakerVTable::new(
    // A clone could outlive the context, so it carries none.
    |_| RawWaker::new(std::ptr::null(), Waker::noop().vtable()),
    |_| (),
    |_| (),
    |_| (),
);

impl PollContext {
    /// For one poll, which may be an [audit](Self::is_audit).
    pub fn new(audit: bool) -> Self {
        Self {
            audit,
            ..Self::default()
        }
    }

    /// True some 20 times a second: the time for blocked work to make slow checks, such as
    /// whether peers live, and to say whom it [`awaits`](Self::awaits).
    #[inline]
    pub fn is_audit(&self) -> bool {
        self.audit
    }

    /// Names ranks that the work is blocked on, for warnings and timeouts.
    pub fn awaits(&self, ranks: impl IntoIterator<Item = usize>) {
        self.awaited.borrow_mut().extend(ranks);
    }

    /// Names what the work is blocked on, where that is no rank. The doorbell does not ring for it.
    pub fn awaits_other(&self, obstacle: &'static str) {
        self.obstacle.set(Some(obstacle));
        self.poll_again_soon();
    }

    /// Reports that the work moved, so that it is polled again at once.
    #[inline]
    pub fn progress(&self) {
        self.progressed.set(true);
    }

    /// Reports that the doorbell will not ring for what the work is blocked on.
    pub fn poll_again_soon(&self) {
        self.unsignalled.set(true);
    }

    /// Whether the work moved.
    #[inline]
    pub fn progressed(&self) -> bool {
        self.progressed.get()
    }

    pub(crate) fn is_unsignalled(&self) -> bool {
        self.unsignalled.get()
    }

    pub(crate) fn obstacle(&self) -> &'static str {
        self.obstacle.get().unwrap_or("an earlier call")
    }

    /// The ranks named so far, ascending.
    pub fn awaited(&self) -> Vec<usize> {
        let mut ranks = self.awaited.borrow().clone();
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    /// After an audit: the call, if it has stood still for seconds and only other ranks can end it.
    pub fn take_stall(&self) -> Option<Arc<Stall>> {
        self.stall.take()
    }

    /// Polls `work` once.
    #[inline]
    pub fn poll<T>(&self, work: &mut Work<'_, T>) -> Poll<Result<T>> {
        // SAFETY: the vtable's functions ignore the pointer.
        let waker = unsafe { Waker::new(std::ptr::from_ref(self).cast(), &CARRIER) };
        work.as_mut().poll(&mut Context::from_waker(&waker))
    }

    /// The one that rides in a future's context.
    #[inline]
    pub fn of<'a>(context: &Context<'a>) -> &'a Self {
        let waker = context.waker();
        assert!(
            std::ptr::eq(waker.vtable(), &CARRIER),
            "polled outside the engine"
        );
        // SAFETY: only `poll` makes such a waker, from a context that outlives it.
        unsafe { &*waker.data().cast() }
    }
}

/// Waits until `attempt` gives a value.
#[inline]
pub fn until<T>(mut attempt: impl FnMut(&PollContext) -> Option<T>) -> impl Future<Output = T> {
    poll_fn(move |context| {
        let cx = PollContext::of(context);
        attempt(cx).map_or(Poll::Pending, |value| {
            cx.progress();
            Poll::Ready(value)
        })
    })
}

/// Ends this poll, though the work is not blocked.
pub fn pause() -> impl Future<Output = ()> {
    let mut resumed = false;
    until(move |cx| {
        cx.progress();
        std::mem::replace(&mut resumed, true).then_some(())
    })
}

/// Runs `work`, until an audit finds it blocked and `audit` gives an error.
#[inline]
pub fn audited<T>(
    mut work: Pin<&mut (impl Future<Output = Result<T>> + ?Sized)>,
    mut audit: impl FnMut(&PollContext) -> Result<()>,
) -> impl Future<Output = Result<T>> {
    poll_fn(move |context| {
        let poll = work.as_mut().poll(context);
        if poll.is_pending() && PollContext::of(context).is_audit() {
            audit(PollContext::of(context))?;
        }
        poll
    })
}

/// Runs work among some of the ranks, which it numbers by their place in `members`.
pub fn renumbered<'a, T>(
    mut work: Work<'a, T>,
    members: &'a [usize],
) -> impl Future<Output = Result<T>> + 'a
where
    T: 'a,
{
    poll_fn(move |context| {
        let before = PollContext::of(context).awaited.borrow().len();
        let poll = work.as_mut().poll(context);
        let mut awaited = PollContext::of(context).awaited.borrow_mut();
        awaited
            .iter_mut()
            .skip(before)
            .for_each(|rank| *rank = members[*rank]);
        poll
    })
}

/// Advances all of `works` together, and stops at the first error.
pub async fn join(mut works: Vec<Work<'_>>) -> Result<()> {
    poll_fn(|context| {
        let mut outcome = Ok(());
        works.retain_mut(|work| match work.as_mut().poll(context) {
            Poll::Pending => true,
            Poll::Ready(result) => {
                outcome = outcome.clone().and(result);
                false
            }
        });
        if works.is_empty() || outcome.is_err() {
            Poll::Ready(outcome)
        } else {
            Poll::Pending
        }
    })
    .await
}

/// Advances that many lanes together, each of which takes its turn of a call's windows.
pub async fn in_lanes<F: Future<Output = Result<()>> + Send>(
    count: usize,
    lane: impl Fn(usize) -> F,
) -> Result<()> {
    match count {
        1 => lane(0).await,
        _ => {
            join(
                (0..count)
                    .map(|it| Box::pin(lane(it)) as Work<'_>)
                    .collect(),
            )
            .await
        }
    }
}
