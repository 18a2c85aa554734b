//! How each launcher shows itself, and how its variables give an identity.

use super::environment::Environment;
use super::{EnvError, HOSTS_JOB_VARIABLE, Identity, Launcher, slurm};
use crate::ticket::{TICKET_VARIABLE, Ticket};

/// The random id that `alcoll run` gives to a job.
pub(crate) const JOB_VARIABLE: &str = "ALCOLL_JOB_ID";

/// MPI and torch both hold a rank in a C `int`.
pub(super) const MAX_SIZE: usize = i32::MAX as usize;

/// One launcher's way of using the environment.
pub(super) struct Convention {
    pub is_present: fn(&dyn Environment) -> bool,
    /// Variables that only this launcher sets. They date the launch.
    pub signature: &'static [&'static str],
    /// Names of the processes that it uses to start ranks.
    pub daemons: &'static [&'static str],
    pub read: fn(&dyn Environment) -> Result<Identity, EnvError>,
}

/// From the usually innermost to the usually outermost, which is the order that settles ties.
pub(super) const LAUNCHERS: [&Convention; 6] = [
    &ALCOLL_RUN,
    &TORCHRUN,
    &OPEN_MPI,
    &HYDRA,
    &slurm::SRUN,
    &PMI,
];

const ALCOLL_RUN: Convention = Convention {
    is_present: |env| env.has(JOB_VARIABLE),
    signature: &[JOB_VARIABLE],
    daemons: &[],
    read: |env| {
        let (rank, size) = world(env, JOB_VARIABLE, ["RANK", "WORLD_SIZE"])?;
        let job = alcoll_run_job(&env.get(JOB_VARIABLE).unwrap_or_default(), size);
        let place = (rank, size);
        // A newcomer has the slot of the rank that it replaces, and so its GPU.
        let ticket = (env.get(TICKET_VARIABLE)).and_then(|it| Ticket::parse(it.as_bytes()));
        let local = match ticket.is_some_and(|it| it.terms.is_newcomer && it.is_for(&job, rank)) {
            true => guess_local(env, place, ["LOCAL_RANK", "LOCAL_WORLD_SIZE"])?,
            false => place,
        };
        Ok(identity(Launcher::AlcollRun, place, local, job))
    },
};

/// The size is part of the key because a rank may start a job of its own, by hand.
pub(crate) fn alcoll_run_job(id: &str, size: usize) -> String {
    format!("alcoll-run {id} size={size}")
}

const TORCHRUN: Convention = Convention {
    is_present: |env| env.has("TORCHELASTIC_RUN_ID"),
    signature: &[
        "TORCHELASTIC_RUN_ID",
        "TORCHELASTIC_RESTART_COUNT",
        "TORCHELASTIC_ERROR_FILE",
    ],
    daemons: &[],
    read: |env| {
        let world = world(env, "TORCHELASTIC_RUN_ID", ["RANK", "WORLD_SIZE"])?;
        let local = local(env, world, ["LOCAL_RANK", "LOCAL_WORLD_SIZE"])?;
        // The run id alone will not do: with a static rendezvous it is "none".
        let run = env.describe(&["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"]);
        let job = format!("torchrun{run}{}", master(env));
        Ok(identity(Launcher::Torchrun, world, local, job))
    },
};

const OPEN_MPI: Convention = Convention {
    is_present: |env| env.has("OMPI_COMM_WORLD_RANK") || env.has("OMPI_COMM_WORLD_SIZE"),
    signature: &[
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "PMIX_NAMESPACE",
    ],
    daemons: &["orted", "orterun", "prted", "prterun"],
    read: |env| {
        let names = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"];
        let world = world(env, names[0], names)?;
        let names = ["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"];
        let local = local(env, world, names)?;
        // A namespace comes from a host name and a process id, which containers can share, and
        // Open MPI 4 hashes it to 16 bits. The address of the local server is unique.
        let job = match env.describe(&["PMIX_NAMESPACE", "PMIX_SERVER_URI2"]) {
            ids if ids.is_empty() => starter(env, &OPEN_MPI, world.1)?,
            ids => ids,
        };
        let job = format!("open-mpi{job}");
        Ok(identity(Launcher::OpenMpi, world, local, job))
    },
};

const HYDRA: Convention = Convention {
    // With -pmi-port, Hydra sets PMI_ID in place of the rank and the size.
    // With no launcher, Intel's MPI_Init sets the local variables for a world of one.
    is_present: |env| {
        let alone = env.get("MPI_LOCALNRANKS").is_some_and(|ranks| ranks == "1");
        env.has("MPI_LOCALRANKID") && (env.has("PMI_RANK") || !(env.has("PMI_ID") || alone))
    },
    signature: &["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    daemons: &["hydra_pmi_proxy", "pmi_proxy"],
    read: |env| {
        let world = world(env, "MPI_LOCALRANKID", ["PMI_RANK", "PMI_SIZE"])?;
        let local = local(env, world, ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"])?;
        let job = format!("hydra{}", starter(env, &HYDRA, world.1)?);
        Ok(identity(Launcher::Hydra, world, local, job))
    },
};

/// Hydra's variables without its own additions. `srun --mpi=pmi2` sets these too, and knows more.
const PMI: Convention = Convention {
    is_present: |env| !(HYDRA.is_present)(env) && (env.has("PMI_RANK") || env.has("PMI_SIZE")),
    daemons: &[],
    read: |env| {
        let world @ (_, size) = world(env, "PMI_RANK", ["PMI_RANK", "PMI_SIZE"])?;
        let local = if env.has("PMI_LOCAL_SIZE") {
            Some(guess_local(
                env,
                world,
                ["PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"],
            )?)
        } else if env.has("PALS_LOCAL_SIZE") {
            Some(guess_local(
                env,
                world,
                ["PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"],
            )?)
        } else {
            let hosts = env.number("FLUX_JOB_NNODES", 1..=MAX_SIZE)?;
            hosts.map(|hosts| if hosts == 1 { world } else { (0, 1) })
        };
        let job = match env.describe(&["FLUX_JOB_ID", "PALS_APID"]) {
            ids if ids.is_empty() || size == 1 => starter(env, &HYDRA, size)?,
            ids => ids,
        };
        let launcher = match local {
            Some((_, local_size)) if local_size == size => Launcher::Hydra,
            _ => Launcher::Pmi,
        };
        Ok(identity(
            launcher,
            world,
            local.unwrap_or(world),
            format!("hydra{job}"),
        ))
    },
    ..HYDRA
};

pub(super) const BY_HAND: Convention = Convention {
    is_present: |env| {
        (env.has("RANK") || env.has("WORLD_SIZE"))
            && !(ALCOLL_RUN.is_present)(env)
            && !(TORCHRUN.is_present)(env)
    },
    signature: &["RANK", "WORLD_SIZE"],
    daemons: &[],
    read: |env| {
        let world = world(env, "RANK", ["RANK", "WORLD_SIZE"])?;
        let local = guess_local(env, world, ["LOCAL_RANK", "LOCAL_WORLD_SIZE"])?;
        // Ancestors are of no use here: these ranks may come from different terminals.
        // The size is left out, so that ranks which disagree on it meet and find that out.
        let job = match world.1 {
            1 => alone(env).job,
            _ => format!(
                "by-hand{}{}",
                master(env),
                identifiers(env, Launcher::ByHand)
            ),
        };
        Ok(identity(Launcher::ByHand, world, local, job))
    },
};

/// Launchers that tell the size only through their own library.
pub(super) const SIZELESS: Convention = Convention {
    is_present: |env| {
        SIZELESS.signature.iter().any(|name| env.has(name)) && !(OPEN_MPI.is_present)(env)
    },
    signature: &["PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "PMI_ID"],
    daemons: &[],
    read: |env| {
        let mut set = (SIZELESS.signature.iter()).filter_map(|&name| Some((name, env.get(name)?)));
        let (name, value) = set.next().unwrap_or_default();
        Err(EnvError::NoSize { name, value })
    },
};

pub(super) fn alone(env: &dyn Environment) -> Identity {
    let job = format!("alone pid={}", env.pid());
    identity(Launcher::Alone, (0, 1), (0, 1), job)
}

pub(super) fn identifiers(env: &dyn Environment, launcher: Launcher) -> String {
    const SCHEDULERS: [&str; 8] = [
        "SLURM_JOB_ID",
        "SLURM_RESTART_COUNT",
        "PBS_JOBID",
        "LSB_JOBID",
        "LSB_JOBINDEX",
        "FLUX_JOB_ID",
        "PALS_APID",
        "TORCHELASTIC_RUN_ID",
    ];
    match launcher {
        // These may reach other hosts through ssh, where the scheduler's variables stay behind.
        Launcher::OpenMpi | Launcher::Hydra => env.describe(&["PMIX_NAMESPACE"]),
        Launcher::ByHand if env.has(HOSTS_JOB_VARIABLE) => env.describe(&[HOSTS_JOB_VARIABLE]),
        Launcher::Srun => env.describe(&SCHEDULERS) + &env.describe(&["SLURM_STEP_ID"]),
        // Not the step: scripts start one job's ranks with an srun for each host.
        _ => env.describe(&SCHEDULERS),
    }
}

pub(super) fn master(env: &dyn Environment) -> String {
    env.describe(&["MASTER_ADDR", "MASTER_PORT"])
}

pub(super) fn identity(
    launcher: Launcher,
    (rank, size): (usize, usize),
    (local_rank, local_size): (usize, usize),
    job: String,
) -> Identity {
    Identity {
        launcher,
        rank,
        size,
        local_rank,
        local_size,
        job,
    }
}

/// The rank and the size. `evidence` is the variable to blame if neither is set.
pub(super) fn world(
    env: &dyn Environment,
    evidence: &'static str,
    [rank_name, size_name]: [&'static str; 2],
) -> Result<(usize, usize), EnvError> {
    let Some(size) = env.number(size_name, 1..=MAX_SIZE)? else {
        let found = if env.has(rank_name) {
            rank_name
        } else {
            evidence
        };
        return Err(env.missing(found, size_name));
    };
    let rank = env.number(rank_name, 0..=size - 1)?;
    Ok((rank.ok_or_else(|| env.missing(size_name, rank_name))?, size))
}

/// The local rank and size. Either may be left out as long as the other fits a job on one host.
fn local(
    env: &dyn Environment,
    (rank, size): (usize, usize),
    [rank_name, size_name]: [&'static str; 2],
) -> Result<(usize, usize), EnvError> {
    let local_size = env.number(size_name, 1..=size)?;
    let local_rank = env.number(rank_name, 0..=local_size.unwrap_or(size) - 1)?;
    match (local_rank, local_size) {
        (Some(local_rank), Some(local_size)) => Ok((local_rank, local_size)),
        (Some(local_rank), None) if local_rank != rank => Err(env.missing(rank_name, size_name)),
        (None, Some(local_size)) if local_size != size => Err(env.missing(size_name, rank_name)),
        _ => Ok((rank, size)),
    }
}

/// The same where the ranks will find out for themselves, so that either may be left out.
fn guess_local(
    env: &dyn Environment,
    (rank, size): (usize, usize),
    [rank_name, size_name]: [&'static str; 2],
) -> Result<(usize, usize), EnvError> {
    let local_size = env.number(size_name, 1..=size)?.unwrap_or(size);
    let local_rank = env.number(rank_name, 0..=local_size - 1)?;
    Ok((local_rank.unwrap_or(rank % local_size), local_size))
}

/// Stands in for a job id: the process that started this host's ranks.
fn starter(env: &dyn Environment, launcher: &Convention, size: usize) -> Result<String, EnvError> {
    let ancestors = || env.lineage().iter().skip(1);
    // The name is the better guide: a wrapper that sets its title wipes its record of the
    // environment, and the daemon of a nested launch has inherited a rank's variables.
    let starter = ancestors()
        .find(|process| launcher.daemons.contains(&process.stat.name.as_str()))
        .or_else(|| ancestors().find(|process| !env.inherited_from(process, launcher.signature)));
    match starter {
        _ if size == 1 => Ok(format!(" pid={}", env.pid())),
        Some(process) => Ok(format!(
            " pid={} started={}",
            process.stat.pid, process.stat.started
        )),
        None if env.has("MASTER_PORT") => Ok(master(env)),
        None => {
            let name = launcher.signature[0];
            let value = env.get(name).unwrap_or_default();
            Err(EnvError::NoJob { name, value })
        }
    }
}
