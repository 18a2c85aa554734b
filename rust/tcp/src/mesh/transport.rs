//! The links as the control plane sees them.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use alcoll_control::{Connector, Transport, TransportProperties};
use alcoll_core::{Result, lock};

use super::link::Link;
use super::{Mesh, YIELDING};

/// How often in a row the control plane is told of more to read. That gets it past all data that has
/// come unasked, and does not keep it for the whole of a long transfer.
const POLLS: usize = 32;
const PARTING_NAP: Duration = Duration::from_millis(10);
/// How long the end of a job waits for its last bytes to arrive.
const CLOSING: Duration = Duration::from_secs(1);

pub struct MeshTransport {
    mesh: Mesh,
    connector: Arc<dyn Connector>,
    polls: usize,
}

impl MeshTransport {
    /// `connector` makes the data backend on the same links.
    pub fn new(mesh: Mesh, connector: Arc<dyn Connector>) -> Self {
        Self {
            mesh,
            connector,
            polls: 0,
        }
    }
}

impl Transport for MeshTransport {
    fn properties(&self) -> TransportProperties {
        TransportProperties {
            yielding: YIELDING,
            ..TransportProperties::default()
        }
    }

    fn connector(&self) -> Option<Arc<dyn Connector>> {
        Some(self.connector.clone())
    }

    fn prepare(&mut self, rank: usize) {
        self.mesh.links().to(rank);
    }

    fn linked(&mut self) -> Vec<usize> {
        self.mesh.links().by_rank.keys().copied().collect()
    }

    fn write(&mut self, to: usize, bytes: &[u8]) {
        let links = &mut *self.mesh.links();
        if links.to(to).write(bytes) {
            links.active.insert(to);
        }
    }

    fn backlog(&mut self, to: usize) -> usize {
        self.mesh
            .links()
            .by_rank
            .get_mut(&to)
            .map_or(0, Link::backlog)
    }

    fn keep_sending(&mut self) {
        if std::mem::replace(&mut self.mesh.links().is_parting, true) {
            return;
        }
        let mesh = Arc::downgrade(&self.mesh.0);
        let send = move || {
            while let Some(mesh) = mesh.upgrade() {
                let mut links = lock(&mesh.links);
                // An error here is the next call's to raise.
                let _ = links.pump();
                links.is_parting = links.by_rank.values().any(Link::has_queued);
                if !links.is_parting || links.dialer.is_none() {
                    return;
                }
                drop(links);
                drop(mesh);
                thread::sleep(PARTING_NAP);
            }
        };
        // Without it, the peers hear at this rank's next call or at its end.
        let spawned = thread::Builder::new()
            .name("alcoll-parting".into())
            .spawn(send);
        self.mesh.links().is_parting &= spawned.is_ok();
    }

    fn loss(&mut self, rank: usize) -> Option<String> {
        self.mesh.links().loss(rank)
    }

    fn close(&mut self, _: bool) -> bool {
        let (links, started) = (&mut *self.mesh.links(), Instant::now());
        // A socket that is closed answers with a reset, and then resends nothing.
        while links.pump().is_ok()
            && links.by_rank.values().any(Link::is_delivering)
            && started.elapsed() < CLOSING
        {
            thread::sleep(started.elapsed().min(PARTING_NAP) / 4);
        }
        links.hang_up();
        true
    }

    fn poll(&mut self, deliver: &mut dyn FnMut(usize, &[u8])) -> Result<bool> {
        let links = &mut *self.mesh.links();
        let pumped = links.pump();
        for rank in links.senders.drain(..) {
            let mux = &mut links.by_rank.entry(rank).or_default().mux;
            deliver(rank, &mux.inbox);
            mux.clear_inbox();
        }
        let has_more = pumped? && self.polls < POLLS;
        self.polls = if has_more { self.polls + 1 } else { 0 };
        Ok(has_more)
    }
}
