//! Rabenseifner's allreduce over MPI's messages, straight on the data.
//!
//! Libraries tune their blocking collectives, and build the non-blocking ones from simple trees
//! with copies. For large windows this schedule measures faster than those.

use alcoll_algos::schedule::{Merge, plan};
use alcoll_core::Algorithm;
use alcoll_core::reduce::Kernel;
use alcoll_core::{Block, Buffer, Result, lock};

use super::{EXCHANGES, Mpi};
use crate::request::{self, Request};
use alcoll_plugin::abi;

/// The smallest window for which that holds.
pub const SCHEDULED: usize = 8 << 10;

impl Mpi {
    /// Reduces a buffer of one piece, which holds accumulators, in place.
    pub(super) async fn allreduce_scheduled(
        &self,
        kernel: Kernel,
        data: &Buffer,
        lane: usize,
    ) -> Result<()> {
        let (wide, tag) = (kernel.wide_size(), EXCHANGES + lane as i32);
        let kept = lock(&self.scratch[lane])
            .take()
            .filter(|scratch| scratch.size() >= data.len());
        let scratch = kept.map_or_else(|| Block::new(data.len()), Ok)?;
        let at = |element: usize| data.pieces()[0].data.wrapping_add(element * wide);
        for round in plan(
            Algorithm::Rabenseifner,
            self.rank,
            self.size,
            0,
            data.len() / wide,
        ) {
            let (mut requests, mut used) = (Vec::with_capacity(2), 0);
            for receive in &round.receives {
                let len = receive.range.len() * wide;
                let to = if matches!(receive.merge, Merge::Copy) {
                    at(receive.range.start)
                } else {
                    used += len;
                    scratch.data().wrapping_add(used - len)
                };
                let transfer = request::bytes(abi::RECEIVE, receive.from as i32, tag, to, len);
                // SAFETY: a round's operands fit the scratch block, and its ranges the data.
                requests.push(unsafe { Request::begin(self.library, self.group, &transfer) }?);
            }
            for send in &round.sends {
                let transfer = request::bytes(
                    abi::SEND,
                    send.to as i32,
                    tag,
                    at(send.range.start),
                    send.range.len() * wide,
                );
                // SAFETY: as above.
                requests.push(unsafe { Request::begin(self.library, self.group, &transfer) }?);
            }
            self.complete(&mut requests).await?;
            let mut theirs = scratch.data();
            for receive in &round.receives {
                let ours = at(receive.range.start);
                let (left, right) = match receive.merge {
                    Merge::Copy => continue,
                    Merge::ReduceOursFirst => (ours, theirs),
                    Merge::ReduceTheirsFirst => (theirs, ours),
                };
                // SAFETY: both hold that many accumulators, and MPI is done with them.
                unsafe { kernel.combine(left, right, ours, receive.range.len()) };
                theirs = theirs.wrapping_add(receive.range.len() * wide);
            }
        }
        *lock(&self.scratch[lane]) = Some(scratch);
        Ok(())
    }
}
