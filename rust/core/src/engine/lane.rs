//! The order of calls. Each call draws a ticket in a lane, and runs when the lane serves it.
//!
//! A communicator has one lane for its collectives, one for the sends to each rank, and one for
//! the receives from each rank with each tag. Lanes never wait for each other.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use crate::{Kind, lock};

/// Serves its tickets in the order drawn.
#[derive(Default)]
pub struct Lane {
    drawn: AtomicU64,
    served: AtomicU64,
    is_for_receives: bool,
}

impl Lane {
    /// The next ticket.
    #[inline]
    pub fn draw(self: Arc<Self>) -> Ticket {
        let number = self.drawn.fetch_add(1, Ordering::Relaxed);
        Ticket { lane: self, number }
    }
}

/// A place in a lane. Dropping it lets the next call run.
pub struct Ticket {
    lane: Arc<Lane>,
    /// How many were drawn before it.
    pub number: u64,
}

impl Ticket {
    /// The same for all tickets of a lane that exist at one time. Lanes are polled in this order,
    /// so that a send is under way, or has been given up, before the receive beside it.
    pub(crate) fn lane(&self) -> usize {
        Arc::as_ptr(&self.lane).addr() | usize::from(self.lane.is_for_receives) << 63
    }

    /// Whether all earlier tickets are gone.
    #[inline]
    pub fn is_served(&self) -> bool {
        self.lane.served.load(Ordering::SeqCst) == self.number
    }
}

impl Drop for Ticket {
    #[inline]
    fn drop(&mut self) {
        // A call ends out of turn only on a failed communicator, where nothing runs any more.
        self.lane.served.fetch_add(1, Ordering::SeqCst);
    }
}

/// A [`Ticket`] that is being served, and that costs no reference to its lane.
pub(crate) struct Entry<'a> {
    lane: &'a Arc<Lane>,
    number: u64,
}

impl Entry<'_> {
    #[inline]
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn into_owned(self) -> Ticket {
        let entry = std::mem::ManuallyDrop::new(self);
        let (lane, number) = (entry.lane.clone(), entry.number);
        Ticket { lane, number }
    }
}

impl Drop for Entry<'_> {
    #[inline]
    fn drop(&mut self) {
        self.lane.served.fetch_add(1, Ordering::SeqCst);
    }
}

/// How many sends to one rank have been made, and how many receives from it have taken a message.
/// Lanes cannot tell, since idle ones are forgotten.
#[derive(Default)]
pub(crate) struct Tally {
    sent: AtomicU64,
    received: AtomicU64,
}

impl Tally {
    pub fn note_send(&self) {
        self.sent.fetch_add(1, Ordering::SeqCst);
    }

    pub fn note_receipt(&self) {
        self.received.fetch_add(1, Ordering::SeqCst);
    }

    pub fn sent(&self) -> u64 {
        self.sent.load(Ordering::SeqCst)
    }

    pub fn received(&self) -> u64 {
        self.received.load(Ordering::SeqCst)
    }
}

/// A peer, and for receives a tag.
type Address = (usize, Option<u64>);

#[inline(always)]
fn address(kind: Kind) -> Option<Address> {
    match kind {
        Kind::Send { to, .. } => Some((to, None)),
        Kind::Recv { from, tag } => Some((from, Some(tag))),
        _ => None,
    }
}

#[derive(Default)]
pub(crate) struct Lanes {
    collectives: Arc<Lane>,
    messages: Mutex<FxHashMap<Address, Arc<Lane>>>,
}

impl Lanes {
    #[inline]
    pub fn draw(&self, kind: Kind) -> Ticket {
        let lane =
            address(kind).map_or_else(|| self.collectives.clone(), |it| self.message_lane(it));
        lane.draw()
    }

    /// The next turn among the collectives, if all earlier ones are over.
    #[inline(always)]
    pub fn enter_collectives(&self) -> Option<Entry<'_>> {
        let lane = &self.collectives;
        let number = lane.served.load(Ordering::SeqCst);
        let next = number.wrapping_add(1);
        let drawn = lane
            .drawn
            .compare_exchange(number, next, Ordering::Relaxed, Ordering::Relaxed);
        drawn.ok().map(|number| Entry { lane, number })
    }

    /// Whether all messages in the lane of this one have ended.
    #[inline(always)]
    pub fn is_idle(&self, message: Kind) -> bool {
        address(message).is_some_and(|address| !self.is_busy(address))
    }

    #[inline]
    fn is_busy(&self, address: Address) -> bool {
        (lock(&self.messages).get(&address)).is_some_and(|lane| Arc::strong_count(lane) > 1)
    }

    pub fn collectives_drawn(&self) -> u64 {
        self.collectives.drawn.load(Ordering::Relaxed)
    }

    pub fn collectives_ended(&self) -> u64 {
        self.collectives.served.load(Ordering::SeqCst)
    }

    /// Whether a receive from this rank has yet to end.
    pub fn is_receiving_from(&self, from: usize) -> bool {
        (lock(&self.messages).iter()).any(|((peer, tag), lane)| {
            *peer == from && tag.is_some() && Arc::strong_count(lane) > 1
        })
    }

    /// Whether a collective or a send has yet to end.
    pub fn is_owing(&self) -> bool {
        let is_busy = |lane: &Arc<Lane>| Arc::strong_count(lane) > 1;
        self.collectives_ended() != self.collectives_drawn()
            || (lock(&self.messages).iter()).any(|((_, tag), lane)| tag.is_none() && is_busy(lane))
    }

    /// Whether a receive from this rank with this tag has yet to end.
    pub fn is_receiving(&self, from: usize, tag: u64) -> bool {
        self.is_busy((from, Some(tag)))
    }

    fn message_lane(&self, key: Address) -> Arc<Lane> {
        let mut lanes = lock(&self.messages);
        // Programs that use a fresh tag for each message must not grow the table for ever.
        if lanes.len() >= 64 && lanes.len() == lanes.capacity() {
            lanes.retain(|_, lane| Arc::strong_count(lane) > 1);
        }
        let new = || {
            Lane {
                is_for_receives: key.1.is_some(),
                ..Lane::default()
            }
            .into()
        };
        lanes.entry(key).or_insert_with(new).clone()
    }
}
