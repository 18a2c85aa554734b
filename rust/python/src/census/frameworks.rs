//! Whether a framework's own threads may make a call.

use std::fs;

use alcoll_core::Thread;
use pyo3::prelude::*;

use super::Modules;

/// These are imported when a framework first puts a call in a graph, or before.
const JAX: &str = "alcoll.jax._order";
const TENSORFLOW: &str = "alcoll.tensorflow._order";

/// Whether a graph that this thread has started may be running without it.
pub fn may_run_ahead(modules: &Modules<'_>) -> PyResult<bool> {
    // JAX runs ahead on a GPU.
    if let Some(order) = modules.get(JAX)? {
        let token = order.getattr("launches")?.getattr("running")?;
        if !token.is_none()
            && !token
                .getattr("_buf")?
                .call_method0("is_ready")?
                .is_truthy()?
        {
            return Ok(true);
        }
    }
    // TensorFlow does in its asynchronous eager mode.
    let Some(module) = modules
        .get(TENSORFLOW)?
        .and(modules.get("tensorflow.python.eager.context")?)
    else {
        return Ok(false);
    };
    let (context, api) = (module.getattr("_context")?, module.getattr("pywrap_tfe")?);
    if context.is_none() || !context.getattr("_initialized")?.is_truthy()? {
        return Ok(false);
    }
    let handle = context.getattr("_context_handle")?;
    let executor = api.call_method1("TFE_ContextGetExecutorForThread", (handle,))?;
    let is_async = api.call_method1("TFE_ExecutorIsAsync", (&executor,));
    api.call_method1("TFE_DeleteExecutor", (executor,))?;
    is_async?.is_truthy()
}

/// Whether a kernel may be of another framework than a graph that a thread waits for.
pub fn are_mixed(modules: &Modules<'_>) -> PyResult<bool> {
    Ok(modules.get(JAX)?.is_some() && modules.get(TENSORFLOW)?.is_some())
}

/// Whether torch's thread for a device is blocked in alcoll, and no other is working on the pass.
pub fn is_autograd_blocked(blocked: &[Thread]) -> bool {
    let look = || {
        let mut has_autograd = false;
        for task in fs::read_dir("/proc/self/task").ok()? {
            // "id (name) state ...", where the name may hold anything.
            let stat = fs::read_to_string(task.ok()?.path().join("stat")).ok()?;
            let (id, rest) = stat.split_once(" (")?;
            let ((name, state), id) = (rest.rsplit_once(") ")?, id.parse::<u32>().ok()?);
            if blocked.iter().any(|thread| thread.id == id) {
                has_autograd |= name.starts_with("pt_autograd_");
            } else if !state.starts_with('S') && !name.starts_with("alcoll-") {
                return None;
            }
        }
        Some(has_autograd)
    };
    look() == Some(true)
}
