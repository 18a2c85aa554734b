//! A call's way through its communicator: its checks, its turn, and what its error means.

use super::{Communicator, Job, RESTART, Turn, split};
use crate::Staging;
use crate::call::signature::Summary;
use crate::engine::lane::Ticket;
use crate::engine::this_thread;
use crate::engine::watch::{Subject, Watch};
use crate::lower::{self, Endpoint};
use crate::stall::{Need, Stall};
use crate::tensor::strided::Direction;
use crate::{
    Call, CallSignature, Device, Error, ErrorKind, Kind, Level, Outcome, PollContext, Result, Task,
    Work, lock, log, poll,
};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

/// The host's part in a call whose data lies elsewhere. It runs in the call's turn.
pub trait HostPhase: Send + Sync {
    /// Must compare the signature across ranks, like any collective.
    fn run<'a>(&'a self, at: Endpoint<'a>, signature: &'a CallSignature<'a>) -> Work<'a>;

    /// For work beside the call's own: the kind of call in whose lane it runs.
    fn side_lane(&self) -> Option<Kind> {
        None
    }
}

/// A call that has passed this rank's checks, and has yet to take its turn.
pub struct Prepared {
    call: Box<Call>,
    staging: Option<Box<Staging>>,
    rejection: Option<Box<str>>,
    phase: Option<Arc<dyn HostPhase>>,
}

impl Prepared {
    /// For a call that has passed its [check](Call::check), and needs no staging.
    pub fn plain(call: Box<Call>) -> Self {
        Self {
            call,
            staging: None,
            rejection: None,
            phase: None,
        }
    }

    /// The call, if it may be [attempted](Communicator::attempt).
    #[inline(always)]
    pub fn unstaged(&self) -> Option<&Call> {
        self.staging.is_none().then_some(&self.call)
    }
}

impl Communicator {
    /// Checks a call on host memory, and allocates what it needs. With `snapshot` the inputs are copied now.
    /// If this fails, [`reject`](Self::reject) the call.
    #[inline(always)]
    pub fn prepare(&self, mut call: Box<Call>, snapshot: bool) -> Result<Prepared> {
        call.check(self.rank, self.size())?;
        assert!(call.device() == Device::Host);
        if call.gathers_in_place(self.rank)
            && self.backend.properties().gathers_in_place
            && !snapshot
        {
            return Ok(Prepared::plain(call));
        }
        let mut staging = Staging::plan(&mut call, self.rank, snapshot, &mut Staging::host_memory)?;
        if let Some(staging) = staging.as_mut().filter(|_| snapshot) {
            staging.pack_now();
        }
        Ok(Prepared {
            call,
            staging,
            rejection: None,
            phase: None,
        })
    }

    /// Must succeed before a [`Task`] is detached.
    pub fn start_progress(&self) -> Result<()> {
        if self.backend.properties().allows_progress_thread {
            self.engine.start_progress()
        } else {
            Ok(())
        }
    }

    /// Gives the call its turn. The communicator must be [usable](Self::check_usable).
    #[inline(always)]
    pub fn submit<'a>(self: &'a Arc<Self>, prepared: Prepared) -> Task<'a> {
        self.resume(prepared, Turn::default())
    }

    /// [`submit`](Self::submit) for a call that has been [attempted](Self::attempt).
    #[inline(always)]
    pub fn resume<'a>(self: &'a Arc<Self>, prepared: Prepared, turn: Turn) -> Task<'a> {
        let ticket = (turn.0).unwrap_or_else(|| self.lanes.draw(prepared.call.kind));
        self.task(prepared, ticket)
    }

    #[inline(always)]
    fn task<'a>(self: &'a Arc<Self>, prepared: Prepared, ticket: Ticket) -> Task<'a> {
        let (lane, number) = (ticket.lane(), ticket.number);
        let kind = prepared.call.kind;
        let is_owed = prepared.phase.is_none()
            && prepared.rejection.is_none()
            && !matches!(kind, Kind::Recv { .. });
        let is_own = (prepared.phase.as_ref()).is_none_or(|phase| phase.side_lane().is_none());
        if let (Kind::Send { to, .. }, true) = (kind, is_own) {
            self.tallies[to].note_send();
        }
        if this_thread() != self.engine.starter && !kind.is_message() {
            self.has_other_callers.store(true, Relaxed);
        }
        let communicator = self.clone();
        let work = Box::pin(async move {
            let result = communicator.run(&prepared, &ticket).await;
            if let (Kind::Recv { from, .. }, true) = (kind, is_own)
                && result.as_ref().err().is_none_or(Error::is_harmless)
            {
                communicator.tallies[from].note_receipt();
            }
            drop(ticket);
            result
        });
        Task {
            communicator: self,
            job: Job {
                lane,
                number,
                is_owed,
                work,
            },
        }
    }

    /// Gives a checked call its turn, in which `program` runs.
    pub fn submit_phase<'a>(
        self: &'a Arc<Self>,
        call: Box<Call>,
        phase: Arc<dyn HostPhase>,
    ) -> Task<'a> {
        if self.engine.is_loss_told.load(Relaxed) {
            self.has_gone_on.store(true, Relaxed);
        }
        let ticket = self.lanes.draw(phase.side_lane().unwrap_or(call.kind));
        let prepared = Prepared {
            call,
            staging: None,
            rejection: None,
            phase: Some(phase),
        };
        self.task(prepared, ticket)
    }

    /// Takes the turn of a call whose arguments this rank refused, without waiting. The peers'
    /// matching call fails with `reason`, and later calls still pair. Any collective's `kind`
    /// stands for all.
    pub fn reject(self: &Arc<Self>, kind: Kind, reason: &str) {
        let prepared = Prepared {
            call: Call::new(kind),
            staging: None,
            rejection: Some(reason.into()),
            phase: None,
        };
        let Task { mut job, .. } = self.submit(prepared);
        if self
            .engine
            .poll(&mut job, &PollContext::default())
            .is_none()
        {
            // With no thread the turn is taken all the same, during the next blocking call.
            let _ = self.start_progress();
            self.engine.detach(job);
        }
    }

    async fn run(&self, prepared: &Prepared, ticket: &Ticket) -> Result<Outcome> {
        let Prepared {
            call,
            staging,
            rejection,
            phase,
        } = prepared;
        let mut signature = CallSignature::new(
            call,
            rejection.as_deref(),
            ticket.number.wrapping_add(1),
            &self.name,
        );
        signature.is_threaded = self.has_other_callers.load(Relaxed);
        let mut has_begun = false;
        let mut span = None;
        let result = {
            let mut work = pin!(async {
                poll::until(|_| ticket.is_served().then_some(())).await;
                // The call before this one may have failed since this poll began.
                self.failure
                    .get()
                    .map_or(Ok(()), |failure| Err(failure.clone()))?;
                if self.is_partial || call.kind.is_message() {
                    self.engine.check_membership()?;
                }
                has_begun = true;
                if phase.as_ref().and_then(|phase| phase.side_lane()).is_none() {
                    self.history.record(if rejection.is_some() {
                        Summary::REJECTED
                    } else {
                        call.summary()
                    });
                    log(Level::Debug, || {
                        format!("rank {} starts {}", self.rank, signature.describe_call())
                    });
                    span = self.engine.trace.is_on().then(|| self.engine.trace.begin());
                }
                if let Some(staging) = staging {
                    Box::pin(staging.copy(Direction::Pack)).await;
                }
                let at = Endpoint {
                    backend: &*self.backend,
                    schedules: self.schedules,
                    rank: self.rank,
                    size: self.size(),
                };
                let outcome = match (call.kind, phase) {
                    (_, Some(phase)) => phase.run(at, &signature).await.map(|()| Outcome::Done)?,
                    (Kind::Split { .. } | Kind::Dup, _) => {
                        Box::pin(split::run(self, at, &signature)).await?
                    }
                    _ => lower::run(at, &signature)
                        .await?
                        .map_or(Outcome::Done, Outcome::Received),
                };
                if let Some(staging) = staging {
                    Box::pin(staging.copy(Direction::Unpack)).await;
                }
                Ok(outcome)
            });
            let mut watch = Watch::default();
            poll_fn(|context| {
                if let Some(failure) = self.failure.get() {
                    return Poll::Ready(Err(failure.clone()));
                }
                let subject = Running(self, &signature, phase.as_deref());
                let poll = watch.poll(work.as_mut(), context, &*self.engine, &subject);
                poll.map_err(|error| self.judge(error, &signature, phase.is_some()))
            })
            .await
        };
        if let Some(span) = span {
            self.engine
                .trace
                .end(span, &signature, result.as_ref().err());
        }
        result.map_err(|error| match phase {
            None => with_damage(error, &signature, has_begun),
            Some(_) => error,
        })
    }

    /// Decides whether a call's error ends the communicator, and says which call it was.
    #[cold]
    fn judge(&self, error: Error, signature: &CallSignature<'_>, has_phase: bool) -> Error {
        let message = signature.call.kind.is_message();
        if self.is_echo(&error) || (error.kind() == ErrorKind::Mismatch && !error.is_harmless()) {
            return self.end(error);
        } else if error.is_harmless() && message && has_phase {
            let text = format!(
                "{} A receive on a device cannot be taken back, so this ends the communicator.{RESTART}",
                error.midway()
            );
            return self.end(Error::new(ErrorKind::Mismatch, text));
        }

        let lost_peer = error.is_loss();
        if lost_peer && message && !has_phase {
            self.engine.is_loss_told.store(true, Relaxed);
        } else if error.kind() != ErrorKind::Mismatch {
            self.fail(&error, error.clone());
        }
        if !lost_peer {
            return error;
        }
        let _ = self.engine.first_loss.set(error.clone());
        Error::new(
            error.kind(),
            format!(
                "{error}\nRank {} needed it {}.",
                self.rank,
                Running(self, signature, None).activity()
            ),
        )
    }
}

/// Adds what a failed call has done to its caller's tensors.
#[cold]
fn with_damage(error: Error, signature: &CallSignature<'_>, has_begun: bool) -> Error {
    let call = signature.call;
    let has_no_result = matches!(
        call.kind,
        Kind::Barrier | Kind::Split { .. } | Kind::Dup | Kind::Send { .. }
    );
    if error.kind() == ErrorKind::Mismatch || has_no_result {
        error
    } else {
        error.with_damage(has_begun && call.writes_given && !signature.is_comparing())
    }
}

/// A call in its turn, with its host phase.
struct Running<'a>(
    &'a Communicator,
    &'a CallSignature<'a>,
    Option<&'a dyn HostPhase>,
);

impl Subject for Running<'_> {
    fn rank(&self) -> usize {
        self.0.rank
    }

    fn world_ranks(&self) -> &[usize] {
        &self.0.world_ranks
    }

    fn own_timeout(&self) -> Option<Duration> {
        *lock(&self.0.own_timeout)
    }

    fn renewals(&self) -> u32 {
        self.0.renewals.load(Relaxed)
    }

    fn activity(&self) -> String {
        let Self(communicator, signature, _) = self;
        let call = signature.rejection.map_or_else(
            || signature.call.describe_briefly(),
            |_| "a rejected call".to_owned(),
        );
        match signature.call.kind {
            Kind::Send { .. } | Kind::Recv { .. } => {
                format!("in {call} on communicator \"{}\"", communicator.name)
            }
            _ => format!(
                "in {call}, call {} of communicator \"{}\"",
                signature.sequence, communicator.name
            ),
        }
    }

    fn hints(&self) -> String {
        let mut lines = self.0.history.lines(self.0.rank);
        if self.1.call.device() != Device::Host {
            lines.push_str("On a GPU, a collective waits for every rank to make it, even with async_op=True.\n");
        }
        lines
    }

    fn stall(&self) -> Option<Stall> {
        let &Self(communicator, CallSignature { call, sequence, .. }, phase) = self;
        // Where calls are not compared, only these are sure to wait for every rank.
        let needs_all = communicator.backend.properties().compares
            || call.kind.is_exchange()
            || phase.is_none()
                && match call.kind {
                    Kind::Allreduce { .. } => call.bytes() > 0,
                    kind => matches!(kind, Kind::Barrier | Kind::Split { .. } | Kind::Dup),
                };
        let need = match call.kind {
            _ if phase.is_some_and(|phase| phase.side_lane().is_some()) => return None,
            Kind::Recv { from, tag } => Need::Message { from, tag },
            Kind::Send { to, .. } => phase.is_none().then_some(Need::Room { to })?,
            _ => needs_all.then_some(Need::Collective(*sequence))?,
        };
        let text = self.activity();
        Some(Stall::new(
            communicator.id,
            need,
            text.trim_start_matches("in "),
        ))
    }
}
