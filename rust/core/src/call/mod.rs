//! One call as a front end hands it over.

mod algorithm;
mod check;
mod kind;
pub(crate) mod signature;
mod staging;

pub use algorithm::Algorithm;
pub use kind::{Kind, share};
pub use signature::{CallSignature, mix_text};
pub use staging::{Staging, check_overlaps};

use smallvec::SmallVec;

use crate::{Block, Device, Shape, Tensor};

/// The most bytes that a rank may add to the comparison of a call.
pub const NOTE_LIMIT: usize = 512 << 10;

/// Users' tags are below this.
pub const TAG_LIMIT: u64 = 1 << 63;

/// The tensors of a call. There is usually one.
pub type Tensors = SmallVec<[Tensor; 1]>;

/// See [`Extras::recipe`].
pub type Recipe = SmallVec<[u8; 16]>;

/// Everything that one rank says in one call.
#[derive(Clone, Debug)]
pub struct Call {
    /// Which call.
    pub kind: Kind,
    /// A portable algorithm in place of the backend's own.
    pub algorithm: Option<Algorithm>,
    /// What the call reads.
    pub inputs: Tensors,
    /// What it writes: one tensor for each input, which may be that input itself. An exchange
    /// with no outputs allocates them.
    pub outputs: Tensors,
    /// Whether the outputs are the user's own tensors, and not new ones.
    pub writes_given: bool,
    /// Whether ranks compare tensors as if they were flat.
    pub ignores_shapes: bool,
    /// Whether it is the send of a sendrecv.
    pub is_beside_receive: bool,
    /// What only some calls have.
    pub extras: Option<Box<Extras>>,
}

/// The rarer parts of a [`Call`], kept apart so that the usual call is small.
#[derive(Clone, Debug, Default)]
pub struct Extras {
    /// How the tensors are nested, with [`Extras::LEAF`] in place of each: `{'a': [., .]}`.
    /// Empty for a lone tensor.
    pub structure: String,
    /// How many rows an alltoall sends to each rank.
    pub splits: Option<Vec<usize>>,
    /// How many rows an alltoall with splits must bring from each rank, if the caller says so.
    pub expected: Option<Vec<usize>>,
    /// What a scatter's root tells ranks that pass no tensor about the types to return.
    pub recipe: Recipe,
}

impl Extras {
    /// Stands for a tensor in [`structure`](Self::structure).
    pub const LEAF: char = '\0';
}

/// The results of an exchange.
#[derive(Default)]
pub struct Received {
    /// The row-major data and the shape of each tensor.
    pub tensors: SmallVec<[(Block, Shape); 1]>,
    /// How many rows of the first tensor each rank sent.
    pub rows: SmallVec<[usize; 4]>,
    /// The root's [`Extras::recipe`].
    pub recipe: Recipe,
}

impl Call {
    /// A call with no tensors yet. It is boxed from the start: moving it from frame to frame would
    /// cost more than the allocation.
    #[inline(always)]
    pub fn new(kind: Kind) -> Box<Self> {
        Box::write(Box::new_uninit(), Self::unboxed(kind))
    }

    /// The same for a call that is expected to end in its maker's frame.
    #[inline(always)]
    pub fn unboxed(kind: Kind) -> Self {
        Self {
            kind,
            algorithm: None,
            inputs: Tensors::new(),
            outputs: Tensors::new(),
            writes_given: false,
            ignores_shapes: false,
            is_beside_receive: false,
            extras: None,
        }
    }

    /// The tensors that say what the call is about.
    #[inline]
    pub fn subject(&self) -> &[Tensor] {
        if self.inputs.is_empty() {
            &self.outputs
        } else {
            &self.inputs
        }
    }

    #[inline]
    pub(crate) fn structure(&self) -> &str {
        self.extras.as_ref().map_or("", |extras| &extras.structure)
    }

    pub(crate) fn splits(&self) -> Option<&[usize]> {
        self.extras.as_ref()?.splits.as_deref()
    }

    pub(crate) fn expected(&self) -> Option<&[usize]> {
        self.splits().and(self.extras.as_ref()?.expected.as_deref())
    }

    pub(crate) fn recipe(&self) -> &[u8] {
        self.extras.as_ref().map_or(&[], |extras| &extras.recipe)
    }

    /// Where the tensors lie.
    #[inline]
    pub fn device(&self) -> Device {
        self.subject()
            .first()
            .map_or(Device::Host, |tensor| tensor.device)
    }

    /// Whether it is an allgather of one tensor that starts `offset` bytes into its output.
    #[inline]
    pub fn gathers_from(&self, offset: usize) -> bool {
        let (Kind::Allgather, [input], [output]) = (self.kind, &self.inputs[..], &self.outputs[..])
        else {
            return false;
        };
        input.data == output.data.wrapping_add(offset)
            && (input.is_dense() && output.is_dense() && input.bytes > 0)
            && offset.saturating_add(input.bytes) <= output.bytes
    }

    /// Whether it is an allgather on the host whose input is this rank's part of its output already,
    /// provided that the ranks before it have as many rows each.
    #[inline]
    pub(crate) fn gathers_in_place(&self, rank: usize) -> bool {
        self.kind == Kind::Allgather
            && self.device() == Device::Host
            && self.gathers_from(self.bytes().saturating_mul(rank))
    }

    /// Whether an input may share memory with an output of `other`.
    pub fn reads_from(&self, other: &Self) -> bool {
        let is_shared = |input: &Tensor| other.outputs.iter().any(|output| output.overlaps(input));
        self.inputs.iter().any(is_shared)
    }

    /// The size of the tensors that this rank passed.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.subject()
            .iter()
            .fold(0, |bytes, tensor| bytes.saturating_add(tensor.bytes))
    }
}
