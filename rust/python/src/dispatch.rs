//! Takes a call from its arguments to its result or its handle.

use std::sync::Arc;

use alcoll_core::schedule::Algorithm;
use alcoll_core::{Call, Communicator, ErrorKind, Interrupt, Kind, Prepared, Tensor};
use pyo3::prelude::*;
use smallvec::smallvec;

use crate::api::Function;
use crate::arguments::{Arguments, Param};
use crate::errors::{interruptibly, raise, raise_after_wait};
use crate::handle::{self, Handle};
use crate::plan::Plan;

/// A call with at most this many bytes is tried before the GIL is released or the progress thread
/// woken, since either costs about as much as the call.
const SMALL: usize = 32 << 10;

struct Ready {
    call: Prepared,
    /// The send that runs beside a sendrecv's receive.
    companion: Option<Box<Prepared>>,
    bytes: usize,
    is_async: bool,
}

#[inline]
pub fn call<'py>(
    communicator: &Arc<Communicator>,
    function: Function,
    arguments: &Arguments<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = arguments.py;
    communicator.check_usable().map_err(raise)?;
    let mut plan = Plan::default();
    let Ready {
        call,
        companion,
        bytes,
        is_async,
    } = match prepare(communicator, function, arguments, &mut plan) {
        Ok(ready) => ready,
        Err(error) => return Err(reject(communicator, function, arguments, error)),
    };
    let small = bytes <= SMALL;
    let companion = companion.map(|send| communicator.submit(*send));
    let mut task = communicator.submit(call);
    if is_async {
        let mut requests = smallvec![task.detach(small)];
        requests.extend(companion.map(|send| send.detach(small)));
        let marked = plan.mark_written(py);
        let handle = Handle::new(communicator.rank(), arguments.name(), requests, plan);
        handle::reap(py);
        return marked.and_then(|()| Ok(Bound::new(py, handle)?.into_any()));
    }
    let quick = if small && companion.is_none() {
        task.try_briefly()
    } else {
        None
    };
    let outcome = match quick {
        Some(outcome) => outcome,
        None => {
            let finish = |interrupt: Interrupt<'_>| match companion {
                Some(send) => send.finish_with(task, interrupt),
                None => task.finish(interrupt),
            };
            interruptibly(py, finish).inspect_err(|_| {
                let _ = plan.mark_written(py);
                plan.abandon();
            })?
        }
    };
    handle::reap(py);
    match outcome {
        Ok(outcome) => plan
            .mark_written(py)
            .and_then(|()| plan.finish(py, outcome)),
        Err(error) => {
            if error.kind() != ErrorKind::Mismatch {
                let _ = plan.mark_written(py);
            }
            // Even a mismatch can hide the failure of a sendrecv's other half.
            plan.abandon();
            Err(raise_after_wait(py, error))
        }
    }
}

#[inline(always)]
fn kind_of(function: Function, arguments: &Arguments<'_, '_>, size: usize) -> PyResult<Kind> {
    let root = || arguments.rank(Param::Root, size);
    let number = |param| arguments.integer(param, i64::MIN, i64::MAX);
    Ok(match function {
        Function::Allreduce | Function::AllreduceInPlace => Kind::Allreduce {
            op: arguments.op()?,
        },
        Function::Broadcast | Function::BroadcastInPlace => Kind::Broadcast { root: root()? },
        Function::Reduce => Kind::Reduce {
            op: arguments.op()?,
            root: root()?,
        },
        Function::ReduceScatter => Kind::ReduceScatter {
            op: arguments.op()?,
        },
        Function::Allgather => Kind::Allgather,
        Function::Gather => Kind::Gather { root: root()? },
        Function::Scatter => Kind::Scatter { root: root()? },
        Function::Alltoall => Kind::Alltoall,
        Function::Barrier => Kind::Barrier,
        Function::BroadcastObject => Kind::BroadcastObject { root: root()? },
        Function::AllgatherObject => Kind::AllgatherObject,
        Function::Send => arguments
            .address(Param::Dst, size)
            .map(|(to, tag)| Kind::Send { to, tag })?,
        Function::Recv | Function::Sendrecv => arguments
            .address(Param::Src, size)
            .map(|(from, tag)| Kind::Recv { from, tag })?,
        Function::Split => Kind::Split {
            color: arguments
                .get(Param::Color)
                .map(|_| number(Param::Color))
                .transpose()?,
            key: number(Param::Key)?,
        },
        Function::Dup => Kind::Dup,
    })
}

#[inline(always)]
fn prepare(
    communicator: &Communicator,
    function: Function,
    arguments: &Arguments<'_, '_>,
    plan: &mut Plan,
) -> PyResult<Ready> {
    arguments.check()?;
    let (rank, size) = (communicator.rank(), communicator.size());
    let mut call = Call::new(kind_of(function, arguments, size)?);
    let x = || arguments.get_or_none(Param::X);
    match call.kind {
        Kind::Allreduce { .. } => call.algorithm = arguments.algorithm(&Algorithm::ALLREDUCE)?,
        Kind::Broadcast { .. } => call.algorithm = arguments.algorithm(&Algorithm::BROADCAST)?,
        Kind::Alltoall => {
            if let Some(splits) = arguments.splits()? {
                call.extras.get_or_insert_default().splits = Some(splits);
            }
        }
        _ => (),
    }
    match function {
        Function::Barrier | Function::Split | Function::Dup => (),
        Function::AllreduceInPlace | Function::BroadcastInPlace => plan.update(&mut call, x())?,
        Function::BroadcastObject | Function::AllgatherObject => {
            plan.pickle(&mut call, arguments.get_or_none(Param::Obj), rank)?
        }
        Function::Send => plan.read(&mut call, &x())?,
        Function::Recv | Function::Sendrecv => {
            plan.fill(&mut call, arguments.get_or_none(Param::Out))?
        }
        _ => plan.transform(
            &mut call,
            x(),
            arguments.get(Param::Out).as_deref(),
            rank,
            size,
        )?,
    }
    let mut bytes = call.bytes();
    let mut companion = None;
    if function == Function::Sendrecv {
        let mut send = Call::new(kind_of(Function::Send, arguments, size)?);
        plan.read(&mut send, &x())?;
        bytes = bytes.max(send.bytes());
        let shared = |input: &Tensor| call.outputs.iter().any(|output| output.overlaps(input));
        let snapshot = send.inputs.iter().any(shared);
        companion = Some(Box::new(
            communicator.prepare(send, snapshot).map_err(raise)?,
        ));
    }
    let is_async = arguments.is_async()?;
    if is_async {
        plan.pin_storage(arguments.py)?;
        communicator.start_progress().map_err(raise)?;
    }
    let call = communicator.prepare(call, false).map_err(raise)?;
    Ok(Ready {
        call,
        companion,
        bytes,
        is_async,
    })
}

/// Takes the turn of a call that this rank refuses.
#[cold]
fn reject(
    communicator: &Arc<Communicator>,
    function: Function,
    arguments: &Arguments<'_, '_>,
    error: PyErr,
) -> PyErr {
    let reason = format!("{} rejected its arguments: {error}", arguments.name());
    let messages: &[_] = match function {
        Function::Send | Function::Recv => &[function],
        Function::Sendrecv => &[Function::Send, Function::Recv],
        _ => &[Function::Barrier],
    };
    // A message with no valid peer and tag has no turn to take.
    for kind in messages
        .iter()
        .filter_map(|&half| kind_of(half, arguments, communicator.size()).ok())
    {
        communicator.reject(kind, &reason);
    }
    error
}
