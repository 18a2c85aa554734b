//! One rank's end of the transport, which all groups of its world share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use alcoll_core::{Audience, Bulletin, Error, PeerStatus, Process, Result, lock};

use crate::frame::{self, Head, Kind};
use crate::group::Group;
use crate::transport::{Lingering, Links, Transport, TransportProperties};

/// The group of all ranks.
pub const WORLD: u64 = 0;

/// A flood of frames must not hold up a deadline.
const READS_PER_POLL: usize = 4096;

pub struct Plane {
    pub properties: TransportProperties,
    pub process: Process,
    pub state: Mutex<State>,
}

pub struct State {
    pub links: Links,
    groups: BTreeMap<u64, Group>,
    /// The frames of groups that other ranks have made before this one, with their senders.
    early: BTreeMap<u64, Vec<(usize, Head, Vec<u8>)>>,
    /// By sender: bytes that are yet to be read as frames. With the senders that have added some.
    incoming: BTreeMap<usize, Vec<u8>>,
    senders: Vec<usize>,
    /// Whether this rank has left any group with a failure, or with an operation unfinished.
    pub has_given_up: bool,
    /// An error after which a frame may be lost, so that later ones cannot be trusted.
    broken: Option<Error>,
}

impl Plane {
    pub fn new(transport: Box<dyn Transport>) -> Self {
        let (groups, early, incoming, senders, has_given_up, broken) = Default::default();
        Self {
            properties: transport.properties(),
            process: Process::current(),
            state: Mutex::new(State {
                links: Links {
                    transport,
                    monitor: None,
                    written: BTreeMap::new(),
                },
                groups,
                early,
                incoming,
                senders,
                has_given_up,
                broken,
            }),
        }
    }
}

impl State {
    pub fn group(&mut self, id: u64) -> (&mut Group, &mut Links) {
        let group = self.groups.get_mut(&id).expect("kept for its member");
        (group, &mut self.links)
    }

    pub fn open(&mut self, id: u64, group: Group) {
        self.groups.insert(id, group);
        for (from, head, body) in self.early.remove(&id).unwrap_or_default() {
            self.deliver(from, head, &body);
        }
    }

    /// Reads all that has arrived.
    pub fn pump(&mut self) -> Result<()> {
        self.pump_until(|_| Ok(None::<()>)).map(drop)
    }

    /// Reads until `look` finds something, since on MPI one more look costs as much as a short message.
    #[inline]
    pub fn pump_until<T>(
        &mut self,
        mut look: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        for _ in 0..READS_PER_POLL {
            let has_more = self.read()?;
            match look(self)? {
                None if has_more => (),
                found => return Ok(found),
            }
        }
        Ok(None)
    }

    fn read(&mut self) -> Result<bool> {
        let polled = self.links.transport.poll(&mut |from, bytes| {
            self.incoming.entry(from).or_default().extend(bytes);
            if self.senders.last() != Some(&from) {
                self.senders.push(from);
            }
        });
        for index in 0..self.senders.len() {
            let from = self.senders[index];
            let mut bytes = std::mem::take(self.incoming.entry(from).or_default());
            let mut rest = &bytes[..];
            while self.broken.is_none() {
                match frame::read(&mut rest) {
                    Ok(Some((head, body))) => self.deliver(from, head, body),
                    Ok(None) => break,
                    Err(garbled) => self.broken = garbled.by::<()>(from).err(),
                }
            }
            bytes.drain(..bytes.len() - rest.len());
            if bytes.is_empty() {
                bytes.shrink_to(16 << 10);
            }
            self.incoming.insert(from, bytes);
        }
        self.senders.clear();
        self.broken.clone().map_or(polled, Err)
    }

    fn deliver(&mut self, from: usize, head: Head, body: &[u8]) {
        let Some(group) = self.groups.get_mut(&head.group) else {
            return self
                .early
                .entry(head.group)
                .or_default()
                .push((from, head, body.to_vec()));
        };
        if let Err(garbled) = group.hear(&mut self.links, from, head, body) {
            self.broken = garbled.by::<()>(from).err();
        } else if group.membership.departure.is_some() {
            self.close(head.group);
        }
    }

    /// Advances the closing of a group, and forgets one that is over.
    pub fn close(&mut self, id: u64) {
        let has_left = |group: &Group| group.membership.departure.is_some();
        // The world closes last, and tells all ranks whether any other group may never close.
        if id == WORLD && !self.groups.values().all(has_left) {
            return;
        }
        let Some(group) = self.groups.get_mut(&id) else {
            return;
        };
        group.closing.is_untidy |= id == WORLD && self.has_given_up;
        group.close(&mut self.links);
        // After a failure, ranks may yet ask who has let go.
        if id != WORLD && group.is_closed && group.is_dropped && !group.closing.is_untidy {
            self.groups.remove(&id);
        }
    }

    /// Why another rank takes no further part, by what has been read and what the transport knows.
    pub fn status(&mut self, id: u64, rank: usize) -> Option<PeerStatus> {
        let (Group { membership, .. }, links) = self.group(id);
        if rank == membership.rank || membership.departure_of(rank).is_some() {
            return membership.status(rank);
        }
        let in_world = membership.world_ranks[rank];
        let what = links.loss(in_world)?;
        // Its goodbye may have come since the last look.
        let _ = self.pump();
        let world = self.groups[&WORLD].membership.status(in_world);
        let (Group { membership, .. }, links) = self.group(id);
        (membership.status(rank)).or_else(|| Some(membership.lose(links, rank, &what, world)))
    }

    /// See [`Peers::post`](alcoll_core::Peers::post).
    pub fn post(&mut self, own: &Bulletin, audience: &Audience) {
        let is_busy = |&(&id, group): &(_, &Group)| id == WORLD || group.unfinished > 0;
        let mut neighbours = BTreeSet::new();
        for (_, Group { membership, .. }) in self.groups.iter().filter(is_busy) {
            let ranks = membership.neighbours().into_iter();
            neighbours.extend(ranks.map(|rank| membership.world_ranks[rank]));
        }
        let (world, links) = self.group(WORLD);
        if world.closing.has_begun() {
            return;
        }
        for (to, body) in world.board.post(own, audience, neighbours) {
            // The closing counts on nothing coming after a goodbye.
            world.closing.is_untidy |= world.membership.departure.is_some();
            (world.membership).send(links, to, Kind::Bulletins, 0, &[&body]);
            world.membership.say_goodbye(links, to);
        }
    }

    /// Once this rank has left the world, tells all that could take the end of its links for a death.
    pub fn bid_farewell(&mut self, shows_all: bool) {
        let mut ranks: Vec<_> = (self.links.written.keys().chain(self.incoming.keys()))
            .copied()
            .chain(self.links.transport.linked())
            .collect();
        let (Group { membership, .. }, links) = self.group(WORLD);
        let own = membership.rank;
        ranks.extend((0..membership.size()).filter(|&rank| shows_all && rank != own));
        ranks
            .into_iter()
            .for_each(|to| membership.say_goodbye(links, to));
    }
}

impl Lingering for Plane {
    fn is_closed(&self) -> bool {
        let state = &mut *lock(&self.state);
        // A start-up that another thread is still in will never close.
        if state.pump().is_err() || state.groups[&WORLD].membership.departure.is_none() {
            return true;
        }
        let world = &state.groups[&WORLD];
        let is_drained = !world.closing.is_untidy;
        world.is_closed
            && (!is_drained || state.groups.values().all(|group| group.is_closed))
            && state.links.transport.close(is_drained)
    }

    fn has_given_up(&self) -> bool {
        lock(&self.state).has_given_up
    }
}
