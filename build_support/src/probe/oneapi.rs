//! Intel's compiler and oneCCL: Intel's installer with or without `vars.sh`, conda and wheels.

use std::path::{Path, PathBuf};

use super::environments::Environments;
use super::survey::{Survey, file_name, parent, prefix_of};
use super::{
    Finding, Place, Rejection, SharedLibrary, compilers, distinct, header, library, usable,
};
use crate::plan::{Compiler, CompilerFamily};
use crate::{Settings, Version};

/// The libraries that oneCCL may need and that the system does not supply.
const INTEL_LIBRARIES: [&str; 7] = [
    "libccl.",
    "libsycl.",
    "libsvml.",
    "libirng.",
    "libimf.",
    "libintlc.",
    "libmpi.",
];

/// icpx with its SYCL runtime.
#[derive(Clone, Debug)]
pub struct SyclCompiler {
    /// icx.
    pub c: Compiler,
    /// icpx.
    pub cxx: Compiler,
    /// The `libsycl.so` that icpx links.
    pub runtime: SharedLibrary,
    /// The folders of that and of the compiler's other run-time libraries.
    pub lib_dirs: Vec<PathBuf>,
    /// What the runtime's device adapters need, and would find only through `vars.sh`.
    pub adapter_libraries: Vec<SharedLibrary>,
}

/// oneCCL's C++ headers and library.
#[derive(Clone, Debug)]
pub struct OneCcl {
    /// The library's version.
    pub version: Version,
    /// The headers' version. pip takes the newest library for any.
    pub headers: Version,
    /// The folder of `oneapi/ccl.hpp`.
    pub include: PathBuf,
    /// `libccl.so.1`, which has the C++ API.
    pub library: SharedLibrary,
    /// The Intel libraries that it needs. It has no run path of its own to find them by.
    pub dependencies: Vec<SharedLibrary>,
    /// The folders of the MPI and libfabric that it opens at run time.
    pub transport_dirs: Vec<PathBuf>,
}

impl OneCcl {
    /// The soname of the SYCL runtime that it needs. None for a build without SYCL.
    pub fn sycl_runtime(&self) -> Option<&str> {
        let mut needed = self.library.needed.iter().map(String::as_str);
        needed.find(|name| name.starts_with("libsycl."))
    }
}

/// Where Intel's installer puts `component`: the current version, then the others.
pub(super) fn installed(survey: &Survey, component: &str) -> Vec<Place> {
    let mut roots = survey.places(&["ONEAPI_ROOT"]);
    roots.push(Place::new("/opt/intel/oneapi", "system"));
    let own = survey
        .places(&["HOME"])
        .into_iter()
        .map(|home| home.join("intel/oneapi"));
    roots.extend(own.filter(|root| survey.host.is_dir(&root.path)));

    let mut places = Vec::new();
    for root in roots {
        let (dir, latest) = (root.join(component), root.join(component).join("latest"));
        // `oneapi-vars.sh` points ONEAPI_ROOT at one prefix that holds every component.
        if survey.host.is_dir(&root.path.join("lib")) {
            places.push(root);
            continue;
        }
        places.push(latest);
        places.extend(survey.versioned(&dir, ""));
    }
    places
}

/// The folders besides those of `PATH` that may hold icx and icpx.
pub(super) fn compiler_dirs(survey: &Survey, envs: &Environments) -> Vec<Place> {
    let mut roots = survey.places(&["CMPLR_ROOT"]);
    roots.extend(envs.prefixes.iter().cloned());
    roots.extend(installed(survey, "compiler"));
    // Until 2024 there was one more level.
    let bin = |root: &Place| match survey.host.is_dir(&root.path.join("linux/bin")) {
        true => root.join("linux/bin"),
        false => root.join("bin"),
    };
    roots.iter().map(bin).collect()
}

pub(super) fn compilers(survey: &Survey, envs: &Environments) -> Vec<Finding<SyclCompiler>> {
    let dirs = compiler_dirs(survey, envs);
    let paths: Vec<PathBuf> = dirs.iter().map(|dir| dir.path.clone()).collect();
    let chosen = survey
        .var("CXX")
        .and_then(|text| survey.command(&text, &paths));
    if let Some((path, args)) = chosen.filter(|(path, _)| file_name(path) == "icpx") {
        return vec![Place::new(&path, "CXX").holds(compiler(survey, &path, args))];
    }

    let on_path = survey.which("icpx");
    let mut places: Vec<Place> = on_path.iter().map(|p| Place::new(p, "PATH")).collect();
    if places.is_empty() {
        places.push(Place::new("icpx", "PATH"));
    }
    places.extend(dirs.iter().map(|dir| dir.join("icpx")));
    let findings = places.into_iter().map(|place| {
        let found = match place.path.is_absolute() && survey.host.is_file(&place.path) {
            true => compiler(survey, &place.path, Vec::new()),
            false => Err(Rejection::Absent),
        };
        place.holds(found)
    });
    distinct(findings.collect(), |sycl| survey.resolve(&sycl.cxx.path))
}

fn compiler(survey: &Survey, icpx: &Path, args: Vec<String>) -> Result<SyclCompiler, Rejection> {
    let cxx = compilers::identify(survey, icpx, args)?;
    if cxx.family != CompilerFamily::Intel {
        return Err("its --version is not that of Intel's compiler".into());
    }
    let resolved = survey.resolve(icpx);
    let root = prefix_of(&resolved);
    let mut lib_dirs = vec![root.join("lib"), root.join("compiler/lib/intel64_lin")];
    lib_dirs.retain(|dir| survey.host.is_dir(dir));
    let runtime = library::shared(survey, &lib_dirs, "libsycl.so", |_| true)?
        .ok_or(format!("icpx {} has no libsycl.so", cxx.version))?;
    // icx is the same program, and slow to start.
    let bins = [parent(icpx), parent(&resolved)].map(Path::to_owned);
    let c = Compiler {
        path: survey
            .file_in(&bins, "icx")
            .ok_or("there is no icx beside it")?,
        args: Vec::new(),
        ..cxx.clone()
    };
    Ok(SyclCompiler {
        c,
        cxx,
        runtime,
        adapter_libraries: adapter_libraries(survey, root, &lib_dirs),
        lib_dirs,
    })
}

/// Intel's installer has ROOT/ccl/VERSION beside ROOT/compiler/VERSION, wherever ROOT is.
fn siblings(survey: &Survey, component: &Path, name: &str) -> Vec<Place> {
    let dir = Place::new(parent(parent(component)).join(name), "oneAPI");
    let latest = [dir.join("latest")].into_iter();
    latest.chain(survey.versioned(&dir, "")).collect()
}

/// The installer keeps UMF, and the hwloc that UMF needs, in components of their own. Without them
/// the runtime silently has no device.
fn adapter_libraries(survey: &Survey, root: &Path, lib_dirs: &[PathBuf]) -> Vec<SharedLibrary> {
    let outside = |user: &SharedLibrary, stem: &str, component: &str| {
        let soname = user.needed.iter().find(|name| name.starts_with(stem))?;
        let mut dirs = vec![user.dir().to_owned()];
        let others = siblings(survey, root, component);
        dirs.extend(others.iter().map(|other| other.path.join("lib")));
        let found = library::named(survey, &dirs, soname).ok()??;
        (found.dir() != user.dir()).then_some(found)
    };
    let adapter = library::shared(survey, lib_dirs, "libur_adapter_level_zero.so", |_| true);
    let umf = (adapter.ok().flatten()).and_then(|adapter| outside(&adapter, "libumf.", "umf"));
    let hwloc = (umf.as_ref()).and_then(|umf| outside(umf, "libhwloc.", "tcm"));
    umf.into_iter().chain(hwloc).collect()
}

pub(super) fn oneccl(
    survey: &Survey,
    envs: &Environments,
    settings: &Settings,
    sycl: &[Finding<SyclCompiler>],
) -> Vec<Finding<OneCcl>> {
    let roots = match &settings.oneccl_home {
        Some(home) => vec![Place::new(&home.value, home.variable)],
        None => [
            survey.places(&["CCL_ROOT"]),
            envs.prefixes.clone(),
            installed(survey, "ccl"),
        ]
        .concat(),
    };
    let findings = roots.into_iter().map(|root| {
        let found = inspect_oneccl(survey, envs, &root.path, sycl);
        root.holds(found)
    });
    distinct(findings.collect(), |ccl| survey.resolve(&ccl.library.path))
}

fn inspect_oneccl(
    survey: &Survey,
    envs: &Environments,
    root: &Path,
    sycl: &[Finding<SyclCompiler>],
) -> Result<OneCcl, Rejection> {
    // Until 2024 each configuration had its own folders.
    let under =
        |dir: &str| ["", "/cpu_gpu_dpcpp", "/cpu"].map(|sub| root.join(format!("{dir}{sub}")));
    let library = library::named(survey, &under("lib"), "libccl.so.1")?;
    let (api, library) = match (survey.file_in(&under("include"), "oneapi/ccl.hpp"), library) {
        (Some(api), Some(library)) => (api, library),
        (Some(_), None) => return Err("it has oneapi/ccl.hpp but no libccl.so.1".into()),
        (None, Some(_)) => return Err("it has libccl.so.1 but no oneapi/ccl.hpp".into()),
        (None, None) => return Err(Rejection::Absent),
    };
    // The wheels' ccl.pc is broken.
    let config = survey
        .read(&parent(&api).join("ccl/config.h"))
        .unwrap_or_default();
    let parts = [
        "CCL_MAJOR_VERSION",
        "CCL_MINOR_VERSION",
        "CCL_UPDATE_VERSION",
    ];
    let headers = header::version(&config, &parts).ok_or("its ccl/config.h states no version")?;
    let version = library_version(survey, &library).ok_or("its libccl.so.1 states no version")?;

    let sibling = |name: &str| siblings(survey, root, name).into_iter();
    let mut transport_dirs = Vec::new();
    let mpi_roots = [Place::new(root, "oneCCL")]
        .into_iter()
        .chain(sibling("mpi"));
    for mpi in mpi_roots.chain(survey.places(&["I_MPI_ROOT"])) {
        let dir_of = |dirs: &[&str], name: &str| {
            let dirs: Vec<PathBuf> = dirs.iter().map(|dir| mpi.path.join(dir)).collect();
            Some(parent(&survey.file_in(&dirs, name)?).to_owned())
        };
        transport_dirs.extend(dir_of(&["lib", "lib/release"], "libmpi.so.12"));
        if !transport_dirs.is_empty() {
            let fabric = [
                "lib",
                "lib/libfabric",
                "opt/mpi/libfabric/lib",
                "libfabric/lib",
            ];
            transport_dirs.extend(dir_of(&fabric, "libfabric.so.1"));
            break;
        }
    }

    let mut dirs = vec![library.dir().to_owned()];
    dirs.extend(transport_dirs.iter().cloned());
    dirs.extend(usable(sycl).flat_map(|sycl| sycl.lib_dirs.iter().cloned()));
    for other in sibling("compiler").chain(envs.prefixes.iter().cloned()) {
        let subs = ["lib", "linux/lib", "linux/compiler/lib/intel64_lin"];
        dirs.extend(subs.map(|sub| other.path.join(sub)));
    }
    dirs.extend(survey.system_lib_dirs());
    let mut dependencies = Vec::new();
    for name in &library.needed {
        if INTEL_LIBRARIES.iter().any(|stem| name.starts_with(stem)) {
            let found = library::named(survey, &dirs, name)?;
            dependencies.push(found.ok_or_else(|| lacks(&version, name, sycl))?);
        }
    }
    Ok(OneCcl {
        version,
        headers,
        include: parent(parent(&api)).to_owned(),
        library,
        dependencies,
        transport_dirs,
    })
}

/// From the library's own `CCL_PRODUCT_FULL`, such as "Gold-2022.1.0 2026-08-19T 06:08:47Z (...)".
fn library_version(survey: &Survey, library: &SharedLibrary) -> Option<Version> {
    let texts = survey.host.strings(&library.path, "Gold-20");
    texts.iter().find_map(|text| Version::after(text, "Gold-"))
}

fn lacks(version: &Version, soname: &str, sycl: &[Finding<SyclCompiler>]) -> String {
    let needs = format!("oneCCL {version} needs {soname}");
    match usable(sycl)
        .next()
        .filter(|_| soname.starts_with("libsycl."))
    {
        Some(sycl) => format!(
            "{needs}, and icpx {} has {}",
            sycl.cxx.version, sycl.runtime.soname
        ),
        None => format!("{needs}, which was not found"),
    }
}
