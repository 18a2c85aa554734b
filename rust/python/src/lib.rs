//! The extension module `alcoll._native`. A call starts in `call`, and `state` is all it remembers.

mod arguments;
mod c10d;
mod call;
mod census;
mod cli;
mod device;
mod dict;
mod errors;
mod graph;
mod handle;
mod intake;
mod plugins;
mod session;
mod state;
mod stopwatch;

use alcoll_core::Reserve;
use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: Reserve = Reserve;

// The order of calls, and the safety of the module's locks across fork, rest on the GIL.
#[pymodule(gil_used = true)]
mod _native {
    use super::*;
    #[pymodule_export]
    use crate::{
        c10d::Groups,
        census::is_alone,
        cli::hosts::HostList,
        cli::ssh::{Agent, run_over_ssh},
        cli::survey::Survey,
        cli::tuning::{job_settings, local_cpus, mpirun_settings, rank_setup},
        cli::{plan_job, run_job, start_watchdog},
        device::{DeviceGroup, order_streams, side_stream, sycl_device},
        errors::{
            BackendError, CollectiveTimeout, DeadlockError, Error, MismatchError, PeerError,
            RegroupError,
        },
        graph::{describe, next_call, tensorflow_register, xla_handler, xla_register},
        handle::Handle,
        intake::nesting::{flatten, unflatten},
        plugins::{DeviceInfo, devices, inspect_plugin, localize_remedy, remedy_for},
        session::regroup::{Change, admit, elastic_news, epoch, is_newcomer, min_ranks, regroup},
        session::rescue::Rescue,
        session::{PyCommunicator, fail_at_exit, identity, init, shutdown, world},
        session::{local_rank, local_size, properties, rank, renew, set_trace, size},
        state::tracing::{before_eager, count_traces},
        stopwatch::Stopwatch,
    };

    #[pymodule_init]
    fn start(module: &Bound<'_, PyModule>) -> PyResult<()> {
        Reserve::fill();
        // It notes the importing process, to tell it from forked children.
        std::sync::LazyLock::force(&state::STATE);
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("MAX_RANKS", alcoll_launch::MAX_RANKS)?;
        module.add("MAX_LOCAL_RANKS", alcoll_core::MAX_LOCAL_RANKS)?;
        let algorithms = alcoll_launch::tuning::IALLREDUCE_ALGORITHMS;
        module.add("IALLREDUCE_ALGORITHMS", algorithms.map(|(name, ..)| name))?;
        call::register(module)?;
        let hook = wrap_pyfunction!(session::at_exit, module)?;
        let atexit = module.py().import("atexit")?;
        atexit.call_method1("register", (hook,))?;
        census::install(module)
    }
}
