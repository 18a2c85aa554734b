//! Tells core whether a thread that is not blocked in alcoll may still make a call.
//!
//! No bytecode runs here, since that would run signal handlers, whose exceptions would be lost.

mod frameworks;
mod stacks;

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use alcoll_core::Thread;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::state::STATE;
use stacks::Activity;

/// How long Python's end waits for a census. Only in a forked child does one never end.
const EXIT_WAIT: Duration = Duration::from_secs(1);

fn this_thread() -> usize {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_self() as usize }
}

/// Must follow the registration of the exit handler that leaves the job, so as to run before it.
pub fn install(module: &Bound<'_, PyModule>) -> PyResult<()> {
    alcoll_core::set_census(census);
    let hook = wrap_pyfunction!(close_gate, module)?;
    let atexit = module.py().import("atexit")?;
    atexit.call_method1("register", (hook,)).map(drop)
}

#[pyfunction]
fn close_gate(py: Python<'_>) {
    let (gate, started) = (&STATE.census, Instant::now());
    gate.exiting.store(this_thread(), SeqCst);
    while gate.inside.load(SeqCst) > 0 && started.elapsed() < EXIT_WAIT {
        py.detach(|| std::thread::sleep(Duration::from_millis(1)));
    }
}

fn census(blocked: &[Thread]) -> bool {
    let gate = &STATE.census;
    gate.inside.fetch_add(1, SeqCst);
    // What cannot be found out may be a thread that makes a call.
    let is_alone = [0, this_thread()].contains(&gate.exiting.load(SeqCst))
        && Python::try_attach(|py| without_collections(py, || are_alone(py, blocked)))
            == Some(true);
    gate.inside.fetch_sub(1, SeqCst);
    is_alone
}

/// Whether no other thread may make a call before this one has done something.
#[pyfunction]
pub fn is_alone(py: Python<'_>) -> bool {
    let this = Thread {
        pthread: this_thread(),
        // SAFETY: it has no precondition.
        id: unsafe { libc::syscall(libc::SYS_gettid) } as u32,
    };
    without_collections(py, || are_alone(py, &[this]))
}

/// A collection would run finalizers. On Python 3.11 one inside `sys._current_frames` can also deadlock.
fn without_collections(_: Python<'_>, look: impl FnOnce() -> PyResult<bool>) -> bool {
    // SAFETY: this thread is attached.
    let was_enabled = unsafe { pyo3::ffi::PyGC_Disable() } != 0;
    let found = look().unwrap_or(false);
    if was_enabled {
        // SAFETY: as above.
        unsafe { pyo3::ffi::PyGC_Enable() };
    }
    found
}

fn are_alone(py: Python<'_>, blocked: &[Thread]) -> PyResult<bool> {
    let modules = Modules::of(py)?;
    if has_alarm(&modules)? || frameworks::may_run_ahead(&modules)? {
        return Ok(false);
    }
    let frames = modules
        .0
        .as_any()
        .get_item("sys")?
        .call_method0("_current_frames")?;
    let frames = frames.cast_into::<PyDict>()?;
    let is_blocked = |ident| blocked.iter().any(|thread| thread.pthread == ident);
    let (mut in_graphs, mut in_backward, mut in_python) = (0, 0, 0);
    for (ident, frame) in &frames {
        if !is_blocked(ident.extract()?) {
            match stacks::activity(&frame)? {
                Activity::Passive => (),
                Activity::Joining(other) if is_blocked(other) => (),
                Activity::RunningGraph => in_graphs += 1,
                Activity::RunningBackward => in_backward += 1,
                Activity::Joining(_) | Activity::Free => return Ok(false),
            }
        } else if stacks::is_kernel(&frame)? {
            in_python += 1;
        }
    }
    // Apart from the wait at exit, only a graph's kernel has no Python on its stack.
    let exiting = STATE.census.exiting.load(SeqCst);
    let is_kernel = |thread: &&Thread| {
        thread.pthread != exiting && !frames.contains(thread.pthread).unwrap_or(true)
    };
    let kernels = in_python + blocked.iter().filter(is_kernel).count();
    // A graph makes one call at a time. So with as many kernels as graphs, each waits for its own.
    let are_graphs_blocked =
        in_graphs == kernels && (kernels == 0 || !frameworks::are_mixed(&modules)?);
    let is_backward_blocked =
        in_backward == 0 || (in_backward == 1 && frameworks::is_autograd_blocked(blocked));
    Ok(are_graphs_blocked && is_backward_blocked)
}

/// Whether a handler of SIGALRM is due to run, which is a time limit of the program's own.
fn has_alarm(modules: &Modules<'_>) -> PyResult<bool> {
    let Some(signal) = modules.get("_signal")? else {
        return Ok(false);
    };
    let (left, _): (f64, f64) = signal
        .call_method1("getitimer", (libc::ITIMER_REAL,))?
        .extract()?;
    Ok(left > 0.0
        && signal
            .call_method1("getsignal", (libc::SIGALRM,))?
            .is_callable())
}

/// `sys.modules`. An import might run Python.
struct Modules<'py>(Bound<'py, PyDict>);

impl<'py> Modules<'py> {
    fn of(py: Python<'py>) -> PyResult<Self> {
        // SAFETY: this thread is attached, and the result is a borrowed reference.
        let modules = unsafe { Bound::from_borrowed_ptr(py, pyo3::ffi::PyImport_GetModuleDict()) };
        Ok(Self(modules.cast_into()?))
    }

    fn get(&self, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.0.get_item(name)
    }
}
