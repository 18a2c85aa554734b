//! The ranks that are this process's children: starting, signalling and reaping them, and ending
//! what they leave behind.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::process::{Pid, Signal};

use super::Plan;
use super::descendants::{self, Groups};
use super::inbox::{Event, Watch};
use super::output::Output;
use super::ranks::{Order, Ranks, Report, Stage};
use super::spawn::Spawner;
use super::verdict::Verdict;
use crate::exit_mark;
use crate::peer_loss::LossReports;
use crate::procfs::Stat;

/// For what ranks leave behind to end by itself, as a `tee` does, before SIGTERM.
const LEFTOVER_GRACE: Duration = Duration::from_millis(200);
/// From that SIGTERM to SIGKILL.
const LEFTOVER_TERMINATION_GRACE: Duration = Duration::from_secs(1);
/// A process that is stuck in a driver, or that changed its user, can outlast SIGKILL.
pub(super) const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// How often to look at processes whose end sends the supervisor no signal.
pub(super) const TICK: Duration = Duration::from_millis(20);

/// A step in ending every descendant, with the time of the next.
#[derive(Clone, Copy)]
enum Sweep {
    Waiting(Instant),
    Terminating(Instant),
    Killing(Instant),
}

pub(super) struct LocalRanks {
    plan: Plan,
    spawner: Spawner,
    stage: Stage,
    /// The local rank to start next, while there is one.
    next: Option<usize>,
    /// The ranks that have not been reaped.
    running: HashMap<Pid, usize>,
    /// Processes that had a handler for the signal that asked them to end. A wrapper script can
    /// die of it at once while the program inside is still saving its state.
    finishing: Vec<Stat>,
    sweep: Option<Sweep>,
    loss_reports: LossReports,
    /// For the rank that ended first; those that follow may only have lost it.
    exit_mark: Option<UnixDatagram>,
    reports: Vec<Report>,
    /// Whether an order has come since the last `advance`.
    has_order: bool,
}

impl LocalRanks {
    /// Rank 0 reads `stdin`, or else this process's own.
    pub fn new(plan: Plan, stdin: Option<OwnedFd>) -> io::Result<Self> {
        Ok(Self {
            spawner: Spawner::new(plan.ranks.len(), stdin)?,
            stage: Stage::Starting,
            next: Some(0),
            running: HashMap::new(),
            finishing: Vec::new(),
            sweep: None,
            loss_reports: LossReports::listen(&plan.job)?,
            exit_mark: None,
            reports: Vec::new(),
            has_order: false,
            plan,
        })
    }

    fn start(&mut self, local_rank: usize, output: &mut Output) {
        let rank = self.plan.ranks[local_rank].rank;
        match self.spawner.spawn(&self.plan, local_rank) {
            Ok(child) => {
                self.running.insert(child.pid, rank);
                output.add(rank, child.stdout, child.stderr);
                self.next = Some(local_rank + 1).filter(|&next| next < self.plan.ranks.len());
            }
            Err(error) => {
                let verdict = Verdict::not_started(&self.plan, rank, &error);
                self.reports.push(Report::NotStarted(verdict));
            }
        }
    }

    fn reap(&mut self, first: Option<Pid>) {
        for (pid, status) in descendants::reap(first) {
            if let Some(rank) = self.running.remove(&pid) {
                self.mark_exit(rank);
                self.reports.push(Report::Exited {
                    rank,
                    failure: Verdict::of_rank(rank, status),
                    lost_peer: self.loss_reports.includes(rank),
                });
            }
        }
    }

    /// Without the mark, peers that wait for this rank at start-up only learn of it later.
    fn mark_exit(&mut self, rank: usize) {
        if self.exit_mark.is_none() {
            self.exit_mark = exit_mark::set(&self.plan.job, rank).ok();
        }
    }

    /// The step after `step`, or `None` when the sweep is over.
    fn continue_sweep(&mut self, step: Sweep) -> Option<Sweep> {
        let now = Instant::now();
        match step {
            _ if !descendants::has_children() => None,
            Sweep::Waiting(until) if now >= until => {
                Groups::of(descendants::children()).signal(Signal::TERM);
                Some(Sweep::Terminating(now + LEFTOVER_TERMINATION_GRACE))
            }
            Sweep::Terminating(until) if now >= until => {
                self.continue_sweep(Sweep::Killing(now + KILL_TIMEOUT))
            }
            Sweep::Killing(until) if now >= until => {
                let note = "some processes outlasted SIGKILL";
                self.reports.push(Report::Note(note.into()));
                None
            }
            Sweep::Killing(_) => {
                let children = self.pids().chain(descendants::children());
                descendants::signal_each(children, Signal::KILL);
                Some(step)
            }
            _ => Some(step),
        }
    }

    fn signal(&self, signal: Signal) {
        match signal {
            Signal::QUIT => Groups::of(self.pids()).signal(signal),
            // SIGUSR1 and SIGUSR2 would kill the ranks' workers, which do not expect them.
            _ => descendants::signal_each(self.pids(), signal),
        }
    }

    fn ask_to_end(&mut self, signal: Signal) {
        if self.next.take().is_some() {
            (self.reports).push(Report::CutShort(Verdict::cut_short(signal)));
        }
        let groups = Groups::of(self.pids());
        self.finishing.extend(groups.handlers_of(signal));
        groups.signal(signal);
    }

    fn pids(&self) -> impl Iterator<Item = Pid> {
        self.running.keys().copied()
    }
}

impl Ranks for LocalRanks {
    fn watched(&self) -> Vec<Watch<'_>> {
        vec![Watch::readable(0, &self.loss_reports)]
    }

    fn due(&self) -> Option<Instant> {
        let now = Instant::now();
        match self.sweep {
            _ if self.has_order || self.stage == Stage::Starting => Some(now),
            Some(Sweep::Waiting(until) | Sweep::Terminating(until)) => Some(until),
            Some(Sweep::Killing(_)) => Some(now + TICK),
            None => (self.stage == Stage::Running && self.running.is_empty()).then(|| now + TICK),
        }
    }

    fn advance(&mut self, events: &[Event], output: &mut Output) -> io::Result<Vec<Report>> {
        self.has_order = false;
        for event in events {
            match event {
                Event::Child(first) => self.reap(*first),
                Event::Ready(0) => self.loss_reports.collect(),
                _ => {}
            }
        }
        if let Some(local_rank) = self.next.take() {
            self.start(local_rank, output);
        }
        if self.stage == Stage::Starting && self.next.is_none() {
            output.start()?;
            self.stage = Stage::Running;
        }
        if self.stage == Stage::Running && self.running.is_empty() {
            self.finishing.retain(Stat::is_still_running);
            if self.finishing.is_empty() {
                self.stage = Stage::Ended;
            }
        }
        if let Some(step) = self.sweep {
            self.sweep = self.continue_sweep(step);
            if self.sweep.is_none() {
                self.stage = Stage::Done;
            }
        }
        Ok(mem::take(&mut self.reports))
    }

    fn order(&mut self, order: Order) {
        let (now, named) = (Instant::now(), Signal::from_named_raw);
        self.has_order = true;
        match order {
            _ if self.stage == Stage::Done => {}
            Order::Signal(number) => named(number).into_iter().for_each(|it| self.signal(it)),
            Order::End(number) => named(number).into_iter().for_each(|it| self.ask_to_end(it)),
            Order::MarkExit(rank) => self.mark_exit(rank),
            Order::Sweep => self.sweep = self.sweep.or(Some(Sweep::Waiting(now + LEFTOVER_GRACE))),
            Order::Kill => {
                self.next = None;
                if !matches!(self.sweep, Some(Sweep::Killing(_))) {
                    self.sweep = Some(Sweep::Killing(now + KILL_TIMEOUT));
                }
            }
        }
    }

    fn stage(&self) -> Stage {
        self.stage
    }

    fn running(&self) -> Vec<usize> {
        self.running.values().copied().collect()
    }
}
