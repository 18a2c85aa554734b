//! What the machine has. Probes report every installation that they find and choose none.

mod compilers;
mod cray;
mod cuda;
mod driver;
mod environments;
mod framework;
mod header;
mod intel_wheels;
mod library;
mod mkl;
mod modules;
mod mpi;
mod nccl;
mod nvrtc;
mod oneapi;
mod packages;
mod survey;
mod wrapper;

use std::path::{Path, PathBuf};

pub use compilers::Compilers;
pub use cuda::{KernelCompiler, Toolkit};
pub use driver::Driver;
pub use framework::Framework;
pub use library::SharedLibrary;
pub use mkl::Mkl;
pub(crate) use mpi::NO_MPI_HEADER;
pub use mpi::{Mpi, MpiFamily};
pub use nccl::{Nccl, NcclBuild};
pub use oneapi::{OneCcl, SyclCompiler};
pub use packages::Packages;

use crate::host::Confined;
use crate::plan::Consulted;
use crate::settings::Want;
use crate::{Host, Settings};
use environments::Environments;
use survey::Survey;

/// What the probes found. Each list is in order of preference.
#[derive(Clone, Debug)]
pub struct Facts {
    /// The CUDA framework of the target environment.
    pub framework: Option<Framework>,
    /// CUDA toolkits.
    pub cuda: Vec<Finding<Toolkit>>,
    /// NVIDIA's driver, and the stubs that pass for it.
    pub driver: Driver,
    /// Installations of NCCL.
    pub nccl: Vec<Finding<Nccl>>,
    /// Installations of MPI.
    pub mpi: Vec<Finding<Mpi>>,
    /// Intel's compilers.
    pub sycl: Vec<Finding<SyclCompiler>>,
    /// Installations of oneCCL.
    pub oneccl: Vec<Finding<OneCcl>>,
    /// Installations of oneMKL.
    pub mkl: Vec<Finding<Mkl>>,
    /// The compilers that the installations above call for.
    pub compilers: Compilers,
    /// What remedies must go by.
    pub packages: Packages,
    /// Folders that the dynamic loader searches by itself.
    pub system_lib_dirs: Vec<PathBuf>,
    /// Build environments, which the installer removes after the build.
    pub temporary: Vec<PathBuf>,
    /// What the probes read.
    pub consulted: Consulted,
}

/// A path worth looking at.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    /// The path, or a name that could not be turned into one.
    pub path: PathBuf,
    /// What pointed there.
    pub origin: String,
}

impl Place {
    fn new(path: impl Into<PathBuf>, origin: impl Into<String>) -> Self {
        let (path, origin) = (path.into(), origin.into());
        Self { path, origin }
    }

    fn join(&self, path: &str) -> Self {
        Self::new(self.path.join(path), &self.origin)
    }

    fn holds<T>(self, found: Result<T, Rejection>) -> Finding<T> {
        Finding { place: self, found }
    }
}

/// What one place holds.
#[derive(Clone, Debug)]
pub struct Finding<T> {
    /// Where the probe looked.
    pub place: Place,
    /// The installation, or why there is none.
    pub found: Result<T, Rejection>,
}

/// Why a place holds no usable installation.
#[derive(Clone, Debug, PartialEq)]
pub enum Rejection {
    /// There is no trace of one.
    Absent,
    /// There is one, with this fault.
    Faulty(String),
}

impl<T: Into<String>> From<T> for Rejection {
    fn from(fault: T) -> Self {
        Self::Faulty(fault.into())
    }
}

/// The sound installations among `findings`.
pub fn usable<T>(findings: &[Finding<T>]) -> impl Iterator<Item = &T> {
    findings.iter().filter_map(|one| one.found.as_ref().ok())
}

/// Drops each finding that repeats an earlier one: the same place, or an installation that has the
/// same `key`.
fn distinct<T, K: PartialEq>(findings: Vec<Finding<T>>, key: impl Fn(&T) -> K) -> Vec<Finding<T>> {
    let mut kept: Vec<Finding<T>> = Vec::new();
    for new in findings {
        let repeats = |old: &Finding<T>| match (&old.found, &new.found) {
            (Ok(old), Ok(new)) => key(old) == key(new),
            (Err(a), Err(b)) => a == b && old.place.path == new.place.path,
            _ => false,
        };
        if !kept.iter().any(repeats) {
            kept.push(new);
        }
    }
    kept
}

/// Looks for every component that is not turned off.
pub fn probe(host: &dyn Host, settings: &Settings) -> Facts {
    fn any<T>(findings: &[Finding<T>]) -> bool {
        usable(findings).next().is_some()
    }

    // Compilers and Python are tools of the build, and may be anywhere.
    let tools = &Survey::new(host);
    let listed = settings.prefixes.as_ref();
    let confined = listed.map(|prefixes| Confined::new(host, &prefixes.value));
    let survey = &Survey::new(confined.as_ref().map_or(host, |confined| confined));
    let scope = Scope(confined.as_ref());

    let envs = &Environments::find(tools, listed);
    let framework = match settings.cuda {
        Want::Off => None,
        _ => framework::probe(tools).filter(|framework| scope.holds(&framework.site)),
    };
    let cuda = scope.search(&settings.cuda, || cuda::probe(survey, envs, settings));
    let nccl = scope.search(&settings.nccl, || {
        nccl::probe(survey, envs, settings, &cuda, framework.as_ref())
    });
    let mpi = scope.search(&settings.mpi, || mpi::probe(survey, envs, settings));
    let sycl = scope.search(&settings.sycl, || oneapi::compilers(survey, envs));
    let oneccl = scope.search(&settings.oneccl, || {
        oneapi::oneccl(survey, envs, settings, &sycl)
    });
    let needs = compilers::Needs {
        c: any(&mpi) || any(&oneccl),
        cxx: any(&cuda) || any(&oneccl),
        cmake: any(&sycl) || any(&oneccl),
    };
    Facts {
        compilers: compilers::probe(tools, envs, &cuda, needs),
        driver: driver::probe(survey, &cuda),
        mkl: scope.search(&Want::Auto, || mkl::probe(survey, envs)),
        packages: packages::probe(tools, envs),
        system_lib_dirs: survey.system_lib_dirs(),
        temporary: envs.temporary.clone(),
        consulted: survey.consulted().and(tools.consulted()),
        framework,
        cuda,
        nccl,
        mpi,
        sycl,
        oneccl,
    }
}

/// The part of the machine in which vendor libraries count.
struct Scope<'a>(Option<&'a Confined<'a>>);

impl Scope<'_> {
    fn holds(&self, path: &Path) -> bool {
        self.0.is_none_or(|confined| confined.holds(path))
    }

    /// The findings that are worth a report.
    fn search<T>(&self, want: &Want, probe: impl FnOnce() -> Vec<Finding<T>>) -> Vec<Finding<T>> {
        if *want == Want::Off {
            return Vec::new();
        }
        let mut findings = probe();
        findings.retain(|Finding { place, found }| {
            !matches!(found, Err(Rejection::Absent))
                || self.holds(&place.path) && !modules::is_guess(place)
        });
        findings
    }
}
