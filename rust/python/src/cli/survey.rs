//! The bindings behind the test of the network in `alcoll check`.

use std::net::IpAddr;
use std::sync::Mutex;

use alcoll_core::lock;
use pyo3::prelude::*;

use crate::errors::raise;
use crate::session::with_runtime;

/// Streams of bytes between the ranks, over TCP and outside any job. They close when it is dropped.
#[pyclass(frozen, module = "alcoll._native")]
pub struct Survey(Mutex<alcoll_runtime::Survey>);

#[pymethods]
impl Survey {
    /// Waits for all ranks. None if they are on one host, or if only MPI can bring them together.
    #[staticmethod]
    fn open(py: Python<'_>) -> PyResult<Option<Self>> {
        let survey = with_runtime(py, |runtime, python| {
            alcoll_runtime::Survey::open(python, runtime.identify()?)
        })?;
        Ok(survey.map(|survey| Self(survey.into())))
    }

    /// The name of the interface that has `address`.
    #[staticmethod]
    fn interface_of(address: &str) -> Option<String> {
        alcoll_launch::interfaces::name_of(address.parse::<IpAddr>().ok()?)
    }

    /// This rank's number on its host, and the host's address.
    fn place(&self) -> (usize, String) {
        let survey = lock(&self.0);
        (survey.local_rank, survey.address.to_string())
    }

    fn write(&self, rank: usize, data: &[u8]) {
        lock(&self.0).links.write(rank, data);
    }

    /// Sends what it can, and gives what has arrived, with each sender.
    fn poll(&self) -> PyResult<Vec<(usize, Vec<u8>)>> {
        let mut arrived = Vec::new();
        let mut deliver = |rank, data: &[u8]| arrived.push((rank, data.to_vec()));
        lock(&self.0).links.poll(&mut deliver).map_err(raise)?;
        Ok(arrived)
    }

    /// Completes "rank 3 ...", if a rank that this one has a link to is beyond reach.
    fn loss(&self, rank: usize) -> Option<String> {
        lock(&self.0).links.loss(rank)
    }
}
