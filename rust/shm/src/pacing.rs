//! Finds out, during a huge transfer, how a sender should write its chunks.
//!
//! Between cores that share a cache, chunks are best handed over in it. Between those that do not,
//! going through memory is twice as fast. Ranks move between cores, so each transfer tries both.

use std::time::{Duration, Instant};

use alcoll_core::{BEYOND_CACHE, Stores};

/// Rounds in each of four spells: settle and measure one way, then the other.
const SPELL: usize = 4;

pub struct Pacing {
    worth_trying: bool,
    spell_began: Instant,
    cached: Duration,
    stores: Stores,
}

impl Pacing {
    pub fn new(bytes: usize) -> Self {
        Self {
            worth_trying: bytes >= BEYOND_CACHE,
            spell_began: Instant::now(),
            cached: Duration::ZERO,
            stores: Stores::Cached,
        }
    }

    /// Call at the start of each round.
    pub fn stores(&mut self, round: usize) -> Stores {
        if self.worth_trying && round <= 4 * SPELL && round.is_multiple_of(SPELL) {
            let took = std::mem::replace(&mut self.spell_began, Instant::now()).elapsed();
            match round / SPELL {
                2 => (self.cached, self.stores) = (took, Stores::Streamed),
                4 if self.cached < took => self.stores = Stores::Cached,
                _ => (),
            }
        }
        self.stores
    }
}
