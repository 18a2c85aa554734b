//! The scheduler.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use alcoll_algos::{ClusterStartup, Executor};
use alcoll_control::ControlStartup;
use alcoll_core::{Communicator, PollContext, Result, Startup, Work, World, lock};

use crate::data::{Data, Fabric};
use crate::network::{Network, Socket};

/// A blocked rank is audited this often, which is much longer than a call takes when all is well.
const AUDIT_TICKS: usize = 40;
/// A job that takes longer hangs.
const MOST_TICKS: usize = 100 * AUDIT_TICKS;

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub size: usize,
    pub seed: u64,
    pub lingers: bool,
    /// Ranks are dealt to this many hosts in turn, if there are any.
    pub hosts: usize,
    pub has_no_audits: bool,
}

impl Options {
    pub fn new(size: usize, seed: u64) -> Self {
        Self {
            size,
            seed,
            ..Self::default()
        }
    }
}

pub struct Job {
    pub options: Options,
    /// In place of [`AUDIT_TICKS`] and [`MOST_TICKS`].
    pub audit_ticks: usize,
    pub patience: usize,
    pub network: Arc<Mutex<Network>>,
    /// Each host's own, by its first rank.
    hosts: Arc<Mutex<HashMap<usize, Arc<Mutex<Network>>>>>,
    pub fabric: Arc<Fabric>,
    running: Vec<Option<Work<'static>>>,
    pub outcomes: Vec<Option<Result<()>>>,
    /// How often each rank has moved, and whom it awaited at its last audit.
    pub steps: Vec<usize>,
    pub awaited: Vec<Vec<usize>>,
}

fn startup(
    network: &Arc<Mutex<Network>>,
    fabric: &Arc<Fabric>,
    rank: usize,
    size: usize,
) -> Arc<dyn Startup> {
    let transport = Arc::new(Socket(network.clone(), rank));
    Arc::new(ControlStartup {
        transport,
        data: Some(Data::connector(fabric)),
        monitor: None,
        rank,
        size,
        checks: true,
    })
}

impl Job {
    /// Each rank joins, runs `main` on the world, and leaves.
    pub fn new<F: Future<Output = Result<()>> + Send + 'static>(
        options: Options,
        main: impl Fn(Arc<Communicator>) -> F + Clone + Send + 'static,
    ) -> Self {
        let Options { size, seed, .. } = options;
        let mut job = Self {
            options,
            audit_ticks: AUDIT_TICKS,
            patience: MOST_TICKS,
            network: Network::new(size, seed, options.lingers),
            hosts: Arc::default(),
            fabric: Arc::default(),
            running: Vec::new(),
            outcomes: vec![None; size],
            steps: vec![0; size],
            awaited: vec![Vec::new(); size],
        };
        for rank in 0..size {
            let (startup, main) = (job.startup(rank), main.clone());
            job.running.push(Some(Box::pin(async move {
                let world = World::over(startup.connect().await?, rank, size, &Executor);
                let running = main(world.communicator().clone());
                running.await
            })));
        }
        job
    }

    fn startup(&self, rank: usize) -> Arc<dyn Startup> {
        let Options {
            size, seed, hosts, ..
        } = self.options;
        let flat = startup(&self.network, &self.fabric, rank, size);
        if hosts == 0 {
            return flat;
        }
        let (networks, fabric) = (self.hosts.clone(), self.fabric.clone());
        let local = move |_: &str, ranks: &[usize], rank| {
            let mut networks = lock(&networks);
            let network = networks
                .entry(ranks[0])
                .or_insert_with(|| Network::new(ranks.len(), seed, false));
            startup(network, &fabric, rank, ranks.len())
        };
        let (local, found, host) = (Box::new(local), Box::new(|_, _| ()), (rank % hosts) as u64);
        Arc::new(ClusterStartup {
            flat,
            local,
            found,
            host,
            rank,
            size,
        })
    }

    /// Polls most ranks once, in a random order.
    pub fn tick(&mut self) {
        let mut network = lock(&self.network);
        network.tick += 1;
        let (tick, size) = (network.tick, self.options.size);
        let order: Vec<_> = (0..size).map(|_| network.random.below(size)).collect();
        drop(network);
        lock(&self.hosts)
            .values()
            .for_each(|host| lock(host).tick = tick);
        let is_audited = |rank: usize| {
            (tick + rank).is_multiple_of(self.audit_ticks) && !self.options.has_no_audits
        };
        let audited: Vec<_> = (0..size).filter(|&rank| is_audited(rank)).collect();
        order.into_iter().for_each(|rank| self.poll(rank, false));
        audited.into_iter().for_each(|rank| self.poll(rank, true));
    }

    fn poll(&mut self, rank: usize, is_audit: bool) {
        let Some(work) = &mut self.running[rank] else {
            let plane = lock(&self.network).ports[rank].plane.clone();
            if plane.is_some_and(|plane| plane.is_closed()) {
                lock(&self.network).ports[rank].plane = None;
            }
            return;
        };
        let cx = PollContext::new(is_audit);
        if let Poll::Ready(outcome) = cx.poll(work) {
            self.outcomes[rank] = Some(outcome);
            self.interrupt(rank);
        } else if is_audit {
            self.awaited[rank] = cx.awaited();
        }
        self.steps[rank] += usize::from(cx.progressed());
    }

    /// Drops the rank's work, as Ctrl-C does. Its process then exits, unless it lingers.
    pub fn interrupt(&mut self, rank: usize) {
        self.running[rank] = None;
        if !self.options.lingers {
            self.kill(rank);
        }
    }

    pub fn kill(&mut self, rank: usize) {
        lock(&self.network).ports[rank].is_dead = true;
        let hosts = self.options.hosts;
        if let Some(host) = rank
            .checked_rem(hosts)
            .and_then(|host| lock(&self.hosts).get(&host).cloned())
        {
            lock(&host).ports[rank / hosts].is_dead = true;
        }
        self.running[rank] = None;
    }

    pub fn run_until(&mut self, is_over: impl Fn(&Self) -> bool) {
        let Options { size, seed, .. } = self.options;
        let limit = lock(&self.network).tick + self.patience;
        while !is_over(self) {
            let running = || (0..size).filter(|&rank| self.running[rank].is_some());
            assert!(
                lock(&self.network).tick < limit,
                "{size} ranks with seed {seed} hang in {:?}",
                running().collect::<Vec<_>>()
            );
            self.tick();
        }
    }

    pub fn has_ended(&self) -> bool {
        self.running.iter().all(Option::is_none)
    }

    /// Runs it to its end, and demands that no rank has failed.
    pub fn succeed(&mut self) {
        self.run_until(Self::has_ended);
        for (rank, outcome) in self.outcomes.iter().enumerate() {
            assert!(
                matches!(outcome, Some(Ok(()))),
                "rank {rank}, seed {}: {outcome:?}",
                self.options.seed
            );
        }
    }

    /// The frames that each rank has sent.
    pub fn frames(&self) -> Vec<usize> {
        lock(&self.network)
            .ports
            .iter()
            .map(|port| port.frames)
            .collect()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.running.clear();
        // A plane holds its network.
        let planes: Vec<_> = lock(&self.network)
            .ports
            .iter_mut()
            .map(|port| port.plane.take())
            .collect();
        drop(planes);
    }
}
