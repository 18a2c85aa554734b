//! Compares a call across ranks, and gives each rank the notes of all.
//!
//! This is Bruck's allgather. In the round with distance d, a rank sends what it knows to the rank d
//! places after it, so ceil(log2 N) frames from each rank bring every note everywhere. A word rides
//! along, and becomes 0 wherever two differ. Empty notes take no bytes.
//!
//! Where N is a power of two, ranks swap in pairs instead. With each host's ranks side by side, the
//! first rounds then stay on the hosts, and acknowledgements ride on the replies.

use alcoll_core::{CallSignature, Error, ErrorKind, PollContext, Result, bail, lock, poll};

use crate::frame::{self, Kind};
use crate::member::Member;
use crate::membership::{distances, partner};
use crate::notes::{Gather, Notes};
use crate::plane::State;

/// A few microseconds' worth of polls.
const POLLS_AT_ONCE: usize = 32;

impl Gather {
    fn send(&mut self, member: &Member, state: &mut State, distance: usize) -> Result<()> {
        let (rank, size) = (member.rank, member.size());
        // In the last round the receiver has the farther ones already.
        let news = match size.is_power_of_two() {
            true => &self.notes.0,
            false => (self.notes).prefix(|of| (rank + size - of % size) % size < size - distance),
        };
        if news.len() > frame::LIMIT {
            bail!(
                Backend,
                "the shapes of this call take more than {} MiB on all ranks together. Make several calls.",
                frame::LIMIT >> 20
            );
        }
        let ((group, links), to) = (state.group(member.id), partner(rank, distance, size));
        Member::check_open(group)?;
        let mark = (group.membership).send(links, to, Kind::Step, self.word, &[news]);
        self.unsent
            .extend((!links.is_past(mark)).then_some((to, mark)));
        Ok(())
    }

    /// Goes as far as it can, and tells whether that is the end.
    #[inline]
    fn advance(&mut self, member: &Member) -> Result<bool> {
        let state = &mut *lock(&member.plane.state);
        for (round, distance) in distances(member.size()).enumerate().skip(self.moves / 2) {
            if self.moves == 2 * round {
                self.send(member, state, distance)?;
                self.moves += 1;
            }
            let step =
                state.pump_until(|state| Ok(state.group(member.id).0.steps[round].pop_front()));
            let Some((theirs, more)) = step? else {
                return Ok(false);
            };
            self.word = if theirs == self.word { theirs } else { 0 };
            self.notes.0.extend(more);
            self.moves += 1;
        }
        let (group, links) = state.group(member.id);
        let (membership, call) = (&group.membership, group.finished + 1);
        // A rank that has given up on this call has left its frames behind.
        membership.obstacle(call, false).map_or(Ok(()), Err)?;
        // The peers must not depend on a poll that this rank may never make.
        (self.unsent)
            .retain(|&(to, mark)| !links.is_past(mark) && !membership.has_finished(to, call));
        if !self.unsent.is_empty() {
            state.pump()?;
        }
        Ok(self.unsent.is_empty())
    }
}

impl Member {
    /// Tells whether all ranks have passed this `word`, which must not be 0 for that.
    pub async fn allgather(&self, word: u64, notes: Notes) -> Result<(bool, Notes)> {
        let begun = self.with(|group, _| group.ahead.take());
        let mut gather = begun.unwrap_or_else(|| Ok(Gather::new(word, notes)))?;
        let advance = |cx: &PollContext| {
            cx.poll_again_soon();
            let rounds = gather.moves / 2;
            let ended = gather.advance(self);
            if gather.moves / 2 > rounds {
                cx.progress();
            }
            ended.map(|ended| ended.then_some(())).transpose()
        };
        poll::until(advance).await?;
        Ok((gather.word != 0, gather.notes))
    }

    /// Runs [`agree`](Self::agree) and then `finish`, if that takes only a moment and goes well.
    /// Otherwise `agree` must follow, and carries on from there.
    #[inline]
    pub fn agree_at_once(
        &self,
        fingerprint: u64,
        own: Notes,
        finish: impl FnOnce(&Notes) -> bool,
    ) -> bool {
        let mut gather = Gather::new(fingerprint, own);
        let ended = (0..POLLS_AT_ONCE)
            .map(|_| gather.advance(self))
            .find(|ended| !matches!(ended, Ok(false)));
        let is_done = matches!(ended, Some(Ok(true))) && gather.word != 0 && finish(&gather.notes);
        if !is_done {
            let begun = ended.unwrap_or(Ok(false)).map(|_| gather);
            self.with(|group, _| group.ahead = Some(begun));
        }
        is_done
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
