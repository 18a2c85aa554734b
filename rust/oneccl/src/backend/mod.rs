//! One oneCCL communicator, and how it is made.

mod windows;

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use alcoll_control::{Bodies, Collectives, Connector, Exchange};
use alcoll_core::{Buffer, Op, Result, Work, bail, poll};
use alcoll_plugin::vendor_comm::VendorComm;
use alcoll_plugin::{Catalog, Plugin};

use crate::request::HOST;

/// The descriptors that must be free when a communicator is made.
const DESCRIPTORS: usize = 16;

/// Makes oneCCL's communicators.
#[derive(Clone, Copy)]
struct OneCclConnector(&'static Plugin);

struct OneCcl {
    comm: Arc<VendorComm>,
    rank: usize,
    size: usize,
    /// The bytes that a sender may be ahead by. Collectives take turns, so all ranks count alike.
    lead: AtomicUsize,
}

/// Loads oneCCL for a world of `size` ranks. A world of one never starts it.
pub fn connector(catalog: &Catalog, size: usize) -> Result<Arc<dyn Connector>> {
    let plugin = catalog.load("oneccl")?;
    if size > 1 {
        alcoll_plugin::oneccl::configure()?;
    }
    Ok(Arc::new(OneCclConnector(plugin)))
}

impl OneCclConnector {
    async fn join(self, size: usize, rank: usize, first: &[u8]) -> Result<Arc<dyn Collectives>> {
        let (token, theirs) = first.split_at(VendorComm::TOKEN_BYTES);
        let (theirs, ours) = (String::from_utf8_lossy(theirs), self.0.versions()?.text);
        // What follows the number says how the plugin was built.
        if !theirs.split(' ').take(2).eq(ours.split(' ').take(2)) {
            bail!(
                Backend,
                "rank 0 has {theirs}, and rank {rank} has {ours}. Install the same on every host."
            );
        }
        let comm = Arc::new(VendorComm::invited(self.0, token, rank, size));
        comm.join(HOST)?;
        let ready = poll::until(|cx| {
            cx.awaits_other("oneCCL's start-up");
            comm.is_ready()
                .map(|is_ready| is_ready.then_some(()))
                .transpose()
        });
        ready.await?;
        Ok(Arc::new(OneCcl {
            comm,
            rank,
            size,
            lead: 0.into(),
        }))
    }
}

impl Connector for OneCclConnector {
    /// The first rank gives the token and its version.
    fn introduce(&self, rank: usize) -> Result<Vec<u8>> {
        // oneCCL waits for ever if it runs out of them.
        let spare = (0..DESCRIPTORS).map(|_| File::open("/dev/null"));
        if let Err(error) = spare.collect::<Result<Vec<_>, _>>() {
            bail!(
                Backend,
                "oneCCL cannot open its sockets: {error}. Close files or communicators, or raise ulimit -n."
            );
        } else if rank > 0 {
            return Ok(Vec::new());
        }
        Ok([VendorComm::token(self.0)?, self.0.versions()?.text.into()].concat())
    }

    fn connect<'a>(
        &'a self,
        members: &'a [usize],
        rank: usize,
        notes: &'a [&'a [u8]],
    ) -> Work<'a, Arc<dyn Collectives>> {
        Box::pin(self.join(members.len(), rank, notes[0]))
    }
}

impl Connector for OneCcl {
    fn introduce(&self, rank: usize) -> Result<Vec<u8>> {
        OneCclConnector(self.comm.plugin()).introduce(rank)
    }

    fn connect<'a>(
        &'a self,
        members: &'a [usize],
        rank: usize,
        notes: &'a [&'a [u8]],
    ) -> Work<'a, Arc<dyn Collectives>> {
        Box::pin(OneCclConnector(self.comm.plugin()).join(members.len(), rank, notes[0]))
    }
}

impl Collectives for OneCcl {
    fn name(&self) -> &'static str {
        "oneccl"
    }

    // oneCCL's threads wake nobody when a call ends.
    fn yielding(&self) -> Duration {
        Duration::from_millis(40)
    }

    fn reduce<'a>(
        &'a self,
        input: &'a Buffer,
        output: &'a Buffer,
        op: Op,
        root: Option<usize>,
    ) -> Work<'a> {
        Box::pin(self.reduce_groups(input, output, op, root))
    }

    fn reduce_scatter<'a>(&'a self, inputs: &'a [Buffer], output: &'a Buffer, op: Op) -> Work<'a> {
        Box::pin(self.fold_shares(inputs, output, op))
    }

    fn broadcast<'a>(&'a self, buffer: &'a Buffer, root: usize) -> Work<'a> {
        Box::pin(self.spread(buffer, root))
    }

    fn exchange<'a>(&'a self, exchange: Exchange<'a>) -> Work<'a> {
        Box::pin(self.swap(exchange))
    }

    // oneCCL 2022 crashes in a send that has no stream.
    fn bodies(&self) -> Option<&dyn Bodies> {
        None
    }

    fn leave(&self, is_tidy: bool) {
        self.comm.close(!is_tidy);
    }
}
