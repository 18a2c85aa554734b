//! Collectives for ranks on several hosts, made of three backends.
//!
//! The *flat* one spans all ranks. It compares every call, so that errors name the right ranks, and
//! runs those that would send no fewer bytes in stages. For the others, the ranks of a host work
//! with their first, its *leader*, over the *local* backend, and only leaders use the network.

mod movement;
mod parts;
mod reduction;
mod startup;

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

pub use parts::AbortOnDrop;
use parts::{SpinningDoorbell, Unfinished};
pub use startup::{ClusterStartup, LocalStarter, host_label};

use alcoll_core::{
    Backend, Buffer, CallSignature, Doorbell, Error, ErrorKind, Kind, Messages, Op, Peers,
    Properties, Receiver, Result, Sends, Work, poll, split,
};

/// What a stage takes at a time. Stages overlap, so a short tensor needs small windows. A long one
/// needs large ones, since the network is idle for a round trip or two between them.
fn window_for(len: usize) -> usize {
    (len / 8).next_power_of_two().clamp(1 << 20, 4 << 20)
}

/// Which ranks share a host.
struct Hosts {
    /// Each rank's host. Hosts are numbered in the order of their leaders.
    of: Vec<usize>,
    /// Each host's ranks, ascending.
    ranks: Vec<Vec<usize>>,
    leaders: Vec<usize>,
}

impl Hosts {
    /// From a label for each rank.
    fn new<T: Hash + Eq>(labels: impl Iterator<Item = T>) -> Self {
        let (mut numbers, mut of, mut ranks) =
            (HashMap::new(), Vec::new(), Vec::<Vec<usize>>::new());
        for (rank, label) in labels.enumerate() {
            let host = *numbers.entry(label).or_insert(ranks.len());
            ranks.resize_with(ranks.len().max(host + 1), Vec::new);
            ranks[host].push(rank);
            of.push(host);
        }
        Self {
            of,
            leaders: ranks.iter().map(|ranks| ranks[0]).collect(),
            ranks,
        }
    }

    fn beside(&self, rank: usize) -> &[usize] {
        &self.ranks[self.of[rank]]
    }

    /// A rank's number on its host.
    fn local_rank(&self, rank: usize) -> usize {
        self.beside(rank)
            .binary_search(&rank)
            .expect("a rank is on its own host")
    }

    fn has_company(&self) -> bool {
        self.ranks.len() < self.of.len()
    }
}

struct Hierarchy {
    flat: Box<dyn Backend>,
    local: Box<dyn Backend>,
    /// Only on leaders.
    across: Option<Box<dyn Backend>>,
    hosts: Hosts,
    rank: usize,
    world_ranks: Vec<usize>,
    unfinished: Unfinished,
}

impl Hierarchy {
    async fn assemble(
        flat: AbortOnDrop,
        local: AbortOnDrop,
        hosts: Hosts,
        rank: usize,
        world_ranks: Vec<usize>,
    ) -> Result<Box<dyn Backend>> {
        let mut across = None;
        if hosts.local_rank(rank) == 0 {
            let made = split(&*flat, &hosts.leaders, 0).await;
            across = Some(local.or_leave(flat.or_leave(made))?);
        }
        Ok(Box::new(Self {
            flat: flat.confirm(),
            local: local.confirm(),
            across,
            hosts,
            rank,
            world_ranks,
            unfinished: Unfinished::default(),
        }))
    }

    async fn subgroup(&self, members: &[usize], serial: u64) -> Result<Box<dyn Backend>> {
        let hosts = Hosts::new(members.iter().map(|&member| self.hosts.of[member]));
        let rank = members
            .iter()
            .position(|&member| member == self.rank)
            .expect("only members split");
        let neighbours: Vec<_> = hosts
            .beside(rank)
            .iter()
            .map(|&beside| self.hosts.local_rank(members[beside]))
            .collect();
        // Calls on the local backend alone would start a progress thread for all communicators.
        if hosts.ranks.len() == 1 && self.flat.properties().allows_progress_thread {
            return self.locally(self.local.split(&neighbours, serial)).await;
        }
        let flat = AbortOnDrop::new(self.flat.split(members, serial).await?);
        if hosts.ranks.len() == 1 || !hosts.has_company() {
            return Ok(flat.confirm());
        }
        let local = AbortOnDrop::new(
            flat.or_leave(self.locally(self.local.split(&neighbours, serial)).await)?,
        );
        let world_ranks = members
            .iter()
            .map(|&member| self.world_ranks[member])
            .collect();
        Self::assemble(flat, local, hosts, rank, world_ranks).await
    }

    /// Runs work of the local backend, which has its own numbers for the ranks that it awaits.
    fn locally<'a, T: 'a>(&'a self, work: Work<'a, T>) -> impl Future<Output = Result<T>> + 'a {
        poll::renumbered(work, self.hosts.beside(self.rank))
    }

    fn between_hosts<'a>(&'a self, work: Work<'a>) -> impl Future<Output = Result<()>> + 'a {
        poll::renumbered(work, &self.hosts.leaders)
    }

    /// Whether the comparison can carry that many bytes from each rank, which leaves nothing to stage.
    fn is_inline(&self, bytes: usize) -> bool {
        bytes <= self.flat.properties().inline_limit / (self.hosts.of.len() - 1)
    }

    async fn check(&self, signature: &CallSignature<'_>) -> Result<()> {
        if self.flat.properties().compares && !signature.is_compared() {
            self.flat.barrier(signature).await?;
        }
        Ok(())
    }

    async fn in_stages(&self, stages: impl Future<Output = Result<()>>) -> Result<()> {
        stages.await.map_err(|error| match error.kind() {
            // Only a host's own ranks have seen it, so it cannot leave all ranks in step.
            ErrorKind::Mismatch if error.is_harmless() => Error::new(
                ErrorKind::Mismatch,
                format!("{error} With ALCOLL_CHECK=off, this ends the communicator."),
            ),
            _ => error,
        })
    }
}

impl Backend for Hierarchy {
    fn properties(&self) -> Properties {
        Properties {
            gathers_in_place: false,
            ..self.flat.properties()
        }
    }

    fn check_caller(&self) -> Result<()> {
        self.flat.check_caller()
    }

    fn peers(&self) -> &dyn Peers {
        self.flat.peers()
    }

    fn barrier<'a>(&'a self, signature: &'a CallSignature<'a>) -> Work<'a> {
        self.flat.barrier(signature)
    }

    fn reduce<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        op: Op,
        root: Option<usize>,
    ) -> Work<'a> {
        if self.is_inline(input.len()) {
            return self.flat.reduce(signature, input, output, op, root);
        }
        self.unfinished.track(async move {
            self.check(signature).await?;
            self.in_stages(self.reduce_groups(&signature.compared(), input, output, op, root))
                .await
        })
    }

    fn reduce_scatter<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        inputs: &'a [Buffer],
        output: &'a Buffer,
        op: Op,
    ) -> Work<'a> {
        self.flat.reduce_scatter(signature, inputs, output, op)
    }

    fn broadcast<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        root: usize,
    ) -> Work<'a> {
        if self.is_inline(output.len()) {
            return self.flat.broadcast(signature, input, output, root);
        }
        self.unfinished.track(async move {
            self.check(signature).await?;
            self.in_stages(self.spread(&signature.compared(), input, output, root))
                .await
        })
    }

    fn exchange<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        note: &'a [u8],
        sends: &'a Sends,
        receiver: &'a mut dyn Receiver,
    ) -> Work<'a> {
        match (signature.call().kind, sends) {
            // In these calls either all ranks send to all, or none does.
            (Kind::Allgather | Kind::AllgatherObject, Sends::ToAll(data)) => self
                .unfinished
                .track(self.allgather(signature, note, data, receiver)),
            _ => self.flat.exchange(signature, note, sends, receiver),
        }
    }

    fn split<'a>(&'a self, members: &'a [usize], serial: u64) -> Work<'a, Box<dyn Backend>> {
        Box::pin(self.subgroup(members, serial))
    }

    fn messages(&self) -> &dyn Messages {
        self.flat.messages()
    }

    fn doorbell(&self) -> Arc<dyn Doorbell> {
        let yielding = self.flat.doorbell().spin_policy().yielding;
        Arc::new(SpinningDoorbell {
            bell: self.local.doorbell(),
            yielding,
        })
    }

    fn leave(&self, failure: Option<&Error>) {
        // The stages know nothing of each other, so all must hear of a call that stays unfinished.
        let untidy = self
            .unfinished
            .is_any()
            .then(|| Error::left(&[self.rank], &self.world_ranks));
        // Under this rank's number here, not the one that it has in a stage.
        let failure = failure
            .map(|failure| failure.relayed_by(self.rank, &self.world_ranks))
            .or(untidy);
        for backend in [&self.local, &self.flat].into_iter().chain(&self.across) {
            backend.leave(failure.as_ref());
        }
    }
}

/// Runs `windows` through two stages on the local backend and one between hosts. While a window
/// is between hosts, the next goes up and the one before comes down.
async fn pipeline<'a>(
    windows: usize,
    up: impl Fn(usize) -> Work<'a> + Sync,
    across: impl Fn(usize) -> Work<'a>,
    down: impl Fn(usize) -> Work<'a> + Sync,
) -> Result<()> {
    for step in 0..windows + 2 {
        let window = |behind: usize| step.checked_sub(behind).filter(|&window| window < windows);
        let local: Work<'_> = Box::pin(async {
            if let Some(window) = window(0) {
                up(window).await?;
            }
            match window(2) {
                Some(window) => down(window).await,
                None => Ok(()),
            }
        });
        match window(1) {
            Some(window) => poll::join(vec![across(window), local]).await?,
            None => local.await?,
        }
        if step + 2 < windows {
            poll::pause().await;
        }
    }
    Ok(())
}
