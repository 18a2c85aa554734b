//! Carries the bodies of messages in frames, for a data backend that has no messages of its own.
//!
//! A body leaves only once its receive has begun, so nothing piles up at the receiver. It goes a
//! chunk at a time, so that other frames never wait behind much of it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use alcoll_core::{Result, lock};

use crate::collectives::{Bodies, Transfer};
use crate::frame::{Garbled, Kind};
use crate::matcher::EAGER;
use crate::membership::Membership;
use crate::transport::{Links, Mark};

/// By how much one sender can overrun a receiver's budget.
const WINDOW: usize = 1 << 20;
const CHUNK: usize = 64 << 10;
/// How many chunks one look writes to a rank at most.
const BURST: usize = 16;

struct Body {
    /// `None` once its transfer is dropped.
    address: Option<usize>,
    len: usize,
    moved: usize,
    has_ended: bool,
}

/// The owner's end of a body.
struct Carried {
    body: Arc<Mutex<Body>>,
    seen: usize,
    has_moved: bool,
}

#[derive(Default)]
struct Peer {
    sends: VecDeque<Arc<Mutex<Body>>>,
    /// How many of those the peer is ready for, and where the last chunk ends.
    cleared: u64,
    mark: Option<Mark>,
    receives: VecDeque<Arc<Mutex<Body>>>,
    /// How many of those the peer has yet to hear of.
    untold: u64,
}

/// One communicator's bodies, by the rank at their other end.
#[derive(Default)]
pub struct Carrier {
    peers: Mutex<BTreeMap<usize, Peer>>,
    /// The bytes that went to each rank with their envelopes, since it last took a body.
    eager: BTreeMap<usize, usize>,
}

impl Carrier {
    /// Whether data that would be a body may travel with its envelope, and so need not wait.
    pub fn admits(&mut self, to: usize, len: usize) -> bool {
        let sent = self.eager.entry(to).or_default();
        let fits = len <= EAGER && *sent + len <= WINDOW;
        *sent += if fits { len } else { 0 };
        fits
    }

    /// For a body that has left: its receiver had room for it, beside all that came before.
    pub fn renew(&mut self, to: usize) {
        self.eager.remove(&to);
    }

    /// Takes in a [`Kind::Ready`].
    pub fn clear(&self, from: usize, count: u64) {
        let mut peers = lock(&self.peers);
        let cleared = &mut peers.entry(from).or_default().cleared;
        *cleared = cleared.saturating_add(count);
    }

    /// Takes in a [`Kind::Chunk`].
    pub fn land(&self, from: usize, chunk: &[u8]) -> Result<(), Garbled> {
        let mut peers = lock(&self.peers);
        let receives = &mut peers.get_mut(&from).ok_or(Garbled)?.receives;
        let first = receives.front().cloned().ok_or(Garbled)?;
        let mut body = lock(&first);
        if chunk.len() > body.len - body.moved {
            return Err(Garbled);
        }
        if let Some(address) = body.address {
            let place = std::ptr::with_exposed_provenance_mut::<u8>(address + body.moved);
            // SAFETY: the chunk fits, and the memory lasts while the locked body has its address.
            unsafe { place.copy_from_nonoverlapping(chunk.as_ptr(), chunk.len()) };
        }
        body.moved += chunk.len();
        body.has_ended = body.moved == body.len;
        if body.has_ended {
            receives.pop_front();
        }
        Ok(())
    }

    /// Writes what is due.
    pub fn advance(&self, membership: &mut Membership, links: &mut Links) {
        // The closing counts on nothing coming after a goodbye.
        if membership.departure.is_some() {
            return;
        }
        lock(&self.peers).retain(|&rank, peer| {
            if let count @ 1.. = std::mem::take(&mut peer.untold) {
                membership.send(links, rank, Kind::Ready, count, &[]);
            }
            peer.write(rank, membership, links);
            !(peer.sends.is_empty() && peer.receives.is_empty())
        });
    }
}

impl Peer {
    fn write(&mut self, to: usize, membership: &mut Membership, links: &mut Links) {
        for _ in 0..BURST {
            let Some(first) = self.sends.front().filter(|_| self.cleared > 0).cloned() else {
                return;
            };
            let mut body = lock(&first);
            if self.mark.is_some_and(|mark| !links.is_past(mark)) {
                return;
            } else if body.moved == body.len {
                (body.has_ended, self.cleared) = (true, self.cleared - 1);
                self.sends.pop_front();
            } else if let Some(address) = body.address {
                let start = std::ptr::with_exposed_provenance(address + body.moved);
                let len = CHUNK.min(body.len - body.moved);
                // SAFETY: this is within the body, whose memory lasts while it is locked.
                let chunk = unsafe { std::slice::from_raw_parts(start, len) };
                self.mark = Some(membership.send(links, to, Kind::Chunk, 0, &[chunk]));
                body.moved += len;
            }
        }
    }
}

fn enqueue(queue: &mut VecDeque<Arc<Mutex<Body>>>, data: *mut u8, len: usize) -> Box<Carried> {
    let body = Arc::new(Mutex::new(Body {
        address: Some(data.expose_provenance()),
        len,
        moved: 0,
        has_ended: false,
    }));
    queue.push_back(body.clone());
    Box::new(Carried {
        body,
        seen: 0,
        has_moved: false,
    })
}

impl Bodies for Carrier {
    unsafe fn begin_send(&self, to: usize, data: *mut u8, len: usize) -> Result<Box<dyn Transfer>> {
        let mut peers = lock(&self.peers);
        Ok(enqueue(&mut peers.entry(to).or_default().sends, data, len))
    }

    unsafe fn begin_receive(
        &self,
        from: usize,
        data: *mut u8,
        len: usize,
    ) -> Result<Box<dyn Transfer>> {
        let mut peers = lock(&self.peers);
        let peer = peers.entry(from).or_default();
        peer.untold += 1;
        Ok(enqueue(&mut peer.receives, data, len))
    }
}

impl Transfer for Carried {
    fn test(&mut self) -> Result<bool> {
        let body = lock(&self.body);
        self.has_moved = std::mem::replace(&mut self.seen, body.moved) != body.moved;
        Ok(body.has_ended)
    }

    fn has_moved(&self) -> bool {
        self.has_moved
    }
}

impl Drop for Carried {
    fn drop(&mut self) {
        lock(&self.body).address = None;
    }
}
