//! The ranks of all hosts, as the supervisor sees them through their agents.

use std::time::Instant;
use std::{io, mem};

use rustix::process::{Rlimit, Signal};
use rustix::system::uname;

use super::Job;
use super::connection::Connection;
use super::link::BEAT;
use crate::run::inbox::{Event, Watch};
use crate::run::output::Output;
use crate::run::plan::random_id;
use crate::run::ranks::{Order, Ranks, Report, Stage};
use crate::run::verdict::Verdict;
use crate::run::{descendants, spawn};

/// By default sshd drops connections once 10 are logging in, and hosts may share a jump host.
const MOST_LOGINS: usize = 8;

pub(super) struct RemoteRanks<'a> {
    job: &'a Job,
    connections: Vec<Connection<'a>>,
    /// The user's limit, which `ssh` and this host's ranks get back.
    open_files: Rlimit,
    next_beat: Instant,
    has_started: bool,
    is_suspended: bool,
    has_marked_exit: bool,
    reports: Vec<Report>,
}

impl<'a> RemoteRanks<'a> {
    pub fn new(job: &'a Job, output: &mut Output) -> io::Result<Self> {
        let open_files =
            spawn::raise_open_files(Connection::DESCRIPTORS, job.hosts.len(), "hosts")?;
        let id = random_id()?;
        let connections = (job.hosts.iter()).map(|host| Connection::new(job, host, &id, output));
        let connections = connections.collect::<io::Result<_>>()?;
        output.start()?;
        Ok(Self {
            job,
            connections,
            open_files,
            next_beat: Instant::now(),
            has_started: false,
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
        let answers: Option<Vec<_>> = self.connections.iter().map(Connection::ready).collect();
        let Some([first, ..]) = answers.as_deref().filter(|_| !self.is_suspended) else {
            return Ok(());
        };
        let host = &self.job.hosts[0];
        let fallback = || match host.is_here {
            true => (answers.iter().flatten().skip(1))
                .find_map(|answer| answer.client.clone())
                .unwrap_or_else(|| uname().nodename().to_string_lossy().into_owned()),
            false => host.name.clone(),
        };
        let address = first.address.clone().unwrap_or_else(fallback);
        let port = first.port.clone().unwrap_or_default();
        self.has_started = true;
        (self.connections.iter_mut()).try_for_each(|it| it.start(&address, &port))
    }
}

impl Ranks for RemoteRanks<'_> {
    fn watched(&self) -> Vec<Watch<'_>> {
        let connections = self.connections.iter().enumerate();
        (connections.flat_map(|(token, connection)| connection.watched(token))).collect()
    }

    fn due(&self) -> Option<Instant> {
        Some(self.next_beat)
    }

    fn advance(&mut self, events: &[Event], _: &mut Output) -> io::Result<Vec<Report>> {
        for event in events {
            match *event {
                Event::Ready(token) => self.connections[token].pump(),
                Event::Child(first) => {
                    for (pid, status) in descendants::reap(first) {
                        let mut all = self.connections.iter_mut();
                        if let Some(connection) = all.find(|it| it.process == Some(pid)) {
                            connection.process_ended(status);
                        }
                    }
                }
                Event::Signal(_) | Event::FrontDied => {}
            }
        }
        if Instant::now() >= self.next_beat {
            self.next_beat = Instant::now() + BEAT;
            self.connections.iter_mut().for_each(Connection::beat);
        }
        if !self.has_started {
            self.connect_more();
            self.start_if_ready()?;
        }
        let mut reports = mem::take(&mut self.reports);
        for connection in &mut self.connections {
            reports.append(&mut connection.reports);
        }
        for report in &reports {
            if let Report::Exited { rank, .. } = *report
                && !mem::replace(&mut self.has_marked_exit, true)
            {
                self.order(Order::MarkExit(rank));
            }
        }
        Ok(reports)
    }

    fn order(&mut self, order: Order) {
        match order {
            Order::Signal(libc::SIGSTOP) => self.is_suspended = true,
            Order::Signal(libc::SIGCONT) => self.is_suspended = false,
            Order::End(number) if !self.has_started => {
                let verdict = Signal::from_named_raw(number).map(Verdict::cut_short);
                self.reports.extend(verdict.map(Report::CutShort));
            }
            _ => {}
        }
        self.connections.iter_mut().for_each(|it| it.order(order));
    }

    fn stage(&self) -> Stage {
        let stages = self.connections.iter().map(Connection::stage);
        stages.min().unwrap_or(Stage::Done)
    }

    fn running(&self) -> Vec<usize> {
        let ranks = self.connections.iter().flat_map(|it| &it.running);
        ranks.copied().collect()
    }
}
