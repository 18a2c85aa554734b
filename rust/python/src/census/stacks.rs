//! What a Python thread's stack says about the calls that it may make.

use pyo3::prelude::*;

/// The module and the qualified name of a function.
type Function<'a> = (&'a str, &'a str);

/// Where a thread only serves others, or waits for them.
const SERVICES: [Function<'_>; 6] = [
    ("alcoll._threads", "wait_for_thread"),
    ("tqdm._monitor", "TMonitor.run"),
    ("multiprocessing.queues", "Queue._feed"),
    ("multiprocessing.resource_sharer", "_ResourceSharer._serve"),
    ("torch.utils.data._utils.pin_memory", "_pin_memory_loop"),
    (
        "torch._inductor.compile_worker.subproc_pool",
        "SubprocPool._read_thread",
    ),
];

pub enum Activity {
    /// It may make a call at any time.
    Free,
    /// It makes none before another thread has done something.
    Passive,
    /// It waits, with no limit, for the end of the thread with this ident.
    Joining(usize),
    /// It waits for TensorFlow or JAX to run a function.
    RunningGraph,
    /// It is in torch's autograd engine.
    RunningBackward,
}

fn function(frame: &Bound<'_, PyAny>) -> PyResult<(String, String)> {
    let module = frame.getattr("f_globals")?.get_item("__name__");
    Ok((
        module.and_then(|name| name.extract()).unwrap_or_default(),
        frame.getattr("f_code")?.getattr("co_qualname")?.extract()?,
    ))
}

/// Whether the thread with this innermost frame makes a graph's call.
pub fn is_kernel(top: &Bound<'_, PyAny>) -> PyResult<bool> {
    let mut frame = top.clone();
    while !frame.is_none() {
        let (module, name) = function(&frame)?;
        if (&*module, &*name) == ("alcoll._threads", "as_kernel") {
            return Ok(true);
        }
        frame = frame.getattr("f_back")?;
    }
    Ok(false)
}

/// For the innermost frame of a thread.
pub fn activity(top: &Bound<'_, PyAny>) -> PyResult<Activity> {
    let (mut frame, mut depth) = (top.clone(), 0);
    while !frame.is_none() {
        let (module, name) = function(&frame)?;
        match ((&*module, &*name), depth) {
            (function, _) if SERVICES.contains(&function) => return Ok(Activity::Passive),
            // A pool's worker with no work, and the main thread as it waits for the others' ends.
            (("concurrent.futures.thread", "_worker") | ("threading", "_shutdown"), 0) => {
                return Ok(Activity::Passive);
            }
            (("threading", "Thread.join"), 0 | 1) => {
                let locals = frame.getattr("f_locals")?;
                return Ok(match locals.get_item("timeout")?.is_none() {
                    true => {
                        Activity::Joining(locals.get_item("self")?.getattr("_ident")?.extract()?)
                    }
                    false => Activity::Free,
                });
            }
            (("tensorflow.python.eager.execute", "quick_execute"), 0)
            | (("alcoll.jax._order", "_wait"), 0 | 1) => return Ok(Activity::RunningGraph),
            (("torch.autograd.graph", "_engine_run_backward"), 0) => {
                return Ok(Activity::RunningBackward);
            }
            _ => (frame, depth) = (frame.getattr("f_back")?, depth + 1),
        }
    }
    Ok(Activity::Free)
}
