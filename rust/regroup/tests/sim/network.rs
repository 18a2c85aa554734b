//! Connections that behave as the agent's do. Letters on one keep their order, and nothing else does.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use alcoll_regroup::{Letter, Link, Message};
use fastrand::Rng;

pub const SILENCE: Duration = Duration::from_secs(8);

/// What a process finds when it looks.
pub enum Input {
    Letter(Letter),
    /// About a connection of that epoch.
    Link(u64, usize, Link),
}

enum Packet {
    Letter(Letter),
    Answer(u64, Link),
}

pub struct Network {
    pub random: Rng,
    pub is_closed: Vec<bool>,
    /// A process's side of each barrier. Sides 0 and 1 do not reach each other, and 2 reaches both.
    barriers: Vec<Vec<u8>>,
    cuts: HashSet<(usize, usize)>,
    /// By the dialler, the receiver and the epoch: when the last letter is due.
    connections: BTreeMap<(usize, usize, u64), Duration>,
    /// By when they are due: the sender and the receiver.
    packets: BTreeMap<(Duration, usize), (usize, usize, Packet)>,
    sent: usize,
}

impl Network {
    pub fn new(size: usize, seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            is_closed: vec![false; size],
            barriers: Vec::new(),
            cuts: HashSet::new(),
            connections: BTreeMap::new(),
            packets: BTreeMap::new(),
            sent: 0,
        }
    }

    pub fn is_cut(&self, a: usize, b: usize) -> bool {
        let side = |sides: &[u8], it: usize| sides.get(it).copied().unwrap_or(2);
        self.cuts.contains(&(a.min(b), a.max(b)))
            || (self.barriers.iter()).any(|it| side(it, a) + side(it, b) == 1)
    }

    pub fn has_cuts(&self) -> bool {
        !self.cuts.is_empty() || !self.barriers.is_empty()
    }

    fn delay(&mut self) -> Duration {
        let most = if self.random.u8(..16) == 0 { 20 } else { 2 };
        Duration::from_millis(self.random.u64(1..=most))
    }

    fn queue(&mut self, at: Duration, from: usize, to: usize, packet: Packet) {
        self.sent += 1;
        self.packets.insert((at, self.sent), (from, to, packet));
    }

    fn answer(
        &mut self,
        at: Duration,
        (dialler, receiver, epoch): (usize, usize, u64),
        link: Link,
    ) {
        let at = at + self.delay();
        self.queue(at, receiver, dialler, Packet::Answer(epoch, link));
    }

    pub fn send(&mut self, now: Duration, from: usize, to: usize, letter: Letter) {
        let (key, due) = ((from, to, letter.epoch), now + self.delay());
        let last = self.connections.get(&key).copied();
        let due = due.max(last.unwrap_or_default());
        self.connections.insert(key, due);
        match last {
            None if self.is_cut(from, to) => {
                return self.answer(now + SILENCE / 4, key, Link::Unreachable);
            }
            None if self.is_closed[to] => return self.answer(now, key, Link::Dead),
            None => self.answer(now, key, Link::Reached),
            Some(_) => (),
        }
        self.queue(due, from, to, Packet::Letter(letter));
    }

    /// Its letters that are under way arrive after the news of its end, or never, unless it `flushes`.
    pub fn close(&mut self, now: Duration, process: usize, flushes: bool) {
        self.is_closed[process] = true;
        let mut at = now;
        if flushes {
            let own = self.connections.range((process, 0, 0)..(process + 1, 0, 0));
            at = own.map(|(_, &due)| due).fold(now, Duration::max);
        } else {
            let lost: HashSet<_> = (0..self.is_closed.len())
                .filter(|_| self.random.bool())
                .collect();
            self.packets.retain(|_, (from, to, packet)| {
                *from != process || !lost.contains(to) || matches!(packet, Packet::Answer(..))
            });
        }
        let watchers = self.connections.keys().filter(|key| key.1 == process);
        for key in watchers.copied().collect::<Vec<_>>() {
            self.answer(at, key, Link::Dead);
        }
    }

    pub fn cut(&mut self, now: Duration, a: usize, b: usize) {
        self.cuts.extend((a != b).then_some((a.min(b), a.max(b))));
        self.time_out(now);
    }

    pub fn divide(&mut self, now: Duration, sides: Vec<u8>) {
        self.barriers.push(sides);
        self.time_out(now);
    }

    fn time_out(&mut self, now: Duration) {
        let keys = self
            .connections
            .keys()
            .filter(|key| self.is_cut(key.0, key.1));
        for key in keys.copied().collect::<Vec<_>>() {
            self.answer(now + SILENCE, key, Link::Unreachable);
        }
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.packets.keys().next().map(|(at, _)| *at)
    }

    /// The next arrival up to now, with its sender and its receiver.
    pub fn receive(&mut self, now: Duration) -> Option<(usize, usize, Input)> {
        while self.next_due()? <= now {
            let (_, (from, to, packet)) = self.packets.pop_first()?;
            let input = match packet {
                Packet::Answer(epoch, Link::Unreachable) => {
                    Input::Link(epoch, from, Link::Unreachable)
                }
                _ if self.is_cut(from, to) => continue,
                Packet::Answer(epoch, link) => Input::Link(epoch, from, link),
                Packet::Letter(_) if self.is_closed[to] => continue,
                Packet::Letter(letter) => {
                    if letter.message == Message::Exclude {
                        self.answer(now, (from, to, letter.epoch), Link::Notified);
                    }
                    Input::Letter(letter)
                }
            };
            return Some((from, to, input));
        }
        None
    }
}
