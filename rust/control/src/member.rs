//! This rank's part in one group: it watches over collectives, answers for the peers, and leaves.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use alcoll_core::{
    Audience, Bulletin, Error, ErrorKind, PeerStatus, Peers, PollContext, Result, Scope, bail,
    lock, name_members, poll,
};

use crate::collectives::Collectives;
use crate::frame::Kind;
use crate::group::Group;
use crate::membership::Membership;
use crate::plane::{Plane, State, WORLD};
use crate::transport::Links;

/// How far a data backend and the control plane may be apart in noticing that a rank is gone.
pub const GRACE: Duration = Duration::from_millis(500);

/// How long an error waits for its news to leave, which may be behind data that nobody reads.
const HASTE: Duration = Duration::from_millis(50);

/// Dropping one that has not left counts as a failure.
pub struct Member {
    pub plane: Arc<Plane>,
    pub id: u64,
    pub rank: usize,
    pub world_ranks: Arc<[usize]>,
}

/// What a blocked collective has told its neighbours.
#[derive(Default)]
struct Stall {
    audits: usize,
    /// The audit from which it may tell them more.
    due: usize,
    told: Vec<u8>,
}

impl Member {
    pub fn open(plane: Arc<Plane>, id: u64, rank: usize, world_ranks: Arc<[usize]>) -> Self {
        let group = Group::new(Membership::new(id, rank, world_ranks.clone()));
        let mut state = lock(&plane.state);
        // A neighbour is owed a goodbye, which must not wait until it answers a new connection.
        for neighbour in group.membership.neighbours() {
            state.links.transport.prepare(world_ranks[neighbour]);
        }
        state.open(id, group);
        drop(state);
        Self {
            plane,
            id,
            rank,
            world_ranks,
        }
    }

    pub fn size(&self) -> usize {
        self.world_ranks.len()
    }

    pub fn with<T>(&self, use_it: impl FnOnce(&mut Group, &mut Links) -> T) -> T {
        let mut state = lock(&self.plane.state);
        let (group, links) = state.group(self.id);
        use_it(group, links)
    }

    /// Reads what has arrived first.
    pub fn pumped<T>(&self, use_it: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let mut state = lock(&self.plane.state);
        state.pump().and_then(|()| use_it(&mut state))
    }

    /// Waits until `look` finds something in what has arrived.
    #[inline]
    pub fn until<T>(
        &self,
        mut look: impl FnMut(&mut State, &PollContext) -> Result<Option<T>>,
    ) -> impl Future<Output = Result<T>> {
        poll::until(move |cx| {
            cx.poll_again_soon();
            lock(&self.plane.state)
                .pump_until(|state| look(state, cx))
                .transpose()
        })
    }

    /// Refuses new work once this rank has left, since the data backend may be freed by then.
    pub fn check_open(group: &Group) -> Result<()> {
        if group.membership.departure.is_some() {
            bail!(Unusable, "this rank has left the communicator.");
        }
        Ok(())
    }

    /// Runs the next collective, and ends it if a rank that it needs is gone.
    pub async fn collective<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let call = self.with(|group, _| Self::check_open(group).map(|()| group.begin()))?;
        let mut stall = Stall::default();
        let audit = |cx: &PollContext| self.pumped(|state| self.audit(state, cx, call, &mut stall));
        let result = poll::audited(pin!(work), audit).await;
        if result.as_ref().err().is_none_or(Error::is_harmless) {
            self.with(|group, _| group.finish());
        }
        result
    }

    /// The same for an `attempt` that tells whether it has ended well. If not,
    /// [`collective`](Self::collective) must follow.
    #[inline]
    pub fn collective_at_once(&self, attempt: impl FnOnce() -> bool) -> bool {
        if self
            .with(|group, _| Self::check_open(group).map(|()| group.begin()))
            .is_err()
        {
            return false;
        }
        let is_done = attempt();
        self.with(|group, _| match is_done {
            true => group.finish(),
            false => group.has_begun = true,
        });
        is_done
    }

    /// Looks for the deaths of neighbours.
    fn probe(&self, state: &mut State) {
        for rank in state.group(self.id).0.membership.neighbours() {
            state.status(self.id, rank);
        }
    }

    #[cold]
    fn audit(
        &self,
        state: &mut State,
        cx: &PollContext,
        call: u64,
        stall: &mut Stall,
    ) -> Result<()> {
        self.probe(state);
        let (group, links) = state.group(self.id);
        Self::check_open(group)?;
        let membership = &mut group.membership;
        membership.obstacle(call, true).map_or(Ok(()), Err)?;
        let arrivals = membership.arrivals(call);
        let others = (0..self.size()).filter(|&rank| rank != self.rank);
        let late = others
            .clone()
            .filter(|rank| arrivals[rank / 8] >> (rank % 8) & 1 == 0);
        match late.clone().next() {
            Some(_) => cx.awaits(late),
            None => cx.awaits(others),
        }
        // The first audit may come at once. A call that stands still for long reports ever more rarely.
        stall.audits += 1;
        if stall.audits >= stall.due.max(2) && arrivals != stall.told {
            for to in membership.neighbours() {
                membership.send(links, to, Kind::Arrivals, call, &[&arrivals]);
            }
            (stall.due, stall.told) = (stall.audits + stall.audits / 8, arrivals);
        }
        Ok(())
    }

    /// The cause of a data backend's error. It may see a connection close a moment before the control
    /// plane sees `peer`, or else any rank, gone; and it cannot name the rank.
    pub async fn blame<T>(&self, peer: Option<usize>, result: Result<T>) -> Result<T> {
        let error = match result {
            Err(error) if error.kind() == ErrorKind::Backend && self.size() > 1 => error,
            other => return other,
        };
        let started = Instant::now();
        let cause = poll::until(|cx| {
            cx.poll_again_soon();
            let known = self.pumped(|state| {
                if let Some(peer) = peer {
                    let status = state.status(self.id, peer);
                    let left = status
                        .as_ref()
                        .map(|_| Error::left(&[peer], &self.world_ranks));
                    return Ok((status.and_then(PeerStatus::loss), left));
                }
                self.probe(state);
                let Group {
                    membership,
                    finished,
                    ..
                } = state.group(self.id).0;
                Ok((
                    membership.first_failure(),
                    membership.obstacle(*finished + 1, true),
                ))
            });
            let (failure, left) = known.unwrap_or_default();
            failure.or_else(|| (started.elapsed() >= GRACE).then(|| left.unwrap_or(error.clone())))
        });
        Err(Box::pin(cause).await.midway())
    }

    /// Tells the contacts, and keeps `data` until all ranks have left.
    pub fn leave(&self, failure: Option<&Error>, data: Option<&Arc<dyn Collectives>>) {
        let mut state = lock(&self.plane.state);
        // This makes contacts of the ranks that have written since the last call.
        let _ = state.pump();
        let (group, links) = state.group(self.id);
        if group.membership.departure.is_some() {
            return;
        }
        let failure = failure
            .map(|failure| failure.relayed_by(self.rank, &self.world_ranks))
            .or(group.rejection.take());
        let is_tidy = failure.is_none() && group.unfinished == 0;
        group
            .membership
            .leave(links, group.finished, failure, is_tidy);
        group.closing.is_untidy |= !is_tidy;
        group.data = data.inspect(|data| data.leave(is_tidy)).cloned();
        state.has_given_up |= !is_tidy;
        if !self.plane.properties.lingers {
            state.bid_farewell(self.plane.properties.shows_all);
        }
        state.close(self.id);
        state.close(WORLD);
        drop(state);
        self.flush(is_tidy);
    }

    /// Gives frames a moment to leave, since this rank may not poll again.
    fn flush(&self, is_patient: bool) {
        let (started, parting) = (Instant::now(), self.plane.properties.parting);
        let limit = if is_patient {
            parting
        } else {
            parting.min(HASTE)
        };
        let is_flushed = || {
            let look = self.pumped(|state| {
                Ok([self.id, WORLD].into_iter().all(|id| {
                    let (group, links) = state.group(id);
                    group.membership.departure.is_none() || group.membership.is_flushed(links)
                }))
            });
            look.unwrap_or(true)
        };
        while !is_flushed() {
            if started.elapsed() >= limit {
                return lock(&self.plane.state).links.transport.keep_sending();
            }
            std::thread::sleep(started.elapsed() / 8);
        }
    }
}

impl Peers for Member {
    fn status(&self, rank: usize) -> Option<PeerStatus> {
        let status = self.pumped(|state| Ok(state.status(self.id, rank)));
        status.unwrap_or_else(|error| Some(PeerStatus::Lost(error)))
    }

    fn watch(&self, rank: usize) {
        self.with(|group, links| group.membership.watch(links, rank));
    }

    fn reported_failure(&self) -> Option<Error> {
        let known = self.pumped(|state| Ok(state.group(self.id).0.membership.first_failure()));
        known.unwrap_or_else(Some)
    }

    fn let_go(&self, scope: Scope) {
        self.with(|group, links| group.membership.let_go(links, scope));
        self.flush(true);
    }

    fn has_let_go(&self, rank: usize, scope: Scope) -> bool {
        let known = self.pumped(|state| {
            let (group, links) = state.group(self.id);
            Ok(group.membership.has_let_go(rank, scope)
                || links.loss(self.world_ranks[rank]).is_some())
        });
        known.unwrap_or(false)
    }

    fn post(&self, own: Bulletin, audience: &Audience) {
        lock(&self.plane.state).post(&own, audience);
    }

    fn bulletins(&self, is_new: &dyn Fn(usize, u64) -> bool) -> Vec<Bulletin> {
        let news = self.pumped(|state| Ok(state.group(WORLD).0.board.read(is_new)));
        news.unwrap_or_default()
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if !self.plane.process.is_current() {
            // What the transport holds belongs to the process that this one was forked from.
            return std::mem::forget(self.plane.clone());
        }
        let who = name_members(&[self.rank], &self.world_ranks);
        let text =
            format!("{who} gave up while this communicator was being made. Look at its output.");
        self.leave(Some(&Error::new(ErrorKind::Peer, text)), None);
        let mut state = lock(&self.plane.state);
        state.group(self.id).0.is_dropped = true;
        state.close(self.id);
        // The job is over, though the program may keep other communicators of it.
        if self.id == WORLD && !self.plane.properties.lingers {
            state.links.transport.close(false);
        }
    }
}
