//! Allreduce, reduce and reduce-scatter. Each element is folded once, in rank order, so results
//! do not depend on the algorithm, the rank or the run.

use std::ops::Range;
use std::ptr::{null, null_mut};

use alcoll_core::reduce::Kernel;
use alcoll_core::{Buffer, CallSignature, Op, Result, poll};
use smallvec::SmallVec;

use super::{Shm, offer::chunk};
use crate::cores::Fit;
use crate::group::FLAT;
use crate::pacing::Pacing;
use crate::segment::{AREA, INLINE};

/// Up to here an allreduce takes one step. A step costs less than a cache miss on a core of one's
/// own, and context switches on a shared one. Two ranks move no more bytes in one step than in two.
const ONE_STEP: usize = 1 << 10;
const ONE_STEP_CROWDED_OR_PAIR: usize = 32 << 10;

/// What a rank reduces in one round: small enough to stay in its caches between the steps.
const SLICE: usize = 256 << 10;

const LINE: usize = 64;

impl Shm {
    /// Reduces `range` of the stream. Each peer's operand starts at `operand(peer)` and ours is
    /// in `input`. The result goes to `output` unless that is empty, and to `mirror` unless null.
    ///
    /// # Safety
    /// The operands and the mirror must hold as much of the range as `input` has.
    #[inline]
    unsafe fn fold(
        &self,
        op: Op,
        range: Range<usize>,
        input: &Buffer,
        output: &Buffer,
        operand: impl Fn(usize) -> *const u8,
        mirror: *mut u8,
    ) {
        let start = range.start;
        let mut sources = SmallVec::<[_; FLAT]>::from_elem(null(), self.group.size);
        for (index, piece) in input.within(range) {
            let skip = piece.offset - start;
            let source = |rank| {
                if rank == self.group.rank {
                    piece.data
                } else {
                    operand(rank).wrapping_add(skip)
                }
            };
            (sources.iter_mut().enumerate()).for_each(|(rank, place)| *place = source(rank));
            let mirror = if mirror.is_null() {
                mirror
            } else {
                mirror.wrapping_add(skip)
            };
            let (first, second) = match output.pieces().get(index) {
                Some(whole) => (whole.data.wrapping_add(piece.offset - whole.offset), mirror),
                None => (mirror, null_mut()),
            };
            let kernel = Kernel::new(piece.dtype, op).expect("core has checked the op");
            // SAFETY: the output has the input's pieces, and the caller vouches for the rest.
            unsafe {
                kernel.fold(
                    &sources,
                    first,
                    second,
                    piece.len >> piece.dtype.size().ilog2(),
                )
            };
        }
    }

    fn slice(&self) -> usize {
        let widest = AREA / self.group.size / LINE * LINE;
        if self.group.fit == Fit::Roomy {
            widest.min(SLICE)
        } else {
            widest
        }
    }

    #[inline]
    pub(crate) fn is_small(&self, bytes: usize) -> bool {
        match (self.group.fit, self.group.size) {
            (Fit::Roomy, 3..=FLAT) => bytes <= ONE_STEP,
            // Or every rank would read a cache line of every other.
            (Fit::Roomy, size) if size > FLAT => bytes == 0,
            _ => bytes <= ONE_STEP_CROWDED_OR_PAIR,
        }
    }

    /// Small messages: every rank stages its input, and after one step folds all of them.
    /// Each reads N - 1 inputs.
    pub(crate) async fn reduce_whole(
        &self,
        signature: &CallSignature<'_>,
        input: &Buffer,
        output: &Buffer,
        op: Op,
    ) -> Result<()> {
        if !self.group.is_ahead() {
            self.stage_whole(input);
        }
        self.group.agree(signature).await?;
        // SAFETY: the signatures agree.
        unsafe { self.fold_whole(input, output, op) };
        Ok(())
    }

    /// [`reduce_whole`](Self::reduce_whole), which must follow unless this gives true.
    #[inline]
    pub(crate) fn reduce_whole_at_once(
        &self,
        fingerprint: u64,
        input: &Buffer,
        output: &Buffer,
        op: Op,
    ) -> bool {
        let is_agreed = self.is_small(input.len())
            && self
                .group
                .agrees_at_once(fingerprint, || self.stage_whole(input));
        if is_agreed {
            // SAFETY: the signatures agree.
            unsafe { self.fold_whole(input, output, op) };
        }
        is_agreed
    }

    #[inline(always)]
    fn stage_whole(&self, input: &Buffer) {
        // SAFETY: `stage` gives that many bytes of shared memory.
        unsafe { input.read(0..input.len(), self.group.stage(input.len())) };
    }

    /// # Safety
    /// Every rank's payload must be as long as `input`.
    #[inline(always)]
    unsafe fn fold_whole(&self, input: &Buffer, output: &Buffer, op: Op) {
        let operand = |rank| self.group.payload(rank).as_ptr();
        if !output.is_empty() {
            // SAFETY: passed on from the caller.
            unsafe { self.fold(op, 0..input.len(), input, output, operand, null_mut()) };
        }
        self.group.rotate();
    }

    /// Large messages, a chunk at a time, in two steps. Each rank stages the slices that others
    /// own; folds its own slice, overwriting the next rank's operand, which is in its cache by
    /// then; and collects the other slices. Each reads 2 (N - 1) / N inputs.
    pub(crate) async fn reduce_sliced(
        &self,
        signature: &CallSignature<'_>,
        input: &Buffer,
        output: &Buffer,
        op: Op,
        root: Option<usize>,
    ) -> Result<()> {
        let group = &self.group;
        let (rank, size) = (group.rank, group.size);
        let whole = self.slice() * size;
        for start in (0..input.len()).step_by(whole) {
            if start > 0 {
                poll::pause().await;
            }
            let len = whole.min(input.len() - start);
            let width = len.div_ceil(size).next_multiple_of(LINE);
            let slice =
                |owner: usize| start + len.min(owner * width)..start + len.min((owner + 1) * width);
            let place =
                |holder: usize, owner: usize| group.area(holder).wrapping_add(owner * width);
            let result = |owner: usize| place(if owner + 1 == size { 0 } else { owner + 1 }, owner);

            // The payload must outlast a second step, which one beside the flag would not.
            group.stage(len.max(INLINE + 1));
            // A short chunk has no slice for the later ranks.
            let owners = || (rank + 1..len.div_ceil(width)).chain(0..rank.min(len.div_ceil(width)));
            // SAFETY: the slices together fit an area.
            owners().for_each(|owner| unsafe { input.read(slice(owner), place(rank, owner)) });
            group.sync_round(start == 0, signature).await?;
            let shared = size > 1 && root != Some(rank);
            // SAFETY: all ranks have staged this slice, and in this step only we touch it.
            unsafe {
                let mirror = if shared { result(rank) } else { null_mut() };
                self.fold(
                    op,
                    slice(rank),
                    input,
                    output,
                    |holder| place(holder, rank),
                    mirror,
                );
            }
            group.sync().await?;
            // SAFETY: each owner has put its result there. An empty output takes nothing.
            owners().for_each(|owner| unsafe { output.write(slice(owner), result(owner)) });
        }
        Ok(())
    }

    /// A large reduce on two ranks. The root folds one chunk while the other stages the next, so
    /// that each byte passes between them once.
    pub(crate) async fn reduce_from_peer(
        &self,
        signature: &CallSignature<'_>,
        input: &Buffer,
        output: &Buffer,
        op: Op,
        root: usize,
    ) -> Result<()> {
        let (group, width) = (&self.group, chunk(&self.group, input.len(), 1));
        for start in (0..input.len()).step_by(width) {
            if start > 0 {
                poll::pause().await;
            }
            let range = start..input.len().min(start + width);
            if group.rank == root {
                group.stage(0);
            } else {
                let place = group.stage(range.len());
                // SAFETY: `stage` gave that many bytes.
                let write = |stores| unsafe { input.read_with(stores, range.clone(), place) };
                Pacing::write(&self.pacing, range.len(), write);
            }
            group.sync_round(start == 0, signature).await?;
            if group.rank == root {
                let operand = |from| group.payload(from).as_ptr();
                // SAFETY: the signatures agree, so the peer has staged this range.
                unsafe { self.fold(op, range, input, output, operand, null_mut()) };
            }
        }
        Ok(())
    }

    /// Each rank stages a lane for every other, and after one step folds the lanes meant for it.
    pub(crate) async fn reduce_lanes(
        &self,
        signature: &CallSignature<'_>,
        inputs: &[Buffer],
        output: &Buffer,
        op: Op,
    ) -> Result<()> {
        let (longest, width) = self.lane_widths(inputs);
        for start in (0..longest.max(1)).step_by(width.max(1)) {
            if start > 0 {
                poll::pause().await;
            }
            if !self.group.is_ahead() {
                self.stage_lanes(inputs, start..start + width);
            }
            self.group.sync_round(start == 0, signature).await?;
            // SAFETY: the signatures agree.
            unsafe { self.fold_lanes(inputs, output, op, start..start + width) };
        }
        Ok(())
    }

    /// [`reduce_lanes`](Self::reduce_lanes), which must follow unless this gives true.
    #[inline]
    pub(crate) fn reduce_lanes_at_once(
        &self,
        fingerprint: u64,
        inputs: &[Buffer],
        output: &Buffer,
        op: Op,
    ) -> bool {
        let (longest, width) = self.lane_widths(inputs);
        let stage = || self.stage_lanes(inputs, 0..width);
        let is_agreed = longest <= width && self.group.agrees_at_once(fingerprint, stage);
        if is_agreed {
            // SAFETY: the signatures agree.
            unsafe { self.fold_lanes(inputs, output, op, 0..width) };
        }
        is_agreed
    }

    /// The longest lane, and how much of each is staged in a round.
    #[inline]
    fn lane_widths(&self, inputs: &[Buffer]) -> (usize, usize) {
        let longest = inputs.iter().map(Buffer::len).max().unwrap_or(0);
        (longest, self.slice().min(longest.next_multiple_of(16)))
    }

    #[inline]
    fn stage_lanes(&self, inputs: &[Buffer], range: Range<usize>) {
        let lanes = self.group.stage((self.group.size - 1) * range.len());
        for (lane, to) in self.group.others().enumerate() {
            // SAFETY: the lane lies in what `stage` gave.
            unsafe { inputs[to].read(range.clone(), lanes.add(lane * range.len())) };
        }
    }

    /// # Safety
    /// Each peer must have staged this range of an input like ours.
    #[inline]
    unsafe fn fold_lanes(&self, inputs: &[Buffer], output: &Buffer, op: Op, range: Range<usize>) {
        let (group, width) = (&self.group, range.len());
        let operand = |from| group.payload(from)[group.lane_from(from) * width..].as_ptr();
        // SAFETY: passed on from the caller.
        unsafe { self.fold(op, range, &inputs[group.rank], output, operand, null_mut()) };
        group.rotate();
    }
}
