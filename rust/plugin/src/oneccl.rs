//! What oneCCL needs on host and on device memory alike.

use alcoll_core::{Result, bail, lock};

use crate::{plugin::Plugin, state::STATE};

/// Refuses a oneCCL that the plugin cannot run on. Any other library's plugin passes.
pub(crate) fn check_release(plugin: &Plugin) -> Result<()> {
    if plugin.name != "oneccl" {
        return Ok(());
    }
    // Releases of different years share a file name, but not their C++ types.
    let found = plugin.versions()?;
    let (year, text) = (found.built / 10000, found.text);
    if year != found.running / 10000 {
        bail!(
            Backend,
            "this process has {text}, and alcoll was built for oneCCL {year}. Reinstall alcoll in this environment."
        );
    }
    Ok(())
}

/// This rank's place, as far as oneCCL wants to know it before it starts.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Job {
    pub is_one_host: bool,
    pub local_rank: usize,
    pub local_size: usize,
}

/// Comes before oneCCL is first used.
pub fn describe_job(job: Job) {
    let (local_rank, local_size) = (job.local_rank.to_string(), job.local_size.to_string());
    let always = [
        // The same under every launcher, so that oneCCL never starts an MPI of its own.
        ("CCL_ATL_TRANSPORT", "ofi"),
        ("CCL_PROCESS_LAUNCHER", "none"),
        ("CCL_LOCAL_RANK", &local_rank),
        ("CCL_LOCAL_SIZE", &local_size),
        // A worker thread would spin, and end the process when it lost a peer.
        ("CCL_WORKER_OFFLOAD", "0"),
        ("CCL_LOG_LEVEL", "error"),
        // Else 64 messages that are not yet received stop all that follows from their rank.
        ("FI_TCP_MAX_SAVED", "1000000"),
        // Else a send can end with its bytes in a buffer that only a later call empties.
        ("FI_TCP_STAGING_SBUF_SIZE", "0"),
    ];
    let on_one_host = [
        ("CCL_KVS_IFACE", "lo"),
        ("FI_PROVIDER", "tcp"),
        ("FI_TCP_IFACE", "lo"),
    ];
    let here = on_one_host.iter().filter(|_| job.is_one_host);
    let owned = |&(name, value): &(_, &str)| (name, value.to_owned());
    *lock(&STATE.oneccl_settings) = always.iter().chain(here).map(owned).collect();
}

/// Sets what the user has not. oneCCL reads its variables once, at its first communicator, and
/// libfabric when it is first used, which may be by MPI.
pub fn configure() {
    let settings = lock(&STATE.oneccl_settings).clone();
    if settings.is_empty() {
        return;
    }
    STATE.oneccl_configured.call_once(|| {
        let is_unset = |(name, _): &&(&str, _)| std::env::var_os(name).is_none();
        for (name, value) in settings.iter().filter(is_unset) {
            // SAFETY: callers hold the GIL, so this is no worse than a write to `os.environ`.
            unsafe { std::env::set_var(name, value) };
        }
    });
}

/// Whether oneCCL gives every rank the same bits for that many bytes. Each rank sums short ones for
/// itself, in an order of its own, which shows in the payloads of NaNs.
pub fn is_uniform(dtype: alcoll_core::DType, bytes: usize) -> bool {
    !dtype.is_float() || bytes > 16 << 10
}
