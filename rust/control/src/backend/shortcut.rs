//! Small calls that end with their comparison, or that need none, tried with no future.

use alcoll_core::{Buffer, Op, Shortcut};

use super::Controlled;
use crate::inline::{fill, fold, operands};
use crate::notes::Notes;

impl Controlled {
    /// Leaves the notes of all ranks to `finish`, which tells whether they make sense.
    #[inline(always)]
    fn agree_at_once(
        &self,
        fingerprint: u64,
        own: Notes,
        finish: impl FnOnce(&Notes) -> bool,
    ) -> bool {
        let member = self.member();
        member.collective_at_once(|| member.agree_at_once(fingerprint, own, finish))
    }
}

impl Shortcut for Controlled {
    fn barrier(&self, fingerprint: u64) -> bool {
        self.agree_at_once(fingerprint, Notes::default(), |_| true)
    }

    fn reduce(&self, fingerprint: u64, input: &Buffer, output: &Buffer, op: Op) -> bool {
        let (member, inputs) = (self.member(), std::slice::from_ref(input));
        let finish =
            |notes: &Notes| fold(notes, member.size(), input.len(), (output, 0), op).is_ok();
        self.is_inline(input.len())
            && self.agree_at_once(fingerprint, operands(member, inputs), finish)
    }

    fn broadcast(&self, fingerprint: u64, input: &Buffer, output: &Buffer, root: usize) -> bool {
        let member = self.member();
        if !(1..=self.inline_limit).contains(&output.len()) {
            return false;
        } else if !self.checks {
            return member
                .collective_at_once(|| self.messenger.data.broadcast_at_once(input, output, root));
        }
        let own = Notes::of(member.rank, output.len(), |note| input.append_to(note));
        self.agree_at_once(fingerprint, own, |notes| {
            if member.rank == root {
                output.copy_range(input, 0..output.len());
                return true;
            }
            fill(output, notes.by_rank(member.size())[root]).is_ok()
        })
    }
}
