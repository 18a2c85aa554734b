//! Shows the watchdog a graph that is stuck in a collective. Its replays make no call of ours.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use alcoll_core::{Result, lock};

use super::Queue;
use super::accelerator::Flag;

const DARK: u32 = 0;
const LIT: u32 = 1;
/// What the watchdog turns `LIT` into, to tell one long collective from many short ones.
const SEEN: u32 = 2;

/// The pinned words that graphs use around each collective.
pub struct Beacon {
    word: &'static AtomicU32,
    /// A replay goes on only while this is 1.
    gate: &'static AtomicU32,
    seen_at: Mutex<Instant>,
}

impl Beacon {
    /// It lasts for good, since a graph may outlive its communicator.
    pub fn new(like: Queue) -> Result<&'static Self> {
        let (word, gate) = (Flag::new(like)?.leak(), Flag::new(like)?.leak());
        gate.store(1, SeqCst);
        let seen_at = Instant::now().into();
        Ok(Box::leak(Box::new(Self {
            word,
            gate,
            seen_at,
        })))
    }

    pub fn enter(&self, queue: Queue) -> Result<()> {
        queue.set(self.word, LIT)?;
        queue.await_flag(self.gate, 1)
    }

    pub fn leave(&self, queue: Queue) -> Result<()> {
        queue.set(self.word, DARK)
    }

    /// Holds all later replays, which would run through an aborted communicator and give garbage.
    pub fn shut(&self) {
        self.gate.store(0, SeqCst);
    }

    pub fn is_lit(&self) -> bool {
        self.word.load(SeqCst) != DARK
    }

    /// For how long a graph has been in one collective, if one is in any.
    pub fn stalled(&self) -> Option<Duration> {
        let mut seen_at = lock(&self.seen_at);
        match self.word.compare_exchange(LIT, SEEN, SeqCst, SeqCst) {
            Ok(_) => *seen_at = Instant::now(),
            Err(DARK) => return None,
            Err(_) => (),
        }
        Some(seen_at.elapsed())
    }
}
