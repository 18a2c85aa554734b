//! The bindings behind the command line. Those of `alcoll run` are here.

mod elastic;
pub mod hosts;
pub mod ssh;
pub mod survey;
pub mod tuning;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use alcoll_launch::{Labels, Plan};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::dict::dict;
use elastic::Elastic;
use tuning::Request;

/// The fields of [`Labels`].
type LabelRequest = (bool, Option<PathBuf>);

fn to_labels((has_time, folder): LabelRequest) -> Labels {
    Labels { has_time, folder }
}

/// Describes what `run_job` would start.
#[pyfunction]
#[pyo3(signature = (size, command, request=None))]
pub fn plan_job(
    py: Python<'_>,
    size: usize,
    command: Vec<OsString>,
    request: Option<Request>,
) -> PyResult<Bound<'_, PyDict>> {
    let plan = plan(size, &command, request)?;
    let ranks = plan.ranks.iter().enumerate().map(|(rank, place)| {
        let entry =
            dict!(py, "rank": rank, "host": &plan.host, "local_rank": rank, "cpus": &place.cpus)?;
        if !place.variables.is_empty() {
            entry.set_item("env", (&place.variables).into_py_dict(py)?)?;
        }
        Ok(entry)
    });
    let ranks = ranks.collect::<PyResult<Vec<_>>>()?;
    dict!(py, "ranks": ranks, "command": command, "env": plan.variables.into_py_dict(py)?)
}

/// Runs `size` copies of `command` on this host and returns the job's exit status.
#[pyfunction]
#[pyo3(signature = (size, command, request=None, elastic=None, labels=None))]
pub fn run_job(
    py: Python<'_>,
    size: usize,
    command: Vec<OsString>,
    request: Option<Request>,
    elastic: Option<Elastic>,
    labels: Option<LabelRequest>,
) -> PyResult<u8> {
    let mut plan = plan(size, &command, request)?;
    plan.labels = labels.map(to_labels);
    for warning in alcoll_launch::preflight(size, false) {
        // A closed stderr must not stop the job.
        let _ = writeln!(io::stderr(), "alcoll run: warning: {warning}");
    }
    let elasticity = elastic.as_ref().map(Elastic::limits);
    Ok(py.detach(|| alcoll_launch::run(&plan, elasticity.as_ref()))?)
}

/// Watches over this process, which is about to become mpiexec.
#[pyfunction]
pub fn start_watchdog() -> PyResult<()> {
    Ok(alcoll_launch::start_watchdog(link_timeout()?)?)
}

fn link_timeout() -> PyResult<Duration> {
    alcoll_core::link_timeout().map_err(|error| PyValueError::new_err(error.to_string()))
}

fn plan(size: usize, command: &[OsString], request: Option<Request>) -> PyResult<Plan> {
    let tuning = request.map_or_else(|| Ok(Default::default()), Request::tuning)?;
    Plan::local(size, command, &tuning).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidInput => PyValueError::new_err(error.to_string()),
        _ => error.into(),
    })
}
