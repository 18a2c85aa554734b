//! What ranks have told each other so far in an agreement.

use smallvec::{SmallVec, smallvec};

use crate::frame::{self, Garbled};
use crate::transport::Mark;

/// The notes that are not empty, each behind its rank and its length, nearest rank first.
#[derive(Default)]
pub struct Notes(pub Vec<u8>);

/// A rank and a length.
const HEAD: usize = 8;

impl Notes {
    /// The note that `write` appends, with room for those that are `expected` to join it.
    pub fn of(rank: usize, expected: usize, write: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = Vec::with_capacity(expected + 8 * HEAD);
        bytes.extend([0; HEAD]);
        write(&mut bytes);
        let len = bytes.len() - HEAD;
        let head = [rank as u32, len as u32].map(u32::to_le_bytes);
        bytes[..HEAD].copy_from_slice(head.as_flattened());
        bytes.truncate(if len == 0 { 0 } else { HEAD + len });
        Self(bytes)
    }

    /// Takes the first note off `packed`.
    fn next<'a>(packed: &mut &'a [u8]) -> Result<(usize, &'a [u8]), Garbled> {
        let rank = u32::from_le_bytes(frame::take(packed)?) as usize;
        let len = u32::from_le_bytes(frame::take(packed)?) as usize;
        Ok((rank, packed.split_off(..len).ok_or(Garbled)?))
    }

    /// The first notes, for as long as their ranks are `wanted`.
    pub fn prefix(&self, wanted: impl Fn(usize) -> bool) -> &[u8] {
        let (mut rest, mut len) = (&self.0[..], 0);
        while Self::next(&mut rest).is_ok_and(|(rank, _)| wanted(rank)) {
            len = self.0.len() - rest.len();
        }
        &self.0[..len]
    }

    pub fn by_rank(&self, size: usize) -> SmallVec<[&[u8]; 8]> {
        let (mut notes, mut rest): (SmallVec<_>, _) = (smallvec![&[][..]; size], &self.0[..]);
        while let Ok((rank, note)) = Self::next(&mut rest) {
            notes
                .get_mut(rank)
                .into_iter()
                .for_each(|place| *place = note);
        }
        notes
    }
}

/// One rank's part in an allgather.
pub struct Gather {
    pub word: u64,
    pub notes: Notes,
    /// Twice the rounds that are over, and one more while the next one's frame is out.
    pub moves: usize,
    pub unsent: Vec<(usize, Mark)>,
}

impl Gather {
    pub fn new(word: u64, notes: Notes) -> Self {
        Self {
            word,
            notes,
            moves: 0,
            unsent: Vec::new(),
        }
    }
}
