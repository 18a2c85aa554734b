//! Reductions in stages: to the leaders, among them, and back.
//!
//! That regroups the operands, which is harmless where partial results are elements. 16-bit floats
//! and means of floats travel as sums of float32 or float64, which the leaders finish. A window of a
//! mean whose sum is not finite is done again by the flat backend, like all means of integers.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Hierarchy, pipeline, window_for};
use alcoll_core::reduce::{Kernel, divide_sums};
use alcoll_core::{Block, Buffer, CallSignature, DType, Op, Result, Work, lock};

/// Windows in the pipeline at once.
const SLOTS: usize = 3;

/// A run of tensors with one dtype, on its way through the stages.
struct Run<'a> {
    at: &'a Hierarchy,
    signature: &'a CallSignature<'a>,
    input: &'a Buffer,
    output: &'a Buffer,
    root: Option<usize>,
    range: Range<usize>,
    /// The bytes of a window.
    step: usize,
    dtype: DType,
    is_mean: bool,
    /// What the stages reduce, and how.
    wide: DType,
    op: Op,
    /// Room for a window in each slot, and one more for conversions. Empty where none is needed.
    scratch: Block,
    slot_bytes: usize,
    /// For each slot, whether a leader's sums were finite.
    is_sound: [AtomicBool; SLOTS],
    verdict: Block,
    unsound: Mutex<Vec<usize>>,
}

impl Hierarchy {
    pub(super) async fn reduce_groups(
        &self,
        signature: &CallSignature<'_>,
        input: &Buffer,
        output: &Buffer,
        op: Op,
        root: Option<usize>,
    ) -> Result<()> {
        for group in input.pieces().chunk_by(|a, b| a.dtype == b.dtype) {
            let (first, last) = (&group[0], &group[group.len() - 1]);
            let (dtype, range) = (first.dtype, first.offset..last.offset + last.len);
            let flatly = |range: Range<usize>| async move {
                self.flat
                    .reduce(
                        signature,
                        &input.part(range.clone()),
                        &output.part(range),
                        op,
                        root,
                    )
                    .await
            };
            let is_mean = op == Op::Avg;
            if is_mean && !dtype.is_float() && !dtype.is_complex() {
                flatly(range).await?;
                continue;
            }
            let is_widened =
                dtype.is_float() && dtype.size() == 2 && !matches!(op, Op::Min | Op::Max);
            let wide = if is_widened { DType::Float32 } else { dtype };
            let needs_scratch = is_widened || root.is_some() || (is_mean && self.across.is_some());
            let step = window_for(range.len()) / wide.size() * dtype.size();
            let slot_bytes = if needs_scratch {
                range.len().min(step) / dtype.size() * wide.size()
            } else {
                0
            };
            let run = Run {
                at: self,
                signature,
                input,
                output,
                root,
                range: range.clone(),
                step,
                dtype,
                is_mean,
                wide,
                op: if is_mean { Op::Sum } else { op },
                scratch: Block::new((SLOTS + 1) * slot_bytes)?,
                slot_bytes,
                is_sound: Default::default(),
                verdict: Block::new(1)?,
                unsound: Mutex::default(),
            };
            pipeline(
                range.len().div_ceil(step),
                |window| run.up(window),
                |window| run.across(window),
                |window| run.down(window),
            )
            .await?;
            let unsound = std::mem::take(&mut *lock(&run.unsound));
            for window in unsound {
                flatly(run.window(window)).await?;
            }
        }
        Ok(())
    }
}

impl Run<'_> {
    fn window(&self, window: usize) -> Range<usize> {
        let start = self.range.start + window * self.step;
        start..self.range.end.min(start + self.step)
    }

    fn is_widened(&self) -> bool {
        self.wide != self.dtype
    }

    fn slot(&self, slot: usize) -> *mut u8 {
        self.scratch.data().wrapping_add(slot * self.slot_bytes)
    }

    /// A slot as a buffer with the pieces of a window.
    fn mirror(&self, window: usize, slot: usize) -> Buffer {
        let mut buffer = Buffer::default();
        for (_, piece) in self.input.within(self.window(window)) {
            // SAFETY: the pieces add up to a window, which fits a slot.
            unsafe { buffer.push(self.slot(slot).add(buffer.len()), piece.len, self.dtype) };
        }
        buffer
    }

    /// A slot as the wide values of a window.
    fn flat(&self, window: usize, slot: usize) -> Buffer {
        let bytes = self.window(window).len() / self.dtype.size() * self.wide.size();
        // SAFETY: a slot has that size.
        unsafe { Buffer::single(self.slot(slot), bytes, self.wide) }
    }

    /// Where a leader keeps a window's partial results.
    fn partial(&self, window: usize) -> Buffer {
        match self.slot_bytes {
            0 => self.output.part(self.window(window)),
            _ if self.is_widened() => self.flat(window, window % SLOTS),
            _ => self.mirror(window, window % SLOTS),
        }
    }

    fn converter(&self) -> Kernel {
        Kernel::new(self.dtype, Op::Sum).expect("floats have sums")
    }

    fn up(&self, window: usize) -> Work<'_> {
        Box::pin(async move {
            let range = self.window(window);
            let input = if self.is_widened() {
                for (_, piece) in self.input.within(range.clone()) {
                    // SAFETY: the spare slot holds a float32 for each 16-bit float of the window.
                    unsafe {
                        self.converter().widen(
                            piece.data,
                            self.slot(SLOTS).add(2 * (piece.offset - range.start)),
                            piece.len / 2,
                        )
                    };
                }
                self.flat(window, SLOTS)
            } else {
                self.input.part(range)
            };
            let output = self
                .at
                .across
                .as_ref()
                .map(|_| self.partial(window))
                .unwrap_or_default();
            self.at
                .locally(
                    self.at
                        .local
                        .reduce(self.signature, &input, &output, self.op, Some(0)),
                )
                .await
        })
    }

    fn across(&self, window: usize) -> Work<'_> {
        Box::pin(async move {
            let Some(across) = &self.at.across else {
                return Ok(());
            };
            // Every rank must learn whether a mean is to be done again.
            let host = self
                .root
                .filter(|_| !self.is_mean)
                .map(|root| self.at.hosts.of[root]);
            let (partial, nothing) = (self.partial(window), Buffer::default());
            let has_result = host.is_none_or(|host| host == self.at.hosts.of[self.at.rank]);
            self.at
                .between_hosts(across.reduce(
                    self.signature,
                    &partial,
                    if has_result { &partial } else { &nothing },
                    self.op,
                    host,
                ))
                .await?;
            if self.is_mean {
                // SAFETY: the slot holds that many bytes of sums, and is aligned for them.
                let is_sound = unsafe {
                    divide_sums(
                        self.wide,
                        self.slot(window % SLOTS),
                        partial.len(),
                        self.at.hosts.of.len(),
                    )
                };
                self.is_sound[window % SLOTS].store(is_sound, Relaxed);
            }
            Ok(())
        })
    }

    /// Tells the host's ranks whether the leaders' sums were finite.
    async fn share_verdict(&self, window: usize) -> Result<bool> {
        // SAFETY: the block has one byte, and only this stage uses it.
        let (verdict, nothing) = unsafe {
            self.verdict
                .data()
                .write(self.is_sound[window % SLOTS].load(Relaxed).into());
            (Buffer::of_block(&self.verdict, 0..1), Buffer::default())
        };
        let from = if self.at.across.is_some() {
            &verdict
        } else {
            &nothing
        };
        self.at
            .locally(self.at.local.broadcast(self.signature, from, &verdict, 0))
            .await?;
        // SAFETY: as above.
        Ok(unsafe { self.verdict.data().read() } != 0)
    }

    fn down(&self, window: usize) -> Work<'_> {
        Box::pin(async move {
            let Self { at, root, .. } = *self;
            if self.is_mean && !self.share_verdict(window).await? {
                lock(&self.unsound).push(window);
                return Ok(());
            } else if root.is_some_and(|root| at.hosts.of[root] != at.hosts.of[at.rank]) {
                return Ok(());
            }
            let range = self.window(window);
            let result = match at.across {
                None => Buffer::default(),
                Some(_) if self.is_widened() => {
                    // SAFETY: the slot holds a float32 for each element, and the spare one is free.
                    unsafe {
                        self.converter().narrow(
                            self.slot(window % SLOTS),
                            self.slot(SLOTS),
                            range.len() / 2,
                            1,
                        )
                    };
                    self.mirror(window, SLOTS)
                }
                Some(_) => self.partial(window),
            };
            let output = if root.is_none_or(|root| root == at.rank) {
                self.output.part(range)
            } else {
                self.mirror(window, SLOTS)
            };
            at.locally(at.local.broadcast(self.signature, &result, &output, 0))
                .await
        })
    }
}
