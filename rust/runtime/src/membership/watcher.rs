//! What one world's calls and the job's membership tell each other.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use alcoll_core::{Observer, Result, bail, lock};
use alcoll_regroup::Node;

use super::Membership;

/// For how long a timeout counts against the ranks that were awaited.
const MEMORY: Duration = Duration::from_secs(60);
/// Most worlds start sooner, and need no link to find a loss.
const SLOW_START: Duration = Duration::from_millis(50);

pub struct Watcher {
    /// With the world's epoch. A first world has none until it has started.
    membership: OnceLock<(Arc<Membership>, u64)>,
    made_at: Instant,
    is_starting: AtomicBool,
    overdue: Mutex<Vec<(Instant, usize)>>,
}

impl Watcher {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            membership: OnceLock::new(),
            made_at: Instant::now(),
            is_starting: true.into(),
            overdue: Mutex::default(),
        })
    }

    pub fn attach(&self, membership: &Arc<Membership>, epoch: u64) {
        let _ = self.membership.set((membership.clone(), epoch));
    }

    /// From now on the world notices lost ranks by itself.
    pub fn note_started(&self) {
        self.is_starting.store(false, Relaxed);
        (self.membership.get()).inspect(|(it, _)| it.agent.with(|node, _| node.stop_watching()));
    }

    /// The ranks that a call has lately waited for in vain.
    pub fn overdue(&self) -> Vec<usize> {
        let overdue = lock(&self.overdue);
        let recent = overdue.iter().filter(|(at, _)| at.elapsed() < MEMORY);
        recent.map(|(_, rank)| *rank).collect()
    }

    #[cold]
    fn explain(membership: &Membership) -> Result<()> {
        match membership.agent.with(|node, _| node.summons().cloned()) {
            Some(cause) => bail!(Peer, "{cause}"),
            None => bail!(Peer, "the other ranks have regrouped without this one."),
        }
    }

    #[cold]
    fn check_start(&self, membership: &Membership) -> Result<()> {
        if self.made_at.elapsed() >= SLOW_START
            && let Some(rank) = membership.agent.with(|node, _| node.watch_next())
        {
            bail!(
                Peer,
                "rank {rank} was lost just after a regroup. Look at its output, and call alcoll.regroup() again."
            );
        }
        Ok(())
    }
}

impl Observer for Watcher {
    fn check(&self) -> Result<()> {
        match self.membership.get() {
            Some((membership, epoch)) if membership.agent.is_over(*epoch) => {
                Self::explain(membership)
            }
            Some((membership, _)) if self.is_starting.load(Relaxed) => self.check_start(membership),
            _ => Ok(()),
        }
    }

    fn note_overdue(&self, ranks: Vec<usize>) {
        let mut overdue = lock(&self.overdue);
        overdue.retain(|(_, rank)| !ranks.contains(rank));
        overdue.extend(ranks.into_iter().map(|rank| (Instant::now(), rank)));
    }

    fn note_timeout_raised(&self) {
        if let Some((membership, epoch)) = self.membership.get() {
            let is_current = |node: &Node| node.seat().is_some_and(|it| it.view.epoch == *epoch);
            (membership.agent).with(|node, _| is_current(node).then(|| node.promise_to_come()));
            // Without it, this rank may only be taken for frozen if it is slow to come.
            let _ = membership.agent.start();
        }
    }
}
