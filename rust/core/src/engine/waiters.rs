//! The threads that wait, with no time limit, for calls that stand still.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::deadlock::Detector;
use crate::stall::Stall;

/// A thread of this process.
#[derive(Clone, Copy, Debug)]
pub struct Thread {
    /// What `pthread_self` gives there.
    pub pthread: usize,
    /// The kernel's number for it.
    pub id: u32,
}

pub(crate) struct Waiter {
    pub thread: Thread,
    pub stalls: Vec<Arc<Stall>>,
    /// The counts of changes and of steps when it last found no other thread that may make a call.
    pub vouched: Option<(u64, u64)>,
}

#[derive(Default)]
pub(crate) struct Waiters {
    /// In the order in which they came. The first runs the detector.
    pub all: BTreeMap<u64, Waiter>,
    /// How often one has come or gone.
    pub changes: u64,
    pub detector: Detector,
    pub steps: u64,
}

impl Waiters {
    /// Gives its key.
    pub fn add(&mut self, thread: Thread) -> u64 {
        self.changes += 1;
        let waiter = Waiter {
            thread,
            stalls: Vec::new(),
            vouched: None,
        };
        self.all.insert(self.changes, waiter);
        self.changes
    }

    pub fn remove(&mut self, key: u64) {
        self.changes += 1;
        self.all.remove(&key);
    }
}
