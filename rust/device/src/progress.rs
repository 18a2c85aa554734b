//! What the two halves of a call, its handle and the watchdog tell each other.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::SeqCst};

use alcoll_core::{Error, Interrupt, Result};
use smallvec::SmallVec;

use crate::driver::Flag;

/// How far the launch has got.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Stage {
    Pending,
    /// Its work is on a stream, which raises the flag at the end.
    Launched,
    /// It has left no work to wait for: it gave up early, or a graph took all.
    Void,
    /// It gave up on a library that may go on using the tensors.
    Leaked,
}

pub type Phases = SmallVec<[alcoll_core::Request; 2]>;

/// The part of a call that may outlive its communicator.
pub struct Progress {
    pub flag: Flag,
    /// Holds a receive's stream until its message is known to fit.
    pub gate: Option<Flag>,
    /// The comparisons to come: one for a collective, and one for each receive.
    unmatched: AtomicUsize,
    stage: AtomicU8,
    /// The host phases. The first is the call's own.
    pub phases: OnceLock<Phases>,
    verdict: OnceLock<Result<()>>,
    /// Why the device's work cannot be trusted.
    pub poisoned: OnceLock<Error>,
    /// Whether the user has gone on as if the call were over.
    pub is_committed: AtomicBool,
    /// Whether its caller is inside the library, which waits there for a first connection.
    pub is_in_library: AtomicBool,
}

impl Progress {
    pub fn new(flag: Flag, gate: Option<Flag>, comparisons: usize) -> Self {
        let (stage, phases, verdict, poisoned, is_committed, is_in_library) = Default::default();
        Self {
            flag,
            gate,
            unmatched: comparisons.into(),
            stage,
            phases,
            verdict,
            poisoned,
            is_committed,
            is_in_library,
        }
    }

    pub fn stage(&self) -> Stage {
        [Stage::Pending, Stage::Launched, Stage::Void, Stage::Leaked]
            [usize::from(self.stage.load(SeqCst))]
    }

    pub fn advance(&self, stage: Stage) {
        self.stage.store(stage as u8, SeqCst);
    }

    /// Counts a comparison that went well.
    pub fn note_match(&self) {
        if self.unmatched.fetch_sub(1, SeqCst) == 1 {
            self.gate.iter().for_each(Flag::raise);
        }
    }

    /// Whether the other ranks are known to have made the matching calls. A send needs none.
    pub fn is_matched(&self) -> bool {
        self.unmatched.load(SeqCst) == 0
    }

    /// Runs a `wait` that cannot end well before the call is matched. Until then its thread counts as
    /// blocked in the host phases, so that a deadlock is found.
    pub fn until_matched<T>(
        &self,
        interrupt: Interrupt<'_>,
        wait: impl FnOnce(Interrupt<'_>) -> T,
    ) -> T {
        let Some(phases) = self.phases.get().filter(|it| !it.is_empty()) else {
            return wait(interrupt);
        };
        let mut waiting = phases[0].waiting();
        wait(&mut || {
            let stalls = phases.iter().filter_map(alcoll_core::Request::stall);
            waiting.tick(stalls.filter(|_| !self.is_matched()));
            interrupt()
        })
    }

    /// How the host phases have ended.
    pub fn verdict(&self) -> Option<&Result<()>> {
        let phases = self.phases.get()?;
        let outcome = || phases.iter().try_for_each(|phase| phase.take().map(drop));
        (phases.iter().all(alcoll_core::Request::is_done))
            .then(|| self.verdict.get_or_init(outcome))
    }

    pub fn error(&self) -> Option<&Error> {
        self.verdict()
            .and_then(|verdict| verdict.as_ref().err())
            .or_else(|| self.poisoned.get())
    }

    /// Whether a stream has work of the call that has not ended.
    pub fn is_running(&self) -> bool {
        self.stage() == Stage::Launched && !self.flag.is_raised()
    }

    /// Whether the device is through with the call's tensors.
    pub fn is_released(&self) -> bool {
        match self.stage() {
            Stage::Pending | Stage::Leaked => false,
            Stage::Launched => self.flag.is_raised(),
            Stage::Void => true,
        }
    }

    /// Whether both halves have ended.
    pub fn is_over(&self) -> bool {
        (self.is_released() || self.stage() == Stage::Leaked) && self.verdict().is_some()
    }
}
