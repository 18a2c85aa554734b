//! What the supervisor needs of a job's ranks, wherever they run.

use std::io;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::inbox::{Event, Watch};
use super::output::Output;
use super::verdict::Verdict;

/// Ranks take orders and give reports. The decisions are the supervisor's. No method blocks.
pub(super) trait Ranks {
    /// The descriptors to wait for before the next `advance`.
    fn watched(&self) -> Vec<Watch<'_>>;
    /// When to call `advance` even if nothing happens.
    fn due(&self) -> Option<Instant>;
    fn advance(&mut self, events: &[Event], output: &mut Output) -> io::Result<Vec<Report>>;
    fn order(&mut self, order: Order);
    fn stage(&self) -> Stage;
    /// The ranks that have not ended.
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

/// Signals go by number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Report {
    Exited {
        rank: usize,
        failure: Option<Verdict>,
        lost_peer: bool,
    },
    /// The job cannot start.
    NotStarted(Verdict),
    /// `Order::End` came before all ranks had started.
    CutShort(Verdict),
    /// A host is gone, and its ranks with it.
    Lost(Verdict),
    /// Something on a host asked the job to end by this signal.
    Interrupted(i32),
    /// For the user.
    Note(String),
}
