//! Small blocking calls, which are first tried with no task. See [`Shortcut`].

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;

use super::{Communicator, Outcome};
use crate::call::signature::fingerprint_in_turn;
use crate::engine::{lane::Ticket, this_thread};
use crate::process::is_logged;
use crate::{Call, Error, ErrorKind, Kind, Level, Shortcut, lower, panic_text};

/// How far a call has come on the shortcut.
pub enum Attempt {
    /// It has ended well.
    Done(Outcome),
    /// It must be [resumed](Communicator::resume).
    Pending(Turn),
}

/// The place that a call has taken, if it has.
#[derive(Default)]
#[must_use]
pub struct Turn(pub(super) Option<Ticket>);

impl Communicator {
    /// Whether [`attempt`](Self::attempt) may give the core away.
    #[inline]
    pub fn attempt_yields(&self) -> bool {
        self.backend.shortcut().is_some_and(Shortcut::yields)
    }

    /// Tries a small call for a moment. It must have passed its [check](Call::check) and
    /// [be plain](Call::is_plain) or need no staging, and the communicator must be
    /// [usable](Self::check_usable).
    #[inline(always)]
    pub fn attempt(&self, call: &Call) -> Attempt {
        let mut turn = Turn::default();
        let Some(shortcut) = self.backend.shortcut().filter(|_| self.may_attempt(call)) else {
            return Attempt::Pending(turn);
        };
        let attempt = || match call.kind.is_message() {
            true => self.attempt_message(shortcut, call),
            false => self.attempt_collective(shortcut, call, &mut turn),
        };
        match catch_unwind(AssertUnwindSafe(attempt)) {
            Ok(Some(outcome)) => {
                self.history.record(call.summary());
                self.engine.pass_turn();
                Attempt::Done(outcome)
            }
            Ok(None) => Attempt::Pending(turn),
            Err(panic) => {
                self.end(Error::new(ErrorKind::Backend, panic_text(&*panic)));
                Attempt::Pending(turn)
            }
        }
    }

    #[inline(always)]
    fn may_attempt(&self, call: &Call) -> bool {
        let needs_all = !self.is_partial && !call.kind.is_message();
        call.algorithm.is_none()
            && !self.engine.trace.is_on()
            && !is_logged(Level::Debug)
            && self.failure.get().is_none()
            && (needs_all || self.engine.check_membership().is_ok())
    }

    #[inline(always)]
    fn attempt_collective(
        &self,
        shortcut: &dyn Shortcut,
        call: &Call,
        turn: &mut Turn,
    ) -> Option<Outcome> {
        let ticket = self.lanes.enter_collectives()?;
        if this_thread() != self.engine.starter {
            self.has_other_callers.store(true, Relaxed);
        }
        let fingerprint = fingerprint_in_turn(call, ticket.number().wrapping_add(1));
        // The call before this one may have failed since the last look.
        let done = (self.failure.get().is_none()).then(|| {
            lower::collective_at_once(shortcut, call, fingerprint, self.rank, self.size())
        });
        let Some(received) = done.flatten() else {
            turn.0 = Some(ticket.into_owned());
            return None;
        };
        Some(received.map_or(Outcome::Done, Outcome::Received))
    }

    /// Takes no ticket: a message that another thread makes meanwhile has no order with this one.
    #[inline(always)]
    fn attempt_message(&self, shortcut: &dyn Shortcut, call: &Call) -> Option<Outcome> {
        if !(self.lanes.is_idle(call.kind) && lower::message_at_once(shortcut, call)) {
            return None;
        }
        match call.kind {
            Kind::Send { to, .. } => self.tallies[to].note_send(),
            Kind::Recv { from, .. } => self.tallies[from].note_receipt(),
            _ => (),
        }
        Some(Outcome::Done)
    }
}
