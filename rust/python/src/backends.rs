//! Which backend a job gets, and what that backend needs at exit.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use alcoll_core::{Settings, Startup, lock};
use alcoll_launch::{Identity, Launcher};
use alcoll_native::mpi::{self, Family, MpiStartup};
use alcoll_shm::LocalStartup;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::errors::{BackendError, raise};
use crate::plugins;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Choice {
    Shm,
    Mpi,
}

#[derive(Clone)]
pub enum Chosen {
    Shm(Arc<LocalStartup>),
    Mpi(Arc<MpiStartup>),
}

/// An mpi4py communicator that is to be the world.
#[derive(Clone, Copy)]
pub struct Foreign {
    handle: i32,
    rank: usize,
    size: usize,
}

impl Foreign {
    pub fn new(comm: &Bound<'_, PyAny>) -> PyResult<Self> {
        let class = comm
            .py()
            .import("sys")?
            .getattr("modules")?
            .get_item("mpi4py.MPI")
            .and_then(|module| module.getattr("Comm"));
        if !class.is_ok_and(|class| comm.is_instance(&class).unwrap_or(false)) {
            return Err(PyTypeError::new_err(format!(
                "comm must be an mpi4py communicator, not {}",
                comm.get_type().name()?
            )));
        } else if !comm.is_truthy()? || comm.call_method0("Is_inter")?.is_truthy()? {
            return Err(PyValueError::new_err(
                "comm is null or an intercommunicator. Pass one that this process is a rank of.",
            ));
        }
        Ok(Self {
            handle: comm.call_method0("py2f")?.extract()?,
            rank: comm.call_method0("Get_rank")?.extract()?,
            size: comm.call_method0("Get_size")?.extract()?,
        })
    }
}

/// `None` leaves the choice to alcoll.
pub fn parse(name: Option<&str>) -> PyResult<Option<Choice>> {
    match name.map(str::to_lowercase).as_deref() {
        None | Some("auto") => Ok(None),
        Some("shm") => Ok(Some(Choice::Shm)),
        Some("mpi") => Ok(Some(Choice::Mpi)),
        Some(name @ ("nccl" | "oneccl" | "host-transfer")) => Err(BackendError::new_err(format!(
            "backend {name} is not part of this version of alcoll. Leave ALCOLL_BACKEND and init's backend unset, or choose shm or mpi."
        ))),
        Some(name) => Err(PyValueError::new_err(format!(
            "unknown backend {name:?} in ALCOLL_BACKEND or init. Choose shm or mpi."
        ))),
    }
}

impl Chosen {
    /// With a `foreign` communicator, `identity` takes its rank and size.
    pub fn new(
        py: Python<'_>,
        choice: Option<Choice>,
        foreign: Option<Foreign>,
        identity: &mut Identity,
        settings: &Settings,
    ) -> PyResult<Self> {
        let Identity {
            launcher,
            rank,
            size,
            local_size,
            ..
        } = *identity;
        let family = match launcher {
            Launcher::OpenMpi => Some(Family::OpenMpi),
            Launcher::Hydra => Some(Family::Mpich),
            _ => None,
        };
        let starts_mpi =
            family.is_some() || launcher == Launcher::Srun || size == 1 || foreign.is_some();
        let needs_mpi = local_size != size || foreign.is_some();
        match choice.unwrap_or(if needs_mpi && starts_mpi {
            Choice::Mpi
        } else {
            Choice::Shm
        }) {
            Choice::Shm if foreign.is_some() => Err(PyValueError::new_err(
                "comm needs backend mpi. Leave ALCOLL_BACKEND and init's backend unset.",
            )),
            Choice::Shm if needs_mpi => Err(BackendError::new_err(format!(
                "{launcher} put only {local_size} of the {size} ranks on this host, and backend shm reaches no other. Run all ranks on one host, or use backend mpi under mpiexec or srun."
            ))),
            Choice::Shm => {
                let watched = identity.clone();
                Ok(Self::Shm(Arc::new(LocalStartup::new(
                    &identity.job,
                    rank,
                    size,
                    move |rank| watched.has_exited(rank),
                ))))
            }
            Choice::Mpi if !starts_mpi => Err(BackendError::new_err(format!(
                "backend mpi cannot join ranks from {launcher}: MPI would take each for a world of one. Start the job with mpiexec or srun, or choose backend shm."
            ))),
            Choice::Mpi => {
                (identity.rank, identity.size) =
                    foreign.map_or((rank, size), |foreign| (foreign.rank, foreign.size));
                let handle = foreign.map(|foreign| foreign.handle);
                let startup = MpiStartup::new(
                    &plugins::catalog(py)?,
                    family,
                    identity.rank,
                    identity.size,
                    settings.check,
                    handle,
                );
                *lock(&PATIENCE) = settings.timeout;
                finish_mpi_at_exit();
                Ok(Self::Mpi(Arc::new(startup.map_err(raise)?)))
            }
        }
    }

    pub fn choice(&self) -> Choice {
        match self {
            Self::Shm(_) => Choice::Shm,
            Self::Mpi(_) => Choice::Mpi,
        }
    }

    pub fn startup(&self) -> Arc<dyn Startup> {
        match self {
            Self::Shm(startup) => startup.clone(),
            Self::Mpi(startup) => startup.clone(),
        }
    }

    /// Corrects what the launcher said, once the ranks have met.
    pub fn amend(&self, identity: &mut Identity) {
        if let Self::Mpi(startup) = self {
            (identity.local_rank, identity.local_size) = startup
                .local()
                .unwrap_or((identity.local_rank, identity.local_size));
        }
    }
}

/// The job's timeout, for the wait at exit.
pub static PATIENCE: Mutex<Duration> = Mutex::new(Duration::MAX);
static CRASHED: AtomicBool = AtomicBool::new(false);

/// Notes, at exit, whether an exception has reached the top of the program.
pub fn note_crash(py: Python<'_>) {
    // Test runners record failures there too, but with a traceback that starts inside them.
    let uncaught = || -> PyResult<bool> {
        let frame = py
            .import("sys")?
            .getattr("last_traceback")?
            .getattr("tb_frame")?;
        let module = frame.getattr("f_globals")?.get_item("__name__")?;
        Ok((module.eq("__main__")? || module.eq("runpy")?) && frame.getattr("f_back")?.is_none())
    };
    CRASHED.store(uncaught().unwrap_or(false), Relaxed);
}

/// This comes after all of Python's exit handlers, which may still use mpi4py, and after the
/// output is flushed; but before mpi4py finalises an MPI that it started.
fn finish_mpi_at_exit() {
    extern "C" fn finish() {
        let _ = std::panic::catch_unwind(|| mpi::finish(CRASHED.load(Relaxed), *lock(&PATIENCE)));
    }
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    if !REGISTERED.swap(true, Relaxed) {
        // SAFETY: the function uses no Python.
        unsafe { pyo3::ffi::Py_AtExit(Some(finish)) };
    }
}
