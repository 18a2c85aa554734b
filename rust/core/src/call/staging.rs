//! Dense stand-ins for tensors that a backend cannot use as they are.
//!
//! A view is packed if it is strided or encoded. An input is also copied if an output overlaps it
//! in any way other than being the same tensor, since backends read and write in chunks.

use smallvec::{SmallVec, smallvec};

use crate::tensor::strided::Direction;
use crate::{Block, Call, Kind, Result, STRIDE, Tensor, bail, poll};

/// The copies to make before and after a call.
pub struct Staging<M = Block> {
    /// The memory of the stand-ins.
    pub blocks: Vec<M>,
    /// Each view to pack, with the index of the block that stands in for it.
    pub before: Vec<(Tensor, usize)>,
    /// Each view to unpack, likewise.
    pub after: Vec<(Tensor, usize)>,
}

/// Gives that many bytes, and their address.
pub type Allocate<'a, M> = &'a mut dyn FnMut(usize) -> Result<(M, *mut u8)>;

fn same_view(input: &Tensor, output: &Tensor) -> bool {
    input.data == output.data && input.layout == output.layout && input.shape == output.shape
}

impl Call {
    /// Whether it shows at a glance that the call needs no [`Staging`].
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        match (&self.inputs[..], &self.outputs[..]) {
            ([], []) => true,
            ([only], []) | ([], [only]) => only.is_dense(),
            ([input], [output]) if input.is_dense() && output.is_dense() => {
                (input.data == output.data && works_in_place(self.kind)) || !input.overlaps(output)
            }
            _ => false,
        }
    }
}

/// Refuses what [`Staging::plan`] would, short of memory.
pub fn check_overlaps(call: &Call) -> Result<()> {
    if call.is_plain() {
        return Ok(());
    }
    endangered_inputs(call, &updated_in_place(call)).map(drop)
}

fn updated_in_place(call: &Call) -> SmallVec<[bool; 64]> {
    let is_updated = |(index, input)| {
        let output: Option<&Tensor> = call.outputs.get(index);
        works_in_place(call.kind) && output.is_some_and(|output| same_view(input, output))
    };
    call.inputs.iter().enumerate().map(is_updated).collect()
}

impl<M> Staging<M> {
    /// Points `call` at dense stand-ins where it needs them. With `isolate`, all inputs get one.
    #[inline(always)]
    pub fn plan(
        call: &mut Call,
        rank: usize,
        isolate: bool,
        allocate: Allocate<'_, M>,
    ) -> Result<Option<Box<Self>>> {
        if call.is_plain() && !isolate {
            Ok(None)
        } else {
            Self::plan_in_full(call, rank, isolate, allocate)
        }
    }

    fn plan_in_full(
        call: &mut Call,
        rank: usize,
        isolate: bool,
        allocate: Allocate<'_, M>,
    ) -> Result<Option<Box<Self>>> {
        let in_place = updated_in_place(call);
        let endangered = endangered_inputs(call, &in_place)?;
        let reads = call.kind.reads_inputs(rank);
        let mut staging = Self {
            blocks: Vec::new(),
            before: Vec::new(),
            after: Vec::new(),
        };
        for (index, input) in call.inputs.iter_mut().enumerate() {
            if in_place[index] && matches!(call.kind, Kind::Broadcast { root } if root == rank) {
                // The root of an in-place broadcast writes nothing.
                if !input.is_dense() {
                    let view = staging.replace(input, allocate)?;
                    staging.before.push(view);
                    call.outputs[index] = input.clone();
                }
            } else if reads && (!input.is_dense() || endangered[index] || isolate) {
                let view = staging.replace(input, allocate)?;
                if in_place[index] {
                    call.outputs[index] = input.clone();
                    staging.after.push(view.clone());
                }
                staging.before.push(view);
            }
        }
        for output in call.outputs.iter_mut().filter(|output| !output.is_dense()) {
            let view = staging.replace(output, allocate)?;
            staging.after.push(view);
        }
        Ok((!staging.blocks.is_empty()).then(|| Box::new(staging)))
    }

    /// Moves `tensor` to a new block, and gives what it was.
    fn replace(
        &mut self,
        tensor: &mut Tensor,
        allocate: Allocate<'_, M>,
    ) -> Result<(Tensor, usize)> {
        let (block, data) = allocate(tensor.bytes)?;
        let view = (tensor.clone(), self.blocks.len());
        (tensor.data, tensor.layout) = (data, None);
        self.blocks.push(block);
        Ok(view)
    }
}

impl Staging {
    pub(crate) fn host_memory(bytes: usize) -> Result<(Block, *mut u8)> {
        let block = Block::new(bytes)?;
        let data = block.data();
        Ok((block, data))
    }

    /// Packs the inputs without a pause.
    pub(crate) fn pack_now(&mut self) {
        for (view, block) in std::mem::take(&mut self.before) {
            for portion in view.portions(STRIDE) {
                // SAFETY: the block was allocated for this view.
                unsafe { view.transfer(Direction::Pack, self.blocks[block].data(), portion) };
            }
        }
    }

    pub(crate) async fn copy(&self, way: Direction) {
        let views = if way == Direction::Pack {
            &self.before
        } else {
            &self.after
        };
        let mut copied = 0;
        for (view, block) in views {
            for portion in view.portions(STRIDE) {
                if copied >= STRIDE {
                    copied = 0;
                    poll::pause().await;
                }
                copied += portion.len();
                // SAFETY: the block was allocated for this view.
                unsafe { view.transfer(way, self.blocks[*block].data(), portion) };
            }
        }
    }
}

fn works_in_place(kind: Kind) -> bool {
    matches!(
        kind,
        Kind::Allreduce { .. } | Kind::Reduce { .. } | Kind::Broadcast { .. }
    )
}

/// Which inputs another tensor's result might overwrite. Refuses outputs that would overwrite
/// each other with different values; tied weights, updated in place or received, get the same.
fn endangered_inputs(call: &Call, in_place: &[bool]) -> Result<SmallVec<[bool; 64]>> {
    let updated = |index: usize| in_place.get(index) == Some(&true);
    // Each tensor once, with the index of the input that it is, and whether it is written.
    let inputs = call
        .inputs
        .iter()
        .enumerate()
        .map(|(index, input)| (input, Some(index), updated(index)));
    let outputs = (call.outputs.iter().enumerate())
        .filter(|(index, _)| !updated(*index))
        .map(|(_, output)| (output, None, true));
    let mut all: SmallVec<[_; 8]> = inputs
        .chain(outputs)
        .filter(|entry| entry.0.bytes > 0)
        .collect();
    all.sort_unstable_by_key(|entry| entry.0.span().start);

    let mut endangered = smallvec![false; call.inputs.len()];
    for (position, &(first, first_input, first_written)) in all.iter().enumerate() {
        let later = all[position + 1..]
            .iter()
            .take_while(|entry| entry.0.overlaps(first));
        for &(second, second_input, second_written) in later {
            first_input.inspect(|&index| endangered[index] |= second_written);
            second_input.inspect(|&index| endangered[index] |= first_written);
            let certain = first.data == second.data || (first.is_dense() && second.is_dense());
            let mirrored = matches!(call.kind, Kind::Recv { .. }) && same_view(first, second);
            let tied = (mirrored || (first_input.is_some() && second_input.is_some()))
                && first.element == second.element;
            if first_written && second_written && certain && !tied {
                bail!(
                    Value,
                    "the outputs {first} and {second} share memory. Give each its own."
                );
            }
        }
    }
    Ok(endangered)
}
