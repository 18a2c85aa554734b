//! Lockstep: each rank posts step after step, and posts the next only when all have posted this.
//!
//! So no rank is more than one step ahead of another. With two flags for each rank, used in turn,
//! what a rank wrote beside a flag stays put until all have read it, and an equality test is all
//! that a wait needs, which makes the counter's wrap harmless.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use super::{AtomicU32, fence};

/// Where the flags are.
pub trait Board {
    fn size(&self) -> usize;

    /// The flag that `rank` uses for steps with this parity.
    fn flag(&self, rank: usize, step: u32) -> &AtomicU32;

    /// Wakes `rank` if it sleeps. Follows a `SeqCst` fence.
    fn wake(&self, rank: usize);

    #[inline]
    fn has_posted(&self, rank: usize, step: u32) -> bool {
        self.flag(rank, step).load(Acquire) == step
    }

    /// Publishes all that `rank` wrote before. It must [`announce`](Self::announce) that before it
    /// sleeps or goes on, and may look for the others' flags meanwhile.
    #[inline]
    fn post(&self, rank: usize, step: u32) {
        self.flag(rank, step).store(step, Release);
    }

    /// Only a rank that finds the step complete wakes the others; the fence makes sure that at
    /// least one does.
    #[inline]
    fn announce(&self, rank: usize, step: u32) {
        fence(SeqCst);
        let others = || (0..self.size()).filter(|&other| other != rank);
        if others().all(|other| self.has_posted(other, step)) {
            others().for_each(|other| self.wake(other));
        }
    }
}
