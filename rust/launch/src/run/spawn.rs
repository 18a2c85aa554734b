//! Starting one rank.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{env, io};

use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use rustix::thread::sched_setaffinity;

use super::{Plan, signals};
use crate::SECRET_VARIABLE;
use crate::placement::cpus;
use crate::preflight::{STARTER_VARIABLE, starter};
use crate::random::random_id;
use crate::ticket::TICKET_VARIABLE;

pub(super) struct Spawner {
    /// The limit on open files that the user set, which ranks get back.
    open_files: Rlimit,
    starter: Option<String>,
    /// Rank 0's, if it is not this process's.
    stdin: Option<OwnedFd>,
    secret: String,
}

/// What a process is told about itself.
pub(super) struct Seat {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub local_size: usize,
    /// In an elastic job.
    pub ticket: Option<String>,
}

/// A rank that has just started.
pub(super) struct Spawned {
    pub pid: Pid,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
}

impl Spawner {
    /// Raises this process's limit on open files.
    pub fn new(ranks: usize, stdin: Option<OwnedFd>) -> io::Result<Self> {
        // Two pipes for each rank, and its exit mark or its connection.
        let open_files = raise_open_files(3, ranks, "ranks")?;
        Ok(Self {
            open_files,
            starter: starter(std::process::id() as i32),
            stdin,
            secret: random_id()?,
        })
    }

    /// The rank is killed when the calling thread ends.
    pub fn spawn(&mut self, plan: &Plan, seat: Seat) -> io::Result<Spawned> {
        let place = &plan.ranks[seat.local_rank];
        let (stdout, stdout_writer) = io::pipe()?;
        let (stderr, stderr_writer) = io::pipe()?;
        let mut command = Command::new(&plan.program);
        command
            .args(&plan.arguments)
            .envs(plan.variables.iter().cloned())
            .envs(place.variables.iter().cloned())
            .envs(self.starter.iter().map(|mark| (STARTER_VARIABLE, mark)))
            .env(SECRET_VARIABLE, &self.secret)
            .env("RANK", seat.rank.to_string())
            .env("WORLD_SIZE", seat.size.to_string())
            .env("LOCAL_RANK", seat.local_rank.to_string())
            .env("LOCAL_WORLD_SIZE", seat.local_size.to_string())
            .env_remove(TICKET_VARIABLE)
            .envs(seat.ticket.map(|ticket| (TICKET_VARIABLE, ticket)))
            .stdout(stdout_writer)
            .stderr(stderr_writer);
        if seat.rank != 0 {
            command.stdin(Stdio::null());
        } else if let Some(stdin) = self.stdin.take() {
            command.stdin(stdin);
        }
        // With an outer torchrun's variables, torch would look for that job's store on our port.
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"TORCHELASTIC_") {
                command.env_remove(name);
            }
        }

        tie_to_this_thread(&mut command, self.open_files);
        if plan.binds {
            let set = cpus::to_set(&place.cpus);
            // A sandbox may forbid it, and the rank is then only slower.
            let bind = move || sched_setaffinity(None, &set).or(Ok(()));
            // SAFETY: `bind` makes one system call and does not allocate.
            unsafe { command.pre_exec(bind) };
        }
        Ok(Spawned {
            pid: Pid::from_child(&command.spawn()?),
            stdout: stdout.into(),
            stderr: stderr.into(),
        })
    }
}

/// Makes room for `each` descriptors for each of `count` things. Returns the limit as it was.
pub(super) fn raise_open_files(each: u64, count: usize, things: &str) -> io::Result<Rlimit> {
    let needed = each * count as u64 + 32;
    let open_files = process::getrlimit(Resource::Nofile);
    if let Some(limit) = open_files.maximum.filter(|&limit| limit < needed) {
        return Err(io::Error::other(format!(
            "{count} {things} need {needed} open files, but the hard limit is {limit}\n\
             Raise it (ulimit -Hn), or start fewer {things}."
        )));
    }
    let raised = Rlimit {
        current: open_files.maximum,
        ..open_files
    };
    // It can be refused where the system's own ceiling is lower; most jobs fit anyway.
    let _ = process::setrlimit(Resource::Nofile, raised);
    Ok(open_files)
}

/// The child will be killed when the calling thread ends. It starts with default signals and with
/// the user's limit on open files.
pub(super) fn tie_to_this_thread(command: &mut Command, open_files: Rlimit) {
    let parent = process::getpid();
    let prepare = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(parent) {
            return Err(rustix::io::Errno::SRCH.into());
        }
        let _ = process::setrlimit(Resource::Nofile, open_files);
        signals::reset_for_exec();
        Ok(())
    };
    // SAFETY: `prepare` makes only async-signal-safe calls and does not allocate.
    unsafe { command.pre_exec(prepare) };
}
