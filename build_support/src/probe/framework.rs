//! The CUDA framework in the environment that alcoll is being installed into.

use std::fmt;
use std::path::PathBuf;

use serde::Deserialize;

use super::environments::python;
use super::survey::Survey;

/// The build backend must know the same before it can compile this crate, so the two share it.
const FINDER: &str = include_str!("../../pep517/alcoll_target.py");

/// A CUDA build of torch, JAX, CuPy or TensorFlow. It prints as `torch 2.6.0 for CUDA 12`.
#[derive(Clone, Debug, Deserialize)]
pub struct Framework {
    /// Its name.
    pub name: String,
    /// Its version.
    pub version: String,
    /// The major version of its CUDA.
    pub cuda: u32,
    /// The folder of packages that holds it.
    pub site: PathBuf,
    /// The home of the environment's NCCL wheel, if that is for the same CUDA.
    pub nccl: Option<PathBuf>,
}

impl fmt::Display for Framework {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} for CUDA {}", self.name, self.version, self.cuda)
    }
}

pub(super) fn probe(survey: &Survey) -> Option<Framework> {
    // -P keeps the current folder off `sys.path`.
    let report = survey.run(&python(survey)?, &["-P", "-c", FINDER]).ok()?;
    // A site's start-up code may print first.
    serde_json::from_str(report.lines().last()?).ok()?
}
