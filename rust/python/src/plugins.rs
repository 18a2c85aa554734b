//! The installation's plugins, and the devices that they see.

use std::path::PathBuf;

use alcoll_core::{Error, ErrorKind};
use alcoll_plugin::{Catalog, Device, Installer, Plugin};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::dict::dict;
use crate::errors::raise;

/// The folder of the plugins, and the Python that they are installed for.
fn installation(py: Python<'_>) -> PyResult<(PathBuf, alcoll_plugin::Python)> {
    let (sys, module) = (py.import("sys")?, py.import("alcoll._native")?);
    let path = sys.getattr("path")?.try_iter()?;
    let python = alcoll_plugin::Python {
        // An embedded Python may have none.
        program: (sys.getattr("executable")?.extract()).unwrap_or_else(|_| "python".into()),
        prefix: sys.getattr("prefix")?.extract()?,
        packages: (path.filter_map(|entry| entry.ok()?.extract().ok())).collect(),
    };
    let extension: PathBuf = module.getattr("__file__")?.extract()?;
    Ok((extension.with_file_name("plugins"), python))
}

pub fn catalog(py: Python<'_>) -> alcoll_core::Result<Catalog> {
    let found = installation(py).map_err(|error| Error::new(ErrorKind::Backend, error.to_string()));
    found.and_then(|(folder, python)| Catalog::open(folder, python))
}

/// `text`, with the command that ends it adapted to this installation.
#[pyfunction]
pub fn localize_remedy(py: Python<'_>, text: &str) -> PyResult<String> {
    Ok(match catalog(py) {
        Ok(catalog) => catalog.installer.localize(text),
        Err(_) => Installer::without_plan(installation(py)?.1).localize(text),
    })
}

/// How to get a plugin for a component, or for the MPI at `prefix`.
#[pyfunction]
#[pyo3(signature = (component, prefix=None))]
pub fn remedy_for(py: Python<'_>, component: &str, prefix: Option<PathBuf>) -> PyResult<String> {
    let installer = catalog(py).map_err(raise)?.installer;
    Ok(prefix.map_or_else(
        || installer.enable(component),
        |it| installer.enable_mpi(&it),
    ))
}

pub fn load(py: Python<'_>, name: &str) -> PyResult<&'static Plugin> {
    catalog(py).and_then(|it| it.load(name)).map_err(raise)
}

/// Loads a plugin as a backend would, and reports on it for `alcoll doctor`. Starts no MPI.
#[pyfunction]
pub fn inspect_plugin<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyDict>> {
    let plugin = load(py, name)?;
    let versions = plugin.versions().map_err(raise)?;
    let libraries: Vec<_> = plugin.libraries.iter().map(|it| it.as_os_str()).collect();
    let (devices, problem) = match plugin.devices() {
        Some(Err(error)) => (Some(Vec::new()), Some(error.to_string())),
        devices => (devices.and_then(Result::ok), None),
    };
    let describe = |(index, device): (usize, Device)| dict!(py, "index": index, "memory_bytes": device.memory_bytes, "name": device.name, "pci_bus_id": device.pci_bus_id);
    let devices = devices.map(|all| all.into_iter().enumerate().map(describe).collect());
    dict!(
        py,
        "built": versions.built,
        "running": versions.running,
        "driver": versions.driver,
        "version": versions.text,
        "libraries": libraries,
        "devices": Option::<PyResult<Vec<_>>>::transpose(devices)?,
        "device_problem": problem
    )
}

/// An accelerator that this process sees.
#[pyclass(frozen, get_all, eq, module = "alcoll")]
#[derive(PartialEq)]
pub struct DeviceInfo {
    /// "cuda" or "sycl".
    kind: &'static str,
    /// The number that frameworks know it by.
    index: usize,
    name: String,
    pci_bus_id: String,
    memory_bytes: u64,
}

#[pymethods]
impl DeviceInfo {
    fn __repr__(&self) -> String {
        format!(
            "DeviceInfo(kind={:?}, index={}, name={:?}, pci_bus_id={:?}, memory_bytes={})",
            self.kind, self.index, self.name, self.pci_bus_id, self.memory_bytes
        )
    }
}

/// The devices of one plugin, or why there can be none.
pub fn list(plugin: &Plugin, kind: &'static str) -> PyResult<Vec<DeviceInfo>> {
    let found = plugin.devices().transpose().map_err(raise)?;
    let describe = |(index, device): (usize, Device)| DeviceInfo {
        kind,
        index,
        name: device.name,
        pci_bus_id: device.pci_bus_id,
        memory_bytes: device.memory_bytes,
    };
    let found = found.unwrap_or_default().into_iter();
    Ok(found.enumerate().map(describe).collect())
}

/// The accelerators that this process sees. Joins no job, and takes no device memory.
#[pyfunction]
pub fn devices(py: Python<'_>) -> PyResult<Vec<DeviceInfo>> {
    let catalog = catalog(py).map_err(raise)?;
    // Without the driver's device files there is no GPU, whatever else is missing.
    let has_driver = std::path::Path::new("/dev/nvidiactl").exists();
    let mut devices = match catalog.load("cuda") {
        Ok(plugin) if plugin.lacks_driver() => Vec::new(),
        Err(_) if !has_driver => Vec::new(),
        plugin => list(plugin.map_err(raise)?, "cuda")?,
    };
    // A machine without the SYCL runtime has no SYCL devices.
    if let Ok(plugin) = catalog.load("sycl") {
        devices.extend(list(plugin, "sycl")?);
    }
    Ok(devices)
}
