//! The ranks of all hosts, as the supervisor sees them through their agents.

use std::collections::VecDeque;
use std::time::Instant;
use std::{io, mem};

use rustix::process::{Pid, Rlimit, Signal, WaitStatus};
use rustix::system::uname;

use super::Job;
use super::connection::{Connection, Credentials};
use super::discovery::Discovery;
use super::link::BEAT;
use crate::random::random_id;
use crate::run::inbox::{Event, Watch};
use crate::run::output::Output;
use crate::run::plan::reserve_port;
use crate::run::ranks::{Order, Ranks, Report, Stage};
use crate::run::verdict::Verdict;
use crate::run::{Site, descendants, spawn};

/// By default sshd drops connections once 10 are logging in, and hosts may share a jump host.
const MOST_LOGINS: usize = 8;

/// The connections' tokens follow.
const DISCOVERY: usize = 0;

pub(super) struct RemoteRanks<'a> {
    job: &'a Job,
    credentials: Credentials,
    /// Those of the first hosts come first, until the job has started.
    connections: Vec<Connection<'a>>,
    /// Until no more newcomers can come.
    discovery: Option<Discovery<'a>>,
    /// Whether they can.
    is_open: bool,
    /// Orders for single hosts, until the next `advance`.
    outbox: VecDeque<(Site, Order)>,
    /// The last `Publish`, for hosts that come later.
    bulletin: Option<Order>,
    /// The user's limit, which `ssh` and this host's ranks get back.
    open_files: Rlimit,
    next_beat: Instant,
    /// `MASTER_ADDR` and `MASTER_PORT`, once the job has started.
    master: Option<(String, String)>,
    is_suspended: bool,
    has_marked_exit: bool,
    reports: Vec<Report>,
}

impl<'a> RemoteRanks<'a> {
    pub fn new(job: &'a Job, output: &mut Output) -> io::Result<Self> {
        let open_files =
            spawn::raise_open_files(Connection::DESCRIPTORS, job.hosts.len(), "hosts")?;
        let elasticity = job.elasticity.as_ref();
        let credentials = Credentials {
            id: random_id()?,
            terms: elasticity.map(|it| it.terms(true)).transpose()?,
        };
        let connections = job.hosts.iter().map(|(site, ranks)| {
            Connection::new(job, (site.clone(), ranks), credentials.clone(), output)
        });
        let connections = connections.collect::<io::Result<_>>()?;
        output.start()?;
        Ok(Self {
            job,
            credentials,
            connections,
            discovery: (job.discover.as_ref().zip(elasticity)).map(|(discover, limits)| {
                Discovery::new(discover, limits.most_slots(), open_files)
            }),
            is_open: elasticity.is_some(),
            outbox: VecDeque::new(),
            bulletin: None,
            open_files,
            next_beat: Instant::now(),
            master: None,
            is_suspended: false,
            has_marked_exit: false,
            reports: Vec::new(),
        })
    }

    fn connect_more(&mut self) {
        let logins = self.connections.iter().filter(|it| it.is_logging_in());
        let room = MOST_LOGINS.saturating_sub(logins.count());
        let waiting = self.connections.iter_mut().filter(|it| it.is_waiting());
        (waiting.take(room)).for_each(|connection| connection.connect(self.open_files));
    }

    fn start_if_ready(&mut self) -> io::Result<()> {
        if self.master.is_none() && !self.is_suspended {
            self.master = self.choose_master()?;
        }
        let Some((address, port)) = self.master.as_ref().filter(|_| !self.is_suspended) else {
            return Ok(());
        };
        let mut ready = self
            .connections
            .iter_mut()
            .filter(|it| it.ready().is_some());
        ready.try_for_each(|it| it.start(address, port))
    }

    /// `None` until the first hosts are ready. An elastic job does without those that have failed,
    /// once the supervisor has heard of them.
    fn choose_master(&self) -> io::Result<Option<(String, String)>> {
        let first = &self.connections[..self.job.hosts.len()];
        let is_given_up =
            |it: &Connection| self.is_open && !it.is_current() && it.reports.is_empty();
        if !first
            .iter()
            .all(|it| it.ready().is_some() || is_given_up(it))
        {
            return Ok(None);
        }
        // Without rank 0's host, the ranks need some address to get as far as missing that rank.
        let Some((host, answer)) = first
            .iter()
            .find_map(|it| Some((&it.host, it.ready()?.clone())))
        else {
            return Ok(None);
        };
        let fallback = || match host.is_here {
            true => (first[1..].iter().filter_map(Connection::ready))
                .find_map(|answer| answer.client.clone())
                .unwrap_or_else(|| uname().nodename().to_string_lossy().into_owned()),
            false => host.name.clone(),
        };
        let any_port = || reserve_port(0).map(|(_, port)| port.to_string());
        let port = answer.port.map_or_else(any_port, Ok)?;
        Ok(Some((answer.address.unwrap_or_else(fallback), port)))
    }

    /// The first newcomer for a host brings about its connection.
    fn deliver(&mut self, site: Site, order: Order, output: &mut Output) {
        let mut current = self.connections.iter_mut().filter(|it| it.is_current());
        if let Some(connection) = current.find(|it| it.host.is(&site)) {
            return connection.order(order);
        }
        if !(self.is_open && matches!(order, Order::Start(_))) {
            return;
        }
        match Connection::new(
            self.job,
            (site.clone(), &[]),
            self.credentials.clone(),
            output,
        ) {
            Ok(mut connection) => {
                (self.bulletin.clone().into_iter().chain([order]))
                    .for_each(|it| connection.order(it));
                self.connections.push(connection);
            }
            Err(error) => {
                let text = format!("cannot start ranks on {}: {error}", site.name);
                self.outbox.retain(|(other, _)| !other.is(&site));
                (self.reports).push(Report::HostDown(site, Verdict::failure(text)));
            }
        }
    }

    fn process_ended(&mut self, pid: Pid, status: WaitStatus) {
        let mut all = self.connections.iter_mut();
        match (all.find(|it| it.process == Some(pid)), &mut self.discovery) {
            (Some(connection), _) => connection.process_ended(status),
            (None, Some(discovery)) => discovery.process_ended(pid, status),
            (None, None) => {}
        }
    }
}

impl Ranks for RemoteRanks<'_> {
    fn watched(&self) -> Vec<Watch<'_>> {
        let connections = (DISCOVERY + 1..).zip(&self.connections);
        (connections.flat_map(|(token, connection)| connection.watched(token)))
            .chain(self.discovery.iter().flat_map(|it| it.watched(DISCOVERY)))
            .collect()
    }

    fn due(&self) -> Option<Instant> {
        let discovery = self.discovery.as_ref().map(Discovery::due);
        let at_once = (!self.outbox.is_empty()).then(Instant::now);
        [Some(self.next_beat), discovery, at_once]
            .into_iter()
            .flatten()
            .min()
    }

    fn advance(&mut self, events: &[Event], output: &mut Output) -> io::Result<Vec<Report>> {
        // First, so that a host's loss takes with it all that the supervisor has ordered there.
        while let Some((site, order)) = self.outbox.pop_front() {
            self.deliver(site, order, output);
        }
        for event in events {
            match *event {
                Event::Ready(DISCOVERY) => {}
                Event::Ready(token) => self.connections[token - (DISCOVERY + 1)].pump(),
                Event::Child(first) => {
                    for (pid, status) in descendants::reap(first) {
                        self.process_ended(pid, status);
                    }
                }
                Event::Signal(_) | Event::FrontDied => {}
            }
        }
        if Instant::now() >= self.next_beat {
            self.next_beat = Instant::now() + BEAT;
            self.connections.iter_mut().for_each(Connection::beat);
        }
        if self.master.is_none() || self.is_open {
            self.connect_more();
            self.start_if_ready()?;
        }
        let mut reports = mem::take(&mut self.reports);
        for connection in &mut self.connections {
            reports.append(&mut connection.reports);
        }
        if let Some(discovery) = &mut self.discovery {
            discovery.advance();
            reports.append(&mut discovery.reports);
        }
        if self.is_open && self.master.is_some() {
            self.connections.retain(|it| it.stage() < Stage::Done);
        }
        for report in &reports {
            if let Report::Exited { process, .. } = *report
                && self.job.elasticity.is_none()
                && !mem::replace(&mut self.has_marked_exit, true)
            {
                self.order(Order::MarkExit(process));
            }
        }
        Ok(reports)
    }

    fn order(&mut self, order: Order) {
        match order {
            Order::Signal(libc::SIGSTOP) => self.is_suspended = true,
            Order::Signal(libc::SIGCONT) => self.is_suspended = false,
            Order::Publish(_) => self.bulletin = Some(order.clone()),
            Order::End(number) if self.master.is_none() => {
                let verdict = Signal::from_named_raw(number).map(Verdict::cut_short);
                self.reports.extend(verdict.map(Report::CutShort));
            }
            _ => {}
        }
        if matches!(
            order,
            Order::End(_) | Order::Sweep | Order::Kill | Order::Close
        ) {
            (self.is_open, self.discovery) = (false, None);
        }
        (self.connections.iter_mut()).for_each(|it| it.order(order.clone()));
    }

    fn order_at(&mut self, site: Site, order: Order) {
        self.outbox.push_back((site, order));
    }

    fn stage(&self) -> Stage {
        let stages = self.connections.iter().map(Connection::stage);
        let open = self.is_open.then_some(Stage::Running);
        stages.chain(open).min().unwrap_or(Stage::Done)
    }

    fn running(&self) -> Vec<usize> {
        let ranks = self.connections.iter().flat_map(|it| &it.running);
        ranks.copied().collect()
    }
}
