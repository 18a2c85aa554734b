//! Turns ranks that know each other's addresses into a transport, and ends that for a regroup.

use std::net::SocketAddr;
use std::sync::{Mutex, OnceLock};

use alcoll_control::{Transport, TransportStartup};
use alcoll_core::{Error, Result, Work, bail, lock};

use crate::bootstrap::Listener;
use crate::collectives::Tcp;
use crate::handshake::Key;
use crate::mesh::{Mesh, MeshTransport, refused};

/// It connects once.
pub struct TcpStartup {
    listener: Mutex<Option<Listener>>,
    rank: usize,
    /// What the ranks share. No other world has it, so a rank of an earlier epoch is refused.
    pub key: Key,
    /// Where this rank reaches each one.
    pub addresses: Vec<SocketAddr>,
    mesh: OnceLock<Mesh>,
}

impl TcpStartup {
    /// `listener` is at this rank's address.
    pub fn new(listener: Listener, rank: usize, key: Key, addresses: Vec<SocketAddr>) -> Self {
        Self {
            listener: Mutex::new(Some(listener)),
            rank,
            key,
            addresses,
            mesh: OnceLock::new(),
        }
    }

    /// A duplicate of the listener, before it connects.
    pub fn listener(&self) -> Result<Listener> {
        match &*lock(&self.listener) {
            Some(listener) => listener.duplicate(),
            None => bail!(Backend, "the listener is in use."),
        }
    }

    /// Leaves new connections to the next world. Gives the ranks of hosts that have not answered.
    pub fn stop_listening(&self) -> Vec<usize> {
        (self.mesh.get()).map_or_else(Vec::new, |mesh| mesh.links().stop_listening())
    }

    /// Closes all links at once, though the program may keep communicators that use them.
    pub fn hang_up(&self) {
        self.mesh.get().inspect(|mesh| mesh.links().hang_up());
    }
}

impl TransportStartup for TcpStartup {
    fn connect(&self) -> Work<'_, Box<dyn Transport>> {
        Box::pin(async {
            let listener = lock(&self.listener).take();
            let listener = listener.expect("a start-up connects once").into_inner();
            let mesh = Mesh::new(
                listener,
                self.rank,
                self.key.clone(),
                self.addresses.clone(),
            )
            .map_err(|error| refused("watch sockets", &error))?;
            let _ = self.mesh.set(mesh.clone());
            Ok(Box::new(MeshTransport::new(mesh.clone(), Tcp::connector(mesh))) as _)
        })
    }

    // The links tell, or the lack of a listener.
    fn abandon(&self, _: &Error) {}
}
