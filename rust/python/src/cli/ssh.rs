//! The bindings behind `alcoll run --launcher ssh`, at both ends.

use std::ffi::OsString;

use alcoll_launch::ssh;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::tuning::Request;

/// Runs a job on `hosts` and returns its exit status. Each is a name, the command that starts its
/// agent, whether it is this host, and its ranks.
#[pyfunction]
pub fn run_over_ssh(
    py: Python<'_>,
    hosts: Vec<(String, Vec<OsString>, bool, Vec<usize>)>,
    preamble: Vec<u8>,
    description: Vec<u8>,
    ports: Option<(u16, u16)>,
) -> PyResult<u8> {
    let hosts = (hosts.into_iter()).map(|(name, command, is_here, ranks)| ssh::Host {
        name,
        command,
        is_here,
        ranks,
    });
    let job = ssh::Job {
        hosts: hosts.collect(),
        preamble,
        description,
        ports,
        timeout: super::link_timeout()?,
    };
    Ok(py.detach(|| ssh::run(&job))?)
}

/// This process as the launcher's agent, until `refuse` or `run` uses it up.
#[pyclass(module = "alcoll._native")]
pub struct Agent(Option<ssh::Agent>);

#[pymethods]
impl Agent {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Some(ssh::Agent::greet()?)))
    }

    fn description(&self) -> PyResult<&[u8]> {
        Ok(self.0.as_ref().ok_or_else(used_up)?.description())
    }

    fn refuse(&mut self, status: u8, message: String) -> PyResult<u8> {
        Ok(self.0.take().ok_or_else(used_up)?.refuse(status, message))
    }

    fn run(&mut self, py: Python<'_>, command: Vec<OsString>, request: Request) -> PyResult<u8> {
        let (agent, tuning) = (self.0.take().ok_or_else(used_up)?, request.tuning()?);
        Ok(py.detach(|| agent.run(&command, &tuning))?)
    }
}

fn used_up() -> PyErr {
    PyValueError::new_err("this agent has had its job")
}
