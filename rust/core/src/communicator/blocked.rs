//! Tells when this rank is blocked and whom it holds up, and ends the calls of a deadlock.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use super::{Communicator, Engine};
use crate::deadlock::{Awaited, Condition, Finding, Wait};
use crate::engine::this_thread;
use crate::engine::waiters::{Thread, Waiter, Waiters};
use crate::stall::{Need, Stall};
use crate::{Envelope, Error, ErrorKind, lock};

/// The id of the communicator of all ranks.
pub(super) const WORLD: u64 = 0;

/// How many ticks of a wait there are to a step of the detector, and to a census.
const TICKS_PER_STEP: u32 = 2;
const TICKS_PER_CENSUS: u32 = 10;
/// For how many steps a census counts. A thread that makes no new one is in a signal handler.
const CENSUS_STEPS: u64 = 10;

/// Tells whether no thread of this process but the given ones may make a call, nor those before
/// their waits end. Each of them asks for itself, holding no lock.
pub type Census = fn(&[Thread]) -> bool;

/// A static, since threads belong to the process.
static CENSUS: OnceLock<Census> = OnceLock::new();

/// Lets ranks find deadlocks. Only the program's language knows its threads, so without this no
/// rank ever counts as blocked. Only the first call counts.
pub fn set_census(census: Census) {
    let _ = CENSUS.set(census);
}

/// A thread's wait with no time limit, until dropped. It costs nothing before a call stands still.
pub struct Waiting<'a> {
    engine: &'a Engine,
    ticks: u32,
    /// Its number among the engine's waiters, once it is one.
    id: Option<u64>,
}

impl Communicator {
    /// Begins a wait for calls on any communicator of this job.
    pub fn waiting(&self) -> Waiting<'_> {
        Waiting::new(&self.engine)
    }

    fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    /// The messages of users that have begun to arrive and that no receive has taken.
    fn arrived(&self) -> Vec<(usize, Envelope)> {
        let mut messages = self.backend.messages().unreceived();
        messages.retain(|(_, envelope)| envelope.stands_for_send());
        messages
    }

    /// A call of this rank, and the rank of the world with which it is a message.
    fn awaited(&self, stall: &Stall) -> Option<(Awaited, Option<usize>)> {
        let (condition, partner) = match stall.need {
            Need::Collective(number) => (Condition::Collective(number), None),
            Need::Subgroup(members, serial) => (Condition::Subgroup(members, serial), None),
            Need::Message { from, tag } => {
                // In this order, a message that a receive takes meanwhile counts as on its way.
                let received = self.tallies[from].received();
                let arrived = self.arrived();
                let here = arrived.iter().filter(|(sender, _)| *sender == from);
                if here.clone().any(|(_, envelope)| envelope.tag == tag) {
                    return None;
                }
                let (to, seen) = (self.rank, received + here.count() as u64);
                (Condition::Message { from, to, seen }, Some(from))
            }
            Need::Room { to } => {
                let (from, made) = (self.rank, self.collectives_made());
                (Condition::Room { from, to, made }, Some(to))
            }
        };
        let awaited = Awaited {
            communicator: self.id,
            condition,
            text: stall.text.clone(),
        };
        Some((awaited, partner.map(|rank| self.world_ranks[rank])))
    }

    /// Whether that cannot come about before this rank makes a further call.
    fn withholds(&self, condition: Condition) -> bool {
        match condition {
            Condition::Collective(number) => self.collectives_made() < number,
            Condition::Subgroup(members, serial) => {
                members.contains(self.rank) && !lock(&self.subgroups).contains(&serial)
            }
            Condition::Message { from, to, seen } => {
                from == self.rank && self.tallies.get(to).is_some_and(|it| it.sent() == seen)
            }
            Condition::Room { from, to, made } => {
                // A receive makes room, or takes in all that is in its way. So may a collective.
                let is_asked =
                    |(from, it): &(usize, Envelope)| self.lanes.is_receiving(*from, it.tag);
                to == self.rank
                    && from < self.size()
                    && self.lanes.collectives_ended() >= made.min(self.collectives_made())
                    && !self.lanes.is_receiving_from(from)
                    && !self.backend.messages().unreceived().iter().any(is_asked)
                    && self.backend.messages().has_no_room_for(from)
            }
        }
    }
}

/// A job's communicators, by id.
struct Communicators(HashMap<u64, Arc<Communicator>>);

impl Communicators {
    fn of(engine: &Engine) -> Self {
        let all = engine.communicators().into_iter();
        Self(all.map(|it| (it.id, it)).collect())
    }

    fn open(&self, id: u64) -> Option<&Communicator> {
        self.0
            .get(&id)
            .map(|it| &**it)
            .filter(|it| !it.has_failed())
    }

    /// What each thread waits for, unless one of them may go on by itself.
    fn waits(&self, waiters: &Waiters, partners: &mut Vec<usize>) -> Option<Vec<Wait>> {
        let wait = |waiter: &Waiter| {
            let vouched = waiter.vouched.filter(|it| it.0 == waiters.changes);
            vouched.filter(|it| waiters.steps - it.1 <= CENSUS_STEPS)?;
            let awaited = |stall: &Arc<Stall>| self.open(stall.communicator)?.awaited(stall);
            let (wait, with): (Wait, Vec<_>) = waiter.stalls.iter().filter_map(awaited).unzip();
            partners.extend(with.into_iter().flatten());
            (!wait.is_empty()).then_some(wait)
        };
        waiters.all.values().map(wait).collect()
    }

    /// Ends the calls that this rank waits for, and those that wait for it. Their ranks then do the
    /// same, so the error reaches all in the deadlock and behind it.
    fn condemn(&self, waiters: &Waiters, error: &Error) {
        let involved = waiters.detector.involved().into_iter();
        for communicator in involved.filter_map(|id| self.open(id)) {
            *lock(&communicator.engine.deadlock) = Some(error.clone());
            communicator.fail(error, error.clone());
        }
    }

    /// Passes on a deadlock that has ended a call of this rank, and tells others that it goes on.
    fn withdraw(&self, waiters: &mut Waiters) {
        let stalls = waiters.all.values().flat_map(|waiter| &waiter.stalls);
        let involved = waiters.detector.involved().into_iter();
        let mut failures = (involved.chain(stalls.map(|stall| stall.communicator)))
            .filter_map(|id| self.0.get(&id)?.failure());
        if let Some(error) = failures.find(|error| error.kind() == ErrorKind::Deadlock) {
            self.condemn(waiters, error);
        }
        if let Some(world) = self.0.get(&WORLD) {
            waiters.detector.withdraw(world.rank, world.backend.peers());
        }
    }

    fn step(&self, waiters: &mut Waiters) {
        waiters.steps += 1;
        let mut partners = Vec::new();
        let (Some(world), Some(waits)) = (self.0.get(&WORLD), self.waits(waiters, &mut partners))
        else {
            return self.withdraw(waiters);
        };
        let withholds = |call: &Awaited| {
            (self.open(call.communicator)).is_some_and(|it| it.withholds(call.condition))
        };
        let finding = Finding {
            rank: world.rank,
            waits,
            partners,
            withholds: &withholds,
        };
        if let Some(error) = waiters.detector.step(finding, world.backend.peers()) {
            self.condemn(waiters, &error);
        }
    }
}

impl<'a> Waiting<'a> {
    pub(super) fn new(engine: &'a Engine) -> Self {
        Self {
            engine,
            ticks: 0,
            id: None,
        }
    }

    /// For every tick of the wait, with those of its calls that stand still. It cannot end before
    /// all of them have. In a deadlock, this fails their communicators.
    pub fn tick(&mut self, stalls: impl IntoIterator<Item = Arc<Stall>>) {
        let stalls: Vec<_> = stalls.into_iter().collect();
        if (self.id.is_some() || !stalls.is_empty()) && self.engine.process.is_current() {
            CENSUS.get().inspect(|&&census| self.look(stalls, census));
        }
    }

    #[cold]
    fn look(&mut self, stalls: Vec<Arc<Stall>>, census: Census) {
        let mut waiters = lock(&self.engine.stalled);
        let id = *self.id.get_or_insert_with(|| {
            // SAFETY: it has no precondition.
            let id = unsafe { libc::syscall(libc::SYS_gettid) } as u32;
            let pthread = this_thread();
            waiters.add(Thread { pthread, id })
        });
        let is_still = !stalls.is_empty();
        let is_due = self.ticks.is_multiple_of(TICKS_PER_CENSUS)
            || (waiters.all[&id].vouched).is_some_and(|it| it.0 != waiters.changes);
        let mut vouched = waiters.all[&id].vouched;
        if is_due && is_still {
            let threads: Vec<_> = waiters.all.values().map(|waiter| waiter.thread).collect();
            let changes = waiters.changes;
            drop(waiters);
            let is_alone = census(&threads);
            waiters = lock(&self.engine.stalled);
            vouched = is_alone.then_some((changes, waiters.steps));
        }
        let own = waiters.all.get_mut(&id).expect("kept until dropped");
        (own.stalls, own.vouched) = (stalls, vouched);
        let is_first = waiters.all.keys().next() == Some(&id);
        if is_first && self.ticks.is_multiple_of(TICKS_PER_STEP) {
            let all = Communicators::of(self.engine);
            if (all.0.values()).all(|it| it.backend.check_caller().is_ok()) {
                all.step(&mut waiters);
            }
        }
        self.ticks = self.ticks.wrapping_add(1);
    }
}

impl Drop for Waiting<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(id) = self.id.filter(|_| self.engine.process.is_current()) {
            let (all, mut waiters) = (Communicators::of(self.engine), lock(&self.engine.stalled));
            all.withdraw(&mut waiters);
            waiters.remove(id);
        }
    }
}
