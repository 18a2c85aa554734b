//! Reductions, a window at a time on each of several lanes.
//!
//! Among few ranks, each gets one slice of the window from all others, folds it in rank order, and
//! hands out the result. That takes two rounds, and elements travel as they are. Many ranks run
//! Rabenseifner's schedule on accumulators, and each keeps the part of the result that it wants.

use std::ops::Range;

use alcoll_algos::Reduction;
use alcoll_core::reduce::Kernel;
use alcoll_core::{Algorithm, Block, Buffer, Op, Result, poll};
use smallvec::SmallVec;

use super::channel::{Batch, Channel};
use super::{FEW, LANES, Tcp};
use crate::mesh::Direction::{Receive, Send};

pub const WINDOW: usize = 2 << 20;
/// Slices start at multiples of this, which splits no element.
const ALIGN: usize = 64;
/// Up to this size two ranks both fold all of it. That saves a round, and sends no more.
const SWAPPED: usize = 256 << 10;

/// Who gets the result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Results {
    ToAll,
    ToOne(usize),
    /// Each rank has an input for each, and gets the result of its own.
    Scattered,
}

/// A reduction among few ranks.
struct Direct<'a> {
    tcp: &'a Tcp,
    inputs: &'a [Buffer],
    output: &'a Buffer,
    op: Op,
    results: Results,
    is_swapped: bool,
    /// The most bytes that a rank folds in one window.
    step: usize,
}

impl Tcp {
    pub(super) async fn reduce_windows(
        &self,
        inputs: &[Buffer],
        output: &Buffer,
        op: Op,
        results: Results,
    ) -> Result<()> {
        let size = self.size();
        if size > FEW {
            return Box::pin(self.reduce_scheduled(inputs, output, op)).await;
        }
        let longest = inputs.iter().map(Buffer::len).max().unwrap_or(0);
        let is_swapped = size == 2 && results == Results::ToAll && longest <= SWAPPED;
        let slices = if is_swapped || results == Results::Scattered {
            1
        } else {
            size
        };
        let step = (longest.div_ceil(slices).clamp(1, WINDOW / size)).next_multiple_of(ALIGN);
        let windows = longest.div_ceil(step * slices);
        let direct = Direct {
            tcp: self,
            inputs,
            output,
            op,
            results,
            is_swapped,
            step,
        };
        let lanes = windows.min(LANES);
        let scratch = Block::new(lanes * size * step)?;
        let (direct, scratch) = (&direct, &scratch);
        let lane = |lane: usize| async move {
            for window in (lane..windows).step_by(LANES) {
                // SAFETY: the block outlives the lanes.
                let slot = |rank, len| unsafe {
                    let start = (lane * size + rank) * step;
                    Buffer::of_block(scratch, start..start + len)
                };
                direct.run(self.channel(lane), window, slot).await?;
            }
            Ok(())
        };
        poll::in_lanes(lanes, lane).await
    }

    async fn reduce_scheduled(&self, inputs: &[Buffer], output: &Buffer, op: Op) -> Result<()> {
        let reduction = Reduction {
            algorithm: Algorithm::Rabenseifner,
            op,
            rank: self.rank,
            size: self.size(),
        };
        let input = &Buffer::joined(inputs);
        let start = inputs[..self.rank % inputs.len()]
            .iter()
            .map(Buffer::len)
            .sum();
        let windows = &reduction.windows(input);
        let lane = |lane: usize| async move {
            let (channel, mut scratch) = (self.channel(lane), None);
            for window in windows.iter().skip(lane).step_by(LANES) {
                let input = (input, window.clone());
                (reduction.run(&channel, input, (output, start), &mut scratch)).await?;
            }
            Ok(())
        };
        poll::in_lanes(windows.len().min(LANES), lane).await
    }
}

impl Direct<'_> {
    /// The input that a rank folds, and which part of it in this window.
    fn slice(&self, window: usize, rank: usize) -> (&Buffer, Range<usize>) {
        let (input, number) = match self.results {
            Results::Scattered => (&self.inputs[rank], window),
            _ if self.is_swapped => (&self.inputs[0], window),
            _ => (&self.inputs[0], window * self.tcp.size() + rank),
        };
        let at = |number: usize| input.len().min(number * self.step);
        (input, at(number)..at(number + 1))
    }

    /// Whether a rank is sent the results of the others.
    fn collects(&self, rank: usize) -> bool {
        match self.results {
            Results::ToAll => !self.is_swapped,
            Results::ToOne(root) => rank == root,
            Results::Scattered => false,
        }
    }

    /// `slot` gives scratch memory of some length for each rank.
    async fn run(
        &self,
        channel: Channel<'_>,
        window: usize,
        slot: impl Fn(usize, usize) -> Buffer,
    ) -> Result<()> {
        let (rank, others) = (self.tcp.rank, self.tcp.others());
        let (input, ours) = self.slice(window, rank);
        let operands = others.clone().map(|from| (from, slot(from, ours.len())));
        let mut operands = channel.post_all(Receive, operands);
        // In place, a result lands on the operand that was sent for it, and so only after that.
        let results = (others.clone().filter(|_| self.collects(rank)))
            .map(|from| (from, self.output.part(self.slice(window, from).1)));
        let mut results = channel.post_all(Receive, results);
        let sends = others.clone().map(|to| {
            let (input, theirs) = self.slice(window, to);
            (to, input.part(theirs))
        });
        let mut sends: Batch = channel.post_all(Send, sends);
        channel.complete(&mut operands).await?;
        if self.is_swapped {
            channel.complete(&mut sends).await?;
        }
        let result = match self.output.is_empty() {
            true => slot(rank, ours.len()),
            false => self.output.part(ours.clone()),
        };
        self.fold(&input.part(ours.clone()), &result, |from| {
            slot(from, ours.len())
        });
        let collectors = others.filter(|&to| self.collects(to));
        sends.extend(channel.post_all(Send, collectors.map(|to| (to, Buffer::joined([&result])))));
        channel.complete(&mut sends).await?;
        channel.complete(&mut results).await
    }

    /// `result` has one piece, or those of `own`. Each `operand` has one, and all are equally long.
    fn fold(&self, own: &Buffer, result: &Buffer, operand: impl Fn(usize) -> Buffer) {
        for piece in own.pieces() {
            let range = piece.offset..piece.offset + piece.len;
            let within = |buffer: &Buffer| {
                let (_, part) = buffer.within(range.clone()).next().expect("as long");
                assert_eq!(part.len, piece.len);
                part.data
            };
            let source = |rank| {
                if rank == self.tcp.rank {
                    piece.data
                } else {
                    within(&operand(rank))
                }
            };
            let sources: SmallVec<[_; FEW]> = (0..self.tcp.size())
                .map(|rank| source(rank).cast_const())
                .collect();
            let kernel = Kernel::new(piece.dtype, self.op).expect("core has checked the op");
            let count = piece.len / piece.dtype.size();
            // SAFETY: each has the piece's length. Staging has left an output either apart from its
            // input or the same memory.
            unsafe { kernel.fold(&sources, within(result), std::ptr::null_mut(), count) };
        }
    }
}
