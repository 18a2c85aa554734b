//! Calls that move rows whose number differs by rank: allgather, gather, scatter and alltoall.
//!
//! Each rank's note says how many rows it has and how many its outputs hold. All ranks read all
//! notes, so they reach the same verdict on a mismatch without talking again.

use std::fmt::Write;

use smallvec::SmallVec;

use crate::call::share;
use crate::lower::note::{HAS_EXPECTED, HAS_OUTPUTS, IS_IN_PLACE, Note};
use crate::lower::{Endpoint, bytes_of, stream, whole};
use crate::{
    Block, Buffer, Call, CallSignature, DType, Kind, Received, Receiver, Result, Sends, Shape,
};

pub(crate) async fn run(
    at: Endpoint<'_>,
    signature: &CallSignature<'_>,
) -> Result<Option<Box<Received>>> {
    let mut placement = Placement::new(at, signature, None);
    let result = placement.exchange(&sends(signature.call, at)).await;
    if placement.overlap == Overlap::Found {
        return Box::pin(repeat_from_copy(at, signature)).await;
    }
    result.map(|()| placement.received)
}

/// For all ranks, if some rank's input lies in its output where another's rows belong.
#[cold]
async fn repeat_from_copy(
    at: Endpoint<'_>,
    signature: &CallSignature<'_>,
) -> Result<Option<Box<Received>>> {
    let (call, mut data) = (signature.call, whole(&signature.call.inputs, false));
    let block = call
        .gathers_in_place(at.rank)
        .then(|| Block::new(data.len()))
        .transpose()?;
    if let Some(block) = &block {
        // SAFETY: the block outlives the exchange.
        let copy = unsafe { Buffer::of_block(block, 0..data.len()) };
        copy.copy_from(&data).await;
        data = copy;
    }
    let mut placement = Placement::new(at, signature, None);
    placement.overlap = Overlap::Removed;
    placement.exchange(&Sends::ToAll(data)).await?;
    Ok(placement.received)
}

/// What is known about inputs that an allgather would overwrite.
#[derive(PartialEq)]
enum Overlap {
    Unknown,
    Found,
    Removed,
}

/// How many rows an exchange moves between any two ranks, for data that takes another way.
pub struct Counts {
    kind: Kind,
    notes: Vec<Box<[u8]>>,
}

impl Counts {
    /// Compares the call across ranks, and moves no data.
    pub async fn take(at: Endpoint<'_>, signature: &CallSignature<'_>) -> Result<Self> {
        let mut placement = Placement::new(at, signature, Some(Vec::new()));
        placement.exchange(&Sends::Nothing).await?;
        Ok(Self {
            kind: signature.call.kind,
            notes: placement.kept.unwrap_or_default(),
        })
    }

    /// For ranks whose matching calls are all at hand.
    pub fn of(calls: &[Call]) -> Self {
        let note = |(rank, call): (usize, &Call)| {
            let mut note = SmallVec::new();
            Note::write(call, rank, &mut note);
            note.as_flattened().into()
        };
        Self {
            kind: calls[0].kind,
            notes: calls.iter().enumerate().map(note).collect(),
        }
    }

    /// How many rows of a tensor go from one rank to another.
    pub fn rows(&self, tensor: usize, from: usize, to: usize) -> usize {
        Note(&self.notes[from]).rows_sent(self.kind, self.notes.len(), tensor, from, to)
    }
}

#[inline(always)]
fn sends(call: &Call, at: Endpoint<'_>) -> Sends {
    match call.kind {
        kind if !kind.reads_inputs(at.rank) => Sends::Nothing,
        Kind::Gather { root } => Sends::ToOne(root, whole(&call.inputs, false)),
        Kind::Scatter { .. } | Kind::Alltoall => {
            let mut end = 0;
            let to_rank = |rank: usize| {
                let given = call.splits().map(|splits| {
                    end += splits[rank];
                    end - splits[rank]..end
                });
                stream(&call.inputs, false, |tensor| {
                    bytes_of(
                        tensor,
                        given
                            .clone()
                            .unwrap_or_else(|| share(tensor.rows(), at.size, rank)),
                    )
                })
            };
            Sends::ToEach((0..at.size).map(to_rank).collect())
        }
        _ => Sends::ToAll(whole(&call.inputs, false)),
    }
}

struct Placement<'a> {
    at: Endpoint<'a>,
    signature: &'a CallSignature<'a>,
    received: Option<Box<Received>>,
    signatures_differ: bool,
    overlap: Overlap,
    /// Present if the notes are all that is wanted.
    kept: Option<Vec<Box<[u8]>>>,
}

impl<'a> Placement<'a> {
    #[inline(always)]
    fn new(
        at: Endpoint<'a>,
        signature: &'a CallSignature<'a>,
        kept: Option<Vec<Box<[u8]>>>,
    ) -> Self {
        Self {
            at,
            signature,
            received: None,
            signatures_differ: false,
            overlap: Overlap::Unknown,
            kept,
        }
    }

    #[inline(always)]
    async fn exchange(&mut self, sends: &Sends) -> Result<()> {
        let (at, signature) = (self.at, self.signature);
        let mut note = SmallVec::new();
        Note::write(signature.call, at.rank, &mut note);
        let result = at
            .backend
            .exchange(signature, note.as_flattened(), sends, self)
            .await;
        if self.signatures_differ {
            // Signatures that cannot match make the backend collect every rank's description.
            at.backend
                .barrier(&signature.with_fingerprint(1 + at.rank as u64))
                .await?;
        }
        result
    }

    #[inline(always)]
    fn rows(&self, notes: &[&[u8]], tensor: usize, from: usize, to: usize) -> usize {
        Note(notes[from]).rows_sent(self.signature.call.kind, self.at.size, tensor, from, to)
    }

    fn total_rows(&self, notes: &[&[u8]], tensor: usize, to: usize) -> usize {
        let senders = match self.signature.call.kind {
            kind if !kind.has_result(to) => 0..0,
            Kind::Scatter { root } => root..root + 1,
            _ => 0..self.at.size,
        };
        senders.fold(0, |total, from| {
            total.saturating_add(self.rows(notes, tensor, from, to))
        })
    }

    fn check(&mut self, notes: &[&[u8]]) -> Result<()> {
        let mut signatures = notes.iter().filter_map(|note| Note(note).shape_hash());
        if signatures
            .next()
            .is_some_and(|first| signatures.any(|other| other != first))
        {
            self.signatures_differ = true;
            return Err(self.signature.mismatch([]));
        }
        // All ranks of an allgather get the same, so that is added up once.
        let is_allgather = self.signature.call.kind == Kind::Allgather;
        let shared: SmallVec<[_; 4]> = (0..Note(notes[0]).tensors())
            .take_while(|_| is_allgather)
            .map(|tensor| self.total_rows(notes, tensor, 0))
            .collect();
        let mut lines = String::new();
        for (rank, note) in notes.iter().map(|note| Note(note)).enumerate() {
            let tensors = if note.has(HAS_OUTPUTS) {
                note.tensors()
            } else {
                0
            };
            let misfit = (0..tensors)
                .map(|tensor| {
                    (
                        note.output_rows(tensor),
                        (shared.get(tensor).copied())
                            .unwrap_or_else(|| self.total_rows(notes, tensor, rank)),
                    )
                })
                .find(|(held, sent)| held != sent);
            if let Some((held, sent)) = misfit {
                let name = self.signature.call.kind.name();
                let _ = writeln!(
                    lines,
                    "  rank {rank}: out has {held} rows, but {name} brings it {sent}"
                );
            }
        }
        if lines.is_empty() {
            return self.check_expected(notes);
        }
        Err(self
            .signature
            .disagreement(&lines, "Give out that many rows, or leave it out."))
    }

    fn check_overlap(&mut self, notes: &[&[u8]]) -> Result<()> {
        let is_misplaced = |(rank, note): (usize, &&[u8])| {
            let (note, before) = (Note(note), notes[..rank].iter());
            note.has(IS_IN_PLACE)
                && before.map(|it| Note(it).rows(0)).sum::<usize>() != rank * note.rows(0)
        };
        let is_uneven = || {
            notes
                .iter()
                .any(|it| Note(it).rows(0) != Note(notes[0]).rows(0))
        };
        if self.overlap == Overlap::Unknown
            && notes.iter().any(|note| Note(note).has(IS_IN_PLACE))
            && is_uneven()
            && notes.iter().enumerate().any(is_misplaced)
        {
            self.overlap = Overlap::Found;
            return Err(self.signature.mismatch([]));
        }
        Ok(())
    }

    /// The right total can still be divided wrongly among the senders.
    fn check_expected(&self, notes: &[&[u8]]) -> Result<()> {
        let (size, mut lines) = (self.at.size, String::new());
        for (to, note) in notes.iter().map(|note| Note(note)).enumerate() {
            if !note.has(HAS_EXPECTED) {
                continue;
            }
            let expected = |from| note.word(note.tail() + size + from);
            let sent = |from| self.rows(notes, 0, from, to);
            if let Some(from) = (0..size).find(|&from| expected(from) != sent(from)) {
                let _ = writeln!(
                    lines,
                    "  rank {to}: expects {} rows from rank {from}, which sends it {}",
                    expected(from),
                    sent(from)
                );
            }
        }
        if lines.is_empty() {
            return Ok(());
        }
        Err(self
            .signature
            .disagreement(&lines, "Size each output as its sender does the input."))
    }
}

impl Receiver for Placement<'_> {
    fn place(&mut self, notes: &[&[u8]], buffers: &mut [Buffer]) -> Result<()> {
        self.check(notes)?;
        self.check_overlap(notes)?;
        let (call, rank) = (self.signature.call, self.at.rank);
        if let Some(kept) = &mut self.kept {
            kept.extend(notes.iter().map(|&note| note.into()));
            return Ok(());
        } else if !call.kind.has_result(rank) {
            return Ok(());
        }
        let mut received = call.outputs.is_empty().then(Box::<Received>::default);
        // A scatter's rows are described by its root, since this rank may have passed nothing.
        let scatterer = call
            .kind
            .root()
            .filter(|_| matches!(call.kind, Kind::Scatter { .. }));
        let mut described = scatterer.map(|root| (Note(notes[root]), Note(notes[root]).tail() + 1));
        for tensor in 0..Note(notes[scatterer.unwrap_or(rank)]).tensors() {
            let mut shape = Shape::new();
            shape.push(self.total_rows(notes, tensor, rank));
            let row_bytes = match &mut described {
                Some((note, next)) => {
                    let (row_bytes, axes) = (note.word(*next), note.word(*next + 1));
                    shape.extend((0..axes).map(|axis| note.word(*next + 2 + axis)));
                    *next += 2 + axes;
                    row_bytes
                }
                None => {
                    call.inputs[tensor]
                        .row_shape()
                        .iter()
                        .for_each(|&len| shape.push(len));
                    call.inputs[tensor].row_bytes()
                }
            };
            let bytes = shape[0].saturating_mul(row_bytes);
            let mut data = match &mut received {
                Some(received) => {
                    received.tensors.push((Block::new(bytes)?, shape));
                    received.tensors[tensor].0.data()
                }
                None => {
                    assert!(call.outputs[tensor].bytes == bytes);
                    call.outputs[tensor].data
                }
            };
            for (from, buffer) in buffers.iter_mut().enumerate() {
                let rows = self.rows(notes, tensor, from, rank);
                // SAFETY: the parts add up to `bytes`, and the block or output outlives the call.
                unsafe { buffer.push(data, rows * row_bytes, DType::UInt8) };
                data = data.wrapping_add(rows * row_bytes);
                if let (Some(received), 0) = (&mut received, tensor) {
                    received.rows.push(rows);
                }
            }
        }
        if let (Some(received), Some((note, next))) = (&mut received, described) {
            received
                .recipe
                .extend_from_slice(&note.0[8 * (next + 1)..][..note.word(next)]);
        }
        self.received = received;
        Ok(())
    }
}
