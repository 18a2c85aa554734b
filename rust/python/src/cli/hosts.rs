//! The binding behind `--hostfile`, `-H`, `--discover` and a scheduler's allocation.

use std::ffi::OsString;
use std::path::PathBuf;

use alcoll_launch::ssh::{self, Discover};
use alcoll_launch::{HostError, Hosts};
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;

/// Hosts and their slots.
#[pyclass(frozen, module = "alcoll._native")]
pub struct HostList(Hosts);

type Blocks = Vec<(usize, usize)>;

#[pymethods]
impl HostList {
    #[staticmethod]
    fn from_file(path: PathBuf) -> PyResult<Self> {
        Hosts::from_file(&path).map(Self).map_err(invalid)
    }

    #[staticmethod]
    fn from_list(text: &str) -> PyResult<Self> {
        Hosts::from_list(text).map(Self).map_err(invalid)
    }

    /// What the shell command of `--discover` prints now.
    #[staticmethod]
    #[pyo3(signature = (command, per_host, default_slots=None))]
    fn from_command(
        py: Python<'_>,
        command: OsString,
        per_host: Option<usize>,
        default_slots: Option<usize>,
    ) -> PyResult<Self> {
        let mut signals = Ok(());
        let hosts = Discover {
            command,
            per_host,
            default_slots,
        }
        .once(|| {
            signals = py.check_signals();
            signals.is_ok()
        });
        signals.and(hosts.map(Self).map_err(PyOSError::new_err))
    }

    /// The scheduler's name and its hosts, or None outside an allocation.
    #[staticmethod]
    fn from_allocation() -> PyResult<Option<(String, Self)>> {
        let allocation = Hosts::from_allocation().map_err(invalid)?;
        Ok(allocation.map(|(scheduler, hosts)| (scheduler.to_string(), Self(hosts))))
    }

    fn is_local(&self) -> bool {
        self.0.is_local()
    }

    /// Every host's name, whether it is this one, and its slots in a job of at most `max_ranks`.
    fn listing(
        &self,
        per_host: Option<usize>,
        max_ranks: usize,
    ) -> PyResult<Vec<(String, bool, usize)>> {
        let listing = ssh::listing(&self.0, per_host, max_ranks).map_err(PyValueError::new_err)?;
        Ok((listing
            .into_iter()
            .map(|(site, slots)| (site.name, site.is_here, slots)))
        .collect())
    }

    /// The hosts that get ranks, (host index, ranks) in rank order, and this host's index.
    fn layout(
        &self,
        size: Option<usize>,
        per_host: Option<usize>,
    ) -> PyResult<(Vec<String>, Blocks, Option<usize>)> {
        let map = self.0.layout(size, per_host).map_err(invalid)?;
        Ok((map.hosts, map.blocks, map.here))
    }
}

fn invalid(error: HostError) -> PyErr {
    PyValueError::new_err(error.to_string())
}
