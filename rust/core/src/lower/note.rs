//! What a rank says about its sizes in an exchange.

use smallvec::SmallVec;

use crate::call::share;
use crate::{Call, Kind};

pub const HAS_OUTPUTS: usize = 1;
const HAS_SPLITS: usize = 2;
const HAS_SIGNATURE: usize = 4;
pub const HAS_EXPECTED: usize = 8;
pub const IS_IN_PLACE: usize = 16;
const FLAG_BITS: u32 = 5;

/// A note is 64-bit words: the number of tensors with the flags above; the rows of each tensor;
/// then, as flagged, the rows of each output, the splits, the rows expected from each rank, and a
/// scatter's signature. A scatter's root adds each tensor's row size, number of further axes and
/// their lengths, then the length and the bytes of its recipe.
#[derive(Clone, Copy)]
pub struct Note<'a>(pub &'a [u8]);

pub type Words = SmallVec<[[u8; 8]; 16]>;

impl Note<'_> {
    #[inline(always)]
    pub fn write(call: &Call, rank: usize, note: &mut Words) {
        let mut put = |word: usize| note.push((word as u64).to_le_bytes());
        let tensors = call.subject();
        let scatter = matches!(call.kind, Kind::Scatter { .. });
        let signed = scatter && !(tensors.is_empty() && call.structure().is_empty());
        let flag = |present: bool, flag: usize| if present { flag } else { 0 };
        put(tensors.len() << FLAG_BITS
            | flag(!call.outputs.is_empty(), HAS_OUTPUTS)
            | flag(call.splits().is_some(), HAS_SPLITS)
            | flag(call.expected().is_some(), HAS_EXPECTED)
            | flag(call.gathers_in_place(rank), IS_IN_PLACE)
            | flag(signed, HAS_SIGNATURE));
        for tensors in [tensors, &call.outputs] {
            tensors.iter().for_each(|tensor| put(tensor.rows()));
        }
        for rows in [call.splits(), call.expected()].into_iter().flatten() {
            rows.iter().for_each(|&rows| put(rows));
        }
        if signed {
            put(call.shape_hash() as usize);
        }
        if call.kind == (Kind::Scatter { root: rank }) {
            for tensor in tensors {
                put(tensor.row_bytes());
                put(tensor.row_shape().len());
                tensor.row_shape().iter().for_each(|&len| put(len));
            }
            put(call.recipe().len());
            note.extend(
                call.recipe()
                    .chunks(8)
                    .map(|bytes| std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))),
            );
        }
    }

    #[inline(always)]
    pub fn word(self, index: usize) -> usize {
        let bytes = self.0[8 * index..]
            .first_chunk()
            .expect("a note is cut short");
        u64::from_le_bytes(*bytes) as usize
    }

    pub fn tensors(self) -> usize {
        self.word(0) >> FLAG_BITS
    }

    pub fn has(self, flag: usize) -> bool {
        self.word(0) & flag != 0
    }

    pub fn rows(self, tensor: usize) -> usize {
        self.word(1 + tensor)
    }

    pub fn output_rows(self, tensor: usize) -> usize {
        self.word(1 + self.tensors() + tensor)
    }

    /// Where the splits or the signature start.
    pub fn tail(self) -> usize {
        1 + self.tensors() * (1 + usize::from(self.has(HAS_OUTPUTS)))
    }

    /// How many rows of a tensor go to a rank from `from`, whose note this is.
    #[inline(always)]
    pub fn rows_sent(
        self,
        kind: Kind,
        size: usize,
        tensor: usize,
        from: usize,
        to: usize,
    ) -> usize {
        match kind {
            _ if !kind.reads_inputs(from) || !kind.has_result(to) => 0,
            Kind::Alltoall if self.has(HAS_SPLITS) => self.word(self.tail() + to),
            Kind::Alltoall | Kind::Scatter { .. } => share(self.rows(tensor), size, to).len(),
            _ => self.rows(tensor),
        }
    }

    pub fn shape_hash(self) -> Option<usize> {
        self.has(HAS_SIGNATURE).then(|| self.word(self.tail()))
    }

    /// Whether it has one tensor and no splits, and whatever else it says is as given.
    #[inline(always)]
    pub fn is_of_one_tensor(
        self,
        rows: Option<usize>,
        output_rows: usize,
        shape_hash: u64,
    ) -> bool {
        self.word(0) & !(HAS_OUTPUTS | HAS_SIGNATURE | IS_IN_PLACE) == 1 << FLAG_BITS
            && rows.is_none_or(|rows| self.rows(0) == rows)
            && (!self.has(HAS_OUTPUTS) || self.output_rows(0) == output_rows)
            && self
                .shape_hash()
                .is_none_or(|hash| hash == shape_hash as usize)
    }
}
