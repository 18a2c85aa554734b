//! `regroup`, and what `alcoll.elastic` needs of the job.

use alcoll_runtime::Job;
use pyo3::prelude::*;

use super::{duration, with_runtime};
use crate::state::STATE;

/// What a regroup has changed. It is the same on every rank.
#[pyclass(frozen, eq, get_all, module = "alcoll")]
#[derive(PartialEq)]
pub struct Change {
    /// The old ranks that are gone, sorted.
    lost: Vec<usize>,
    /// The new ranks of the processes that were admitted.
    joined: Vec<usize>,
    /// How many regroups the job has had.
    epoch: u64,
}

impl Change {
    fn of(job: &Job) -> Self {
        Self {
            lost: job.change.lost.clone(),
            joined: job.change.joined.clone(),
            epoch: job.change.epoch,
        }
    }
}

#[pymethods]
impl Change {
    fn __repr__(&self) -> String {
        let Self {
            lost,
            joined,
            epoch,
        } = self;
        format!("<alcoll.Change: lost {lost:?}, joined {joined:?}, epoch {epoch}>")
    }
}

/// Go on with the ranks that are left, in their old order. All of them call it.
///
/// Older communicators stay failed. `timeout` is how many seconds a rank that is alive may take to
/// come, in place of the job's timeout. A rank that cannot go on gets `RegroupError`.
#[pyfunction]
#[pyo3(signature = (timeout=None))]
pub fn regroup(py: Python<'_>, timeout: Option<f64>) -> PyResult<Change> {
    let timeout = timeout.map(duration).transpose()?;
    with_runtime(py, |runtime, python| runtime.regroup(python, timeout)).map(|it| Change::of(&it))
}

/// `regroup`, which also takes in the newcomers that are waiting. A newcomer waits for that.
#[pyfunction]
pub fn admit(py: Python<'_>) -> PyResult<Change> {
    with_runtime(py, |runtime, python| runtime.admit(python)).map(|it| Change::of(&it))
}

/// How many regroups the job has had. Joins nothing.
#[pyfunction]
pub fn epoch() -> u64 {
    STATE.runtime.epoch()
}

/// Whether this process was started into a running job, and has yet to be admitted.
#[pyfunction]
pub fn is_newcomer(py: Python<'_>) -> PyResult<bool> {
    with_runtime(py, |runtime, python| runtime.is_newcomer(python))
}

/// Whether newcomers are waiting, and whether this rank is asked to retire.
#[pyfunction]
pub fn elastic_news(py: Python<'_>) -> PyResult<(bool, bool)> {
    let notices = with_runtime(py, |runtime, python| runtime.notices(python))?;
    Ok((!notices.waiting.is_empty(), notices.is_retiring))
}

/// The fewest ranks that the job may train with.
#[pyfunction]
pub fn min_ranks(py: Python<'_>) -> PyResult<usize> {
    with_runtime(py, |runtime, python| runtime.min_ranks(python))
}
