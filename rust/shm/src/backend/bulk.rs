//! The steps after the first, for data that is too large to ride along with it.
//!
//! All senders take the route that the lowest of them has proposed, since one route after another
//! would be slower than either. That rank learns from the time of the slowest.

use std::collections::BTreeMap;
use std::sync::atomic::{Ordering::Relaxed, Ordering::SeqCst, fence};
use std::time::Instant;

use alcoll_core::{BEYOND_CACHE, Buffer, Error, Result, STRIDE, Stores, lock, poll};
use smallvec::SmallVec;

use super::Shm;
use super::offer::{Offer, Outbound, Pattern, Route};
use crate::cores::Fit;
use crate::direct;
use crate::group::Group;
use crate::tuner::Tuner;

const ROUNDS_PER_POLL: usize = 4;

/// Where the data of a rank goes, if any comes here.
pub type Inbound<'a> = &'a (dyn Fn(usize) -> Option<&'a Buffer> + Sync);

pub struct Bulk<'a> {
    pub shm: &'a Shm,
    /// The senders that are not eager, in rank order. There is at least one.
    pub offers: SmallVec<[(usize, Offer); 4]>,
    pub outbound: Outbound<'a>,
    pub inbound: Inbound<'a>,
    /// This rank's copy to itself, until it is made.
    pub own: Option<(&'a Buffer, &'a Buffer)>,
    /// How much of that is done.
    pub copied: usize,
}

#[derive(Default)]
pub struct Tuners {
    /// By the logarithm of the size.
    all: BTreeMap<(Pattern, u32), Tuner>,
    followed: Option<(Pattern, Offer)>,
}

impl Tuners {
    fn of(&mut self, pattern: Pattern, longest: usize) -> &mut Tuner {
        let new = || Tuner::new(longest >= BEYOND_CACHE);
        self.all
            .entry((pattern, longest.ilog2()))
            .or_insert_with(new)
    }
}

/// Tells readers that this rank's memory is no longer there for them, unless it is forgotten. The
/// rank leaves too, but its caller may free scratch memory before that.
pub struct Withdrawal<'a>(pub &'a Group);

impl Withdrawal<'_> {
    /// Passes on the end of a call, after which nobody reads unless it has failed midway.
    pub fn unless_over(self, result: Result<()>) -> Result<()> {
        if result.as_ref().err().is_none_or(Error::is_harmless) {
            std::mem::forget(self);
        }
        result
    }
}

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        (self.0.segment.member(self.0.rank).has_withdrawn).store(1, SeqCst);
        fence(SeqCst);
    }
}

impl Shm {
    /// Records this rank's last proposal, if that was followed. The first step of a later call has
    /// shown that all ranks are through with it.
    fn learn(&self, followed: Option<(Pattern, Offer)>) {
        let mut tuners = lock(&self.tuners);
        if let Some((pattern, offer)) = std::mem::replace(&mut tuners.followed, followed) {
            let spent = |rank| self.group.segment.member(rank).spent.0.load(Relaxed);
            let slowest = (0..self.group.size).map(spent).fold(1, u64::max);
            let cost = slowest as f32 / offer.longest as f32;
            (tuners.of(pattern, offer.longest)).record(offer.route.0.into(), cost);
        }
    }

    /// The route for lanes of up to `longest` bytes.
    pub(super) fn propose(&self, pattern: Pattern, longest: usize, is_readable: bool) -> Route {
        if self.group.fit == Fit::Roomy {
            let routes = 2 + usize::from(is_readable);
            return Route(lock(&self.tuners).of(pattern, longest).choose(routes) as u8);
        }
        // Times would be mostly the scheduler's. Few steps matter most, until a chunk that stays in
        // the cache spares every receiver the way to memory.
        if is_readable && !(pattern == Pattern::Broadcast && longest >= BEYOND_CACHE) {
            Route::DIRECT
        } else {
            Route::CACHED
        }
    }
}

impl Bulk<'_> {
    pub async fn run(mut self, started: Instant) -> Result<()> {
        let (shm, (first, proposal)) = (self.shm, self.offers[0]);
        let is_followed = first == shm.group.rank && shm.group.fit == Fit::Roomy;
        shm.learn(is_followed.then_some((self.outbound.pattern, proposal)));
        // So that receivers do not all pick on one sender.
        let earlier = (self.offers).partition_point(|(from, _)| *from <= shm.group.rank);
        self.offers.rotate_left(earlier);
        if proposal.route == Route::DIRECT {
            self.read_directly().await?;
        }
        self.stage_chunks(proposal.route.stores()).await?;
        self.copy_own().await;
        let spent = &shm.group.segment.member(shm.group.rank).spent;
        spent.0.store(started.elapsed().as_nanos() as u64, Relaxed);
        Ok(())
    }

    async fn copy_own(&mut self) {
        let Some((from, into)) = self.own.take() else {
            return;
        };
        for start in (self.copied..into.len()).step_by(STRIDE) {
            if start > self.copied {
                poll::pause().await;
            }
            into.copy_range(from, start..start + STRIDE);
        }
    }

    /// Leaves the offers whose data has yet to move.
    async fn read_directly(&mut self) -> Result<()> {
        let group = &self.shm.group;
        let mut succeeded = true;
        for &(from, offer) in &self.offers {
            if let Some(into) = (self.inbound)(from).filter(|_| offer.most_pieces > 0) {
                succeeded = succeeded && self.read(from, offer.head(group), into).await?;
            }
        }
        group.post(succeeded.into());
        self.copy_own().await;
        group.wait().await?;
        // A process can lose the right to be read, and some mappings cannot be pinned.
        if group.common_word() == 0 {
            self.shm.direct.store(false, Relaxed);
        } else {
            self.offers.retain(|(_, offer)| offer.most_pieces == 0);
        }
        Ok(())
    }

    /// Tells whether the system allowed it, and the data was still there.
    async fn read(&self, from: usize, head: usize, into: &Buffer) -> Result<bool> {
        let (group, pid) = (&self.shm.group, self.shm.pids[from]);
        for start in (head..into.len()).step_by(direct::PORTION) {
            if start > head {
                poll::pause().await;
            }
            let addresses = Offer::slot(group, from)[head..].as_chunks().0;
            let address = |piece: usize| usize::from_ne_bytes(addresses[piece]);
            let allowed = direct::read(pid, into, start..start + direct::PORTION, address);
            if !allowed {
                group.segment.probe(from);
            }
            // A sender that gives up says so before it lets go of its memory.
            fence(SeqCst);
            if group.segment.is_out(from) {
                return Err(group.segment.trouble(group.rank));
            } else if !allowed || group.segment.member(from).has_withdrawn.load(SeqCst) != 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn stage_chunks(&mut self, stores: Stores) -> Result<()> {
        let group = &self.shm.group;
        let rounds = |(_, it): &(_, Offer)| {
            it.longest
                .saturating_sub(it.head(group))
                .div_ceil(it.width(group))
        };
        let rounds = self.offers.iter().map(rounds).max().unwrap_or(0);
        let ours = self.offers.iter().find(|(from, _)| *from == group.rank);
        let ours = ours.map(|&(_, offer)| offer);
        let outbound = self.outbound;
        let lanes = || outbound.lanes(group).filter(|_| ours.is_some());
        // The copy to itself fills a sender's waits, unless that would hold up ranks that only receive.
        let fills_waits = ours.is_some() && self.outbound.pattern != Pattern::Scatter;
        group.rotate();
        for round in 0..rounds {
            let chunk = |offer: Offer| {
                let start = offer.head(group) + round * offer.width(group);
                start..start + offer.width(group)
            };
            let range = ours.map_or(0..0, chunk);
            {
                let start = group.stage(lanes().count() * range.len());
                for (index, lane) in lanes().enumerate() {
                    // SAFETY: the lane lies in what `stage` gave.
                    unsafe {
                        lane.read_with(stores, range.clone(), start.add(index * range.len()))
                    };
                }
            }
            group.post(0);
            if let Some((from, into)) = self.own.filter(|_| fills_waits) {
                into.copy_range(from, self.copied..range.end);
                self.copied = range.end;
            }
            group.wait().await?;
            for &(from, offer) in &self.offers {
                if let Some(into) = (self.inbound)(from) {
                    let (range, stores) = (chunk(offer), Stores::for_result(into.len()));
                    let skip = offer.lane(group, from) * range.len();
                    let data = &group.payload(from)[skip..][..range.len()];
                    // SAFETY: `data` is shared memory of the chunk's length.
                    unsafe { into.write_with(stores, range, data.as_ptr()) };
                }
            }
            group.rotate();
            // A round has at most a chunk from each sender.
            if (round + 1) % ROUNDS_PER_POLL == 0 || self.offers.len() > ROUNDS_PER_POLL {
                poll::pause().await;
            }
        }
        Ok(())
    }
}
