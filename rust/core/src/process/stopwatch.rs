//! Measures a wait, less the time in which this process did not run.

use std::time::{Duration, Instant};

/// Waits look at their watch every few ticks at least, so a longer gap means a suspension.
const LONGEST_GAP: Duration = Duration::from_millis(200);

/// A job that Ctrl-Z or a scheduler has stopped must not time out as it resumes. The system has no
/// clock that stands still meanwhile, so this one must be read at least five times a second.
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch {
    read_at: Instant,
    total: Duration,
}

impl Stopwatch {
    /// One that runs from now.
    pub fn start() -> Self {
        Self {
            read_at: Instant::now(),
            total: Duration::ZERO,
        }
    }

    /// The time since the start.
    pub fn elapsed(&mut self) -> Duration {
        let now = Instant::now();
        self.total += (now - std::mem::replace(&mut self.read_at, now)).min(LONGEST_GAP);
        self.total
    }

    /// Leaves out the time since it was last read.
    pub fn skip(&mut self) {
        self.read_at = Instant::now();
    }

    /// What remains of `limit`.
    pub fn left(&mut self, limit: Option<Duration>) -> Option<Duration> {
        limit.map(|limit| limit.saturating_sub(self.elapsed()))
    }
}
