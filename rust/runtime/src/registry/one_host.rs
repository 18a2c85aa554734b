//! For ranks that needed MPI only to find out that they share a host.

use std::sync::{Arc, OnceLock};

use alcoll_core::{Backend, Error, Startup, Work};

pub struct ShmIfOneHost {
    pub cluster: Arc<dyn Startup>,
    pub local: Arc<dyn Startup>,
    /// The local rank and size, which `cluster` sets.
    pub found: Arc<OnceLock<(usize, usize)>>,
    pub size: usize,
}

impl Startup for ShmIfOneHost {
    fn connect(&self) -> Work<'_, Box<dyn Backend>> {
        Box::pin(async {
            let spanning = self.cluster.connect().await?;
            if self.found.get().is_none_or(|&(_, here)| here < self.size) {
                return Ok(spanning);
            }
            let spanning = Leaving(spanning);
            let local = self.local.connect().await;
            drop(spanning);
            local
        })
    }

    fn abandon(&self, failure: &Error) {
        self.cluster.abandon(failure);
        self.local.abandon(failure);
    }
}

/// Leaves however the wait ends, and no earlier: a peer may need the backend until it comes too.
struct Leaving(Box<dyn Backend>);

impl Drop for Leaving {
    fn drop(&mut self) {
        self.0.leave(None);
    }
}
