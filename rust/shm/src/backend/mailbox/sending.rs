//! The writing end of a ring.

use std::ops::Range;
use std::sync::atomic::{Ordering::Relaxed, Ordering::SeqCst};

use alcoll_core::{Buffer, Envelope, Result};

use super::{BURST, Claim, ENVELOPE, LENT, LOAN, Shm, Step};
use crate::pacing::Pacing;
use crate::protocol::{ring::Cursors, steps::Board};
use crate::segment::for_each_run;

/// Withdraws a loan, unless it is forgotten. A send can fail or be dropped while its rank stays in.
struct Withdrawal<'a>(&'a Cursors);

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        self.0.withdraw();
    }
}

impl Shm {
    #[inline(always)]
    fn claim_ring(&self, to: usize) -> Option<Claim<'_>> {
        let sending = &self.mailbox.channels[to].sending;
        (!sending.swap(true, SeqCst)).then(|| Claim(self, sending))
    }

    /// Free bytes in the ring. The reader's cursor is a cache miss, so it is looked at only if
    /// fewer than `wanted` are known.
    #[inline(always)]
    fn room(&self, to: usize, wanted: usize) -> usize {
        let room = &self.mailbox.channels[to].room;
        if room.load(Relaxed) < wanted {
            let (cursors, _, capacity) = self.group.segment.ring(self.group.rank, to);
            room.store(cursors.space(capacity).1, Relaxed);
        }
        room.load(Relaxed)
    }

    /// Commits `head` and `range` of `data`, for which there must be [`room`](Self::room). False if
    /// they are lost.
    #[inline(always)]
    fn put(&self, to: usize, head: &[u8], data: &Buffer, range: Range<usize>) -> bool {
        let (segment, channel) = (&self.group.segment, &self.mailbox.channels[to]);
        let (cursors, bytes, capacity) = segment.ring(self.group.rank, to);
        let left = channel
            .room
            .load(Relaxed)
            .checked_sub(head.len() + range.len());
        (channel.room).store(left.expect("the caller has found room"), Relaxed);
        let ring = (bytes, capacity);
        // SAFETY: the runs are free ring memory.
        let mut position = for_each_run(ring, cursors.end(), 0..head.len(), |part, run| unsafe {
            run.copy_from_nonoverlapping(head[part.start..].as_ptr(), part.len())
        });
        Pacing::write(&channel.pacing, range.len(), |stores| {
            // SAFETY: as above.
            let copy = |part, run| unsafe { data.read_with(stores, part, run) };
            position = for_each_run(ring, position, range, copy);
        });
        cursors.commit(position);
        self.group.wake(to);
        // A rank that leaves looks for messages afterwards, so one of us sees that this is lost.
        !segment.is_out(to) || cursors.space(capacity).1 == capacity
    }

    /// [`send_message`](Self::send_message), if the ring has room for all of it.
    #[inline]
    pub(crate) fn send_at_once(&self, to: usize, envelope: &Envelope, data: &Buffer) -> bool {
        let wanted = ENVELOPE + data.len();
        // The long way finds the receiver of a lost message gone, and so does not send it again.
        self.mailbox.channels[to].is_allocated.load(Relaxed)
            && !self.group.segment.is_out(to)
            && self.claim_ring(to).is_some_and(|_claim| {
                self.room(to, wanted) >= wanted
                    && self.put(to, &envelope.to_bytes(), data, 0..data.len())
            })
    }

    pub(super) async fn send_message(
        &self,
        to: usize,
        envelope: Envelope,
        data: &Buffer,
        lent_above: usize,
    ) -> Result<()> {
        let (segment, rank) = (&self.group.segment, self.group.rank);
        let is_allocated = &self.mailbox.channels[to].is_allocated;
        if !is_allocated.load(Relaxed) {
            segment.allocate_ring(rank, to)?;
            is_allocated.store(true, Relaxed);
        }
        let claim = || Ok(self.claim_ring(to).map_or(Step::Busy, Step::Done));
        let _claim = self.persist(to, claim).await?;
        if !(data.len() > lent_above && data.pieces().len() == 1 && self.direct.load(Relaxed)) {
            return self
                .stream(to, &envelope.to_bytes(), data, 0..data.len())
                .await;
        }
        match self.lend(to, envelope, data).await? {
            read if read == data.len() => Ok(()),
            read => self.stream(to, &[], data, read..data.len()).await,
        }
    }

    /// Puts `head` into the ring in one piece, and then `range` of `data`.
    async fn stream(
        &self,
        to: usize,
        mut head: &[u8],
        data: &Buffer,
        mut range: Range<usize>,
    ) -> Result<()> {
        let segment = &self.group.segment;
        self.persist(to, || {
            let room = self.room(to, head.len() + BURST.min(range.len()));
            if segment.is_out(to) {
                return Ok(Step::Blocked);
            } else if room < head.len().max(1) {
                // The peer may be stuck in a send of its own.
                self.take_unasked(to);
                return Ok(Step::Blocked);
            }
            let end = range.end.min(range.start + BURST.min(room - head.len()));
            if !self.put(to, std::mem::take(&mut head), data, range.start..end) {
                return Err(segment.trouble_with(to));
            }
            range.start = end;
            Ok(if range.is_empty() {
                Step::Done(())
            } else {
                Step::Moved
            })
        })
        .await
    }

    /// Has the receiver read `data`, which is one piece. Gives how many bytes it took that way.
    async fn lend(&self, to: usize, mut envelope: Envelope, data: &Buffer) -> Result<usize> {
        let (cursors, _, capacity) = self.group.segment.ring(self.group.rank, to);
        envelope.bytes |= LENT;
        let mut loan = [0; LOAN];
        loan[..ENVELOPE].copy_from_slice(&envelope.to_bytes());
        loan[ENVELOPE..].copy_from_slice(&data.pieces()[0].data.expose_provenance().to_ne_bytes());
        cursors.report_read(0);
        let withdrawal = Withdrawal(cursors);
        self.stream(to, &loan, data, 0..0).await?;
        let (mut read, mut has_waited) = (0, false);
        self.persist(to, || {
            // The peer may be stuck in a send of its own. A receive beside this send gets a poll
            // first, since it would spare that message a copy.
            let is_sought = self.mailbox.channels[to].seeking.load(Relaxed) > 0;
            if std::mem::replace(&mut has_waited, true) && !is_sought {
                self.take_unasked(to);
            }
            let is_returned = cursors.space(capacity).1 == capacity;
            let before = std::mem::replace(&mut read, cursors.reported_read());
            Ok(match read {
                _ if is_returned => Step::Done(read),
                _ if read > before => Step::Moved,
                _ => Step::Blocked,
            })
        })
        .await
        .inspect(|_| std::mem::forget(withdrawal))
    }
}
