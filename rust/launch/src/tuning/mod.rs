//! The variables for OpenMP, MPI, oneCCL and NCCL that `alcoll run` sets and `alcoll env` prints.

mod fabric;
mod launchers;
mod rank;
mod settings;
#[cfg(test)]
mod tests;
mod threads;

pub use fabric::{Fabric, IALLREDUCE_ALGORITHMS, Network};
pub use rank::RankSetup;
pub use settings::{Note, Setting, Settings, Variables};

use crate::interfaces;
pub use crate::interfaces::Subnet;
use crate::placement::{Bind, Layout, PlacementOptions, Topology};

/// The options that `alcoll run` and `alcoll env` share.
#[derive(Clone, Debug, Default)]
pub struct Tuning {
    /// The placement on each host.
    pub placement: PlacementOptions,
    /// Pins the main thread too, and so whatever it starts.
    pub pin_threads: bool,
    /// The network and the libraries that use it.
    pub fabric: Fabric,
}

impl Tuning {
    /// The settings that are the same on every host, for the launcher's environment.
    pub fn for_job(&self, user: &Variables) -> Settings {
        let mut settings = Settings::new(user);
        self.fabric.describe(&mut settings);
        keep_hangups(&mut settings);
        self.fabric
            .describe_launchers(&interfaces::list(), &mut settings);
        settings
    }

    /// Everything for a job under the user's own `mpirun`, on hosts like this one. `hosts` has
    /// each host's name and ranks, and `hostfile` is where they were read.
    pub fn for_mpirun(
        &self,
        user: &Variables,
        hosts: &[(String, usize)],
        hostfile: Option<&std::path::Path>,
    ) -> Result<(Layout, Settings), String> {
        let ranks = hosts.iter().map(|(_, ranks)| *ranks).max().unwrap_or(1);
        let layout = self.layout(&Topology::detect(), ranks, hosts.len() > 1, user)?;
        let mut settings = self.for_job(user);
        if let Err(missing) = self
            .fabric
            .describe_interface(&interfaces::list(), &mut settings)
        {
            settings.note(
                "interface",
                format!("Run this on one of the job's hosts: {missing}."),
            );
        }
        threads::describe_host(self, &layout, &mut settings);
        threads::describe_every_rank(self, &layout, &mut settings);
        launchers::describe_hosts(hosts, hostfile, &mut settings);
        launchers::describe_domains(hosts, &layout, &mut settings);
        Ok((layout, settings))
    }

    /// The placement of `ranks` ranks on a host, after the user's variables have had their say.
    pub fn layout(
        &self,
        topology: &Topology,
        ranks: usize,
        has_other_hosts: bool,
        user: &Variables,
    ) -> Result<Layout, String> {
        if !(1..=alcoll_core::MAX_LOCAL_RANKS).contains(&ranks) {
            let most = alcoll_core::MAX_LOCAL_RANKS;
            return Err(format!("a host takes from 1 to {most} ranks, not {ranks}"));
        }
        let mut placement = self.placement.clone();
        // A lone rank communicates with nobody.
        if ranks == 1 && !has_other_hosts && placement.worker_cpus.is_empty() {
            placement.workers.get_or_insert(0);
        }
        if let Some(name) = threads::names_cpus(user).filter(|_| placement.bind == Bind::Auto) {
            placement.bind = Bind::None;
            let unbound = Some(format!("your {name} names CPUs itself"));
            return Ok(Layout {
                unbound,
                ..Layout::new(topology, ranks, &placement)?
            });
        }
        // A variable that does not fit still wins; the cores are then dealt as if it were unset.
        let mut layout = Layout::new(topology, ranks, &placement)?;
        let count = |name: &str| {
            user.get(name)?
                .trim()
                .parse()
                .ok()
                .filter(|&count| count > 0)
        };
        let (threads, workers) = (count("OMP_NUM_THREADS"), count("CCL_WORKER_COUNT"));
        for (threads, workers) in [(threads, None), (None, workers)] {
            let theirs = PlacementOptions {
                threads: threads.or(placement.threads),
                workers: workers.or(placement.workers),
                ..placement.clone()
            };
            if let Ok(fitted) = Layout::new(topology, ranks, &theirs) {
                (placement, layout) = (theirs, fitted);
            }
        }
        Ok(layout)
    }

    /// The settings of all ranks on this host, and of each, for a job that we start ourselves.
    pub(crate) fn for_host(
        &self,
        layout: &Layout,
        user: &Variables,
    ) -> Result<(Settings, Vec<Settings>), String> {
        let mut host = Settings::new(user);
        self.fabric.describe(&mut host);
        keep_hangups(&mut host);
        self.fabric
            .describe_interface(&interfaces::list(), &mut host)?;
        threads::describe_host(self, layout, &mut host);
        let ranks = layout.shares.iter().map(|share| {
            let mut rank = Settings::new(user);
            threads::describe_rank(self, share, &mut rank);
            rank
        });
        Ok((host, ranks.collect()))
    }

    /// Whether a job of one rank is left just as it would be without a launcher.
    pub(crate) fn leaves_alone(&self, size: usize) -> bool {
        let bind = if self.placement.bind == Bind::None {
            Bind::None
        } else {
            Bind::Auto
        };
        size == 1
            && !self.pin_threads
            && self.placement
                == PlacementOptions {
                    bind,
                    ..PlacementOptions::default()
                }
    }
}

/// UCX comes with MPI, NCCL's plugins and some builds of torch. As it loads, it replaces whatever a
/// process does at SIGHUP by a switch to its debug log.
fn keep_hangups(out: &mut Settings) {
    out.set("UCX_DEBUG_SIGNO", 0, "UCX leaves SIGHUP to the program");
}
