//! What the supervisor needs of a job's ranks, wherever they run.

use std::io;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::Site;
use super::inbox::{Event, Watch};
use super::output::Output;
use super::verdict::{Failure, Verdict};
use crate::supervision::Bulletin;

/// Ranks take orders and give reports. The decisions are the supervisor's. No method blocks.
pub(super) trait Ranks {
    /// The descriptors to wait for before the next `advance`.
    fn watched(&self) -> Vec<Watch<'_>>;
    /// When to call `advance` even if nothing happens.
    fn due(&self) -> Option<Instant>;
    fn advance(&mut self, events: &[Event], output: &mut Output) -> io::Result<Vec<Report>>;
    fn order(&mut self, order: Order);
    /// An order for one host.
    fn order_at(&mut self, site: Site, order: Order);
    fn stage(&self) -> Stage;
    /// The processes that have not ended.
    fn running(&self) -> Vec<usize>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Stage {
    Starting,
    Running,
    /// No rank is left, and no process that is still handling a request to end.
    Ended,
    /// Nor is any other descendant.
    Swept,
    /// And all their output has reached the relays.
    Done,
}

/// Signals go by number. So do processes: a first rank by its rank, a newcomer by a higher one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Order {
    /// Pass on a signal that does not end the job.
    Signal(i32),
    /// Start no more ranks, and signal those that run and their children.
    End(i32),
    /// End what the ranks have left behind.
    Sweep,
    Kill,
    /// Let ranks see that this one has ended.
    MarkExit(usize),
    /// This and the rest are for elastic jobs.
    Start(Newcomer),
    /// Kill this process if it still runs, and all that it has started.
    Dismiss(usize),
    /// Ask this process to leave at the next commit.
    Retire(usize),
    Publish(Bulletin),
    /// No newcomer will follow, so the ranks have ended once none runs.
    Close,
    /// This host is needed no longer.
    Release,
}

/// A process that is started into a running job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Newcomer {
    pub process: usize,
    /// `RANK` and `WORLD_SIZE`.
    pub rank: usize,
    pub size: usize,
    /// `LOCAL_RANK` and `LOCAL_WORLD_SIZE`.
    pub slot: usize,
    pub slots: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Report {
    Exited {
        process: usize,
        failure: Option<Failure>,
        lost_peer: bool,
    },
    /// The job cannot start.
    NotStarted(Verdict),
    /// `Order::End` came before all ranks had started.
    CutShort(Verdict),
    /// A host is gone, and its ranks with it. In an elastic job, it may also never have started.
    HostDown(Site, Verdict),
    /// Something on a host asked the job to end by this signal.
    Interrupted(i32),
    /// For the user.
    Note(String),
    /// This and the rest come in elastic jobs. A host has started its first processes.
    HostUp(Site),
    /// A process waits to be admitted, with this card, or waits no longer.
    Offer(usize, Option<String>),
    /// An epoch, and its processes in rank order.
    World(u64, Vec<u64>),
    /// The hosts that may be used from now on, with their slots.
    Discovered(Vec<(Site, usize)>),
}
