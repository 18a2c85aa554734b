//! Ending what one process of an elastic job has started, while the job goes on. Its workers would
//! otherwise hold its GPU and its pipes until the end.
//!
//! They are known by their descent, or, once the supervisor has adopted them, by the ticket that
//! they inherited. As in `descendants`, only children get a signal.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, getpid};

use super::descendants;
use super::local::{KILL_TIMEOUT, TICK};
use crate::procfs::{self, Stat};
use crate::supervision::Listener;
use crate::ticket::TICKET_VARIABLE;

struct Search {
    process: usize,
    from: Instant,
    found: Vec<Stat>,
}

#[derive(Default)]
pub(super) struct Remains {
    searches: Vec<Search>,
    due: Option<Instant>,
}

impl Remains {
    /// Kills `child`, which is `process`, and all that it has started.
    pub fn kill(&mut self, process: usize, child: Pid) {
        self.add(process, Duration::ZERO, Stat::read(child.as_raw_pid()));
    }

    /// Kills what `process` has left, unless that ends by itself within `grace`.
    pub fn sweep(&mut self, process: usize, grace: Duration) {
        self.add(process, grace, None);
    }

    fn add(&mut self, process: usize, grace: Duration, root: Option<Stat>) {
        let (from, found) = (Instant::now() + grace, root.into_iter().collect());
        self.searches.push(Search {
            process,
            from,
            found,
        });
        self.due = Some(self.due.map_or(from, |due| due.min(from)));
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Returns the processes of which something has outlasted SIGKILL.
    pub fn advance(&mut self, listener: &Listener, is_rank: impl Fn(Pid) -> bool) -> Vec<usize> {
        let now = Instant::now();
        if self.due.is_none_or(|due| now < due) {
            return Vec::new();
        }
        let mut children: HashMap<i32, Vec<Stat>> = HashMap::new();
        for stat in Stat::all().filter(|stat| !stat.is_zombie) {
            children.entry(stat.parent).or_default().push(stat);
        }
        let ours = children.remove(&getpid().as_raw_pid()).unwrap_or_default();
        let owner = |stat: &Stat| {
            let pid = Pid::from_raw(stat.pid).filter(|&pid| !is_rank(pid))?;
            let variables = procfs::initial_environment(pid.as_raw_pid());
            listener.holder_of(variables.get(TICKET_VARIABLE)?)
        };
        let orphans = Vec::from_iter(ours.iter().filter_map(|it| Some((owner(it)?, it))));

        let mut stuck = Vec::new();
        self.searches.retain_mut(|search| {
            if now < search.from {
                return true;
            }
            search.found.retain(Stat::is_still_running);
            let own = orphans.iter().filter(|(owner, _)| *owner == search.process);
            search.found.extend(own.map(|(_, stat)| (*stat).clone()));
            search.extend(&mut children);
            let pids = search.found.iter().filter_map(|it| Pid::from_raw(it.pid));
            descendants::signal_each(pids.filter(|&it| descendants::is_child(it)), Signal::KILL);
            let is_late = now >= search.from + KILL_TIMEOUT;
            stuck.extend((is_late && !search.found.is_empty()).then_some(search.process));
            !(is_late || search.found.is_empty())
        });
        let next = self.searches.iter().map(|search| search.from).min();
        self.due = next.map(|next| next.max(Instant::now() + TICK));
        stuck
    }
}

impl Search {
    /// Adds all descendants of what has been found.
    fn extend(&mut self, children: &mut HashMap<i32, Vec<Stat>>) {
        let mut at = 0;
        while let Some(parent) = self.found.get(at) {
            self.found
                .extend(children.remove(&parent.pid).into_iter().flatten());
            at += 1;
        }
        self.found.sort_by_key(|stat| stat.pid);
        self.found.dedup_by_key(|stat| stat.pid);
    }
}
