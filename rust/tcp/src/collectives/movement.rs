//! Broadcast and the exchanges, which only move bytes.

use alcoll_control::Exchange;
use alcoll_core::{Buffer, Result};

use super::channel::Batch;
use super::{FEW, MOVES, Tcp};
use crate::mesh::Direction::{Receive, Send};

/// From this size on a broadcast is bound by the busiest link, and no longer by the hops.
const LONG: usize = 1 << 20;

/// A node's parent and children in the tree of a broadcast from node 0. With n bytes and p ranks:
///
/// | Tree | For | Hops | A rank sends |
/// |---|---|---|---|
/// | binomial | short data | log p | up to n log p |
/// | chain | long data among few | p - 1 | n |
/// | binary | long data among many | log p | 2n |
fn tree(node: usize, size: usize, len: usize) -> (Option<usize>, Vec<usize>) {
    let (parent, mut children): (_, Vec<_>) = if len < LONG {
        let levels = (node | size.next_power_of_two()).trailing_zeros();
        let children = (0..levels).rev().map(|level| node + (1 << level));
        (node.checked_sub(1 << levels), children.collect())
    } else {
        let width = if size <= FEW { 1 } else { 2 };
        let children = (1..=width).map(|child| width * node + child);
        (node.checked_sub(1).map(|it| it / width), children.collect())
    };
    children.retain(|&child| child < size);
    (parent, children)
}

impl Tcp {
    /// A rank passes bytes on as they come.
    pub(super) async fn spread(&self, buffer: &Buffer, root: usize) -> Result<()> {
        let (channel, size, len) = (self.channel(MOVES), self.size(), buffer.len());
        let (parent, children) = tree((self.rank + size - root) % size, size, len);
        let rank_of = |node: usize| (node + root) % size;
        let mut arrival = parent.map(|parent| channel.post(rank_of(parent), Receive, buffer));
        let (mut passed, mut sends) = (0, Batch::new());
        while passed < len {
            let arrived = match &mut arrival {
                Some(arrival) => len - channel.advance(arrival, len - passed).await?,
                None => len,
            };
            let parts =
                (children.iter()).map(|&child| (rank_of(child), buffer.part(passed..arrived)));
            sends.extend(channel.post_all(Send, parts));
            passed = arrived;
        }
        channel.complete(&mut sends).await
    }

    pub(super) async fn swap(&self, exchange: Exchange<'_>) -> Result<()> {
        let Exchange { sends, places, .. } = exchange;
        let copy_own = async {
            if let Some(own) = sends.to(self.rank) {
                places[self.rank].copy_from(own).await;
            }
        };
        if exchange.is_to_all && self.size() > FEW {
            copy_own.await;
            return self.allgather(places).await;
        }
        let (channel, whole) = (self.channel(MOVES), |data| Buffer::joined([data]));
        let inbound = self.others().rev().map(|from| (from, whole(&places[from])));
        let outbound = self
            .others()
            .filter_map(|to| Some((to, whole(sends.to(to)?))));
        let mut batch = channel.post_all(Receive, inbound);
        batch.extend(channel.post_all(Send, outbound));
        copy_own.await;
        channel.complete(&mut batch).await
    }

    /// Bruck's, in place: a rank passes on all that it has, which doubles in each of log p rounds.
    async fn allgather(&self, places: &[Buffer]) -> Result<()> {
        let (channel, rank, size) = (self.channel(MOVES), self.rank, self.size());
        for distance in (0..size.next_power_of_two().ilog2()).map(|round| 1 << round) {
            let count = distance.min(size - distance);
            let known_to = |last: usize| {
                Buffer::joined((0..count).map(|back| &places[(last + size - back) % size]))
            };
            let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
            let mut batch = channel.post_all(Receive, [(from, known_to(from))].into_iter());
            batch.extend(channel.post_all(Send, [(to, known_to(rank))].into_iter()));
            channel.complete(&mut batch).await?;
        }
        Ok(())
    }
}
