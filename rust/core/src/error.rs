//! The one error type, and the wording that messages share.

use std::fmt::Write;
use std::sync::Arc;

/// How the message of a mismatch ends, unless the mismatch ends its communicator.
pub(crate) const UNCHANGED: &str = " No data was changed.";

/// What went wrong, as far as a caller can act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// An argument of the wrong type.
    Type,
    /// An argument or setting with a wrong value.
    Value,
    /// An allocation failed.
    Memory,
    /// Ranks disagree on a call. Nothing was changed, and the communicator stays usable.
    Mismatch,
    /// A rank that the call needs is gone.
    Peer,
    /// A rank that the call needs was interrupted by a signal, which may be on its way here too.
    PeerInterrupted,
    /// A rank did not arrive in time.
    Timeout,
    /// Ranks are blocked on each other.
    Deadlock,
    /// The backend or the operating system refused.
    Backend,
    /// The communicator was closed, interrupted, or inherited through `fork`.
    Unusable,
    /// This rank cannot go on with the survivors.
    Regroup,
}

impl ErrorKind {
    /// The kinds that [`Error::relayed_by`] gives, for a backend to number.
    pub const RELAYED: [Self; 5] = [
        Self::Peer,
        Self::PeerInterrupted,
        Self::Timeout,
        Self::Mismatch,
        Self::Deadlock,
    ];
}

/// An error whose message names the cause, the ranks and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.1)]
pub struct Error(Arc<(ErrorKind, String)>);

/// The result of anything that can fail in alcoll.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Makes an error.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new((kind, message.into())))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// The error for ranks that went away in good order while they were needed.
    pub fn left(ranks: &[usize], world_ranks: &[usize]) -> Self {
        let who = name_members(ranks, world_ranks);
        Self::new(
            ErrorKind::Peer,
            format!(
                "{who} left: it exited, raised, shut down or closed the communicator. Look at its output; every rank must make every call."
            ),
        )
    }

    /// What the peers of `rank` raise when it has failed with this error.
    pub fn relayed_by(&self, rank: usize, world_ranks: &[usize]) -> Self {
        let who = name_members(&[rank], world_ranks);
        match self.kind() {
            ErrorKind::Peer | ErrorKind::PeerInterrupted | ErrorKind::Mismatch => self.clone(),
            ErrorKind::Deadlock => self.clone(),
            ErrorKind::Timeout if self.message().contains(" gave up first: ") => self.clone(),
            ErrorKind::Timeout => {
                Self::new(ErrorKind::Timeout, format!("{who} gave up first: {self}"))
            }
            _ => Self::new(ErrorKind::Peer, format!("{who} failed: {self}")),
        }
    }

    /// Whether this is a mismatch that changed nothing and leaves all ranks in step. Others, such as
    /// that of a message between devices, end their communicator.
    pub fn is_harmless(&self) -> bool {
        self.kind() == ErrorKind::Mismatch && self.message().ends_with(UNCHANGED)
    }

    /// Whether a rank is gone.
    pub(crate) fn is_loss(&self) -> bool {
        matches!(self.kind(), ErrorKind::Peer | ErrorKind::PeerInterrupted)
    }

    /// The same error, for a call that has moved data already.
    #[cold]
    pub fn midway(self) -> Self {
        let message = self.message().trim_end_matches(UNCHANGED);
        Self::new(self.kind(), message)
    }

    /// The same error, with a last line that says whether its call may have written to the user's
    /// tensors. It must not be passed on to other calls.
    #[cold]
    pub fn with_damage(self, may_have_written: bool) -> Self {
        let damage = match may_have_written {
            true => Self::damage(),
            false => UNCHANGED.trim_start(),
        };
        Self::new(self.kind(), format!("{self}\n{damage}"))
    }

    /// What to say of a call that has ended in the middle of its work on the user's tensors.
    pub fn damage() -> &'static str {
        if crate::quarantine::is_active() {
            "Data may have been changed, and may go on changing: replace the call's output tensors, and do not save them."
        } else {
            "Data may have been changed in part: do not use or save the call's output tensors."
        }
    }

    /// The text for the user.
    pub fn message(&self) -> &str {
        &self.0.1
    }
}

/// Returns early with an [`Error`] of the named kind and a formatted message.
#[macro_export]
macro_rules! bail {
    ($kind:ident, $($format:tt)*) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($format)*)).into())
    };
}

/// Names ascending ranks compactly: `rank 3`, `ranks 0-2, 5`.
pub fn name_ranks(ranks: &[usize]) -> String {
    let mut text = String::from(if ranks.len() == 1 { "rank" } else { "ranks" });
    for (index, run) in ranks.chunk_by(|a, b| a + 1 == *b).enumerate() {
        text.push_str(if index == 0 { " " } else { ", " });
        let _ = match run {
            [first, .., last] => write!(text, "{first}-{last}"),
            _ => write!(text, "{}", run[0]),
        };
    }
    text
}

/// [`name_ranks`] for members of a communicator, with their numbers in the world where those
/// differ: users look for a process's output by that number.
pub fn name_members(ranks: &[usize], world_ranks: &[usize]) -> String {
    let mut in_world: Vec<_> = ranks
        .iter()
        .map(|&rank| *world_ranks.get(rank).unwrap_or(&rank))
        .collect();
    in_world.sort_unstable();
    if in_world == ranks {
        name_ranks(ranks)
    } else {
        format!(
            "{} ({} of the world)",
            name_ranks(ranks),
            name_ranks(&in_world)
        )
    }
}

/// The text of a caught panic.
pub fn panic_text(payload: &(dyn std::any::Any + Send)) -> String {
    let cause = (payload.downcast_ref::<String>().map(String::as_str))
        .or_else(|| payload.downcast_ref::<&str>().copied())
        .unwrap_or("unknown cause");
    format!("internal error: {cause}. This is a bug in alcoll; please report it.")
}

#[cfg(test)]
mod tests {
    use super::name_ranks;

    #[test]
    fn ranks_are_named_in_runs() {
        assert_eq!(name_ranks(&[3]), "rank 3");
        assert_eq!(name_ranks(&[0, 1, 2, 5, 7, 8]), "ranks 0-2, 5, 7-8");
    }
}
