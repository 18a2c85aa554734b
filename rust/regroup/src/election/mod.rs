//! One rank's part in the agreement that ends an epoch. It has no socket and no clock.
//!
//! This is single-decree Paxos. Each rank follows the lowest rank that it does not suspect, and never
//! goes back to a lower one, so the leader's rank is the ballot. The leader waits until every other
//! rank follows it or is suspected. It proposes the latest value that any follower knows of, or else
//! the followers as the next members, and decides once all of them have accepted.
//!
//! A quorum need only outnumber the ranks that may be alive elsewhere. So two quorums could be disjoint,
//! if one counted a voter of the other as dead. Against that, a voter accepts only after it has left
//! [`Message::Exclude`] with each absent rank that it can reach. Whoever could see that voter die has
//! therefore been told before.

mod follow;
mod lead;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::message::{Message, Minority, News, Proposal};
use crate::view::{Change, Member};
use follow::Following;
use lead::Leading;

/// How long a rank relies on the leader to tell the others, and on the lowest rank to be the leader.
const BRIEFLY: Duration = Duration::from_millis(100);
/// The least that an absent rank is waited for, unless the timeout is shorter.
const GRACE: Duration = Duration::from_secs(2);

/// What a rank brings to a regroup.
#[derive(Clone, Debug)]
pub struct Entry {
    /// How long it waits for a rank that is alive and does not come.
    pub timeout: Duration,
    /// How long a rank that is in the regroup may be silent.
    pub silence: Duration,
    /// Its cause, its overdue ranks, its newcomers, and the ranks whose links have timed out.
    pub news: News,
}

/// What has become of the way to a process that has been written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// Its host has taken a connection.
    Reached,
    /// It will read [`Message::Exclude`] before it can learn of the sender's death.
    Notified,
    /// Its host says that nothing listens there. All that it had sent has been delivered.
    Dead,
    /// Its host does not answer.
    Unreachable,
}

/// Why a process takes no further part.
#[derive(Clone, Debug, PartialEq)]
pub enum Exit {
    /// Others have gone on without it.
    Dropped,
    /// Its side is too small.
    Outnumbered(Arc<Minority>),
}

#[derive(Clone, Copy, PartialEq)]
enum Suspicion {
    Silent,
    Unreachable,
    Dead,
}

#[derive(Clone, Default)]
struct Peer {
    suspicion: Option<Suspicion>,
    /// When it was first written to, and when it last showed that it is in the regroup.
    asked_at: Option<Duration>,
    heard_at: Option<Duration>,
    is_coming: bool,
    is_reached: bool,
    is_notified: bool,
    /// Whether this rank's own link to it has timed out.
    is_doubted: bool,
    is_watched: bool,
}

pub struct Election {
    rank: usize,
    size: usize,
    now: Duration,
    /// Those that anything is known about.
    peers: BTreeMap<usize, Peer>,
    /// Why a regroup has begun and when this rank heard of it.
    pub summons: Option<(Arc<str>, Duration)>,
    /// How many overdue ranks it knew of when it last passed that on.
    spread: Option<usize>,
    overdue: BTreeSet<usize>,
    cut_off: BTreeSet<usize>,
    newcomers: BTreeMap<u64, Member>,
    latest: Option<Arc<Proposal>>,
    /// Those that have asked before this rank could say that it is coming.
    askers: BTreeSet<usize>,
    is_coming: bool,
    /// With its time.
    entry: Option<(Entry, Duration)>,
    following: Following,
    followers: BTreeSet<usize>,
    heartbeat_at: Duration,
    leading: Option<Leading>,
    pub outbox: Vec<(usize, Message)>,
    pub outcome: Option<Result<Arc<Change>, Exit>>,
}

impl Election {
    pub fn new(rank: usize, size: usize) -> Self {
        Self {
            rank,
            size,
            now: Duration::ZERO,
            peers: BTreeMap::new(),
            summons: None,
            spread: None,
            overdue: BTreeSet::new(),
            cut_off: BTreeSet::new(),
            newcomers: BTreeMap::new(),
            latest: None,
            askers: BTreeSet::new(),
            is_coming: false,
            entry: None,
            following: Following::default(),
            followers: BTreeSet::new(),
            heartbeat_at: Duration::ZERO,
            leading: None,
            outbox: Vec::new(),
            outcome: None,
        }
    }

    fn peer(&mut self, rank: usize) -> &mut Peer {
        self.peers.entry(rank).or_default()
    }

    fn suspicion(&self, rank: usize) -> Option<Suspicion> {
        self.peers.get(&rank)?.suspicion
    }

    fn suspect(&mut self, rank: usize) {
        self.peer(rank).suspicion.get_or_insert(Suspicion::Silent);
    }

    /// Whether a link has shown that writing to it is of no use.
    fn is_beyond_reach(&self, rank: usize) -> bool {
        self.suspicion(rank)
            .is_some_and(|it| it != Suspicion::Silent)
    }

    /// Gives the rank back if it is beyond reach.
    pub fn watch(&mut self, rank: usize) -> Option<usize> {
        if !std::mem::replace(&mut self.peer(rank).is_watched, true) {
            self.send(rank, Message::Ping);
        }
        self.is_beyond_reach(rank).then_some(rank)
    }

    pub fn is_leading(&self) -> bool {
        self.leading.is_some()
    }

    fn send(&mut self, to: usize, message: Message) {
        if to != self.rank && !self.is_beyond_reach(to) {
            self.outbox.push((to, message));
        }
    }

    /// Sends what a rank is to answer, which starts its time.
    fn ask(&mut self, to: usize, message: Message) {
        let now = self.now;
        self.peer(to).asked_at.get_or_insert(now);
        self.send(to, message);
    }

    fn dead(&self) -> Vec<usize> {
        let is_dead = |peer: &Peer| peer.suspicion == Some(Suspicion::Dead);
        let dead = self.peers.iter().filter(|(_, peer)| is_dead(peer));
        dead.map(|(&rank, _)| rank).collect()
    }

    fn news(&self) -> Arc<News> {
        Arc::new(News {
            cause: self.summons.clone().unwrap_or_default().0,
            dead: self.dead(),
            cut_off: self.cut_off.iter().copied().collect(),
            overdue: self.overdue.iter().copied().collect(),
            newcomers: self.newcomers.values().cloned().collect(),
            proposal: self.latest.clone(),
        })
    }

    /// Takes in news, which is a summons too.
    pub fn learn(&mut self, now: Duration, news: &News) {
        let (own, size) = (self.rank, self.size);
        self.summons.get_or_insert((news.cause.clone(), now));
        for &rank in news.dead.iter().filter(|&&it| it < size && it != own) {
            self.peer(rank).suspicion = Some(Suspicion::Dead);
        }
        self.overdue.extend(&news.overdue);
        self.cut_off.extend(&news.cut_off);
        (self.newcomers).extend(news.newcomers.iter().map(|it| (it.id, it.clone())));
        news.proposal.iter().for_each(|it| self.remember(it));
    }

    fn remember(&mut self, proposal: &Arc<Proposal>) {
        if (self.latest.as_ref()).is_none_or(|it| it.ballot < proposal.ballot) {
            self.latest = Some(proposal.clone());
        }
    }

    /// The program knows of the failure.
    pub fn promise_to_come(&mut self) {
        self.is_coming = true;
        for rank in std::mem::take(&mut self.askers) {
            self.send(rank, Message::Coming);
        }
    }

    pub fn enter(&mut self, now: Duration, entry: Entry) {
        self.learn(now, &entry.news);
        let own = self.rank;
        for &rank in entry.news.cut_off.iter().filter(|&&it| it != own) {
            self.peer(rank).is_doubted = true;
            self.send(rank, Message::Ping);
        }
        self.entry.get_or_insert((entry, now));
    }

    pub fn link(&mut self, rank: usize, link: Link) {
        let peer = self.peer(rank);
        match (link, peer.suspicion) {
            (Link::Reached, _) => peer.is_reached = true,
            (Link::Notified, _) => peer.is_notified = true,
            (_, Some(Suspicion::Unreachable | Suspicion::Dead)) => (),
            (Link::Dead, _) => peer.suspicion = Some(Suspicion::Dead),
            (Link::Unreachable, _) => peer.suspicion = Some(Suspicion::Unreachable),
        }
    }

    pub fn receive(&mut self, now: Duration, from: usize, message: &Message) {
        self.now = now;
        if self.outcome.is_some() {
            return;
        }
        match message {
            Message::Summons(news) => {
                self.learn(now, news);
                self.askers.insert(from);
            }
            Message::Coming => self.peer(from).is_coming = true,
            Message::Follow(news) => {
                self.learn(now, news);
                self.followers.insert(from);
                match self.entry {
                    None => drop(self.askers.insert(from)),
                    // A leader has written to all.
                    Some(_) if self.is_leading() => (),
                    Some(_) => self.send(from, Message::Heartbeat),
                }
            }
            Message::Lead(news) => {
                self.learn(now, news);
                self.hear_of_leader(from);
            }
            Message::Heartbeat => self.peer(from).heard_at = Some(now),
            Message::Decline => self.suspect(from),
            Message::Propose(proposal) => self.consider(from, proposal),
            Message::Accept(number, unreached) => self.count_vote(from, *number, unreached),
            Message::Exclude => self.outcome = Some(Err(Exit::Dropped)),
            Message::Refuse(minority) => self.hear_refusal(from, minority),
            Message::Decide(change) => self.decide(change.clone()),
            Message::Ping | Message::Knock | Message::Welcome(..) => (),
        }
    }

    fn decide(&mut self, change: Arc<Change>) {
        let rival = (self.following.highest_leader).filter(|&it| it > self.following.leader);
        for rank in std::mem::take(&mut self.followers).into_iter().chain(rival) {
            self.send(rank, Message::Decide(change.clone()));
        }
        let is_dropped = change.lost.contains(&self.rank);
        self.outcome = Some(if is_dropped {
            Err(Exit::Dropped)
        } else {
            Ok(change)
        });
    }

    /// Whether a rank that has been asked has had its time to come.
    fn is_late(&self, rank: usize) -> bool {
        let (Some(peer), Some((entry, since))) = (self.peers.get(&rank), &self.entry) else {
            return false;
        };
        let is_excused = peer.is_coming || !self.overdue.contains(&rank);
        (peer.asked_at).is_some_and(|at| self.now - at >= GRACE.min(entry.timeout))
            && (self.now - *since >= entry.timeout || !is_excused)
    }

    /// Acts on all that is known. It follows each batch of input, and is repeated as time passes.
    pub fn advance(&mut self, now: Duration) {
        self.now = now;
        if self.outcome.is_some() {
            return;
        }
        if let Some(silence) = self.entry.as_ref().map(|(entry, _)| entry.silence) {
            self.follow(silence);
            if self.following.leader == self.rank {
                self.lead(silence);
            }
            if now >= self.heartbeat_at && self.outcome.is_none() {
                self.heartbeat_at = now.saturating_add(silence / 4);
                for rank in self.followers.clone() {
                    self.send(rank, Message::Heartbeat);
                }
            }
        }
        if self.outcome.is_none() {
            self.pass_on_summons();
        }
    }

    /// The leader tells all ranks, but it may be busy or frozen.
    fn pass_on_summons(&mut self) {
        let is_due = (self.summons.as_ref()).is_some_and(|(_, at)| self.now - *at >= BRIEFLY);
        if !is_due {
            return;
        }
        if self.is_coming || self.entry.is_some() {
            self.promise_to_come();
        }
        let has_leader = self.is_leading() || self.following.highest_leader.is_some();
        if !has_leader && self.spread != Some(self.overdue.len()) {
            self.spread = Some(self.overdue.len());
            let (news, size) = (self.news(), self.size);
            for distance in (0..).map(|it| 1 << it).take_while(|&it| it < size) {
                self.send(
                    (self.rank + distance) % size,
                    Message::Summons(news.clone()),
                );
            }
        }
    }
}
