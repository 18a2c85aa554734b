//! Pairs messages with receives.
//!
//! Envelopes arrive in the order sent, and wait here under their tag. A short message brings its data
//! along. The data backend pairs the bodies of longer ones by their order alone, so a body that is in
//! the way of another is fetched into memory of our own.

use std::collections::{BTreeMap, VecDeque};

use alcoll_core::{Block, Buffer, Envelope, Result, UNASKED_BYTES};

use crate::collectives::{Bodies, Transfer};

/// The most data that another rank sends along with an envelope.
pub const EAGER: usize = 32 << 10;

/// What such data takes of the budget. Longer data is a rank's message to itself.
fn charge(inline: &[u8]) -> usize {
    Some(inline.len()).filter(|&len| len <= EAGER).unwrap_or(0)
}

/// What has come from one rank before its receive: by tag, in order of arrival.
pub struct Unexpected<T> {
    /// By tag and by number of arrival.
    messages: BTreeMap<(u64, u64), T>,
    arrived: u64,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self {
            messages: BTreeMap::new(),
            arrived: 0,
        }
    }
}

impl<T> Unexpected<T> {
    /// Adds the latest message.
    pub fn push(&mut self, tag: u64, message: T) {
        self.arrived += 1;
        self.messages.insert((tag, self.arrived), message);
    }

    fn find(&self, tag: u64) -> Option<(&(u64, u64), &T)> {
        self.messages
            .range((tag, 0)..)
            .next()
            .filter(|(key, _)| key.0 == tag)
    }

    /// The message that the next receive with this tag takes.
    pub fn first(&self, tag: u64) -> Option<&T> {
        self.find(tag).map(|(_, message)| message)
    }

    /// Takes that message.
    pub fn take(&mut self, tag: u64) -> Option<T> {
        let key = *self.find(tag)?.0;
        self.messages.remove(&key)
    }

    /// All messages.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.messages.values()
    }
}

enum Data {
    Inline(Vec<u8>),
    /// How many bodies its sender sent here before.
    Body(u64),
}

/// Where a message's data is. A transfer comes first, so that it is dropped before its memory.
pub enum Landing {
    Inline(Vec<u8>),
    /// On its way into the receive's own memory.
    Direct(Box<dyn Transfer>),
    Fetched(Box<dyn Transfer>, Block),
}

#[derive(Default)]
struct Source {
    unexpected: Unexpected<(Envelope, Data)>,
    /// How many bodies have been begun, and the lengths of the further ones that are announced.
    begun: u64,
    announced: VecDeque<usize>,
    fetched: BTreeMap<u64, Landing>,
    /// The first of those that may not have arrived.
    arriving: u64,
}

#[derive(Default)]
pub struct Matcher {
    sources: BTreeMap<usize, Source>,
    fetched_bytes: usize,
}

impl Source {
    /// Begins the next body, and gives its length.
    fn fetch(&mut self, from: usize, data: &dyn Bodies) -> Result<usize> {
        let len = self.announced[0];
        let block = Block::new(len)?;
        // SAFETY: the block has the body's length, and is dropped after the transfer.
        let transfer = unsafe { data.begin_receive(from, block.data(), len) }?;
        self.fetched
            .insert(self.begun, Landing::Fetched(transfer, block));
        self.pass();
        Ok(len)
    }

    fn pass(&mut self) {
        self.announced.pop_front();
        self.begun += 1;
    }

    /// Advances the fetched bodies, and tells whether any has yet to arrive.
    fn advance(&mut self) -> Result<bool> {
        for (&number, landing) in self.fetched.range_mut(self.arriving..) {
            self.arriving = number;
            if let Landing::Fetched(transfer, _) = landing
                && !transfer.test()?
            {
                return Ok(true);
            }
        }
        self.arriving = self.begun;
        Ok(false)
    }
}

impl Matcher {
    /// Takes in a message, which has a body unless its data is `inline`.
    pub fn arrive(&mut self, from: usize, envelope: Envelope, inline: Option<Vec<u8>>) {
        let source = self.sources.entry(from).or_default();
        let number = source.begun + source.announced.len() as u64;
        if inline.is_none() {
            source.announced.push_back(envelope.bytes as usize);
        }
        self.fetched_bytes += inline.as_deref().map_or(0, charge);
        let data = inline.map_or(Data::Body(number), Data::Inline);
        source.unexpected.push(envelope.tag, (envelope, data));
    }

    /// The next message with `expected`'s tag, if that is announced.
    ///
    /// # Safety
    /// `into` must outlive the landing, and be a `Block` or a call's tensor.
    pub unsafe fn take(
        &mut self,
        from: usize,
        expected: &Envelope,
        into: &Buffer,
        data: &dyn Bodies,
    ) -> Result<Option<(Envelope, Landing)>> {
        let Some(source) = self.sources.get_mut(&from) else {
            return Ok(None);
        };
        let (envelope, number) = match source.unexpected.first(expected.tag) {
            Some(&(envelope, Data::Body(number))) => (Some(envelope), number),
            Some(_) => (None, 0),
            // The sender may not get to our message before the others have arrived.
            None => (None, u64::MAX),
        };
        let mut direct = None;
        while source.begun < number && !source.announced.is_empty() {
            self.fetched_bytes += source.fetch(from, data)?;
        }
        source.advance()?;
        match (envelope.filter(|_| source.begun == number), into.pieces()) {
            (Some(envelope), [piece]) if envelope.fits(expected) => {
                // SAFETY: the piece has the body's length; the rest is passed on from the caller.
                direct = Some(unsafe { data.begin_receive(from, piece.data, piece.len) }?);
                source.pass();
            }
            (Some(_), _) => self.fetched_bytes += source.fetch(from, data)?,
            (None, _) => (),
        }
        Ok(source
            .unexpected
            .take(expected.tag)
            .map(|(envelope, data)| {
                let landing = match (data, direct) {
                    (Data::Inline(bytes), _) => {
                        self.fetched_bytes -= charge(&bytes);
                        Landing::Inline(bytes)
                    }
                    (_, Some(transfer)) => Landing::Direct(transfer),
                    (Data::Body(number), None) => {
                        self.fetched_bytes -= envelope.bytes as usize;
                        source
                            .fetched
                            .remove(&number)
                            .expect("every body before `begun` is")
                    }
                };
                (envelope, landing)
            }))
    }

    /// Advances the bodies from a rank that were fetched, which a later one may be behind.
    pub fn advance(&mut self, from: usize) -> Result<bool> {
        self.sources
            .get_mut(&from)
            .map_or(Ok(false), Source::advance)
    }

    pub fn has(&self, from: usize, tag: u64) -> bool {
        (self.sources.get(&from)).is_some_and(|source| source.unexpected.first(tag).is_some())
    }

    /// Whether the next body from a rank is beyond the budget.
    pub fn has_no_room_for(&self, from: usize) -> bool {
        let next = self.sources.get(&from).and_then(|it| it.announced.front());
        next.is_some_and(|len| self.fetched_bytes + len > UNASKED_BYTES)
    }

    /// The messages that are here, with their senders.
    pub fn unreceived(&self) -> impl Iterator<Item = (usize, Envelope)> {
        (self.sources.iter()).flat_map(|(&from, source)| {
            source
                .unexpected
                .iter()
                .map(move |(envelope, _)| (from, *envelope))
        })
    }

    /// Fetches bodies that nobody has asked for, within the budget. Gives the ranks from which any
    /// is on its way.
    pub fn relieve(&mut self, data: &dyn Bodies) -> Vec<usize> {
        let mut senders = Vec::new();
        for (&from, source) in &mut self.sources {
            // An error here comes up again in the receive that wants the message.
            while source
                .announced
                .front()
                .is_some_and(|len| self.fetched_bytes + len <= UNASKED_BYTES)
                && let Ok(len) = source.fetch(from, data)
            {
                self.fetched_bytes += len;
            }
            senders.extend(source.advance().unwrap_or(false).then_some(from));
        }
        senders
    }
}
