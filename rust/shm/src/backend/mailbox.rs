//! Point-to-point messages, streamed through one ring for each pair of ranks.
//!
//! A receive reads its message straight from the ring. Messages that are in its way, and those
//! whose senders would otherwise stay blocked, are buffered in this process's own memory.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst, fence};

use alcoll_control::Unexpected;
use alcoll_core::{Block, Buffer, Envelope, Messages, Result, UNASKED_BYTES, Work, lock, poll};

use super::Shm;
use crate::pacing::Pacing;
use crate::protocol::steps::Board;
use crate::segment::for_each_run;

/// The most that one poll moves, so that the writer's copy overlaps the reader's.
const BURST: usize = 64 << 10;

const BURSTS_PER_POLL: usize = 16;

const ENVELOPE: usize = size_of::<Envelope>();

/// This rank's side of the two rings that it shares with one peer.
#[derive(Default)]
pub struct Channel {
    /// Set while a message is going out, and while a receive is reading its own from the ring.
    sending: AtomicBool,
    receiving: AtomicBool,
    /// Set when a receive ended in the middle of its message, so the ring makes no more sense.
    torn: AtomicBool,
    /// Whether the outgoing ring has its memory.
    is_allocated: AtomicBool,
    backlog: Mutex<Backlog>,
    pacing: Mutex<Pacing>,
}

#[derive(Default)]
struct Backlog {
    complete: Unexpected<Buffered>,
    /// The message whose rest is next in the ring.
    arriving: Option<Buffered>,
}

impl Backlog {
    fn take(&mut self, tag: u64) -> Option<Buffered> {
        (self.complete.take(tag))
            .or_else(|| self.arriving.take_if(|message| message.envelope.tag == tag))
    }
}

struct Buffered {
    envelope: Envelope,
    data: Block,
    filled: usize,
}

impl Buffered {
    fn is_complete(&self) -> bool {
        self.filled == self.data.size()
    }
}

pub struct Mailbox {
    channels: Vec<Channel>,
    buffered_bytes: AtomicUsize,
}

impl Mailbox {
    pub fn new(size: usize) -> Self {
        Self {
            channels: (0..size).map(|_| Channel::default()).collect(),
            buffered_bytes: 0.into(),
        }
    }
}

/// How an attempt to move a message went.
enum Step<T> {
    Done(T),
    Moved,
    /// Another call of this process is using the ring.
    Busy,
    Blocked,
}

/// The use of a ring, until dropped.
struct Claim<'a>(&'a Shm, &'a AtomicBool);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.1.store(false, SeqCst);
        fence(SeqCst);
        self.0.group.wake(self.0.group.rank);
    }
}

impl Shm {
    /// Repeats `attempt` until it is done, or is blocked on a peer that is out.
    async fn persist<T>(
        &self,
        peer: usize,
        mut attempt: impl FnMut() -> Result<Step<T>>,
    ) -> Result<T> {
        let segment = &self.group.segment;
        poll::until(|cx| {
            if cx.is_audit() {
                cx.awaits([peer]);
                if peer != self.group.rank {
                    segment.probe(peer);
                }
            }
            // Looked at first, so that all that the peer sent before it left is seen below.
            let out = segment.is_out(peer);
            match attempt() {
                Ok(Step::Done(value)) => return Some(Ok(value)),
                Ok(Step::Blocked) if out => return Some(Err(segment.trouble_with(peer))),
                Ok(Step::Moved) => cx.progress(),
                Ok(Step::Busy | Step::Blocked) => (),
                Err(error) => return Some(Err(error)),
            }
            None
        })
        .await
    }

    async fn send_message(&self, to: usize, envelope: Envelope, data: &Buffer) -> Result<()> {
        let group = &self.group;
        let Channel {
            sending,
            pacing,
            is_allocated,
            ..
        } = &self.mailbox.channels[to];
        if !is_allocated.load(Relaxed) {
            group.segment.allocate_ring(group.rank, to)?;
            is_allocated.store(true, Relaxed);
        }
        let claim = || {
            Ok(if sending.swap(true, SeqCst) {
                Step::Busy
            } else {
                Step::Done(Claim(self, sending))
            })
        };
        let _claim = self.persist(to, claim).await?;
        let mut sent = None;
        self.persist(to, || {
            let (cursors, bytes, capacity) = group.segment.ring(group.rank, to);
            let (mut position, space) = cursors.space(capacity);
            let head = if sent.is_none() { ENVELOPE } else { 0 };
            if group.segment.is_out(to) {
                return Ok(Step::Blocked);
            } else if space < head.max(1) {
                // The peer may be stuck in a send of its own.
                self.take_unasked(to);
                return Ok(Step::Blocked);
            }
            // SAFETY: the runs are free ring memory, and an envelope has no padding.
            position = for_each_run((bytes, capacity), position, 0..head, |part, run| unsafe {
                run.copy_from_nonoverlapping(
                    (&raw const envelope).cast::<u8>().add(part.start),
                    part.len(),
                );
            });
            let start = sent.unwrap_or(0);
            let end = data.len().min(start + BURST.min(space - head));
            Pacing::write(pacing, end - start, |stores| {
                // SAFETY: the runs are free ring memory.
                position = for_each_run(
                    (bytes, capacity),
                    position,
                    start..end,
                    |part, run| unsafe { data.read_with(stores, part, run) },
                );
            });
            cursors.commit(position);
            group.wake(to);
            sent = Some(end);
            // A rank that leaves looks for messages afterwards, so one of us sees that this is lost.
            if group.segment.is_out(to) && cursors.space(capacity).1 < capacity {
                return Err(group.segment.trouble_with(to));
            }
            Ok(if end == data.len() {
                Step::Done(())
            } else {
                Step::Moved
            })
        })
        .await
    }

    /// The envelope at the front of the ring. The ring must be between two messages.
    fn peek(&self, from: usize) -> Option<Envelope> {
        let (cursors, bytes, capacity) = self.group.segment.ring(from, self.group.rank);
        let (position, available) = cursors.content();
        let mut envelope = Envelope::default();
        (available >= ENVELOPE).then(|| {
            // SAFETY: the runs are committed ring memory, and any bits make an envelope.
            for_each_run(
                (bytes, capacity),
                position,
                0..ENVELOPE,
                |part, run| unsafe {
                    run.copy_to_nonoverlapping(
                        (&raw mut envelope).cast::<u8>().add(part.start),
                        part.len(),
                    );
                },
            );
            envelope
        })
    }

    /// Drops `skip` bytes that are there, then takes what has arrived of `range` into `into`, as
    /// far as that reaches. Gives how far it got.
    fn drain(&self, from: usize, skip: usize, range: Range<usize>, into: &Buffer) -> usize {
        let (cursors, bytes, capacity) = self.group.segment.ring(from, self.group.rank);
        let (position, available) = cursors.content();
        let end = range.end.min(range.start + BURST.min(available - skip));
        if skip > 0 || end > range.start {
            let position = position.wrapping_add(skip as u32);
            // SAFETY: the runs are committed ring memory.
            cursors.release(for_each_run(
                (bytes, capacity),
                position,
                range.start..end,
                |part, run| unsafe { into.write(part, run) },
            ));
            self.group.wake(from);
            self.group.wake(self.group.rank);
        }
        end
    }

    /// Buffers more of the ring's content, taking on new messages that `admit` accepts.
    fn buffer(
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

    fn has_room_for(&self, envelope: &Envelope) -> bool {
        self.mailbox.buffered_bytes.load(Relaxed) + envelope.bytes as usize <= UNASKED_BYTES
    }

    /// Buffers what `from` has sent, within the budget. Tells whether anything moved.
    fn take_unasked(&self, from: usize) -> bool {
        let channel = &self.mailbox.channels[from];
        let admit = |envelope: &Envelope| self.has_room_for(envelope);
        let mut backlog = lock(&channel.backlog);
        let free = !channel.receiving.load(SeqCst) && !channel.torn.load(SeqCst);
        // Without the memory to buffer a message, it waits for its receive.
        free && (0..BURSTS_PER_POLL)
            .take_while(|_| self.buffer(from, &mut backlog, admit).unwrap_or(false))
            .count()
            > 0
    }

    async fn receive_message(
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
        let (envelope, claim, early) = self.persist(from, find).await?;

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

impl Messages for Shm {
    fn send<'a>(&'a self, to: usize, envelope: Envelope, data: &'a Buffer) -> Work<'a> {
        Box::pin(self.send_message(to, envelope, data))
    }

    fn receive<'a>(
        &'a self,
        from: usize,
        expected: Envelope,
        into: &'a Buffer,
    ) -> Work<'a, Envelope> {
        Box::pin(self.receive_message(from, expected, into))
    }

    fn has_begun(&self, from: usize, tag: u64) -> bool {
        let channel = &self.mailbox.channels[from];
        let mut backlog = lock(&channel.backlog);
        let is_free = !channel.receiving.load(SeqCst) && !channel.torn.load(SeqCst);
        // Like a receive, this buffers whatever is in the way.
        let is_other = |envelope: &Envelope| envelope.tag != tag;
        while is_free
            && backlog.complete.first(tag).is_none()
            && self.buffer(from, &mut backlog, is_other).unwrap_or(false)
        {}
        let next = match &backlog.arriving {
            Some(message) => Some(message.envelope),
            None => is_free.then(|| self.peek(from)).flatten(),
        };
        backlog.complete.first(tag).is_some() || next.is_some_and(|next| next.tag == tag)
    }

    fn unreceived(&self) -> Vec<(usize, Envelope)> {
        let mut messages = Vec::new();
        for (from, channel) in self.mailbox.channels.iter().enumerate() {
            self.take_unasked(from);
            let backlog = lock(&channel.backlog);
            let all = backlog.complete.iter().chain(&backlog.arriving);
            messages.extend(all.map(|message| (from, message.envelope)));
            let is_free = !channel.receiving.load(SeqCst) && !channel.torn.load(SeqCst);
            if is_free && backlog.arriving.is_none() {
                messages.extend(self.peek(from).map(|envelope| (from, envelope)));
            }
        }
        messages
    }

    fn has_no_room_for(&self, from: usize) -> bool {
        let channel = &self.mailbox.channels[from];
        let backlog = lock(&channel.backlog);
        let is_free = !channel.receiving.load(SeqCst) && !channel.torn.load(SeqCst);
        is_free
            && backlog.arriving.is_none()
            && self
                .peek(from)
                .is_some_and(|next| !self.has_room_for(&next))
    }

    fn relieve(&self) -> bool {
        (0..self.group.size)
            .filter(|&from| self.take_unasked(from))
            .count()
            > 0
    }
}
