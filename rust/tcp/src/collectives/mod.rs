//! Backend `tcp`: one communicator's tensors, as streams on the links of the control plane.

mod channel;
mod movement;
mod reduction;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use alcoll_control::{Bodies, Collectives, Connector, Exchange, Transfer, words};
use alcoll_core::{Buffer, DType, Op, Result, Work, bail, random};

use crate::mesh::{Direction, LEAD, Mesh, Stream, YIELDING};
use channel::Channel;
use reduction::Results;

/// Up to this many ranks, all talk to all. That takes the fewest rounds and the fewest bytes. Larger
/// communicators use trees and butterflies, in which a rank has O(log N) partners.
const FEW: usize = 8;
/// How many windows of a reduction are on their way at once. Each has a stream of its own.
const LANES: usize = 4;
/// The streams after the lanes': for collectives that only move data, and for the bodies of messages.
const MOVES: usize = LANES;
const BODIES: usize = LANES + 1;
const STREAMS: usize = 8;
/// How far all other ranks together may be ahead on each of those two.
const AHEAD: usize = 8 << 20;
/// A message's receiver may be busy. Its system takes in this much with room left for the control plane.
const EAGER: usize = 32 << 10;
/// Above this, to copy the data with the signature costs more than an exchange.
const INLINE: usize = 64 << 10;

pub struct Tcp {
    mesh: Mesh,
    /// The number of its first stream, or 0 for what only makes the world's.
    token: u64,
    rank: usize,
    world_ranks: Vec<usize>,
    /// The ranks that the running collective has sent to, with where its bytes end on their wires.
    unsent: Mutex<Vec<(usize, u64)>>,
}

impl Tcp {
    fn new(mesh: Mesh, token: u64, rank: usize, world_ranks: Vec<usize>) -> Arc<Self> {
        Arc::new(Self {
            mesh,
            token,
            rank,
            world_ranks,
            unsent: Mutex::default(),
        })
    }

    /// Makes the world's backend.
    pub fn connector(mesh: Mesh) -> Arc<dyn Connector> {
        let all = (0..mesh.size()).collect();
        Self::new(mesh, 0, 0, all)
    }

    fn size(&self) -> usize {
        self.world_ranks.len()
    }

    fn others(&self) -> impl DoubleEndedIterator<Item = usize> + Clone + use<> {
        (self.rank + 1..self.size()).chain(0..self.rank)
    }

    fn channel(&self, number: usize) -> Channel<'_> {
        let lead = match number {
            MOVES => (AHEAD / self.size()).clamp(1, LEAD),
            BODIES => (AHEAD / self.size()).clamp(1, EAGER),
            // A lane's operands and results of one window.
            _ => 2 * reduction::WINDOW / self.size().min(FEW),
        };
        let id = self.token + number as u64;
        Channel::new(self, Stream { id, lead })
    }

    /// # Safety
    /// The memory must outlive the transfer.
    unsafe fn body(
        &self,
        peer: usize,
        direction: Direction,
        data: *mut u8,
        len: usize,
    ) -> Result<Box<dyn Transfer>> {
        // SAFETY: passed on from the caller.
        let data = unsafe { Buffer::single(data, len, DType::UInt8) };
        Ok(Box::new(self.channel(BODIES).post(peer, direction, &data)))
    }
}

impl Connector for Tcp {
    /// The first rank numbers the streams.
    fn introduce(&self, rank: usize) -> Result<Vec<u8>> {
        let token = (rank == 0).then(|| ((random() | 1) << STREAMS.ilog2()).to_le_bytes());
        Ok(token.into_iter().flatten().collect())
    }

    fn connect<'a>(
        &'a self,
        members: &'a [usize],
        rank: usize,
        notes: &'a [&'a [u8]],
    ) -> Work<'a, Arc<dyn Collectives>> {
        Box::pin(async move {
            let Some([token]) = words(notes[0]).filter(|_| notes[0].len() == 8) else {
                bail!(
                    Backend,
                    "ranks differ in their backend. Give every rank the same ALCOLL_BACKEND."
                );
            };
            let world_ranks = members.iter().map(|&it| self.world_ranks[it]).collect();
            Ok(Self::new(self.mesh.clone(), token, rank, world_ranks) as _)
        })
    }
}

impl Bodies for Tcp {
    unsafe fn begin_send(&self, to: usize, data: *mut u8, len: usize) -> Result<Box<dyn Transfer>> {
        // SAFETY: passed on from the caller.
        unsafe { self.body(to, Direction::Send, data, len) }
    }

    unsafe fn begin_receive(
        &self,
        from: usize,
        data: *mut u8,
        len: usize,
    ) -> Result<Box<dyn Transfer>> {
        // SAFETY: passed on from the caller.
        unsafe { self.body(from, Direction::Receive, data, len) }
    }
}

impl Collectives for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn yielding(&self) -> Duration {
        YIELDING
    }

    fn inline_limit(&self) -> usize {
        INLINE
    }

    fn reduce<'a>(
        &'a self,
        input: &'a Buffer,
        output: &'a Buffer,
        op: Op,
        root: Option<usize>,
    ) -> Work<'a> {
        let results = root.map_or(Results::ToAll, Results::ToOne);
        Box::pin(self.drive(self.reduce_windows(std::slice::from_ref(input), output, op, results)))
    }

    fn reduce_scatter<'a>(&'a self, inputs: &'a [Buffer], output: &'a Buffer, op: Op) -> Work<'a> {
        Box::pin(self.drive(self.reduce_windows(inputs, output, op, Results::Scattered)))
    }

    fn broadcast<'a>(&'a self, buffer: &'a Buffer, root: usize) -> Work<'a> {
        Box::pin(self.drive(self.spread(buffer, root)))
    }

    fn exchange<'a>(&'a self, exchange: Exchange<'a>) -> Work<'a> {
        Box::pin(self.drive(self.swap(exchange)))
    }

    fn bodies(&self) -> Option<&dyn Bodies> {
        Some(self)
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        if let Some(mut links) = self.mesh.links_if_ours().filter(|_| self.token != 0) {
            links.forget(self.token..=self.token + BODIES as u64);
        }
    }
}
