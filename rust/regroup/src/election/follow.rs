//! How a rank finds its leader, and votes.

use std::sync::Arc;
use std::time::Duration;

use super::{BRIEFLY, Election, Exit, Suspicion};
use crate::message::{Message, Minority, Proposal};

#[derive(Default)]
pub struct Following {
    /// All lower ranks are suspected.
    pub leader: usize,
    is_greeted: bool,
    /// The highest rank that has claimed to lead.
    pub highest_leader: Option<usize>,
    /// The ranks below this have been asked whether they are there, last at that time.
    probed: (usize, Duration),
    /// The leader's proposal, until the absent ranks have been told.
    pending: Option<Arc<Proposal>>,
}

impl Election {
    pub(super) fn hear_of_leader(&mut self, rank: usize) {
        let now = self.now;
        self.peer(rank).heard_at = Some(now);
        self.following.highest_leader = self.following.highest_leader.max(Some(rank));
        if self.suspicion(rank).is_some() {
            self.send(rank, Message::Decline);
        } else {
            self.askers.insert(rank);
        }
    }

    pub(super) fn hear_refusal(&mut self, from: usize, minority: &Arc<Minority>) {
        if from != self.following.leader {
            return;
        }
        // The ranks that it missed may be with that other leader.
        match self.following.highest_leader > Some(from) {
            true => self.suspect(from),
            false => self.outcome = Some(Err(Exit::Outnumbered(minority.clone()))),
        }
    }

    pub(super) fn consider(&mut self, from: usize, proposal: &Arc<Proposal>) {
        let is_stale = |it: &Arc<Proposal>| it.ballot >= proposal.ballot;
        if from != self.following.leader || self.following.pending.as_ref().is_some_and(is_stale) {
            return;
        }
        let now = self.now;
        self.peer(from).heard_at = Some(now);
        for &rank in &proposal.elsewhere {
            if rank < self.size && !self.peer(rank).is_notified {
                self.send(rank, Message::Exclude);
            }
        }
        self.following.pending = Some(proposal.clone());
    }

    fn has_failed_to_lead(&self, rank: usize, silence: Duration) -> bool {
        match self.peers.get(&rank).and_then(|peer| peer.heard_at) {
            Some(at) => self.now - at >= silence,
            // A higher leader has waited for it already, and will not wait for this rank for long.
            None => {
                self.is_late(rank)
                    || (self.following.highest_leader)
                        .is_some_and(|it| it > rank && self.suspicion(it).is_none())
            }
        }
    }

    pub(super) fn follow(&mut self, silence: Duration) {
        while self.following.leader != self.rank {
            let leader = self.following.leader;
            if self.suspicion(leader).is_none() && !self.has_failed_to_lead(leader, silence) {
                break;
            }
            self.suspect(leader);
            if self.peer(leader).heard_at.is_some() {
                self.send(leader, Message::Decline);
            }
            let following = &mut self.following;
            (following.leader, following.is_greeted) = (leader + 1, false);
            following.pending = None;
        }
        let leader = self.following.leader;
        if leader != self.rank && !std::mem::replace(&mut self.following.is_greeted, true) {
            // What it has said so far was before it owed this rank any heartbeat.
            let now = self.now;
            let peer = self.peer(leader);
            peer.heard_at = peer.heard_at.and(Some(now));
            self.askers.remove(&leader);
            self.ask(leader, Message::Follow(self.news()));
            self.following.probed = (self.following.probed.0.max(leader + 1), now);
        }
        self.probe();
        self.vote();
    }

    /// A lost host takes many ranks with it, which must not each take their time in turn.
    fn probe(&mut self) {
        let Following { leader, probed, .. } = self.following;
        if probed.0 >= self.rank || leader == self.rank || self.now - probed.1 < BRIEFLY {
            return;
        }
        let has_answered = (self.peers.range(leader..probed.0))
            .any(|(_, it)| it.suspicion.is_none() && (it.is_coming || it.heard_at.is_some()));
        if !has_answered {
            let (end, news) = ((2 * probed.0 - leader).min(self.rank), self.news());
            (probed.0..end).for_each(|rank| self.ask(rank, Message::Summons(news.clone())));
            self.following.probed = (end, self.now);
        }
    }

    /// Accepts the proposal once each absent rank has been told, and each doubtful link has been tried.
    pub(super) fn vote(&mut self) {
        let Some(proposal) = self.following.pending.clone() else {
            return;
        };
        let is_told = |&rank: &usize| {
            rank >= self.size
                || self.is_beyond_reach(rank)
                || self.peers.get(&rank).is_some_and(|it| it.is_notified)
        };
        if !proposal.elsewhere.iter().all(is_told) {
            return;
        }
        let is_voter = |rank| {
            proposal.dead.binary_search(rank).is_err()
                && proposal.elsewhere.binary_search(rank).is_err()
        };
        let mut unreached = Vec::new();
        for (&rank, peer) in self.peers.iter().filter(|(rank, _)| is_voter(rank)) {
            match peer.suspicion {
                Some(Suspicion::Unreachable) => unreached.push(rank),
                Some(Suspicion::Dead) => (),
                _ if peer.is_doubted && !peer.is_reached => return,
                _ => (),
            }
        }
        self.following.pending = None;
        self.remember(&proposal);
        let (leader, number) = proposal.ballot;
        match leader == self.rank {
            true => self.count_vote(leader, number, &unreached),
            false => self.send(leader, Message::Accept(number, unreached)),
        }
    }
}
