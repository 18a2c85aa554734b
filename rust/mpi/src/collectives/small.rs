//! A small broadcast, down a binomial tree of MPI's messages. `MPI_Ibcast` would take longer to
//! build its schedule than these take to arrive.

use alcoll_core::{Block, Buffer, Result, bail, lock, poll};

use super::{EXCHANGES, INLINE, LANES, Mpi};
use crate::request::{self, Request};
use alcoll_plugin::abi;

const TAG: i32 = EXCHANGES + LANES as i32;

/// A message starts with the length of its data, or a short one would leave an earlier one's end.
const HEAD: usize = size_of::<u32>();

/// A few microseconds' worth of tests.
const TESTS_AT_ONCE: usize = 32;

/// It outlives a call that the shortcut hands over, so MPI gets no memory of the caller's.
pub struct SmallBroadcast {
    /// It comes first, so that it is dropped first.
    request: Option<Request>,
    block: Block,
    /// While one is under way: the distance of the last rank that this one has begun a message with.
    distance: Option<Result<usize>>,
}

impl SmallBroadcast {
    pub fn new() -> Result<Self> {
        Ok(Self {
            request: None,
            block: Block::new(HEAD + INLINE)?,
            distance: None,
        })
    }

    fn message(&mut self, mpi: &Mpi, kind: i32, peer: usize, len: usize) -> Result<()> {
        assert!(len <= INLINE);
        let transfer = request::bytes(
            kind,
            (peer % mpi.size) as i32,
            TAG,
            self.block.data(),
            HEAD + len,
        );
        // SAFETY: the block has that size, and is dropped after the request.
        self.request = Some(unsafe { Request::begin(mpi.library, mpi.group, &transfer) }?);
        Ok(())
    }

    /// Begins it unless it is under way, and tells whether the block has the data and is free.
    #[inline]
    fn advance(&mut self, mpi: &Mpi, input: &Buffer, len: usize, root: usize) -> Result<bool> {
        let place = (mpi.rank + mpi.size - root) % mpi.size;
        let mut distance = match self.distance.take() {
            Some(distance) => distance?,
            None if place == 0 => {
                // SAFETY: the block is aligned, and the range is cut to its size.
                unsafe {
                    self.block.data().cast::<u32>().write(len as u32);
                    input.read(0..len.min(INLINE), self.block.data().add(HEAD));
                }
                mpi.size.next_power_of_two()
            }
            None => {
                let distance = 1 << place.trailing_zeros();
                self.message(mpi, abi::RECEIVE, mpi.rank + mpi.size - distance, INLINE)?;
                distance
            }
        };
        while distance > 0 {
            if let Some(request) = &mut self.request
                && !request.test()?
            {
                self.distance = Some(Ok(distance));
                return Ok(false);
            }
            (self.request, distance) = (None, distance / 2);
            // SAFETY: the block is aligned, has its message, and MPI is done with it.
            let sent = unsafe { self.block.data().cast::<u32>().read() } as usize;
            if sent != len {
                bail!(
                    Mismatch,
                    "a broadcast has {sent} bytes on its root, and {len} on rank {}. With ALCOLL_CHECK=off this ends the communicator. Pass the same dtype and shape on every rank.",
                    mpi.rank
                );
            }
            if distance > 0 && place + distance < mpi.size {
                self.message(mpi, abi::SEND, mpi.rank + distance, len)?;
            }
        }
        Ok(true)
    }

    fn deliver(&self, output: &Buffer) {
        // SAFETY: the range is cut to the block's size, and the broadcast has filled it.
        unsafe { output.write(0..output.len().min(INLINE), self.block.data().add(HEAD)) };
    }
}

impl Mpi {
    /// For 1 to [`INLINE`] bytes.
    pub(super) async fn broadcast_small(&self, buffer: &Buffer, root: usize) -> Result<()> {
        poll::until(|cx| {
            cx.poll_again_soon();
            let mut small = lock(&self.small);
            match small.advance(self, buffer, buffer.len(), root) {
                Ok(false) => None,
                Ok(true) if self.rank == root => Some(Ok(())),
                ended => Some(ended.map(|_| small.deliver(buffer))),
            }
        })
        .await
    }

    /// [`broadcast_small`](Self::broadcast_small), which must follow unless this gives true.
    #[inline]
    pub(super) fn broadcast_small_at_once(
        &self,
        input: &Buffer,
        output: &Buffer,
        root: usize,
    ) -> bool {
        let mut small = lock(&self.small);
        for _ in 0..TESTS_AT_ONCE {
            match small.advance(self, input, output.len(), root) {
                Ok(false) => continue,
                Ok(true) if self.rank == root => output.copy_range(input, 0..output.len()),
                Ok(true) => small.deliver(output),
                Err(error) => {
                    small.distance = Some(Err(error));
                    return false;
                }
            }
            return true;
        }
        false
    }
}
