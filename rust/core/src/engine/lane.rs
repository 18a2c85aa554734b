//! The order of calls. Each call draws a ticket in a lane, and runs when the lane serves it.
//!
//! A communicator has one lane for its collectives, one for the sends to each rank, and one for
//! the receives from each rank with each tag. Lanes never wait for each other.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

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

#[derive(Default)]
pub(crate) struct Lanes {
    collectives: Arc<Lane>,
    messages: Mutex<HashMap<Address, Arc<Lane>>>,
}

impl Lanes {
    #[inline]
    pub fn draw(&self, kind: Kind) -> Ticket {
        let lane = match kind {
            Kind::Send { to, .. } => self.message_lane((to, None)),
            Kind::Recv { from, tag } => self.message_lane((from, Some(tag))),
            _ => self.collectives.clone(),
        };
        lane.draw()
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
        is_busy(&self.collectives)
            || (lock(&self.messages).iter()).any(|((_, tag), lane)| tag.is_none() && is_busy(lane))
    }

    /// Whether a receive from this rank with this tag has yet to end.
    pub fn is_receiving(&self, from: usize, tag: u64) -> bool {
        lock(&self.messages)
            .get(&(from, Some(tag)))
            .is_some_and(|lane| Arc::strong_count(lane) > 1)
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
