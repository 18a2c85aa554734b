//! Small calls, whose data travels with their signatures, so that the comparison costs no exchange.
//!
//! Every rank gets every note, and folds the operands in rank order.

use alcoll_core::reduce::Kernel;
use alcoll_core::{Buffer, CallSignature, Op, Result, Sends};
use smallvec::SmallVec;

use crate::frame::Garbled;
use crate::member::Member;
use crate::notes::Notes;

impl Member {
    /// Reduces all ranks' `inputs`, one after another. `output` gets the part from `start` on.
    pub async fn reduce_inline(
        &self,
        signature: &CallSignature<'_>,
        inputs: &[Buffer],
        (output, start): (&Buffer, usize),
        op: Op,
    ) -> Result<()> {
        let len = inputs.iter().map(Buffer::len).sum();
        let notes = self.agree(signature, operands(self, inputs)).await?;
        fold(&notes, self.size(), len, (output, start), op).or_else(|rank| Garbled.by(rank))
    }

    pub async fn broadcast_inline(
        &self,
        signature: &CallSignature<'_>,
        input: &Buffer,
        output: &Buffer,
        root: usize,
    ) -> Result<()> {
        let own = Notes::of(self.rank, output.len(), |note| input.append_to(note));
        let notes = self.agree(signature, own).await?;
        if self.rank == root {
            output.copy_from(input).await;
            return Ok(());
        }
        fill(output, notes.by_rank(self.size())[root]).or_else(|garbled| garbled.by(root))
    }
}

/// This rank's note in a reduction.
#[inline]
pub fn operands(member: &Member, inputs: &[Buffer]) -> Notes {
    let len: usize = inputs.iter().map(Buffer::len).sum();
    Notes::of(member.rank, len * member.size(), |note| {
        inputs.iter().for_each(|input| input.append_to(note))
    })
}

/// Fails, with nothing written, with a rank whose note is not `len` bytes long.
#[inline]
pub fn fold(
    notes: &Notes,
    size: usize,
    len: usize,
    (output, start): (&Buffer, usize),
    op: Op,
) -> Result<(), usize> {
    let operands = notes.by_rank(size);
    (operands.iter().position(|operand| operand.len() != len)).map_or(Ok(()), Err)?;
    for piece in output.pieces() {
        let kernel = Kernel::new(piece.dtype, op).expect("core has checked the op");
        let sources: SmallVec<[_; 8]> = (operands.iter())
            .map(|operand| operand[start + piece.offset..][..piece.len].as_ptr())
            .collect();
        let count = piece.len >> piece.dtype.size().ilog2();
        // SAFETY: each source was cut to the piece's length, and lies in memory of our own.
        unsafe { kernel.fold(&sources, piece.data, std::ptr::null_mut(), count) };
    }
    Ok(())
}

pub fn fill(buffer: &Buffer, bytes: &[u8]) -> Result<(), Garbled> {
    let bytes = bytes.get(..buffer.len()).ok_or(Garbled)?;
    // SAFETY: the bytes have the buffer's length, and lie in memory of our own.
    unsafe { buffer.write(0..bytes.len(), bytes.as_ptr()) };
    Ok(())
}

/// What a rank sends in an exchange. It follows the call's own note: any inline data, and a word.
pub struct Offer<'a> {
    /// The most bytes for one rank.
    pub longest: usize,
    flags: usize,
    data: &'a [u8],
}

impl<'a> Offer<'a> {
    const ONE_PIECE: usize = 1;
    const TO_ALL: usize = 2;
    /// Inline data then has the longest part's room for each rank.
    const TO_EACH: usize = 4;
    const INLINE: usize = 8;
    const FLAGS: usize = 16;

    /// Takes the data along if that is at most `limit` bytes.
    pub fn write(sends: &Sends, size: usize, limit: usize, note: &mut Vec<u8>) {
        let (parts, mut flags) = match sends {
            Sends::Nothing => (&[][..], 0),
            Sends::ToAll(data) => {
                let is_simple = data.pieces().len() == 1;
                let flags = Self::TO_ALL | if is_simple { Self::ONE_PIECE } else { 0 };
                (std::slice::from_ref(data), flags)
            }
            Sends::ToOne(_, data) => (std::slice::from_ref(data), 0),
            Sends::ToEach(all) => (&all[..size], Self::TO_EACH),
        };
        let longest = parts.iter().map(Buffer::len).max().unwrap_or(0);
        if longest.saturating_mul(parts.len()) <= limit {
            flags |= Self::INLINE;
            for part in parts {
                part.append_to(note);
                note.resize(note.len() + longest - part.len(), 0);
            }
        }
        note.extend((longest * Self::FLAGS + flags).to_le_bytes());
    }

    /// Takes it off the end of `note`.
    pub fn read(note: &mut &'a [u8], size: usize) -> Result<Self, Garbled> {
        let (rest, word) = note.split_last_chunk().ok_or(Garbled)?;
        let word = usize::from_le_bytes(*word);
        let mut offer = Self {
            longest: word / Self::FLAGS,
            flags: word % Self::FLAGS,
            data: &[],
        };
        let parts = if offer.has(Self::TO_EACH) { size } else { 1 };
        let len = (offer.longest).saturating_mul(parts * usize::from(offer.is_inline()));
        (*note, offer.data) = rest.split_at(rest.len().checked_sub(len).ok_or(Garbled)?);
        Ok(offer)
    }

    fn has(&self, flag: usize) -> bool {
        self.flags & flag != 0
    }

    pub fn is_inline(&self) -> bool {
        self.has(Self::INLINE)
    }

    pub fn is_to_all(&self) -> bool {
        self.has(Self::TO_ALL)
    }

    pub fn is_one_piece(&self) -> bool {
        self.has(Self::ONE_PIECE)
    }

    /// Gives `rank` its part of the inline data.
    pub fn deliver(&self, rank: usize, place: &Buffer) -> Result<(), Garbled> {
        let skipped = if self.has(Self::TO_EACH) { rank } else { 0 };
        fill(place, &self.data[skipped * self.longest..])
    }
}
