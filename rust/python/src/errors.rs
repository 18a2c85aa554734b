//! alcoll's exceptions, and signals during waits.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use alcoll_core::{ErrorKind, Interrupt, panic_text};
use pyo3::create_exception;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::state::STATE;

macro_rules! exceptions {
    ($($name:ident($base:ty): $doc:literal,)*) => { $(create_exception!(alcoll, $name, $base, $doc);)* };
}

exceptions! {
    Error(PyRuntimeError): "A call could not be carried out.",
    MismatchError(Error): "Ranks disagree on a call. No data was changed.",
    PeerError(Error): "A rank that the call needs is gone.",
    CollectiveTimeout(Error): "A rank did not arrive in time.",
    DeadlockError(CollectiveTimeout): "Ranks are blocked on each other.",
    BackendError(Error): "The backend or the system refused.",
    RegroupError(Error): "This rank cannot go on with the survivors.",
}

/// Makes a panic an exception.
#[inline(always)]
pub fn catch_panic<T>(body: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|panic| Err(BackendError::new_err(panic_text(&*panic))))
}

#[cold]
pub fn raise(error: alcoll_core::Error) -> PyErr {
    STATE.runtime.note_raised(&error);
    let message = error.message().to_owned();
    match error.kind() {
        ErrorKind::Type => PyTypeError::new_err(message),
        ErrorKind::Value => PyValueError::new_err(message),
        ErrorKind::Memory => PyMemoryError::new_err(message),
        ErrorKind::Mismatch => MismatchError::new_err(message),
        ErrorKind::Timeout => CollectiveTimeout::new_err(message),
        ErrorKind::Deadlock => DeadlockError::new_err(message),
        ErrorKind::Backend => BackendError::new_err(message),
        ErrorKind::Regroup => RegroupError::new_err(message),
        ErrorKind::Unusable => Error::new_err(message),
        ErrorKind::Peer | ErrorKind::PeerInterrupted => PeerError::new_err(message),
    }
}

/// [`raise`] for the end of a wait. Ctrl-C reaches ranks one after another, and each should see
/// it as `KeyboardInterrupt`, not as the loss of the peer that got it first.
#[cold]
pub fn raise_after_wait(py: Python<'_>, error: alcoll_core::Error) -> PyErr {
    let until = Instant::now() + Duration::from_millis(150);
    while error.kind() == ErrorKind::PeerInterrupted && Instant::now() < until {
        py.detach(|| std::thread::sleep(Duration::from_millis(5)));
        if let Err(signal) = py.check_signals() {
            return signal;
        }
    }
    py.check_signals().err().unwrap_or_else(|| raise(error))
}

/// Runs `wait` without the GIL. If a signal handler raises meanwhile, that is the result.
#[inline]
pub fn interruptibly<T: Send>(
    py: Python<'_>,
    wait: impl FnOnce(Interrupt<'_>) -> T + Send,
) -> PyResult<T> {
    let mut raised = None;
    let result = py.detach(|| {
        wait(&mut || {
            if raised.is_none() {
                // A daemon thread cannot attach while the interpreter ends.
                raised = Python::try_attach(|py| py.check_signals().err()).flatten();
            }
            raised.is_some()
        })
    });
    raised.map_or(Ok(result), Err)
}
