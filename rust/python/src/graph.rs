//! What the frameworks' modules need in order to put calls in graphs: descriptors and kernels.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use alcoll_graph::Descriptor;
use alcoll_graph::xla::{self, Platform};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::errors::raise;
use crate::session::PyCommunicator;
use crate::state::{STATE, tracing};
use crate::{arguments, plugins};

/// Must run before any kernel is handed to a framework.
fn enable(py: Python<'_>) -> PyResult<()> {
    alcoll_graph::attach(&STATE.runtime, || plugins::catalog(py));
    let signal = py.import("signal")?;
    let handler = signal.call_method1("getsignal", (libc::SIGINT,))?;
    if handler.is(signal.getattr("default_int_handler")?) {
        alcoll_graph::watch_interrupts();
    }
    Ok(())
}

/// Checks a call's options, and gives the text that stands for it in a graph.
#[pyfunction]
#[pyo3(signature = (comm, name, structure, *, op=None, root=None, algorithm=None))]
pub fn describe(
    comm: &Bound<'_, PyCommunicator>,
    name: &str,
    structure: String,
    op: Option<&Bound<'_, PyAny>>,
    root: Option<&Bound<'_, PyAny>>,
    algorithm: Option<&Bound<'_, PyAny>>,
) -> PyResult<String> {
    enable(comm.py())?;
    let communicator = comm.get().inner()?;
    let (op, root) = (
        arguments::op(op)?,
        arguments::rank(root, "root", communicator.size())?,
    );
    let kind = Descriptor::kind(name, op, root).ok_or_else(|| {
        PyTypeError::new_err(format!(
            "{name} cannot be part of a graph. Call it outside, on the graph's results."
        ))
    })?;
    let descriptor = Descriptor {
        kind,
        algorithm: arguments::algorithm(algorithm, kind)?,
        structure,
        communicator: communicator.name().to_owned(),
        place: alcoll_graph::place_of(&communicator).map_err(raise)?,
    };
    Ok(descriptor.to_string())
}

/// The number that the communicator's next collective has on every rank.
#[pyfunction]
pub fn next_call(py: Python<'_>, comm: &PyCommunicator) -> PyResult<u64> {
    tracing::catch_up(py)?;
    Ok(comm.inner()?.collectives_made() + 1)
}

/// Adds the op `AlcollCall` to the TensorFlow that has been imported.
#[pyfunction]
pub fn tensorflow_register(py: Python<'_>) -> PyResult<()> {
    enable(py)?;
    alcoll_graph::tensorflow::register().map_err(raise)
}

/// The handler for "host" or "cuda", or the "idle" target, as JAX takes it.
#[pyfunction]
pub fn xla_handler<'py>(py: Python<'py>, kind: &str) -> PyResult<Bound<'py, PyCapsule>> {
    let address = match kind {
        "host" => Platform::Host.handler(),
        "cuda" => Platform::Cuda.handler(),
        "idle" => xla::idle_target(),
        _ => return Err(PyValueError::new_err("kind must be host, cuda or idle")),
    };
    enable(py)?;
    let handler = NonNull::new(address).expect("a function's address");
    // SAFETY: the extension is never unloaded.
    unsafe { PyCapsule::new_with_pointer(py, handler, c"xla._CUSTOM_CALL_TARGET") }
}

/// Registers both handlers through the `XLA_FFI_Api` at this address.
#[pyfunction]
pub fn xla_register(py: Python<'_>, api_address: NonZeroUsize) -> PyResult<()> {
    enable(py)?;
    // SAFETY: only the adapter calls this, with the address that XLA gave it.
    unsafe { xla::register(api_address.get() as *const c_void) }.map_err(raise)
}
