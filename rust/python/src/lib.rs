//! The extension module `alcoll._native`.

mod api;
mod arguments;
mod backends;
mod communicator;
mod dispatch;
mod errors;
mod handle;
mod intake;
mod launch;
mod memory;
mod nesting;
mod plan;
mod plugins;
mod recipe;
mod session;

use pyo3::prelude::*;

// The order of calls, and the safety of the module's locks across fork, rest on the GIL.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<handle::Handle>()?;
    errors::register(module)?;
    api::register(module)?;
    session::register(module)?;
    plugins::register(module)?;
    launch::register(module)
}
