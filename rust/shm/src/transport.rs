//! The rings as a transport, for a control plane beside another library's data on one host.

use std::collections::VecDeque;
use std::sync::Arc;

use alcoll_control::{Transport, TransportProperties};
use alcoll_core::Result;

use crate::segment::Segment;
use crate::segment::for_each_run;
use crate::segment::roster::DIED;

pub struct Rings {
    segment: Arc<Segment>,
    rank: usize,
    /// For each rank, what its ring has had no room for.
    outgoing: Vec<VecDeque<u8>>,
}

impl Rings {
    pub fn new(segment: Arc<Segment>, rank: usize) -> Result<Self> {
        (0..segment.size()).try_for_each(|to| segment.allocate_ring(rank, to))?;
        let outgoing = vec![VecDeque::new(); segment.size()];
        Ok(Self {
            segment,
            rank,
            outgoing,
        })
    }
}

impl Transport for Rings {
    fn properties(&self) -> TransportProperties {
        TransportProperties {
            shows_all: true,
            ..TransportProperties::default()
        }
    }

    fn write(&mut self, to: usize, bytes: &[u8]) {
        self.outgoing[to].extend(bytes);
        self.backlog(to);
    }

    fn backlog(&mut self, to: usize) -> usize {
        let outgoing = &mut self.outgoing[to];
        if !outgoing.is_empty() {
            let (cursors, ring, capacity) = self.segment.ring(self.rank, to);
            let (position, space) = cursors.space(capacity);
            let (bytes, _) = outgoing.as_slices();
            let len = space.min(bytes.len());
            // SAFETY: the runs are free ring memory.
            cursors.commit(for_each_run(
                (ring, capacity),
                position,
                0..len,
                |part, run| unsafe {
                    run.copy_from_nonoverlapping(bytes[part.start..].as_ptr(), part.len());
                },
            ));
            outgoing.drain(..len);
        }
        outgoing.len()
    }

    fn poll(&mut self, deliver: &mut dyn FnMut(usize, &[u8])) -> Result<bool> {
        for peer in 0..self.segment.size() {
            self.backlog(peer);
            let (cursors, ring, capacity) = self.segment.ring(peer, self.rank);
            if let (position, len @ 1..) = cursors.content() {
                cursors.release(for_each_run(
                    (ring, capacity),
                    position,
                    0..len,
                    |part, run| {
                        // SAFETY: the run is committed ring memory.
                        deliver(peer, unsafe { std::slice::from_raw_parts(run, part.len()) });
                    },
                ));
            }
        }
        Ok(false)
    }

    fn loss(&mut self, rank: usize) -> Option<String> {
        (!self.segment.is_locked(rank)).then(|| DIED.into())
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        self.segment.leave(self.rank, None);
    }
}
