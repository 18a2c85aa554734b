//! Blocking calls on single dense NumPy arrays, and barriers. A small one gets a [`Plan`], which would
//! cost a third of its time, only if a peer is late. Whatever is amiss is left for the long way
//! to name, so nothing is declined once a call has been attempted.

use std::sync::Arc;

use alcoll_core::{
    Attempt, Call, Communicator, Kind, Outcome, Prepared, Tensors, Turn, prefer_huge_pages,
};
use pyo3::prelude::*;

use super::{SMALL, attempt, finish};
use crate::arguments::{Arguments, Param, SEND};
use crate::intake::{Plan, numpy, recipe};
use crate::state::{orphans, tracing};

type Given<'py> = PyResult<Bound<'py, PyAny>>;

#[inline(always)]
pub fn call<'py>(
    communicator: &Arc<Communicator>,
    arguments: &Arguments<'_, 'py>,
) -> Option<Given<'py>> {
    let (py, signature) = (arguments.py, arguments.signature);
    let (rank, size) = (communicator.rank(), communicator.size());
    if !(tracing::is_quiet() && arguments.lacks([Param::Algorithm, Param::AsyncOp, Param::Splits]))
    {
        return None;
    }
    let (x, out) = (arguments.get(Param::X), arguments.get(Param::Out));
    let mut call = Call::unboxed(arguments.kind(signature.kind, size).ok()?);
    let mut send = None;
    // Absent if the exchange is to make it.
    let result = match call.kind {
        Kind::Barrier => Some(py.None().into_bound(py)),
        Kind::Send { .. } => {
            put(&mut call.inputs, x.as_deref()?, false)?;
            Some(py.None().into_bound(py))
        }
        Kind::Recv { .. } => {
            let result = write(&mut call, out.as_deref()?)?;
            if signature.sends() {
                let send = send.insert(Call::unboxed(arguments.kind(SEND, size).ok()?));
                put(&mut send.inputs, x.as_deref()?, false)?;
                if send.reads_from(&call) || send.bytes().max(call.bytes()) > SMALL {
                    return None;
                }
            }
            Some(result)
        }
        Kind::Split { .. } | Kind::Dup | Kind::BroadcastObject { .. } | Kind::AllgatherObject => {
            return None;
        }
        _ if signature.is_in_place() => {
            let result = write(&mut call, x.as_deref()?)?;
            put(&mut call.inputs, &result, false)?;
            Some(result)
        }
        Kind::Scatter { root } if root != rank && x.is_none() => {
            Some(write(&mut call, out.as_deref()?)?)
        }
        kind => {
            let x = x.as_deref()?;
            put(&mut call.inputs, x, false)?;
            if kind == (Kind::Scatter { root: rank }) {
                call.extras.get_or_insert_default().recipe = recipe::of_array(&call.inputs[0])?;
            }
            match out {
                _ if !kind.has_result(rank) => Some(py.None().into_bound(py)),
                Some(out) => Some(write(&mut call, &out)?),
                None if kind.is_exchange() => None,
                None => {
                    let input = &call.inputs[0];
                    let shape = kind.result_shape(input, rank, size);
                    let bytes = shape.first().unwrap_or(&1) * input.row_bytes();
                    let (result, output) = numpy::empty(&numpy::dtype(x)?, &shape, bytes).ok()?;
                    prefer_huge_pages(output.data(), output.bytes());
                    call.outputs.push(output);
                    Some(result)
                }
            }
        }
    };
    if !call.is_plain() || call.check(rank, size).is_err() {
        return None;
    }
    if let Some(send) = &send
        && let Attempt::Pending(_) = attempt(py, communicator, send)
    {
        // A message has taken no turn yet.
        return None;
    }
    let attempted = match call.bytes() {
        ..=SMALL => attempt(py, communicator, &call),
        _ => Attempt::Pending(Turn::default()),
    };
    Some(match (attempted, result) {
        (Attempt::Done(_), Some(result)) => {
            orphans::reap(py);
            Ok(result)
        }
        (Attempt::Done(outcome), None) => give_rows(arguments, outcome),
        (Attempt::Pending(turn), result) => resume(communicator, arguments, call, turn, result),
    })
}

#[inline(always)]
fn put(tensors: &mut Tensors, array: &Bound<'_, PyAny>, writes: bool) -> Option<()> {
    numpy::known(array)?.put_plain(array, writes, tensors)
}

#[inline(always)]
fn write<'py>(call: &mut Call, out: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    put(&mut call.outputs, out, true)?;
    call.writes_given = true;
    Some(out.clone())
}

#[inline(never)]
fn give_rows<'py>(arguments: &Arguments<'_, 'py>, outcome: Outcome) -> Given<'py> {
    orphans::reap(arguments.py);
    Plan::for_array(arguments.get_or_none(Param::X), None, false).finish(arguments.py, outcome)
}

#[inline(never)]
fn resume<'py>(
    communicator: &Arc<Communicator>,
    arguments: &Arguments<'_, 'py>,
    call: Call,
    turn: Turn,
    result: Option<Bound<'py, PyAny>>,
) -> Given<'py> {
    let plan = Plan::for_array(arguments.get_or_none(Param::X), result, call.writes_given);
    let is_small = call.bytes() <= SMALL;
    let task = communicator.resume(Prepared::plain(Box::new(call)), turn);
    finish(arguments.py, task, None, plan, is_small)
}
