//! The `Communicator` class. Its calls are added from the table in `call`.

use std::sync::{Arc, Mutex};

use alcoll_core::{Communicator, lock};
use alcoll_device::needs_shutdown;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::dict::dict;
use crate::errors::{Error, raise};
use crate::state::{STATE, tracing};

/// Ranks that call collectives together. Get one from `world()`, `split` or `dup`.
#[pyclass(frozen, weakref, module = "alcoll", name = "Communicator")]
pub struct PyCommunicator {
    open: Mutex<Option<Arc<Communicator>>>,
    name: String,
    rank: usize,
    size: usize,
    /// For torch.distributed, whose calls take a tensor as so many elements, unseen by autograd.
    pub is_c10d: bool,
}

impl PyCommunicator {
    pub fn new(inner: Arc<Communicator>, is_c10d: bool) -> Self {
        Self {
            name: inner.name().to_owned(),
            rank: inner.rank(),
            size: inner.size(),
            open: Mutex::new(Some(inner)),
            is_c10d,
        }
    }

    #[inline]
    pub fn inner(&self) -> PyResult<Arc<Communicator>> {
        let closed = || {
            Error::new_err(format!(
                "communicator \"{}\" is closed. Get a new one from world(), split or dup.",
                self.name
            ))
        };
        lock(&self.open).clone().ok_or_else(closed)
    }

    /// [`inner`](Self::inner), if that can run a call.
    pub fn usable(&self) -> PyResult<Arc<Communicator>> {
        let inner = self.inner()?;
        inner.check_usable().map_err(raise).map(|()| inner)
    }

    /// Calls in flight hold the communicator too, so it leaves its group when the last has ended.
    pub fn release(&self) {
        lock(&self.open).take();
    }
}

/// The name of its host backend, whether that compares calls and lets any thread make them, and
/// the seconds until a stalled call warns and until it fails.
#[pyfunction]
pub fn properties<'py>(py: Python<'py>, comm: &PyCommunicator) -> PyResult<Bound<'py, PyDict>> {
    let comm = comm.inner()?;
    let it = comm.backend().properties();
    dict!(py, "backend": it.name, "compares": it.compares, "allows_threads": it.allows_progress_thread,
        "timeout": comm.timeout().as_secs_f64(), "warn_after": comm.warn_after().as_secs_f64())
}

/// Restarts the timeouts of its calls in flight.
#[pyfunction]
pub fn renew(comm: &PyCommunicator) {
    if let Ok(comm) = comm.inner() {
        comm.renew();
    }
}

#[pymethods]
impl PyCommunicator {
    /// This process's number in the communicator.
    fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the communicator.
    fn size(&self) -> usize {
        self.size
    }

    /// Leave the communicator. Calls in flight go on. Closing the world is `shutdown()`.
    fn close(this: &Bound<'_, Self>) -> PyResult<()> {
        let is_world = |job: &Arc<_>| super::object_of(job).is_some_and(|world| world.is(this));
        if STATE.runtime.with_job(is_world) == Some(true) {
            return super::shutdown(this.py());
        }
        let caught_up = tracing::catch_up(this.py());
        let is_stuck =
            (this.get().inner()).is_ok_and(|it| this.py().detach(|| needs_shutdown(&it)));
        this.get().release();
        if is_stuck {
            // Or the process would be ended.
            super::shutdown(this.py())?;
        }
        caught_up
    }

    fn __enter__<'py>(this: &Bound<'py, Self>) -> Bound<'py, Self> {
        this.clone()
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(this: &Bound<'_, Self>, _details: &Bound<'_, PyAny>) -> PyResult<()> {
        Self::close(this)
    }

    fn __repr__(&self) -> String {
        let state = lock(&self.open).as_ref().map_or(", closed", |_| "");
        format!(
            "<alcoll.Communicator \"{}\": rank {} of {}{state}>",
            self.name, self.rank, self.size
        )
    }
}
