//! What a job will consist of, worked out before anything starts.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::{env, io};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::system::uname;

use super::labels::Labels;
use crate::identity::{JOB_VARIABLE, alcoll_run_job};
use crate::placement::{Bind, Topology};
use crate::random::random_id;
use crate::tuning::{Tuning, Variables};

use alcoll_core::MAX_LOCAL_RANKS;

/// Where one rank runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Its number in the job.
    pub rank: usize,
    /// The CPUs that it may use.
    pub cpus: Vec<usize>,
    /// The variables that only this rank gets, besides `RANK` and `LOCAL_RANK`.
    pub variables: Vec<(&'static str, String)>,
}

/// A job, or one host's part of it, that is ready to start.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(super) program: OsString,
    pub(super) arguments: Vec<OsString>,
    /// The key of the ranks' exit marks and reports of lost peers.
    pub(super) job: String,
    /// The number of ranks on all hosts.
    pub(super) size: usize,
    /// Whether ranks are bound to their CPUs, rather than left with the launcher's.
    pub(super) binds: bool,
    /// The job's id, and the variable that holds it.
    id: (&'static str, String),
    tuning: Tuning,
    /// The name of this host.
    pub host: String,
    /// The placement of every rank on this host, in rank order.
    pub ranks: Vec<Placement>,
    /// The variables that are set for all ranks. Each also gets its `RANK` and `LOCAL_RANK`.
    pub variables: Vec<(&'static str, String)>,
    /// `None` leaves the ranks' output as it is.
    pub labels: Option<Labels>,
}

impl Plan {
    /// Plans `size` copies of `command` on this host. Bad arguments give `InvalidInput`.
    pub fn local(size: usize, command: &[OsString], tuning: &Tuning) -> io::Result<Self> {
        if !(1..=MAX_LOCAL_RANKS).contains(&size) {
            return Err(invalid(format!(
                "the number of ranks must be from 1 to {MAX_LOCAL_RANKS}, not {size}"
            )));
        }
        let (id, ranks) = (random_id()?, Vec::from_iter(0..size));
        let mut plan = Self::part((JOB_VARIABLE, &id), size, &ranks, command, tuning)?;
        plan.set_master(
            Ipv4Addr::LOCALHOST.to_string(),
            reserve_port(0)?.1.to_string(),
        );
        Ok(plan)
    }

    /// Plans `ranks` of a job of `size` on this host. They get the job's `id` in `variable`.
    pub(super) fn part(
        (variable, id): (&'static str, &str),
        size: usize,
        ranks: &[usize],
        command: &[OsString],
        tuning: &Tuning,
    ) -> io::Result<Self> {
        let Some((program, arguments)) = command.split_first() else {
            return Err(invalid("no command was given".into()));
        };

        let mut variables = vec![
            (variable, id.to_owned()),
            ("WORLD_SIZE", size.to_string()),
            ("LOCAL_WORLD_SIZE", ranks.len().to_string()),
        ];
        // Ranks write to pipes, where Python would hold output back and lose it when killed.
        if env::var_os("PYTHONUNBUFFERED").is_none() {
            variables.push(("PYTHONUNBUFFERED", "1".to_owned()));
        }

        let mut plan = Self {
            program: program.clone(),
            arguments: arguments.to_vec(),
            job: alcoll_run_job(id, size),
            size,
            binds: false,
            id: (variable, id.to_owned()),
            tuning: tuning.clone(),
            host: uname().nodename().to_string_lossy().into_owned(),
            ranks: Vec::new(),
            variables,
            labels: None,
        };
        // A host that joins a running job has no first ranks.
        if !ranks.is_empty() {
            plan.place(ranks)?;
        }
        Ok(plan)
    }

    fn place(&mut self, ranks: &[usize]) -> io::Result<()> {
        let (user, mut tuning) = (Variables::inherited(), self.tuning.clone());
        let (size, is_left_alone) = (self.size, tuning.leaves_alone(self.size));
        if is_left_alone {
            tuning.placement.bind = Bind::None;
        }
        let layout = tuning
            .layout(&Topology::detect(), ranks.len(), size > ranks.len(), &user)
            .map_err(invalid)?;
        let (host, each) = tuning.for_host(&layout, &user).map_err(invalid)?;
        self.variables.extend(
            host.pairs()
                .filter(|(name, _)| !is_left_alone || *name != "OMP_NUM_THREADS"),
        );

        let place = |(local_rank, &rank): (usize, &usize)| Placement {
            rank,
            cpus: layout.shares[local_rank].cpus.clone(),
            variables: each[local_rank].pairs().collect(),
        };
        self.binds = layout.unbound.is_none();
        self.ranks = ranks.iter().enumerate().map(place).collect();
        Ok(())
    }

    /// The same job with this host divided among `slots` ranks, for newcomers on slots that no first
    /// rank had.
    pub(super) fn divided(&self, slots: usize) -> io::Result<Self> {
        let command = [std::slice::from_ref(&self.program), &self.arguments].concat();
        let (id, ranks) = ((self.id.0, self.id.1.as_str()), Vec::from_iter(0..slots));
        let mut plan = Self::part(id, slots + 1, &ranks, &command, &self.tuning)?;
        let master = (self.variables.iter()).filter(|(name, _)| name.starts_with("MASTER_"));
        plan.variables.extend(master.cloned());
        Ok(plan)
    }

    /// The key of a process of this job that has `size` for its `WORLD_SIZE`.
    pub(super) fn job_at(&self, size: usize) -> String {
        alcoll_run_job(&self.id.1, size)
    }

    pub(super) fn set_master(&mut self, address: String, port: String) {
        (self.variables).extend([("MASTER_ADDR", address), ("MASTER_PORT", port)]);
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

/// Holds `port`, or any free one for 0, on every interface, as torch's store will. It does not
/// listen.
pub(super) fn reserve_port(port: u16) -> io::Result<(OwnedFd, u16)> {
    let (family, flags) = (AddressFamily::INET, SocketFlags::CLOEXEC);
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port))?;
    let port = SocketAddrV4::try_from(net::getsockname(&socket)?)?.port();
    Ok((socket, port))
}
