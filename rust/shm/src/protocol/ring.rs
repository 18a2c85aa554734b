//! The cursors of a byte ring with one writer and one reader. They count bytes and wrap.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::{AtomicU32, AtomicU64, fence};

#[derive(Default)]
#[repr(C, align(128))]
struct Cursor(AtomicU32, AtomicU64);

#[derive(Default)]
#[repr(C)]
pub struct Cursors {
    written: Cursor,
    read: Cursor,
}

impl Cursors {
    /// Moves both cursors of an unused ring.
    pub fn start_at(&self, position: u32) {
        self.written.0.store(position, Relaxed);
        self.read.0.store(position, Relaxed);
    }

    /// For the writer: where to write.
    #[inline]
    pub fn end(&self) -> u32 {
        self.written.0.load(Relaxed)
    }

    /// Says how much of a message that takes another way has been read. The writer resets it before
    /// it commits that message's place in the ring, and has the final count once that is freed.
    pub fn report_read(&self, bytes: usize) {
        self.read.1.store(bytes as u64, Relaxed);
    }

    /// For a writer that stops waiting for such a message to be read, before it lets go of it.
    pub fn withdraw(&self) {
        self.written.1.store(1, Relaxed);
        fence(SeqCst);
    }

    /// For the reader: whether what it has just read may have been let go of.
    pub fn is_withdrawn(&self) -> bool {
        fence(SeqCst);
        self.written.1.load(Relaxed) != 0
    }

    pub fn reported_read(&self) -> usize {
        self.read.1.load(Relaxed) as usize
    }

    /// For the writer: where to write, and how many bytes are free.
    #[inline]
    pub fn space(&self, capacity: usize) -> (u32, usize) {
        let written = self.end();
        (
            written,
            capacity - written.wrapping_sub(self.read.0.load(Acquire)) as usize,
        )
    }

    /// For the reader: where to read, and how many bytes are there.
    #[inline]
    pub fn content(&self) -> (u32, usize) {
        let read = self.read.0.load(Relaxed);
        (
            read,
            self.written.0.load(Acquire).wrapping_sub(read) as usize,
        )
    }

    /// Hands over the bytes before `position`. The reader may be woken next.
    #[inline]
    pub fn commit(&self, position: u32) {
        self.written.0.store(position, Release);
        fence(SeqCst);
    }

    /// Frees the bytes before `position`. The writer may be woken next.
    #[inline]
    pub fn release(&self, position: u32) {
        self.read.0.store(position, Release);
        fence(SeqCst);
    }
}
