//! Point-to-point messages, streamed through one ring for each pair of ranks.
//!
//! A receive reads its message straight from the ring. Messages that are in its way, and those
//! whose senders would otherwise stay blocked, are buffered in this process's own memory.
//!
//! A long message is *lent*: the ring has only its envelope and address,
//! which stay there while the receiver reads the sender's memory. Whatever it has not read when it
//! frees them then follows through the ring.

mod receiving;
mod sending;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst, fence};

use alcoll_control::Unexpected;
use alcoll_core::{Block, Buffer, Envelope, Messages, Result, Work, lock, poll};

use super::Shm;
use crate::pacing::Pacing;
use crate::protocol::steps::Board;

/// The most that one poll moves, so that the writer's copy overlaps the reader's.
const BURST: usize = 64 << 10;

const ENVELOPE: usize = size_of::<Envelope>();

/// What a lent message takes in the ring, and the bit that marks its envelope's length there.
const LOAN: usize = ENVELOPE + size_of::<usize>();
const LENT: u64 = 1 << 63;

/// This rank's side of the two rings that it shares with one peer.
#[derive(Default)]
pub struct Channel {
    /// Set while a message is going out, and while a receive is reading its own from the ring.
    sending: AtomicBool,
    receiving: AtomicBool,
    /// How many receives are looking for their message, and so buffer whatever is in its way.
    seeking: AtomicUsize,
    /// Set when a receive ended in the middle of its message, so the ring makes no more sense.
    torn: AtomicBool,
    /// The address of the lent message that is being read, or 0.
    borrowed: AtomicUsize,
    /// How many bytes of the outgoing ring are known to be free.
    room: AtomicUsize,
    /// Whether the outgoing ring has its memory.
    is_allocated: AtomicBool,
    backlog: Mutex<Backlog>,
    pacing: Mutex<Pacing>,
}

impl Channel {
    /// Whether the holder of the backlog's lock may read the incoming ring.
    #[inline]
    fn is_free(&self) -> bool {
        !self.receiving.load(SeqCst) && !self.torn.load(SeqCst)
    }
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
}

impl Messages for Shm {
    fn send<'a>(&'a self, to: usize, envelope: Envelope, data: &'a Buffer) -> Work<'a> {
        // A send that overflows the ring waits for its receiver on either way.
        let (.., capacity) = self.group.segment.ring(self.group.rank, to);
        Box::pin(self.send_message(to, envelope, data, BURST.max(capacity)))
    }

    // This rank has a message of its own to copy, so it cannot share the work of this one for free.
    fn send_beside_receive<'a>(
        &'a self,
        to: usize,
        envelope: Envelope,
        data: &'a Buffer,
    ) -> Work<'a> {
        Box::pin(self.send_message(to, envelope, data, BURST))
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
        let is_free = channel.is_free();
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
            let is_free = channel.is_free();
            if is_free && backlog.arriving.is_none() {
                messages.extend(self.peek(from).map(|envelope| (from, envelope)));
            }
        }
        messages
    }

    fn has_no_room_for(&self, from: usize) -> bool {
        let channel = &self.mailbox.channels[from];
        let backlog = lock(&channel.backlog);
        let is_free = channel.is_free();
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
