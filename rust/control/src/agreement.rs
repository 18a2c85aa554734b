//! Compares a call across ranks, and gives each rank the notes of all.
//!
//! This is Bruck's allgather. In the round with distance d, a rank sends what it knows to the rank d
//! places after it, so ceil(log2 N) frames from each rank bring every note everywhere. A word rides
//! along, and becomes 0 wherever two differ. Empty notes take no bytes.
//!
//! Where N is a power of two, ranks swap in pairs instead. With each host's ranks side by side, the
//! first rounds then stay on the hosts, and acknowledgements ride on the replies.

use alcoll_core::{CallSignature, Error, ErrorKind, Result, bail, poll};
use smallvec::{SmallVec, smallvec};

use crate::frame::{self, Garbled, Kind};
use crate::member::Member;
use crate::membership::{distances, partner};

/// The notes that are not empty, each behind its rank and its length, nearest rank first.
#[derive(Default)]
pub struct Notes(Vec<u8>);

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
    fn prefix(&self, wanted: impl Fn(usize) -> bool) -> &[u8] {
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

impl Member {
    /// Tells whether all ranks have passed this `word`, which must not be 0 for that.
    pub async fn allgather(&self, mut word: u64, mut notes: Notes) -> Result<(bool, Notes)> {
        let (rank, size) = (self.rank, self.size());
        let mut unsent = Vec::new();
        for (round, distance) in distances(size).enumerate() {
            // In the last round the receiver has the farther ones already.
            let news = notes.prefix(|of| {
                size.is_power_of_two() || (rank + size - of % size) % size < size - distance
            });
            if news.len() > frame::LIMIT {
                bail!(
                    Backend,
                    "the shapes of this call take more than {} MiB on all ranks together. Make several calls.",
                    frame::LIMIT >> 20
                );
            }
            self.with(|group, links| {
                Self::check_open(group)?;
                let to = partner(rank, distance, size);
                let mark = group.membership.send(links, to, Kind::Step, word, &[news]);
                unsent.extend((!links.is_past(mark)).then_some((to, mark)));
                Ok::<_, Error>(())
            })?;
            let step = self.until(|state, _| Ok(state.group(self.id).0.steps[round].pop_front()));
            let (theirs, more) = step.await?;
            word = if theirs == word { word } else { 0 };
            notes.0.extend(more);
        }
        // The peers must not depend on a poll that this rank may never make.
        let flushed = poll::until(|cx| {
            cx.poll_again_soon();
            let outcome = self.with(|group, links| {
                // A rank that has given up on this call has left its frames behind.
                if let Some(error) = group.membership.obstacle(group.finished + 1, false) {
                    return Some(Err(error));
                }
                unsent.retain(|&(to, mark)| {
                    !links.is_past(mark) && !group.membership.has_finished(to, group.finished + 1)
                });
                unsent.is_empty().then_some(Ok(()))
            });
            outcome.or_else(|| self.pumped(|_| Ok(())).err().map(Err))
        });
        flushed.await.map(|()| (word != 0, notes))
    }

    /// Compares the signatures. If they differ, every rank gets the same mismatch.
    pub async fn agree(&self, signature: &CallSignature<'_>, own: Notes) -> Result<Notes> {
        signature.comparing();
        let is_rejected = signature.fingerprint == CallSignature::REJECTED;
        if is_rejected {
            let mismatch = signature
                .mismatch([(self.rank, signature.describe())])
                .midway();
            let text = format!("{mismatch} That rank has left since.");
            self.with(|group, _| group.rejection = Some(Error::new(ErrorKind::Mismatch, text)));
        }
        let (is_agreed, notes) = self.allgather(signature.fingerprint, own).await?;
        if is_agreed {
            signature.agreed();
            return Ok(notes);
        }
        let own = Notes::of(self.rank, 0, |note| {
            note.extend(signature.describe().bytes())
        });
        let (_, sides) = Box::pin(self.allgather(0, own)).await?;
        self.with(|group, _| group.rejection = None);
        let sides = sides.by_rank(self.size()).into_iter();
        Err(signature.mismatch(
            sides
                .map(|text| String::from_utf8_lossy(text).into_owned())
                .enumerate(),
        ))
    }
}
