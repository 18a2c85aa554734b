//! The checks of a call that need no other rank.

use super::{Call, Kind};
use crate::{NOTE_LIMIT, Op, Result, Tensor, bail};

/// The most tensors in a call whose sizes differ by rank, which must all fit in one note.
const EXCHANGE_TENSORS: usize = 8192;

impl Call {
    /// Refuses what is wrong whatever the other ranks do.
    #[inline(always)]
    pub fn check(&self, rank: usize, size: usize) -> Result<()> {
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
        let device = self.device();
        for tensor in self.inputs.iter().chain(self.outputs.iter()) {
            if tensor.device != device {
                bail!(
                    Value,
                    "the tensors of one call must lie together, but some are on {device} and some \
                     on {}. Move them, or make a call for each place.",
                    tensor.device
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
            + 2 * size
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
        let mut lists = [Some(splits), self.expected()].into_iter().flatten();
        if let Some(list) = lists.find(|list| list.len() != size) {
            bail!(
                Value,
                "splits needs one entry for each of the {size} ranks, not {}",
                list.len()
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

    #[inline(always)]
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
