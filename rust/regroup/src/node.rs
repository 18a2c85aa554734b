//! A process's way through the epochs, with one election in each. It has no socket and no clock.

use std::sync::Arc;
use std::time::Duration;

use crate::election::{Election, Entry, Exit, Link};
use crate::message::{Letter, Message, News};
use crate::view::{Change, Member, View};

/// A letter that is to be sent.
#[derive(Clone, Debug)]
pub struct Parcel {
    /// Its receiver.
    pub to: Member,
    /// The letter.
    pub letter: Letter,
}

/// A process's place in the latest view that it knows.
#[derive(Clone, Debug)]
pub struct Seat {
    /// The members.
    pub view: View,
    /// This process's number there.
    pub rank: usize,
    /// What has led to it.
    pub change: Arc<Change>,
}

/// One process's part in all regroups. Times count from any fixed moment.
pub struct Node {
    own: Member,
    /// A newcomer has neither.
    current: Option<(Seat, Election)>,
    /// Letters from members that have heard of a decision before this one.
    early: Vec<Letter>,
    is_starting: bool,
    outbox: Vec<Parcel>,
}

impl Node {
    /// For a process that waits to be admitted.
    pub fn new(own: Member) -> Self {
        Self {
            own,
            current: None,
            early: Vec::new(),
            is_starting: false,
            outbox: Vec::new(),
        }
    }

    /// Takes its first view. Any other is ignored.
    pub fn settle(&mut self, now: Duration, view: View, change: Arc<Change>) {
        if self.current.is_none() {
            self.install(now, view, change);
        }
    }

    fn install(&mut self, now: Duration, view: View, change: Arc<Change>) {
        if let Some(rank) = view.rank_of(self.own.id) {
            let election = Election::new(rank, view.members.len());
            self.current = Some((Seat { view, rank, change }, election));
            for letter in std::mem::take(&mut self.early) {
                self.receive(now, letter);
            }
        }
    }

    /// Where it is, once it is a member.
    pub fn seat(&self) -> Option<&Seat> {
        self.current.as_ref().map(|(seat, _)| seat)
    }

    fn election(&mut self) -> Option<&mut Election> {
        self.current.as_mut().map(|(_, election)| election)
    }

    /// Why a regroup has begun in this epoch, if one has.
    pub fn summons(&self) -> Option<&Arc<str>> {
        self.current.as_ref()?.1.summons.as_ref().map(|it| &it.0)
    }

    /// Why it has no further part. The process must then stop listening, and so count as dead.
    pub fn exit(&self) -> Option<&Exit> {
        self.current.as_ref()?.1.outcome.as_ref()?.as_ref().err()
    }

    /// Joins this epoch's regroup.
    pub fn enter(&mut self, now: Duration, mut entry: Entry) {
        if let Some((seat, election)) = &mut self.current {
            (entry.news.newcomers).retain(|it| seat.view.rank_of(it.id).is_none());
            election.enter(now, entry);
        }
    }

    /// Has the members told that this epoch is over, before the program has come to the regroup.
    pub fn summon(&mut self, now: Duration, news: &News) {
        self.election()
            .into_iter()
            .for_each(|it| it.learn(now, news));
    }

    /// The program knows of a failure, so that others may take it to be on its way.
    pub fn promise_to_come(&mut self) {
        self.election().map(Election::promise_to_come);
    }

    /// For a world that is starting: makes a link to the next rank, and gives that rank if it is beyond
    /// reach. If all ranks ask, one will find any loss.
    pub fn watch_next(&mut self) -> Option<usize> {
        let (seat, election) = self.current.as_mut()?;
        self.is_starting = true;
        election.watch((seat.rank + 1) % seat.view.members.len())
    }

    /// The world has started, and notices losses by itself.
    pub fn stop_watching(&mut self) {
        self.is_starting = false;
    }

    /// Whether it matters what becomes of the letters of the present epoch.
    pub fn is_watching(&self) -> bool {
        self.is_starting || self.summons().is_some()
    }

    /// Takes in what has become of a letter of the present epoch.
    pub fn link(&mut self, id: u64, link: Link) {
        if let Some((seat, election)) = &mut self.current
            && let Some(rank) = seat.view.rank_of(id)
        {
            election.link(rank, link);
        }
    }

    fn send(&mut self, to: Member, epoch: u64, message: Message) {
        let from = self.own.clone();
        let letter = Letter {
            from,
            epoch,
            message,
        };
        self.outbox.push(Parcel { to, letter });
    }

    /// Takes in a letter.
    pub fn receive(&mut self, now: Duration, letter: Letter) {
        let Letter { epoch, .. } = letter;
        let from = letter.from.clone();
        let Some((seat, election)) = &mut self.current else {
            if let Message::Welcome(view, change) = letter.message {
                return self.settle(now, view, change);
            }
            self.early.push(letter);
            return self.send(from, epoch, Message::Knock);
        };
        let (own_epoch, rank) = (seat.view.epoch, seat.view.rank_of(from.id));
        let answer = match letter.message {
            Message::Welcome(..) => None,
            Message::Knock => (seat.change.joined.iter().any(|it| it.id == from.id))
                .then(|| Message::Welcome(seat.view.clone(), seat.change.clone())),
            _ if epoch == own_epoch => {
                rank.inspect(|&rank| election.receive(now, rank, &letter.message));
                return self.conclude(now);
            }
            _ if epoch > own_epoch => {
                self.early.push(letter);
                return self.send(from, own_epoch, Message::Ping);
            }
            // An answer to these could be answered in turn.
            Message::Decide(_) | Message::Exclude => None,
            _ if epoch + 1 == own_epoch => Some(Message::Decide(seat.change.clone())),
            _ => Some(Message::Exclude),
        };
        if let Some(message) = answer {
            self.send(from, epoch, message);
        }
    }

    /// Acts on all that is known. It follows each batch of input, and is repeated as time passes.
    pub fn advance(&mut self, now: Duration) {
        self.election().into_iter().for_each(|it| it.advance(now));
        self.conclude(now);
    }

    fn conclude(&mut self, now: Duration) {
        let Some((seat, election)) = &mut self.current else {
            return;
        };
        let (view, sent) = (seat.view.clone(), std::mem::take(&mut election.outbox));
        let (decided, has_led) = (election.outcome.clone(), election.is_leading());
        for (rank, message) in sent {
            self.send(view.members[rank].clone(), view.epoch, message);
        }
        if let Some(Ok(change)) = decided {
            let next = view.after(&change);
            for newcomer in change.joined.iter().filter(|_| has_led) {
                let welcome = Message::Welcome(next.clone(), change.clone());
                self.send(newcomer.clone(), view.epoch, welcome);
            }
            self.install(now, next, change);
        }
    }

    /// The letters that are to be sent.
    pub fn take_parcels(&mut self) -> Vec<Parcel> {
        std::mem::take(&mut self.outbox)
    }
}
