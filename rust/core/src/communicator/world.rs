//! The life of a job in one process, from start-up to shutdown.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::blocked::{WORLD, Waiting};
use super::{Engine, Job, task};
use crate::engine::queue::TICK;
use crate::engine::trace::Trace;
use crate::engine::watch::{Subject, Watch};
use crate::{
    Backend, Communicator, Doorbell, Error, ErrorKind, Failed, Interrupt, Level, Observer, Outcome,
    Result, Schedules, Settings, Startup, Waited, log,
};

/// How many of its calls a rank that is shutting down reports as awaited.
const MOST_AWAITED: usize = 16;

/// All ranks of a job, and the engine that their communicators share.
pub struct World {
    communicator: Arc<Communicator>,
    _doorbell: Arc<dyn Doorbell>,
}

struct Starting(usize);

impl Subject for Starting {
    fn rank(&self) -> usize {
        self.0
    }

    fn activity(&self) -> String {
        "at start-up".to_owned()
    }

    fn hints(&self) -> String {
        "Each rank joins at its first call of alcoll, as one user. Ranks started by hand need the same WORLD_SIZE, MASTER_ADDR and MASTER_PORT.\n"
            .to_owned()
    }
}

impl World {
    /// Blocks until all ranks have met.
    pub fn start(
        settings: &Settings,
        rank: usize,
        size: usize,
        startup: Arc<dyn Startup>,
        observer: Option<Arc<dyn Observer>>,
        schedules: &'static dyn Schedules,
        interrupt: Interrupt<'_>,
    ) -> Result<Self> {
        let trace = Trace::new(rank);
        if let Some(path) = &settings.trace {
            trace.open(path, rank == 0 && !settings.continues_trace)?;
        }
        let mut engine = Engine::new(settings.timeout, settings.progress_cpu, trace);
        (engine.observer, engine.warn_after) = (observer, settings.warn_after);
        let engine = Arc::new(engine);
        let work = Box::pin({
            let (engine, startup) = (engine.clone(), startup.clone());
            async move {
                let (mut connecting, mut watch) = (startup.connect(), Watch::default());
                let poll = poll_fn(|context| {
                    watch.poll(
                        std::pin::Pin::new(&mut connecting),
                        context,
                        &*engine,
                        &Starting(rank),
                    )
                });
                poll.await
                    .inspect_err(|error| startup.abandon(error))
                    .map(Outcome::Backend)
            }
        });
        let slot = engine.queue.push(
            Job {
                lane: 0,
                number: 0,
                is_owed: false,
                work,
            },
            false,
        );
        if engine.wait(&slot, None, interrupt) == Waited::Interrupted {
            let error = Error::new(
                ErrorKind::PeerInterrupted,
                format!("rank {rank} was interrupted at start-up."),
            );
            startup.abandon(&error);
            engine.queue.cancel(&slot, error);
        }
        let Outcome::Backend(backend) = task::take(&engine, &slot)? else {
            unreachable!("start-up gives a backend");
        };
        log(Level::Info, || {
            format!(
                "rank {rank} of {size} uses backend {}",
                backend.properties().name
            )
        });
        Ok(Self::with_engine(engine, backend, rank, size, schedules))
    }

    /// For ranks that have met already.
    pub fn over(
        backend: Box<dyn Backend>,
        rank: usize,
        size: usize,
        schedules: &'static dyn Schedules,
    ) -> Self {
        let engine = Arc::new(Engine::new(Duration::MAX, None, Trace::new(rank)));
        Self::with_engine(engine, backend, rank, size, schedules)
    }

    /// For ranks that have agreed to be a world, and have lost one before it started.
    pub fn failed(
        failure: Error,
        rank: usize,
        size: usize,
        schedules: &'static dyn Schedules,
    ) -> Self {
        let world = Self::over(Box::new(Failed(failure.clone())), rank, size, schedules);
        world.communicator.end(failure);
        world
    }

    fn with_engine(
        engine: Arc<Engine>,
        backend: Box<dyn Backend>,
        rank: usize,
        size: usize,
        schedules: &'static dyn Schedules,
    ) -> Self {
        let doorbell = backend.doorbell();
        engine.set_doorbell(&doorbell);
        let (name, all) = ((WORLD, "world".to_owned()), (0..size).collect());
        Self {
            communicator: Communicator::new(engine, schedules, name, backend, rank, all),
            _doorbell: doorbell,
        }
    }

    /// The communicator of all ranks.
    #[inline]
    pub fn communicator(&self) -> &Arc<Communicator> {
        &self.communicator
    }

    /// Whether any non-blocking call has failed.
    pub fn has_failed_requests(&self) -> bool {
        self.communicator.engine.queue.has_failed.load(Relaxed)
    }

    /// Ends every communicator, for a regroup. That is the program's answer to any failure so far.
    /// Peers get the first loss that this rank knows of, or else `reason`, and so does the caller.
    pub fn abandon(&self, reason: &Error) -> Error {
        let engine = &self.communicator.engine;
        engine.is_superseded.store(true, Relaxed);
        let cause = engine.first_loss.get().unwrap_or(reason).clone();
        for communicator in engine.communicators() {
            communicator.end(cause.clone());
            communicator.mark_told();
        }
        cause
    }

    /// Has this rank trace its calls to `path` from now on, or stop. `fresh` empties the file first.
    pub fn set_trace(&self, path: Option<&std::path::Path>, fresh: bool) -> Result<()> {
        let trace = &self.communicator.engine.trace;
        trace.close();
        path.map_or(Ok(()), |path| trace.open(path, fresh))
    }

    /// Changes how long a call may stand still.
    pub fn set_timeout(&self, timeout: Duration) {
        self.communicator.engine.set_timeout(timeout);
    }

    /// Leaves the job, with no wait for other ranks to do so. Afterwards no queued call touches its
    /// tensors. Non-blocking calls may finish for as long as they move; and with `is_orderly`, unless
    /// the user knows of a failure, those that peers count on for as long as any call may wait.
    pub fn shutdown(&self, is_orderly: bool, interrupt: Interrupt<'_>) {
        let engine = &self.communicator.engine;
        if engine.process.is_current() {
            engine.linger(interrupt);
            if engine.queue.has_given_up() {
                engine.is_failure_known.store(true, Relaxed);
            }
            if is_orderly && !engine.is_failure_known.load(Relaxed) && engine.queue.has_owed() {
                self.await_owed(interrupt);
                engine.linger(interrupt);
            }
            engine.stop(|communicator| communicator.close_for_shutdown(is_orderly));
            engine.trace.flush();
            crate::spare::clear();
        }
    }

    /// Meanwhile this rank holds up as few others as it can, since they may be what it waits for.
    fn await_owed(&self, interrupt: Interrupt<'_>) {
        let engine = &self.communicator.engine;
        let is_settled = || !engine.queue.has_owed();
        let mut waiting = Waiting::new(engine);
        while engine.wait_until(is_settled, Some(TICK), interrupt) == Waited::Expired {
            waiting.tick(engine.queue.owed_stalls().into_iter().take(MOST_AWAITED));
            let all = engine.communicators();
            for communicator in all.iter().filter(|it| it.failure().is_none()) {
                if communicator.lanes.is_owing() {
                    communicator.discard_unreceived();
                } else {
                    communicator.close_for_shutdown(true);
                }
            }
        }
    }
}
