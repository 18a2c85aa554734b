//! All that the control plane knows about one communicator.

use std::collections::VecDeque;
use std::sync::Arc;

use alcoll_core::{Envelope, Error, Result, lost, name_members};

use crate::bulletins::Board;
use crate::carrier::Carrier;
use crate::closing::Closing;
use crate::collectives::Collectives;
use crate::frame::{Garbled, Head, Kind};
use crate::matcher::Matcher;
use crate::membership::{Membership, distances, round_between};
use crate::notes::Gather;
use crate::transport::Links;

pub struct Group {
    pub membership: Membership,
    pub matcher: Matcher,
    pub carrier: Carrier,
    pub closing: Closing,
    /// Used in the world only.
    pub board: Board,
    /// What has come for each round of an agreement. A round has one sender, so these are in order.
    pub steps: Vec<VecDeque<(u64, Vec<u8>)>>,
    /// Collectives that have ended, which all ranks count alike.
    pub finished: u64,
    /// Collectives and transfers that are running, or were given up.
    pub unfinished: usize,
    /// Whether the next collective has begun on the shortcut, and so is among those already.
    pub has_begun: bool,
    /// How far its agreement has come there.
    pub ahead: Option<Result<Gather>>,
    /// What peers get if this rank leaves before they have heard why it rejected its call.
    pub rejection: Option<Error>,
    /// Whether a message has come after this rank left.
    has_strays: bool,
    /// Kept from leaving until it can be freed.
    pub data: Option<Arc<dyn Collectives>>,
    pub is_closed: bool,
    /// Whether nobody will ask about it again.
    pub is_dropped: bool,
}

impl Group {
    pub fn new(membership: Membership) -> Self {
        Self {
            steps: distances(membership.size())
                .map(|_| VecDeque::new())
                .collect(),
            membership,
            matcher: Matcher::default(),
            carrier: Carrier::default(),
            closing: Closing::default(),
            board: Board::default(),
            finished: 0,
            unfinished: 0,
            has_begun: false,
            ahead: None,
            rejection: None,
            has_strays: false,
            data: None,
            is_closed: false,
            is_dropped: false,
        }
    }

    /// Counts a collective as running, and gives its number.
    #[inline]
    pub fn begin(&mut self) -> u64 {
        self.unfinished += usize::from(!std::mem::take(&mut self.has_begun));
        self.finished + 1
    }

    #[inline]
    pub fn finish(&mut self) {
        (self.unfinished, self.finished) = (self.unfinished - 1, self.finished + 1);
        self.membership.forget_arrivals(self.finished);
    }

    /// Takes in a frame from this rank of the world.
    pub fn hear(
        &mut self,
        links: &mut Links,
        from: usize,
        head: Head,
        body: &[u8],
    ) -> Result<(), Garbled> {
        let (rank, size) = (self.membership.rank, self.membership.size());
        if self.membership.world_ranks.get(head.sender) != Some(&from) {
            return Err(Garbled);
        }
        let distance = || {
            Some((rank + size - head.sender) % size)
                .filter(|it| it.is_power_of_two())
                .ok_or(Garbled)
        };
        match head.kind {
            Kind::Step => {
                let round = round_between(head.sender, rank, size).ok_or(Garbled)?;
                self.steps[round].push_back((head.number, body.to_vec()))
            }
            Kind::Closing => self.closing.hear(distance()?, head.number != 0),
            Kind::Bulletins => self.board.hear(head.sender, size, body)?,
            Kind::Ready => self.carrier.clear(head.sender, head.number),
            Kind::Chunk => self.carrier.land(head.sender, body)?,
            Kind::Message | Kind::Announcement => {
                let (envelope, data) = Envelope::from_bytes(body).ok_or(Garbled)?;
                let inline = (head.kind == Kind::Message).then(|| data.to_vec());
                if inline.is_some() && envelope.bytes != data.len() as u64 {
                    return Err(Garbled);
                }
                match self.membership.departure {
                    None => self.matcher.arrive(head.sender, envelope, inline),
                    Some(_) => self.note_stray(head.sender, envelope),
                }
            }
            _ => (),
        }
        self.membership.hear(links, head, body)
    }

    /// A sender that had not yet heard of this rank's leaving takes its message for delivered.
    fn note_stray(&mut self, from: usize, envelope: Envelope) {
        let Membership {
            rank,
            world_ranks,
            departure,
            ..
        } = &self.membership;
        let is_explained = std::mem::replace(&mut self.has_strays, true)
            || departure.as_ref().is_some_and(|own| !own.is_tidy)
            || self.membership.first_failure().is_some()
            || self.matcher.unreceived().any(|(_, it)| it.is_users());
        if envelope.is_users() && !is_explained {
            let name = |rank| name_members(&[rank], world_ranks);
            lost::note(&envelope.unreceived(&name(from), &name(*rank)), None);
        }
    }

    /// Advances the closing of a group that this rank has left.
    pub fn close(&mut self, links: &mut Links) {
        if self.is_closed
            || self.membership.departure.is_none()
            || !self.closing.advance(&mut self.membership, links)
        {
            return;
        }
        self.is_closed = true;
        let is_drained = !self.closing.is_untidy
            && !self.has_strays
            && self.matcher.unreceived().next().is_none();
        self.data
            .take()
            .filter(|_| is_drained)
            .inspect(|data| data.free());
    }
}
