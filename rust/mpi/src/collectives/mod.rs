//! The data of one communicator, on an MPI communicator of its own.

mod exchange;
mod reduction;
mod scheduled;
mod small;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use alcoll_control::{Bodies, Collectives, Connector, Exchange, Transfer};
use alcoll_core::{Block, Buffer, Op, Result, Work, poll};
use alcoll_plugin::abi::{self, Handle};
use alcoll_plugin::invoke;

use crate::library::Library;
use crate::request::{self, Request, test_all};
use small::SmallBroadcast;

/// What a reduction or a packed broadcast moves at a time. It keeps MPI's temporary buffers, and
/// ours, small enough for malloc to reuse and for the cache to hold.
const WINDOW: usize = 4 << 20;

/// How many windows of an allreduce are on their way at once.
const LANES: usize = 2;

/// With a frame's head, this much is one packet of the transport.
const INLINE: usize = 3968;

/// MPI's tags. A user's own travels in the envelope.
const BODIES: i32 = 1;
/// The first of one for each lane. Small broadcasts have the next.
const EXCHANGES: i32 = 2;

pub struct Mpi {
    library: &'static Library,
    group: Handle,
    rank: usize,
    size: usize,
    /// At most a window for each lane, kept between calls to spare its page faults.
    scratch: [Mutex<Option<Block>>; LANES],
    small: Mutex<SmallBroadcast>,
    /// Whether a thread is making a communicator from this one. It outlives a wait that is given up.
    is_selecting: Arc<AtomicBool>,
}

/// Lowers a flag when it is dropped.
struct Lowered(Arc<AtomicBool>);

impl Drop for Lowered {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

struct Body(Vec<Request>);

impl Transfer for Body {
    fn test(&mut self) -> Result<bool> {
        test_all(&mut self.0)
    }
}

impl Mpi {
    pub fn on(
        library: &'static Library,
        group: Handle,
        rank: usize,
        size: usize,
    ) -> Result<Arc<dyn Collectives>> {
        let (scratch, is_selecting) = Default::default();
        Ok(Arc::new(Self {
            library,
            group,
            rank,
            size,
            scratch,
            small: Mutex::new(SmallBroadcast::new()?),
            is_selecting,
        }))
    }

    /// Waits for the operations of a collective.
    #[inline]
    async fn complete(&self, mut requests: &mut [Request]) -> Result<()> {
        poll::until(|cx| {
            cx.poll_again_soon();
            while let Some(first) = requests.first_mut() {
                match first.test() {
                    Ok(true) => requests = &mut std::mem::take(&mut requests)[1..],
                    Ok(false) => return None,
                    Err(error) => return Some(Err(error)),
                }
                cx.progress();
            }
            Some(Ok(()))
        })
        .await
    }

    /// # Safety
    /// As for [`Request::stream`].
    unsafe fn body(&self, model: abi::Transfer, len: usize) -> Result<Box<dyn Transfer>> {
        let mut requests = Vec::new();
        // SAFETY: passed on from the caller.
        unsafe { Request::stream(self.library, self.group, model, len, &mut requests) }?;
        Ok(Box::new(Body(requests)))
    }
}

impl Connector for Mpi {
    fn connect<'a>(
        &'a self,
        members: &'a [usize],
        rank: usize,
        _: &'a [&'a [u8]],
    ) -> Work<'a, Arc<dyn Collectives>> {
        Box::pin(async move {
            // MPI forbids two at once on one parent with one tag.
            poll::until(|cx| {
                cx.awaits_other("an earlier group that is still being made");
                (!self.is_selecting.swap(true, SeqCst)).then_some(())
            })
            .await;
            let (parent, selecting) = (self.group, Lowered(self.is_selecting.clone()));
            let listed: Vec<_> = members.iter().map(|&member| member as i32).collect();
            let select = self.library.blocking(&[], move |plugin| {
                let (mut group, _selecting, count) = (0, selecting, listed.len() as i32);
                // SAFETY: a parent that a rank has given up on is never freed, and the call fills `group`.
                unsafe {
                    invoke!(
                        plugin,
                        group_select(parent, listed.as_ptr(), count, &mut group)
                    )
                }?;
                Ok(group)
            });
            Self::on(self.library, select.await?, rank, members.len())
        })
    }
}

impl Bodies for Mpi {
    unsafe fn begin_send(&self, to: usize, data: *mut u8, len: usize) -> Result<Box<dyn Transfer>> {
        // SAFETY: passed on from the caller.
        unsafe { self.body(request::send(to, BODIES, data), len) }
    }

    unsafe fn begin_receive(
        &self,
        from: usize,
        data: *mut u8,
        len: usize,
    ) -> Result<Box<dyn Transfer>> {
        // SAFETY: passed on from the caller.
        unsafe { self.body(request::receive(from, BODIES, data), len) }
    }
}

impl Collectives for Mpi {
    fn name(&self) -> &'static str {
        "mpi"
    }

    fn yielding(&self) -> Duration {
        crate::library::YIELDING
    }

    fn inline_limit(&self) -> usize {
        INLINE
    }

    fn reduce<'a>(
        &'a self,
        input: &'a Buffer,
        output: &'a Buffer,
        op: Op,
        root: Option<usize>,
    ) -> Work<'a> {
        Box::pin(self.reduce_windows(input, output, op, root))
    }

    fn reduce_scatter<'a>(&'a self, inputs: &'a [Buffer], output: &'a Buffer, op: Op) -> Work<'a> {
        Box::pin(self.reduce_scatter_windows(inputs, output, op))
    }

    fn broadcast<'a>(&'a self, buffer: &'a Buffer, root: usize) -> Work<'a> {
        match buffer.len() {
            1..=INLINE => Box::pin(self.broadcast_small(buffer, root)),
            _ => Box::pin(self.broadcast_windows(buffer, root)),
        }
    }

    fn broadcast_at_once(&self, input: &Buffer, output: &Buffer, root: usize) -> bool {
        self.broadcast_small_at_once(input, output, root)
    }

    fn exchange<'a>(&'a self, exchange: Exchange<'a>) -> Work<'a> {
        Box::pin(self.swap(exchange))
    }

    fn bodies(&self) -> Option<&dyn Bodies> {
        Some(self)
    }

    fn free(&self) {
        // SAFETY: the group is live, and nothing of it remains in flight.
        unsafe { self.library.free(self.group) };
    }
}
