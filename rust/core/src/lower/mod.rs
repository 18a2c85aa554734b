//! Lowers a call on dense tensors to the backend's byte streams.

mod even;
mod exchange;
mod note;

pub use exchange::Counts;

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::SmallVec;

use crate::call::share;
use crate::call::signature::{Summary, mix};
use crate::error::UNCHANGED;
use crate::{
    Backend, Buffer, Call, CallSignature, DType, Envelope, Kind, Op, PerRank, Received, Result,
    Shortcut, Tensor, Work, bail,
};

/// Runs the calls that name a portable [`Algorithm`](crate::Algorithm).
pub trait Schedules: Sync {
    /// Like [`Backend::reduce`] with no root.
    fn allreduce<'a>(
        &self,
        at: Endpoint<'a>,
        signature: &'a CallSignature<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        op: Op,
    ) -> Work<'a>;

    /// Like [`Backend::broadcast`].
    fn broadcast<'a>(
        &self,
        at: Endpoint<'a>,
        signature: &'a CallSignature<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        root: usize,
    ) -> Work<'a>;
}

/// One rank's end of a communicator.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Endpoint<'a> {
    pub backend: &'a dyn Backend,
    pub schedules: &'static dyn Schedules,
    pub rank: usize,
    pub size: usize,
}

impl<'a> Endpoint<'a> {
    /// [`Backend::reduce`], by the call's algorithm.
    #[inline(always)]
    pub fn reduce(
        self,
        signature: &'a CallSignature<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        op: Op,
    ) -> Work<'a> {
        match signature.call.algorithm {
            None => self
                .backend
                .reduce(signature, input, output, op, signature.call.kind.root()),
            Some(_) => self.schedules.allreduce(self, signature, input, output, op),
        }
    }

    /// [`Backend::broadcast`], by the call's algorithm.
    #[inline(always)]
    pub fn broadcast(
        self,
        signature: &'a CallSignature<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        root: usize,
    ) -> Work<'a> {
        match signature.call.algorithm {
            None => self.backend.broadcast(signature, input, output, root),
            Some(_) => self
                .schedules
                .broadcast(self, signature, input, output, root),
        }
    }

    /// Sends `header` in place of the call's message, whose data takes another way.
    pub async fn announce(
        self,
        signature: &CallSignature<'_>,
        to: usize,
        tag: u64,
        header: &Buffer,
    ) -> Result<()> {
        let envelope = announcement(signature, tag, header);
        self.backend.messages().send(to, envelope, header).await
    }

    /// Receives what [`announce`](Self::announce) sent, and checks it as it would the message.
    pub async fn hear(
        self,
        signature: &CallSignature<'_>,
        from: usize,
        tag: u64,
        header: &Buffer,
    ) -> Result<()> {
        let expected = announcement(signature, tag, header);
        let arrived = self
            .backend
            .messages()
            .receive(from, expected, header)
            .await?;
        check_arrival(signature.call, &arrived, &expected, from, self.rank)
    }
}

/// The bytes of `tensors` that `part` picks, as one stream.
///
/// Tensors to reduce go widest element first: that keeps each aligned to its element size within
/// the stream, without padding, and brings equal dtypes together.
#[inline(always)]
pub(crate) fn stream(
    tensors: &[Tensor],
    reduced: bool,
    part: impl Fn(&Tensor) -> Range<usize>,
) -> Buffer {
    let dtype = |tensor: &Tensor| {
        tensor
            .element
            .dtype()
            .filter(|_| reduced)
            .unwrap_or(DType::UInt8)
    };
    let piece = |tensor: &Tensor| {
        let part = part(tensor);
        assert!(tensor.is_dense() && part.end <= tensor.bytes);
        (
            tensor.data.wrapping_add(part.start),
            part.len(),
            dtype(tensor),
        )
    };
    if let [tensor] = tensors {
        let (data, len, dtype) = piece(tensor);
        // SAFETY: the piece lies in the tensor, which is valid until the call ends.
        return unsafe { Buffer::single(data, len, dtype) };
    }
    if tensors.is_empty() {
        return Buffer::default();
    }
    let mut pieces: SmallVec<[_; 16]> = tensors.iter().map(piece).collect();
    pieces.sort_by_key(|&(_, _, dtype)| (Reverse(dtype.size()), dtype as usize));
    let mut buffer = Buffer::default();
    // SAFETY: as above.
    pieces
        .into_iter()
        .for_each(|(data, len, dtype)| unsafe { buffer.push(data, len, dtype) });
    buffer
}

#[inline(always)]
pub(crate) fn whole(tensors: &[Tensor], reduced: bool) -> Buffer {
    stream(tensors, reduced, |tensor| 0..tensor.bytes)
}

/// Each rank's share of tensors to reduce.
#[inline(always)]
fn shares(tensors: &[Tensor], size: usize) -> PerRank {
    let mut shares = PerRank::new();
    for rank in 0..size {
        let part = |tensor: &Tensor| bytes_of(tensor, share(tensor.rows(), size, rank));
        shares.push(stream(tensors, true, part));
    }
    shares
}

/// The bytes of `rows` in a dense tensor.
pub fn bytes_of(tensor: &Tensor, rows: Range<usize>) -> Range<usize> {
    rows.start * tensor.row_bytes()..rows.end * tensor.row_bytes()
}

/// Runs a call that involves tensors, or takes the turn of a rejected one.
pub(crate) async fn run(
    at: Endpoint<'_>,
    signature: &CallSignature<'_>,
) -> Result<Option<Box<Received>>> {
    let CallSignature {
        call, rejection, ..
    } = *signature;
    match call.kind {
        Kind::Send { to, tag } => {
            let data = whole(&call.inputs, false);
            let (messages, envelope) = (at.backend.messages(), envelope(signature, tag));
            match call.is_beside_receive {
                true => messages.send_beside_receive(to, envelope, &data).await?,
                false => messages.send(to, envelope, &data).await?,
            }
        }
        Kind::Recv { from, tag } => {
            let (into, expected) = (whole(&call.outputs, false), envelope(signature, tag));
            let arrived = at.backend.messages().receive(from, expected, &into).await?;
            check_arrival(call, &arrived, &expected, from, at.rank)?;
        }
        _ if rejection.is_some() => at.backend.barrier(signature).await?,
        Kind::Allreduce { op } | Kind::Reduce { op, .. } => {
            let (input, output) = (whole(&call.inputs, true), whole(&call.outputs, true));
            at.reduce(signature, &input, &output, op).await?;
        }
        Kind::ReduceScatter { op } => {
            let inputs = shares(&call.inputs, at.size);
            at.backend
                .reduce_scatter(signature, &inputs, &whole(&call.outputs, true), op)
                .await?;
        }
        Kind::Broadcast { root } => {
            let input = whole(if at.rank == root { &call.inputs } else { &[] }, false);
            let output = whole(&call.outputs, false);
            at.broadcast(signature, &input, &output, root).await?;
        }
        kind if kind.is_exchange() => return Box::pin(exchange::run(at, signature)).await,
        _ => at.backend.barrier(signature).await?,
    }
    Ok(None)
}

/// Gives nothing unless the call has ended well, and then what [`run`] would.
#[inline(always)]
pub(crate) fn collective_at_once(
    shortcut: &dyn Shortcut,
    call: &Call,
    fingerprint: u64,
    rank: usize,
    size: usize,
) -> Option<Option<Box<Received>>> {
    let is_done = match call.kind {
        Kind::Barrier => shortcut.barrier(fingerprint),
        Kind::Allreduce { op } | Kind::Reduce { op, .. } => {
            let (input, output) = (whole(&call.inputs, true), whole(&call.outputs, true));
            shortcut.reduce(fingerprint, &input, &output, op)
        }
        Kind::ReduceScatter { op } => {
            let (inputs, output) = (shares(&call.inputs, size), whole(&call.outputs, true));
            shortcut.reduce_scatter(fingerprint, &inputs, &output, op)
        }
        Kind::Broadcast { root } => {
            let input = whole(if rank == root { &call.inputs } else { &[] }, false);
            shortcut.broadcast(fingerprint, &input, &whole(&call.outputs, false), root)
        }
        Kind::Allgather | Kind::Gather { .. } | Kind::Scatter { .. } | Kind::Alltoall => {
            return even::exchange(shortcut, call, fingerprint, rank, size);
        }
        _ => false,
    };
    is_done.then_some(None)
}

/// Tells whether the message has been sent or received.
#[inline(always)]
pub(crate) fn message_at_once(shortcut: &dyn Shortcut, call: &Call) -> bool {
    match call.kind {
        Kind::Send { to, tag } => {
            shortcut.send(to, &envelope_of(call, tag), &whole(&call.inputs, false))
        }
        Kind::Recv { from, tag } => {
            shortcut.receive(from, &envelope_of(call, tag), &whole(&call.outputs, false))
        }
        _ => false,
    }
}

fn envelope(signature: &CallSignature<'_>, tag: u64) -> Envelope {
    let mut envelope = envelope_of(signature.call, tag);
    if signature.rejection.is_some() {
        envelope.shape_hash = CallSignature::REJECTED;
    }
    envelope
}

#[inline(always)]
fn envelope_of(call: &Call, tag: u64) -> Envelope {
    Envelope {
        tag,
        bytes: call.bytes() as u64,
        shape_hash: call.shape_hash().max(1),
        summary: call.summary().0,
    }
}

fn announcement(signature: &CallSignature<'_>, tag: u64, header: &Buffer) -> Envelope {
    let envelope = envelope(signature, tag);
    Envelope {
        bytes: header.len() as u64,
        shape_hash: mix(envelope.shape_hash, signature.call.device().family()).max(1),
        ..envelope
    }
}

fn check_arrival(
    call: &Call,
    arrived: &Envelope,
    expected: &Envelope,
    from: usize,
    rank: usize,
) -> Result<()> {
    if arrived.fits(expected) {
        return Ok(());
    }
    let size = |envelope: &Envelope| {
        if Summary(envelope.summary).is_on_device() {
            String::new()
        } else {
            format!(", {} bytes", envelope.bytes)
        }
    };
    let ending = if Summary(arrived.summary).is_on_device() {
        " A message from a device cannot be discarded, so this ends the communicator.".to_owned()
    } else {
        format!(" The message was discarded.{UNCHANGED}")
    };
    let sent = match arrived.shape_hash {
        CallSignature::REJECTED => "send rejected its arguments".to_owned(),
        _ => format!("{}{}", Summary(arrived.summary), size(arrived)),
    };
    bail!(
        Mismatch,
        "a message does not fit its receive\n  rank {from}: {sent}\n  rank {rank}: {}{}\n\
         Sender and receiver must have the same dtype and shape.{ending}",
        call.describe_briefly(),
        size(expected)
    );
}
