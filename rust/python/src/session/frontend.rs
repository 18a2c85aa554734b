//! What the runtime needs of Python.

use std::any::Any;
use std::cell::OnceCell;
use std::time::Duration;

use alcoll_core::{Error, ErrorKind, Interrupt, Result};
use alcoll_launch::Identity;
use alcoll_plugin::Catalog;
use alcoll_runtime::{Frontend, Runtime};
use pyo3::exceptions::{PyException, PySystemExit};
use pyo3::prelude::*;

use super::PyCommunicator;
use crate::errors::{interruptibly, raise_after_wait};
use crate::state::{STATE, held, orphans, tracing};
use crate::{handle, plugins};

struct Interpreter<'py> {
    py: Python<'py>,
    raised: OnceCell<PyErr>,
}

/// Calls the runtime, with this interpreter as its front end.
pub fn with_runtime<T>(
    py: Python<'_>,
    call: impl FnOnce(&Runtime, &dyn Frontend) -> Result<T>,
) -> PyResult<T> {
    let raised = OnceCell::new();
    let interpreter = Interpreter { py, raised };
    let result = call(&STATE.runtime, &interpreter);
    // Even if the runtime went on: the exception may be a signal handler's.
    match interpreter.raised.into_inner() {
        Some(exception) => Err(exception),
        None => result.map_err(|error| raise_after_wait(py, error)),
    }
}

impl Interpreter<'_> {
    /// Keeps the first exception for [`with_runtime`] to raise.
    fn run<T>(&self, code: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
        code(self.py).map_err(|exception| {
            let _ = self.raised.set(exception);
            Error::new(ErrorKind::Unusable, "Python raised an exception")
        })
    }
}

impl Frontend for Interpreter<'_> {
    fn catalog(&self) -> Result<Catalog> {
        plugins::catalog(self.py)
    }

    fn store_host(&self, identity: &Identity) -> Result<Option<String>> {
        self.run(|py| {
            // Most jobs have none, and need not import anything to find that out.
            let modules = py.import("sys")?.getattr("modules")?;
            let has_agent = std::env::var_os("TORCHELASTIC_USE_AGENT_STORE").is_some();
            if !has_agent && !modules.contains("torch.distributed")? {
                return Ok(None);
            }
            let bootstrap = py.import("alcoll._bootstrap")?;
            bootstrap
                .call_method1("store_host", (identity.size,))?
                .extract()
        })
    }

    fn share(&self, identity: &Identity, note: Option<&str>, timeout: Duration) -> Result<String> {
        let arguments = (note, identity.rank, identity.size, timeout.as_secs_f64());
        self.run(|py| {
            py.import("alcoll._bootstrap")?
                .call_method1("share", arguments)?
                .extract()
        })
    }

    fn set_variable(&self, name: &str, value: Option<&str>) -> Result<()> {
        self.run(|py| {
            let environ = py.import("os")?.getattr("environ")?;
            match value {
                Some(value) => environ.set_item(name, value),
                None => environ.call_method1("pop", (name, py.None())).map(drop),
            }
        })
    }

    fn block(&self, wait: &mut (dyn FnMut(Interrupt<'_>) + Send)) -> Result<()> {
        self.run(|py| interruptibly(py, wait))
    }

    fn is_failing(&self) -> bool {
        let is_handling = || -> PyResult<bool> {
            let error = self.py.import("sys")?.call_method0("exception")?;
            if error.is_instance_of::<PySystemExit>() {
                error.getattr("code")?.is_truthy()
            } else {
                Ok(!error.is_none())
            }
        };
        is_handling().unwrap_or(false)
    }

    fn before_leaving(&self) -> Result<()> {
        self.run(tracing::catch_up)
    }

    fn before_regrouping(&self) -> Result<()> {
        self.run(|py| match tracing::catch_up(py) {
            Err(error) if error.is_instance_of::<PyException>(py) => Ok(()),
            other => other,
        })
    }

    fn after_leaving(&self, attachment: Option<&(dyn Any + Send + Sync)>) {
        if let Some(world) = attachment.and_then(|it| it.downcast_ref::<Py<PyCommunicator>>()) {
            world.get().release();
        }
        orphans::reap(self.py);
        held::release(self.py);
    }

    fn report_failed_requests(&self) {
        handle::report_kept(self.py);
    }
}
