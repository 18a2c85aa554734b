//! Who is in the job, epoch by epoch.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A process of the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// It keeps this number, and no other process of the job ever has it.
    pub id: u64,
    /// Says how to reach it.
    pub card: Arc<str>,
}

/// The members of one epoch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct View {
    /// How many regroups have led to it.
    pub epoch: u64,
    /// In rank order.
    pub members: Arc<[Member]>,
}

/// What a regroup decides.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// Ranks of the old view, ascending.
    pub lost: Vec<usize>,
    /// They follow the survivors.
    pub joined: Vec<Member>,
}

impl View {
    /// The rank of a process that is a member.
    pub fn rank_of(&self, id: u64) -> Option<usize> {
        // Newcomers may be admitted out of order, but most lists ascend.
        (self.members.binary_search_by_key(&id, |it| it.id).ok())
            .or_else(|| self.members.iter().position(|it| it.id == id))
    }

    pub(crate) fn after(&self, change: &Change) -> Self {
        let survivors = (self.members.iter().enumerate())
            .filter(|(rank, _)| change.lost.binary_search(rank).is_err())
            .map(|(_, member)| member);
        Self {
            epoch: self.epoch + 1,
            members: survivors.chain(&change.joined).cloned().collect(),
        }
    }
}
