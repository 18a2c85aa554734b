//! Installations of MPI, told apart by their headers.

use std::path::{Path, PathBuf};

use super::environments::Environments;
use super::survey::{Survey, file_name, parent, prefix_of};
use super::{
    Finding, Place, Rejection, SharedLibrary, cray, cuda, distinct, header, library, modules,
    oneapi, wrapper,
};
use crate::host::SearchPaths;
use crate::{Settings, Version};

/// Debian's `mpicc` is one of the other two, as the administrator chose.
const WRAPPERS: [&str; 3] = ["mpicc", "mpicc.openmpi", "mpicc.mpich"];
const PACKAGES: [&str; 4] = ["ompi-c", "mpich", "impi", "mvapich2"];
const SYSTEM_PREFIXES: [&str; 7] = [
    "/usr/local",
    "/usr",
    "/usr/lib64/openmpi",
    "/usr/lib64/mpich",
    "/usr/local/mpi",
    "/opt/hpcx/ompi",
    "/opt/amazon/openmpi",
];

const STANDARD: &str = "standard ABI";

/// The macro by which each descendant of MPICH gives its own version. All define MPICH's too.
const MPICH_FAMILY: [(&str, &str); 5] = [
    ("I_MPI_VERSION", "Intel MPI"),
    ("CRAY_MPICH_VERSION", "Cray MPICH"),
    ("MVAPICH_VERSION", "MVAPICH"),
    ("MVAPICH2_VERSION", "MVAPICH"),
    ("MPICH_VERSION", "MPICH"),
];

/// How the fault of a run-time package ends. The build backend looks for it too.
pub(crate) const NO_MPI_HEADER: &str = "but no mpi.h";

/// The first release of the standard with non-blocking collectives.
const OLDEST: u32 = 3;

/// Implementations that share an ABI, so that one plugin serves them all.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MpiFamily {
    /// MPICH, Intel MPI, MVAPICH and Cray MPICH.
    Mpich,
    /// Open MPI 3 and later.
    OpenMpi,
    /// Any `libmpi_abi`, which has the ABI that MPI 5 defines.
    Standard,
}

/// A header of MPI and the shared library that goes with it.
#[derive(Clone, Debug)]
pub struct Mpi {
    /// Its ABI.
    pub family: MpiFamily,
    /// The implementation, such as `Intel MPI`.
    pub vendor: &'static str,
    /// The implementation's version.
    pub version: String,
    /// The folder of `mpi.h`.
    pub include: PathBuf,
    /// The library.
    pub library: SharedLibrary,
}

pub(super) fn probe(
    survey: &Survey,
    envs: &Environments,
    settings: &Settings,
) -> Vec<Finding<Mpi>> {
    let at_prefix = |place: Place| from_prefix(survey, place);
    let findings = if let Some(homes) = &settings.mpi_homes {
        let places = homes
            .value
            .iter()
            .map(|home| Place::new(home, homes.variable));
        places.flat_map(at_prefix).collect()
    } else if let Some(mpicc) = &settings.mpicc {
        let found = survey.command(&mpicc.value, &[]).ok_or(Rejection::Absent);
        let found = found.and_then(|(path, _)| from_wrapper(survey, &path));
        vec![Place::new(&mpicc.value, mpicc.variable).holds(found)]
    } else {
        search(survey, envs)
    };
    let with_standard_abi = |finding: Finding<Mpi>| {
        let second = (finding.found.as_ref().ok()).and_then(|mpi| standard_abi(survey, mpi));
        let second = second.map(|mpi| finding.place.clone().holds(Ok(mpi)));
        [finding].into_iter().chain(second)
    };
    let findings = findings.into_iter().flat_map(with_standard_abi).collect();
    distinct(findings, |mpi| survey.resolve(&mpi.library.path))
}

/// The library with the standard ABI that an installation has beside its own.
fn standard_abi(survey: &Survey, own: &Mpi) -> Option<Mpi> {
    // MPICH's, which its mpi.h includes on request, and Open MPI's.
    let names = ["mpi_abi.h", "standard_abi/mpi.h"];
    let mut headers = names.into_iter().map(|name| own.include.join(name));
    let path = headers.find(|path| survey.host.is_file(path))?;
    let dirs = [own.library.dir().to_owned()];
    Some(Mpi {
        family: MpiFamily::Standard,
        vendor: STANDARD,
        version: abi_version(&survey.read(&path)?)?,
        include: parent(&path).to_owned(),
        library: find_library(survey, &dirs, MpiFamily::Standard).ok()??,
    })
}

/// MPICH 4 has a draft of the ABI, with other constants.
fn abi_version(text: &str) -> Option<String> {
    let is_final = header::version(text, &["MPI_VERSION"])?.major() >= 5;
    let version = header::version(text, &["MPI_ABI_VERSION", "MPI_ABI_SUBVERSION"])?;
    (is_final && version.major() == 1).then(|| version.to_string())
}

fn search(survey: &Survey, envs: &Environments) -> Vec<Finding<Mpi>> {
    let at_prefix = |place: Place| from_prefix(survey, place);
    let hints = survey.places(&["MPI_HOME", "MPI_ROOT", "I_MPI_ROOT", "CRAY_MPICH_DIR"]);
    let mut findings: Vec<_> = hints.into_iter().flat_map(at_prefix).collect();

    let mut wrappers: Vec<PathBuf> = WRAPPERS.iter().flat_map(|w| survey.which(w)).collect();
    wrappers.dedup_by_key(|path| survey.resolve(parent(path)).join(file_name(path)));
    wrappers.extend(cray::wrapper(survey));
    if wrappers.is_empty() {
        findings.push(Place::new("mpicc", "PATH").holds(Err(Rejection::Absent)));
    }
    for path in wrappers {
        findings.push(Place::new(&path, "PATH").holds(from_wrapper(survey, &path)));
    }
    findings.extend(envs.prefixes.iter().cloned().flat_map(at_prefix));
    // An MPI that is installed only for running jobs has no wrapper.
    let launchers = survey.which("mpiexec").into_iter();
    let homes = launchers.map(|path| Place::new(prefix_of(&survey.resolve(&path)), "PATH"));
    findings.extend(homes.flat_map(at_prefix));
    let (place, paths) = modules::search_paths(survey);
    if let Ok(found) = inspect(survey, &paths) {
        findings.push(place.holds(Ok(found)));
    }
    for package in PACKAGES {
        let found = survey.pkg_config(package).ok_or(Rejection::Absent);
        let found = found.and_then(|mut paths| {
            paths.lib.extend(survey.system_lib_dirs());
            inspect(survey, &paths)
        });
        findings.push(Place::new(package, "pkg-config").holds(found));
    }
    let system = SYSTEM_PREFIXES.map(|path| Place::new(path, "system"));
    findings.extend(system.into_iter().flat_map(at_prefix));
    let sdks = cuda::hpc_sdks(survey).into_iter();
    findings.extend(sdks.flat_map(|sdk| at_prefix(sdk.join("comm_libs/mpi"))));
    findings.extend(
        oneapi::installed(survey, "mpi")
            .into_iter()
            .flat_map(at_prefix),
    );
    findings
}

/// Every MPI under one prefix. Debian puts both families in `/usr`.
fn from_prefix(survey: &Survey, place: Place) -> Vec<Finding<Mpi>> {
    let (prefix, multiarch) = (&place.path, survey.multiarch());
    // Intel MPI used `lib/release` until 2021.10, and Cray's `lib` has names per compiler.
    let mut lib = vec![prefix.join("lib/release"), prefix.join("lib-abi-mpich")];
    lib.extend(survey.lib_dirs(prefix));
    let includes = [
        prefix.join("include"),
        prefix.join(format!("lib/{multiarch}/openmpi/include")),
        prefix.join(format!("include/{multiarch}/mpich")),
    ];
    let mut found: Vec<_> = (includes.into_iter())
        .filter(|dir| survey.host.is_file(&dir.join("mpi.h")))
        .map(|dir| {
            let (include, lib) = (vec![dir], lib.clone());
            inspect(survey, &SearchPaths { include, lib })
        })
        .collect();
    if found.is_empty() {
        let include = Vec::new();
        let runtime = inspect(survey, &SearchPaths { include, lib });
        // Fedora keeps the headers elsewhere, and only the wrapper knows where.
        let wrapper = survey.file_in(&[prefix.join("bin")], "mpicc");
        found.push(match wrapper.map(|path| from_wrapper(survey, &path)) {
            Some(found) if found.is_ok() || matches!(runtime, Err(Rejection::Absent)) => found,
            _ => runtime,
        });
    }
    found
        .into_iter()
        .map(|one| place.clone().holds(one))
        .collect()
}

fn from_wrapper(survey: &Survey, path: &Path) -> Result<Mpi, Rejection> {
    match inspect(survey, &wrapper::search_paths(survey, path)?) {
        Err(Rejection::Absent) => Err("the wrapper names no folder that has mpi.h".into()),
        found => found,
    }
}

fn inspect(survey: &Survey, paths: &SearchPaths) -> Result<Mpi, Rejection> {
    let Some(path) = survey.file_in(&paths.include, "mpi.h") else {
        let mut families = [MpiFamily::OpenMpi, MpiFamily::Mpich].into_iter();
        return Err(
            match families.find_map(|f| find_library(survey, &paths.lib, f).ok()?) {
                Some(library) => format!("it has {} {NO_MPI_HEADER}", library.soname).into(),
                None => Rejection::Absent,
            },
        );
    };
    let include = parent(&path);
    let mut text = survey.read(&path).unwrap_or_default();
    text += &survey
        .read(&include.join("cray_version.h"))
        .unwrap_or_default();
    let (family, vendor, version) =
        identify(&text).ok_or("its mpi.h has neither MPICH's ABI, Open MPI's nor MPI 5's")?;
    let standard = header::version(&text, &["MPI_VERSION"]).map(|version| version.major());
    if let Some(old) = standard.filter(|&standard| standard < OLDEST) {
        return Err(format!("{vendor} {version} has MPI {old}, not {OLDEST} or later").into());
    }
    let library = find_library(survey, &paths.lib, family)?.ok_or(format!(
        "it has the mpi.h of {vendor} {version} but no shared library of that ABI"
    ))?;
    Ok(Mpi {
        family,
        vendor,
        version,
        include: include.to_owned(),
        library,
    })
}

fn identify(text: &str) -> Option<(MpiFamily, &'static str, String)> {
    let parts = [
        "OMPI_MAJOR_VERSION",
        "OMPI_MINOR_VERSION",
        "OMPI_RELEASE_VERSION",
    ];
    if let Some(version) = header::version(text, &parts) {
        return Some((MpiFamily::OpenMpi, "Open MPI", version.to_string()));
    }
    let descendant = MPICH_FAMILY.iter().find_map(|&(name, vendor)| {
        let version = header::define(text, name)?.to_owned();
        Some((MpiFamily::Mpich, vendor, version))
    });
    descendant.or_else(|| Some((MpiFamily::Standard, STANDARD, abi_version(text)?)))
}

fn find_library(
    survey: &Survey,
    dirs: &[PathBuf],
    family: MpiFamily,
) -> Result<Option<SharedLibrary>, String> {
    if family == MpiFamily::Standard {
        return library::shared(survey, dirs, "libmpi_abi.so", |_| true);
    }
    if family == MpiFamily::OpenMpi {
        let fits = |name: &str| Version::after(name, "libmpi.so.").is_some_and(|v| v.major() >= 40);
        return match library::shared(survey, dirs, "libmpi.so", fits)? {
            // Spectrum MPI has Open MPI's ABI under a name of its own.
            None => library::shared(survey, dirs, "libmpi_ibm.so", |it| it.ends_with(".so.3")),
            found => Ok(found),
        };
    }
    // Folder by folder, so that a wrapper's own library wins over the system's of another name.
    for dir in dirs.chunks(1) {
        // Cray's name ends in that of a compiler.
        for stem in ["libmpi.so", "libmpich.so", "libmpi_gnu", "libmpi_"] {
            if let Some(found) = library::shared(survey, dir, stem, |n| n.ends_with(".so.12"))? {
                return Ok(Some(found));
            }
        }
    }
    Ok(None)
}
