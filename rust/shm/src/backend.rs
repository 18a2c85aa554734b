//! The backend as core sees it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use alcoll_core::{
    Backend, Buffer, Device, Doorbell, Error, Op, Receiver, Result, Sends, Stamp, Transport, Work,
};

use crate::cores::Fit;
use crate::doorbell;
use crate::group::Group;
use crate::mailbox::Mailbox;
use crate::meeting::Meeting;
use crate::pacing::Pacing;

pub(crate) struct Shm {
    pub group: Group,
    pub mailbox: Mailbox,
    /// The same on all ranks, so it may choose algorithms.
    pub fit: Fit,
    pub pids: Vec<i32>,
    pub pacing: Mutex<Pacing>,
    /// Whether ranks may read each other's memory.
    pub direct: AtomicBool,
}

impl Shm {
    pub fn new(mut group: Group, fit: Fit, pids: Vec<i32>, direct: bool) -> Self {
        group.looks = if fit == Fit::Roomy { 16 } else { 0 };
        Self {
            mailbox: Mailbox::new(group.size),
            group,
            fit,
            pids,
            pacing: Mutex::default(),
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
        let segment = Meeting::new(&key, rank, members.len())
            .attend(&lost, |rank| members[rank])
            .await?;
        let group = Group::new(
            segment,
            rank,
            world.clone(),
            members.iter().map(|&member| world_ranks[member]).collect(),
        );
        let pids = members.iter().map(|&member| self.pids[member]).collect();
        Ok(Box::new(Self::new(
            group,
            self.fit,
            pids,
            self.direct.load(Relaxed),
        )))
    }
}

impl Backend for Shm {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn accepts(&self, device: Device) -> bool {
        device == Device::Host
    }

    fn barrier<'a>(&'a self, stamp: &'a Stamp<'a>) -> Work<'a> {
        Box::pin(self.group.barrier(stamp))
    }

    fn reduce<'a>(
        &'a self,
        stamp: &'a Stamp<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        op: Op,
        root: Option<usize>,
    ) -> Work<'a> {
        if self.is_small(input.len()) {
            Box::pin(self.reduce_whole(stamp, input, output, op))
        } else {
            Box::pin(self.reduce_sliced(stamp, input, output, op, root))
        }
    }

    fn reduce_scatter<'a>(
        &'a self,
        stamp: &'a Stamp<'a>,
        inputs: &'a [Buffer],
        output: &'a Buffer,
        op: Op,
    ) -> Work<'a> {
        Box::pin(self.reduce_lanes(stamp, inputs, output, op))
    }

    fn broadcast<'a>(
        &'a self,
        stamp: &'a Stamp<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        root: usize,
    ) -> Work<'a> {
        Box::pin(self.spread(stamp, input, output, root))
    }

    fn exchange<'a>(
        &'a self,
        stamp: &'a Stamp<'a>,
        note: &'a [u8],
        sends: &'a Sends,
        receiver: &'a mut dyn Receiver,
    ) -> Work<'a> {
        Box::pin(self.swap(stamp, note, sends, receiver))
    }

    fn split<'a>(&'a self, members: &'a [usize], serial: u64) -> Work<'a, Box<dyn Backend>> {
        Box::pin(self.subgroup(members, serial))
    }

    fn transport(&self) -> &dyn Transport {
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
            patience: self.fit.patience(),
        })
    }

    fn leave(&self, failure: Option<&Error>) {
        self.group.leave(failure);
    }
}
