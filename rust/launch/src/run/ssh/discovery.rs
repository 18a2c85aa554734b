//! Running the command of `--discover`, and reading the hosts that it prints.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use alcoll_core::MAX_LOCAL_RANKS;
use rustix::io::{Errno, ioctl_fionbio, read};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions, WaitStatus};

use crate::Hosts;
use crate::run::elastic::Site;
use crate::run::inbox::{self, Watch};
use crate::run::local::TICK;
use crate::run::ranks::Report;
use crate::run::spawn;
use crate::run::verdict::Failure;

/// From the end of one run to the start of the next.
const PERIOD: Duration = Duration::from_secs(1);
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// A range such as `n[1-999999]` must not set off as many logins.
const MOST_HOSTS: usize = 10_000;
/// Room for that many long lines.
const LARGEST: usize = 4 << 20;
const ORIGIN: &str = "the output of --discover";

/// How to learn which hosts a job may use.
#[derive(Clone, Debug)]
pub struct Discover {
    /// For /bin/sh.
    pub command: OsString,
    /// `--ppn`.
    pub per_host: Option<usize>,
    /// The slots of a bare name. With it, a line that is repeated counts once.
    pub default_slots: Option<usize>,
}

impl Discover {
    /// Runs the command and waits for it, for as long as `may_wait` says so.
    pub fn once(&self, mut may_wait: impl FnMut() -> bool) -> Result<Hosts, String> {
        let mut run = Run::start(self, process::getrlimit(Resource::Nofile))?;
        let outcome = loop {
            let _ = inbox::wait_for(Some(Instant::now() + TICK), run.watched(0).collect());
            if let Err(error) = run.pump() {
                break error;
            }
            match process::waitpid(Some(run.pid), WaitOptions::NOHANG) {
                Ok(Some((_, status))) => return run.finish(Failure::of(status)),
                // Where SIGCHLD is ignored, the status is thrown away.
                Err(Errno::CHILD) => return run.finish(None),
                _ if !may_wait() => break "--discover was interrupted".into(),
                _ => {}
            }
        };
        let pid = run.pid;
        drop(run);
        let _ = process::waitpid(Some(pid), WaitOptions::empty());
        Err(outcome)
    }
}

/// Runs the command again and again, and reports changes. No method blocks.
pub(super) struct Discovery<'a> {
    discover: &'a Discover,
    max_ranks: usize,
    open_files: Rlimit,
    run: Option<Run>,
    next: Instant,
    listing: Vec<(Site, usize)>,
    has_complained: bool,
    pub reports: Vec<Report>,
}

impl<'a> Discovery<'a> {
    pub fn new(discover: &'a Discover, max_ranks: usize, open_files: Rlimit) -> Self {
        Self {
            discover,
            max_ranks,
            open_files,
            run: None,
            next: Instant::now(),
            listing: Vec::new(),
            has_complained: false,
            reports: Vec::new(),
        }
    }

    pub fn watched(&self, token: usize) -> impl Iterator<Item = Watch<'_>> {
        self.run.iter().flat_map(move |run| run.watched(token))
    }

    pub fn due(&self) -> Instant {
        self.run.as_ref().map_or(self.next, |run| run.deadline)
    }

    pub fn advance(&mut self) {
        let outcome = match &mut self.run {
            Some(run) => run.pump(),
            None if Instant::now() < self.next => Ok(()),
            None => Run::start(self.discover, self.open_files).map(|run| self.run = Some(run)),
        };
        if let Err(error) = outcome {
            self.conclude(Err(error));
        }
    }

    /// Any child has been reaped.
    pub fn process_ended(&mut self, pid: Pid, status: WaitStatus) {
        if let Some(run) = self.run.take_if(|run| run.pid == pid) {
            self.conclude(run.finish(Failure::of(status)));
        }
    }

    fn conclude(&mut self, hosts: Result<Hosts, String>) {
        (self.run, self.next) = (None, Instant::now() + PERIOD);
        let listing = hosts.and_then(|it| listing(&it, self.discover.per_host, self.max_ranks));
        let had_complained = std::mem::replace(&mut self.has_complained, listing.is_err());
        match listing {
            Ok(listing) if listing == self.listing => {}
            Ok(listing) => {
                self.listing.clone_from(&listing);
                self.reports.push(Report::Discovered(listing));
            }
            Err(_) if had_complained => {}
            Err(error) => {
                let note = format!("warning: the hosts stay as they are: {error}");
                self.reports.push(Report::Note(note));
            }
        }
    }
}

/// Every host with its slots, for a job of at most `max_ranks`.
pub fn listing(
    hosts: &Hosts,
    per_host: Option<usize>,
    max_ranks: usize,
) -> Result<Vec<(Site, usize)>, String> {
    let each = hosts.slots(per_host).map(|(name, is_here, slots)| {
        let (name, slots) = (name.to_owned(), slots.min(max_ranks));
        match slots {
            ..=MAX_LOCAL_RANKS => Ok((Site { name, is_here }, slots)),
            _ => Err(format!(
                "a host takes from 1 to {MAX_LOCAL_RANKS} ranks, and {name} has {slots} slots"
            )),
        }
    });
    each.collect()
}

/// One run of the command. Whatever is left of it is killed when this is dropped.
struct Run {
    /// It leads a process group.
    pid: Pid,
    /// stdout and stderr until they close, and what they have brought.
    streams: [(Option<OwnedFd>, Vec<u8>); 2],
    deadline: Instant,
    default_slots: Option<usize>,
}

impl Run {
    fn start(discover: &Discover, open_files: Rlimit) -> Result<Self, String> {
        let spawn = || -> io::Result<Self> {
            let ((output, stdout), (errors, stderr)) = (io::pipe()?, io::pipe()?);
            ioctl_fionbio(&output, true)?;
            ioctl_fionbio(&errors, true)?;
            let mut command = Command::new("/bin/sh");
            command.args(["-c", "--"]).arg(&discover.command);
            (command.stdin(Stdio::null()).stdout(stdout)).stderr(stderr);
            spawn::tie_to_this_thread(command.process_group(0), open_files);
            Ok(Self {
                pid: Pid::from_child(&command.spawn()?),
                streams: [output, errors].map(|pipe| (Some(pipe.into()), Vec::new())),
                deadline: Instant::now() + TIME_LIMIT,
                default_slots: discover.default_slots,
            })
        };
        spawn().map_err(|error| format!("cannot run --discover: {error}"))
    }

    fn watched(&self, token: usize) -> impl Iterator<Item = Watch<'_>> {
        let pipes = self.streams.iter().filter_map(|(pipe, _)| pipe.as_ref());
        pipes.map(move |pipe| Watch::readable(token, pipe))
    }

    /// An error means that it is to be given up.
    fn pump(&mut self) -> Result<(), String> {
        self.read()?;
        match Instant::now() < self.deadline {
            true => Ok(()),
            false => Err(format!(
                "--discover took more than {} s",
                TIME_LIMIT.as_secs()
            )),
        }
    }

    fn read(&mut self) -> Result<(), String> {
        let mut chunk = [0; 16 << 10];
        for (pipe, bytes) in &mut self.streams {
            while let Some(fd) = pipe {
                match read(fd, &mut chunk) {
                    Ok(count @ 1..) => bytes.extend(&chunk[..count]),
                    Err(Errno::AGAIN | Errno::INTR) => break,
                    Ok(0) | Err(_) => *pipe = None,
                }
                if bytes.len() > LARGEST {
                    return Err(format!(
                        "--discover printed more than {} MiB",
                        LARGEST >> 20
                    ));
                }
            }
        }
        Ok(())
    }

    fn finish(mut self, failure: Option<Failure>) -> Result<Hosts, String> {
        self.read()?;
        let [(_, output), (_, errors)] = &self.streams;
        let Some(failure) = failure else {
            let hosts = Hosts::from_lines(ORIGIN, output, self.default_slots)
                .map_err(|error| error.to_string())?;
            return match hosts.slots(None).count() {
                ..=MOST_HOSTS => Ok(hosts),
                count => Err(format!(
                    "{ORIGIN} has {count} hosts, and the most is {MOST_HOSTS}"
                )),
            };
        };
        let errors = String::from_utf8_lossy(errors);
        let last = errors.lines().map(str::trim).rfind(|it| !it.is_empty());
        let last = last.map(|line| format!("\n  {line:.300}"));
        Err(format!(
            "--discover failed: {failure}{}",
            last.unwrap_or_default()
        ))
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        // Its leader may just have been reaped, but a group's id is not reused while it has members.
        let _ = process::kill_process_group(self.pid, Signal::KILL);
    }
}
