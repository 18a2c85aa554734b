//! Portable algorithms as pure schedules: what one rank sends, receives and reduces, round by round.
//!
//! A schedule does no I/O, so it runs over any transport, and the tests prove it symbolically. An
//! executor must keep to this model:
//!
//! - Each rank has one work buffer, which starts as its input and ends as its result.
//! - Rounds run in order. A round's transfers run concurrently, except that sends to one peer go in
//!   the order listed, as do receives from one peer.
//! - Messages between two ranks match in the order sent. A send may block until it is received.
//! - A [`Merge::Copy`] lands directly in the work buffer. Other receives land in scratch space, and
//!   are merged in the order listed once all of the round's transfers are done.
//!
//! In return no transfer or round is empty, a copy overlaps no other transfer of its round, scratch
//! space as large as the work buffer is enough, and a broadcast never writes to its root's buffer.
//!
//! Costs are given for `p` ranks and `n` elements, in rounds and in elements sent by one rank.

mod broadcast;
mod butterfly;
mod chain;
mod ring;
mod round;
#[cfg(test)]
mod tests;

pub use round::{Incoming, Merge, Outgoing, Round};

/// A portable algorithm for allreduce or for broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// Allreduce in the fewest rounds, for short buffers.
    RecursiveDoubling,
    /// Allreduce with the least traffic, all of it between neighbours.
    Ring,
    /// Allreduce on two opposed rings, for links that carry both directions at once.
    BidirectionalRing,
    /// Allreduce with a ring's traffic in a logarithmic number of rounds.
    Rabenseifner,
    /// Allreduce with the same bits on every backend and device.
    RankOrder,
    /// Broadcast in the fewest rounds, for short buffers.
    BinomialTree,
    /// Broadcast that keeps every link busy, for long buffers.
    ScatterAllgather,
}

impl Algorithm {
    /// The algorithms for allreduce.
    pub const ALLREDUCE: [Self; 5] = [
        Self::RecursiveDoubling,
        Self::Ring,
        Self::BidirectionalRing,
        Self::Rabenseifner,
        Self::RankOrder,
    ];

    /// The algorithms for broadcast.
    pub const BROADCAST: [Self; 2] = [Self::BinomialTree, Self::ScatterAllgather];

    /// The name that users pass.
    pub const fn name(self) -> &'static str {
        match self {
            Self::RecursiveDoubling => "recursive_doubling",
            Self::Ring => "ring",
            Self::BidirectionalRing => "bidirectional_ring",
            Self::Rabenseifner => "rabenseifner",
            Self::RankOrder => "rank_order",
            Self::BinomialTree => "binomial_tree",
            Self::ScatterAllgather => "scatter_allgather",
        }
    }
}

/// The rounds that `rank`, one of `size`, runs on a buffer of `count` elements. An allreduce ignores
/// `root`.
///
/// # Panics
/// Unless `rank`, and a broadcast's `root`, are below `size`.
pub fn plan(
    algorithm: Algorithm,
    rank: usize,
    size: usize,
    root: usize,
    count: usize,
) -> Vec<Round> {
    assert!(rank < size, "rank {rank} is not in 0..{size}");
    let mut rounds = match algorithm {
        Algorithm::RecursiveDoubling => butterfly::recursive_doubling(rank, size, count),
        Algorithm::Ring => ring::one_way(rank, size, count),
        Algorithm::BidirectionalRing => ring::both_ways(rank, size, count),
        Algorithm::Rabenseifner => butterfly::rabenseifner(rank, size, count),
        Algorithm::RankOrder => chain::rank_order(rank, size, count),
        Algorithm::BinomialTree => broadcast::binomial_tree(rank, size, root, count),
        Algorithm::ScatterAllgather => broadcast::scatter_allgather(rank, size, root, count),
    };
    rounds.retain(|round| !round.is_empty());
    rounds
}
