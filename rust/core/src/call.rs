//! One call as a front end hands it over, and the checks that need no other rank.

use std::ops::Range;

use smallvec::SmallVec;

use crate::schedule::Algorithm;
use crate::{Backend, Block, Communicator, Device, NOTE_LIMIT, Op, Result, Shape, Tensor, bail};

/// The most tensors in a call whose sizes differ by rank, which must all fit in one note.
const EXCHANGE_TENSORS: usize = 8192;

/// The tensors of a call. There is usually one.
pub type Tensors = SmallVec<[Tensor; 1]>;

/// Which call, with the arguments that ranks must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Barrier,
    Allreduce {
        op: Op,
    },
    Reduce {
        op: Op,
        root: usize,
    },
    ReduceScatter {
        op: Op,
    },
    Broadcast {
        root: usize,
    },
    Allgather,
    Gather {
        root: usize,
    },
    Scatter {
        root: usize,
    },
    Alltoall,
    /// A broadcast of rows whose number only the root knows.
    BroadcastObject {
        root: usize,
    },
    AllgatherObject,
    /// Ranks may differ in both arguments. Without a colour a rank joins no group.
    Split {
        color: Option<i64>,
        key: i64,
    },
    Dup,
    Send {
        to: usize,
        tag: u64,
    },
    Recv {
        from: usize,
        tag: u64,
    },
}

impl Kind {
    pub(crate) const NAMES: [&str; 15] = [
        "barrier",
        "allreduce",
        "reduce",
        "reduce_scatter",
        "broadcast",
        "allgather",
        "gather",
        "scatter",
        "alltoall",
        "broadcast_object",
        "allgather_object",
        "split",
        "dup",
        "send",
        "recv",
    ];

    /// The place in `NAMES`.
    pub(crate) fn code(self) -> usize {
        match self {
            Self::Barrier => 0,
            Self::Allreduce { .. } => 1,
            Self::Reduce { .. } => 2,
            Self::ReduceScatter { .. } => 3,
            Self::Broadcast { .. } => 4,
            Self::Allgather => 5,
            Self::Gather { .. } => 6,
            Self::Scatter { .. } => 7,
            Self::Alltoall => 8,
            Self::BroadcastObject { .. } => 9,
            Self::AllgatherObject => 10,
            Self::Split { .. } => 11,
            Self::Dup => 12,
            Self::Send { .. } => 13,
            Self::Recv { .. } => 14,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        Self::NAMES[self.code()]
    }

    pub(crate) fn op(self) -> Option<Op> {
        match self {
            Self::Allreduce { op } | Self::Reduce { op, .. } | Self::ReduceScatter { op } => {
                Some(op)
            }
            _ => None,
        }
    }

    pub(crate) fn root(self) -> Option<usize> {
        match self {
            Self::Reduce { root, .. }
            | Self::Broadcast { root }
            | Self::Gather { root }
            | Self::Scatter { root }
            | Self::BroadcastObject { root } => Some(root),
            _ => None,
        }
    }

    /// Whether the length of the result's axis 0 depends on other ranks' tensors.
    pub fn is_exchange(self) -> bool {
        matches!(
            self,
            Self::Allgather
                | Self::Gather { .. }
                | Self::Scatter { .. }
                | Self::Alltoall
                | Self::BroadcastObject { .. }
                | Self::AllgatherObject
        )
    }

    /// Whether `rank` gets tensors back.
    pub fn has_result(self, rank: usize) -> bool {
        match self {
            Self::Reduce { root, .. } | Self::Gather { root } => rank == root,
            Self::Barrier | Self::Split { .. } | Self::Dup | Self::Send { .. } => false,
            _ => true,
        }
    }

    /// Whether the values of `rank`'s inputs are used, and not only their dtypes and shapes.
    pub(crate) fn reads_inputs(self, rank: usize) -> bool {
        match self {
            Self::Broadcast { root } | Self::Scatter { root } | Self::BroadcastObject { root } => {
                rank == root
            }
            _ => true,
        }
    }

    /// The shape of the result for `input`, in a call that is no exchange.
    #[inline]
    pub fn result_shape(self, input: &Tensor, rank: usize, size: usize) -> Shape {
        let mut shape = crate::tensor::shape_of(input.shape());
        if let (Self::ReduceScatter { .. }, Some(rows)) = (self, shape.first_mut()) {
            *rows = share(*rows, size, rank).len();
        }
        shape
    }
}

/// The rows of `rank` when `rows` are dealt out evenly; the lowest ranks get the extra ones.
#[inline]
pub(crate) fn share(rows: usize, size: usize, rank: usize) -> Range<usize> {
    let start = |rank: usize| rank * (rows / size) + rank.min(rows % size);
    start(rank)..start(rank + 1)
}

/// Everything that one rank says in one call.
#[derive(Debug)]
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
    /// What only some calls have.
    pub extras: Option<Box<Extras>>,
}

/// The rarer parts of a [`Call`], kept apart so that the usual call is small.
#[derive(Debug, Default)]
pub struct Extras {
    /// How the tensors are nested, with [`Extras::LEAF`] in place of each: `{'a': [., .]}`.
    /// Empty for a lone tensor.
    pub structure: String,
    /// How many rows an alltoall sends to each rank.
    pub splits: Option<Vec<usize>>,
    /// What a scatter's root tells ranks that pass no tensor about the types to return.
    pub recipe: Vec<u8>,
}

impl Extras {
    /// Stands for a tensor in [`structure`](Self::structure).
    pub const LEAF: char = '\0';
}

/// What a call gives back besides what it wrote to its outputs.
pub enum Outcome {
    /// Nothing.
    Done,
    /// The results of an exchange that had no outputs.
    Received(Box<Received>),
    /// The communicator that a split or dup made.
    Communicator(std::sync::Arc<Communicator>),
    /// The backend that start-up made.
    #[doc(hidden)]
    Backend(Box<dyn Backend>),
}

/// The results of an exchange.
#[derive(Default)]
pub struct Received {
    /// The row-major data and the shape of each tensor.
    pub tensors: SmallVec<[(Block, Shape); 1]>,
    /// How many rows of the first tensor each rank sent.
    pub rows: SmallVec<[usize; 4]>,
    /// The root's [`Extras::recipe`].
    pub recipe: SmallVec<[u8; 16]>,
}

impl Call {
    /// A call with no tensors yet. It is boxed from the start: moving it from frame to frame would
    /// cost more than the allocation.
    #[inline(always)]
    pub fn new(kind: Kind) -> Box<Self> {
        Box::write(
            Box::new_uninit(),
            Self {
                kind,
                algorithm: None,
                inputs: Tensors::new(),
                outputs: Tensors::new(),
                extras: None,
            },
        )
    }

    /// The tensors that say what the call is about.
    #[inline]
    pub(crate) fn subject(&self) -> &[Tensor] {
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

    pub(crate) fn recipe(&self) -> &[u8] {
        self.extras.as_ref().map_or(&[], |extras| &extras.recipe)
    }

    pub(crate) fn device(&self) -> Device {
        self.subject()
            .first()
            .map_or(Device::Host, |tensor| tensor.device)
    }

    /// The size of the tensors that this rank passed.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.subject()
            .iter()
            .fold(0, |bytes, tensor| bytes.saturating_add(tensor.bytes))
    }

    /// Refuses what is wrong whatever the other ranks do.
    #[inline]
    pub(crate) fn check(&self, rank: usize, size: usize, backend: &dyn Backend) -> Result<()> {
        let peer = match self.kind {
            Kind::Send { to: peer, .. } | Kind::Recv { from: peer, .. } => Some(peer),
            kind => kind.root(),
        };
        if let Some(peer) = peer.filter(|&peer| peer >= size) {
            bail!(
                Value,
                "rank {peer} is out of range: ranks are 0 to {}",
                size - 1
            );
        }
        for tensor in self.inputs.iter().chain(self.outputs.iter()) {
            if tensor.device != Device::Host && !backend.accepts(tensor.device) {
                bail!(
                    Backend,
                    "the tensor is on {}, which backend {} cannot reach. Move it to the CPU first.",
                    tensor.device,
                    backend.name()
                );
            }
        }
        for input in &self.inputs {
            self.check_input(input)?;
        }
        if self.kind.is_exchange() {
            self.check_exchange(size)?;
        }
        self.check_outputs(rank, size)
    }

    fn check_input(&self, input: &Tensor) -> Result<()> {
        let name = self.kind.name();
        if let Some(op) = self.kind.op() {
            let Some(dtype) = input.element.dtype() else {
                bail!(
                    Type,
                    "{name} cannot reduce dtype {}. Convert it to bool, an integer type, float16, \
                     bfloat16, float32, float64, complex64 or complex128.",
                    input.element.name()
                );
            };
            if !dtype.supports(op) {
                let valid: Vec<_> = Op::ALL
                    .into_iter()
                    .filter(|&op| dtype.supports(op))
                    .map(Op::name)
                    .collect();
                bail!(
                    Type,
                    "op {} is not defined for {}, which takes: {}",
                    op.name(),
                    dtype.name(),
                    valid.join(", ")
                );
            }
        }
        let cuts_rows = matches!(
            self.kind,
            Kind::ReduceScatter { .. } | Kind::Scatter { .. } | Kind::Alltoall
        );
        if cuts_rows && input.shape.is_empty() {
            bail!(
                Value,
                "{name} splits along axis 0, which a scalar lacks. Pass a tensor with one row or more for each rank."
            );
        }
        Ok(())
    }

    fn check_exchange(&self, size: usize) -> Result<()> {
        let (name, tensors) = (self.kind.name(), self.subject());
        if tensors.len() > EXCHANGE_TENSORS {
            bail!(
                Value,
                "{name} takes at most {EXCHANGE_TENSORS} tensors in one call, not {}. Make several calls.",
                tensors.len()
            );
        }
        let words = tensors
            .iter()
            .map(|tensor| 4 + tensor.shape.len())
            .sum::<usize>()
            + size
            + 4;
        if 8 * words + self.recipe().len() > NOTE_LIMIT {
            bail!(
                Value,
                "the shapes and keys of this {name} take more than {NOTE_LIMIT} bytes. Make several calls."
            );
        }
        let Some(splits) = self.splits() else {
            return Ok(());
        };
        if splits.len() != size {
            bail!(
                Value,
                "splits needs one entry for each of the {size} ranks, not {}",
                splits.len()
            );
        }
        let total = splits
            .iter()
            .fold(0usize, |total, &rows| total.saturating_add(rows));
        match self.inputs.iter().find(|input| input.rows() != total) {
            Some(input) => bail!(
                Value,
                "splits add up to {total} rows, but {input} has {}",
                input.rows()
            ),
            None => Ok(()),
        }
    }

    fn check_outputs(&self, rank: usize, size: usize) -> Result<()> {
        let optional = self.kind.is_exchange() && self.outputs.is_empty();
        let wanted = if self.kind.has_result(rank) && !optional {
            self.subject().len()
        } else {
            0
        };
        if self.outputs.len() != wanted {
            bail!(
                Value,
                "out needs {wanted} tensors, not {}",
                self.outputs.len()
            );
        }
        for (output, model) in self.outputs.iter().zip(self.subject()) {
            if output
                .layout
                .as_ref()
                .is_some_and(|layout| layout.overlaps_itself())
            {
                bail!(
                    Value,
                    "cannot write to {output}: its elements overlap in memory, as in an expanded \
                     or broadcast view. Pass a copy, or use the form that returns a new tensor."
                );
            }
            if output.element != model.element {
                bail!(
                    Type,
                    "out has dtype {}, but the result has {}",
                    output.element.name(),
                    model.element.name()
                );
            }
            if self.kind.is_exchange() {
                if output.shape.is_empty() || !output.row_shape().iter().eq(model.row_shape()) {
                    bail!(
                        Value,
                        "out has shape {:?}, but the result is rows of shape {:?} along axis 0",
                        output.shape(),
                        model.row_shape()
                    );
                }
            } else if matches!(self.kind, Kind::ReduceScatter { .. })
                || !output.shape().iter().eq(model.shape())
            {
                let shape = self.kind.result_shape(model, rank, size);
                if output.shape != shape {
                    bail!(
                        Value,
                        "out has shape {:?}, but the result has {:?}",
                        output.shape(),
                        &shape[..]
                    );
                }
            }
        }
        Ok(())
    }
}
