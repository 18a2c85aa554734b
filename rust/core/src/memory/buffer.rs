//! The bytes that a backend moves: several tensors seen as one stream, without packing them.

use std::ops::Range;

use smallvec::SmallVec;

use crate::{Block, DType, poll};
use alcoll_kernels::copy::{Stores, copy};

/// How much one poll copies, so that signals and other communicators get their turn.
pub const STRIDE: usize = 1 << 20;

/// Contiguous memory within a [`Buffer`].
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// The first byte; it need not be aligned.
    pub data: *mut u8,
    /// Where the piece starts in the stream.
    pub offset: usize,
    /// Its size in bytes, never zero.
    pub len: usize,
    /// Its element type; `UInt8` for data that is only moved.
    pub dtype: DType,
}

// SAFETY: `Buffer::push` makes its caller vouch for the memory on any thread.
unsafe impl Send for Piece {}
// SAFETY: as above.
unsafe impl Sync for Piece {}

/// A stream of bytes scattered over [`Piece`]s.
///
/// In a buffer that is reduced, each piece starts at a multiple of its element size, so a cut at
/// a multiple of 16 never splits an element.
#[derive(Debug, Default)]
pub struct Buffer {
    pieces: SmallVec<[Piece; 1]>,
    len: usize,
}

impl Buffer {
    /// `len` bytes at `data`.
    ///
    /// # Safety
    /// As for [`push`](Self::push).
    #[inline(always)]
    pub unsafe fn single(data: *mut u8, len: usize, dtype: DType) -> Self {
        Self {
            pieces: SmallVec::from_buf_and_len(
                [Piece {
                    data,
                    offset: 0,
                    len,
                    dtype,
                }],
                (len > 0).into(),
            ),
            len,
        }
    }

    /// Appends `len` bytes at `data`.
    ///
    /// # Safety
    /// While the buffer is in use, the memory must stay valid, and writable if it is written.
    #[inline]
    pub unsafe fn push(&mut self, data: *mut u8, len: usize, dtype: DType) {
        if len > 0 {
            self.pieces.push(Piece {
                data,
                offset: self.len,
                len,
                dtype,
            });
            self.len += len;
        }
    }

    /// A part of a block.
    ///
    /// # Safety
    /// The block must outlive the buffer's use.
    pub unsafe fn of_block(block: &Block, range: Range<usize>) -> Self {
        assert!(range.end <= block.size());
        // SAFETY: the range lies in the block, which the caller keeps alive.
        unsafe { Self::single(block.data().add(range.start), range.len(), DType::UInt8) }
    }

    /// `range` of the stream, or as much of it as exists.
    pub fn part(&self, range: Range<usize>) -> Self {
        Self::of_pieces(self.within(range).map(|(_, piece)| piece))
    }

    /// Several streams, one after another.
    pub fn joined<'a>(buffers: impl IntoIterator<Item = &'a Self>) -> Self {
        Self::of_pieces(
            buffers
                .into_iter()
                .flat_map(|buffer| buffer.pieces.iter().copied()),
        )
    }

    fn of_pieces(pieces: impl Iterator<Item = Piece>) -> Self {
        let mut buffer = Self::default();
        // SAFETY: the pieces come from buffers, which core uses only within their call.
        pieces.for_each(|piece| unsafe { buffer.push(piece.data, piece.len, piece.dtype) });
        buffer
    }

    /// The total size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// All pieces, in stream order.
    #[inline]
    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// The pieces that cover `range`, trimmed to it, each with the index of its whole piece.
    #[inline]
    pub fn within(&self, range: Range<usize>) -> impl Iterator<Item = (usize, Piece)> {
        let first = if range.start == 0 {
            0
        } else {
            self.pieces
                .partition_point(|piece| piece.offset + piece.len <= range.start)
        };
        (first..)
            .zip(&self.pieces[first..])
            .map_while(move |(index, piece)| {
                let offset = piece.offset.max(range.start);
                let end = (piece.offset + piece.len).min(range.end);
                let data = piece.data.wrapping_add(offset - piece.offset);
                (offset < end).then(|| {
                    (
                        index,
                        Piece {
                            data,
                            offset,
                            len: end - offset,
                            ..*piece
                        },
                    )
                })
            })
    }

    /// Visits the memory of `range`, with each run's place in the range and its length.
    #[inline(always)]
    fn for_each_run(&self, range: Range<usize>, visit: impl Fn(*mut u8, usize, usize)) {
        let start = range.start;
        match self.pieces[..] {
            [piece] if start < piece.len.min(range.end) => visit(
                piece.data.wrapping_add(start),
                0,
                piece.len.min(range.end) - start,
            ),
            [] | [_] => (),
            _ => (self.within(range)).for_each(|(_, it)| visit(it.data, it.offset - start, it.len)),
        }
    }

    /// Copies `range` of the stream, or as much of it as exists, to `to`.
    ///
    /// # Safety
    /// `to` must be writable for that many bytes and lie outside the buffer.
    #[inline]
    pub unsafe fn read(&self, range: Range<usize>, to: *mut u8) {
        // SAFETY: passed on from the caller.
        unsafe { self.read_with(Stores::Cached, range, to) }
    }

    /// Adds a copy of the stream to `bytes`.
    #[inline]
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: that much room is reserved, and the copy fills it.
        unsafe {
            self.read(0..self.len, bytes.as_mut_ptr().add(bytes.len()));
            bytes.set_len(bytes.len() + self.len);
        }
    }

    /// [`read`](Self::read), with a choice of stores.
    ///
    /// # Safety
    /// As there.
    #[inline]
    pub unsafe fn read_with(&self, stores: Stores, range: Range<usize>, to: *mut u8) {
        // SAFETY: `push` vouches for the piece, and the caller for `to`.
        self.for_each_run(range, |run, skip, len| unsafe {
            copy(run, to.add(skip), len, stores)
        });
    }

    /// Fills `range` of the stream, or as much of it as exists, from `from`.
    ///
    /// # Safety
    /// `from` must be readable for that many bytes and lie outside the buffer.
    #[inline]
    pub unsafe fn write(&self, range: Range<usize>, from: *const u8) {
        // SAFETY: passed on from the caller.
        unsafe { self.write_with(Stores::Cached, range, from) }
    }

    /// [`write`](Self::write), with a choice of stores.
    ///
    /// # Safety
    /// As there.
    #[inline]
    pub unsafe fn write_with(&self, stores: Stores, range: Range<usize>, from: *const u8) {
        // SAFETY: `push` vouches for the piece, and the caller for `from`.
        self.for_each_run(range, |run, skip, len| unsafe {
            copy(from.add(skip), run, len, stores)
        });
    }

    /// Copies `range` from a buffer with the same pieces, except where they are the same memory.
    #[inline]
    pub fn copy_range(&self, source: &Self, range: Range<usize>) {
        for (index, piece) in self.within(range) {
            let from = &source.pieces[index];
            assert!(
                from.len == self.pieces[index].len,
                "buffers of different structure"
            );
            if from.data != self.pieces[index].data {
                let skip = piece.offset - self.pieces[index].offset;
                // SAFETY: `push` vouches for both pieces, they are equally long, and staging
                // has parted inputs from the outputs that overlap them.
                unsafe {
                    copy(
                        from.data.add(skip),
                        piece.data,
                        piece.len,
                        Stores::for_result(self.len),
                    )
                };
            }
        }
    }

    /// Whether the pieces of the two start at the same addresses.
    #[inline]
    pub fn is_same_memory(&self, other: &Self) -> bool {
        self.pieces
            .iter()
            .zip(&other.pieces)
            .all(|(ours, theirs)| ours.data == theirs.data)
    }

    /// Copies all of a buffer with the same pieces, a [`STRIDE`] at each poll.
    pub async fn copy_from(&self, source: &Self) {
        if self.is_same_memory(source) {
            return;
        }
        for start in (0..self.len).step_by(STRIDE) {
            if start > 0 {
                poll::pause().await;
            }
            self.copy_range(source, start..start + STRIDE);
        }
    }
}
