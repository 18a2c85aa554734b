//! What a blocked thread does between polls, until it is time to sleep.

use std::time::{Duration, Instant};

use crate::Patience;

/// Polls between looks at the clock, which costs about as much as a poll.
const POLLS_PER_LOOK: u32 = 8;

pub(crate) struct Backoff {
    patience: Patience,
    polls: u32,
    since: Option<Instant>,
    spinning: bool,
}

impl Backoff {
    pub fn new(patience: Patience) -> Self {
        Self {
            patience,
            polls: 0,
            since: None,
            spinning: !patience.spin.is_zero(),
        }
    }

    /// Starts over, after progress.
    pub fn reset(&mut self) {
        *self = Self::new(self.patience);
    }

    /// How long nothing has moved.
    pub fn stalled(&mut self) -> Duration {
        self.since.get_or_insert_with(Instant::now).elapsed()
    }

    /// Passes a moment. False once patience has run out.
    pub fn snooze(&mut self) -> bool {
        if self.spinning {
            self.polls += 1;
            self.spinning =
                !self.polls.is_multiple_of(POLLS_PER_LOOK) || self.stalled() < self.patience.spin;
            std::hint::spin_loop();
            return true;
        }
        let patient = self.stalled() < self.patience.yielding;
        if patient {
            std::thread::yield_now();
        }
        patient
    }
}
