//! Sends and receives as work that can be awaited.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use alcoll_algos::Carrier;
use alcoll_control::Transfer;
use alcoll_core::{Buffer, PollContext, Result, bail, lock, name_ranks, poll};
use smallvec::SmallVec;

use super::Tcp;
use crate::mesh::{Direction, Links, Mesh, Stream};

/// One of a communicator's streams, with each of its ranks.
#[derive(Clone, Copy)]
pub struct Channel<'a> {
    tcp: &'a Tcp,
    stream: Stream,
}

/// A send or a receive. It must be dropped before its memory.
pub struct Posted {
    mesh: Mesh,
    /// In the world.
    peer: usize,
    id: u64,
    direction: Direction,
    /// Counts of the stream's bytes: where it ends, and how far the stream was at the last look.
    end: u64,
    done: u64,
    has_moved: bool,
    /// Where a send that is written ends on the wire.
    mark: Option<u64>,
}

pub type Batch = SmallVec<[Posted; 2]>;

impl Posted {
    /// How many of its bytes have yet to be written or to arrive.
    fn look(&mut self, links: &mut Links) -> u64 {
        let mux = &mut links.to(self.peer).mux;
        let done = mux.done(self.id, self.direction).min(self.end);
        self.has_moved = std::mem::replace(&mut self.done, done) != done;
        if done == self.end && self.direction == Direction::Send {
            self.mark.get_or_insert(mux.wire_end(self.id, self.end));
        }
        self.end - done
    }
}

impl Transfer for Posted {
    fn test(&mut self) -> Result<bool> {
        let mesh = self.mesh.clone();
        let links = &mut *mesh.links();
        links.pump()?;
        Ok(self.look(links) == 0
            && self
                .mark
                .is_none_or(|mark| links.to(self.peer).sent() >= mark))
    }

    fn has_moved(&self) -> bool {
        self.has_moved
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        if self.done < self.end
            && let Some(mut links) = self.mesh.clone().links_if_ours()
            && self.look(&mut links) > 0
        {
            links.to(self.peer).mux.abandon(self.id, self.direction);
        }
    }
}

/// The control plane watches only its neighbours' links.
fn audit(links: &mut Links, cx: &PollContext, peer: usize) -> Result<()> {
    match cx.is_audit().then(|| links.loss(peer)).flatten() {
        Some(what) => bail!(Peer, "{} {what}", name_ranks(&[peer])),
        None => Ok(()),
    }
}

impl<'a> Channel<'a> {
    pub fn new(tcp: &'a Tcp, stream: Stream) -> Self {
        Self { tcp, stream }
    }

    pub fn post(self, peer: usize, direction: Direction, data: &Buffer) -> Posted {
        let (mesh, peer) = (self.tcp.mesh.clone(), self.tcp.world_ranks[peer]);
        // SAFETY: a buffer's memory lasts for its call, and `Posted` abandons what it has not seen end.
        let end = unsafe { mesh.links().post(peer, self.stream, direction, data) };
        Posted {
            mesh,
            peer,
            id: self.stream.id,
            direction,
            end,
            done: end - data.len() as u64,
            has_moved: false,
            mark: None,
        }
    }

    /// Posts those that are not empty.
    pub fn post_all(
        self,
        direction: Direction,
        all: impl Iterator<Item = (usize, Buffer)>,
    ) -> Batch {
        let all = all.filter(|(_, data)| !data.is_empty());
        all.map(|(peer, data)| self.post(peer, direction, &data))
            .collect()
    }

    /// Waits until fewer than `limit` of its bytes are left, and gives how many. Only
    /// [`Tcp::drive`] moves them.
    pub async fn advance(self, posted: &mut Posted, limit: usize) -> Result<usize> {
        let left = poll::until(|cx| {
            let links = &mut *self.tcp.mesh.links();
            let left = posted.look(links) as usize;
            posted.has_moved.then(|| cx.progress());
            if left < limit {
                return Some(Ok(left));
            }
            audit(links, cx, posted.peer).err().map(Err)
        });
        let left = left.await?;
        if let Some(mark) = posted.mark {
            let mut unsent = lock(&self.tcp.unsent);
            let last = unsent.pop_if(|(peer, _)| *peer == posted.peer);
            unsent.push((posted.peer, last.map_or(mark, |(_, other)| mark.max(other))));
        }
        Ok(left)
    }

    pub async fn complete(self, batch: &mut [Posted]) -> Result<()> {
        for posted in batch {
            self.advance(posted, 1).await?;
        }
        Ok(())
    }
}

impl Carrier for Channel<'_> {
    async fn transfer(
        &self,
        sends: &[(usize, Buffer)],
        receives: &[(usize, Buffer)],
    ) -> Result<()> {
        let post = |direction, (peer, data): &(usize, Buffer)| self.post(*peer, direction, data);
        let receives = receives.iter().map(|it| post(Direction::Receive, it));
        let sends = sends.iter().map(|it| post(Direction::Send, it));
        self.complete(&mut receives.chain(sends).collect::<Batch>())
            .await
    }
}

impl Tcp {
    /// Runs a collective, and moves the links' bytes between its polls.
    pub(super) async fn drive(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let mut work = pin!(work);
        let pump = |cx: &PollContext| {
            cx.poll_again_soon();
            self.mesh.links().pump().map(drop)
        };
        let driven = poll_fn(|context| match work.as_mut().poll(context) {
            Poll::Pending => pump(PollContext::of(context))
                .err()
                .map_or(Poll::Pending, |error| Poll::Ready(Err(error))),
            ready => ready,
        });
        driven.await?;
        // The peers must not depend on this process, which may be about to end.
        let flushed = poll::until(|cx| {
            let (links, unsent) = (&mut *self.mesh.links(), &mut *lock(&self.unsent));
            unsent.retain(|&(peer, mark)| links.to(peer).sent() < mark);
            let Some(&(peer, _)) = unsent.first() else {
                return Some(Ok(()));
            };
            cx.poll_again_soon();
            links
                .pump()
                .and_then(|_| audit(links, cx, peer))
                .err()
                .map(Err)
        });
        flushed.await
    }
}
