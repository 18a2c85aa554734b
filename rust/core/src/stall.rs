//! What a call that stands still is waiting for.

/// Audits in which a call must not have moved before it counts as standing still: two seconds.
pub(crate) const STILL_AUDITS: u32 = 40;

/// The most bytes of its text.
const SHOWN: usize = 400;

/// What other ranks must do before a call can end. Ranks are those of its communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// Each must make the collective with this number.
    Collective(u64),
    /// That rank must send.
    Message { from: usize, tag: u64 },
    /// That rank must receive, or have room to buffer.
    Room { to: usize },
    /// These must begin to make the subgroup with that serial number.
    Subgroup(Members, u64),
}

/// Ranks that are evenly spaced, as those of nearly all groups are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Members {
    pub first: usize,
    pub last: usize,
    pub step: usize,
}

impl Members {
    /// For distinct ascending ranks, if they are such.
    pub fn of(ranks: &[usize]) -> Option<Self> {
        let (first, last, step) = (ranks[0], *ranks.last()?, ranks.get(1)? - ranks[0]);
        let is_even = ranks.iter().copied().eq((first..=last).step_by(step));
        is_even.then_some(Self { first, last, step })
    }

    pub fn contains(self, rank: usize) -> bool {
        (self.first..=self.last).contains(&rank) && (rank - self.first).is_multiple_of(self.step)
    }
}

/// A call that has not moved for seconds.
#[derive(Debug)]
pub struct Stall {
    pub(crate) communicator: u64,
    pub(crate) need: Need,
    /// The call and its communicator, for a person.
    pub(crate) text: String,
}

impl Stall {
    pub(crate) fn new(communicator: u64, need: Need, text: &str) -> Self {
        let end = (0..=SHOWN).rfind(|&at| text.is_char_boundary(at));
        let shown = &text[..end.unwrap_or(0)];
        Self {
            communicator,
            need,
            text: format!("{shown}{}", if shown == text { "" } else { "..." }),
        }
    }
}
