//! Shares one connection between the control plane's bytes and streams of tensor data.
//!
//! A segment is a head of 16 bytes and a body of at most [`SEGMENT`]. The head has a stream's number,
//! which is 0 for the control plane, and the body's length. With the top bit set there is no body, and
//! the length is *credit*: that many more bytes have found a receive.
//!
//! Data goes from its tensor to the socket, and from the socket to its receive. A sender may be
//! [`Stream::lead`] bytes ahead of its credit, which bounds what a receiver must keep. So a receiver can
//! always read on, and no stream holds up another.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};

use alcoll_control::words;
use alcoll_core::Buffer;
use smallvec::SmallVec;

#[cfg(test)]
mod fuzz;
mod state;

pub use state::Direction;
use state::{Queue, State};

const HEAD: usize = 16;
pub const SEGMENT: usize = 1 << 20;
/// The largest [`Stream::lead`].
pub const LEAD: usize = 4 << 20;
const CONTROL: u64 = 0;
const CREDIT: u64 = 1 << 63;
/// What one read takes in without knowing where it belongs.
const STAGING: usize = 4 << 10;
/// The most that an idle connection keeps allocated for each of its queues.
const KEPT: usize = 128 << 10;
const SLICES: usize = 256;

/// An ordered stream of bytes each way between two ranks.
#[derive(Clone, Copy)]
pub struct Stream {
    /// Not 0.
    pub id: u64,
    /// The same at both ends, and from 1 to [`LEAD`].
    pub lead: usize,
}

/// A body that is partly written or read.
#[derive(Clone, Copy, Default)]
struct Body {
    id: u64,
    left: usize,
}

#[derive(Default)]
pub struct Mux {
    streams: BTreeMap<u64, State>,
    /// In the order of the wire: bytes of our own, a body that is lent, and more bytes of our own.
    before: VecDeque<u8>,
    lent: Body,
    after: Vec<u8>,
    /// The streams that may have something to send, in turn.
    turns: VecDeque<u64>,
    /// Bytes since the connection began: those that have their place on the wire, and those written.
    committed: u64,
    written: u64,
    /// Where the control plane's segments end on the wire, with their lengths, and the sum of those.
    marks: VecDeque<(u64, usize)>,
    marked: usize,
    staged: Vec<u8>,
    unread: std::ops::Range<usize>,
    arriving: Body,
    /// Whether reading has stopped once for a receive that may be about to be posted.
    has_waited: bool,
    /// The control plane's bytes that have arrived.
    pub inbox: Vec<u8>,
}

fn garbled(text: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, text)
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(io::Error::new(
            ErrorKind::UnexpectedEof,
            "the connection was closed",
        )),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        other => other,
    }
}

impl Mux {
    fn commit(&mut self, bytes: &[u8]) {
        self.committed += bytes.len() as u64;
        match self.lent.left {
            0 => self.before.extend(bytes),
            _ => self.after.extend(bytes),
        }
    }

    fn commit_head(&mut self, id: u64, word: u64) {
        self.commit([id, word].map(u64::to_le_bytes).as_flattened());
    }

    /// Queues bytes of the control plane.
    pub fn push(&mut self, bytes: &[u8]) {
        for part in bytes.chunks(SEGMENT) {
            self.commit_head(CONTROL, part.len() as u64);
            self.commit(part);
            self.marks.push_back((self.committed, part.len()));
            self.marked += part.len();
        }
    }

    /// Queues a send or a receive, and gives the count of [`done`](Self::done) at which it ends.
    ///
    /// # Safety
    /// The memory must stay valid until then, or until the stream is [abandoned](Self::abandon).
    pub unsafe fn post(&mut self, stream: Stream, direction: Direction, data: &Buffer) -> u64 {
        let state = self.streams.entry(stream.id).or_default();
        state.lead = stream.lead as u64;
        let queue = state.queue(direction);
        if queue.is_abandoned {
            return u64::MAX;
        }
        queue.pieces.extend(data.pieces());
        queue.posted += data.len() as u64;
        let end = queue.posted;
        if direction == Direction::Send {
            self.give_turn(stream.id);
            return end;
        }
        while let (early @ [_, ..], _) = state.early.as_slices()
            && let filled @ 1.. = state.receives.fill(early)
        {
            state.early.drain(..filled);
        }
        if state.early.is_empty() {
            state.early.shrink_to(0);
        }
        // The rest of the lead covers what is not told yet.
        let credit = end - state.receives.credited;
        if credit > state.lead / 2 {
            state.receives.credited = end;
            self.commit_head(stream.id, CREDIT | credit);
        }
        end
    }

    fn give_turn(&mut self, id: u64) {
        if !self.turns.contains(&id) {
            self.turns.push_back(id);
        }
    }

    /// How many of a stream's bytes have been written, or have been put in their receives.
    pub fn done(&mut self, id: u64, direction: Direction) -> u64 {
        (self.streams.get_mut(&id)).map_or(0, |state| state.queue(direction).done)
    }

    /// A place on the wire that the first `count` bytes of a stream, which are written, do not pass.
    pub fn wire_end(&self, id: u64, count: u64) -> u64 {
        (self.streams.get(&id)).map_or(0, |state| state.wire_end - (state.sends.done - count))
    }

    /// Lets go of all memory in one direction of a stream, which stays unusable.
    pub fn abandon(&mut self, id: u64, direction: Direction) {
        let Some(state) = self.streams.get_mut(&id) else {
            return;
        };
        let queue = state.queue(direction);
        if direction == Direction::Send && self.lent.id == id {
            // Its head has promised these bytes.
            for (data, len) in queue.front(std::mem::take(&mut self.lent.left)) {
                // SAFETY: `post` vouches for the piece until this returns.
                self.before
                    .extend(unsafe { std::slice::from_raw_parts(data, len) });
            }
            self.before.extend(self.after.drain(..));
        }
        (queue.pieces, queue.posted, queue.is_abandoned) = (VecDeque::new(), queue.done, true);
    }

    /// For a stream that nobody will use again.
    pub fn forget(&mut self, id: u64) {
        self.abandon(id, Direction::Send);
        // A sender may yet use the credit of a receive that was given up.
        match self.streams.get(&id).map(|state| &state.receives) {
            Some(queue) if queue.done < queue.credited => self.abandon(id, Direction::Receive),
            _ => drop(self.streams.remove(&id)),
        }
    }

    /// How many bytes have been written so far.
    pub fn written(&self) -> u64 {
        self.written
    }

    /// How many of the control plane's last bytes are not among the first `sent` of the wire.
    pub fn backlog(&mut self, sent: u64) -> usize {
        while let Some(&(_, len)) = self.marks.front().filter(|(end, _)| *end <= sent) {
            self.marks.pop_front();
            self.marked -= len;
        }
        self.marked
    }

    /// Whether [`write`](Self::write) may have something to do.
    pub fn has_output(&self) -> bool {
        self.written < self.committed || !self.turns.is_empty()
    }

    fn begin_segment(&mut self) {
        while self.lent.left == 0
            && let Some(id) = self.turns.pop_front()
        {
            if let left @ 1.. = self.streams.get(&id).map_or(0, State::sendable) {
                self.commit_head(id, left as u64);
                self.committed += left as u64;
                self.lent = Body { id, left };
            }
        }
    }

    /// Writes once. Tells whether the socket may take more.
    pub fn write(&mut self, socket: &mut impl Write) -> io::Result<bool> {
        self.begin_segment();
        let (first, second) = self.before.as_slices();
        let state = self
            .streams
            .get_mut(&self.lent.id)
            .filter(|_| self.lent.left > 0);
        let mut slices = SmallVec::<[_; 4]>::from_slice(&[first, second].map(IoSlice::new));
        for (data, len) in state
            .iter()
            .flat_map(|it| it.sends.front(self.lent.left))
            .take(SLICES)
        {
            // SAFETY: `post` vouches for the piece, which only the system reads.
            slices.push(IoSlice::new(unsafe {
                std::slice::from_raw_parts(data, len)
            }));
        }
        let offered: usize = slices.iter().map(|slice| slice.len()).sum();
        let written = match offered {
            0 => return Ok(true),
            _ if offered == first.len() => unless_blocked(socket.write(first))?,
            _ => unless_blocked(socket.write_vectored(&slices))?,
        };
        drop(slices);
        self.written += written as u64;
        let own = self.before.drain(..written.min(self.before.len())).len();
        if let Some(state) = state {
            state.sends.advance(written - own);
            state.wire_end = self.written;
            self.lent.left -= written - own;
            if self.lent.left == 0 {
                if state.sendable() > 0 {
                    self.give_turn(self.lent.id);
                }
                self.before.extend(self.after.drain(..));
                self.after.shrink_to(KEPT);
            }
        }
        if self.before.is_empty() {
            // This also makes it one slice again.
            self.before.clear();
            self.before.shrink_to(KEPT);
        }
        Ok(written == offered)
    }

    /// Whether [`read`](Self::read) has left bytes for its next turn.
    pub fn has_staged(&self) -> bool {
        self.unread.len() >= if self.arriving.left == 0 { HEAD } else { 1 }
    }

    /// Reads about a segment, and stops once a body has filled all receives, so that whoever posted
    /// them can go on. Tells whether the socket may have more.
    pub fn read(&mut self, socket: &mut impl Read) -> io::Result<bool> {
        let (mut taken, mut has_more) = (0, true);
        while self.unstage()? && has_more && taken < SEGMENT {
            let was_data = self.arriving.left > 0 && self.arriving.id != CONTROL;
            let (len, offered) = self.read_once(socket)?;
            (taken, has_more) = (taken + len, len == offered);
            if was_data && self.arriving.left == 0 {
                taken = SEGMENT;
            }
        }
        Ok(has_more)
    }

    /// Deals out the staged bytes. Tells whether to read on.
    fn unstage(&mut self) -> io::Result<bool> {
        loop {
            let staged = &self.staged[self.unread.clone()];
            let Body { id, left } = self.arriving;
            if left == 0 {
                let Some([id, word]) = words(staged) else {
                    return Ok(true);
                };
                self.unread.start += HEAD;
                self.take_head(id, word)?;
                continue;
            }
            let body = &staged[..left.min(staged.len())];
            if id == CONTROL {
                self.inbox.extend(body);
            } else {
                let state = self.streams.entry(id).or_default();
                // To keep it would take a second copy.
                if state.receives.pieces.is_empty()
                    && !std::mem::replace(&mut self.has_waited, true)
                {
                    return Ok(false);
                }
                let filled = state.receives.fill(body);
                state.keep(&body[filled..]);
            }
            self.unread.start += body.len();
            self.arriving.left -= body.len();
            if self.unread.is_empty() {
                return Ok(true);
            }
        }
    }

    fn take_head(&mut self, id: u64, word: u64) -> io::Result<()> {
        if word & CREDIT != 0 && id != CONTROL {
            let sends = &mut self.streams.entry(id).or_default().sends;
            sends.credited = sends.credited.saturating_add(word & !CREDIT);
            self.give_turn(id);
            return Ok(());
        } else if word > SEGMENT as u64 {
            return Err(garbled("it sent a segment that is too long"));
        } else if let Some(state) = self.streams.get(&id) {
            let Queue { done, credited, .. } = state.receives;
            if done + state.early.len() as u64 + word > credited + LEAD as u64 {
                return Err(garbled("it sent more than it had credit for"));
            }
        }
        (self.arriving, self.has_waited) = (
            Body {
                id,
                left: word as usize,
            },
            false,
        );
        Ok(())
    }

    /// Reads the rest of a body straight to its place, and what follows to the staging area. Gives how
    /// much came, and how much had room.
    fn read_once(&mut self, socket: &mut impl Read) -> io::Result<(usize, usize)> {
        self.staged.resize(STAGING, 0);
        self.staged.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let (Body { id, left }, staging) = (self.arriving, &mut self.staged[self.unread.end..]);
        if left == 0 {
            let len = unless_blocked(socket.read(staging))?;
            self.unread.end += len;
            return Ok((len, staging.len()));
        }
        let state = self.streams.get_mut(&id);
        let is_posted = state
            .as_ref()
            .is_some_and(|it| !it.receives.pieces.is_empty());
        let mut slices = SmallVec::<[_; 4]>::new();
        let kept = self.inbox.len();
        if is_posted {
            for (data, len) in state
                .iter()
                .flat_map(|it| it.receives.front(left))
                .take(SLICES)
            {
                // SAFETY: `post` vouches for the piece, which only the system writes.
                slices.push(IoSliceMut::new(unsafe {
                    std::slice::from_raw_parts_mut(data, len)
                }));
            }
        } else {
            // Early data only passes through.
            self.inbox.resize(kept + left.min(KEPT), 0);
            slices.push(IoSliceMut::new(&mut self.inbox[kept..]));
        }
        let room: usize = slices.iter().map(|slice| slice.len()).sum();
        slices.extend((room == left).then(|| IoSliceMut::new(staging)));
        let offered = slices.iter().map(|slice| slice.len()).sum();
        let result = unless_blocked(socket.read_vectored(&mut slices));
        drop(slices);
        let len = *result.as_ref().unwrap_or(&0);
        let of_body = len.min(room);
        self.unread.end += len - of_body;
        self.arriving.left -= of_body;
        self.inbox
            .truncate(kept + if is_posted { 0 } else { of_body });
        match state {
            Some(state) if is_posted => state.receives.advance(of_body),
            Some(state) => {
                state.keep(&self.inbox[kept..]);
                self.inbox.truncate(kept);
            }
            None => (),
        }
        result.map(|len| (len, offered))
    }

    /// For when the control plane has taken the inbox.
    pub fn clear_inbox(&mut self) {
        self.inbox.clear();
        self.inbox.shrink_to(KEPT);
    }
}
