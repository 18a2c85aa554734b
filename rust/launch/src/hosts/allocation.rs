//! The hosts that Slurm, PBS or LSF has given to the current job.

use std::path::Path;
use std::{env, fmt, iter};

use super::{HostError, Hosts, Slots, names, number, quote, refuse};

/// What made an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheduler {
    /// Slurm.
    Slurm,
    /// PBS Pro, OpenPBS or Torque.
    Pbs,
    /// IBM Spectrum LSF.
    Lsf,
}

impl fmt::Display for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Slurm => "Slurm",
            Self::Pbs => "PBS",
            Self::Lsf => "LSF",
        })
    }
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Hosts {
    /// Reads the allocation that this process is in, if any.
    pub fn from_allocation() -> Result<Option<(Scheduler, Self)>, HostError> {
        Self::from_variables(&|name| env::var(name).ok().filter(|value| !value.is_empty()))
    }

    pub(crate) fn from_variables(env: Variables) -> Result<Option<(Scheduler, Self)>, HostError> {
        let mut lists = ["SLURM_JOB_NODELIST", "SLURM_NODELIST"].into_iter();
        // Slurm comes first because it can set PBS's variables too.
        if let Some((name, list)) = lists.find_map(|name| Some((name, env(name)?))) {
            return Ok(Some((Scheduler::Slurm, slurm(env, name, &list)?)));
        }
        if let Some(hosts) = file(env, "PBS_NODEFILE", Scheduler::Pbs) {
            return Ok(Some((Scheduler::Pbs, hosts?)));
        }
        // LSB_HOSTS is last because LSF leaves it out of a large job's environment.
        let hosts = (lsf_list(env, "LSB_MCPU_HOSTS", true))
            .or_else(|| file(env, "LSB_DJOB_HOSTFILE", Scheduler::Lsf))
            .or_else(|| lsf_list(env, "LSB_HOSTS", false));
        Ok(hosts.transpose()?.map(|hosts| (Scheduler::Lsf, hosts)))
    }
}

/// A file with a line for each slot.
fn file(env: Variables, variable: &str, scheduler: Scheduler) -> Option<Result<Hosts, HostError>> {
    let hosts = Hosts::from_file(Path::new(&env(variable)?));
    let origin = format!("the {scheduler} allocation");
    Some((hosts.map(|hosts| Hosts { origin, ..hosts })).map_err(|error| error.at(variable)))
}

/// Reads `a 2 b 1` if the list `has_counts`, and otherwise `a a b`.
fn lsf_list(env: Variables, variable: &str, has_counts: bool) -> Option<Result<Hosts, HostError>> {
    let list = env(variable).filter(|list| !list.trim().is_empty())?;
    let read = || {
        let mut hosts = Hosts::new("the LSF allocation");
        let mut words = list.split_whitespace();
        while let Some(name) = words.next() {
            let count = has_counts.then(|| words.next().and_then(number).unwrap_or(0));
            if count == Some(0) {
                let name = quote(name);
                refuse!("{name} has no number of slots: expected a list such as \"a 4 b 2\"");
            }
            hosts.add_all(name, Slots { count, most: None })?;
        }
        hosts.finish()
    };
    Some(read().map_err(|error| error.at(variable)))
}

/// A node has a slot for each task that was asked for, and `--ppn` may go up to its CPUs.
fn slurm(env: Variables, variable: &str, list: &str) -> Result<Hosts, HostError> {
    let mut hosts = Hosts::new("the Slurm allocation");
    // Slurm's name for this node need not be its host name.
    hosts.this_host.alias = env("SLURMD_NODENAME");
    let mut nodes = Vec::new();
    let mut expand = |item| {
        let pattern = names::Pattern::parse(item)?;
        hosts.check_room(pattern.len().saturating_add(nodes.len()))?;
        nodes.extend(pattern.names());
        Ok(())
    };
    (names::items(list).try_for_each(&mut expand)).map_err(|it: HostError| it.at(variable))?;

    let cpus = counts(env, "SLURM_JOB_CPUS_PER_NODE", nodes.len())?;
    let tasks = match counts(env, "SLURM_TASKS_PER_NODE", nodes.len()) {
        // Inside a step, it describes only the step's nodes.
        Err(_) if env("SLURM_STEP_ID").is_some() => None,
        tasks => tasks?,
    };
    for (index, node) in nodes.into_iter().enumerate() {
        let count = tasks.as_ref().or(cpus.as_ref()).map(|all| all[index]);
        let most = cpus.as_ref().map_or(usize::MAX, |all| all[index]);
        let most = count.map(|count| most.max(count));
        (hosts.add(node, Slots { count, most })).map_err(|error| error.at(variable))?;
    }
    hosts.finish()
}

/// Reads `2(x3),1` as 2, 2, 2, 1.
fn counts(env: Variables, name: &str, nodes: usize) -> Result<Option<Vec<usize>>, HostError> {
    let Some(text) = env(name) else {
        return Ok(None);
    };
    let parse = || {
        let mut counts = Vec::new();
        for item in text.split(',') {
            let (count, times) = item.split_once("(x").unwrap_or((item, "1)"));
            let times = number(times.strip_suffix(')')?).filter(|&n| n <= nodes - counts.len())?;
            counts.extend(iter::repeat_n(number(count)?, times));
        }
        (counts.len() == nodes).then_some(counts)
    };
    match parse() {
        None => refuse!(
            "{name}={} is not valid: expected counts such as 2(x3),1 for {nodes} nodes",
            quote(&text)
        ),
        counts => Ok(counts),
    }
}
