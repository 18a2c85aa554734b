//! The supervisor's stand-in on one host. It carries out orders on that host's ranks.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;
use std::{io, mem, thread};

use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::stdio::{dup2_stdin, dup2_stdout};

use super::link::{BEAT, Link};
use super::message::{Message, Setup, Stream, VERSION};
use super::{START_TIMEOUT, master};
use crate::identity::HOSTS_JOB_VARIABLE;
use crate::preflight;
use crate::run::front::{self, Role};
use crate::run::inbox::{self, Event, Inbox};
use crate::run::local::{KILL_TIMEOUT, LocalRanks, TICK};
use crate::run::output::Output;
use crate::run::ranks::{Order, Ranks, Report, Stage};
use crate::run::signals::ENDING;
use crate::run::verdict::Verdict;
use crate::run::{Labels, Plan, descendants};
use crate::tuning::Tuning;

/// `LocalRanks` has the other tokens.
const LINK: usize = 1;

/// This process, as the agent of a launcher that is at the other end of its stdin and stdout.
pub struct Agent {
    link: Link,
    setup: Setup,
}

impl Agent {
    /// Takes over stdin and stdout, greets the launcher, and waits to be told the job.
    pub fn greet() -> io::Result<Self> {
        let mut link = Link::default();
        let reader = io::stdin().as_fd().try_clone_to_owned()?;
        link.open(reader, io::stdout().as_fd().try_clone_to_owned()?)?;
        dup2_stdin(File::open("/dev/null")?)?;
        dup2_stdout(io::stderr())?;
        link.send(&Message::Hello(VERSION.into()));
        let deadline = Instant::now() + START_TIMEOUT;
        while link.is_open() && Instant::now() < deadline {
            inbox::wait_for(Some(deadline), link.watched(LINK).collect())?;
            if let Some(Message::Setup(setup)) = link.pump()?.into_iter().next() {
                return Ok(Self { link, setup });
            }
        }
        Err(io::Error::other("the launcher sent no job"))
    }

    /// The job's `description`. The caller applies its variables and folder to this process.
    pub fn description(&self) -> &[u8] {
        &self.setup.description
    }

    /// What the launcher calls this host.
    pub fn host(&self) -> &str {
        &self.setup.name
    }

    /// Tells the launcher why the job cannot start here, and the status to end with.
    pub fn refuse(mut self, status: u8, message: String) -> u8 {
        let report = Report::NotStarted(Verdict { status, message });
        self.link.send(&Message::Report(report));
        status
    }

    /// Runs this host's ranks to their end. Like [`crate::run`], it forks and takes over signals.
    pub fn run(
        mut self,
        command: &[OsString],
        tuning: &Tuning,
        labels: Option<Labels>,
    ) -> io::Result<u8> {
        let Setup { id, size, .. } = &self.setup;
        let id = (HOSTS_JOB_VARIABLE, id.as_str());
        let slots = self.setup.slots;
        let check = |plan: Plan| slots.map(|it| plan.divided(it)).transpose().map(|_| plan);
        let mut plan =
            match Plan::part(id, *size, &self.setup.ranks, command, tuning).and_then(check) {
                Ok(plan) => plan,
                Err(error) => return Ok(self.refuse(2, error.to_string())),
            };
        plan.labels = labels;
        for warning in preflight(slots.unwrap_or(plan.ranks.len()), false) {
            let note = Report::Note(format!("warning: {warning}"));
            self.link.send(&Message::Report(note));
        }
        // What a login script has left running is not the job's.
        let others: HashSet<Pid> = descendants::children().collect();
        process::set_child_subreaper(Some(process::getpid()))?;
        let status = front::run(Role::Agent, |front| self.serve(plan, front));
        kill_orphans(&others);
        status
    }

    fn serve(mut self, mut plan: Plan, front: &UnixStream) -> io::Result<u8> {
        let stdin = self.stdin()?;
        let (ready, reserved) = match master::answer(self.setup.master.as_ref()) {
            Ok(answer) => answer,
            Err(error) => return Ok(self.refuse(1, error.to_string())),
        };
        self.link.send(&Message::Ready(ready));
        let mut session = Session {
            inbox: Inbox::new(front)?,
            front,
            next_beat: Instant::now(),
            orders: Vec::new(),
            master: None,
            agent: self,
        };
        let (address, port) = loop {
            session.exchange(None::<&LocalRanks>)?;
            if !session.agent.link.is_open() {
                return Ok(1);
            }
            if let Some(master) = session.master.take() {
                break master;
            }
        };
        drop(reserved);
        plan.set_master(address, port);
        match LocalRanks::new(plan, stdin, session.agent.setup.terms.take()) {
            Ok(ranks) => session.run(ranks),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                let message = "another agent of this job still runs there";
                Ok(session.agent.refuse(1, message.into()))
            }
            Err(error) => Ok(session.agent.refuse(1, error.to_string())),
        }
    }

    /// Rank 0's, if it runs here.
    fn stdin(&mut self) -> io::Result<Option<OwnedFd>> {
        match self.setup.stdin.take() {
            // SAFETY: the launcher left it open for this process, and nothing else here uses it.
            Some(fd) => unsafe { OwnedFd::from_raw_fd(fd) }.try_clone().map(Some),
            None if self.setup.ranks.first() == Some(&0) => self.link.sink(Stream::Stdin).map(Some),
            None => Ok(None),
        }
    }
}

struct Session<'a> {
    agent: Agent,
    inbox: Inbox<'a>,
    front: &'a UnixStream,
    next_beat: Instant,
    /// Received, and not yet carried out.
    orders: Vec<Order>,
    master: Option<(String, String)>,
}

impl Session<'_> {
    fn run(mut self, mut ranks: LocalRanks) -> io::Result<u8> {
        let link = &mut self.agent.link;
        let sinks = vec![link.source(Stream::Stdout)?, link.source(Stream::Stderr)?];
        let mut output = Output::to(sinks)?;
        let (mut told, mut suspension) = (Stage::Starting, None);
        while told < Stage::Swept {
            let events = self.exchange(Some(&ranks))?;
            for order in mem::take(&mut self.orders) {
                match order {
                    Order::Signal(libc::SIGSTOP) => suspension = Some(Signal::STOP),
                    Order::Signal(libc::SIGCONT) => suspension = Some(Signal::CONT),
                    order => ranks.order(order),
                }
            }
            for report in ranks.advance(&events, &mut output)? {
                self.agent.link.send(&Message::Report(report));
            }
            let stage = ranks.stage().min(Stage::Swept);
            // A rank that was stopped before its `exec` would hold up this process.
            if let Some(signal) = suspension.take_if(|_| stage > Stage::Starting) {
                front::send_signal(self.front, signal);
            }
            if mem::replace(&mut told, stage) != stage {
                self.agent.link.send(&Message::Stage(stage));
            }
        }
        let _relays = output.finish();
        while self.agent.link.has_sources() {
            self.exchange(None::<&LocalRanks>)?;
        }
        self.agent.link.send(&Message::Stage(Stage::Done));
        // The launcher hangs up once it has read all. To leave first could cut that short.
        while self.agent.link.is_open() {
            self.exchange(None::<&LocalRanks>)?;
        }
        Ok(0)
    }

    /// Waits for something to happen, and serves the link.
    fn exchange(&mut self, ranks: Option<&impl Ranks>) -> io::Result<Vec<Event>> {
        let link = &mut self.agent.link;
        let was_open = link.is_open();
        let mut watched = ranks.map_or_else(Vec::new, Ranks::watched);
        watched.extend(link.watched(LINK));
        let due = ranks.and_then(Ranks::due).unwrap_or(self.next_beat);
        let events = self.inbox.wait(Some(due.min(self.next_beat)), watched)?;

        for event in &events {
            match *event {
                Event::Signal(signal) if ENDING.contains(&signal) => {
                    link.send(&Message::Report(Report::Interrupted(signal.as_raw())));
                }
                Event::Signal(signal) => self.orders.push(Order::Signal(signal.as_raw())),
                Event::FrontDied => link.close(),
                Event::Child(_) | Event::Ready(_) => {}
            }
        }
        for message in link.pump()? {
            match message {
                Message::Heartbeat => link.send(&Message::Heartbeat),
                Message::Start(address, port) => self.master = Some((address, port)),
                Message::Order(order) => self.orders.push(order),
                _ => {}
            }
        }
        if Instant::now() >= self.next_beat {
            self.next_beat = Instant::now() + BEAT;
            if link.is_open() && link.beat() >= self.agent.setup.timeout {
                // For a launcher that still hears us, or that was only stopped.
                let _ = writeln!(io::stderr(), "its agent heard nothing from the launcher");
                link.close();
            }
        }
        if was_open && !link.is_open() {
            self.orders.push(Order::Kill);
        }
        Ok(events)
    }
}

/// Ends what a supervisor that was killed has left to this process, in whatever session.
fn kill_orphans(others: &HashSet<Pid>) {
    let deadline = Instant::now() + KILL_TIMEOUT;
    while descendants::has_children() && Instant::now() < deadline {
        let orphans = Vec::from_iter(descendants::children().filter(|pid| !others.contains(pid)));
        if orphans.is_empty() {
            return;
        }
        descendants::signal_each(orphans.iter().copied(), Signal::KILL);
        thread::sleep(TICK);
        for orphan in orphans {
            let _ = process::waitpid(Some(orphan), WaitOptions::NOHANG);
        }
    }
}
