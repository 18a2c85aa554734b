//! The reading end of a ring.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

use alcoll_core::{BEYOND_CACHE, Block, Buffer, Envelope, Result, Stores, UNASKED_BYTES, lock};

use super::{BURST, Backlog, Buffered, Channel, Claim, ENVELOPE, LENT, LOAN, Shm, Step};
use crate::protocol::steps::Board;
use crate::segment::for_each_run;
use crate::{cores::Fit, direct};

const BURSTS_PER_POLL: usize = 16;

/// Counts a receive until it is dropped.
struct Seeking<'a>(&'a AtomicUsize);

impl<'a> Seeking<'a> {
    fn begin(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for Seeking<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Shm {
    /// The value `skip` bytes into the ring's content, if that has arrived.
    ///
    /// # Safety
    /// Any bits must make a `T`.
    #[inline(always)]
    unsafe fn look<T: Default>(&self, from: usize, skip: usize) -> Option<T> {
        let (cursors, bytes, capacity) = self.group.segment.ring(from, self.group.rank);
        let (position, available) = cursors.content();
        (available >= skip + size_of::<T>()).then(|| {
            let mut value = T::default();
            let (to, position) = (
                (&raw mut value).cast::<u8>(),
                position.wrapping_add(skip as u32),
            );
            // SAFETY: the runs are committed ring memory, and together as long as the value.
            for_each_run(
                (bytes, capacity),
                position,
                0..size_of::<T>(),
                |part, run| unsafe { run.copy_to_nonoverlapping(to.add(part.start), part.len()) },
            );
            value
        })
    }

    /// The envelope at the front of the ring as it is there. The ring must be between two messages.
    #[inline(always)]
    fn front(&self, from: usize) -> Option<Envelope> {
        // SAFETY: any bits make an envelope.
        unsafe { self.look(from, 0) }
    }

    /// The same as its sender made it.
    pub(super) fn peek(&self, from: usize) -> Option<Envelope> {
        self.front(from).map(|envelope| Envelope {
            bytes: envelope.bytes & !LENT,
            ..envelope
        })
    }

    /// Drops `skip` bytes that are there, then takes what has arrived of `range` into `into`, as
    /// far as that reaches. Gives how far it got. Only an envelope is ever skipped.
    fn drain(&self, from: usize, skip: usize, range: Range<usize>, into: &Buffer) -> usize {
        let borrowed = &self.mailbox.channels[from].borrowed;
        if skip > 0 && self.front(from).is_some_and(|it| it.bytes & LENT != 0) {
            // SAFETY: any bits make an address.
            let address = unsafe { self.look(from, ENVELOPE) };
            borrowed.store(address.expect("committed with its envelope"), Relaxed);
        }
        match borrowed.load(Relaxed) {
            0 => self.copy_out(from, skip, range, into),
            address => self.read_lent(from, address, range, into),
        }
    }

    #[inline(always)]
    fn copy_out(&self, from: usize, skip: usize, range: Range<usize>, into: &Buffer) -> usize {
        let (cursors, bytes, capacity) = self.group.segment.ring(from, self.group.rank);
        let (position, available) = cursors.content();
        let end = range.end.min(range.start + BURST.min(available - skip));
        if skip > 0 || end > range.start {
            let stores = Stores::for_result(into.len());
            // SAFETY: the runs are committed ring memory.
            let copy = |part, run: *mut u8| unsafe { into.write_with(stores, part, run) };
            let position = position.wrapping_add(skip as u32);
            self.release(
                from,
                for_each_run((bytes, capacity), position, range.start..end, copy),
            );
        }
        end
    }

    #[inline(always)]
    fn release(&self, from: usize, position: u32) {
        let (cursors, ..) = self.group.segment.ring(from, self.group.rank);
        cursors.release(position);
        self.group.wake(from);
        self.group.wake(self.group.rank);
    }

    /// Reads the next part of `range` from the sender's memory, and gives how far it got.
    fn read_lent(&self, from: usize, address: usize, range: Range<usize>, into: &Buffer) -> usize {
        let (segment, channels) = (&self.group.segment, &self.mailbox.channels);
        // With nothing to send, this rank gets a long message sooner if the sender shares the work.
        let prefers_ring = range.start == 0
            && range.end >= BEYOND_CACHE
            && self.group.fit == Fit::Roomy
            && !channels.iter().any(|channel| channel.sending.load(Relaxed));
        let part = range.start..range.end.min(range.start + direct::PORTION);
        let of_piece = |index: usize| address + into.pieces()[index].offset;
        let (cursors, ..) = segment.ring(from, self.group.rank);
        let is_gone = || cursors.is_withdrawn() || segment.is_out(from);
        let is_read = !prefers_ring
            && !is_gone()
            && direct::read(self.pids[from], into, part.clone(), of_piece);
        // The id of a sender that has died since may be another process's by now.
        if part.end == range.end && from != self.group.rank {
            segment.probe(from);
        }
        if is_gone() {
            return range.start;
        }
        let end = if is_read { part.end } else { part.start };
        cursors.report_read(end);
        if !is_read || end == range.end {
            channels[from].borrowed.store(0, Relaxed);
            self.release(from, cursors.content().0.wrapping_add(LOAN as u32));
        }
        end
    }

    /// [`receive_message`](Self::receive_message), if the message is next and soon all there.
    #[inline]
    pub(crate) fn receive_at_once(&self, from: usize, expected: &Envelope, into: &Buffer) -> bool {
        let channel = &self.mailbox.channels[from];
        let (cursors, ..) = self.group.segment.ring(from, self.group.rank);
        // Otherwise it may have been taken in already.
        if self.mailbox.buffered_bytes.load(Relaxed) == 0 {
            self.group.fit.wait_briefly(|| cursors.content().1 > 0);
        }
        let backlog = lock(&channel.backlog);
        let is_next = channel.is_free()
            && backlog.arriving.is_none()
            && backlog.complete.first(expected.tag).is_none()
            && into.len() <= BURST
            && cursors.content().1 >= ENVELOPE + into.len()
            && (self.front(from)).is_some_and(|it| it.tag == expected.tag && it.fits(expected));
        if is_next {
            self.copy_out(from, ENVELOPE, 0..into.len(), into);
        }
        is_next
    }

    /// Buffers more of the ring's content, taking on new messages that `admit` accepts.
    pub(super) fn buffer(
        &self,
        from: usize,
        backlog: &mut Backlog,
        admit: impl Fn(&Envelope) -> bool,
    ) -> Result<bool> {
        let mut skip = 0;
        if backlog.arriving.is_none() {
            let Some(envelope) = self.peek(from).filter(admit) else {
                return Ok(false);
            };
            backlog.arriving = Some(Buffered {
                envelope,
                data: Block::new(envelope.bytes as usize)?,
                filled: 0,
            });
            self.mailbox
                .buffered_bytes
                .fetch_add(ENVELOPE + envelope.bytes as usize, Relaxed);
            skip = ENVELOPE;
        }
        let last = backlog.arriving.as_mut().expect("just checked");
        let (before, size) = (last.filled, last.data.size());
        // SAFETY: the block outlives this statement.
        last.filled = self.drain(from, skip, before..size, &unsafe {
            Buffer::of_block(&last.data, 0..size)
        });
        let moved = skip > 0 || last.filled > before;
        if let Some(message) = backlog.arriving.take_if(|message| message.is_complete()) {
            backlog.complete.push(message.envelope.tag, message);
        }
        Ok(moved)
    }

    pub(super) fn has_room_for(&self, envelope: &Envelope) -> bool {
        self.mailbox.buffered_bytes.load(Relaxed) + envelope.bytes as usize <= UNASKED_BYTES
    }

    /// Buffers what `from` has sent, within the budget. Tells whether anything moved.
    pub(super) fn take_unasked(&self, from: usize) -> bool {
        let channel = &self.mailbox.channels[from];
        let admit = |envelope: &Envelope| self.has_room_for(envelope);
        let mut backlog = lock(&channel.backlog);
        // Without the memory to buffer a message, it waits for its receive.
        channel.is_free()
            && (0..BURSTS_PER_POLL)
                .take_while(|_| self.buffer(from, &mut backlog, admit).unwrap_or(false))
                .count()
                > 0
    }

    pub(super) async fn receive_message(
        &self,
        from: usize,
        expected: Envelope,
        into: &Buffer,
    ) -> Result<Envelope> {
        let Channel {
            receiving,
            torn,
            backlog,
            ..
        } = &self.mailbox.channels[from];
        let claim = || {
            receiving.store(true, SeqCst);
            Claim(self, receiving)
        };
        let find = || {
            let mut backlog = lock(backlog);
            if let Some(message) = backlog.take(expected.tag) {
                self.mailbox
                    .buffered_bytes
                    .fetch_sub(ENVELOPE + message.data.size(), Relaxed);
                return Ok(Step::Done((
                    message.envelope,
                    (!message.is_complete()).then(claim),
                    Some(message),
                )));
            } else if receiving.load(SeqCst) {
                return Ok(Step::Busy);
            } else if torn.load(SeqCst) {
                return Ok(Step::Blocked);
            } else if self.buffer(from, &mut backlog, |envelope| envelope.tag != expected.tag)? {
                return Ok(Step::Moved);
            }
            let next = backlog
                .arriving
                .is_none()
                .then(|| self.peek(from))
                .flatten();
            Ok(match next {
                Some(envelope) if envelope.tag == expected.tag => {
                    Step::Done((envelope, Some(claim()), None))
                }
                Some(_) => Step::Moved,
                None => Step::Blocked,
            })
        };
        let seeking = Seeking::begin(&self.mailbox.channels[from].seeking);
        let (envelope, claim, early) = self.persist(from, find).await?;
        drop(seeking);

        let nowhere = Buffer::default();
        let into = if envelope.fits(&expected) {
            into
        } else {
            &nowhere
        };
        let (mut skip, mut filled) = (ENVELOPE, 0);
        if let Some(early) = early {
            (skip, filled) = (0, early.filled);
            // SAFETY: the block holds that many bytes of the message.
            unsafe { into.write(0..filled, early.data.data()) };
        }
        if claim.is_some() {
            self.persist(from, || {
                let (before, skip) = (filled, std::mem::take(&mut skip));
                filled = self.drain(from, skip, before..envelope.bytes as usize, into);
                Ok(match filled {
                    _ if filled == envelope.bytes as usize => Step::Done(()),
                    _ if filled > before || skip > 0 => Step::Moved,
                    _ => Step::Blocked,
                })
            })
            .await
            .inspect_err(|_| torn.store(true, SeqCst))?;
        }
        Ok(envelope)
    }
}
