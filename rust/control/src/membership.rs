//! Who is in a group, who is late, and who has gone and why.
//!
//! Each rank has O(log N) *neighbours*: those up to 8 places away, and those a power of two away.
//! Its *contacts* are they and the ranks that it has had messages with. Every contact gets its
//! goodbye. A failure is also passed on from neighbour to neighbour, as is the news of who has made
//! a call that stands still, so both reach every rank that is polling.

use std::collections::BTreeMap;
use std::sync::Arc;

use alcoll_core::{Error, ErrorKind, PeerStatus, Scope, name_members};

use crate::frame::{self, Garbled, Head, Kind};
use crate::transport::{Links, Mark};

/// In a group of up to 17 every rank is a neighbour, so no news waits for a rank that is not polling.
const NEAR: usize = 8;

/// The distances of the rounds in which all of `size` ranks hear from all others.
pub fn distances(size: usize) -> impl Iterator<Item = usize> + Clone {
    (0..usize::BITS)
        .map(|round| 1 << round)
        .take_while(move |&distance| distance < size)
}

/// The rank that `rank` sends to in the round with this distance.
pub fn partner(rank: usize, distance: usize, size: usize) -> usize {
    match size.is_power_of_two() {
        true => rank ^ distance,
        false => (rank + distance) % size,
    }
}

/// The round in which `from` sends to `to`, if there is one.
pub fn round_between(from: usize, to: usize, size: usize) -> Option<usize> {
    distances(size).position(|distance| partner(from, distance, size) == to)
}

#[derive(Default)]
struct Contact {
    is_neighbour: bool,
    /// The end of the last frame for it, and whether this rank's goodbye was among those.
    mark: Option<Mark>,
    is_told: bool,
    has_said_goodbye: bool,
    /// The largest scope that it has let go of, or 0.
    let_go: u64,
    /// Messages to it and from it.
    sent: u64,
    arrived: u64,
    /// How many of ours it had when it said goodbye.
    seen: u64,
}

/// How a rank went away.
pub struct Departure {
    /// How many collectives it has done its part in. Nobody knows that of a rank that died.
    finished: Option<u64>,
    pub failure: Option<Error>,
    /// Whether it had no failure, and no operation unfinished.
    pub is_tidy: bool,
}

pub struct Membership {
    id: u64,
    pub rank: usize,
    pub world_ranks: Arc<[usize]>,
    contacts: BTreeMap<usize, Contact>,
    /// In the order heard, since the first failure is most likely the cause of the others.
    departures: Vec<(usize, Departure)>,
    /// This rank's.
    pub departure: Option<Departure>,
    /// A failure is passed on if it ends an earlier collective than this.
    relayed: u64,
    /// By collective that stands still: a bit for each rank that is known to have made it.
    arrivals: BTreeMap<u64, Vec<u8>>,
    frame: Vec<u8>,
}

impl Membership {
    pub fn new(id: u64, rank: usize, world_ranks: Arc<[usize]>) -> Self {
        let size = world_ranks.len();
        let neighbour = |rank: usize| {
            (
                rank % size,
                Contact {
                    is_neighbour: true,
                    ..Contact::default()
                },
            )
        };
        let contacts = (distances(size).chain(1..size.min(NEAR + 1)))
            .flat_map(|distance| [rank + distance, rank + size - distance].map(neighbour));
        Self {
            id,
            rank,
            world_ranks,
            contacts: contacts.collect(),
            departures: Vec::new(),
            departure: None,
            relayed: u64::MAX,
            arrivals: BTreeMap::new(),
            frame: Vec::new(),
        }
    }

    pub fn size(&self) -> usize {
        self.world_ranks.len()
    }

    /// Sends a frame to another rank, which becomes a contact.
    pub fn send(
        &mut self,
        links: &mut Links,
        to: usize,
        kind: Kind,
        number: u64,
        body: &[&[u8]],
    ) -> Mark {
        let contact = self.contacts.entry(to).or_default();
        contact.sent += u64::from(matches!(kind, Kind::Message | Kind::Announcement));
        let head = Head {
            kind,
            group: self.id,
            sender: self.rank,
            number,
        };
        self.frame.clear();
        frame::begin(
            head,
            body.iter().map(|part| part.len()).sum(),
            &mut self.frame,
        );
        body.iter().for_each(|part| self.frame.extend(*part));
        let mark = *contact
            .mark
            .insert(links.write(self.world_ranks[to], &self.frame));
        self.frame.clear();
        self.frame.shrink_to(8 << 10);
        mark
    }

    fn those(&self, is: impl Fn(&Contact) -> bool) -> Vec<usize> {
        let contacts = self.contacts.iter().filter(|(_, contact)| is(contact));
        contacts.map(|(&rank, _)| rank).collect()
    }

    /// The neighbours that have not said goodbye.
    pub fn neighbours(&self) -> Vec<usize> {
        self.those(|contact| contact.is_neighbour && !contact.has_said_goodbye)
    }

    /// Whether nothing more will come from any contact, but for the closing.
    pub fn has_all_goodbyes(&self) -> bool {
        self.contacts
            .values()
            .all(|contact| contact.has_said_goodbye)
    }

    /// Whether the contacts that are still there will get all frames.
    pub fn is_flushed(&self, links: &mut Links) -> bool {
        self.contacts.iter().all(|(&rank, contact)| {
            contact.has_said_goodbye
                || contact.mark.is_none_or(|mark| links.is_past(mark))
                || links.loss(self.world_ranks[rank]).is_some()
        })
    }

    /// Takes note of any frame, and acts on those that are about membership.
    pub fn hear(&mut self, links: &mut Links, head: Head, mut body: &[u8]) -> Result<(), Garbled> {
        let size = self.size();
        let contact = self.contacts.entry(head.sender).or_default();
        match head.kind {
            Kind::Message | Kind::Announcement => contact.arrived += 1,
            Kind::LetGo => contact.let_go = contact.let_go.max(head.number),
            Kind::Arrivals => {
                let known = self
                    .arrivals
                    .entry(head.number)
                    .or_insert_with(|| vec![0; size.div_ceil(8)]);
                known
                    .iter_mut()
                    .zip(body)
                    .for_each(|(known, new)| *known |= new);
            }
            Kind::Goodbye => {
                contact.has_said_goodbye = true;
                contact.seen = u64::from_le_bytes(frame::take(&mut body)?);
                let is_tidy = frame::take(&mut body)? == [1];
                self.departures
                    .retain(|(rank, known)| *rank != head.sender || known.finished.is_some());
                let departure = Departure {
                    finished: Some(head.number),
                    failure: frame::read_failure(body),
                    is_tidy,
                };
                self.note(links, head.sender, departure);
            }
            Kind::Failure => {
                let rank = u64::from_le_bytes(frame::take(&mut body)?) as usize;
                let failure = frame::read_failure(body)
                    .filter(|_| rank < size)
                    .ok_or(Garbled)?;
                let departure = Departure {
                    finished: head.number.checked_sub(1),
                    failure: Some(failure),
                    is_tidy: false,
                };
                self.note(links, rank, departure);
            }
            Kind::Step | Kind::Watch | Kind::Closing | Kind::Bulletins => (),
            Kind::Ready | Kind::Chunk => (),
        }
        self.say_goodbye(links, head.sender);
        Ok(())
    }

    fn note(&mut self, links: &mut Links, rank: usize, departure: Departure) {
        if self.departure_of(rank).is_some() {
            return;
        }
        let number = departure.finished.map_or(0, |finished| finished + 1);
        if departure.failure.is_some() && self.departure.is_none() && number < self.relayed {
            self.relayed = number;
            let failure = frame::write_failure(departure.failure.as_ref());
            for to in self.neighbours().into_iter().filter(|&to| to != rank) {
                self.send(
                    links,
                    to,
                    Kind::Failure,
                    number,
                    &[&(rank as u64).to_le_bytes(), &failure],
                );
            }
        }
        self.departures.push((rank, departure));
    }

    /// Does so once, and only after this rank has left.
    pub fn say_goodbye(&mut self, links: &mut Links, to: usize) {
        let is_due = |_: &&Departure| {
            self.contacts
                .get(&to)
                .is_none_or(|contact| !contact.is_told)
        };
        let Some(own) = self.departure.as_ref().filter(is_due) else {
            return;
        };
        let (failure, finished, is_tidy) = (
            frame::write_failure(own.failure.as_ref()),
            own.finished,
            own.is_tidy,
        );
        let contact = self.contacts.entry(to).or_default();
        contact.is_told = true;
        let body = [
            &contact.arrived.to_le_bytes()[..],
            &[is_tidy.into()],
            &failure,
        ];
        self.send(links, to, Kind::Goodbye, finished.unwrap_or(0), &body);
    }

    pub fn leave(
        &mut self,
        links: &mut Links,
        finished: u64,
        failure: Option<Error>,
        is_tidy: bool,
    ) {
        self.departure = Some(Departure {
            finished: Some(finished),
            failure,
            is_tidy,
        });
        self.those(|_| true)
            .into_iter()
            .for_each(|to| self.say_goodbye(links, to));
    }

    /// Makes sure that this rank will hear if `rank` goes.
    pub fn watch(&mut self, links: &mut Links, rank: usize) {
        let is_linked = self
            .contacts
            .get(&rank)
            .is_some_and(|contact| contact.mark.is_some());
        if !is_linked && rank != self.rank && self.departure.is_none() {
            self.send(links, rank, Kind::Watch, 0, &[]);
        }
    }

    /// For a rank that the transport has lost, after all that it wrote has been read. Only neighbours
    /// owe this rank a goodbye, so any other may have left in the way that it has left the `world`.
    pub fn lose(
        &mut self,
        links: &mut Links,
        rank: usize,
        what: &str,
        world: Option<PeerStatus>,
    ) -> PeerStatus {
        let who = name_members(&[rank], &self.world_ranks);
        let error = Error::new(ErrorKind::Peer, format!("{who} {what}"));
        if !self.contacts.get(&rank).is_some_and(|it| it.is_neighbour) {
            return world.unwrap_or(PeerStatus::Lost(error));
        }
        let departure = Departure {
            finished: None,
            failure: Some(error.clone()),
            is_tidy: false,
        };
        self.note(links, rank, departure);
        PeerStatus::Lost(error)
    }

    pub fn departure_of(&self, rank: usize) -> Option<&Departure> {
        let known = self.departures.iter().find(|(other, _)| *other == rank);
        known.map(|(_, departure)| departure)
    }

    /// Whether a rank has left after it had done its part in this collective.
    pub fn has_finished(&self, rank: usize, call: u64) -> bool {
        self.departure_of(rank)
            .is_some_and(|it| it.finished >= Some(call))
    }

    pub fn status(&self, rank: usize) -> Option<PeerStatus> {
        let failure = self.departure_of(rank)?.failure.clone();
        Some(failure.map_or(PeerStatus::Left, PeerStatus::Lost))
    }

    /// Whether a rank's goodbye says that it had all messages from this one.
    pub fn has_acknowledged(&self, rank: usize) -> bool {
        (self.contacts.get(&rank)).is_some_and(|it| it.has_said_goodbye && it.seen >= it.sent)
    }

    pub fn first_failure(&self) -> Option<Error> {
        let all = self.departures.iter().map(|(_, departure)| departure);
        all.chain(&self.departure)
            .find_map(|departure| departure.failure.clone())
    }

    /// Why the collective with this number cannot end. A dead rank may have done its part, so it
    /// counts only for a call that `is_blocked`. A failure names its cause, so it comes first.
    pub fn obstacle(&self, call: u64, is_blocked: bool) -> Option<Error> {
        let missing = (self.departures.iter()).filter(|(_, departure)| {
            departure
                .finished
                .map_or(is_blocked, |finished| finished < call)
        });
        let failure = missing
            .clone()
            .find_map(|(_, departure)| departure.failure.clone());
        let mut left: Vec<_> = missing.map(|(rank, _)| *rank).collect();
        left.sort_unstable();
        (failure.map(Error::midway))
            .or_else(|| (!left.is_empty()).then(|| Error::left(&left, &self.world_ranks)))
    }

    /// A bit for each rank that is known to have made this collective.
    pub fn arrivals(&mut self, call: u64) -> Vec<u8> {
        self.arrivals = self.arrivals.split_off(&call);
        let mut known = vec![0; self.size().div_ceil(8)];
        known[self.rank / 8] = 1 << (self.rank % 8);
        for later in self.arrivals.values() {
            known
                .iter_mut()
                .zip(later)
                .for_each(|(known, new)| *known |= new);
        }
        known
    }

    /// Drops what is known about collectives that have ended.
    pub fn forget_arrivals(&mut self, finished: u64) {
        self.arrivals.retain(|&call, _| call > finished);
    }

    /// This takes a frame to every rank: after a failure no rank can be counted on to pass it on.
    pub fn let_go(&mut self, links: &mut Links, scope: Scope) {
        // A goodbye without a failure says as much.
        if self
            .departure
            .as_ref()
            .is_none_or(|own| own.failure.is_some())
        {
            for to in 0..self.size() {
                if to != self.rank {
                    self.send(links, to, Kind::LetGo, scope as u64, &[]);
                    self.say_goodbye(links, to);
                }
            }
        }
    }

    pub fn has_let_go(&self, rank: usize, scope: Scope) -> bool {
        self.contacts
            .get(&rank)
            .is_some_and(|contact| contact.let_go >= scope as u64)
            || self
                .departure_of(rank)
                .is_some_and(|departure| departure.failure.is_none())
    }
}
