//! The ranks that are this process's children: starting, signalling and reaping them, and ending
//! what they leave behind.

mod elastic;

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::process::{Pid, Signal};

use super::descendants::{self, Groups};
use super::inbox::{Event, Watch};
use super::output::Output;
use super::ranks::{Order, Ranks, Report, Stage};
use super::spawn::{Seat, Spawner};
use super::verdict::{Failure, Verdict};
use super::{Plan, Site};
use crate::peer_loss::LossReports;
use crate::procfs::Stat;
use crate::{Terms, exit_mark};
use elastic::Elastic;

/// For what ranks leave behind to end by itself, as a `tee` does, before SIGTERM.
const LEFTOVER_GRACE: Duration = Duration::from_millis(200);
/// From that SIGTERM to SIGKILL.
const LEFTOVER_TERMINATION_GRACE: Duration = Duration::from_secs(1);
/// A process that is stuck in a driver, or that changed its user, can outlast SIGKILL.
pub(super) const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// How often to look at processes whose end sends the supervisor no signal.
pub(super) const TICK: Duration = Duration::from_millis(20);

/// The tokens of `watched`. An agent's link has 1, and the listener's descriptors follow by number.
const LOSS_REPORTS: usize = 0;
const LISTENER: usize = 2;

/// A step in ending every descendant, with the time of the next.
#[derive(Clone, Copy)]
enum Sweep {
    Waiting(Instant),
    Terminating(Instant),
    Killing(Instant),
}

pub(super) struct LocalRanks {
    plan: Plan,
    elastic: Option<Elastic>,
    spawner: Spawner,
    stage: Stage,
    /// The local rank to start next, while there is one.
    next: Option<usize>,
    /// The processes that have not been reaped.
    running: HashMap<Pid, usize>,
    /// Processes that had a handler for the signal that asked them to end. A wrapper script can
    /// die of it at once while the program inside is still saving its state.
    finishing: Vec<Stat>,
    sweep: Option<Sweep>,
    loss_reports: LossReports,
    /// For the rank that ended first; those that follow may only have lost it. The ranks of an
    /// elastic job outlive a failed start-up, so there the supervisor orders a mark for each.
    exit_marks: HashMap<usize, UnixDatagram>,
    reports: Vec<Report>,
    /// Whether an order has come since the last `advance`.
    has_order: bool,
}

impl LocalRanks {
    /// Rank 0 reads `stdin`, or else this process's own. An elastic job has `terms`.
    pub fn new(plan: Plan, stdin: Option<OwnedFd>, terms: Option<Terms>) -> io::Result<Self> {
        Ok(Self {
            elastic: terms.map(|it| Elastic::new(it, &plan)).transpose()?,
            spawner: Spawner::new(plan.ranks.len(), stdin)?,
            stage: Stage::Starting,
            next: (!plan.ranks.is_empty()).then_some(0),
            running: HashMap::new(),
            finishing: Vec::new(),
            sweep: None,
            loss_reports: LossReports::listen(&plan.job)?,
            exit_marks: HashMap::new(),
            reports: Vec::new(),
            has_order: false,
            plan,
        })
    }

    fn start(&mut self, local_rank: usize, output: &mut Output) {
        let rank = self.plan.ranks[local_rank].rank;
        let seat = Seat {
            rank,
            size: self.plan.size,
            local_rank,
            local_size: self.plan.ranks.len(),
            ticket: None,
        };
        match self.spawn(rank, seat, output) {
            Ok(()) => {
                self.next = Some(local_rank + 1).filter(|&next| next < self.plan.ranks.len());
            }
            Err(error) => {
                let verdict = Verdict::not_started(&self.plan, rank, &error);
                self.reports.push(Report::NotStarted(verdict));
            }
        }
    }

    fn spawn(&mut self, process: usize, mut seat: Seat, output: &mut Output) -> io::Result<()> {
        let rank = seat.rank;
        let labellers = (self.plan.labels.as_ref()).map(|it| it.open(process, self.plan.size));
        let labellers = labellers.transpose()?;
        let plan = match &mut self.elastic {
            Some(elastic) => elastic.prepare(process, &mut seat, &self.plan)?,
            None => &self.plan,
        };
        let child = self.spawner.spawn(plan, seat)?;
        self.running.insert(child.pid, process);
        output.add(rank, [child.stdout, child.stderr], labellers);
        Ok(())
    }

    fn reap(&mut self, first: Option<Pid>) {
        for (pid, status) in descendants::reap(first) {
            if let Some(process) = self.running.remove(&pid) {
                self.exited(process, Failure::of(status));
            }
        }
    }

    fn exited(&mut self, process: usize, failure: Option<Failure>) {
        match &mut self.elastic {
            Some(elastic) => elastic.listener.revoke(process),
            None => self.mark_exit(process),
        }
        self.pass_on_statements();
        self.reports.push(Report::Exited {
            process,
            failure,
            lost_peer: self.loss_reports.take(process),
        });
    }

    /// Whether no process runs, and none will be started.
    fn is_deserted(&self) -> bool {
        let is_open = self.elastic.as_ref().is_some_and(|it| it.is_open);
        self.stage == Stage::Running && self.running.is_empty() && !is_open
    }

    /// Without the mark, peers that wait for this rank at start-up only learn of it later.
    fn mark_exit(&mut self, rank: usize) {
        if self.elastic.is_some() || self.exit_marks.is_empty() {
            let mark = exit_mark::set(&self.plan.job, rank);
            self.exit_marks.extend(mark.map(|mark| (rank, mark)));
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
        let mut watched = vec![Watch::readable(LOSS_REPORTS, &self.loss_reports)];
        for (fd, has_unsent) in self.elastic.iter().flat_map(|it| it.listener.descriptors()) {
            watched.push(Watch::duplex(
                LISTENER + fd.as_raw_fd() as usize,
                fd,
                has_unsent,
            ));
        }
        watched
    }

    fn due(&self) -> Option<Instant> {
        let now = Instant::now();
        let elastic = self.elastic.as_ref();
        let has_newcomer = elastic.is_some_and(|it| !it.newcomers.is_empty());
        let own = match self.sweep {
            _ if self.has_order || has_newcomer || self.stage == Stage::Starting => Some(now),
            Some(Sweep::Waiting(until) | Sweep::Terminating(until)) => Some(until),
            Some(Sweep::Killing(_)) => Some(now + TICK),
            None => self.is_deserted().then(|| now + TICK),
        };
        own.into_iter()
            .chain(elastic.and_then(|it| it.remains.due()))
            .min()
    }

    fn advance(&mut self, events: &[Event], output: &mut Output) -> io::Result<Vec<Report>> {
        self.has_order = false;
        for event in events {
            match (event, &mut self.elastic) {
                (Event::Child(first), _) => self.reap(*first),
                (Event::Ready(LOSS_REPORTS), _) => self.loss_reports.collect(),
                (Event::Ready(token @ LISTENER..), Some(elastic)) => {
                    elastic.listener.pump((token - LISTENER) as RawFd);
                }
                _ => {}
            }
        }
        self.pass_on_statements();
        if let Some(local_rank) = self.next.take() {
            self.start(local_rank, output);
        } else if let Some(newcomer) = self
            .elastic
            .as_mut()
            .and_then(|it| it.newcomers.pop_front())
        {
            self.start_newcomer(&newcomer, output);
        }
        self.end_remains();
        if self.stage == Stage::Starting && self.next.is_none() {
            output.start()?;
            self.stage = Stage::Running;
        }
        if self.is_deserted() {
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
        if matches!(order, Order::End(_) | Order::Sweep | Order::Kill) {
            self.close();
        }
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
            Order::Close | Order::Release => self.close(),
            Order::Dismiss(process) => self.dismiss(process),
            order => match (order, &mut self.elastic) {
                (Order::Start(it), Some(elastic)) if elastic.is_open => {
                    elastic.newcomers.push_back(it)
                }
                (Order::Retire(process), Some(elastic)) => elastic.listener.retire(process),
                (Order::Publish(bulletin), Some(elastic)) => elastic.listener.publish(bulletin),
                _ => {}
            },
        }
    }

    fn order_at(&mut self, _: Site, order: Order) {
        self.order(order);
    }

    fn stage(&self) -> Stage {
        self.stage
    }

    fn running(&self) -> Vec<usize> {
        self.running.values().copied().collect()
    }
}
