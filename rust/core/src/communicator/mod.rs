//! A group of ranks, and what a failure does to it.

mod blocked;
mod history;
mod leaving;
mod shortcut;
mod split;
mod subgroup;
mod submit;
mod task;
mod world;

pub use blocked::{Census, Waiting, set_census};
pub use shortcut::{Attempt, Turn};
pub use submit::{HostPhase, Prepared};
pub use task::{Request, Task};
pub use world::World;

use std::any::Any;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::communicator::history::History;
use crate::engine::lane::{Lanes, Tally};
use crate::engine::{self, Client};
use crate::{
    Backend, Error, ErrorKind, Received, Reserve, Result, Schedules, bail, lock, name_members,
};

const RESTART: &str = "\nTo go on, call alcoll.shutdown() and alcoll.init() on every rank, or alcoll.regroup() on those that are left.";

/// The most calls in flight on one communicator. Each takes about 1.5 KiB.
const MAX_IN_FLIGHT: usize = 250_000;
/// More than the references to a communicator that are not those of its calls.
const OWNERS: usize = 64;

type Engine = engine::Engine<Communicator>;
type Job = engine::queue::Job<Outcome>;
type Slot = engine::queue::Slot<Outcome>;

/// What a call gives back besides what it wrote to its outputs.
pub enum Outcome {
    /// Nothing.
    Done,
    /// The results of an exchange that had no outputs.
    Received(Box<Received>),
    /// The communicator that a split or dup made.
    Communicator(Arc<Communicator>),
    /// The backend that start-up made.
    #[doc(hidden)]
    Backend(Box<dyn Backend>),
}

/// Ranks that call collectives together. Dropping it leaves the group once its calls have ended.
pub struct Communicator {
    engine: Arc<Engine>,
    /// The same on all its ranks, and on no other communicator of the job.
    id: u64,
    pub(crate) name: String,
    backend: Box<dyn Backend>,
    schedules: &'static dyn Schedules,
    rank: usize,
    /// Each rank's number in the world.
    pub(crate) world_ranks: Vec<usize>,
    /// Whether some ranks of the world are not in it.
    is_partial: bool,
    pub(crate) lanes: Lanes,
    tallies: Box<[Tally]>,
    /// The serial numbers of the subgroups that this rank has begun to make.
    subgroups: Mutex<Vec<u64>>,
    /// A timeout that counts in place of the job's.
    own_timeout: Mutex<Option<Duration>>,
    renewals: AtomicU32,
    history: History,
    /// What the peers are told, and what becomes `failure` after that.
    cause: OnceLock<(Error, Error)>,
    failure: OnceLock<Error>,
    /// Whether a call has returned the failure to the user.
    told: AtomicBool,
    /// Whether it has had a device call since the user first heard of a lost peer, on any communicator.
    has_gone_on: AtomicBool,
    /// Whether a thread other than the job's starter has made a collective.
    has_other_callers: AtomicBool,
    attachment: OnceLock<Arc<dyn Any + Send + Sync>>,
}

impl Communicator {
    fn new(
        engine: Arc<Engine>,
        schedules: &'static dyn Schedules,
        (id, name): (u64, String),
        backend: Box<dyn Backend>,
        rank: usize,
        world_ranks: Vec<usize>,
    ) -> Arc<Self> {
        let (lanes, history, cause, failure, told, has_gone_on, attachment) = Default::default();
        let communicator = Arc::new(Self {
            is_partial: world_ranks.len() < *engine.size.get_or_init(|| world_ranks.len()),
            tallies: world_ranks.iter().map(|_| Tally::default()).collect(),
            engine,
            id,
            name,
            backend,
            schedules,
            rank,
            world_ranks,
            lanes,
            subgroups: Mutex::default(),
            own_timeout: Mutex::default(),
            renewals: 0.into(),
            history,
            cause,
            failure,
            told,
            has_gone_on,
            has_other_callers: false.into(),
            attachment,
        });
        communicator.engine.register(&communicator);
        if communicator.engine.is_stopped() {
            communicator.close_for_shutdown(false);
        }
        communicator
    }

    /// How many collectives this rank has called on it.
    pub fn collectives_made(&self) -> u64 {
        self.lanes.collectives_drawn()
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

    /// The open communicator of this job that has this name.
    pub fn relative(self: &Arc<Self>, name: &str) -> Option<Arc<Self>> {
        if self.name == name {
            return Some(self.clone());
        }
        let all = self.engine.communicators();
        all.into_iter().find(|other| other.name == name)
    }

    /// Whether the two belong to one world.
    pub fn has_world_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.engine, &other.engine)
    }

    /// Names ascending members for a message.
    pub fn name_ranks(&self, ranks: &[usize]) -> String {
        name_members(ranks, &self.world_ranks)
    }

    /// The error for a member that went away in good order while it was needed.
    pub fn left(&self, rank: usize) -> Error {
        Error::left(&[rank], &self.world_ranks)
    }

    /// What moves its host data.
    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// How long a call may stand still.
    pub fn timeout(&self) -> Duration {
        lock(&self.own_timeout).unwrap_or_else(|| self.engine.timeout())
    }

    /// Makes its calls that stand still count as having moved, for a caller who knows that the
    /// ranks that they wait for are at work.
    pub fn renew(&self) {
        self.renewals.fetch_add(1, Relaxed);
    }

    /// How long a call may stand still before the first warning.
    pub fn warn_after(&self) -> Duration {
        self.engine.warn_after
    }

    /// Changes that for this communicator alone.
    pub fn set_timeout(&self, timeout: Duration) {
        *lock(&self.own_timeout) = Some(timeout);
    }

    /// Where the maker of [`HostPhase`]s keeps what it knows about this communicator.
    pub fn attachment(&self) -> &OnceLock<Arc<dyn Any + Send + Sync>> {
        &self.attachment
    }

    /// Refuses a communicator that can run no call.
    #[inline]
    pub fn check_usable(self: &Arc<Self>) -> Result<()> {
        if !self.engine.process.is_current() {
            bail!(
                Unusable,
                "communicator \"{}\" belongs to the process that this one was forked from. Call \
                 collectives there, not in workers.",
                self.name
            );
        }
        match self.failure.get().inspect(|_| self.mark_told()) {
            None => {
                self.backend.check_caller()?;
                // A call that is merely refused would still need room, to take its turn.
                self.check_room().map_err(|error| self.give_up(error))
            }
            Some(failure) if self.engine.is_superseded.load(Relaxed) => Err(Error::new(
                failure.kind(),
                format!(
                    "communicator \"{}\" is from before a regroup, and failed earlier: {}\nMake communicators anew from alcoll.world() after each regroup.",
                    self.name,
                    failure.message().trim_end_matches(RESTART)
                ),
            )),
            Some(failure) if self.engine.is_stopped() => {
                self.backend.check_caller().and(Err(failure.clone()))
            }
            Some(failure) => Err(Error::new(
                failure.kind(),
                format!(
                    "communicator \"{}\" failed earlier: {}{RESTART}",
                    self.name,
                    failure.message().trim_end_matches(RESTART)
                ),
            )),
        }
    }

    #[inline]
    fn check_room(self: &Arc<Self>) -> Result<()> {
        if Arc::strong_count(self) > MAX_IN_FLIGHT + OWNERS {
            bail!(
                Backend,
                "communicator \"{}\" has more than {MAX_IN_FLIGHT} calls in flight. Wait for earlier calls before making more.",
                self.name
            );
        }
        Reserve::check()
    }

    #[cold]
    fn give_up(&self, error: Error) -> Error {
        self.mark_told();
        self.end(error)
    }

    /// Ends the communicator with `error`, and gives what ended it first.
    pub fn end(&self, error: Error) -> Error {
        if error.is_loss() && !self.is_echo(&error) {
            let _ = self.engine.first_loss.set(error.clone());
        }
        self.fail(&error, error.clone());
        self.failure.get().cloned().unwrap_or(error)
    }

    /// Ends the communicator because a signal came in the middle of a call.
    pub fn interrupt(&self) -> Error {
        let text = format!(
            "{} was interrupted in the middle of a call.",
            self.name_ranks(&[self.rank])
        );
        let ours = Error::new(ErrorKind::Unusable, text.clone());
        self.fail(&Error::new(ErrorKind::PeerInterrupted, text), ours.clone());
        self.mark_told();
        ours
    }

    /// What has ended the communicator.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Notes that the user has got the failure.
    pub fn mark_told(&self) {
        self.engine.is_failure_known.store(true, Relaxed);
        if !self.told.swap(true, Relaxed) {
            *lock(&self.engine.told_at) = Some(Instant::now());
            if let (Some(observer), Some(failure)) = (&self.engine.observer, self.failure.get())
                && failure.kind() == ErrorKind::Timeout
            {
                observer.note_timeout_raised();
            }
        }
        if self.failure.get().is_some_and(Error::is_loss) {
            self.engine.is_loss_told.store(true, Relaxed);
        }
    }

    /// For an error of one of its calls that is on its way to the user.
    #[cold]
    pub fn note_raised(&self, error: &Error) {
        if !error.is_harmless() {
            self.engine.is_failure_known.store(true, Relaxed);
            self.failure.get().inspect(|_| self.mark_told());
        }
    }

    /// When the user last got the failure of any of the job's communicators.
    pub fn last_told(&self) -> Option<Instant> {
        *lock(&self.engine.told_at)
    }

    /// Whether the user has got the failure.
    pub fn is_told(&self) -> bool {
        self.told.load(Relaxed)
    }

    /// Ends the communicator. Peers hear `theirs`, and this rank's calls fail with `ours`.
    pub(crate) fn fail(&self, theirs: &Error, ours: Error) {
        let (theirs, ours) = self.cause.get_or_init(|| (theirs.clone(), ours));
        // Peers that read our memory must know before any call lets go of its tensors.
        self.backend.leave(Some(theirs));
        let _ = self.failure.set(ours.clone());
        self.engine.ring();
    }

    /// Another thread may read this rank's notice before `failure` is set, and see a lost peer in it.
    /// Or it finds only that this rank has left.
    fn is_echo(&self, error: &Error) -> bool {
        (self.cause.get()).is_some_and(|(_, ours)| {
            error.kind() == ErrorKind::Unusable || (error.is_loss() && !ours.is_loss())
        })
    }
}

impl Client for Communicator {
    type Outcome = Outcome;

    fn relieve(&self) -> bool {
        self.failure.get().is_none() && self.backend.messages().relieve()
    }
}
