//! Lockstep for many ranks, in which none reads the flags of all.
//!
//! Ranks arrive at the nodes of a tree, and the last at a node takes what they all said up to the
//! next. The last at the root opens a gate, which is the one cache line that ranks poll. So a step
//! depends on nobody who has posted it, and that rank may sleep.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::{AtomicU32, AtomicU64};

#[derive(Default)]
#[repr(C, align(128))]
pub struct Node {
    arrived: AtomicU32,
    /// The bits that are set in some word, and those that are clear in some.
    seen: [AtomicU64; 2],
}

#[derive(Default)]
#[repr(C, align(128))]
pub struct Gate {
    step: AtomicU32,
    word: AtomicU64,
}

impl Gate {
    #[inline]
    pub fn is_open(&self, step: u32) -> bool {
        self.step.load(Acquire) == step
    }

    /// The word that all ranks posted with the step just completed, or 0 if they differ.
    #[inline]
    pub fn word(&self) -> u64 {
        self.word.load(Relaxed)
    }
}

/// Where the nodes are. There are fewer than ranks.
pub trait Tree {
    /// How many arrive at one node.
    const FAN: usize = 8;

    fn ranks(&self) -> usize;

    fn node(&self, index: usize) -> &Node;

    fn gate(&self) -> &Gate;

    /// Publishes all that `rank` wrote before. Tells whether it was the last, which must then wake
    /// the others.
    #[inline]
    fn arrive(&self, rank: usize, step: u32, word: u64) -> bool {
        let (mut place, mut width, mut first) = (rank, self.ranks(), 0);
        let mut seen = [word, !word];
        while width > 1 {
            place /= Self::FAN;
            let node = self.node(first + place);
            for (all, ours) in node.seen.iter().zip(seen) {
                all.fetch_or(ours, Relaxed);
            }
            let expected = Self::FAN.min(width - place * Self::FAN);
            if node.arrived.fetch_add(1, AcqRel) as usize + 1 < expected {
                return false;
            }
            // Nobody comes back here before the gate opens.
            node.arrived.store(0, Relaxed);
            seen = node.seen.each_ref().map(|all| all.swap(0, Relaxed));
            width = width.div_ceil(Self::FAN);
            first += width;
        }
        let is_alike = seen[0] & seen[1] == 0;
        let gate = self.gate();
        gate.word.store(if is_alike { word } else { 0 }, Relaxed);
        gate.step.store(step, Release);
        true
    }
}
