//! The package managers that a remedy can use, and what the target environment has from them.

use std::path::PathBuf;

use super::environments::Environments;
use super::intel_wheels::{self, IntelWheels};
use super::survey::Survey;

/// For each distribution: its installer, and its names of the C and the C++ compiler.
const MANAGERS: [(&str, &str, [&str; 2]); 3] = [
    ("apt-get", "install -y", ["gcc", "g++"]),
    ("dnf", "install -y", ["gcc", "gcc-c++"]),
    ("zypper", "install -y", ["gcc", "gcc-c++"]),
];

/// What a remedy must know so as to work here, and to overwrite nothing.
#[derive(Clone, Debug)]
pub struct Packages {
    /// The command that installs the distribution's C compiler.
    pub install_c: String,
    /// The same for C++.
    pub install_cxx: String,
    /// The major version of CUDA of an installed NCCL wheel. Those of two share their files.
    pub nccl_wheel: Option<u32>,
    /// The launcher that a wheel of MPI would hide.
    pub mpiexec: Option<PathBuf>,
    /// Intel's wheels.
    pub intel: IntelWheels,
    /// The program that installs from conda-forge.
    pub conda: &'static str,
}

pub(super) fn probe(survey: &Survey, envs: &Environments) -> Packages {
    let has = |program: &str| !survey.which(program).is_empty();
    let found = MANAGERS.iter().find(|(program, ..)| has(program));
    let (program, verb, compilers) = found.unwrap_or(&MANAGERS[0]);
    let sudo = if has("sudo") { "sudo " } else { "" };
    let [install_c, install_cxx] = compilers.map(|name| format!("{sudo}{program} {verb} {name}"));

    let is_lasting =
        |site: &&super::Place| !envs.temporary.iter().any(|e| site.path.starts_with(e));
    let mut wheels = (envs.sites.iter().filter(is_lasting))
        .flat_map(|site| survey.versions(site, "nvidia_nccl_cu"));
    Packages {
        install_c,
        install_cxx,
        intel: intel_wheels::probe(survey, envs),
        conda: (["conda", "mamba", "micromamba"]
            .into_iter()
            .find(|it| has(it)))
        .unwrap_or("conda"),
        nccl_wheel: wheels.next().map(|(cuda, _)| cuda.major()),
        mpiexec: survey.which("mpiexec").into_iter().next(),
    }
}
