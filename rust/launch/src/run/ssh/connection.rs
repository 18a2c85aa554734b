//! The supervisor's connection to one host: its `ssh`, its link, and why either ended.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::io::{Errno, FdFlags, fcntl_setfd, ioctl_fionbio, read};
use rustix::process::{self, Pid, Rlimit, Signal, WaitStatus};

use super::link::Link;
use super::message::{MasterQuery, Message, Ready, Setup, Stream, VERSION};
use super::{Job, START_TIMEOUT, stdin};
use crate::Terms;
use crate::run::inbox::Watch;
use crate::run::output::Output;
use crate::run::ranks::{Order, Report, Stage};
use crate::run::supervisor::CHECKPOINT_GRACE;
use crate::run::verdict::Verdict;
use crate::run::{Site, signals, spawn};

/// For `ssh` to end after its agent. A process that a login script left can hold it for ever.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
/// How much of the end of `ssh`'s stderr is kept, and how many of those lines are shown.
const KEPT: usize = 2000;
const SHOWN: usize = 6;
/// ssh's status for an error of its own.
const SSH_FAILED: i32 = 255;

#[derive(Clone, Debug, PartialEq)]
enum State {
    Waiting,
    /// `ssh` runs, and the agent has yet to say that it is ready.
    Connecting,
    Ready(Ready),
    Started(Stage),
    /// Nothing more is expected of the agent.
    Over,
}

/// What every agent of a job is told.
#[derive(Clone)]
pub(super) struct Credentials {
    pub id: String,
    pub terms: Option<Terms>,
}

pub(super) struct Connection<'a> {
    job: &'a Job,
    pub host: Site,
    /// Its first ranks. A connection that is made for newcomers has none.
    ranks: &'a [usize],
    credentials: Credentials,
    state: State,
    /// Orders for after the start.
    backlog: Vec<Order>,
    /// Set once the job goes on without this agent: when to stop waiting for its end.
    released: Option<Instant>,
    /// Whether its ranks have been asked to end.
    is_ending: bool,
    link: Link,
    /// `ssh`, until it is reaped. It leads a process group.
    pub process: Option<Pid>,
    stderr: Option<OwnedFd>,
    last_words: Vec<u8>,
    /// The number under which the agent has inherited the launcher's stdin.
    stdin: Option<i32>,
    pub running: BTreeSet<usize>,
    pub reports: Vec<Report>,
}

impl<'a> Connection<'a> {
    /// `ssh`'s three pipes, and both ends of two to the relays.
    pub const DESCRIPTORS: u64 = 7;

    pub fn new(
        job: &'a Job,
        (host, ranks): (Site, &'a [usize]),
        credentials: Credentials,
        output: &mut Output,
    ) -> io::Result<Self> {
        let mut link = Link::default();
        let first = ranks.first().copied().unwrap_or(usize::MAX);
        let pipes = [link.sink(Stream::Stdout)?, link.sink(Stream::Stderr)?];
        output.add(first, pipes, None);
        Ok(Self {
            job,
            host,
            ranks,
            credentials,
            state: State::Waiting,
            backlog: Vec::new(),
            released: None,
            is_ending: false,
            link,
            process: None,
            stderr: None,
            last_words: Vec::new(),
            stdin: None,
            running: BTreeSet::new(),
            reports: Vec::new(),
        })
    }

    pub fn is_waiting(&self) -> bool {
        self.state == State::Waiting
    }

    /// Whether it stands for its host, and takes that host's orders.
    pub fn is_current(&self) -> bool {
        self.state != State::Over && self.released.is_none()
    }

    /// The remote command prints a byte as soon as it runs.
    pub fn is_logging_in(&self) -> bool {
        self.state == State::Connecting && !self.host.is_here && !self.link.has_read()
    }

    pub fn ready(&self) -> Option<&Ready> {
        match &self.state {
            State::Ready(ready) => Some(ready),
            _ => None,
        }
    }

    pub fn stage(&self) -> Stage {
        match self.state {
            State::Waiting | State::Connecting | State::Ready(_) => Stage::Starting,
            State::Started(stage) => stage,
            State::Over if self.link.has_sinks() || self.process.is_some() => Stage::Swept,
            State::Over => Stage::Done,
        }
    }

    pub fn watched(&self, token: usize) -> impl Iterator<Item = Watch<'_>> {
        let stderr = self.stderr.iter().map(move |fd| Watch::readable(token, fd));
        self.link.watched(token).chain(stderr)
    }

    pub fn connect(&mut self, open_files: Rlimit) {
        self.state = State::Connecting;
        if let Err(error) = self.spawn(open_files) {
            let command = self.command();
            let program = command[0].display();
            self.fail(&format!("cannot run {program}: {error}"), "");
        }
    }

    fn command(&self) -> Vec<OsString> {
        let login = [
            self.host.name.clone().into(),
            self.job.remote_command.clone(),
        ];
        match self.host.is_here {
            true => self.job.agent.clone(),
            false => [&self.job.ssh[..], &login].concat(),
        }
    }

    fn spawn(&mut self, open_files: Rlimit) -> io::Result<()> {
        let (reader, stdout) = io::pipe()?;
        let (stdin, writer) = io::pipe()?;
        let (errors, stderr) = io::pipe()?;
        ioctl_fionbio(&errors, true)?;
        let words = self.command();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).process_group(0);
        (command.stdin(Stdio::from(stdin)).stdout(stdout)).stderr(stderr);
        spawn::tie_to_this_thread(&mut command, open_files);
        if self.host.is_here && self.has_rank_0() {
            self.stdin = Some(pass_on(&mut command, io::stdin().as_fd())?);
        }
        self.process = Some(Pid::from_child(&command.spawn()?));
        self.stderr = Some(errors.into());
        self.link.open(reader.into(), writer.into())?;
        if !self.host.is_here {
            self.link.send_bytes(self.job.preamble.clone());
        }
        Ok(())
    }

    pub fn start(&mut self, address: &str, port: &str) -> io::Result<()> {
        self.link.send(&Message::Start(address.into(), port.into()));
        self.state = State::Started(Stage::Starting);
        self.running.extend(self.ranks);
        mem::take(&mut self.backlog)
            .into_iter()
            .for_each(|it| self.order(it));
        if self.has_rank_0() && self.stdin.is_none() {
            stdin::forward(self.link.source(Stream::Stdin)?)?;
        }
        Ok(())
    }

    pub fn order(&mut self, order: Order) {
        self.is_ending |= matches!(order, Order::End(_));
        if order == Order::Release {
            self.released
                .get_or_insert(Instant::now() + CHECKPOINT_GRACE);
        }
        match (&self.state, order) {
            (State::Started(_), order) => {
                if let Order::Start(newcomer) = &order {
                    self.running.insert(newcomer.process);
                }
                self.link.send(&Message::Order(order));
            }
            (State::Over, _) | (_, Order::Signal(_)) => {}
            (state, Order::End(_) | Order::Sweep | Order::Kill | Order::Close | Order::Release) => {
                match state {
                    State::Ready(_) => self.hang_up(),
                    _ => self.abandon(),
                }
            }
            (_, order) => {
                if matches!(order, Order::Publish(_)) {
                    self.backlog.retain(|it| !matches!(it, Order::Publish(_)));
                }
                self.backlog.push(order);
            }
        }
    }

    pub fn pump(&mut self) {
        self.read_stderr();
        match self.link.pump() {
            Ok(messages) => messages.into_iter().for_each(|it| self.receive(it)),
            Err(error) => self.fail(
                &error.to_string(),
                "Check that no process of its login scripts goes on writing to stdout.",
            ),
        }
    }

    fn receive(&mut self, message: Message) {
        match message {
            _ if self.state == State::Over => {}
            Message::Hello(version) if version == VERSION => {
                self.link.send(&Message::Setup(self.setup()));
            }
            Message::Hello(version) => self.fail(
                &format!("it has alcoll {version}, and this host has {VERSION}"),
                "Install the same version on every host.",
            ),
            Message::Ready(ready) => {
                // What the login printed explains no later failure.
                self.last_words.clear();
                self.state = State::Ready(ready);
            }
            Message::Stage(Stage::Done) => self.hang_up(),
            Message::Stage(stage) => {
                match (mem::replace(&mut self.state, State::Started(stage)), stage) {
                    (_, Stage::Ended) if self.released.is_some() => self.order(Order::Sweep),
                    (State::Started(Stage::Starting), _) if self.is_current() => {
                        self.reports.push(Report::HostUp(self.host.clone()));
                    }
                    _ => {}
                }
            }
            Message::Report(report) => self.pass_on(report),
            _ => {}
        }
    }

    fn pass_on(&mut self, mut report: Report) {
        let name = self.host.name.clone();
        let is_elastic = self.job.elasticity.is_some();
        match &mut report {
            Report::Exited { process, .. } => drop(self.running.remove(process)),
            Report::NotStarted(Verdict { message: text, .. }) | Report::Note(text) => {
                *text = format!("{name}: {text}");
            }
            _ => {}
        }
        match report {
            Report::NotStarted(verdict) if is_elastic => {
                self.report_down(verdict);
                self.hang_up();
            }
            // That host is being shut down or preempted, which is no reason for the others to stop.
            Report::Interrupted(signal) if is_elastic && !self.host.is_here => {
                if self.is_current() && !self.is_ending {
                    let how = format!("its agent got {}", signals::name(signal));
                    self.report_down(Verdict::failure(format!("lost host {name}: {how}")));
                    self.order(Order::End(signal));
                    self.order(Order::Release);
                }
            }
            Report::CutShort(_) if self.released.is_some() => {}
            report => self.reports.push(report),
        }
    }

    fn report_down(&mut self, verdict: Verdict) {
        if self.is_current() {
            (self.reports).push(Report::HostDown(self.host.clone(), verdict));
        }
    }

    fn setup(&self) -> Setup {
        let hosts = &self.job.hosts;
        let master = self.has_rank_0().then(|| MasterQuery {
            name: self.host.name.clone(),
            peers: (hosts.iter().skip(1).take(3).map(|(it, _)| it.name.clone())).collect(),
            ports: self.job.ports,
        });
        Setup {
            name: self.host.name.clone(),
            description: self.job.description.clone(),
            id: self.credentials.id.clone(),
            size: hosts.iter().map(|(_, ranks)| ranks.len()).sum(),
            ranks: self.ranks.to_vec(),
            timeout: self.job.timeout,
            stdin: self.stdin,
            master,
            terms: self.credentials.terms.clone(),
            slots: self.backlog.iter().find_map(|order| match order {
                Order::Start(newcomer) => Some(newcomer.slots),
                _ => None,
            }),
        }
    }

    /// Call it every `BEAT`.
    pub fn beat(&mut self) {
        if self.released.is_some_and(|limit| Instant::now() >= limit) {
            self.order(Order::Kill);
        }
        let limit = match self.state {
            State::Waiting => return,
            State::Connecting => {
                (self.job.start_timeout).unwrap_or(self.job.timeout.max(START_TIMEOUT))
            }
            State::Ready(_) | State::Started(_) => self.job.timeout,
            State::Over => EXIT_TIMEOUT,
        };
        if self.link.beat() >= limit {
            let remedy = match (&self.state, self.job.start_timeout) {
                (State::Connecting, Some(_)) => "If it is only slow, raise the start timeout.",
                _ => "If it is only slow, raise ALCOLL_LINK_TIMEOUT.",
            };
            self.fail(&format!("no answer for {} s", limit.as_secs_f64()), remedy);
        } else if self.state != State::Connecting && !self.link.has_unsent() {
            self.link.send(&Message::Heartbeat);
        }
    }

    pub fn process_ended(&mut self, status: WaitStatus) {
        self.process = None;
        self.pump();
        let program = if self.host.is_here {
            "its agent"
        } else {
            "ssh"
        };
        let how = match (status.terminating_signal(), status.exit_status()) {
            (Some(signal), _) => format!("{program} was killed by {}", signals::name(signal)),
            (_, status) => format!("{program} ended with status {}", status.unwrap_or(0)),
        };
        let name = &self.host.name;
        let remedy = match status.exit_status() {
            _ if self.state != State::Connecting || self.host.is_here => String::new(),
            Some(SSH_FAILED) => format!(
                "`ssh {name} true` must work without a prompt: check the name, accept the host's \
                 key, and install yours (ssh-copy-id) or add it to ssh-agent."
            ),
            _ => "Every host needs this Python, with the same alcoll, at the same path.".into(),
        };
        self.fail(&how, &remedy);
    }

    fn fail(&mut self, what: &str, remedy: &str) {
        self.read_stderr();
        let name = self.host.name.clone();
        let last_words = String::from_utf8_lossy(&self.last_words);
        let lines = Vec::from_iter(
            last_words
                .lines()
                .map(str::trim)
                .filter(|it| !it.is_empty()),
        );
        let shown = lines[lines.len().saturating_sub(SHOWN)..].iter();
        let mut text = shown.fold(what.to_owned(), |text, line| format!("{text}\n  {line}"));
        if !remedy.is_empty() {
            text = format!("{text}\n{remedy}");
        }
        let verdict = |start| Verdict::failure(format!("{start} {name}: {text}"));
        match self.state {
            State::Over => {}
            State::Started(_) => self.report_down(verdict("lost host")),
            _ if self.job.elasticity.is_some() => {
                self.report_down(verdict("cannot start ranks on"))
            }
            _ => (self.reports).push(Report::NotStarted(verdict("cannot start ranks on"))),
        }
        self.abandon();
    }

    /// The agent ends when it sees this, and `ssh` after it.
    fn hang_up(&mut self) {
        self.state = State::Over;
        self.running.clear();
        self.link.close();
    }

    fn abandon(&mut self) {
        self.hang_up();
        // With a ProxyCommand. A master of shared connections has left the group, and is spared.
        if let Some(process) = self.process {
            let _ = process::kill_process_group(process, Signal::KILL);
        }
    }

    fn read_stderr(&mut self) {
        let Some(stderr) = &self.stderr else { return };
        let mut bytes = [0; 64 << 10];
        match read(stderr, &mut bytes) {
            Ok(count @ 1..) => self.last_words.extend(&bytes[..count]),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => self.stderr = None,
        }
        let excess = self.last_words.len().saturating_sub(KEPT);
        self.last_words.drain(..excess);
    }

    fn has_rank_0(&self) -> bool {
        self.ranks.first() == Some(&0)
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        self.abandon();
    }
}

/// Lets the child inherit a copy of `fd`, and returns its number.
fn pass_on(command: &mut Command, fd: BorrowedFd<'_>) -> io::Result<i32> {
    let copy = fd.try_clone_to_owned()?;
    let number = copy.as_raw_fd();
    // SAFETY: the closure makes one system call and does not allocate.
    unsafe { command.pre_exec(move || Ok(fcntl_setfd(&copy, FdFlags::empty())?)) };
    Ok(number)
}
