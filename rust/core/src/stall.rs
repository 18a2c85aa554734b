//! What a call that stands still is waiting for.

/// Audits in which a call must not have moved before it counts as standing still: two seconds.
pub(crate) const STILL_AUDITS: u32 = 40;

/// What other ranks must do before a call can end. Ranks are those of its communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// Each must make the collective with this number.
    Collective(u64),
    /// That rank must send.
    Message { from: usize, tag: u64 },
    /// That rank must receive, or have room to buffer.
    Room { to: usize },
}

/// A call that has not moved for seconds.
#[derive(Debug)]
pub struct Stall {
    pub(crate) communicator: u64,
    pub(crate) need: Need,
    /// The call and its communicator, for a person.
    pub(crate) text: String,
}
