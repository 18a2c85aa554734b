//! The releases of oneAPI that work, and the commands that install one.

use super::draft::Draft;
use crate::Version;
use crate::plan::ComponentName::{Oneccl, Sycl};
use crate::probe::{OneCcl, SyclCompiler, usable};
use crate::remedy::{advise, rebuild, rebuild_with, rebuild_without};

/// Versions of wheels that belong together.
struct Release {
    oneccl: [u32; 3],
    mpi: &'static str,
    /// Also that of icpx.
    sycl: [u32; 3],
    runtime: &'static str,
}

/// The first is the default, as the only one whose compiler conda-forge has. The loader has the same
/// list.
const RELEASES: [Release; 3] = [
    Release {
        oneccl: [2021, 17, 2],
        mpi: "2021.17.2",
        sycl: [2025, 3, 2],
        runtime: "libsycl.so.8",
    },
    Release {
        oneccl: [2022, 0, 0],
        mpi: "2021.18.0",
        sycl: [2026, 0, 0],
        runtime: "libsycl.so.9",
    },
    Release {
        oneccl: [2022, 1, 2],
        mpi: "2021.18.1",
        sycl: [2026, 1, 0],
        runtime: "libsycl.so.9",
    },
];

const FOLDER: &str = "~/.local/share/alcoll";

fn of_oneccl(version: &Version) -> Option<&'static Release> {
    (RELEASES.iter()).find(|it| (it.oneccl[0], it.oneccl[1]) == version.release())
}

/// The newest that runs on this version of the SYCL runtime.
fn of_sycl(version: &Version) -> Option<&'static Release> {
    let (year, minor) = version.release();
    (RELEASES.iter()).rfind(|it| it.sycl[0] == year && it.sycl[1] <= minor)
}

/// Refuses a release that is known not to work, or that is newer than those.
pub(super) fn check_release(ccl: &OneCcl) -> Result<(), String> {
    let version = &ccl.version;
    if version.release() != ccl.headers.release() {
        let headers = &ccl.headers;
        return Err(format!(
            "its library is oneCCL {version}, and its headers are of {headers}"
        ));
    }
    of_oneccl(version).map(drop).ok_or(format!(
        "it is oneCCL {version}, and only 2021.17, 2022.0 and 2022.1 work"
    ))
}

/// For a build that has no oneCCL, or none that suits `sycl`.
pub(super) fn install_oneccl(draft: &Draft, sycl: Option<&SyclCompiler>) -> String {
    let wheels = &draft.facts.packages.intel;
    let held = |name: &str| wheels.held.get(name);
    let icpx = sycl.and_then(|sycl| Version::parse(&sycl.cxx.version));
    let of_headers = usable(&draft.facts.oneccl).find_map(|ccl| of_oneccl(&ccl.headers));
    let release = match (held("oneccl"), held("intel-sycl-rt").or(icpx.as_ref())) {
        (Some(version), _) => of_oneccl(version),
        (None, Some(version)) => of_sycl(version),
        (None, None) => of_headers.or(RELEASES.first()),
    };
    let Some(release) = release else {
        let sentence = "No oneCCL that works fits the rest of oneAPI here. Build without it";
        return advise(sentence, &[&rebuild_without(Oneccl)]);
    };

    let pinned = |name, usual: [u32; 3]| held(name).cloned().unwrap_or(Version(usual.into()));
    let oneccl = pinned("oneccl", release.oneccl);
    let runtime = pinned("intel-sycl-rt", release.sycl);
    let opencl = held("intel-opencl-rt").unwrap_or(&runtime);
    let mpi = held("impi-rt").map_or(release.mpi.to_owned(), Version::to_string);
    // Their own requirements have no upper bounds.
    let install = format!(
        "install oneccl=={oneccl} oneccl-devel=={oneccl} impi-rt=={mpi} \
         intel-sycl-rt=={runtime} intel-opencl-rt=={opencl}"
    );
    let clashes = sycl.is_some_and(|sycl| sycl.runtime.soname != release.runtime);
    let changes = Vec::from_iter(clashes.then_some(("ALCOLL_SYCL", "off")));
    let purpose = if clashes { ", for host memory" } else { "" };
    let build = rebuild_with(Oneccl, draft.settings, &changes);
    if !wheels.has_other_mpi {
        let sentence = format!("Install oneCCL {oneccl} with its headers and runtime{purpose}");
        return advise(&sentence, &[&format!("pip {install}"), &build]);
    }
    let home = format!("{FOLDER}/oneccl-{oneccl}");
    let build = build.replace("ALCOLL_ONECCL_HOME= ", "");
    advise(
        &format!("Install oneCCL {oneccl} apart from this environment's MPI{purpose}"),
        &[
            &format!("python3 -m venv {home}"),
            // With the option, the loader does not take this for a step in alcoll's environment.
            &format!("{home}/bin/pip -q {install}"),
            &format!("ALCOLL_ONECCL_HOME={home} {build}"),
        ],
    )
}

/// For a build that has no icpx.
pub(super) fn install_icpx(draft: &Draft) -> String {
    let held = draft.facts.packages.intel.held.get("intel-sycl-rt");
    let of_library = || usable(&draft.facts.oneccl).find_map(|ccl| of_oneccl(&ccl.version));
    let release = held.map_or_else(of_library, of_sycl);
    let [year, minor, _] = release.unwrap_or(&RELEASES[0]).sycl;
    let build = rebuild_with(Sycl, draft.settings, &[]);
    if year != RELEASES[0].sycl[0] {
        let sentence =
            format!("Install icpx {year}.{minor} with Intel's installer, and then build");
        return advise(&sentence, &[&build]);
    }
    let version = Version(RELEASES[0].sycl.into());
    let root = format!("{FOLDER}/icpx-{version}");
    let conda = draft.facts.packages.conda;
    advise(
        "Put icpx on PATH, or get one",
        &[
            &format!(
                "{conda} create -y -p {root} --override-channels -c conda-forge \
                 dpcpp_linux-64={version}"
            ),
            &format!("CMPLR_ROOT={root} {build}"),
        ],
    )
}

pub(super) fn install_cmake() -> String {
    advise("Install CMake", &["pip install cmake", &rebuild(&[])])
}

pub(super) fn install_cxx(draft: &Draft) -> String {
    let build = rebuild(&[("CC", "gcc"), ("CXX", "g++")]);
    let install = &draft.facts.packages.install_cxx;
    advise("Install a C++ compiler", &[install, &build])
}
