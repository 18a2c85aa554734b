//! The job as Python sees it: `init`, `shutdown`, the world, and this process's place in it.

mod communicator;
mod exit;
mod frontend;
pub mod regroup;
pub mod rescue;

use std::sync::Arc;
use std::time::Duration;

use alcoll_core::{Communicator, timeout_from_seconds};
use alcoll_launch::{Identity, MAX_RANKS};
use alcoll_runtime::{Address, Choice, Job, MpiComm, Options, Runtime, Seat};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

pub use communicator::{PyCommunicator, properties, renew};
pub use exit::{at_exit, fail_at_exit};
pub use frontend::with_runtime;

use crate::dict::dict;
use crate::errors::raise;
use crate::state::STATE;

#[cold]
fn join(py: Python<'_>, options: Options) -> PyResult<Arc<Job>> {
    with_runtime(py, |runtime, python| runtime.join(python, options))
}

/// The world's communicator, after joining if need be.
#[inline]
pub fn communicator(py: Python<'_>) -> PyResult<Arc<Communicator>> {
    match STATE.runtime.with_job(|job| job.communicator().clone()) {
        Some(communicator) => Ok(communicator),
        None => Ok(join(py, Options::default())?.communicator().clone()),
    }
}

/// The object that `world()` has given for this job.
fn object_of(job: &Job) -> Option<&Py<PyCommunicator>> {
    job.attachment.get()?.downcast_ref()
}

/// The communicator of all ranks.
#[pyfunction]
pub fn world(py: Python<'_>) -> PyResult<Py<PyCommunicator>> {
    let job = join(py, Options::default())?;
    if object_of(&job).is_none() {
        let object = Py::new(py, PyCommunicator::new(job.communicator().clone(), false))?;
        let _ = job.attachment.set(Box::new(object));
    }
    Ok(object_of(&job).expect("set above").clone_ref(py))
}

/// Join the job and wait for all ranks. Optional: the first call does it.
///
/// `timeout` is how many seconds a call may stand still. A repeat changes only that.
/// `comm` is an mpi4py communicator whose ranks are to be the world.
/// `rank`, `size` and `address` go together, and describe a job that has no launcher. The address
/// is `"host:port"`, with rank 0's host and a free port there.
#[pyfunction]
#[pyo3(signature = (backend=None, timeout=None, *, comm=None, rank=None, size=None, address=None))]
pub fn init(
    py: Python<'_>,
    backend: Option<&str>,
    timeout: Option<f64>,
    comm: Option<&Bound<'_, PyAny>>,
    rank: Option<i128>,
    size: Option<i128>,
    address: Option<&str>,
) -> PyResult<()> {
    let seat = seat(rank, size, address).map_err(PyValueError::new_err)?;
    if seat.is_some() && comm.is_some() {
        let problem = "init takes either comm, or rank, size and address";
        return Err(PyValueError::new_err(problem));
    }
    let options = Options {
        timeout: timeout.map(duration).transpose()?,
        backend: Choice::parse(backend).map_err(raise)?,
        comm: comm.map(mpi_comm).transpose()?,
        seat,
    };
    with_runtime(py, |runtime, python| runtime.init(python, options))
}

/// Has this rank trace its calls to `path` until the next regroup, or stop. `fresh` empties the file.
#[pyfunction]
pub fn set_trace(py: Python<'_>, path: Option<std::path::PathBuf>, fresh: bool) -> PyResult<()> {
    let job = join(py, Options::default())?;
    job.set_trace(path.as_deref(), fresh).map_err(raise)
}

fn duration(seconds: f64) -> PyResult<Duration> {
    let problem = format!("timeout must be a positive number of seconds, not {seconds}");
    timeout_from_seconds(seconds).ok_or(PyValueError::new_err(problem))
}

fn seat(
    rank: Option<i128>,
    size: Option<i128>,
    address: Option<&str>,
) -> Result<Option<Seat>, String> {
    let (Some(rank), Some(size), Some(address)) = (rank, size, address) else {
        let given = [
            ("rank", rank.is_some()),
            ("size", size.is_some()),
            ("address", address.is_some()),
        ];
        let missing: Vec<_> = given.iter().filter(|it| !it.1).map(|it| it.0).collect();
        return match missing.len() {
            3 => Ok(None),
            _ => Err(format!(
                "init lacks {}. Pass rank, size and address together, as in init(rank=0, size=2, address=\"node1:29500\").",
                missing.join(" and ")
            )),
        };
    };
    if !(1..=MAX_RANKS as i128).contains(&size) {
        return Err(format!("size must be from 1 to {MAX_RANKS}, not {size}"));
    } else if !(0..size).contains(&rank) {
        return Err(format!("rank must be from 0 to {}, not {rank}", size - 1));
    }
    let address = Address::parse(address).ok_or_else(|| {
        format!(
            "address must be rank 0's host and a port from 1 to 65535, such as \"node1:29500\" or \"[2001:db8::1]:29500\", not {address:?}"
        )
    })?;
    let (rank, size) = (rank as usize, size as usize);
    Ok(Some(Seat {
        rank,
        size,
        address,
    }))
}

fn mpi_comm(comm: &Bound<'_, PyAny>) -> PyResult<MpiComm> {
    let modules = comm.py().import("sys")?.getattr("modules")?;
    let is_comm = || comm.is_instance(&modules.get_item("mpi4py.MPI")?.getattr("Comm")?);
    if !is_comm().unwrap_or(false) {
        return Err(PyTypeError::new_err(format!(
            "comm must be an mpi4py communicator, not {}",
            comm.get_type().name()?
        )));
    } else if !comm.is_truthy()? || comm.call_method0("Is_inter")?.is_truthy()? {
        return Err(PyValueError::new_err(
            "comm is null or an intercommunicator. Pass one that this process is a rank of.",
        ));
    }
    Ok(MpiComm {
        handle: comm.call_method0("py2f")?.extract()?,
        rank: comm.call_method0("Get_rank")?.extract()?,
        size: comm.call_method0("Get_size")?.extract()?,
    })
}

/// Leave the job, without waiting for other ranks to do so. This also runs at exit.
#[pyfunction]
pub fn shutdown(py: Python<'_>) -> PyResult<()> {
    with_runtime(py, Runtime::shutdown)
}

/// What the launcher says about this process. Joins nothing.
#[pyfunction]
pub fn identity(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let it = STATE.runtime.identify().map_err(raise)?;
    dict!(py, "rank": it.rank, "size": it.size, "local_rank": it.local_rank, "local_size": it.local_size,
        "launcher": it.launcher.to_string())
}

fn ask(py: Python<'_>, question: fn(&Identity) -> usize) -> PyResult<usize> {
    with_runtime(py, |runtime, python| runtime.ask(python, question))
}

/// This process's number in the job.
#[pyfunction]
pub fn rank(py: Python<'_>) -> PyResult<usize> {
    ask(py, |identity| identity.rank)
}

/// The number of ranks in the job.
#[pyfunction]
pub fn size(py: Python<'_>) -> PyResult<usize> {
    ask(py, |identity| identity.size)
}

/// This process's number among the ranks on its host.
#[pyfunction]
pub fn local_rank(py: Python<'_>) -> PyResult<usize> {
    ask(py, |identity| identity.local_rank)
}

/// The number of ranks on this host.
#[pyfunction]
pub fn local_size(py: Python<'_>) -> PyResult<usize> {
    ask(py, |identity| identity.local_size)
}
