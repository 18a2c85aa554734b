//! What oneCCL needs on host and on device memory alike.

use std::sync::atomic::Ordering::SeqCst;

use alcoll_core::{Result, bail, lock};
use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity};

pub use crate::state::Job;
use crate::{dynamic, plugin::Plugin, state::STATE};

/// Comes before a plugin's libraries are loaded.
pub(crate) fn note_other_users(plugin: &str) {
    let is_loaded = |soname| dynamic::find_loaded(soname).is_some();
    if plugin == "oneccl" && (is_loaded("libccl.so.1") || is_loaded("libccl.so.2")) {
        STATE.is_oneccl_shared.store(true, SeqCst);
    }
}

/// Refuses a oneCCL that the plugin cannot run on. Any other library's plugin passes.
pub(crate) fn check_release(plugin: &Plugin) -> Result<()> {
    if plugin.name != "oneccl" {
        return Ok(());
    }
    let found = plugin.versions()?;
    let (built, running) = (
        found.built / 10000,
        (found.running / 10000, found.running / 100 % 100),
    );
    let (year, minor) = running;
    if !is_supported(running) {
        bail!(
            Backend,
            "this process has oneCCL {year}.{minor}, and only 2021.17, 2022.0 and 2022.1 work. {}",
            plugin.installer.replace_oneccl(running)
        );
    } else if year != built {
        // Releases of different years share a file name, but not their C++ types.
        bail!(
            Backend,
            "this process has oneCCL {year}.{minor}, and alcoll was built for oneCCL {built}. {}",
            plugin.installer.follow_oneccl()
        );
    }
    Ok(())
}

/// Takes the year and the minor version. The build's plan has the same list.
pub(crate) fn is_supported(release: (i32, i32)) -> bool {
    matches!(release, (2021, 17) | (2022, 0 | 1))
}

/// Comes before oneCCL is first used.
pub fn describe_job(job: Job) {
    *lock(&STATE.oneccl_job) = Some(job);
}

/// Sets what the user has not. oneCCL reads its variables once, for all its users in the process,
/// and libfabric when it is first used, which may be by MPI.
pub fn configure() -> Result<()> {
    if std::env::var_os("CCL_WORKER_OFFLOAD").is_some_and(|value| value == "0") {
        bail!(
            Backend,
            "with CCL_WORKER_OFFLOAD=0 only one thread may call oneCCL, and alcoll has one for each communicator. Start the job without it:\n  unset CCL_WORKER_OFFLOAD"
        );
    }
    let Some(job) = *lock(&STATE.oneccl_job) else {
        return Ok(());
    };
    STATE.oneccl_configured.call_once(|| {
        let is_unset = |(name, _): &(&str, _)| std::env::var_os(name).is_none();
        for (name, value) in settings(job).into_iter().filter(is_unset) {
            // SAFETY: callers hold the GIL, so this is no worse than a write to `os.environ`.
            unsafe { std::env::set_var(name, value) };
        }
    });
    Ok(())
}

fn settings(job: Job) -> Vec<(&'static str, String)> {
    let (local_rank, local_size) = (job.local_rank.to_string(), job.local_size.to_string());
    let mut all = vec![
        // Else oneCCL takes the first communicator for the whole job.
        ("CCL_PROCESS_LAUNCHER", "none"),
        ("CCL_LOCAL_RANK", &local_rank),
        ("CCL_LOCAL_SIZE", &local_size),
        // Else a caller that waits keeps the worker off a core that they share.
        ("CCL_YIELD", "sched_yield"),
        // Else 64 messages that are not yet received stop all that follows from their rank.
        ("FI_TCP_MAX_SAVED", "1000000"),
        // Else a send can end with its bytes in a buffer that only a later call empties.
        ("FI_TCP_STAGING_SBUF_SIZE", "0"),
    ];
    // A framework that has loaded oneCCL keeps its choice of transport, and its warnings.
    if !STATE.is_oneccl_shared.load(SeqCst) {
        all.extend([("CCL_ATL_TRANSPORT", "ofi"), ("CCL_LOG_LEVEL", "error")]);
    }
    if job.is_one_host {
        all.extend([
            ("CCL_KVS_IFACE", "lo"),
            ("FI_PROVIDER", "tcp"),
            ("FI_TCP_IFACE", "lo"),
        ]);
    }
    let affinity = worker_affinity(job.local_size);
    all.extend(affinity.as_deref().map(|it| ("CCL_WORKER_AFFINITY", it)));
    Vec::from_iter(all.into_iter().map(|(name, value)| (name, value.into())))
}

/// For a bound rank, its own last CPUs. oneCCL would take the host's last, and fail where those are
/// forbidden. The list is for all ranks of the host, and each reads its own part.
fn worker_affinity(local_size: usize) -> Option<String> {
    let set = sched_getaffinity(Some(getpid())).ok()?;
    // SAFETY: it takes no pointer.
    let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    if usize::try_from(online) == Ok(set.count() as usize) {
        return None;
    }
    let workers = std::env::var("CCL_WORKER_COUNT").map_or(Some(1), |it| it.parse::<u8>().ok())?;
    let cpus = (0..CpuSet::MAX_CPU).rev().filter(|&cpu| set.is_set(cpu));
    let own = Vec::from_iter(cpus.cycle().take(workers.into()).map(|cpu| cpu.to_string()));
    Some(vec![own.join(","); local_size].join(","))
}

/// Whether oneCCL gives every rank the same bits for that many bytes. Each rank sums short ones for
/// itself, in an order of its own, which shows in the payloads of NaNs.
pub fn is_uniform(dtype: alcoll_core::DType, bytes: usize) -> bool {
    !dtype.is_float() || bytes > 16 << 10
}
