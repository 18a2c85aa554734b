//! Lets a main thread that waits for a blocked device come to the regroup.
//!
//! The thread cannot be woken without letting the device run on with garbage. So the interpreter is
//! first asked to raise the failure as soon as it has control again, as it does for Ctrl-C.

use std::ffi::{c_int, c_void};

use alcoll_core::{Error, lock};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::errors::raise;
use crate::state::STATE;

/// A block in which the main thread may get a device's failure anywhere, and must then regroup.
#[pyclass(frozen, module = "alcoll._native")]
pub struct Rescue {
    is_main_thread: bool,
}

#[pymethods]
impl Rescue {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        let threading = py.import("threading")?;
        let current = threading.call_method0("current_thread")?;
        let is_main_thread = current.is(threading.call_method0("main_thread")?);
        Ok(Self { is_main_thread })
    }

    fn __enter__(&self) {
        lock(&STATE.rescues).0 += usize::from(self.is_main_thread);
        alcoll_device::on_blocked(interrupt);
    }

    fn __exit__(
        &self,
        _kind: &Bound<'_, PyAny>,
        exception: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        if !self.is_main_thread {
            return Ok(());
        }
        let mut rescues = lock(&STATE.rescues);
        rescues.0 = rescues.0.saturating_sub(1);
        let is_ending = !exception.is_none() && !exception.is_instance_of::<PyException>();
        (rescues.1.take().filter(|_| !is_ending)).map_or(Ok(()), |failure| Err(raise(failure)))
    }
}

/// On the watchdog, which never takes the GIL.
fn interrupt(failure: &Error) {
    extern "C" fn run(_: *mut c_void) -> c_int {
        let Some(failure) = lock(&STATE.rescues).1.take() else {
            return 0;
        };
        // SAFETY: pending calls run on a thread that is attached.
        unsafe { Python::attach_unchecked(|py| raise(failure).restore(py)) };
        -1
    }
    // The interpreter may look for pending calls only when it takes the GIL back. If the wait holds on
    // to that, nothing is freed, and the process is ended.
    let confirm = || Python::try_attach(|_| ()).is_some();
    let schedule = || {
        let mut rescues = lock(&STATE.rescues);
        // SAFETY: this needs no GIL, and the interpreter cannot end while its main thread is in a block.
        let ask = || unsafe { pyo3::ffi::Py_AddPendingCall(Some(run), std::ptr::null_mut()) } == 0;
        let is_asked = rescues.0 > 0 && ask();
        rescues.1 = is_asked.then(|| failure.clone());
        is_asked
    };
    STATE.runtime.rescue(schedule, confirm);
}
