//! What members tell each other. Any message may arrive twice.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::view::{Change, Member, View};

/// A message with its sender.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Letter {
    /// Where an answer goes, since the sender may be no member any more.
    pub from: Member,
    /// The view that its ranks refer to.
    pub epoch: u64,
    /// What it says.
    pub message: Message,
}

/// See [`Letter`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// Only makes a link, or asks a member of a later epoch what has been decided.
    Ping,
    /// A regroup has begun.
    Summons(Arc<News>),
    /// The sender's program knows of the failure, so it is not frozen.
    Coming,
    /// The sender is in the regroup, and follows the receiver from now on.
    Follow(Arc<News>),
    /// The sender leads, and wants the receiver to follow. It summons too.
    Lead(Arc<News>),
    /// The sender is still in the regroup.
    Heartbeat,
    /// The sender has given the receiver up as its leader.
    Decline,
    /// From the leader to those that follow it.
    Propose(Arc<Proposal>),
    /// The sender agrees to the receiver's proposal with this number, but cannot reach these voters.
    Accept(u32, Vec<usize>),
    /// The others are going on without the receiver.
    Exclude,
    /// The leader's side is too small.
    Refuse(Arc<Minority>),
    /// The regroup is over.
    Decide(Arc<Change>),
    /// From a newcomer that has been written to as a member, and has no view.
    Knock,
    /// To a newcomer, with the change that has admitted it.
    Welcome(View, Arc<Change>),
}

/// What a rank knows about a regroup. A death never travels without the proposal, since the dead
/// rank may have voted for it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct News {
    /// Why it began, for the errors of other ranks.
    pub cause: Arc<str>,
    /// Ranks that are proved dead.
    pub dead: Vec<usize>,
    /// Ranks that some rank has been cut off from. They may have dropped it meanwhile without being
    /// able to say so, so their deaths prove nothing.
    pub cut_off: Vec<usize>,
    /// Ranks that a call has waited for until its timeout.
    pub overdue: Vec<usize>,
    /// Processes that wait to be admitted.
    pub newcomers: Vec<Member>,
    /// The latest that any rank is known to have accepted.
    pub proposal: Option<Arc<Proposal>>,
}

/// All ranks that it does not list vote on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    /// The leader, and how many proposals it has made before. Later ones are greater.
    pub ballot: (usize, u32),
    /// Ascending.
    pub dead: Vec<usize>,
    /// Ranks that have not come and may be alive, ascending.
    pub elsewhere: Vec<usize>,
    /// What is to be decided.
    pub change: Arc<Change>,
}

/// A side that may not go on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Minority {
    /// Its ranks.
    pub present: Vec<usize>,
    /// Ranks that have not come and may be alive.
    pub elsewhere: Vec<usize>,
}
