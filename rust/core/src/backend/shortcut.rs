//! Small calls with no future to build, which would take longer than the call.

use crate::{Buffer, Envelope, Kind, Op};

/// Each method tries its namesake of [`Backend`](crate::Backend) or [`Messages`](crate::Messages)
/// for a moment, and tells whether it has ended well. If not it has written no output, and the
/// namesake follows and carries on from there. Peers cannot tell which of the two a rank takes.
#[allow(missing_docs)]
pub trait Shortcut {
    /// Whether that moment may give the core away, so that the caller should hold no lock.
    fn yields(&self) -> bool {
        false
    }

    fn barrier(&self, fingerprint: u64) -> bool;

    fn reduce(&self, fingerprint: u64, input: &Buffer, output: &Buffer, op: Op) -> bool;

    fn broadcast(&self, fingerprint: u64, input: &Buffer, output: &Buffer, root: usize) -> bool;

    fn reduce_scatter(
        &self,
        _fingerprint: u64,
        _inputs: &[Buffer],
        _output: &Buffer,
        _: Op,
    ) -> bool {
        false
    }

    fn exchange(&self, _fingerprint: u64, _: &EvenExchange<'_>) -> bool {
        false
    }

    /// Unlike a collective, this may run beside another send to that rank.
    fn send(&self, _to: usize, _: &Envelope, _data: &Buffer) -> bool {
        false
    }

    /// Leaves a message that does not fit where it is. This too may run beside another.
    fn receive(&self, _from: usize, _expected: &Envelope, _into: &Buffer) -> bool {
        false
    }
}

/// An exchange of one tensor, as it is if every sender has the same amount for every receiver.
pub struct EvenExchange<'a> {
    /// Which of allgather, gather, scatter and alltoall.
    pub kind: Kind,
    /// That amount in bytes, which is above zero.
    pub share: usize,
    /// In one piece: a share, or one for each rank. Empty on a rank that sends nothing.
    pub input: &'a Buffer,
    /// A share for each sender, in rank order. Empty on a rank that gets nothing.
    pub output: &'a Buffer,
    /// As for [`Backend::exchange`](crate::Backend::exchange).
    pub note: &'a [u8],
    pub(crate) agrees_with: &'a dyn Fn(usize, &[u8]) -> bool,
}

impl EvenExchange<'_> {
    /// Whether a rank's note bears that out.
    #[inline]
    pub fn agrees_with(&self, rank: usize, note: &[u8]) -> bool {
        (self.agrees_with)(rank, note)
    }
}
