//! What the torch.distributed backend needs beyond the public calls.

use std::time::Duration;

use alcoll_core::{Call, Device, Error, ErrorKind, Kind, Outcome, Settings, timeout_from_seconds};
use alcoll_device::{agree_on_batches, bound_device, is_idle, uses_nccl};
use alcoll_launch::{Identity, Launcher};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::call;
use crate::device::Ready;
use crate::errors::{interruptibly, raise, raise_after_wait};
use crate::intake::{Access, Plan};
use crate::session::{self, PyCommunicator};
use crate::state::STATE;

fn duration(seconds: f64) -> PyResult<Duration> {
    timeout_from_seconds(seconds).ok_or_else(|| {
        PyValueError::new_err(format!(
            "a group's timeout must be positive, not {seconds} s"
        ))
    })
}

/// The functions behind torch.distributed's process groups.
#[pyclass(frozen, module = "alcoll._native")]
pub struct Groups;

#[pymethods]
impl Groups {
    /// The world, if this process has joined it.
    #[staticmethod]
    fn running(py: Python<'_>) -> PyResult<Option<Py<PyCommunicator>>> {
        let joined = STATE.runtime.with_job(|_| ());
        joined.map(|()| session::world(py)).transpose()
    }

    /// What ALCOLL_TIMEOUT says, in seconds.
    #[staticmethod]
    fn default_timeout() -> PyResult<f64> {
        let settings = Settings::from_environment(0).map_err(raise)?;
        Ok(settings.timeout.as_secs_f64())
    }

    /// Makes the rank, size, local rank, local size and job key count in place of the launcher's.
    #[staticmethod]
    fn adopt(place: Option<(usize, usize, usize, usize, String)>) {
        STATE.runtime.adopt(
            place.map(|(rank, size, local_rank, local_size, job)| Identity {
                launcher: Launcher::ByHand,
                rank,
                size,
                local_rank,
                local_size,
                job,
            }),
        );
    }

    /// A communicator that only `members` make. `key` is the same on them, and new each time.
    #[staticmethod]
    fn subgroup(
        py: Python<'_>,
        parent: &PyCommunicator,
        members: Vec<usize>,
        key: &str,
        name: String,
        timeout: f64,
    ) -> PyResult<PyCommunicator> {
        let parent = parent.inner()?;
        let task = parent
            .subgroup(members, key, name, duration(timeout)?)
            .map_err(raise)?;
        match interruptibly(py, |interrupt| task.finish(interrupt))? {
            Ok(Outcome::Communicator(made)) => Ok(PyCommunicator::new(made, true)),
            Ok(_) => unreachable!("a subgroup gives a communicator"),
            Err(error) => Err(raise_after_wait(py, error)),
        }
    }

    /// Changes how long a call on this communicator alone may stand still.
    #[staticmethod]
    fn set_timeout(comm: &PyCommunicator, timeout: f64) -> PyResult<()> {
        comm.inner()?.set_timeout(duration(timeout)?);
        Ok(())
    }

    /// Takes the turn of a collective that this rank refuses.
    #[staticmethod]
    fn reject(comm: &PyCommunicator, reason: &str) -> PyResult<()> {
        comm.usable()?.reject(Kind::Barrier, reason);
        Ok(())
    }

    /// Ends the communicator and the calls in flight, here and on its other ranks.
    #[staticmethod]
    fn abort(comm: &PyCommunicator) {
        // A forked child shares the rank's memory, but must not speak for it.
        let is_not_ours = |error: Error| error.kind() == ErrorKind::Unusable;
        if let Ok(comm) = comm.inner()
            && !comm.check_usable().is_err_and(is_not_ours)
        {
            let text = format!("{} aborted the group.", comm.name_ranks(&[comm.rank()]));
            comm.end(Error::new(ErrorKind::Backend, text));
            comm.mark_told();
        }
    }

    /// Whether collectives on a device run on NCCL. None before the first.
    #[staticmethod]
    fn uses_nccl(comm: &PyCommunicator) -> PyResult<Option<bool>> {
        Ok(uses_nccl(&*comm.inner()?))
    }

    /// The index of the device that the communicator has been used with.
    #[staticmethod]
    fn device_index(comm: &PyCommunicator) -> PyResult<Option<i32>> {
        Ok(bound_device(&*comm.inner()?).map(Device::index))
    }

    /// Whether the device is through with all collectives. Raises what has ended the communicator.
    #[staticmethod]
    fn is_idle(comm: &PyCommunicator) -> PyResult<bool> {
        Ok(is_idle(&comm.usable()?))
    }

    /// Whether this rank has called a collective on the communicator.
    #[staticmethod]
    fn has_made_collective(comm: &PyCommunicator) -> PyResult<bool> {
        Ok(comm.inner()?.collectives_made() > 0)
    }

    /// Comes before the first CUDA message with each of these other ranks. Tells for each whether
    /// it too starts with a batch.
    #[staticmethod]
    fn agree_on_batches(
        py: Python<'_>,
        comm: &PyCommunicator,
        peers: Vec<usize>,
        batches: bool,
    ) -> PyResult<Vec<bool>> {
        let comm = comm.usable()?;
        interruptibly(py, |interrupt| {
            agree_on_batches(&comm, &peers, batches, interrupt)
        })?
        .map_err(|error| raise_after_wait(py, error))
    }

    /// Starts messages with other ranks as one group, on a communicator that uses NCCL. Each is a
    /// CUDA tensor, whether it is sent, its peer and its tag.
    #[staticmethod]
    fn batch<'py>(
        py: Python<'py>,
        comm: &PyCommunicator,
        messages: Vec<(Bound<'py, PyAny>, bool, usize, u32)>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let comm = comm.usable()?;
        let is_peer = |peer: usize| peer < comm.size() && peer != comm.rank();
        if messages.is_empty()
            || uses_nccl(&comm) != Some(true)
            || !messages.iter().all(|message| is_peer(message.2))
        {
            return Err(PyValueError::new_err(
                "a batch needs messages with other ranks, on NCCL",
            ));
        }
        let kind_of = |&(_, sends, peer, tag): &(_, bool, usize, u32)| match (sends, tag.into()) {
            (true, tag) => Kind::Send { to: peer, tag },
            (false, tag) => Kind::Recv { from: peer, tag },
        };
        let mut plan = Plan::default();
        let describe = |message: &(Bound<'py, PyAny>, _, _, _)| {
            let mut call = Call::new(kind_of(message));
            let taken = match message {
                (tensor, true, ..) => plan.read(&mut call, tensor),
                (tensor, false, ..) => plan.write(&mut call, tensor.clone(), Access::Write),
            };
            taken.map(|()| call).map_err(|it| it.into_error("a batch"))
        };
        let calls = messages.iter().map(describe).collect::<PyResult<_>>();
        let ready = calls.and_then(|calls| Ready::batch(py, &comm, &plan, calls));
        let ready = ready.inspect_err(|error| {
            let reason = format!("batch_isend_irecv rejected its arguments: {error}");
            messages
                .iter()
                .for_each(|message| comm.reject(kind_of(message), &reason));
        })?;
        call::launch(py, &comm, ready, plan, "batch_isend_irecv")
    }

    /// The first of `ranks` with a message of this tag that no receive has asked for.
    #[staticmethod]
    fn find_sender(comm: &PyCommunicator, ranks: Vec<usize>, tag: u64) -> PyResult<Option<usize>> {
        comm.inner()?.find_sender(&ranks, tag).map_err(raise)
    }
}
