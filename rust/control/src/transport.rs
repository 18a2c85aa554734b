//! What the control plane needs of a network.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use alcoll_core::{Error, Result, Work};

use crate::collectives::Connector;

/// An ordered stream of bytes from each rank of the world to each other, made when first used.
/// Nothing here blocks.
pub trait Transport: Send {
    /// What never changes about it.
    fn properties(&self) -> TransportProperties;

    /// The data backend that shares its connections, if there is one.
    fn connector(&self) -> Option<Arc<dyn Connector>> {
        None
    }

    /// Begins to connect to a rank that may need to be told something at short notice.
    fn prepare(&mut self, _rank: usize) {}

    /// The ranks with a connection that the control plane may not have used.
    fn linked(&mut self) -> Vec<usize> {
        Vec::new()
    }

    /// Queues bytes for another rank, and sends what it can. A rank that is gone gets nothing.
    fn write(&mut self, to: usize, bytes: &[u8]);

    /// How many of the last bytes for a rank would be lost if this process ended now.
    fn backlog(&mut self, to: usize) -> usize;

    /// Sends what it can, and gives `deliver` what has arrived, with its sender. Tells whether it has
    /// stopped before the end of that.
    fn poll(&mut self, deliver: &mut dyn FnMut(usize, &[u8])) -> Result<bool>;

    /// Sends the backlog some day, though nobody may poll again.
    fn keep_sending(&mut self) {}

    /// Completes "rank 3 ...", if a rank that this one has written to is beyond reach.
    fn loss(&mut self, rank: usize) -> Option<String>;

    /// Called until it says yes, once all ranks have left; or, unless it lingers, once at the end of
    /// this rank's job. With `is_drained`, nothing more arrives.
    fn close(&mut self, _is_drained: bool) -> bool {
        true
    }
}

/// Notices lost ranks for a transport that does not.
pub trait Monitor: Send + Sync {
    /// What this rank tells all others at start-up.
    fn introduce(&self, rank: usize) -> Vec<u8>;

    /// Is given all ranks' introductions.
    fn start(&self, rank: usize, notes: &[&[u8]]);

    /// Begins to watch a rank.
    fn watch(&self, rank: usize);

    /// As [`Transport::loss`]. It watches the rank from then on.
    fn loss(&self, rank: usize) -> Option<String>;
}

/// See [`Transport::properties`].
#[derive(Clone)]
pub struct TransportProperties {
    /// How long a waiter keeps polling before it naps.
    pub yielding: Duration,
    /// How long a goodbye may take to leave.
    pub parting: Duration,
    /// Whether a rank that has left reads on until all have, and so sees a message that comes late.
    pub lingers: bool,
    /// Whether the end of a rank shows even to those that it has no link with.
    pub shows_all: bool,
    /// Whether a thread of alcoll's may poll beside the user's code.
    pub allows_progress_thread: bool,
    /// Refuses a thread that may not poll now.
    pub check_caller: Arc<dyn Fn() -> Result<()> + Send + Sync>,
}

impl Default for TransportProperties {
    fn default() -> Self {
        Self {
            yielding: Duration::from_millis(1),
            parting: Duration::from_secs(1),
            lingers: false,
            shows_all: false,
            allows_progress_thread: true,
            check_caller: Arc::new(|| Ok(())),
        }
    }
}

/// A transport, with the number of bytes that each rank has been sent.
pub struct Links {
    pub transport: Box<dyn Transport>,
    pub monitor: Option<Arc<dyn Monitor>>,
    pub written: BTreeMap<usize, usize>,
}

/// A place in the stream to a rank. Later bytes may belong to calls that the rank has yet to make.
#[derive(Clone, Copy)]
pub struct Mark(usize, usize);

impl Links {
    pub fn write(&mut self, to: usize, bytes: &[u8]) -> Mark {
        self.transport.write(to, bytes);
        let written = self.written.entry(to).or_default();
        *written += bytes.len();
        Mark(to, *written)
    }

    /// See [`Transport::loss`].
    pub fn loss(&mut self, rank: usize) -> Option<String> {
        (self.transport.loss(rank)).or_else(|| self.monitor.as_ref()?.loss(rank))
    }

    /// Whether all before the mark will arrive with no further poll.
    pub fn is_past(&mut self, Mark(to, offset): Mark) -> bool {
        let backlog = self.transport.backlog(to);
        backlog == 0 || backlog <= self.written[&to] - offset
    }
}

/// How ranks come to have a transport.
pub trait TransportStartup: Send + Sync {
    /// Meets the other ranks.
    fn connect(&self) -> Work<'_, Box<dyn Transport>>;

    /// Tells those met so far why this rank gives up.
    fn abandon(&self, failure: &Error);

    /// Is given the control plane, to keep polling if the transport
    /// [lingers](TransportProperties::lingers).
    fn linger(&self, _: Arc<dyn Lingering>) {}
}

/// A control plane that may outlive its job.
pub trait Lingering: Send + Sync {
    /// Reads on, and tells whether all ranks have left, or nothing more can be done.
    fn is_closed(&self) -> bool;

    /// Whether this rank has failed or given up a call, after which a peer may be stuck.
    fn has_given_up(&self) -> bool;
}
