//! A group of ranks, the order of its calls, and what a failure does to it.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use crate::engine::Engine;
use crate::execute::{self, Endpoint};
use crate::history::History;
use crate::lane::{Lanes, Ticket};
use crate::queue::Job;
use crate::staging::Staging;
use crate::stamp::Summary;
use crate::strided::Direction;
use crate::watch::{Subject, Watch};
use crate::{
    Backend, Call, Error, ErrorKind, Kind, Level, Outcome, Result, Stamp, Task, Turn, bail, log,
    split, turn,
};

/// Ranks that call collectives together. Dropping it leaves the group once its calls have ended.
pub struct Communicator {
    pub(crate) engine: Arc<Engine>,
    pub(crate) name: String,
    backend: Box<dyn Backend>,
    rank: usize,
    /// Each rank's number in the world.
    pub(crate) world_ranks: Vec<usize>,
    lanes: Lanes,
    history: History,
    failure: OnceLock<Error>,
}

/// A call that has passed this rank's checks, and has yet to take its turn.
pub struct Prepared {
    call: Box<Call>,
    staging: Option<Box<Staging>>,
    rejection: Option<Box<str>>,
}

impl Communicator {
    pub(crate) fn new(
        engine: Arc<Engine>,
        name: String,
        backend: Box<dyn Backend>,
        rank: usize,
        world_ranks: Vec<usize>,
    ) -> Arc<Self> {
        let (lanes, history, failure) = Default::default();
        let communicator = Arc::new(Self {
            engine,
            name,
            backend,
            rank,
            world_ranks,
            lanes,
            history,
            failure,
        });
        communicator.engine.register(&communicator);
        if communicator.engine.is_stopped() {
            communicator.close_for_shutdown();
        }
        communicator
    }

    /// This process's number in the group.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks the group has.
    #[inline]
    pub fn size(&self) -> usize {
        self.world_ranks.len()
    }

    /// What messages call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Refuses a communicator that can run no call.
    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        if !self.engine.process.is_current() {
            bail!(
                Unusable,
                "communicator \"{}\" belongs to the process that this one was forked from. Call \
                 collectives there, not in workers.",
                self.name
            );
        }
        match self.failure.get() {
            None => self.backend.check_caller(),
            Some(failure) if self.engine.is_stopped() => Err(failure.clone()),
            Some(failure) => Err(Error::new(
                failure.kind(),
                format!(
                    "communicator \"{}\" failed earlier: {failure}\nTo go on, call \
                     alcoll.shutdown() and alcoll.init() on every rank.",
                    self.name
                ),
            )),
        }
    }

    /// Checks a call, and allocates what it needs. With `snapshot` the inputs are copied now.
    /// If this fails, [`reject`](Self::reject) the call.
    #[inline(always)]
    pub fn prepare(&self, mut call: Box<Call>, snapshot: bool) -> Result<Prepared> {
        call.check(self.rank, self.size(), &*self.backend)?;
        let mut staging = Staging::plan(&mut call, self.rank, snapshot)?;
        if let Some(staging) = staging.as_mut().filter(|_| snapshot) {
            staging.pack_now();
        }
        Ok(Prepared {
            call,
            staging,
            rejection: None,
        })
    }

    /// Must succeed before a [`Task`] is detached.
    pub fn start_progress(&self) -> Result<()> {
        if self.backend.allows_progress_thread() {
            self.engine.start_progress()
        } else {
            Ok(())
        }
    }

    /// Gives the call its turn. The communicator must be [usable](Self::check_usable).
    #[inline(always)]
    pub fn submit<'a>(self: &'a Arc<Self>, prepared: Prepared) -> Task<'a> {
        let ticket = self.lanes.draw(prepared.call.kind);
        let (lane, number) = (ticket.lane(), ticket.number);
        let communicator = self.clone();
        let work = Box::pin(async move {
            let result = communicator.run(&prepared, &ticket).await;
            drop(ticket);
            result
        });
        Task {
            communicator: self,
            job: Job { lane, number, work },
        }
    }

    /// Takes the turn of a call whose arguments this rank refused, without waiting. The peers'
    /// matching call fails with `reason`, and later calls still pair. Any collective's `kind`
    /// stands for all.
    pub fn reject(self: &Arc<Self>, kind: Kind, reason: &str) {
        let prepared = Prepared {
            call: Call::new(kind),
            staging: None,
            rejection: Some(reason.into()),
        };
        let Task { mut job, .. } = self.submit(prepared);
        if self.engine.poll(&mut job, &Turn::default()).is_none() {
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
        } = prepared;
        let stamp = Stamp::new(
            call,
            rejection.as_deref(),
            ticket.number.wrapping_add(1),
            &self.name,
        );
        let mut span = None;
        let result = {
            let mut work = pin!(async {
                turn::until(|_| ticket.is_served().then_some(())).await;
                // The call before this one may have failed since this poll began.
                self.failure
                    .get()
                    .map_or(Ok(()), |failure| Err(failure.clone()))?;
                self.history.record(if rejection.is_some() {
                    Summary::REJECTED
                } else {
                    call.summary()
                });
                log(Level::Debug, || {
                    format!("rank {} starts {}", self.rank, stamp.describe())
                });
                span = self.engine.trace.as_ref().map(|trace| trace.begin());
                if let Some(staging) = staging {
                    Box::pin(staging.copy(Direction::Pack)).await;
                }
                let at = Endpoint {
                    backend: &*self.backend,
                    rank: self.rank,
                    size: self.size(),
                };
                let outcome = match call.kind {
                    Kind::Split { .. } | Kind::Dup => {
                        Box::pin(split::run(self, at, &stamp)).await?
                    }
                    _ => execute::run(at, &stamp).await?,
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
                let poll = watch.poll(work.as_mut(), context, &self.engine, &(self, &stamp));
                poll.map_err(|error| self.judge(error, &stamp))
            })
            .await
        };
        if let (Some(trace), Some(span)) = (&self.engine.trace, span) {
            trace.end(span, &stamp, result.as_ref().err());
        }
        result
    }

    /// Decides whether a call's error ends the communicator, and says which call it was.
    #[cold]
    fn judge(&self, error: Error, stamp: &Stamp<'_>) -> Error {
        let lost_peer = matches!(error.kind(), ErrorKind::Peer | ErrorKind::PeerInterrupted);
        let message = matches!(stamp.call.kind, Kind::Send { .. } | Kind::Recv { .. });
        if error.kind() != ErrorKind::Mismatch && !(lost_peer && message) {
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
                (self, stamp).activity()
            ),
        )
    }

    /// Ends the communicator. Peers hear `theirs`, and this rank's calls fail with `ours`.
    pub(crate) fn fail(&self, theirs: &Error, ours: Error) {
        // Peers that read our memory must know before any call lets go of its tensors.
        self.backend.leave(Some(theirs));
        let _ = self.failure.set(ours);
        self.engine.ring();
    }

    pub(crate) fn close_for_shutdown(&self) {
        // A rank that lost a peer is most likely leaving for that reason, so it passes the blame on.
        self.backend.leave(self.engine.first_loss.get());
        let message = format!(
            "communicator \"{}\" was closed by shutdown. Wait for every call before that, and \
             make new communicators after a new init.",
            self.name
        );
        let _ = self.failure.set(Error::new(ErrorKind::Unusable, message));
    }

    pub(crate) fn relieve(&self) -> bool {
        self.failure.get().is_none() && self.backend.transport().relieve()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.engine.process.is_current() {
            self.backend.leave(None);
        }
    }
}

impl Subject for (&Communicator, &Stamp<'_>) {
    fn rank(&self) -> usize {
        self.0.rank
    }

    fn world_ranks(&self) -> &[usize] {
        &self.0.world_ranks
    }

    fn activity(&self) -> String {
        let (communicator, stamp) = self;
        let call = stamp.rejection.map_or_else(
            || stamp.call.describe_briefly(),
            |_| "a rejected call".to_owned(),
        );
        match stamp.call.kind {
            Kind::Send { .. } | Kind::Recv { .. } => {
                format!("in {call} on communicator \"{}\"", communicator.name)
            }
            _ => format!(
                "in {call}, call {} of communicator \"{}\"",
                stamp.sequence, communicator.name
            ),
        }
    }

    fn hints(&self) -> String {
        self.0.history.lines(self.0.rank)
    }
}
