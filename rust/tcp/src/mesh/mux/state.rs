//! What one end knows about a stream.

use std::collections::VecDeque;

use alcoll_core::Piece;

use super::SEGMENT;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Send,
    Receive,
}

/// The memory that is posted in one direction of a stream.
#[derive(Default)]
pub struct Queue {
    pub pieces: VecDeque<Piece>,
    /// Bytes since the stream began.
    pub posted: u64,
    pub done: u64,
    /// Those that the sender has credit for.
    pub credited: u64,
    pub is_abandoned: bool,
}

impl Queue {
    /// The first `len` bytes.
    pub fn front(&self, mut len: usize) -> impl Iterator<Item = (*mut u8, usize)> {
        self.pieces.iter().map_while(move |piece| {
            let part = piece.len.min(len);
            len -= part;
            (part > 0).then_some((piece.data, part))
        })
    }

    pub fn advance(&mut self, mut len: usize) {
        self.done += len as u64;
        while let Some(first) = self.pieces.front_mut().filter(|_| len > 0) {
            let part = first.len.min(len);
            (first.data, first.len) = (first.data.wrapping_add(part), first.len - part);
            len -= part;
            if first.len == 0 {
                self.pieces.pop_front();
            }
        }
    }

    /// Copies as much as is posted, and says how much that is.
    pub fn fill(&mut self, bytes: &[u8]) -> usize {
        let mut filled = 0;
        for (data, len) in self.front(bytes.len()) {
            // SAFETY: `Mux::post` vouches for the piece, and the bytes are our own.
            unsafe { data.copy_from_nonoverlapping(bytes[filled..][..len].as_ptr(), len) };
            filled += len;
        }
        self.advance(filled);
        filled
    }
}

#[derive(Default)]
pub struct State {
    pub lead: u64,
    pub sends: Queue,
    pub receives: Queue,
    /// What has come before its receive. There is none while one is posted.
    pub early: VecDeque<u8>,
    /// Where the last byte that was written is on the wire.
    pub wire_end: u64,
}

impl State {
    pub fn keep(&mut self, bytes: &[u8]) {
        if !self.receives.is_abandoned {
            self.early.extend(bytes);
        }
    }

    pub fn queue(&mut self, direction: Direction) -> &mut Queue {
        match direction {
            Direction::Send => &mut self.sends,
            Direction::Receive => &mut self.receives,
        }
    }

    pub fn sendable(&self) -> usize {
        let Queue {
            posted,
            done,
            credited,
            ..
        } = self.sends;
        (posted.min(credited.saturating_add(self.lead)) - done).min(SEGMENT as u64) as usize
    }
}
