//! Reductions through MPI's collectives.
//!
//! MPI's own operators serve where they give alcoll's results. They have no 16-bit floats and no
//! mean, drop NaN in min and max, and in some releases saturate small integers or compare unsigned
//! ones as signed. For all that, MPI carries our accumulators and calls our kernels.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;

use alcoll_core::reduce::Kernel;
use alcoll_core::{Block, Buffer, DType, Op, Piece, Result, lock, poll};

use super::scheduled::SCHEDULED;
use super::{LANES, Mpi, WINDOW};
use crate::library::Library;
use crate::request::Request;
use alcoll_plugin::abi::{self, Combine, Reduction, Transfer};
use alcoll_plugin::invoke;

/// # Safety
/// MPI must call this with that many accumulators of this dtype and op.
unsafe extern "C" fn combine<const DTYPE: usize, const OP: usize>(
    left: *mut c_void,
    right: *mut c_void,
    count: *mut i32,
    _: *mut c_void,
) {
    if let Some(kernel) = Kernel::new(DType::ALL[DTYPE], Op::ALL[OP]) {
        // SAFETY: passed on from the caller.
        unsafe { kernel.combine(left.cast(), right.cast(), right.cast(), *count as usize) };
    }
}

/// MPI passes an operator no context, so each has a function of its own.
macro_rules! combiners {
    ($($dtype:literal)*) => { [$(combiners!(@row $dtype: 0 1 2 3 4 5 6 7)),*] };
    (@row $dtype:literal: $($op:literal)*) => { [$(combine::<$dtype, $op>),*] };
}

static COMBINERS: [[Combine; Op::ALL.len()]; DType::ALL.len()] =
    combiners!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

/// MPI's type and operator, and the size of that type, where they are right.
fn builtin(dtype: DType, op: Op) -> Option<(i32, i32, usize)> {
    use DType::*;
    let operator = match op {
        Op::Sum => abi::SUM,
        Op::Prod => abi::PROD,
        Op::Min => abi::MIN,
        Op::Max => abi::MAX,
        Op::Band => abi::BAND,
        Op::Bor => abi::BOR,
        Op::Bxor => abi::BXOR,
        Op::Avg => return None,
    };
    let (kind, size) = match (dtype, op) {
        (Bool | BigInt, _) => return None,
        (_, Op::Band | Op::Bor | Op::Bxor) => (abi::UINT8, 1),
        (Float32, Op::Sum | Op::Prod) | (Complex64, Op::Sum) => (abi::FLOAT32, 4),
        (Float64, Op::Sum | Op::Prod) | (Complex128, Op::Sum) => (abi::FLOAT64, 8),
        (Int32, _) | (UInt32, Op::Sum | Op::Prod) => (abi::INT32, 4),
        (Int64, _) | (UInt64, Op::Sum | Op::Prod) => (abi::INT64, 8),
        _ => return None,
    };
    Some((kind, operator, size))
}

/// How one dtype and op are reduced.
struct Method {
    kernel: Kernel,
    reduction: Reduction,
    /// Bytes of an element, of its accumulator, and of what MPI counts.
    size: usize,
    wide: usize,
    unit: usize,
    /// Whether the accumulator is the element itself.
    plain: bool,
}

impl Method {
    fn new(library: &Library, dtype: DType, op: Op) -> Result<Self> {
        let kernel = Kernel::new(dtype, op).expect("core has checked the op");
        let (size, wide, mut reduction) = (dtype.size(), kernel.wide_size(), Reduction::default());
        if let Some((kind, operator, unit)) = builtin(dtype, op) {
            assert!(wide == size);
            // SAFETY: the call fills the struct, and makes no call of MPI.
            unsafe {
                invoke!(
                    library.plugin,
                    reduction_builtin(kind, operator, &mut reduction)
                )
            }?;
            return Ok(Self {
                kernel,
                reduction,
                size,
                wide,
                unit,
                plain: true,
            });
        }
        let (mut custom, key) = (lock(&library.reductions), (dtype as usize, op as usize));
        if let Some(known) = custom.get(&key) {
            reduction = *known;
        } else {
            // Which of 0.0 and -0.0 wins depends on the order, and all ranks must get the same bits.
            let commutes = !(dtype.is_float() && matches!(op, Op::Min | Op::Max));
            let _guard = library.enter();
            // SAFETY: the function takes elements of that size.
            unsafe {
                invoke!(
                    library.plugin,
                    reduction_custom(
                        wide as i32,
                        COMBINERS[key.0][key.1],
                        commutes.into(),
                        &mut reduction
                    )
                )
            }?;
            custom.insert(key, reduction);
        }
        Ok(Self {
            kernel,
            reduction,
            size,
            wide,
            unit: wide,
            plain: false,
        })
    }

    fn wide_bytes(&self, bytes: usize) -> usize {
        bytes / self.size * self.wide
    }

    fn count(&self, bytes: usize) -> i32 {
        (self.wide_bytes(bytes) / self.unit) as i32
    }

    /// The memory of `range`, if MPI can use it as it is.
    fn direct(&self, buffer: &Buffer, range: &Range<usize>) -> Option<*mut u8> {
        let (_, piece) = buffer.within(range.clone()).next()?;
        (self.plain && piece.len == range.len() && piece.data.addr().is_multiple_of(self.unit))
            .then_some(piece.data)
    }

    /// # Safety
    /// `to` must have room for the range's accumulators.
    unsafe fn widen(&self, buffer: &Buffer, range: Range<usize>, to: *mut u8) {
        let start = range.start;
        for (_, piece) in buffer.within(range) {
            // SAFETY: passed on from the caller.
            unsafe {
                self.kernel.widen(
                    piece.data,
                    to.add(self.wide_bytes(piece.offset - start)),
                    piece.len / self.size,
                )
            };
        }
    }

    /// # Safety
    /// `from` must hold the range's accumulators.
    unsafe fn narrow(&self, from: *const u8, buffer: &Buffer, range: Range<usize>, ranks: usize) {
        let start = range.start;
        for (_, piece) in buffer.within(range) {
            // SAFETY: passed on from the caller.
            unsafe {
                self.kernel.narrow(
                    from.add(self.wide_bytes(piece.offset - start)),
                    piece.data,
                    piece.len / self.size,
                    ranks,
                )
            };
        }
    }
}

/// Which of two NaNs a sum gives depends on the order of its operands, and MPI's differs by rank.
fn unify_nans(result: &Piece) {
    // SAFETY: the piece is part of an output, which MPI is done with.
    let bytes = unsafe { std::slice::from_raw_parts_mut(result.data, result.len) };
    macro_rules! unify {
        ($is_nan:expr, $nan:expr) => {
            for block in bytes.as_chunks_mut().0.chunks_mut(1024) {
                // Without an early exit the search is vectorised.
                if block.iter().fold(false, |any, value| any | $is_nan(*value)) {
                    block
                        .iter_mut()
                        .filter(|value| $is_nan(**value))
                        .for_each(|value| *value = $nan.to_ne_bytes());
                }
            }
        };
    }
    match result.dtype {
        DType::Float16 => unify!(|bits| i16::from_ne_bytes(bits) & 0x7fff > 0x7c00, 0x7e00u16),
        DType::BFloat16 => unify!(|bits| i16::from_ne_bytes(bits) & 0x7fff > 0x7f80, 0x7fc0u16),
        DType::Float32 | DType::Complex64 => {
            unify!(|bits| f32::from_ne_bytes(bits).is_nan(), f32::NAN)
        }
        DType::Float64 | DType::Complex128 => {
            unify!(|bits| f64::from_ne_bytes(bits).is_nan(), f64::NAN)
        }
        _ => (),
    }
}

/// The part of the stream that has `dtype`.
fn span_of(buffer: &Buffer, dtype: DType) -> Range<usize> {
    let mut pieces = buffer.pieces().iter().filter(|piece| piece.dtype == dtype);
    let Some(first) = pieces.next() else {
        return 0..0;
    };
    let last = pieces.next_back().unwrap_or(first);
    first.offset..last.offset + last.len
}

impl Mpi {
    /// Always in place, on the result or on a window: MPI picks its algorithm by that, so ranks
    /// must not differ in it.
    pub(super) async fn reduce_windows(
        &self,
        input: &Buffer,
        output: &Buffer,
        op: Op,
        root: Option<usize>,
    ) -> Result<()> {
        let receives = root.is_none_or(|root| root == self.rank);
        for group in input.pieces().chunk_by(|a, b| a.dtype == b.dtype) {
            let method = Method::new(self.library, group[0].dtype, op)?;
            let span = span_of(input, group[0].dtype);
            let step = WINDOW / method.wide * method.size;
            // MPI's own collectives must begin in one order. Without a root only the last window is one.
            let lanes = if root.is_none() { LANES } else { 1 };
            let (method, span) = (&method, &span);
            let lane = |lane: usize| async move {
                let mut window: Option<Block> = None;
                for start in span.clone().step_by(step).skip(lane).step_by(lanes) {
                    if start > 0 {
                        poll::pause().await;
                    }
                    let range = start..span.end.min(start + step);
                    let len = method.wide_bytes(range.len());
                    let (data, direct) = {
                        let direct = method.direct(if receives { output } else { input }, &range);
                        if direct.is_none()
                            && window.as_ref().is_none_or(|window| window.size() < len)
                        {
                            window = Some(Block::new(len)?);
                        }
                        let data = direct
                            .or_else(|| window.as_ref().map(Block::data))
                            .expect("just allocated");
                        // SAFETY: `data` is a tensor or the window, with room for the accumulators.
                        unsafe {
                            if method.direct(input, &range) != Some(data) {
                                method.widen(input, range.clone(), data);
                            }
                            (Buffer::single(data, len, DType::UInt8), direct.is_some())
                        }
                    };
                    // There each element is folded by one rank, so all get the same bits.
                    let scheduled = root.is_none() && len >= SCHEDULED;
                    if scheduled {
                        self.allreduce_scheduled(method.kernel, &data, lane).await?;
                    } else {
                        let request = self.begin_reduce(method, &data, root)?;
                        self.complete(&mut [request]).await?;
                    }
                    if let Some(window) = window.as_ref().filter(|_| !direct) {
                        // SAFETY: the range's accumulators are there. An empty output takes none.
                        unsafe { method.narrow(window.data(), output, range.clone(), self.size) };
                    }
                    if root.is_none() && !scheduled {
                        output
                            .within(range)
                            .for_each(|(_, piece)| unify_nans(&piece));
                    }
                }
                Ok(())
            };
            poll::in_lanes(span.len().div_ceil(step).min(lanes), lane).await?;
        }
        Ok(())
    }

    fn begin_reduce(&self, method: &Method, data: &Buffer, root: Option<usize>) -> Result<Request> {
        let first = data.pieces()[0].data.cast();
        let transfer = Transfer {
            kind: if root.is_some() {
                abi::REDUCE
            } else {
                abi::ALLREDUCE
            },
            peer: root.unwrap_or(0) as i32,
            count: (data.len() / method.unit) as i32,
            input: first,
            output: if root.is_none_or(|root| root == self.rank) {
                first
            } else {
                null_mut()
            },
            reduction: method.reduction,
            ..Transfer::default()
        };
        // SAFETY: the buffer is a tensor or a window, which outlives the request.
        unsafe { Request::begin(self.library, self.group, &transfer) }
    }

    pub(super) async fn reduce_scatter_windows(
        &self,
        inputs: &[Buffer],
        output: &Buffer,
        op: Op,
    ) -> Result<()> {
        let present = |dtype: &DType| {
            inputs
                .iter()
                .flat_map(Buffer::pieces)
                .any(|piece| piece.dtype == *dtype)
        };
        for dtype in DType::ALL.into_iter().filter(present) {
            let method = Method::new(self.library, dtype, op)?;
            let spans: Vec<_> = inputs.iter().map(|input| span_of(input, dtype)).collect();
            let longest = spans.iter().map(Range::len).max().unwrap_or(0);
            let step = ((WINDOW / self.size / method.wide).max(1) * method.size).min(longest);
            let lane = method.wide_bytes(step);
            // The counts, then a lane for each rank, then our result.
            let counts_size = (4 * self.size).next_multiple_of(64);
            let block = Block::new(counts_size + (self.size + 1) * lane)?;
            let result = || block.data().wrapping_add(counts_size + self.size * lane);
            for start in (0..longest).step_by(step) {
                let part = |rank: usize| {
                    spans[rank].end.min(spans[rank].start + start)
                        ..spans[rank].end.min(spans[rank].start + start + step)
                };
                // SAFETY: the block has room as laid out above, and outlives the request.
                let request = unsafe {
                    let (counts, lanes) =
                        (block.data().cast::<i32>(), block.data().add(counts_size));
                    let mut next = lanes;
                    for (rank, input) in inputs.iter().enumerate() {
                        counts.add(rank).write(method.count(part(rank).len()));
                        method.widen(input, part(rank), next);
                        next = next.add(method.wide_bytes(part(rank).len()));
                    }
                    let transfer = Transfer {
                        kind: abi::REDUCE_SCATTER,
                        input: lanes.cast(),
                        output: result().cast(),
                        counts,
                        reduction: method.reduction,
                        ..Transfer::default()
                    };
                    Request::begin(self.library, self.group, &transfer)?
                };
                self.complete(&mut [request]).await?;
                // SAFETY: MPI has put our part's accumulators there.
                unsafe { method.narrow(result(), output, part(self.rank), self.size) };
                poll::pause().await;
            }
        }
        Ok(())
    }
}
