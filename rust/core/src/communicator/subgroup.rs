//! What a framework's own process groups need beyond the calls: a communicator that only its
//! members make, and a look at waiting messages.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use super::Job;
use crate::call::signature::mix;
use crate::engine::watch::{Subject, Watch};
use crate::stall::{Members, Need, Stall};
use crate::{Communicator, Outcome, PeerStatus, Result, Task, bail, lock, mix_text, split};

struct Making<'a> {
    parent: &'a Communicator,
    name: &'a str,
    timeout: Duration,
    need: Option<Need>,
}

impl Subject for Making<'_> {
    fn rank(&self) -> usize {
        self.parent.rank()
    }

    fn world_ranks(&self) -> &[usize] {
        &self.parent.world_ranks
    }

    fn own_timeout(&self) -> Option<Duration> {
        Some(self.timeout)
    }

    fn activity(&self) -> String {
        format!("to make communicator \"{}\"", self.name)
    }

    fn hints(&self) -> String {
        "Its members must list the same ranks, and make their groups in the same order.\n".into()
    }

    fn stall(&self) -> Option<Stall> {
        let text = format!("making communicator \"{}\"", self.name);
        Some(Stall::new(self.parent.id, self.need?, &text))
    }
}

impl Communicator {
    /// Makes a communicator of `members`, in that order, with a timeout of its own. Only they
    /// call this, and it takes no turn here. `key` is the same on all of them, and new each time.
    pub fn subgroup(
        self: &Arc<Self>,
        members: Vec<usize>,
        key: &str,
        name: String,
        timeout: Duration,
    ) -> Result<Task<'_>> {
        self.check_usable()?;
        let mut sorted = members.clone();
        sorted.sort_unstable();
        let is_valid = sorted.is_sorted_by(|a, b| a < b) && sorted.last() < Some(&self.size());
        let rank = members.iter().position(|&member| member == self.rank());
        let Some(rank) = rank.filter(|_| is_valid) else {
            bail!(
                Value,
                "a group needs distinct ranks below {} that include this one, not {members:?}",
                self.size()
            );
        };
        // The top bit keeps it apart from the sequence numbers that splits use.
        let serial = mix_text(0, &format!("{key} {members:?}")) | 1 << 63;
        lock(&self.subgroups).push(serial);
        let need = Members::of(&sorted).map(|members| Need::Subgroup(members, serial));
        let parent = self.clone();
        let work = Box::pin(async move {
            let (mut making, mut watch) = (
                std::pin::pin!(split(parent.backend(), &members, serial)),
                Watch::default(),
            );
            let subject = Making {
                parent: &parent,
                name: &name,
                timeout,
                need,
            };
            let backend = poll_fn(|context| {
                if let Some(failure) = parent.failure() {
                    return Err(failure.clone()).into();
                }
                watch.poll(making.as_mut(), context, &*parent.engine, &subject)
            })
            .await?;
            let world_ranks = members.iter().map(|&member| parent.world_ranks[member]);
            let engine = parent.engine.clone();
            let made = Self::new(
                engine,
                parent.schedules,
                (mix(parent.id, serial), name),
                backend,
                rank,
                world_ranks.collect(),
            );
            made.set_timeout(timeout);
            Ok(Outcome::Communicator(made))
        });
        Ok(Task {
            communicator: self,
            job: Job {
                is_owed: false,
                // No lane has an odd address, so nothing waits behind this job.
                lane: serial as usize | 1,
                number: 0,
                work,
            },
        })
    }

    /// The first of `ranks` whose next message with `tag` is here, and not meant for a receive
    /// that is already under way. It is an error if one of them is lost, or if all have left.
    pub fn find_sender(self: &Arc<Self>, ranks: &[usize], tag: u64) -> Result<Option<usize>> {
        self.check_usable()?;
        if let Some(rank) = ranks.iter().find(|&&rank| rank >= self.size()) {
            bail!(Value, "rank {rank} is not below {}", self.size());
        }
        let backend = self.backend();
        // Looked at first, so that all that a rank sent before it went is seen below.
        let statuses: Vec<_> = ranks
            .iter()
            .inspect(|&&rank| backend.peers().watch(rank))
            .filter_map(|&rank| backend.peers().status(rank))
            .collect();
        let is_here = |&&rank: &&usize| {
            !self.lanes.is_receiving(rank, tag) && backend.messages().has_begun(rank, tag)
        };
        if let Some(&rank) = ranks.iter().find(is_here) {
            return Ok(Some(rank));
        }
        let all_gone = statuses.len() == ranks.len();
        let is_taken = |&rank: &usize| self.lanes.is_receiving(rank, tag);
        match (
            statuses.into_iter().find_map(PeerStatus::loss),
            ranks.first(),
        ) {
            (Some(loss), _) => Err(loss),
            (None, Some(&rank)) if all_gone && !ranks.iter().any(is_taken) => Err(self.left(rank)),
            _ => Ok(None),
        }
    }
}
