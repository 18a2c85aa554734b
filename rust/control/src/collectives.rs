//! What a data backend provides.

use std::sync::Arc;
use std::time::Duration;

use alcoll_core::{Buffer, Op, Result, Sends, Work};

/// Makes the data backend of a new communicator.
pub trait Connector: Send + Sync {
    /// What the member with this new rank tells all others first, such as a library's token.
    fn introduce(&self, _rank: usize) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Runs on all `members` once all have arrived. They are in their new order, and have the
    /// numbers of the communicator that is split. `notes` are their introductions.
    fn connect<'a>(
        &'a self,
        members: &'a [usize],
        rank: usize,
        notes: &'a [&'a [u8]],
    ) -> Work<'a, Arc<dyn Collectives>>;
}

/// Moves and reduces the bytes of one communicator.
///
/// It gets one collective at a time, which all ranks have made alike. It need not notice a rank
/// that is late or gone: its work is dropped then, and it gets no further collective.
pub trait Collectives: Connector {
    /// The name that `ALCOLL_BACKEND` selects.
    fn name(&self) -> &'static str;

    /// How long a waiter keeps polling before it naps.
    fn yielding(&self) -> Duration;

    /// See [`Properties::inline_limit`](alcoll_core::Properties::inline_limit).
    fn inline_limit(&self) -> usize {
        0
    }

    /// As [`Backend::reduce`](alcoll_core::Backend::reduce).
    fn reduce<'a>(
        &'a self,
        input: &'a Buffer,
        output: &'a Buffer,
        op: Op,
        root: Option<usize>,
    ) -> Work<'a>;

    /// Reduces every rank's `inputs[r]` into rank `r`'s `output`.
    fn reduce_scatter<'a>(&'a self, inputs: &'a [Buffer], output: &'a Buffer, op: Op) -> Work<'a>;

    /// Copies `root`'s buffer into the others'. All are writable.
    fn broadcast<'a>(&'a self, buffer: &'a Buffer, root: usize) -> Work<'a>;

    /// Tries that for a moment, on at most [`inline_limit`](Self::inline_limit) bytes, and tells
    /// whether it has ended well. If not, `broadcast` follows and carries on from there.
    fn broadcast_at_once(&self, _input: &Buffer, _output: &Buffer, _root: usize) -> bool {
        false
    }

    /// Moves data of known sizes between all ranks.
    fn exchange<'a>(&'a self, exchange: Exchange<'a>) -> Work<'a>;

    /// What moves the bodies of messages. With none, they go over the transport.
    fn bodies(&self) -> Option<&dyn Bodies>;

    /// This rank takes no further part. Unless it `is_tidy`, operations may be unfinished.
    fn leave(&self, _is_tidy: bool) {}

    /// All ranks have left, and nothing is on its way here.
    fn free(&self) {}
}

/// See [`Collectives::exchange`].
#[derive(Clone, Copy)]
pub struct Exchange<'a> {
    /// What this rank sends.
    pub sends: &'a Sends,
    /// Where each rank's data goes, this one's included. Each has the pieces that its sender has.
    pub places: &'a [Buffer],
    /// The most bytes that any rank sends to any other.
    pub longest: usize,
    /// Whether every rank sends the same to all.
    pub is_to_all: bool,
    /// Whether that is one piece on every rank, too.
    pub is_allgather: bool,
}

/// Moves the data of messages that are too long to travel with their envelopes.
pub trait Bodies {
    /// Starts to send the body of a message. Two ranks' bodies pair in the order begun.
    ///
    /// # Safety
    /// The memory must outlive the transfer, and be a `Block` or a call's tensor, which the
    /// quarantine can keep alive.
    unsafe fn begin_send(&self, to: usize, data: *mut u8, len: usize) -> Result<Box<dyn Transfer>>;

    /// Starts to receive the next body from a rank, which has this length.
    ///
    /// # Safety
    /// As for [`begin_send`](Self::begin_send).
    unsafe fn begin_receive(
        &self,
        from: usize,
        data: *mut u8,
        len: usize,
    ) -> Result<Box<dyn Transfer>>;
}

/// A body on its way.
pub trait Transfer: Send {
    /// Advances it, and tells whether it has ended.
    fn test(&mut self) -> Result<bool>;

    /// Whether the last test moved any of it, if that is known.
    fn has_moved(&self) -> bool {
        false
    }
}
