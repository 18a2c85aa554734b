//! An operation that oneCCL is carrying out.

use std::sync::Arc;

use alcoll_core::{DType, Op, Result, poll, quarantine};
use smallvec::SmallVec;

use alcoll_plugin::abi::{self, Handle, Operation, Segment};
use alcoll_plugin::invoke;
use alcoll_plugin::vendor_comm::VendorComm;

/// The device of a communicator on host memory.
pub const HOST: abi::Stream = abi::Stream {
    handle: 0,
    device: -1,
};

/// Contiguous bytes.
pub type Span = (*mut u8, usize);

/// oneCCL cannot be made to give up an operation. Dropping an unfinished one therefore puts its
/// memory in quarantine, where it is never freed.
pub struct Request {
    comm: Arc<VendorComm>,
    handle: Handle,
    /// Empty once it has ended.
    memory: SmallVec<[usize; 2]>,
}

impl Request {
    /// Starts an operation on `bytes` bytes, which it reduces if told how.
    ///
    /// # Safety
    /// The memory must be that large, outlive the request, and be a `Block` or a call's tensor,
    /// which the quarantine can keep alive.
    pub unsafe fn begin(
        comm: &Arc<VendorComm>,
        kind: i32,
        [input, output]: [*mut u8; 2],
        bytes: usize,
        peer: usize,
        reduction: Option<(DType, Op)>,
    ) -> Result<Self> {
        let (dtype, op) = reduction.unwrap_or((DType::UInt8, Op::Sum));
        let mut handle = 0;
        comm.with_handle(|plugin, raw| {
            let operation = Operation {
                comm: raw,
                stream: HOST,
                input: input.cast_const().cast(),
                output: output.cast(),
                count: (bytes / dtype.size()) as u64,
                kind,
                peer: peer as i32,
                r#type: dtype as i32,
                op: op as i32,
            };
            // SAFETY: passed on from the caller.
            unsafe { invoke!(plugin, comm_begin(&operation, &mut handle)) }?;
            Ok(Self {
                comm: comm.clone(),
                handle,
                memory: [input.addr(), output.addr()].into(),
            })
        })
    }

    /// Starts to send each rank its span of `sends`, and to fill each rank's of `receives`.
    ///
    /// # Safety
    /// As for [`begin`](Self::begin).
    pub unsafe fn exchange(
        comm: &Arc<VendorComm>,
        sends: &[Span],
        receives: &[Span],
    ) -> Result<Self> {
        let segment = |&(data, len): &Span| Segment {
            from: data.cast_const().cast(),
            to: data.cast(),
            bytes: len as u64,
        };
        let [from, to] =
            [sends, receives].map(|spans| spans.iter().map(segment).collect::<Vec<_>>());
        let memory = sends
            .iter()
            .chain(receives)
            .map(|(data, _)| data.addr())
            .collect();
        let mut handle = 0;
        comm.with_handle(|plugin, raw| {
            // SAFETY: passed on from the caller; the lists are read before the call returns.
            unsafe {
                invoke!(
                    plugin,
                    comm_exchange(raw, from.as_ptr(), to.as_ptr(), &mut handle)
                )
            }?;
            Ok(Self {
                comm: comm.clone(),
                handle,
                memory,
            })
        })
    }

    /// Waits for it.
    #[inline]
    pub async fn complete(mut self) -> Result<()> {
        let ended = poll::until(|cx| {
            cx.poll_again_soon();
            // SAFETY: the handle is live until it ends or fails, after which it is not polled.
            let tested = (self.comm)
                .with_handle(|plugin, _| unsafe { invoke!(plugin, test(&mut self.handle)) });
            tested.map(|has_ended| has_ended.then_some(())).transpose()
        });
        ended.await.map(|()| self.memory.clear())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.memory.is_empty() {
            quarantine::hold(&self.memory);
        }
    }
}
