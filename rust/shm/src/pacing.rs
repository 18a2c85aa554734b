//! Finds out how a sender should write small calls and messages, whose readers it does not wait for.
//!
//! Between cores that share a cache, they are best handed over in it. Between those that do not,
//! taking the lines back costs more than going through memory. Ranks move between cores, so both
//! ways are timed again and again.

use std::sync::Mutex;
use std::time::Instant;

use alcoll_core::{Stores, lock};

/// Rounds in each of four spells: settle and measure one way, then the other.
const SPELL: usize = 4;
const CYCLE: usize = 512;

/// Receivers read streamed chunks more slowly, so writing them must win by this much.
const MARGIN: f64 = 1.5;

/// Shorter writes vanish in the store buffer, so they can be neither timed nor improved.
const LEAST: usize = 4 << 10;

#[derive(Default)]
pub struct Pacing {
    round: usize,
    /// The least seconds per byte, cached and streamed.
    best: [f64; 2],
}

impl Pacing {
    fn is_far(&self) -> bool {
        self.best[0] > MARGIN * self.best[1]
    }

    /// [`stage`](Self::stage) for writes that may be short.
    #[inline]
    pub fn write(pacing: &Mutex<Self>, bytes: usize, write: impl FnOnce(Stores)) {
        if bytes < LEAST {
            write(Stores::Cached);
        } else {
            lock(pacing).stage(bytes, write);
        }
    }

    /// Has `write` stage one round's `bytes`.
    fn stage(&mut self, bytes: usize, write: impl FnOnce(Stores)) {
        let spell = self.round / SPELL;
        self.round = (self.round + 1) % CYCLE;
        let streamed = if spell < 4 { spell >= 2 } else { self.is_far() };
        let started = (spell < 4).then(Instant::now);
        write(if streamed {
            Stores::Streamed
        } else {
            Stores::Cached
        });
        if let Some(started) = started {
            let (best, took) = (&mut self.best[spell / 2], started.elapsed().as_secs_f64());
            *best = if spell.is_multiple_of(2) {
                f64::INFINITY
            } else {
                best.min(took / bytes as f64)
            };
        }
    }
}
