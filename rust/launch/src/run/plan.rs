//! What a job will consist of, worked out before anything starts.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::{env, io, thread};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::identity::{JOB_VARIABLE, alcoll_run_job};

use alcoll_core::MAX_LOCAL_RANKS;

/// Where one rank runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The rank in the job.
    pub rank: usize,
    /// The name of its host.
    pub host: String,
    /// The rank among those on its host.
    pub local_rank: usize,
    /// The CPUs that it may use.
    pub cpus: Vec<usize>,
}

/// A job that is ready to start.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(super) program: OsString,
    pub(super) arguments: Vec<OsString>,
    /// The ranks' `Identity::job`.
    pub(super) job: String,
    ranks: Vec<Placement>,
    variables: Vec<(&'static str, String)>,
}

impl Plan {
    /// Plans `size` copies of `command` on this host. Bad arguments give `InvalidInput`.
    pub fn local(size: usize, command: &[OsString]) -> io::Result<Self> {
        let invalid = |message: String| io::Error::new(io::ErrorKind::InvalidInput, message);
        if !(1..=MAX_LOCAL_RANKS).contains(&size) {
            return Err(invalid(format!(
                "the number of ranks must be from 1 to {MAX_LOCAL_RANKS}, not {size}"
            )));
        }
        let Some((program, arguments)) = command.split_first() else {
            return Err(invalid("no command was given".into()));
        };

        let id = random_id()?;
        let mut variables = vec![
            (JOB_VARIABLE, id.clone()),
            ("WORLD_SIZE", size.to_string()),
            ("LOCAL_WORLD_SIZE", size.to_string()),
            ("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string()),
            ("MASTER_PORT", free_port()?.to_string()),
        ];
        // Ranks write to pipes, where Python would hold output back and lose it when killed.
        let mut defaults = vec![("PYTHONUNBUFFERED", "1".to_owned())];
        if size > 1 {
            let cores = thread::available_parallelism().map_or(1, usize::from);
            defaults.push(("OMP_NUM_THREADS", (cores / size).max(1).to_string()));
        }
        defaults.retain(|(name, _)| env::var_os(name).is_none());
        variables.extend(defaults);

        let uname = rustix::system::uname();
        let cpus = allowed_cpus();
        let place = |rank| Placement {
            rank,
            host: uname.nodename().to_string_lossy().into_owned(),
            local_rank: rank,
            cpus: cpus.clone(),
        };
        Ok(Self {
            program: program.clone(),
            arguments: arguments.to_vec(),
            job: alcoll_run_job(&id, size),
            ranks: (0..size).map(place).collect(),
            variables,
        })
    }

    /// Every rank's placement, in rank order.
    pub fn ranks(&self) -> &[Placement] {
        &self.ranks
    }

    /// The variables that are set for all ranks. Each also gets its `RANK` and `LOCAL_RANK`.
    pub fn variables(&self) -> &[(&'static str, String)] {
        &self.variables
    }
}

fn random_id() -> io::Result<String> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

/// A port for torch's store, which binds every interface. Nothing listens on it here.
fn free_port() -> io::Result<u16> {
    let (family, flags) = (AddressFamily::INET, SocketFlags::CLOEXEC);
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0))?;
    Ok(SocketAddrV4::try_from(net::getsockname(&socket)?)?.port())
}

fn allowed_cpus() -> Vec<usize> {
    match sched_getaffinity(None) {
        Ok(set) => (0..CpuSet::MAX_CPU).filter(|&n| set.is_set(n)).collect(),
        // The host has more CPUs than a `CpuSet` holds.
        Err(_) => (0..thread::available_parallelism().map_or(1, usize::from)).collect(),
    }
}
