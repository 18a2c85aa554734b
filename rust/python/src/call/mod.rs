//! The way of a call from Python to core and back, in the order in which it goes:
//!
//! 1. [`enter`] gets the [`Arguments`] of a function of the `table`, and finds the communicator.
//! 2. [`lone`] takes blocking calls on single NumPy arrays. All others go on.
//! 3. [`describe`] makes core's `Call`, with a [`Plan`] that takes in the tensors. It may answer
//!    that a framework's module is to make the call instead.
//! 4. [`submit`] gives the call its turn, on the host or on a device.
//! 5. [`finish`] waits for it, and the plan builds the result.

mod lone;
mod table;

use std::sync::Arc;

use alcoll_core::{
    Attempt, Call, Communicator, Device, Interrupt, Kind, Outcome, Prepared, Task, Turn,
};
use pyo3::prelude::*;
use smallvec::smallvec;

pub use table::register;

use crate::arguments::{Arguments, Param, SEND};
use crate::device::Ready;
use crate::errors::{interruptibly, raise, raise_after_wait};
use crate::handle::{Handle, Work};
use crate::intake::{Access, Declined, Plan};
use crate::session::{self, PyCommunicator};
use crate::state::{orphans, tracing};

/// A call with at most this many bytes is tried before the GIL is released or the progress thread
/// woken, since either costs about as much as the call.
const SMALL: usize = 32 << 10;

/// `object` is absent for a function of the module, which is the world's.
#[inline(always)]
fn enter<'py>(
    object: Option<&Bound<'py, PyCommunicator>>,
    arguments: &Arguments<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = arguments.py;
    let communicator = &match object {
        Some(object) => object.get().inner()?,
        None => session::communicator(py)?,
    };
    communicator.check_usable().map_err(raise)?;
    lone::call(communicator, arguments).unwrap_or_else(|| submit(object, communicator, arguments))
}

/// Tries core's shortcut.
#[inline(always)]
fn attempt(py: Python<'_>, communicator: &Communicator, call: &Call) -> Attempt {
    if communicator.attempt_yields() {
        return attempt_detached(py, communicator, call);
    }
    communicator.attempt(call)
}

#[inline(never)]
fn attempt_detached(py: Python<'_>, communicator: &Communicator, call: &Call) -> Attempt {
    py.detach(|| communicator.attempt(call))
}

/// The call, the send that runs beside a sendrecv's receive, and whether it is non-blocking.
type Described = (Box<Call>, Option<Box<Call>>, bool);

#[inline(always)]
fn describe(
    communicator: &Communicator,
    arguments: &Arguments<'_, '_>,
    is_c10d: bool,
    plan: &mut Plan,
) -> Result<Described, Declined> {
    arguments.check()?;
    let (signature, rank, size) = (
        arguments.signature,
        communicator.rank(),
        communicator.size(),
    );
    // A communicator is made once, and a graph may then use it.
    if !is_c10d
        && !signature.makes_communicator()
        && let Some(module) = tracing::tracer(arguments.py)?
    {
        return Err(Declined::Divert(module));
    }
    let mut call = Call::new(arguments.kind(signature.kind, size)?);
    call.algorithm = arguments.algorithm()?;
    call.ignores_shapes = is_c10d && matches!(call.kind, Kind::Allreduce { .. });
    let is_async = arguments.is_async()?;
    plan.watches_gradients = !is_c10d;
    let (x, out) = (
        || arguments.get_or_none(Param::X),
        arguments.get(Param::Out),
    );
    match call.kind {
        Kind::Barrier | Kind::Split { .. } | Kind::Dup => (),
        Kind::BroadcastObject { .. } | Kind::AllgatherObject => {
            plan.pickle(&mut call, arguments.get_or_none(Param::Obj), rank)?
        }
        Kind::Send { .. } => plan.read(&mut call, &x())?,
        Kind::Recv { .. } => {
            plan.write(&mut call, arguments.get_or_none(Param::Out), Access::Write)?
        }
        _ if signature.is_in_place() => plan.write(&mut call, x(), Access::Update)?,
        _ => plan.transform(&mut call, x(), out.as_deref(), rank, size)?,
    }
    // After the tensors, since a diverted call must find an iterator unspent.
    if let Some(splits) = arguments.splits()? {
        let extras = call.extras.get_or_insert_default();
        (extras.splits, extras.expected) = (Some(splits), arguments.expected()?);
    }
    let mut send: Option<Box<Call>> = None;
    if matches!(call.kind, Kind::Recv { .. }) && signature.sends() {
        let send = send.insert(Call::new(arguments.kind(SEND, size)?));
        send.is_beside_receive = true;
        plan.read(send, &x())?;
    }
    Ok((call, send, is_async))
}

#[inline(never)]
fn submit<'py>(
    object: Option<&Bound<'py, PyCommunicator>>,
    communicator: &Arc<Communicator>,
    arguments: &Arguments<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, name, mut plan) = (arguments.py, arguments.signature.name, Plan::default());
    let is_c10d = object.is_some_and(|object| object.get().is_c10d);
    let described = match describe(communicator, arguments, is_c10d, &mut plan) {
        Ok(described) => Ok(described),
        Err(Declined::Raise(error)) => Err(error),
        Err(Declined::Divert(module)) => {
            drop(plan);
            return divert(&module, object, arguments);
        }
    };
    // This call's turn comes after the graph's, so it cannot be taken now.
    tracing::catch_up(py).inspect_err(|_| give_up(communicator))?;
    let refuse = |error| reject(communicator, arguments, error);
    let (call, send, is_async) = described.map_err(refuse)?;

    let is_on_device = |call: &Call| call.device() != Device::Host;
    if is_on_device(&call) || send.as_deref().is_some_and(is_on_device) {
        let ready = Ready::new(py, communicator, &plan, call, send, is_async).map_err(refuse)?;
        return launch(py, communicator, ready, plan, name);
    }
    let small = call.bytes().max(send.as_deref().map_or(0, Call::bytes)) <= SMALL;
    let refuse_core = |error| refuse(raise(error));
    let send = send.map(|send| {
        let snapshot = send.reads_from(&call);
        communicator.prepare(send, snapshot).map(Box::new)
    });
    let send = send.transpose().map_err(refuse_core)?;
    if is_async {
        plan.pin_storage(py, true).map_err(refuse)?;
        communicator.start_progress().map_err(refuse_core)?;
    }
    let call = communicator.prepare(call, false).map_err(refuse_core)?;
    let shortcut = |prepared: &Prepared| match prepared.unstaged() {
        Some(call) if small && !is_async => attempt(py, communicator, call),
        _ => Attempt::Pending(Turn::default()),
    };
    let send = send.and_then(|send| match shortcut(&send) {
        Attempt::Done(_) => None,
        Attempt::Pending(turn) => Some(communicator.resume(*send, turn)),
    });
    let attempted = match send {
        Some(_) => Attempt::Pending(Turn::default()),
        None => shortcut(&call),
    };
    let task = match attempted {
        Attempt::Pending(turn) => communicator.resume(call, turn),
        Attempt::Done(outcome) => {
            orphans::reap(py);
            plan.mark_written(py)?;
            return plan.finish(py, outcome);
        }
    };
    if !is_async {
        return finish(py, task, send, plan, small);
    }
    let mut requests = smallvec![task.detach(small)];
    requests.extend(send.map(|send| send.detach(small)));
    let marked = plan.mark_written(py);
    let handle = Handle::new(communicator, name, Work::Host(requests), plan);
    orphans::reap(py);
    marked.and_then(|()| Ok(Bound::new(py, handle)?.into_any()))
}

/// Sees a blocking call on the host through.
#[inline(always)]
fn finish<'a, 'py>(
    py: Python<'py>,
    mut task: Task<'a>,
    send: Option<Task<'a>>,
    mut plan: Plan,
    small: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let outcome = if small
        && send.is_none()
        && let Some(outcome) = task.try_briefly()
    {
        outcome
    } else {
        let finish = |interrupt: Interrupt<'_>| match send {
            Some(send) => send.finish_with(task, interrupt),
            None => task.finish(interrupt),
        };
        interruptibly(py, finish).inspect_err(|signal| {
            plan.note_damage(py, signal);
            let _ = plan.mark_written(py);
            plan.abandon();
        })?
    };
    orphans::reap(py);
    match outcome {
        Ok(Outcome::Communicator(made)) => {
            Ok(Bound::new(py, PyCommunicator::new(made, false))?.into_any())
        }
        Ok(outcome) => plan
            .mark_written(py)
            .and_then(|()| plan.finish(py, outcome)),
        Err(error) => {
            if !error.is_harmless() {
                let _ = plan.mark_written(py);
            }
            // Even a mismatch can hide the failure of a sendrecv's other half.
            plan.abandon();
            Err(raise_after_wait(py, error))
        }
    }
}

/// Puts a call on its device's stream, and gives its result or its handle.
pub fn launch<'py>(
    py: Python<'py>,
    communicator: &Arc<Communicator>,
    ready: Ready,
    mut plan: Plan,
    name: &'static str,
) -> PyResult<Bound<'py, PyAny>> {
    let Some(ongoing) = ready.run(py, communicator, &mut plan)? else {
        return plan.finish(py, Outcome::Done);
    };
    let handle = Handle::new(communicator, name, Work::Device(ongoing), plan);
    Ok(Bound::new(py, handle)?.into_any())
}

/// Hands a call that has taken no turn to a framework's module.
#[cold]
fn divert<'py>(
    module: &str,
    object: Option<&Bound<'py, PyCommunicator>>,
    arguments: &Arguments<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = arguments.py;
    let object = object.map_or_else(|| session::world(py), |it| Ok(it.clone().unbind()))?;
    let call = (object, arguments.signature.name, arguments.by_name()?);
    py.import(module)?.call_method1("trace", call)
}

/// Ends the communicator as a signal in the middle of a call does.
#[cold]
fn give_up(communicator: &Arc<Communicator>) {
    // A signal handler that forks returns here in the child too.
    if communicator.check_usable().is_ok() {
        communicator.interrupt();
    }
}

/// Takes the turn of a call that this rank refuses.
#[cold]
fn reject(communicator: &Arc<Communicator>, arguments: &Arguments<'_, '_>, error: PyErr) -> PyErr {
    let signature = arguments.signature;
    let reason = format!("{} rejected its arguments: {error}", signature.name);
    let halves: &[_] = match signature.kind {
        receive @ Kind::Recv { .. } if signature.sends() => &[SEND, receive],
        kind if kind.is_message() => &[kind],
        _ => &[Kind::Barrier],
    };
    for &half in halves {
        // A message with no valid peer and tag has no turn to take.
        if let Ok(kind) = arguments.kind(half, communicator.size()) {
            communicator.reject(kind, &reason);
        }
    }
    error
}
