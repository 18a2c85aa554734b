//! Spreads the bulletins of blocked ranks, which find deadlocks with them.
//!
//! A rank that is blocked *greets* its neighbours and the ranks that its messages wait for. Those
//! that are blocked too greet back, and only such *listeners* get more. So a rank that computes
//! gets two frames from each, and has nothing to pass on. While all wait in one collective for a late
//! rank, the greetings are all there is.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use alcoll_core::{Audience, Bulletin};

use crate::frame::{Garbled, take};

struct Entry {
    version: u64,
    bytes: Arc<[u8]>,
    /// The rank that it came from, and the board's clock then.
    source: usize,
    stamp: u64,
}

/// What a listener has been sent.
#[derive(Default)]
struct Listener {
    own_version: u64,
    relayed_until: u64,
}

#[derive(Default)]
pub struct Board {
    /// The latest of each other rank.
    entries: BTreeMap<usize, Entry>,
    clock: u64,
    listeners: BTreeMap<usize, Listener>,
    /// The ranks that take this one for blocked.
    greeted: BTreeSet<usize>,
    /// See [`Audience::partners`].
    partners: Vec<usize>,
    is_blocked: bool,
}

/// Each text once, behind its length and before its ranks with their versions.
fn write<'a>(bulletins: impl Iterator<Item = (usize, u64, &'a Arc<[u8]>)>) -> Vec<u8> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<(_, Vec<_>)>::new());
    let mut last: Option<(&Arc<[u8]>, usize)> = None;
    for (rank, version, bytes) in bulletins {
        // Ranks side by side mostly share one text, which then need not be hashed.
        let place = match last {
            Some((known, place)) if known == bytes => place,
            _ => *places.entry(bytes).or_insert_with(|| {
                groups.push((bytes, Vec::new()));
                groups.len() - 1
            }),
        };
        last = Some((bytes, place));
        groups[place].1.push((rank as u32, version));
    }
    let mut body = Vec::new();
    for (bytes, ranks) in groups {
        body.extend((bytes.len() as u32).to_le_bytes());
        body.extend(&**bytes);
        body.extend((ranks.len() as u32).to_le_bytes());
        for (rank, version) in ranks {
            body.extend(rank.to_le_bytes());
            body.extend(version.to_le_bytes());
        }
    }
    body
}

impl Board {
    /// Takes in a frame's body, in a world of `size` ranks.
    pub fn hear(&mut self, from: usize, size: usize, mut body: &[u8]) -> Result<(), Garbled> {
        self.clock += 1;
        while !body.is_empty() {
            let len = u32::from_le_bytes(take(&mut body)?) as usize;
            let text = body.split_off(..len).ok_or(Garbled)?;
            let mut shared: Option<Arc<[u8]>> = None;
            for _ in 0..u32::from_le_bytes(take(&mut body)?) {
                let rank = u32::from_le_bytes(take(&mut body)?) as usize;
                let version = u64::from_le_bytes(take(&mut body)?);
                if rank >= size {
                    return Err(Garbled);
                } else if rank == from && text.is_empty() {
                    self.listeners.remove(&from);
                } else if rank == from {
                    self.listeners.entry(from).or_default();
                } else if !self.is_blocked || self.partners.contains(&rank) {
                    continue;
                }
                if self
                    .entries
                    .get(&rank)
                    .is_none_or(|it| it.version < version)
                {
                    let entry = Entry {
                        version,
                        bytes: shared.get_or_insert_with(|| Arc::from(text)).clone(),
                        source: from,
                        stamp: self.clock,
                    };
                    self.entries.insert(rank, entry);
                }
            }
        }
        Ok(())
    }

    /// See [`Peers::bulletins`](alcoll_core::Peers::bulletins).
    pub fn read(&self, is_new: &dyn Fn(usize, u64) -> bool) -> Vec<Bulletin> {
        let news = (self.entries.iter()).filter(|&(&rank, entry)| is_new(rank, entry.version));
        let bulletin = |(&rank, entry): (_, &Entry)| Bulletin {
            rank,
            version: entry.version,
            bytes: entry.bytes.clone(),
        };
        news.map(bulletin).collect()
    }

    /// The bodies of the frames that are due, with their receivers: at most one for each.
    pub fn post(
        &mut self,
        own: &Bulletin,
        audience: &Audience,
        neighbours: BTreeSet<usize>,
    ) -> Vec<(usize, Vec<u8>)> {
        let ours = (own.rank, own.version, &own.bytes);
        let alone = || write([ours].into_iter());
        self.is_blocked = !own.bytes.is_empty();
        self.partners.clone_from(&audience.partners);
        if !self.is_blocked {
            // Listeners send the rest anew after the next greeting.
            (self.entries).retain(|rank, _| self.listeners.contains_key(rank));
            (self.listeners.values_mut()).for_each(|it| *it = Listener::default());
            let greeted = std::mem::take(&mut self.greeted);
            return greeted.into_iter().map(|to| (to, alone())).collect();
        }
        let mut frames = Vec::new();
        for (&to, listener) in &mut self.listeners {
            self.greeted.insert(to);
            let since = listener.relayed_until;
            let relays = audience.relays && since < self.clock;
            let others = (self.entries.iter().take_while(|_| relays))
                .filter(|&(&rank, it)| it.stamp > since && it.source != to && rank != to)
                .map(|(&rank, it)| (rank, it.version, &it.bytes));
            let is_due = std::mem::replace(&mut listener.own_version, own.version) != own.version;
            let body = write(is_due.then_some(ours).into_iter().chain(others));
            listener.relayed_until = if relays { self.clock } else { since };
            frames.extend((!body.is_empty()).then_some((to, body)));
        }
        for to in neighbours
            .into_iter()
            .chain(audience.partners.iter().copied())
        {
            if to != own.rank && self.greeted.insert(to) {
                frames.push((to, alone()));
            }
        }
        frames
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_bytes_name_a_rank_beyond_the_world(
            body in vec(prop_oneof![8 => Just(0), 2 => 0..6_u8, 1 => any::<u8>()], 0..80),
        ) {
            let mut board = Board { is_blocked: true, ..Board::default() };
            let _ = board.hear(1, 4, &body);
            prop_assert!(board.read(&|_, _| true).iter().all(|it| it.rank < 4));
        }
    }
}
