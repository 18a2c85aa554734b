//! Jobs that outlive their ranks.
//!
//! The ranks regroup by themselves. The launcher only hears which processes make up each world, and
//! starts newcomers, makes them known, and ends what is no longer of the job. The [`Policy`] decides
//! all that, with no I/O and no clock of its own.

mod policy;
mod pool;
#[cfg(test)]
mod tests;

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Terms;
use crate::random::random_id;
pub(super) use policy::{Action, Policy};

/// How far a job may shrink and grow.
#[derive(Clone, Debug)]
pub struct Elasticity {
    /// With fewer, the job ends.
    pub min_ranks: usize,
    /// No newcomer is started beyond this number.
    pub max_ranks: usize,
    /// How many lost ranks may be replaced, in all. `usize::MAX` is no limit.
    pub max_restarts: usize,
    /// The job fails at the regroup after so many.
    pub max_regroups: Option<u64>,
    /// How long a job that cannot have `min_ranks` waits for more slots.
    pub wait_for_slots: Duration,
    /// `None` if the slot of a lost rank can be used again at once.
    pub cooldown: Option<Cooldown>,
}

/// How long the slot of a lost rank stays empty. A time too long for the clock is for ever.
#[derive(Clone, Copy, Debug)]
pub struct Cooldown {
    /// After its first loss. It doubles with each further one.
    pub first: Duration,
    /// The most that it grows to.
    pub longest: Duration,
}

impl Elasticity {
    /// How many of one host's slots can come to be used.
    pub(super) fn most_slots(&self) -> usize {
        self.cooldown.map_or(self.max_ranks, |_| crate::MAX_RANKS)
    }

    /// The terms of process 0, with a new secret.
    pub(super) fn terms(&self, spans_hosts: bool) -> io::Result<Terms> {
        Ok(Terms {
            process: 0,
            is_newcomer: false,
            min_ranks: self.min_ranks,
            spans_hosts,
            secret: random_id()?,
        })
    }
}

/// A host, as a list names it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    /// As the user wrote it.
    pub name: String,
    /// Whether it is the launcher's own.
    pub is_here: bool,
}

impl Site {
    /// Lists may differ in how they spell a host.
    pub(super) fn is(&self, other: &Self) -> bool {
        self.is_here == other.is_here
            && (self.is_here || self.name.eq_ignore_ascii_case(&other.name))
    }

    /// The same for two sites if one `is` the other.
    fn key(&self) -> Option<String> {
        (!self.is_here).then(|| self.name.to_ascii_lowercase())
    }
}
