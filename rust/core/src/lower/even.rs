//! The shortcut for an exchange of one tensor. A rank takes its own sizes for everybody's, and the
//! others' notes only have to bear that out.

use smallvec::smallvec;

use super::note::{Note, Words};
use super::whole;
use crate::{Block, Buffer, Call, EvenExchange, Kind, Received, Shortcut};

/// A rank does not set aside more than this for results that it has only guessed.
const GUESSED: usize = 256 << 10;

/// Gives nothing unless the call has ended well, and then the results if it had no outputs.
#[inline(always)]
pub fn exchange(
    shortcut: &dyn Shortcut,
    call: &Call,
    fingerprint: u64,
    rank: usize,
    size: usize,
) -> Option<Option<Box<Received>>> {
    let ([tensor], kind) = (call.subject(), call.kind) else {
        return None;
    };
    let is_cut = matches!(kind, Kind::Scatter { .. } | Kind::Alltoall);
    let (senders, shape_hash) = match kind {
        Kind::Scatter { .. } => (1, call.shape_hash()),
        _ => (size, 0),
    };
    // Off a scatter's root, `x` only lends its dtype.
    let rows = match (is_cut, kind.reads_inputs(rank)) {
        (false, _) => tensor.rows(),
        (true, true) => tensor.rows() / size,
        (true, false) => call.outputs.first()?.rows(),
    };
    let (share, total) = (rows * tensor.row_bytes(), rows * senders);
    let input_rows = if is_cut { rows * size } else { rows };
    let agrees_with = |from: usize, note: &[u8]| {
        let input_rows = kind.reads_inputs(from).then_some(input_rows);
        Note(note).is_of_one_tensor(input_rows, total, shape_hash)
    };
    let mut words = Words::new();
    Note::write(call, rank, &mut words);
    let note = words.as_flattened();
    if share == 0 || !agrees_with(rank, note) {
        return None;
    }
    let mut received = None;
    let output = if call.outputs.is_empty() && kind.has_result(rank) {
        let bytes = Some(share * senders).filter(|&bytes| bytes <= GUESSED)?;
        let mut shape = smallvec![total];
        shape.extend_from_slice(tensor.row_shape());
        let (received, block) = (
            received.insert(Box::<Received>::default()),
            Block::new(bytes).ok()?,
        );
        // SAFETY: the block is kept beyond the buffer.
        let output = unsafe { Buffer::of_block(&block, 0..bytes) };
        received.tensors.push((block, shape));
        output
    } else {
        whole(&call.outputs, false)
    };
    let even = EvenExchange {
        kind,
        share,
        input: &whole(
            if kind.reads_inputs(rank) {
                &call.inputs
            } else {
                &[]
            },
            false,
        ),
        output: &output,
        note,
        agrees_with: &agrees_with,
    };
    shortcut.exchange(fingerprint, &even).then_some(received)
}
