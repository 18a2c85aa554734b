//! Runs a schedule on a window of bounded size, over anything that moves bytes.
//!
//! Partial results stay in accumulator form from the first rank to the last, so 16-bit floats round
//! once and `avg` cannot overflow on the way.

use std::ops::Range;

use alcoll_core::reduce::Kernel;
use alcoll_core::{Algorithm, Block, Buffer, DType, Op, Result};

use crate::schedule::{Merge, Round, plan};

/// The most bytes of accumulators, or of data that is only moved.
pub const WINDOW: usize = 1 << 20;

/// What a schedule's messages travel on.
pub trait Carrier: Sync {
    /// Moves a round's messages: different peers' together, and one peer's in order.
    fn transfer(
        &self,
        sends: &[(usize, Buffer)],
        receives: &[(usize, Buffer)],
    ) -> impl Future<Output = Result<()>> + Send;
}

/// One rank's part in an allreduce by a portable algorithm.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Reduction {
    pub algorithm: Algorithm,
    pub op: Op,
    pub rank: usize,
    pub size: usize,
}

impl Reduction {
    fn kernel(self, dtype: DType) -> Kernel {
        Kernel::new(dtype, self.op).expect("core has checked the op")
    }

    /// Cuts `input` into ranges that each have one dtype, and fit a window.
    pub fn windows(self, input: &Buffer) -> Vec<Range<usize>> {
        let groups = input.pieces().chunk_by(|a, b| a.dtype == b.dtype);
        let windows = groups.flat_map(move |group| {
            let (first, last) = (&group[0], &group[group.len() - 1]);
            let step = WINDOW / self.kernel(first.dtype).wide_size() * first.dtype.size();
            let end = last.offset + last.len;
            let starts = (first.offset..end).step_by(step);
            starts.map(move |start| start..end.min(start + step))
        });
        windows.collect()
    }

    /// Reduces one of the [`windows`](Self::windows). `output` takes what it covers of the result, in
    /// which it begins at `start`. `scratch` is kept for the next window.
    pub async fn run(
        self,
        carrier: &impl Carrier,
        (input, window): (&Buffer, Range<usize>),
        (output, start): (&Buffer, usize),
        scratch: &mut Option<Block>,
    ) -> Result<()> {
        let (_, first) = input.within(window.clone()).next().expect("not empty");
        let (kernel, size) = (self.kernel(first.dtype), first.dtype.size());
        let (count, wide) = (window.len() / size, kernel.wide_size());
        let kept = scratch.take().filter(|it| it.size() >= 2 * count * wide);
        let block = scratch.insert(kept.map_or_else(|| Block::new(2 * count * wide), Ok)?);
        let slot =
            |offset: usize| (block.data()).wrapping_add((offset - window.start) / size * wide);
        for (_, piece) in input.within(window.clone()) {
            // SAFETY: the block holds an accumulator for each element of the window.
            unsafe { kernel.widen(piece.data, slot(piece.offset), piece.len / size) };
        }
        let rounds = plan(self.algorithm, self.rank, self.size, 0, count);
        run(carrier, &rounds, block, Some((kernel, count))).await?;
        let covered = window.start.saturating_sub(start)..window.end.saturating_sub(start);
        for (_, piece) in output.within(covered) {
            // SAFETY: as above; where they overlap, the output has the input's pieces.
            unsafe {
                kernel.narrow(
                    slot(start + piece.offset),
                    piece.data,
                    piece.len / size,
                    self.size,
                )
            };
        }
        Ok(())
    }
}

/// Runs `rounds` on the bytes of `work`. In a reduction that holds so many accumulators instead, and
/// as many again for the operands that arrive.
pub async fn run(
    carrier: &impl Carrier,
    rounds: &[Round],
    work: &Block,
    reduction: Option<(Kernel, usize)>,
) -> Result<()> {
    let unit = reduction.map_or(1, |(kernel, _)| kernel.wide_size());
    // SAFETY: the block outlives the round that uses the buffer.
    let part = |range: &Range<usize>| unsafe {
        Buffer::of_block(work, range.start * unit..range.end * unit)
    };
    for round in rounds {
        let sends: Vec<_> = (round.sends.iter())
            .map(|send| (send.to, part(&send.range)))
            .collect();
        let mut used = reduction.map_or(0, |(_, count)| count);
        let receives: Vec<_> = (round.receives.iter())
            .map(|receive| match receive.merge {
                Merge::Copy => (receive.from, part(&receive.range)),
                Merge::ReduceOursFirst | Merge::ReduceTheirsFirst => {
                    used += receive.range.len();
                    (receive.from, part(&(used - receive.range.len()..used)))
                }
            })
            .collect();
        carrier.transfer(&sends, &receives).await?;
        for (receive, (_, arrived)) in round.receives.iter().zip(&receives) {
            let (ours, theirs) = (
                part(&receive.range).pieces()[0].data,
                arrived.pieces()[0].data,
            );
            let (kernel, left, right) = match (reduction, receive.merge) {
                (Some((kernel, _)), Merge::ReduceOursFirst) => (kernel, ours, theirs),
                (Some((kernel, _)), Merge::ReduceTheirsFirst) => (kernel, theirs, ours),
                _ => continue,
            };
            // SAFETY: both operands hold that many accumulators.
            unsafe { kernel.combine(left, right, ours, receive.range.len()) };
        }
    }
    Ok(())
}
