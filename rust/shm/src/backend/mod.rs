//! The backend as core sees it.

mod bulk;
mod mailbox;
mod movement;
mod offer;
mod reduction;
mod shortcut;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use alcoll_core::{
    Audience, Backend, Buffer, Bulletin, CallSignature, Doorbell, Error, Messages, Op, PeerStatus,
    Peers, Properties, Receiver, Result, Scope, Sends, Shortcut, Work,
};

use crate::cores::Fit;
use crate::doorbell;
use crate::group::Group;
use crate::pacing::Pacing;
use crate::rendezvous::Rendezvous;
use crate::segment::Segment;
use crate::segment::roster::State;
use bulk::{Tuners, Withdrawal};
use mailbox::Mailbox;

pub(crate) struct Shm {
    pub group: Group,
    mailbox: Mailbox,
    pub pids: Vec<i32>,
    /// For eager data.
    pacing: Mutex<Pacing>,
    /// For the rest.
    tuners: Mutex<Tuners>,
    /// Whether ranks may read each other's memory.
    pub direct: AtomicBool,
}

/// A split's rendezvous. A rank that just let go of one that it has joined would be taken for dead.
struct Attendance<'a> {
    rendezvous: Rendezvous,
    parent: &'a Segment,
    /// Why the rendezvous failed, unless it was cancelled.
    failure: Option<Error>,
}

impl Drop for Attendance<'_> {
    fn drop(&mut self) {
        if let Some(segment) = self.rendezvous.segment.get() {
            let failure = self.failure.take();
            let failure = failure.or_else(|| self.parent.header().failure.read());
            segment.leave(self.rendezvous.rank, failure.as_ref());
        }
    }
}

impl Attendance<'_> {
    async fn attend(
        mut self,
        lost: &(dyn Fn(usize) -> Option<Error> + Sync),
        members: &[usize],
    ) -> Result<Arc<Segment>> {
        let met = self.rendezvous.attend(lost, |rank| members[rank]).await;
        match &met {
            Ok(_) => drop(self.rendezvous.segment.take()),
            Err(error) => self.failure = Some(error.clone()),
        }
        met
    }
}

impl Shm {
    pub fn new(mut group: Group, fit: Fit, pids: Vec<i32>, direct: bool) -> Self {
        group.fit = fit;
        Self {
            mailbox: Mailbox::new(group.size),
            group,
            pids,
            pacing: Mutex::default(),
            tuners: Mutex::default(),
            direct: direct.into(),
        }
    }

    async fn subgroup(&self, members: &[usize], serial: u64) -> Result<Box<dyn Backend>> {
        let Group {
            segment: parent,
            world,
            world_ranks,
            ..
        } = &self.group;
        let rank = members
            .iter()
            .position(|&member| member == self.group.rank)
            .expect("only members split");
        let key = format!(
            "split {} {serial} {}",
            parent.header().nonce.load(Relaxed),
            members[0]
        );
        let lost = |rank: usize| {
            parent.probe(members[rank]);
            parent
                .is_out(members[rank])
                .then(|| parent.trouble_with(members[rank]))
        };
        let mut rendezvous = Rendezvous::new(&key, rank, members.len());
        let names = parent.world_ranks.get().expect("set by its group");
        rendezvous.world_ranks = members.iter().map(|&member| names[member]).collect();
        let attendance = Attendance {
            rendezvous,
            parent,
            failure: None,
        };
        let segment = attendance.attend(&lost, members).await?;
        let group = Group::new(
            segment,
            rank,
            world.clone(),
            members.iter().map(|&member| world_ranks[member]).collect(),
        );
        let pids = members.iter().map(|&member| self.pids[member]).collect();
        Ok(Box::new(Self::new(
            group,
            self.group.fit,
            pids,
            self.direct.load(Relaxed),
        )))
    }
}

impl Peers for Shm {
    fn status(&self, rank: usize) -> Option<PeerStatus> {
        let segment = &self.group.segment;
        // Our own lock does not show.
        if rank != self.group.rank {
            segment.probe(rank);
        }
        match segment.state(rank) {
            State::Absent | State::Joined => None,
            State::Left => Some(PeerStatus::Left),
            State::Failed | State::Dead => Some(PeerStatus::Lost(segment.trouble_with(rank))),
        }
    }

    // Every rank's state is in the segment.
    fn watch(&self, _: usize) {}

    fn reported_failure(&self) -> Option<Error> {
        self.group.segment.header().failure.read()
    }

    fn let_go(&self, scope: Scope) {
        let member = self.group.segment.member(self.group.rank);
        member.let_go.fetch_max(scope as u32, SeqCst);
    }

    fn has_let_go(&self, rank: usize, scope: Scope) -> bool {
        let segment = &self.group.segment;
        segment.member(rank).let_go.load(SeqCst) >= scope as u32
            || segment.state(rank) == State::Left
            || !segment.is_locked(rank)
    }

    fn post(&self, own: Bulletin, _: &Audience) {
        self.group.segment.bulletin(self.group.rank).write(&own);
    }

    fn bulletins(&self, is_new: &dyn Fn(usize, u64) -> bool) -> Vec<Bulletin> {
        let read = |rank| {
            let record = self.group.segment.bulletin(rank);
            let (version, bytes) = record.read(|version| is_new(rank, version))?;
            Some(Bulletin {
                rank,
                version,
                bytes,
            })
        };
        self.group.others().filter_map(read).collect()
    }
}

impl Backend for Shm {
    fn properties(&self) -> Properties {
        Properties {
            name: "shm",
            inline_limit: 0,
            compares: true,
            gathers_in_place: true,
            allows_progress_thread: true,
        }
    }

    fn peers(&self) -> &dyn Peers {
        self
    }

    fn barrier<'a>(&'a self, signature: &'a CallSignature<'a>) -> Work<'a> {
        Box::pin(self.group.barrier(signature))
    }

    fn reduce<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        op: Op,
        root: Option<usize>,
    ) -> Work<'a> {
        if self.is_small(input.len()) {
            Box::pin(self.reduce_whole(signature, input, output, op))
        } else if let (Some(root), 2) = (root, self.group.size) {
            Box::pin(self.reduce_from_peer(signature, input, output, op, root))
        } else {
            Box::pin(self.reduce_sliced(signature, input, output, op, root))
        }
    }

    fn reduce_scatter<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        inputs: &'a [Buffer],
        output: &'a Buffer,
        op: Op,
    ) -> Work<'a> {
        Box::pin(self.reduce_lanes(signature, inputs, output, op))
    }

    fn broadcast<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        root: usize,
    ) -> Work<'a> {
        Box::pin(async move {
            let withdrawal = Withdrawal(&self.group);
            withdrawal.unless_over(self.spread(signature, input, output, root).await)
        })
    }

    fn exchange<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        note: &'a [u8],
        sends: &'a Sends,
        receiver: &'a mut dyn Receiver,
    ) -> Work<'a> {
        Box::pin(async move {
            let withdrawal = Withdrawal(&self.group);
            withdrawal.unless_over(self.swap(signature, note, sends, receiver).await)
        })
    }

    fn split<'a>(&'a self, members: &'a [usize], serial: u64) -> Work<'a, Box<dyn Backend>> {
        Box::pin(self.subgroup(members, serial))
    }

    fn shortcut(&self) -> Option<&dyn Shortcut> {
        Some(self)
    }

    fn messages(&self) -> &dyn Messages {
        self
    }

    fn doorbell(&self) -> Arc<dyn Doorbell> {
        let Group {
            world,
            world_ranks,
            rank,
            ..
        } = &self.group;
        Arc::new(doorbell::Own {
            world: world.clone(),
            rank: world_ranks[*rank],
            spin_policy: self.group.fit.spin_policy(),
        })
    }

    fn leave(&self, failure: Option<&Error>) {
        self.group.leave(failure);
    }
}
