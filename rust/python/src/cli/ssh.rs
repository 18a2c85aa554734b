//! The bindings behind `alcoll run --launcher ssh`, at both ends.

use std::ffi::OsString;

use alcoll_launch::ssh;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::elastic::{Elastic, duration, with_site};
use super::tuning::Request;
use super::{LabelRequest, to_labels};

/// Runs a job on `hosts` and returns its exit status. Each is a name, whether it is this host, and
/// its ranks. `commands` start an agent: here, and with ssh and a remote command elsewhere.
/// `payload` is the preamble and the description.
#[pyfunction]
pub fn run_over_ssh(
    py: Python<'_>,
    hosts: Vec<(String, bool, Vec<usize>)>,
    commands: (Vec<OsString>, Vec<OsString>, OsString),
    payload: (Vec<u8>, Vec<u8>),
    ports: Option<(u16, u16)>,
    start_timeout: Option<f64>,
    elastic: Option<Elastic>,
) -> PyResult<u8> {
    let ((agent, ssh, remote_command), elastic) = (commands, elastic.as_ref());
    let (preamble, description) = payload;
    let job = ssh::Job {
        hosts: hosts.into_iter().map(with_site).collect(),
        agent,
        ssh,
        remote_command,
        preamble,
        description,
        ports,
        timeout: super::link_timeout()?,
        start_timeout: start_timeout.map(duration),
        elasticity: elastic.map(Elastic::limits),
        listing: elastic.map(Elastic::listing).unwrap_or_default(),
        discover: elastic.and_then(Elastic::discover),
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

    fn host(&self) -> PyResult<&str> {
        Ok(self.0.as_ref().ok_or_else(used_up)?.host())
    }

    fn refuse(&mut self, status: u8, message: String) -> PyResult<u8> {
        Ok(self.0.take().ok_or_else(used_up)?.refuse(status, message))
    }

    fn run(
        &mut self,
        py: Python<'_>,
        command: Vec<OsString>,
        request: Request,
        labels: Option<LabelRequest>,
    ) -> PyResult<u8> {
        let (agent, tuning) = (self.0.take().ok_or_else(used_up)?, request.tuning()?);
        Ok(py.detach(|| agent.run(&command, &tuning, labels.map(to_labels)))?)
    }
}

fn used_up() -> PyErr {
    PyValueError::new_err("this agent has had its job")
}
